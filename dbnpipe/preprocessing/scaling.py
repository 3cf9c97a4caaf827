"""The scaling methods for numeric columns, and the rule that resolves ``scale="auto"``."""

import numpy as np

from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.preprocessing.column_statistics import ColumnStatistics
from dbnpipe.preprocessing.tails import TailCompression
from dbnpipe.utils.blockwise import subsample_evenly, to_dense

# In a wide matrix, a few columns of small range, such as an image's corners, are tolerated.
MIN_WIDE_COLUMN_COUNT = 64
MAX_SPARSE_DENSITY = 0.1
MIN_TAIL_SAMPLE_ROWS = 200
MAX_TAIL_SAMPLE_CELLS = 500_000
MAX_POOLED_SAMPLE_CELLS = 20_000

SCALING_DESCRIPTIONS = {
    "none": "not scaled",
    "range": "scaled to [0, 1] by their common range",
    "columns": "scaled to [0, 1] column by column",
    "standard": "standardized",
}


def choose_scaling(
    statistics: ColumnStatistics, numeric_columns: IndexArray, *, is_image: bool
) -> str:
    """Return the key of `SCALING_DESCRIPTIONS` that suits the `numeric_columns`."""
    minimums = statistics.minimums[numeric_columns]
    maximums = statistics.maximums[numeric_columns]
    minimum = minimums.min(initial=np.inf)
    maximum = maximums.max(initial=-np.inf)
    in_unit_range = minimum >= 0 and maximum <= 1
    if is_image:
        return "none" if in_unit_range else "range"

    is_wide = len(numeric_columns) >= MIN_WIDE_COLUMN_COUNT
    is_varying = minimums < maximums
    full_range = 1 if in_unit_range else maximum - minimum
    covers_half_range = (maximums - minimums > full_range / 2)[is_varying]
    if in_unit_range:
        has_common_scale = covers_half_range.mean() > 0.5 if is_wide else covers_half_range.all()
        return "none" if has_common_scale else "columns"

    full_range_count = np.count_nonzero((minimums == minimum) & (maximums == maximum))
    if full_range_count > max(1, is_varying.sum() / 2) and (is_wide or covers_half_range.all()):
        return "range"
    # Standardizing sparse counts would amplify rare ones, and destroy the zeros that kernels skip.
    return "columns" if are_sparse_counts(statistics, numeric_columns) else "standard"


def are_sparse_counts(statistics: ColumnStatistics, numeric_columns: IndexArray) -> bool:
    """Return whether the `numeric_columns` are many, non-negative and mostly zero."""
    return (
        len(numeric_columns) >= MIN_WIDE_COLUMN_COUNT
        and statistics.minimums[numeric_columns].min() >= 0
        and statistics.density < MAX_SPARSE_DENSITY
    )


def fit_tail_compression(
    statistics: ColumnStatistics, numeric_columns: IndexArray
) -> TailCompression | None:
    """Fit a compression to the long-tailed `numeric_columns`, unless they are pixels or counts."""
    if are_sparse_counts(statistics, numeric_columns):
        return None
    sample_size = max(MIN_TAIL_SAMPLE_ROWS, MAX_TAIL_SAMPLE_CELLS // statistics.X.shape[1])
    sample = to_dense(subsample_evenly(statistics.X, sample_size)[:])
    extremes = np.vstack([statistics.minimums, statistics.maximums])
    if has_wide_common_scale(statistics, numeric_columns):
        # A pixel that is rarely set has no outliers, but a sentinel in every column stands out.
        pooled_values = sample[:, numeric_columns].reshape(-1, 1)
        pooled_sample = pooled_values[:: 1 + len(pooled_values) // MAX_POOLED_SAMPLE_CELLS]
        pooled_extremes = np.sort(extremes[:, numeric_columns], axis=None)[[0, -1], None]
        if not TailCompression.fit(pooled_sample, pooled_extremes, np.arange(1)):
            return None
    return TailCompression.fit(sample, extremes, numeric_columns)


def has_wide_common_scale(statistics: ColumnStatistics, numeric_columns: IndexArray) -> bool:
    """Return whether the `numeric_columns` are many and share one range, as pixels do."""
    return len(numeric_columns) >= MIN_WIDE_COLUMN_COUNT and (
        choose_scaling(statistics, numeric_columns, is_image=False) in ("none", "range")
    )


def compute_offsets_and_divisors(
    scaling: str, statistics: ColumnStatistics, numeric_columns: IndexArray
) -> tuple[Float64Array, Float64Array]:
    """Return the terms of ``(x - offsets) / divisors``. A zero divisor is replaced by 1."""
    minimums = statistics.minimums[numeric_columns]
    maximums = statistics.maximums[numeric_columns]
    if scaling == "standard":
        stds = statistics.stds[numeric_columns]
        is_varying = (minimums < maximums) & (stds > 0)  # rounding can give a constant a std
        return statistics.means[numeric_columns], np.where(is_varying, stds, 1)
    if scaling == "range":
        minimums[:] = minimums.min(initial=np.inf)
        maximums[:] = maximums.max(initial=-np.inf)
    return minimums, np.where(minimums < maximums, maximums - minimums, 1)
