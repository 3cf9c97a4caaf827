"""The stages that train. Each writes a model that `dbnpipe.load` opens and that takes raw rows."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self

import luigi
lazy import numpy as np

import dbnpipe
from dbnpipe.errors import InputError
from dbnpipe.families import FAMILIES
from dbnpipe.settings import SettingsDict, settings_to_dict
from dbnpipe.settings.fields import omit_defaults
lazy from dbnpipe.datasets.splits import SPLIT_NAMES
lazy from dbnpipe.estimators.auto_defaults import choose_stack_sizes, resolve_companion_settings
lazy from dbnpipe.estimators.bundle import ModelBundle
lazy from dbnpipe.estimators.embedding_defaults import uses_embeddings
lazy from dbnpipe.preprocessing.preprocessor import PreprocessedData
lazy from dbnpipe.preprocessing.raster_encoder import RasterEncoder
lazy from dbnpipe.utils.blockwise import RowSubset
lazy from dbnpipe.utils.thread_limits import limit_kernel_threads

from .data import Preprocess
from .stage import Stage

# The stage that trains each recipe section.
MODEL_STAGES: dict[str, type[ModelStage]] = {}


class ModelStage(Stage):
    """Fits the estimator of one recipe section to the preprocessed rows.

    The first subclass that sets a given `part` becomes that section's stage in every run.

    Attributes
    ----------
    part : str
        The recipe section, which must belong to a registered `ModelFamily`.
    kind : str
        The name of an estimator in `dbnpipe` to fit in place of the family's own.
    """

    part: ClassVar[str]
    kind: ClassVar[str] = ""
    uses_device = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "part" in vars(cls):
            MODEL_STAGES.setdefault(cls.part, cls)

    @classmethod
    def create_for_run(cls, parent: Stage) -> Self:
        """Return the stage that produces this section's finished model in the run of `parent`."""
        return parent.clone(cls)

    @property
    def role(self) -> str:
        """This stage's name among the requirements of `Evaluate`. It is part of cache keys."""
        return self.part

    @property
    def data(self) -> Preprocess:
        return self.clone(Preprocess)

    @property
    def has_classes(self) -> bool:
        return self.data.source.load_dataset().metadata.has_classes

    @property
    def is_companion(self) -> bool:
        """Whether this stage trains a small model beside a table's ensemble."""
        is_unsupervised = getattr(self, "part", "") in ("pretrain", "autoencoder")
        return is_unsupervised and self.data.feeds_table_ensemble

    def get_section(self, section: str) -> Any:
        """Return the settings of a recipe section that this stage cannot do without."""
        if section not in self.recipe.sections:
            raise InputError(
                f"{self.stable_name} needs [{section}], which the recipe {self.recipe} lacks"
            )
        return self.recipe.get_effective_settings(section)

    def get_start_stage(self) -> ModelStage | None:
        """Return the stage whose model is passed to `fit` as `start`, if any."""
        section = FAMILIES[self.part].get_start_section(self.get_section(self.part))
        return MODEL_STAGES[section].create_for_run(self) if section else None

    def get_pretrained_stage(self, layer_sizes: object) -> PretrainLayer:
        """Return the stage that pretrains as many layers as `layer_sizes` lists, or else all."""
        if isinstance(layer_sizes, tuple):
            return self.clone(PretrainLayer, layer=len(layer_sizes))
        return self.clone(PretrainLayer, layer=self.get_section("pretrain").depth)

    def settings(self) -> SettingsDict:
        return {"seed": self.recipe.seed, **settings_to_dict(self.get_section(self.part))}

    def requires(self) -> dict[str, Stage]:
        requirements: dict[str, Stage] = {"data": self.data}
        if not self.warm_from and (start := self.get_start_stage()):
            requirements["start"] = start
        return requirements

    def create_estimator(self, **shared_parameters: Any) -> Any:
        """Create the unfitted estimator. `shared_parameters` are those of every stage."""
        if self.kind:
            estimator_type = getattr(dbnpipe, self.kind)
        else:
            estimator_type = FAMILIES[self.part].get_estimator_type(self.has_classes)
        values = settings_to_dict(self.get_section(self.part))
        if self.is_companion:
            shape = self.data.load_split("train").rows.shape
            values = resolve_companion_settings(self.part, values, *shape)
        return estimator_type(**values, **shared_parameters)

    def load_fit_arguments(self) -> dict[str, Any]:
        """Return the data arguments of `fit`."""
        return {"X": self.data.load_split("train"), "validation": self.data.load_validation_split()}

    def load_start_model(self) -> Any:
        """Return the `start` argument of `fit`, or None."""
        if self.warm_from:
            return self._load_warm_start_model()
        start = self.get_start_stage()
        return start.load_model() if start else None

    def _load_warm_start_model(self) -> Any:
        family = FAMILIES.get(getattr(self, "part", ""))
        if not (family and family.supports_warm_start):
            raise InputError(f"{self.title} cannot warm-start from a saved model")
        bundle = ModelBundle.load(self.warm_from)
        model = bundle.companions.get(self.part, bundle.primary)
        estimator_type = family.get_estimator_type(self.has_classes)
        if not isinstance(model, estimator_type):
            raise InputError(
                f"{self.warm_from} has no {estimator_type.__name__} to warm-start from"
            )
        return model

    def build(self, directory: Path) -> None:
        model = self.create_estimator(
            preprocess=settings_to_dict(self.recipe.preprocess),
            random_state=self.recipe.seed,
            verbose=self.verbose,
            **self.recipe.device_settings,
        )
        arguments = self.load_fit_arguments()
        if start := self.load_start_model():
            arguments["start"] = start
        # On layers as small as a companion's, further threads would only busy-wait.
        with limit_kernel_threads(1) if self.is_companion else nullcontext():
            model.fit(**arguments, context=self.fit_context)
        # `verbose` depends on the number of workers, which must not change the saved bytes.
        for estimator in (model, *model.get_submodels().values()):
            estimator.set_params(verbose=0)
        model.save(directory / "model")

    def load_model(self) -> Any:
        """Load the model that this stage has written."""
        return dbnpipe.load(self.product())


