"""Per-column statistics, computed block by block."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import CPU, Float64Array
from dbnpipe.preprocessing.conversion import is_kernel_compatible, to_finite_float32, to_float32
from dbnpipe.utils.blockwise import Rows, RowSubset, is_sparse, iterate_blocks, to_dense

# The kernel sums in float32, so short partial sums limit the rounding error.
ROWS_PER_PARTIAL_SUM = 256
MAX_PARTIAL_SUMS = 64
ZERO_COPY_BLOCK_FACTOR = 16  # blocks that are read in place cost no memory, and can be larger


class ColumnStatistics:
    """Statistics of each column of `X`, ignoring NaN. An infinite value raises `InputError`.

    Attributes
    ----------
    minimums, maximums, means : ndarray of shape (column_count,)
        Zero for a column whose values are all missing.
    observed_counts : ndarray of shape (column_count,)
        The number of values that are not NaN.
    density : float
        The fraction of all values that are nonzero or NaN.
    """

    def __init__(self, X: Rows) -> None:
        self.X = X
        row_count, column_count = X.shape
        self.observed_counts = np.full(column_count, row_count)
        self.minimums = np.full(column_count, np.nan)
        self.maximums = np.full(column_count, np.nan)
        self._sums = np.zeros(column_count)
        self._nonzero_count = 0
        self._implicit_zero_counts = np.zeros(column_count, int)
        if is_sparse(X):
            self._scan_sparse_rows()
        else:
            self._scan_dense_rows()
        self.minimums = np.nan_to_num(self.minimums)
        self.maximums = np.nan_to_num(self.maximums)
        self.means = self._sums / np.maximum(self.observed_counts, 1)
        self.density = self._nonzero_count / (row_count * column_count)

    @cached_property
    def stds(self) -> Float64Array:
        """The population standard deviations, which take a second pass over the rows."""
        has_nan = self.observed_counts.min() < self.X.shape[0]
        squared_sums = self._implicit_zero_counts * self.means**2
        if is_sparse(self.X):
            for columns, values in _iterate_stored_values(self.X):
                np.add.at(squared_sums, columns, np.nan_to_num(values - self.means[columns]) ** 2)
        else:
            for block in iterate_blocks(*self.X.shape):
                centered = to_dense(self.X[block]) - self.means
                if has_nan:
                    centered[np.isnan(centered)] = 0
                squared_sums += np.einsum("ij,ij->j", centered, centered)
        return np.sqrt(squared_sums / np.maximum(self.observed_counts, 1))

    def _scan_dense_rows(self) -> None:
        for block in iterate_blocks(*self.X.shape):
            values = to_dense(self.X[block])
            self.minimums = np.fmin(self.minimums, np.fmin.reduce(values))
            self.maximums = np.fmax(self.maximums, np.fmax.reduce(values))
            self._check_range()
            block_sums = values.sum(axis=0, dtype=float)
            if np.isnan(block_sums).any():
                block_sums = np.nansum(values, axis=0, dtype=float)
                self.observed_counts -= np.isnan(values).sum(axis=0)
            self._sums += block_sums
            self._nonzero_count += int(np.count_nonzero(values != 0))

    def _scan_sparse_rows(self) -> None:
        self._implicit_zero_counts += self.X.shape[0]
        for columns, values in _iterate_stored_values(self.X):
            np.fmin.at(self.minimums, columns, values)
            np.fmax.at(self.maximums, columns, values)
            self._check_range()
            np.add.at(self._sums, columns, np.nan_to_num(values))
            np.subtract.at(self.observed_counts, columns[np.isnan(values)], 1)
            np.subtract.at(self._implicit_zero_counts, columns, 1)
            self._nonzero_count += int(np.count_nonzero(values))
        has_zero = self._implicit_zero_counts > 0
        np.fmin(self.minimums, 0, out=self.minimums, where=has_zero)
        np.fmax(self.maximums, 0, out=self.maximums, where=has_zero)

    def _check_range(self) -> None:
        """Reject values outside float32's range before they can overflow the sums."""
        extremes = [self.minimums, self.maximums]
        to_finite_float32(np.nan_to_num(extremes, posinf=np.inf, neginf=-np.inf))


def _iterate_stored_values(X: Rows) -> Iterator[tuple[NDArray[Any], Float64Array]]:
    """Yield the column indices and the values of each block of the sparse rows `X`."""
    source = X
    while isinstance(source, RowSubset):
        source = source.source
    for block in iterate_blocks(X.shape[0], source.nnz // source.shape[0] + 1):
        rows = X[block]
        rows.sum_duplicates()  # X is unchanged, since a SciPy slice is a copy
        yield rows.indices, rows.data.astype(float)


class MinMaxMean(NamedTuple):
    """The range of a whole matrix, and the mean of each of its columns."""

    minimum: float
    maximum: float
    means: Float64Array


def scan_min_max_mean(X: Rows) -> MinMaxMean | None:
    """Summarize `X` faster than `ColumnStatistics` does. Return None if a value is not finite."""
    row_count, column_count = X.shape
    if is_sparse(X):
        statistics = ColumnStatistics(X)
        extremes = float(statistics.minimums.min()), float(statistics.maximums.max())
        has_nan = statistics.observed_counts.min() < row_count
        return None if has_nan else MinMaxMean(*extremes, statistics.means)
    block_width = column_count
    if is_kernel_compatible(X):
        block_width = max(1, column_count // ZERO_COPY_BLOCK_FACTOR)
    minimum = np.inf
    maximum = -np.inf
    sums = np.zeros(column_count)
    for block in iterate_blocks(row_count, block_width):
        values = to_float32(to_dense(X[block]))
        partial_sum_count = min(1 + len(values) // ROWS_PER_PARTIAL_SUM, MAX_PARTIAL_SUMS)
        partial_sums = CPU.allocate_aligned(partial_sum_count, column_count)
        block_minimum, block_maximum = CPU.compute_value_range(values, partial_sums)
        minimum = min(minimum, block_minimum)
        maximum = max(maximum, block_maximum)
        sums += partial_sums.sum(axis=0, dtype=float)
    if not np.isfinite(sums).all():
        return None
    return MinMaxMean(minimum, maximum, sums / row_count)
