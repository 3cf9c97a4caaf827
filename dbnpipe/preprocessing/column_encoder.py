"""One-hot encoding of categories, mean imputation, and missing-value indicators."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import BoolArray, Float32Array, Float64Array, IndexArray
from dbnpipe.preprocessing.bins import Bins
from dbnpipe.preprocessing.column_statistics import ColumnStatistics
from dbnpipe.preprocessing.level_selection import MAX_LEVELS, LevelPlan, fit_levels
from dbnpipe.preprocessing.levels import Levels
from dbnpipe.serialization.registry import serializable
from dbnpipe.tables.schema import Schema
from dbnpipe.utils.blockwise import Rows, subsample_evenly, to_dense

MAX_DECIMALS = 12  # a column that needs this many decimal places is not rounded
DECIMALS_SAMPLE_SIZE = 1000


@serializable(
    "ColumnEncoder",
    [
        "means",
        "numeric_columns",
        "incomplete_columns",
        "levels",
        "bounds",
        "decimals",
        "is_discretized",
    ],
)
@dataclass(eq=False)
class ColumnEncoder:
    """Expands raw rows to ``[numeric columns | one-hot columns | missing-value indicators]``.

    A missing value is imputed with the training mean. An unseen or rare category is all zeros,
    unless its column has an other level.

    Attributes
    ----------
    means : ndarray of shape (column_count,)
        The training mean of each raw column.
    numeric_columns : ndarray
        The indices of the raw columns that are not one-hot encoded.
    incomplete_columns : ndarray
        The indices of the raw columns with missing training values. Each has an indicator.
    levels : list of Levels
        One entry per categorical or discretized column.
    bounds : ndarray of shape (2, column_count) or None
        The training minimums and maximums. None if the data have no schema.
    decimals : ndarray of shape (column_count,) or None
        The decimal places of the training values. None if the data have no schema.
    is_discretized : bool
        Whether the setting `bins` applied. A Boltzmann machine then also models the indicators.
    """

    means: Float64Array
    numeric_columns: IndexArray
    incomplete_columns: IndexArray
    levels: list[Levels] = field(default_factory=list)
    bounds: Float64Array | None = None
    decimals: IndexArray | None = None
    is_discretized: bool = False

    @classmethod
    def create_numeric(cls, means: Float64Array) -> Self:
        """Create the encoder of numeric training data without missing values."""
        return cls(means, numeric_columns=np.arange(len(means)), incomplete_columns=np.arange(0))

    @classmethod
    def fit(
        cls, X: Rows, statistics: ColumnStatistics, schema: Schema | None, plan: LevelPlan
    ) -> Self:
        """Fit to the raw training rows `X`. Without a `schema`, all columns are numeric."""
        row_count, column_count = X.shape
        levels = fit_levels(X, schema, plan)
        encoder = cls(
            statistics.means,
            numeric_columns=np.setdiff1d(np.arange(column_count), [item.column for item in levels]),
            incomplete_columns=np.flatnonzero(statistics.observed_counts < row_count),
            levels=levels,
            is_discretized=plan.discretizes,
        )
        if schema or plan.discretizes:
            encoder.bounds = np.vstack([statistics.minimums, statistics.maximums])
            sample = to_dense(subsample_evenly(X, DECIMALS_SAMPLE_SIZE)[:])
            encoder.decimals = _count_decimals(sample)
            for item in levels:  # their values are exact, and an alphabet may exceed the data
                if not isinstance(item, Bins) and item.has_other:
                    encoder.bounds[:, item.column] = -np.inf, np.inf
                    encoder.decimals[item.column] = MAX_DECIMALS
        return encoder

    @property
    def adds_columns(self) -> bool:
        """Whether there are one-hot or indicator columns."""
        return bool(self.levels or len(self.incomplete_columns))

    @property
    def source_columns(self) -> IndexArray:
        """The index of the raw column behind each expanded column."""
        one_hot_sources = (np.full(len(item.frequencies), item.column) for item in self.levels)
        return np.concatenate([self.numeric_columns, *one_hot_sources, self.incomplete_columns])

    @cached_property
    def width(self) -> int:
        """The column count of expanded rows."""
        return len(self.source_columns)

    @cached_property
    def level_slices(self) -> list[slice]:
        """The expanded columns of each of `levels`."""
        sizes = [len(levels.frequencies) for levels in self.levels]
        return list(starmap(slice, pairwise(accumulate(sizes, initial=len(self.numeric_columns)))))

    @property
    def first_indicator(self) -> int:
        """The index of the first missing-value indicator among the expanded columns."""
        return self.width - len(self.incomplete_columns)

    def impute_numeric(self, values: NDArray[Any]) -> Float64Array:
        """Return the numeric columns of raw `values`, of shape (row_count, column_count)."""
        numbers = values.take(self.numeric_columns, axis=1)
        return np.where(np.isnan(numbers), self.means[self.numeric_columns], numbers)

    def write_binary_columns(self, values: NDArray[Any], out: Float32Array) -> None:
        """Write the one-hot columns and the indicators of raw `values` to zeros in `out`."""
        is_missing = np.isnan(values)
        for levels, columns in zip(self.levels, self.level_slices, strict=True):
            one_hot = out[:, columns]
            level_indices = levels.find_indices(values[:, levels.column])
            row_indices = np.flatnonzero(level_indices >= 0)
            one_hot[row_indices, level_indices[row_indices]] = 1
            one_hot[is_missing[:, levels.column]] = levels.frequencies
        out[:, self.first_indicator :] = is_missing[:, self.incomplete_columns]

    def inverse_transform(
        self, rows: NDArray[Any], uniforms: Float32Array | None = None
    ) -> Float64Array:
        """Convert expanded `rows` to raw ones.

        With `uniforms` in [0, 1), of the result's shape, `rows` are samples: a value is drawn from
        within each active level. Otherwise they are probabilities, and give point estimates.
        """
        values = np.empty((len(rows), len(self.means)))
        values[:, self.numeric_columns] = rows[:, : len(self.numeric_columns)]
        for levels, columns in zip(self.levels, self.level_slices, strict=True):
            if uniforms is None or columns.start == columns.stop:
                values[:, levels.column] = levels.estimate_values(rows[:, columns])
            else:
                indices = rows[:, columns].argmax(axis=1)
                values[:, levels.column] = levels.draw_values(indices, uniforms[:, levels.column])
        return values

    @property
    def needs_uniforms(self) -> bool:
        """Whether a level may stand for several values, of which a sample must draw one."""
        return self.is_discretized or any(levels.has_other for levels in self.levels)

    def compute_log_densities(self, values: NDArray[Any]) -> Float64Array:
        """Return the log probability of each row of raw `values`, given its bins."""
        log_densities = np.zeros(len(values))
        for levels in self.levels:
            if isinstance(levels, Bins):
                log_densities += levels.compute_log_densities(values[:, levels.column])
        return log_densities

    def get_imputed_mask(self, values: NDArray[Any]) -> BoolArray:
        """Return which entries of the expanded `values` are imputed. Indicators never are."""
        is_imputed = np.isnan(values)[:, self.source_columns]
        is_imputed[:, self.first_indicator :] = False
        return is_imputed

    def restore_nan(self, rows: Float32Array) -> Float32Array:
        """Return the expanded `rows` with NaN in every entry that an indicator marks as imputed."""
        indicator_count = len(self.incomplete_columns)
        if not indicator_count:
            return rows
        nan_pattern = np.zeros((len(rows), len(self.means)))
        nan_pattern[:, self.incomplete_columns] = np.where(rows[:, -indicator_count:], np.nan, 0)
        return np.where(self.get_imputed_mask(nan_pattern), np.float32(np.nan), rows)

    def mark_missing_values(self, values: NDArray[Any], rows: Float32Array) -> None:
        """Write NaN to the raw `values` wherever an indicator of the expanded `rows` is set."""
        row_indices, indicators = np.nonzero(rows[:, self.first_indicator :] > 0.5)
        values[row_indices, self.incomplete_columns[indicators]] = np.nan

    def clip_and_round(self, values: Float64Array) -> Float64Array:
        """Clip raw `values` to `bounds` and round them to `decimals`, if those are known."""
        if self.bounds is None or self.decimals is None:
            return values
        return self.round_values(values.clip(*self.bounds))

    def round_values(self, values: Float64Array, column: int | None = None) -> Float64Array:
        """Round raw rows, or the values of one `column`, to `decimals`."""
        assert self.decimals is not None
        decimals = self.decimals if column is None else self.decimals[column]
        factors = 10.0**decimals
        rounded = np.round(values * factors) / factors + 0  # adding zero turns -0.0 into 0.0
        return np.where(decimals < MAX_DECIMALS, rounded, values)

    def count_unseen_and_missing(self, values: NDArray[Any]) -> NDArray[np.int_]:
        """Count the raw `values` that training did not cover.

        Returns
        -------
        counts : ndarray of shape (2, column_count)
            Row 0 counts unseen or rare categories. Row 1 counts missing values in the columns
            that were complete in training.
        """
        is_missing = np.isnan(values)
        unseen_counts = np.zeros(len(self.means), int)
        for levels in self.levels:
            codes = values[:, levels.column]
            if levels.has_other:
                is_unseen = levels.find_indices(codes) == len(levels.frequencies) - 1
            elif len(levels.frequencies) == MAX_LEVELS and not isinstance(levels, Bins):
                is_unseen = codes < 0  # an embedding may know more categories
            else:
                is_unseen = levels.find_indices(codes) < 0
            unseen_counts[levels.column] = np.sum(is_unseen & ~is_missing[:, levels.column])
        missing_counts = is_missing.sum(axis=0)
        missing_counts[self.incomplete_columns] = 0
        return np.vstack([unseen_counts, missing_counts])


def _count_decimals(values: NDArray[Any]) -> IndexArray:
    """Return the fewest decimal places, up to `MAX_DECIMALS`, that represent each column."""
    is_exact = np.ones((MAX_DECIMALS + 1, values.shape[1]), bool)
    for decimal_count in range(MAX_DECIMALS):
        rounding_errors = np.abs(values.round(decimal_count) - values)
        is_exact[decimal_count] = ~(rounding_errors > 0).any(axis=0)  # NaN counts as exact
    return is_exact.argmax(axis=0)
