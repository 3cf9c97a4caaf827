"""Removing the rows of a text file or a worksheet that are not data."""

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.tables.cells import is_text, to_trimmed_text
from dbnpipe.tables.header_detection import match_numeric_cells
from dbnpipe.tables.table_reader import ColumnBatch

_TOTALS_CAPTION = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def drop_blank_rows(batch: ColumnBatch, null_spelling: str = "") -> ColumnBatch:
    """Remove the rows of empty cells. A null cell is one unless it stands for `null_spelling`."""
    has_value = pa.repeat(False, batch.row_count)
    for cells in batch.columns:
        values = to_trimmed_text(cells, [""]) if is_text(cells) else cells
        has_value = pc.or_(has_value, values.is_valid())
        if null_spelling:
            has_value = pc.or_(has_value, cells.is_null())
        if not has_value.false_count:
            return batch
    return batch.select_rows(np.flatnonzero(has_value))


def drop_totals_row(
    batches: Iterable[ColumnBatch], warn: Callable[[str], None]
) -> Iterator[ColumnBatch]:
    """Yield the non-empty batches, without the table's last row if it contains totals."""
    last_batch = None
    for batch in batches:
        if batch.row_count:
            if last_batch is not None:
                yield last_batch
            last_batch = batch
    if last_batch is None:
        return
    if _has_totals_row(last_batch):
        location = last_batch.locate_row(last_batch.row_count - 1)
        warn(f"Dropped {location}: it is a row of totals.")
        last_batch = last_batch.select_rows(np.arange(last_batch.row_count - 1))
    if last_batch.row_count:
        yield last_batch


def _has_totals_row(batch: ColumnBatch) -> bool:
    """Return whether the last row is a caption like "Total", followed only by numbers."""
    last_row = [str(cells[-1].as_py() or "").strip() for cells in batch.columns]
    nonblank_indices = [index for index, cell in enumerate(last_row) if cell]
    if not nonblank_indices:
        return False
    caption_index, *value_indices = nonblank_indices
    caption = last_row[caption_index]
    if not _TOTALS_CAPTION.fullmatch(caption):
        return False
    # A caption that occurs in other rows too is a category.
    if pc.equal(to_trimmed_text(batch.columns[caption_index], []), caption).true_count != 1:
        return False
    return not match_numeric_cells([last_row[index] for index in value_indices]).false_count
