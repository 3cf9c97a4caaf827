"""Training on sparse rows in CSR format, in time proportional to their nonzero values."""

from dataclasses import replace

import numpy as np

from dbnpipe.backend import IndexArray
from dbnpipe.utils.blockwise import MappedRows, Rows, RowSubset, iterate_blocks


def get_csr_rows(rows: Rows) -> Rows | None:
    """Return a view of `rows` that yields `CsrBatch` blocks, if they have one."""
    if isinstance(rows, RowSubset):
        source = get_csr_rows(rows.source)
        return source and RowSubset(source, rows.indices)
    return rows.csr_rows if isinstance(rows, MappedRows) else None


def attach_update_intervals(
    csr_rows: Rows, column_count: int, indices: IndexArray, batch_size: int
) -> MappedRows:
    """Return `csr_rows` with the `CsrBatch.update_intervals` of batches from the rows `indices`."""
    counts = np.zeros(column_count)
    for block in iterate_blocks(len(indices), csr_rows.shape[1]):
        counts += np.bincount(csr_rows[indices[block]].indices, minlength=column_count)
    frequencies = counts.clip(min=1) / len(indices)
    intervals = (1 / (1 - (1 - frequencies) ** batch_size)).astype(np.float32)

    def attach_intervals(batch: Rows) -> Rows:
        return replace(batch, update_intervals=intervals)

    return MappedRows(csr_rows, attach_intervals, csr_rows.shape[1])
