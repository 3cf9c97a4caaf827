"""What the pipeline, the commands and the report may ask of a fitted model.

Code outside `dbnpipe.estimators` depends on these protocols, never on an estimator's class, so a
new model gains a command or a report section by implementing the matching methods.

`X` is raw input, as for `fit`. *Encoded* rows are raw rows as numbers, with integer codes for
categories. *Preprocessed* rows are the float32 result of `preprocessor_.transform`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeIs, runtime_checkable

from numpy.typing import NDArray

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import LabelsLike, MatrixLike
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.settings import SettingsDict
from dbnpipe.training.state import History
from dbnpipe.utils.blockwise import Rows

# A seed, a `numpy.random.RandomState`, or None.
type RandomStateLike = Any


class InputWeights(NamedTuple):
    """The weights of a model's first layer, one row per hidden unit or filter."""

    weights: Float32Array
    # (height, width, channels) of shared filters. If None, the columns of `weights` are the
    # preprocessed input columns.
    filter_shape: Sequence[int] | None = None


class SampleBlock(NamedTuple):
    """Generated rows."""

    rows: NDArray[Any]  # encoded
    class_indices: IndexArray | None = None  # into `classes_`, if labels are part of the model


class LogZ(NamedTuple):
    """An estimate of the log partition function, with standard errors.

    Forward AIS tends to underestimate log Z, and reverse AIS to overestimate it. For an exact
    result, both are equal and the errors are 0. For trajectory tempering, they are two
    independent runs.
    """

    forward: float
    forward_error: float
    reverse: float
    reverse_error: float

    @property
    def value(self) -> float:
        """The forward estimate or, if the two disagree, the one that gives a lower likelihood."""
        return max(self.forward, self.reverse) if self.convergence_warning else self.forward

    @property
    def convergence_warning(self) -> str:
        """A message if the estimates differ by more than `MAX_AIS_GAP` nats, else empty."""
        gap = abs(self.reverse - self.forward)
        if gap <= MAX_AIS_GAP:
            return ""
        return (
            f"The two estimates of log Z differ by {gap:.1f} nats: the chains do not mix, and the "
            "log-likelihood is uncertain by at least that much. A larger n_temperatures may help."
        )


MAX_AIS_GAP = 2


class FittedModel(Protocol):
    """Any model of a family. `dbnpipe.estimators.model.Model` implements it."""

    preprocessor_: Preprocessor
    chosen_: SettingsDict
    history_: History
    # True for a model whose main purpose is to initialize another one.
    is_for_pretraining: ClassVar[bool]

    @property
    def max_width(self) -> int:
        """The most values that one row occupies inside the model, which limits block sizes."""

    def check_input(self, X: MatrixLike) -> Rows:
        """Validate `X`, and return its encoded rows."""

    def compute_hidden_activations(self, rows: Float32Array) -> list[Float32Array]:
        """Return the means of each hidden layer for preprocessed `rows`."""

    def get_input_weights(self) -> InputWeights | None:
        """Return the first layer's weights, or None if no layer reads the input directly."""

    def get_submodels(self) -> Mapping[str, FittedModel]:
        """Return the separately trained parts by display name. Empty if there is only one."""

    def describe_auto_settings(self) -> SettingsDict:
        """Return the values used for settings that may be "auto"."""


class Predictor(FittedModel, Protocol):
    """Predicts a class or a number. scikit-learn's `is_regressor` tells which."""

    classes_: NDArray[Any]  # absent in a regressor

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Return one prediction per row."""


@runtime_checkable
class Encoder(Protocol):
    """Maps rows to latent vectors."""

    def transform(self, X: MatrixLike) -> Float32Array:
        """Return one latent vector per row."""


@runtime_checkable
class AnomalyScorer(Protocol):
    """Ranks rows by how unusual they are."""

    def compute_anomaly_scores(self, X: MatrixLike) -> Float64Array:
        """Return one score per row. Higher is more anomalous."""


@runtime_checkable
class AnomalyExplainer(AnomalyScorer, Protocol):
    """Divides anomaly scores among the columns."""

    @property
    def column_names_(self) -> list[str]:
        """The name of each column of `compute_contributions`."""

    def compute_contributions(self, X: MatrixLike) -> Float64Array:
        """Return non-negative values of shape (row_count, column_count) that sum to the scores."""


class FeatureExtractor(FittedModel, Protocol):
    """Supplies the inputs of a classifier with ``frozen=True``."""

    def compute_features(self, rows: Float32Array) -> Float32Array:
        """Return the features of preprocessed `rows`."""


class Reconstructor(FittedModel, Protocol):
    """Encodes rows and decodes them again."""

    @property
    def latent_size(self) -> int:
        """The length of a latent vector."""

    def reconstruct_scaled(self, rows: Float32Array) -> Float32Array:
        """Reconstruct preprocessed `rows`, in scaled but not whitened units."""


class Generator(FittedModel, Protocol):
    """Draws samples from the distribution that it has learned."""

    @property
    def can_generate(self) -> bool:
        """False if this particular fit defines no distribution, as in a stack of autoencoders."""

    def iterate_samples(
        self,
        sample_count: int,
        y: LabelsLike = None,
        *,
        sweep_count: int | None = None,
        random_state: RandomStateLike = None,
    ) -> Iterator[SampleBlock]:
        """Yield `sample_count` rows of the class `y`, in blocks of bounded size."""


class Imputer(Generator, Protocol):
    """Replaces missing values by inference."""

    def check_can_impute(self) -> None:
        """Raise `InputError` if the preprocessing makes imputation impossible."""

    def impute_block(
        self, block: Rows, rng: CounterRNG, *, draw: bool = False, sweep_count: int | None = None
    ) -> NDArray[Any]:
        """Return a copy of encoded rows, each NaN replaced by its mean or, if `draw`, a sample."""


class LikelihoodModel(Generator, Protocol):
    """Assigns normalized probabilities."""

    def log_partition(self, X: MatrixLike = None) -> LogZ:
        """Compute or estimate log Z. Reverse AIS starts from rows of `X`."""

    def log_likelihood(self, X: MatrixLike, *, log_z: LogZ | None = None) -> Float64Array:
        """Return each row's log-likelihood, or a lower bound on it."""

    def compute_independent_log_likelihood(self, X: MatrixLike) -> Float64Array:
        """Return each row's log-likelihood under independent visible units."""


def is_model(candidate: object) -> TypeIs[FittedModel]:
    """Return whether `candidate` is a model with its own preprocessing."""
    return hasattr(candidate, "get_submodels")


def is_predictor(model: object) -> TypeIs[Predictor]:
    """Return whether `model` predicts. An RBM does only if it was trained with `labels`."""
    return hasattr(model, "predict")


def is_reconstructor(model: object) -> TypeIs[Reconstructor]:
    """Return whether `model` implements `Reconstructor`."""
    return hasattr(model, "reconstruct_scaled")


def is_generator(model: object) -> TypeIs[Generator]:
    """Return whether `model` implements `Generator`. See also its `can_generate`."""
    return hasattr(model, "iterate_samples")


def is_imputer(model: object) -> TypeIs[Imputer]:
    """Return whether `model` implements `Imputer`."""
    return hasattr(model, "impute_block")
