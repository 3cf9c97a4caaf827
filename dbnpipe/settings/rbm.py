"""The settings that all Boltzmann machines share, and those of dense and convolutional RBMs."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from dbnpipe.errors import InputError
from dbnpipe.settings.fields import (
    BatchSize,
    Count,
    EpochCount,
    Fraction,
    Gain,
    IntAtLeastTwo,
    LearningRate,
    NonNegativeFloat,
    OptimizerName,
    Overlap,
    PoolSize,
    SamplingMethod,
    ScheduleName,
    Size,
    UnitKind,
    VarianceMode,
    VisibleUnitKinds,
    declare_setting,
)
from dbnpipe.settings.pretraining import PretrainingSettings

ChainCount = Size | Literal["auto"] | None

RBM_METHODS = ("trajectory", "particle", "pseudo")
CUDA_METHODS = ("cd", "pcd", "fpcd", "tempering")
TILE_COUNT = 4
TILED_EPOCHS_ON_MNIST = 8  # each row updates the shared weights once per tile

CENTERING_DOC = (
    "Whether to use the centering trick, which subtracts each unit's running mean from its state "
    "in the weight gradient. This makes training more stable."
)
OVERLAP_DOC = (
    "If set, the first weight matrix consists of four image tiles with shared weights, which "
    "overlap by this many pixels or, for a float in (0, 1), by this fraction of the image's side. "
    "None gives dense weights."
)


@dataclass(repr=False, eq=False)
class BoltzmannSettings(PretrainingSettings):
    """The visible layer and the gradient estimator of any Boltzmann machine."""

    visible: VisibleUnitKinds = declare_setting(
        "auto",
        "The type of the visible units, or a dict of types by column name or index. "
        '"auto" selects "categorical" for a categorical column, "bernoulli" for a two-valued '
        'column or if all preprocessed values lie in [0, 1], and "gaussian" otherwise. A '
        'discretized column is categorical. "replicated_softmax" is for rows of word counts.',
    )
    variance: VarianceMode = declare_setting(
        "auto",
        'The variance of Gaussian visible units: "fixed" keeps it at 1, while "learned" and "auto" '
        "learn one variance per unit.",
    )
    binarize: bool = declare_setting(
        False,
        "Whether each training step samples the states of binary visible units, with the data "
        "values as their means. If False, fractional values are used directly.",
    )
    method: SamplingMethod = declare_setting(
        "pcd",
        'The estimator of the gradient: "cd" is contrastive divergence, "pcd" is persistent CD, '
        '"fpcd" is PCD with fast weights, and "tempering" is parallel tempering. For an RBM, '
        '"trajectory" is parallel trajectory tempering, and "particle" a particle filter. "exact" '
        'enumerates the states of a small machine, and "pseudo" maximizes the pseudo-likelihood '
        "of an RBM with dense weights.",
    )
    reconstruct: Literal["samples", "means"] = declare_setting(
        "samples",
        'The visible states in the Gibbs chain of `method="cd"`: random "samples", or their '
        'conditional "means". Means approximate the likelihood gradient less well, but preserve '
        "more of the input, which suits pretraining.",
    )
    k: Count = declare_setting(1, "The number of Gibbs sweeps per training step, as in CD-k.")
    n_chains: ChainCount = declare_setting(
        None,
        'The number of persistent Gibbs chains. None uses the batch size. "auto" keeps at least '
        '256 for the methods "pcd", "trajectory" and "particle"; a step of "pcd" advances only as '
        "many of them as the length of the fit requires.",
    )
    fast_rate: LearningRate = declare_setting(
        "auto",
        'The learning rate of the fast weights of `method="fpcd"`. "auto" is one tenth of the '
        "automatic SGD learning rate, whatever `optimizer` and `learning_rate` are.",
    )
    n_temperatures: Annotated[int, Meta(ge=2, le=1000)] = declare_setting(
        10,
        'The number of temperatures of `method="tempering"`, each of which has `n_chains` chains.',
    )
    gain: Gain = declare_setting(
        0.1,
        "The scale of the random initial weights; at 1, a Gibbs sweep neither amplifies nor damps "
        'a perturbation. "auto" is 2 for up to 1,000 training steps, and decreases to 0.1 for '
        "longer training.",
    )
    pseudocount: NonNegativeFloat = declare_setting(
        0.5,
        "The number of rows that training adds to each state of a categorical column, so that no "
        'state becomes impossible. It applies with `visible="categorical"`, `preprocess.bins` or '
        "`preprocess.alphabet`.",
        omit_default=True,
    )
    smoothing: NonNegativeFloat = declare_setting(
        1.0,
        "The relative strength of the prior that keeps the weights of a discretized table small, "
        "and similar between adjacent bins. It weakens with more rows, and for a column that the "
        "others predict. Zero disables it.",
        omit_default=True,
    )
    reweighting: Annotated[float, Meta(gt=0, le=1)] | None = declare_setting(
        None,
        "If set, each row's weight is divided by the number of training rows that agree with it in "
        "at least this fraction of the columns. For an alignment of proteins, 0.8 is usual.",
        omit_default=True,
    )

    @property
    def visible_kinds(self) -> VisibleUnitKinds:
        return self.visible

    @property
    def epochs_on_mnist(self) -> int:
        # CD is used for pretraining, which needs fewer epochs than a good generative model.
        return 10 if self.method == "cd" else 30

    @property
    def learns_variance(self) -> bool:
        """Whether the variances of any Gaussian visible units are trained."""
        return self.variance != "fixed"

    @property
    def is_dense_rbm(self) -> bool:
        """Whether `RBM_METHODS` are valid."""
        return False

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        feature = self._find_feature_without_energy()
        if feature and self.method in ("tempering", "exact", *RBM_METHODS):
            raise InputError(
                f"{prefix}method {self.method!r} requires an energy function, which a machine "
                f"with {feature} does not have; use 'cd', 'pcd' or 'fpcd'"
            )
        if self.method in RBM_METHODS and not self.is_dense_rbm:
            raise InputError(
                f"{prefix}method {self.method!r} is for an RBM with dense weights only"
            )
        if "drelu" in self._list_visible_kinds():
            raise InputError(
                f"{prefix}visible cannot be 'drelu': those units can only be the top hidden layer"
            )
        if "replicated_softmax" in self._list_visible_kinds() and (
            isinstance(self.visible, dict)
            or not self.is_dense_rbm
            or getattr(self, "labels", False)
        ):
            raise InputError(
                f"{prefix}visible='replicated_softmax' must apply to all columns of an RBM with "
                "dense weights and without labels"
            )

    def _find_cpu_only_feature(self, prefix: str) -> str:
        # This includes the methods of extensions, whose steps may not be valid for a recording.
        if self.method not in CUDA_METHODS:
            return f"{prefix}method={self.method!r}"
        if self.visible == "replicated_softmax":
            return f"{prefix}visible={self.visible!r}"
        return super()._find_cpu_only_feature(prefix)

    def _find_feature_without_energy(self) -> str | None:
        """Name a configured feature under which the machine has no single energy function."""
        if self.visible == "replicated_softmax":
            return "replicated softmax units"
        return "rectified units" if "rectified" in self._list_visible_kinds() else None

    def _list_visible_kinds(self) -> Collection[str]:
        return self.visible.values() if isinstance(self.visible, dict) else [self.visible]


@dataclass(repr=False, eq=False)
class DenseRBMSettings(BoltzmannSettings):
    """The settings that `RBM` shares with the RBM layers of a `DBN`."""

    variance: VarianceMode = declare_setting(
        "auto",
        'The variance of Gaussian visible units: "fixed" keeps it at 1, and "learned" learns one '
        'variance per unit. "auto" learns it unless the hidden units are real-valued.',
    )
    hidden: UnitKind = declare_setting(
        "bernoulli",
        'The type of the hidden units: "bernoulli" (0 or 1), "spin" (-1 or 1), "gaussian" (real), '
        '"rectified" (noisy ReLU), "drelu" (real, with a learned potential), or "categorical" '
        "(one-hot groups of `levels` units).",
    )
    levels: IntAtLeastTwo = declare_setting(
        4, 'The number of units in each one-hot group of `hidden="categorical"`.'
    )
    labels: bool = declare_setting(
        False,
        "Whether the visible layer includes one-hot class units, which lets the RBM classify rows "
        "and sample by class. If True, `fit` requires `y`.",
    )
    centering: bool = declare_setting(True, CENTERING_DOC)
    dropout: Fraction = declare_setting(
        0.0, "The probability that a hidden unit of an RBM is dropped in a training step."
    )
    overlap: Overlap = declare_setting(None, OVERLAP_DOC)
    doubled: Literal["none", "visible", "hidden", "both"] = declare_setting(
        "none",
        "The layers of an RBM whose total input is doubled. DBM pretraining sets this, to "
        "compensate for the input from the adjacent layer that the RBM lacks.",
    )

    @property
    def epochs_on_mnist(self) -> int:
        return super().epochs_on_mnist if self.overlap is None else TILED_EPOCHS_ON_MNIST

    @property
    def learns_variance(self) -> bool:
        if self.variance == "auto":
            return self.hidden not in ("gaussian", "rectified", "drelu")
        return self.variance == "learned"

    @property
    def is_dense_rbm(self) -> bool:
        return self.overlap is None

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        if self.sparsity and self.hidden in ("gaussian", "categorical", "drelu"):
            raise InputError(f"{prefix}sparsity does not apply to {self.hidden} hidden units")
        if self.hidden == "replicated_softmax":
            raise InputError(f"{prefix}hidden cannot be {self.hidden!r}, a type of visible units")
        if self.hidden == "drelu" and self.method == "pseudo":
            raise InputError(f"{prefix}method 'pseudo' cannot train dReLU hidden units")
        if self.doubled != "none" and (self.dropout or self.method not in ("cd", "pcd", "fpcd")):
            raise InputError(
                f"{prefix}doubled={self.doubled!r}, which DBM pretraining uses, requires dropout=0 "
                f"and the method 'cd', 'pcd' or 'fpcd'; got dropout={self.dropout:g} and "
                f"method={self.method!r}"
            )

    def _find_cpu_only_feature(self, prefix: str) -> str:
        if self.hidden == "drelu":
            return f"{prefix}hidden={self.hidden!r}"
        return super()._find_cpu_only_feature(prefix)

    def _find_feature_without_energy(self) -> str | None:
        if self.dropout:
            return "dropout"
        if self.hidden == "rectified":
            return "rectified units"
        return super()._find_feature_without_energy()


@dataclass(repr=False, eq=False)
class RBMSettings(DenseRBMSettings):
    """The parameters of `RBM`."""

    n_components: Size = declare_setting(256, "The number of hidden units.", kw_only=False)
    n_iter: EpochCount | None = declare_setting(  # type: ignore[assignment]
        None,
        "The number of epochs. None is 10 from 10,000 rows on, and otherwise as many as present "
        '100,000 rows, but at most twice the row count. "auto" scales the epoch count that suits '
        "MNIST to the size of the data.",
    )
    optimizer: OptimizerName | Literal["auto"] = declare_setting(  # type: ignore[assignment]
        "auto",
        'The update rule: "sgd", "momentum", or "adamw", Adam with decoupled weight decay. '
        '"auto" is "adamw" for up to 50 Gaussian visible units, if `hidden`, `method`, `variance`, '
        '`learning_rate` and the decays have their defaults, and otherwise "sgd".',
    )
    schedule: ScheduleName = declare_setting("linear")
    n_chains: ChainCount = declare_setting("auto")

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        # A DBN validates its layers while their sizes may still be "auto".
        if self.overlap is not None and isinstance(self.n_components, int):
            check_tiled_size(self.n_components, prefix)
            if self.labels:
                raise InputError(f"{prefix}labels cannot be used with {prefix}overlap")


@dataclass(repr=False, eq=False)
class FilterSettings(BoltzmannSettings):
    """The settings that `ConvolutionalRBM` shares with the convolutional layers of a `DBN`."""

    filter_size: Size = declare_setting(
        5, "The height and width of a convolutional RBM's filters, in pixels."
    )
    pool: PoolSize = declare_setting(
        2,
        "The height and width of a convolutional RBM's probabilistic max-pooling regions. At most "
        "one unit per filter is on in each region.",
    )


@dataclass(repr=False, eq=False)
class ConvolutionalRBMSettings(FilterSettings):
    """The parameters of `ConvolutionalRBM`."""

    n_components: Size = declare_setting(32, "The number of filters.", kw_only=False)
    visible: VisibleUnitKinds = declare_setting(
        "auto",
        "The type of the visible units, which must be one type for all pixels and not "
        '"categorical". "auto" selects "bernoulli" if the preprocessed pixels lie in [0, 1], and '
        '"gaussian" otherwise.',
    )
    optimizer: OptimizerName = declare_setting("adamw")
    schedule: ScheduleName = declare_setting("linear")
    batch_size: BatchSize = declare_setting(20)
    gain: Gain = declare_setting(1.0)  # from small weights, all filters learn the same feature


def check_tiled_size(unit_count: int, prefix: str) -> None:
    """Raise `InputError` unless the `unit_count` hidden units divide evenly among the tiles."""
    if unit_count % TILE_COUNT:
        raise InputError(
            f"{prefix}overlap creates four tiles, which cannot share {unit_count} units equally; "
            f"the first hidden layer's size must be a multiple of {TILE_COUNT}"
        )