class PretrainLayer(ModelStage):
    """Trains one layer of the DBN, and writes the DBN up to that layer."""

    part = "pretrain"
    layer = luigi.IntParameter(default=1, description="the layer's number, from 1")

    @classmethod
    def create_for_run(cls, parent: Stage) -> Self:
        return parent.clone(cls, layer=parent.recipe.sections["pretrain"].depth)

    @property
    def role(self) -> str:
        return "pretrained"

    @property
    def title(self) -> str:
        return f"PretrainLayer {self.layer}"

    def get_start_stage(self) -> PretrainLayer | None:
        return self.clone(PretrainLayer, layer=self.layer - 1) if self.layer > 1 else None

    def settings(self) -> SettingsDict:
        stack = self.get_section("pretrain")
        if not 1 <= self.layer <= stack.depth:
            raise InputError(f"there is no layer {self.layer}; {self.recipe} has {stack.depth}")
        if stack.labels and not self.dataset.has_labels:
            raise InputError(f"pretrain.labels is set, but {self.dataset} has none; use --label")
        values = stack.get_layer_values(self.layer)
        values["n_layers"] = stack.n_layers
        return {"seed": self.recipe.seed, **omit_defaults(type(stack), values)}

    def create_estimator(self, **shared_parameters: Any) -> Any:
        stack = self.get_section("pretrain")
        estimator = super().create_estimator(**shared_parameters)
        sizes = estimator.layers
        if sizes == "auto":
            sizes = choose_stack_sizes(stack.depth, self.data.load_split("train"))
        overrides = (stack.layer or {}).items()
        return estimator.set_params(
            layers=sizes[: self.layer],
            layer={number: values for number, values in overrides if number <= self.layer},
            top=stack.top if self.layer == stack.depth else None,
            labels=self.settings()["labels"],
        )

    def load_fit_arguments(self) -> dict[str, Any]:
        arguments = super().load_fit_arguments()
        if self.settings()["labels"]:
            if not self.has_classes:
                raise InputError(
                    f"pretrain.labels needs classes, but the label of {self.dataset} is numeric"
                )
            arguments["y"] = self.data.load_labels_with_missing("train")
        return arguments


class TrainDBM(ModelStage):
    """Trains all layers of a deep Boltzmann machine jointly."""

    version = 3
    part = "dbm"


class TrainEnergy(ModelStage):
    """Fits an energy function to the rows."""

    part = "energy"

    def get_start_stage(self) -> PretrainLayer | None:
        return self.clone(PretrainLayer, layer=1) if super().get_start_stage() else None

    def load_start_model(self) -> Any:
        stack = super().load_start_model()
        return stack.rbms_[0] if stack else None


class TrainContrastive(ModelStage):
    """Trains an encoder on pairs of augmented views."""

    part = "contrastive"


class TrainSpiking(ModelStage):
    """Trains the spiking RBM. It has label neurons only if the data have classes."""

    part = "spiking"

    @property
    def uses_labels(self) -> bool:
        return self.has_classes and self.get_section("spiking").labels

    def create_estimator(self, **shared_parameters: Any) -> Any:
        return super().create_estimator(**shared_parameters).set_params(labels=self.uses_labels)

    def load_fit_arguments(self) -> dict[str, Any]:
        arguments = super().load_fit_arguments()
        if self.uses_labels:
            arguments["y"] = self.data.load_labels_with_missing("train")
            validation_labels = self.data.load_labels_with_missing("validation")
            arguments["validation"] = (arguments["validation"], validation_labels)
        return arguments


