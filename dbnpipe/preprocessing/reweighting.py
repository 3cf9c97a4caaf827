"""Sequence reweighting, which keeps a cluster of near-duplicates from dominating training."""

from typing import cast

import numpy as np

from dbnpipe import limits
from dbnpipe.backend import CPU, CsrBatch, Float32Array, Float64Array
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.level_selection import MAX_LEVELS
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.utils.blockwise import iterate_blocks, to_dense

REFERENCE_ROWS_PER_BLOCK = 96  # their one-hot matrix stays in the cache
VALUES_PER_BLOCK = 2**17


def count_similar_rows(data: PreprocessedData, min_identity: float) -> Float64Array:
    """Count for each row those that equal it in a fraction `min_identity` of the raw columns.

    The count includes the row itself, and no other row of weight 0. A missing value equals nothing.
    """
    row_count, column_count = data.raw_rows.shape
    limits.check_limit(limits.MAX_REWEIGHTED_ROWS, row_count, "rows", "the data for reweighting")
    values = to_dense(data.raw_rows[:])
    is_observed = ~np.isnan(values)
    units = np.empty(values.shape, np.intp)  # each distinct value of each column is one unit
    unit_count = 0
    for column in range(column_count):
        distinct_values, indices = np.unique(values[:, column], return_inverse=True)
        if len(distinct_values) > MAX_LEVELS:
            name = data.preprocessor.get_column_name(column)
            raise InputError(
                f"reweighting requires discrete columns, but {name!r} "
                f"has {len(distinct_values):,} distinct values"
            )
        units[:, column] = unit_count + indices
        unit_count += len(distinct_values)

    has_weight = np.ones(row_count, bool) if data.sample_weight is None else data.sample_weight > 0
    min_matches = min_identity * column_count - 1e-6
    counts = np.zeros(row_count)
    for start in range(0, row_count, REFERENCE_ROWS_PER_BLOCK):
        references = slice(start, start + REFERENCE_ROWS_PER_BLOCK)
        one_hot = np.zeros((unit_count, len(units[references])), np.float32)
        is_counted = is_observed[references] & has_weight[references, None]
        np.put_along_axis(one_hot, units[references].T, is_counted.T, axis=0)
        matrix = CPU.pack_matrix(one_hot)
        for block in iterate_blocks(row_count, REFERENCE_ROWS_PER_BLOCK, VALUES_PER_BLOCK):
            block_units = units[block]
            batch = CsrBatch(
                indptr=np.arange(len(block_units) + 1) * column_count,
                indices=block_units.ravel(),
                data=np.ones(block_units.size, np.float32),
            )
            matches = CPU.allocate_aligned(len(block_units), one_hot.shape[1])
            matrix.matmul(cast(Float32Array, batch), mean=matches)
            counts[block] += np.count_nonzero(matches >= min_matches, axis=1)
    return np.maximum(counts, 1)
