"""The settings that all unsupervised layers share, and those of the one-layer autoencoder."""

from dataclasses import dataclass
from typing import Literal

from dbnpipe.errors import InputError
from dbnpipe.settings.fields import (
    NonNegativeFloat,
    PositiveFraction,
    ReconstructionLossName,
    Size,
    declare_setting,
)
from dbnpipe.settings.training import TrainingSettings


@dataclass(repr=False, eq=False)
class PretrainingSettings(TrainingSettings):
    """Adds the sparsity penalty of Boltzmann machines, autoencoders and spiking networks."""

    sparsity: PositiveFraction | None = declare_setting(
        None,
        "The target mean activation of each hidden unit, which for a binary unit is its "
        "probability of being on. None disables the sparsity penalty.",
    )
    sparsity_cost: NonNegativeFloat = declare_setting(
        1.0, "The strength of the penalty on deviations from the `sparsity` target."
    )


@dataclass(repr=False, eq=False)
class RegularizationSettings(PretrainingSettings):
    """The settings that `Autoencoder` shares with the autoencoder layers of a `DBN`."""

    tied: bool = declare_setting(
        True, "Whether the autoencoder's decoder uses the transposed weights of its encoder."
    )
    loss: ReconstructionLossName = declare_setting(
        "auto",
        'The autoencoder\'s reconstruction loss: "squared" error or binary "cross_entropy". "auto" '
        "selects the cross-entropy if the outputs are sigmoid, as they are for data in [0, 1].",
    )
    corruption: Literal["masking", "salt_and_pepper", "gaussian"] = declare_setting(
        "masking",
        'The input corruption of a denoising autoencoder, whose amount `noise` sets. "masking" '
        'sets random inputs to 0, "salt_and_pepper" sets them to either end of their range, and '
        '"gaussian" adds Gaussian noise to all inputs.',
    )
    noise: NonNegativeFloat = declare_setting(
        0.0,
        "The fraction of the autoencoder's inputs that is corrupted or, with "
        '`corruption="gaussian"`, the standard deviation of the noise. Zero disables denoising.',
    )
    contraction: NonNegativeFloat = declare_setting(
        0.0,
        "The strength of the autoencoder's contractive penalty, which is the squared Frobenius "
        "norm of the encoder's Jacobian.",
    )


@dataclass(repr=False, eq=False)
class AutoencoderSettings(RegularizationSettings):
    """The parameters of `Autoencoder`."""

    n_components: Size = declare_setting(256, "The number of hidden units.", kw_only=False)
    activation: Literal["sigmoid", "tanh", "relu", "identity"] = declare_setting(
        "sigmoid", "The activation function of the hidden units."
    )

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        if self.noise >= 1 and self.corruption != "gaussian":
            raise InputError(
                f"{prefix}noise is {self.noise:g}, but must be below 1 for corruption "
                f"{self.corruption!r}, where it is a fraction of the inputs"
            )
        if self.sparsity and self.activation not in ("sigmoid", "tanh"):
            raise InputError(
                f"{prefix}sparsity does not apply to {self.activation} units; it requires the "
                "activation 'sigmoid' or 'tanh'"
            )
