"""The settings of the classifier and the regressor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from dbnpipe.errors import InputError
from dbnpipe.settings.choices import CLASSIFIER_INITIALIZERS, OneOf
from dbnpipe.settings.fields import (
    Count,
    EpochCount,
    NonNegativeFloat,
    PositiveFraction,
    SettingsDict,
    Sizes,
    declare_setting,
)
from dbnpipe.settings.finetuning import ConvolutionalLayerSettings, NetworkSettings

EmbeddingSize = Annotated[int, Meta(ge=0, le=16)]
EnsembleSize = Annotated[int, Meta(ge=1, le=100)]
ThresholdMetricName = Literal["accuracy", "balanced_accuracy", "f1", "mcc"]

START_SECTION_DOC = (
    'The settings of the `{1}` that `init="{0}"` pretrains, with the keys of a recipe\'s `[{0}]` '
    "section."
)


@dataclass(repr=False, eq=False)
class ClassifierSettings(ConvolutionalLayerSettings, NetworkSettings):
    """The parameters of `DBNClassifier` and `DBNRegressor`, and the `[classifier]` section."""

    default_layers = (256, 256)
    epochs_on_mnist = 25
    incompatible_with_cg = (*NetworkSettings.incompatible_with_cg, "adversarial", "batch_norm")

    init: Annotated[str, OneOf(CLASSIFIER_INITIALIZERS)] = declare_setting(
        "stack",
        'The initialization of the hidden layers: "stack" uses a pretrained DBN, and "random" uses '
        'random weights. "autoencoder", "dbm", "contrastive" and "spiking" use the pretrained '
        "model that the settings of that name configure.",
    )
    frozen: bool = declare_setting(
        False,
        "Whether the pretrained model is a fixed feature extractor instead of being fine-tuned. "
        "If True, `layers` are new layers on top of its features.",
    )
    layers: Sizes | Literal["auto"] | None = declare_setting(
        None,
        "The number of units in each hidden layer: a prefix of the pretrained sizes when "
        "fine-tuning, or an empty sequence for logistic or linear regression. None uses all "
        f'pretrained layers, or {default_layers} from random weights, and "auto" uses the first '
        "two, or all of them given 20,000 rows and a top layer of at least 30 units; with "
        "`frozen`, both mean no hidden layer.",
        kw_only=False,
    )
    adversarial: NonNegativeFloat = declare_setting(
        0.0,
        "The L2 radius of virtual adversarial training, which penalizes changes in the predicted "
        "class probabilities around each labeled or unlabeled row. Zero disables it, and "
        "regression does not support it.",
    )
    batch_norm: bool = declare_setting(
        False,
        "Whether training applies batch normalization to the dense hidden layers, which must be "
        "ReLU layers. It is folded into their weights afterwards, so inference costs no more.",
        omit_default=True,
    )
    noise: NonNegativeFloat = declare_setting(
        0.0,
        "The standard deviation of the Gaussian noise that training adds to the normalized "
        "pre-activations of `batch_norm`, as a regularizer.",
        omit_default=True,
    )
    n_labels: Count | None = declare_setting(
        None,
        "The number of training labels to keep, sampled at random and balanced across any classes; "
        "the other rows are treated as unlabeled. None keeps all labels.",
    )
    n_iter: EpochCount = declare_setting(
        "auto",
        'The number of fine-tuning epochs, which excludes pretraining. "auto" derives it from the '
        "size of the data and, for up to ten million values without `patience`, then tunes it by "
        "cross-validation.",
    )
    embedding: EmbeddingSize | Literal["auto"] = declare_setting(
        "auto",
        "The length of each column's embedding. If it is positive, the model is a calibrated "
        'ensemble of embedding networks; if it is 0, one plain network. "auto" is 8, or less for '
        "over 32 columns, for a table whose layer sizes are not specified, or if `ensemble_size` "
        "or `regularization` is set.",
        omit_default=True,
    )
    ensemble_size: EnsembleSize | Literal["auto"] = declare_setting(
        "auto",
        "The number of embedding networks, each of which is validated on a fold of its own. "
        '"auto" is 10 for up to 3,000 labeled rows, and otherwise 5.',
        omit_default=True,
    )
    regularization: NonNegativeFloat = declare_setting(
        1.0,
        "The factor of an embedding network's automatic `dropout`, `input_dropout` and "
        '`weight_decay`, which replace the values 0 and "auto" of those settings.',
        omit_default=True,
    )
    class_weight: dict[Any, NonNegativeFloat] | Literal["balanced"] | None = declare_setting(
        None,
        "The cost of misclassifying each class, by label; the default is 1. `predict` returns the "
        'class whose probability times its weight is highest. "balanced" weights each class by '
        "the inverse of its frequency. Probabilities do not change.",
        omit_default=True,
    )
    threshold: PositiveFraction | ThresholdMetricName | None = declare_setting(
        None,
        "For two classes, the probability above which `predict` returns the one that is rarer in "
        'the training rows. "accuracy", "balanced_accuracy", "f1" and "mcc" choose the threshold '
        "that maximizes that metric on validation rows. None predicts the more probable class.",
        omit_default=True,
    )
    autoencoder: SettingsDict | None = declare_setting(
        None, START_SECTION_DOC.format("autoencoder", "DeepAutoencoder"), in_recipe=False
    )
    dbm: SettingsDict | None = declare_setting(
        None, START_SECTION_DOC.format("dbm", "DBM"), in_recipe=False
    )
    contrastive: SettingsDict | None = declare_setting(
        None, START_SECTION_DOC.format("contrastive", "ContrastiveEncoder"), in_recipe=False
    )
    spiking: SettingsDict | None = declare_setting(
        None, START_SECTION_DOC.format("spiking", "SpikingRBM"), in_recipe=False
    )

    @property
    def pretrained_layers(self) -> Sequence[int] | Literal["auto"] | None:
        """The sizes that `layers` requests from the pretrained model: None if that is frozen."""
        return None if self.frozen else self.layers

    @property
    def allows_embeddings(self) -> bool:
        """Whether `embedding` is positive, or is "auto" and would be positive for a table."""
        if self.embedding != "auto":
            return self.embedding > 0
        has_sizes = self.layers not in (None, "auto") or "layers" in (self.pretrain or {})
        return self.requires_embeddings or not (has_sizes or self._find_embedding_conflict())

    @property
    def requires_embeddings(self) -> bool:
        """Whether a setting asks for embedding networks, whatever the data are."""
        if self.embedding != "auto":
            return self.embedding > 0
        return self.ensemble_size != "auto" or self.regularization != 1

    def _find_embedding_conflict(self) -> str:
        """Return a setting that an embedding network does not support, or ""."""
        for name in ("frozen", "filters", "distortion", "adversarial", "batch_norm"):
            if getattr(self, name):
                return name
        if self.init not in ("stack", "random"):
            return f"init={self.init!r}"
        return "optimizer='cg'" if self.optimizer == "cg" else ""

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        if self.requires_embeddings and (conflict := self._find_embedding_conflict()):
            raise InputError(
                f"{prefix}{conflict} cannot be used with embedding networks, which embedding, "
                "ensemble_size or regularization selects"
            )
        if self.embedding == 0 and (self.ensemble_size != "auto" or self.regularization != 1):
            raise InputError(f"{prefix}ensemble_size and regularization need a positive embedding")
        if self.class_weight and self.threshold:
            raise InputError(
                f"{prefix}class_weight and {prefix}threshold both decide the predicted class; "
                "set only one"
            )
        if self.noise and not self.batch_norm:
            raise InputError(f"{prefix}noise needs {prefix}batch_norm to be true")
        if self.batch_norm and self.batch_size == 1:
            raise InputError(f"{prefix}batch_norm needs a batch_size of at least 2")
        if self.frozen and self.init == "random":
            raise InputError(f"{prefix}frozen needs a pretrained model, but init is 'random'")
        if self.init == "spiking" and not self.frozen:
            raise InputError(f"a spiking network cannot be fine-tuned; set {prefix}frozen to true")
        if self.distortion and (self.frozen or self.init == "dbm"):
            raise InputError(
                f"{prefix}distortion needs images as the network's input, so it cannot be used "
                "with frozen=true or init='dbm'"
            )
        if (self.filters or self.pretrained_layers == ()) and self.init != "random":
            setting = "filters" if self.filters else "layers=[]"
            raise InputError(
                f"{prefix}{setting} cannot be used with pretraining; set {prefix}init to 'random'"
            )
