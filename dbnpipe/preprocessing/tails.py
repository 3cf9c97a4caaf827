"""Logarithmic compression of the long tails of numeric columns.

An outlier, a sentinel such as 999999 or a heavy tail would dominate a column's standard deviation,
so that scaling flattens all other values. Compression keeps the order of the values, and is
invertible.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.serialization.registry import serializable

SPREAD_QUANTILE = 0.8
# In spreads. For normal data, one spread is 1.3 standard deviations.
FENCE_DISTANCE = 3
MIN_TAIL_DISTANCE = 8
TAIL_SCALE = 0.25
MIN_ROW_COUNT = 20
MAX_EXPANSION_FACTOR = 2  # limits the inverse, relative to the longest training tail


class RobustScale(NamedTuple):
    """The center and the spread of each column, which extreme values do not affect."""

    centers: Float64Array
    spreads: Float64Array  # 0 or NaN if the sample has too few distinct values


def compute_robust_scale(sample: NDArray[Any]) -> RobustScale:
    """Estimate the scale of each column of `sample`, ignoring NaN.

    Each distinct value counts once. Therefore, neither a frequent sentinel nor a majority of zeros
    decides the result.
    """
    values = np.sort(sample.T.astype(float, order="C"))
    distinct = values.copy()
    distinct[:, 1:][values[:, 1:] == values[:, :-1]] = np.nan
    centers = _compute_quantiles(distinct, 0.5)[:, None]
    row_spreads = _compute_quantiles(np.abs(values - centers), SPREAD_QUANTILE)
    spreads = _compute_quantiles(np.abs(distinct - centers), SPREAD_QUANTILE)
    spreads = np.where(row_spreads > 0, np.minimum(spreads, row_spreads), spreads)
    return RobustScale(centers[:, 0], spreads)


def _compute_quantiles(values: Float64Array, quantile: float) -> Float64Array:
    """Return the lower `quantile` of each row. `np.nanquantile` would loop over the rows."""
    counts = np.count_nonzero(~np.isnan(values), axis=1)
    indices = (quantile * (counts - 1).clip(min=0)).astype(int)
    return np.sort(values)[np.arange(len(values)), indices]


@serializable("TailCompression", ["columns", "fences", "scales", "limits"])
@dataclass(eq=False)
class TailCompression:
    """Replaces the distance `d` beyond a fence by ``scale * log(1 + d / scale)``.

    Attributes
    ----------
    columns : ndarray of shape (count,)
        The indices of the compressed columns.
    fences : ndarray of shape (2, count)
        The lower and the upper fence. Values between them are unchanged.
    scales : ndarray of shape (count,)
    limits : ndarray of shape (count,)
        The largest distance beyond a fence that `expand_values` returns.
    """

    columns: IndexArray
    fences: Float64Array
    scales: Float64Array
    limits: Float64Array

    @classmethod
    def fit(cls, sample: NDArray[Any], extremes: Float64Array, columns: IndexArray) -> Self | None:
        """Fit to those `columns` that have a long tail. Return None if there are none.

        Parameters
        ----------
        sample : ndarray of shape (sample_size, column_count)
        extremes : ndarray of shape (2, column_count)
            The minimums and maximums of all rows.
        columns : ndarray
            The indices of the candidates.
        """
        sample = sample[:, columns]
        centers, spreads = compute_robust_scale(sample)
        distances = np.abs(extremes[:, columns] - centers)
        has_scale = (spreads > 0) & (np.count_nonzero(sample == sample, axis=0) >= MIN_ROW_COUNT)
        is_long = has_scale & (distances > MIN_TAIL_DISTANCE * spreads)
        is_selected = is_long.any(axis=0)
        if not is_selected.any():
            return None
        fence_offsets = np.array([[-FENCE_DISTANCE], [FENCE_DISTANCE]]) * spreads
        return cls(
            columns[is_selected],
            fences=(centers + fence_offsets)[:, is_selected],
            scales=TAIL_SCALE * spreads[is_selected],
            limits=MAX_EXPANSION_FACTOR * distances.max(axis=0)[is_selected],
        )

    def compress_values(self, values: NDArray[Any]) -> Float64Array:
        """Return a compressed copy of `values`, of shape (row_count, column_count)."""
        inner, excess = self._split_at_fences(values)
        distances = self.scales * np.log1p(np.abs(excess) / self.scales)
        return self._replace_columns(values, inner + np.copysign(distances, excess))

    def expand_values(self, values: NDArray[Any]) -> Float64Array:
        """Invert `compress_values`."""
        inner, excess = self._split_at_fences(values)
        exponents = np.minimum(np.abs(excess) / self.scales, np.log1p(self.limits / self.scales))
        distances = self.scales * np.expm1(exponents)
        return self._replace_columns(values, inner + np.copysign(distances, excess))

    def compute_log_derivatives(self, values: NDArray[Any]) -> Float64Array:
        """Return the log derivative of `compress_values` in `columns`, with 0 for NaN."""
        _, excess = self._split_at_fences(values)
        return -np.log1p(np.abs(np.nan_to_num(excess)) / self.scales)

    def _split_at_fences(self, values: NDArray[Any]) -> tuple[Float64Array, Float64Array]:
        selected = values[:, self.columns]
        inner = selected.clip(*self.fences)
        return inner, selected - inner

    def _replace_columns(self, values: NDArray[Any], new_columns: Float64Array) -> Float64Array:
        result = values.astype(float)
        result[:, self.columns] = new_columns
        return result
