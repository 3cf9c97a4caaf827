"""The settings of the networks that are fine-tuned by backpropagation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from dbnpipe.errors import InputError
from dbnpipe.settings.fields import (
    BatchSize,
    Count,
    EpochCount,
    Fraction,
    NonEmptySizes,
    NonNegativeFloat,
    OptimizerName,
    PoolSize,
    PositiveFloat,
    ReconstructionLossName,
    ScheduleName,
    SettingsDict,
    Size,
    Sizes,
    declare_setting,
)
from dbnpipe.settings.training import TrainingSettings


@dataclass(repr=False, eq=False)
class ConvolutionalLayerSettings:
    """The optional convolutional layers at the bottom of a network."""

    filters: Sizes = declare_setting(
        (),
        "The number of filters in each convolutional layer. These layers precede the dense "
        "`layers`, start from random weights, and require images as input.",
    )
    filter_size: Size = declare_setting(
        5, "The height and width of the convolutional filters, in pixels."
    )
    pool: PoolSize = declare_setting(
        2, "The height and width of the max-pooling regions after each convolution."
    )


@dataclass(repr=False, eq=False)
class NetworkSettings(TrainingSettings):
    """The settings that the deep autoencoder shares with the classifier and the regressor."""

    default_layers: ClassVar[tuple[int, ...]]
    # A line search needs a loss that is deterministic, smooth and unconstrained.
    incompatible_with_cg: ClassVar[tuple[str, ...]] = (
        "dropout",
        "input_dropout",
        "distortion",
        "max_norm",
        "l1_decay",
    )

    layers: NonEmptySizes | Literal["auto"] | None = declare_setting(
        None, "The number of units in each hidden layer.", kw_only=False
    )
    pretrain: SettingsDict | None = declare_setting(
        None,
        "The settings of the `DBN` that is pretrained to initialize the network, with the keys of "
        "a recipe's `[pretrain]` section.",
        in_recipe=False,
    )
    activation: Literal["sigmoid", "tanh", "relu"] = declare_setting(
        "relu",
        "The activation function of hidden layers that start from random weights. Pretrained "
        "layers keep their own.",
    )
    dropout: Fraction | Literal["auto"] = declare_setting(
        0.0,
        'The probability that a hidden unit is dropped in a training step. "auto" is 0.2 for a '
        'classifier, and 0 for a regressor or with the "cg" optimizer.',
    )
    input_dropout: Fraction | Literal["auto"] = declare_setting(
        0.0,
        'The probability that an input is dropped in a training step. "auto" is 0.2 for at least '
        '256 inputs from complete numeric data in [0, 1], and 0 otherwise or with the "cg" '
        "optimizer.",
    )
    max_norm: PositiveFloat | None = declare_setting(
        None,
        "The maximum L2 norm of each hidden unit's incoming weights in dense layers, enforced "
        "after every step. None disables the constraint.",
    )
    distortion: NonNegativeFloat = declare_setting(
        0.0,
        "The strength of the random elastic distortion of training images, as the root mean "
        "square displacement in pixels. Zero disables this augmentation.",
    )
    line_searches: Count = declare_setting(
        3, 'The maximum number of line searches that the "cg" optimizer runs on each minibatch.'
    )
    n_iter: EpochCount = declare_setting(30)
    batch_size: BatchSize = declare_setting("auto")
    optimizer: OptimizerName = declare_setting(
        "adamw",
        'The update rule: "sgd" is stochastic gradient descent, "momentum" is SGD with momentum, '
        'and "adamw" is Adam with decoupled weight decay. "cg" is nonlinear conjugate gradients, '
        "which ignores the learning rate and does not support dropout, other training noise, "
        "`max_norm` or `l1_decay`.",
    )
    schedule: ScheduleName = declare_setting("cosine")

    def check_consistency(self, prefix: str = "") -> None:
        # `super` is not called, because it only rejects "cg".
        if self.optimizer != "cg":
            return
        for name in self.incompatible_with_cg:
            if getattr(self, name) not in (0, None, "auto"):
                raise InputError(
                    f"{prefix}{name} cannot be used with 'cg', whose line search requires a "
                    "deterministic, smooth and unconstrained loss"
                )


@dataclass(repr=False, eq=False)
class DeepAutoencoderSettings(NetworkSettings):
    """The parameters of `DeepAutoencoder`, and the `[autoencoder]` section."""

    default_layers = (256, 30)
    epochs_on_mnist = 30

    layers: NonEmptySizes | Literal["auto"] | None = declare_setting(
        None,
        "The number of units in each encoder layer, ending with the latent layer; the decoder "
        'mirrors them. None and "auto" use the sizes of the pretrained stack if they are '
        f'specified; otherwise None means {default_layers}, and "auto" derives four sizes from the '
        "shape of the data.",
        kw_only=False,
    )
    init: Literal["auto", "stack", "pca", "random"] = declare_setting(
        "auto",
        'The initialization: "stack" unrolls a pretrained DBN, "pca" starts from a network that '
        'reproduces PCA, and "random" starts from random weights. "auto" fine-tunes the stack, and '
        'switches to "pca" if PCA has the lower reconstruction error, unless `loss` is '
        '"cross_entropy".',
    )
    loss: ReconstructionLossName = declare_setting(
        "auto",
        'The reconstruction loss: "squared" error or binary "cross_entropy". "auto" selects the '
        "cross-entropy if the outputs are sigmoid, as they are for Bernoulli visible units.",
    )
    dropout: Fraction | Literal["auto"] = declare_setting(
        0.0,
        "The probability that a hidden unit outside the latent layer is dropped in a training "
        'step. "auto" is 0.',
    )
    input_dropout: Fraction | Literal["auto"] = declare_setting(
        0.0, 'The probability that an input is dropped in a training step. "auto" is 0.'
    )
    n_iter: EpochCount = declare_setting(
        30,
        'The number of fine-tuning epochs, which excludes pretraining. "auto" derives it from the '
        "size of the data and, for up to ten million values without `patience`, then tunes it on "
        "held-out rows.",
    )

    @property
    def unrolls(self) -> bool:
        """Whether the network is initialized by unrolling a pretrained stack."""
        return self.init in ("auto", "stack")

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        if self.init == "pca" and self.loss == "cross_entropy":
            raise InputError(
                f"{prefix}init 'pca' has linear outputs, so {prefix}loss cannot be "
                "'cross_entropy'; use 'squared'"
            )


def count_reused_layers(
    pretrained_sizes: Sequence[int],
    requested_sizes: Sequence[int] | Literal["auto"] | None,
    prefix: str = "",
) -> int:
    """Return how many pretrained layers a network uses: all of them, for None or "auto".

    Raise `InputError` unless explicit `requested_sizes` are a prefix of `pretrained_sizes`.
    """
    if requested_sizes is None or requested_sizes == "auto":
        return len(pretrained_sizes)
    if list(requested_sizes) != list(pretrained_sizes[: len(requested_sizes)]):
        raise InputError(
            f"{prefix}layers {list(requested_sizes)} must be the first of the pretrained layers "
            f"{list(pretrained_sizes)}"
        )
    return len(requested_sizes)
