"""The settings of energy-based models of real-valued rows, and of their MCMC samplers."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from dbnpipe.errors import InputError
from dbnpipe.settings.fields import (
    BatchSize,
    Count,
    EpochCount,
    Fraction,
    NonEmptySizes,
    NonNegativeFloat,
    OptimizerName,
    PositiveFraction,
    PrecisionName,
    ScheduleName,
    Size,
    declare_setting,
)
from dbnpipe.settings.training import TrainingSettings

EnergyKind = Literal["gaussian", "student", "network"]
FactorKinds = Annotated[tuple[EnergyKind, ...], Meta(min_length=1, max_length=100)]
SamplerKind = Literal["metropolis", "langevin", "hmc"]
Acceptance = PositiveFraction | None


@dataclass(repr=False, eq=False)
class EnergySettings(TrainingSettings):
    """The parameters of `EnergyModel`, and the `[energy]` section."""

    cpu_only_name = "EnergyModel"

    epochs_on_mnist = 30

    kind: Literal[EnergyKind, "rbm"] | FactorKinds = declare_setting(
        "network",
        'The energy function: "gaussian" is quadratic, "student" is a product of Student-t '
        'experts, "network" is a neural network that corrects a mixture, and "rbm" is the free '
        "energy of a pretrained Gaussian RBM. A sequence of the first three gives the product of "
        "their densities.",
        kw_only=False,
    )
    layers: NonEmptySizes = declare_setting(
        (128, 128), 'The number of units in each hidden layer of a "network" energy.'
    )
    n_experts: Size | None = declare_setting(
        None, 'The number of experts in a "student" energy. None uses twice the number of columns.'
    )
    n_components: Annotated[int, Meta(ge=1, le=1000)] | Literal["auto"] | None = declare_setting(
        "auto",
        'The number of components of the mixture that a "network" energy corrects, and that is the '
        'noise of `method="nce"`. None uses a trainable Gaussian energy instead. "auto" chooses up '
        "to 64 by the likelihood of held-out rows, and is None for any other `kind` or `method`.",
    )
    method: Literal["cd", "pcd", "nce", "score", "denoising"] = declare_setting(
        "nce",
        'The training objective: "cd" is contrastive divergence, "pcd" is persistent CD, "nce" is '
        'noise-contrastive estimation, "score" is score matching, and "denoising" is denoising '
        "score matching.",
    )
    noise: NonNegativeFloat | Literal["auto"] = declare_setting(
        "auto",
        "The standard deviation of the Gaussian noise that is added to the training rows, relative "
        'to that of the preprocessed data. "auto" is 0.1 for `method="denoising"` or if one value '
        "fills over a tenth of any column, and 0 otherwise.",
    )
    n_noise: Annotated[int, Meta(ge=1, le=1000)] = declare_setting(
        4, 'The number of noise samples per training row of `method="nce"`.'
    )
    sampler: SamplerKind = declare_setting(
        "hmc",
        'The MCMC sampler for the "cd" and "pcd" methods and for generating samples: random-walk '
        '"metropolis", Metropolis-adjusted "langevin", or "hmc" (Hamiltonian Monte Carlo).',
    )
    k: Count = declare_setting(
        1, 'The number of MCMC transitions per training step of the "cd" and "pcd" methods.'
    )
    n_leaps: Count = declare_setting(
        10, 'The number of leapfrog steps per transition of `sampler="hmc"`.'
    )
    acceptance: Acceptance = declare_setting(
        None,
        "The target acceptance rate, to which the sampler's step size adapts. None is 0.3 for "
        '"metropolis", 0.6 for "langevin" and 0.9 for "hmc".',
    )
    n_chains: Size | None = declare_setting(
        None, 'The number of persistent chains of `method="pcd"`. None uses the batch size.'
    )
    n_iter: EpochCount = declare_setting(
        "auto",
        'The number of epochs, or passes over the training rows. "auto" derives it from the size '
        "of the data and, for up to ten million values without `patience`, then tunes it by "
        "cross-validation.",
    )
    batch_size: BatchSize = declare_setting(100)
    optimizer: OptimizerName = declare_setting("adamw")
    schedule: ScheduleName = declare_setting("cosine")
    warmup: Fraction = declare_setting(0.03)
    precision: PrecisionName = declare_setting(
        "float32",
        'The precision of matrix multiplications during training. Only "float32" is valid, because '
        "training takes differences between nearly equal energies.",
    )

    @property
    def uses_mixture(self) -> bool:
        """Whether a new energy is a mixture that a network corrects."""
        return self.n_components is not None and (self.kind, self.method) == ("network", "nce")

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        if isinstance(self.n_components, int) and not self.uses_mixture:
            raise InputError(
                f"{prefix}n_components={self.n_components} needs kind='network' and method='nce', "
                f"got kind={self.kind!r} and method={self.method!r}"
            )
        if self.precision != "float32":
            raise InputError(
                f"{prefix}precision is {self.precision!r}, but must be float32 for an energy "
                "model, which subtracts nearly equal energies"
            )
        if self.method == "denoising" and not self.noise:
            raise InputError(
                f"{prefix}method 'denoising' needs a noise level above 0, but {prefix}noise is 0"
            )