class TrainRatings(ModelStage):
    """Trains the RBM for collaborative filtering."""

    part = "ratings"

    def load_fit_arguments(self) -> dict[str, Any]:
        labeled_indices, labels = self.data.load_labels("train")
        keys = RowSubset(self.data.load_raw_rows("train"), labeled_indices)
        preprocessor = dbnpipe.load(self.data.product())
        return {"X": PreprocessedData(preprocessor, keys, keys, raw_rows=keys), "y": labels}


class SequenceStage(ModelStage):
    """Trains a recurrent model, which builds its vocabulary from the training sequences."""

    def load_fit_arguments(self) -> dict[str, Any]:
        X, y = self._load_examples("train")
        arguments = {"X": X, "y": y}
        X_validation, y_validation = self._load_examples("validation")
        if len(X_validation):
            is_supervised = self.recipe.structured_task != "frames"
            arguments["validation"] = (
                (X_validation, y_validation) if is_supervised else X_validation
            )
        return arguments

    def _load_examples(self, split: str) -> tuple[Any, Any]:
        """Return the sequences, which hold any tags themselves, and any classes."""
        labels = self.data.load_labels_with_missing(split) if self.dataset.has_labels else None
        return self.data.load_raw_rows(split)[:], labels


class TrainTagger(SequenceStage):
    """Trains the network that tags each step."""

    part = "tagger"


class TrainSequenceClassifier(SequenceStage):
    """Trains the network that classifies each sequence."""

    part = "sequence_classifier"


class TrainRNNRBM(SequenceStage):
    """Trains the model of polyphonic music."""

    part = "rnnrbm"


class TrainSegmenter(ModelStage):
    """Trains the network that predicts a mask for each image or signal."""

    part = "segmenter"

    def load_fit_arguments(self) -> dict[str, Any]:
        train, validation, test = (self.data.load_raw_rows(split)[:] for split in SPLIT_NAMES)
        if not self.warm_from:  # before training, although only the evaluation reads those masks
            RasterEncoder.fit(train, self.get_section(self.part)).check_labels(test)
        return {"X": train, "validation": (validation, None)}


class Unroll(ModelStage):
    """Unrolls the pretrained stack into an encoder and a decoder, without fine-tuning."""

    def settings(self) -> SettingsDict:
        return {}

    def get_start_stage(self) -> PretrainLayer:
        autoencoder = self.recipe.sections.get("autoencoder")
        uses_stack = autoencoder is not None and autoencoder.unrolls
        return self.get_pretrained_stage(autoencoder.layers if uses_stack else None)

    def create_estimator(self, **shared_parameters: Any) -> Any:
        return dbnpipe.DeepAutoencoder(n_iter=0, **shared_parameters).set_params(verbose=0)


class FinetuneAutoencoder(ModelStage):
    """Trains the encoder and the decoder to reconstruct the rows."""

    part = "autoencoder"

    def get_start_stage(self) -> Unroll | None:
        return self.clone(Unroll) if self.get_section("autoencoder").unrolls else None


class FinetuneClassifier(ModelStage):
    """Trains the network that predicts the label, which is a class or a number."""

    version = 2
    part = "classifier"

    def get_start_stage(self) -> ModelStage | None:
        settings = self.get_section("classifier")
        if not self.dataset.has_labels:
            raise InputError(f"{self.dataset} has no labels to predict; name them with --label")
        if settings.init == "stack":
            return self.get_pretrained_stage(settings.pretrained_layers)
        return super().get_start_stage()

    @property
    def uses_embeddings(self) -> bool:
        """Whether a cold start trains an ensemble, which pretrains an RBM of its own."""
        preprocessor = dbnpipe.load(self.data.product())
        settings = self.get_section("classifier")
        return self.recipe.allows_embeddings and uses_embeddings(settings, preprocessor)

    def load_start_model(self) -> Any:
        if self.uses_embeddings and not self.warm_from:
            return None
        return super().load_start_model()

    def load_fit_arguments(self) -> dict[str, Any]:
        labeled_indices, labels = self.data.load_labels("train")
        if not len(labels):
            raise InputError("the training split has no labeled row")
        load_split = (
            self.data.load_trainable_split if self.uses_embeddings else self.data.load_split
        )
        train = load_split("train")
        arguments = {"X": train.select_rows(labeled_indices), "y": labels}

        unlabeled_indices = np.setdiff1d(np.arange(train.rows.shape[0]), labeled_indices)
        if len(unlabeled_indices):
            arguments["X_unlabelled"] = train.select_rows(unlabeled_indices).without_zero_weights
        validation_indices, validation_labels = self.data.load_labels("validation")
        if len(validation_labels):
            validation = load_split("validation").select_rows(validation_indices)
            arguments["validation"] = (validation, validation_labels)
        return arguments
