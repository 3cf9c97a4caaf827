"""The anomaly detector for tables."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from dbnpipe.anomalies.dependencies import compute_dependency_surprises, train_machine
from dbnpipe.anomalies.marginals import fit_variables
from dbnpipe.anomalies.variables import Variable
from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import EncodedRows, Estimator, MatrixLike, create_constructor
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.errors import InputError
from dbnpipe.estimators.inputs import check_sample_weight, resolve_seed
from dbnpipe.preprocessing.conversion import to_finite_float32
from dbnpipe.preprocessing.level_selection import prune_categories
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import SettingsDict
from dbnpipe.settings.anomalies import AnomalySettings
from dbnpipe.tables.schema import Schema, make_positional_name
from dbnpipe.utils.blockwise import Rows, to_dense
from dbnpipe.utils.frames import is_data_frame
lazy from dbnpipe.tables import dataframes
lazy from dbnpipe.tables.conversion import convert_to_schema

ROWS_PER_BLOCK = 4096  # for any width, since a block costs several NumPy calls per column


@serializable(
    "AnomalyDetector",
    ["n_features_in_", "schema_", "variables_", "machine_"],
    ["feature_names_in_"],
)
class AnomalyDetector(Estimator[AnomalySettings]):
    """Anomaly scores for the rows of a table, with the contribution of each column.

    A cell contributes the surprise of its value under a robust model of its column, plus any
    further surprise under an RBM's conditional distribution given the other columns. The training
    rows may contain anomalies, categories, dates and missing values.

    Attributes
    ----------
    column_names_ : list of str
        The columns of `compute_contributions`. Identifiers and dropped columns are not among them.
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from dbnpipe import AnomalyDetector
    >>> X, _ = load_iris(return_X_y=True)
    >>> X[7, 1] *= 10
    >>> detector = AnomalyDetector(random_state=0).fit(X)
    >>> int(detector.compute_anomaly_scores(X).argmax())
    7
    >>> detector.column_names_[detector.compute_contributions(X)[7].argmax()]
    'column2'
    """

    settings_type = AnomalySettings
    __init__ = create_constructor(AnomalySettings)

    schema_: Schema | None
    variables_: list[Variable]
    machine_: Machine

    def fit(self, X: MatrixLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit a model of each column, and train the RBM.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.

        Returns
        -------
        self
        """
        with self._rollback_on_error():
            overrides = self.get_settings().data
            if not (overrides or is_data_frame(X)):
                return self.fit_encoded(super().check_input(X, reset=True), None, sample_weight)
            full_schema, rows = dataframes.infer_and_encode_tables([X], overrides)
            schema = prune_categories(rows, full_schema, max_count=None)
            self.fit_encoded(convert_to_schema(rows, full_schema, schema), schema, sample_weight)
            if hasattr(X, "columns"):
                validate_data(self, X, skip_check_array=True)
            else:
                self.n_features_in_ = len(schema.header)
        return self

    def fit_encoded(
        self, rows: Rows, schema: Schema | None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit to rows that are numeric already, as those of a pipeline are.

        Parameters
        ----------
        rows : matrix of shape (n_samples, n_columns)
            With the category codes of `schema`. Only the subsample is read.
        schema : Schema or None
            None if all columns are numbers without names.
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        self
        """
        settings = self.get_settings()
        rng = CounterRNG(resolve_seed(settings.random_state))
        indices = _sample_row_indices(rows.shape[0], sample_weight, settings.max_samples, rng)
        sample = _convert_block(rows[indices])
        kinds = [column.kind for column in schema.columns] if schema else ["number"] * rows.shape[1]
        variables = fit_variables(sample, kinds)
        _, unit_indices = _evaluate_variables(variables, sample)
        group_sizes = [variable.unit_count for variable in variables]
        self.machine_ = train_machine(
            unit_indices, group_sizes, settings.n_components, settings.n_steps, rng
        )
        self.variables_ = variables
        self.schema_ = schema
        self.n_features_in_ = rows.shape[1]
        return self

    def compute_contributions(self, X: MatrixLike) -> Float64Array:
        """Compute each column's part of each row's anomaly score.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        contributions : ndarray of shape (n_samples, len(column_names_))
            Non-negative, in nats. A row's sum is its score.
        """
        return np.concatenate(list(self._iterate_contributions(X)))

    def compute_anomaly_scores(self, X: MatrixLike) -> Float64Array:
        """Score each row. Higher is more anomalous.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        scores : ndarray of shape (n_samples,)
        """
        return np.concatenate([block.sum(axis=1) for block in self._iterate_contributions(X)])

    def score_samples(self, X: MatrixLike) -> Float64Array:
        """Return the negative `compute_anomaly_scores`: as in scikit-learn, higher is typical."""
        return -self.compute_anomaly_scores(X)

    def _iterate_contributions(self, X: MatrixLike) -> Iterator[Float64Array]:
        rows = self.check_input(X)
        row_count, column_count = rows.shape
        source_columns = [variable.column for variable in self.variables_]
        first_variables = np.searchsorted(source_columns, np.arange(column_count))
        for start in range(0, max(row_count, 1), ROWS_PER_BLOCK):
            block = _convert_block(rows[start : start + ROWS_PER_BLOCK])
            surprises, unit_indices = _evaluate_variables(self.variables_, block)
            surprises += compute_dependency_surprises(self.machine_, unit_indices)
            yield np.add.reduceat(surprises, first_variables, axis=1)

    @property
    def column_names_(self) -> list[str]:
        """The name of each column of `compute_contributions`."""
        if self.schema_:
            return self.schema_.names
        return list(map(make_positional_name, range(self.n_features_in_)))

    def check_input(self, X: MatrixLike, *, reset: bool = False) -> Rows:
        """Validate `X`, and return it as numbers, with integer codes for any categories."""
        schema = self.__dict__.get("schema_")
        if reset or schema is None or isinstance(X, EncodedRows):
            return super().check_input(X, reset=reset)
        if is_data_frame(X):
            return dataframes.encode_frame(X, schema)
        values = (
            to_dense(X) if hasattr(X, "toarray") else np.asarray(X, getattr(X, "dtype", object))
        )
        return dataframes.encode_matrix(values, schema)

    def export_settings(self) -> SettingsDict:
        settings = super().export_settings()
        seed = settings["random_state"]  # a RandomState has no JSON form
        return settings | {"random_state": int(seed) if isinstance(seed, Integral) else None}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _sample_row_indices(
    row_count: int, sample_weight: ArrayLike | None, max_samples: int, rng: CounterRNG
) -> IndexArray:
    """Draw ascending indices in proportion to the weights, one from each stratum of equal weight.

    With equal weights and at most `max_samples` rows, each row is drawn exactly once.
    """
    weights = np.ones(row_count)
    if sample_weight is not None:
        weights = check_sample_weight(sample_weight, row_count)
    if not weights.any():
        raise InputError("sample weights are all zero; at least one must be positive")
    sample_size = min(int(np.count_nonzero(weights)), max_samples)
    cumulative_weights = np.cumsum(weights)
    positions = np.arange(sample_size) + rng.spawn_generator().random(sample_size)
    return cumulative_weights.searchsorted(positions * (cumulative_weights[-1] / sample_size))


def _convert_block(block: Rows) -> Float64Array:
    """Convert raw rows to dense float64, and reject infinite or oversized values."""
    values: NDArray[Any] = to_dense(block).astype(float)
    if values.size:
        to_finite_float32(np.where(np.isnan(values), 0, values))
    return values


def _evaluate_variables(
    variables: list[Variable], rows: Float64Array
) -> tuple[Float64Array, IndexArray]:
    """Return the surprises and the unit indices, each of shape (row_count, variable_count)."""
    surprises, unit_indices = zip(*(item.evaluate_rows(rows) for item in variables), strict=True)
    return np.column_stack(surprises), np.column_stack(unit_indices)
