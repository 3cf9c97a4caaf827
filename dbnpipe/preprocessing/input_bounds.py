"""The bounds on a model's inputs, which prevent extrapolation far beyond the training data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import BoolArray, Float64Array, IndexArray
from dbnpipe.preprocessing.column_statistics import ColumnStatistics
from dbnpipe.serialization.registry import serializable
from dbnpipe.utils.blockwise import Rows, iterate_blocks, to_dense

MAX_FLOAT32 = np.finfo(np.float32).max
MARGIN_FRACTION = 0.5  # of the training range, on each side


@serializable("InputBounds", ["lower", "upper", "fixed_columns"])
@dataclass(eq=False)
class InputBounds:
    """The interval to which each raw column is clipped.

    Attributes
    ----------
    lower, upper : ndarray of shape (column_count,)
        Infinite for a column with several categories, and NaN for one without training values.
    fixed_columns : ndarray
        The indices of the columns that were constant or empty in training. They always get the
        value `lower`, so that they cannot affect a prediction.
    """

    lower: Float64Array
    upper: Float64Array
    fixed_columns: IndexArray

    @classmethod
    def fit(cls, statistics: ColumnStatistics, numeric_columns: IndexArray) -> Self:
        """Derive the bounds from the raw training rows. Other columns are category codes."""
        ranges = statistics.maximums - statistics.minimums
        margins = np.where(ranges > 0, np.inf, 0)
        margins[numeric_columns] = MARGIN_FRACTION * ranges[numeric_columns]
        is_empty = statistics.observed_counts == 0
        margins[is_empty] = np.nan
        is_constant = (ranges == 0) & (statistics.observed_counts == statistics.X.shape[0])
        return cls(
            statistics.minimums - margins,
            statistics.maximums + margins,
            fixed_columns=np.flatnonzero(is_empty | is_constant),
        )

    @cached_property
    def preserves_zeros(self) -> bool:
        return bool(((self.lower <= 0) & (self.upper >= 0)).all())

    def clip_rows(self, values: NDArray[Any]) -> Float64Array:
        """Return a bounded copy of raw `values`, of shape (row_count, column_count)."""
        clipped = _clip_finite(values, self.lower, self.upper)
        if len(self.fixed_columns):
            clipped[:, self.fixed_columns] = self.lower[self.fixed_columns]
        return clipped

    def clip_stored_values(self, values: NDArray[Any], columns: IndexArray) -> Float64Array:
        """Bound the nonzero `values` of a sparse matrix, which are in `columns`."""
        return _clip_finite(values, self.lower[columns], self.upper[columns])

    def find_exceeded(self, values: NDArray[Any]) -> BoolArray:
        """Return which of the raw `values` are not missing, and are changed by `clip_rows`."""
        return ~((values >= self.lower) & (values <= self.upper)) & (values == values)

    def count_exceeded(self, rows: Rows) -> IndexArray:
        """Count `find_exceeded` by column, without making sparse `rows` dense."""
        if hasattr(rows, "nnz") and self.preserves_zeros:
            is_exceeded = (rows.data < self.lower[rows.indices]) | (
                rows.data > self.upper[rows.indices]
            )
            return np.bincount(rows.indices[is_exceeded], minlength=len(self.lower))
        counts = np.zeros(len(self.lower), np.intp)
        for block in iterate_blocks(*rows.shape):
            counts += self.find_exceeded(to_dense(rows[block])).sum(axis=0)
        return counts


def _clip_finite(values: NDArray[Any], lower: Float64Array, upper: Float64Array) -> Float64Array:
    """Clip `values`. One that overflows float32 becomes infinite, which scaling rejects."""
    clipped = np.maximum(values, lower)
    np.minimum(clipped, upper, out=clipped)
    if values.dtype.kind == "f":
        clipped[np.abs(values) > MAX_FLOAT32] = np.inf
    return clipped
