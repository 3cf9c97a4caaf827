"""Sampling the cells of each column from all parts of a dataset, to infer its type."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.errors import InputError
from dbnpipe.tables.cells import is_numeric, is_text, to_category_text
from dbnpipe.tables.formatting import format_cells
from dbnpipe.tables.missing_values import list_missing_tokens
from dbnpipe.tables.table_reader import ColumnBatch, TableReader
from dbnpipe.tables.value_kinds import ColumnSample

MAX_SAMPLE_ROWS = 20_000
MIN_SAMPLE_ROWS = 200
MAX_SAMPLE_CELLS = 1_000_000
MAX_SAMPLED_TABLES = 32
MIN_VALUE_COUNT = 100  # with fewer values in the sample, a column is searched for more


def sample_columns(
    tables: Sequence[TableReader], names: list[str], extra_missing_tokens: list[str]
) -> tuple[dict[str, ColumnSample], int]:
    """Sample the columns `names`, which every table must have.

    Returns
    -------
    samples : dict of str to ColumnSample
    row_count : int
        The number of rows in the sample.
    """
    max_row_count = min(max(MIN_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(names)), MAX_SAMPLE_ROWS)
    table_indices = np.linspace(0, len(tables) - 1, min(len(tables), MAX_SAMPLED_TABLES))
    chunks: dict[str, list[pa.Array]] = {name: [] for name in names}
    row_count = 0
    is_complete = len(table_indices) == len(tables)
    for table_index in table_indices.round().astype(int):
        table = tables[table_index]
        step = max(1, table.estimate_row_count() * len(table_indices) // max_row_count)
        is_complete &= step == 1
        for batch in table.iterate_sample_batches(step):
            _append_cells(chunks, table, batch)
            row_count += batch.row_count

    if not is_complete:
        missing_tokens = list_missing_tokens(extra_missing_tokens)
        # An unnamed, empty column usually comes from trailing separators.
        sparse_names = [
            name
            for name in names
            if _count_values(chunks[name], missing_tokens) < MIN_VALUE_COUNT
            and (name not in tables[0].unnamed_columns or not row_count)
        ]
        chunks |= _search_for_values(tables, sparse_names, missing_tokens)
    elif not row_count:
        raise InputError(f"{tables[0].name} has no rows")
    return {name: _create_sample(name, chunks[name], tables) for name in names}, row_count


def _append_cells(
    chunks: dict[str, list[pa.Array]], table: TableReader, batch: ColumnBatch
) -> None:
    for name, column_chunks in chunks.items():
        if table.has_column(name):  # the encoder reports an absent one
            cells = batch.columns[table.get_column_index(name)].drop_null()
            if is_text(cells) and pc.min(pc.binary_length(cells)).as_py() == 0:
                cells = cells.filter(pc.not_equal(cells, ""))
            if len(cells):
                column_chunks.append(cells)


def _count_values(chunks: Iterable[pa.Array], missing_tokens: list[str]) -> int:
    """Count the non-missing cells, but stop once there are enough."""
    count = 0
    for cells in chunks:
        if count < MIN_VALUE_COUNT:
            null_count = to_category_text(cells, missing_tokens).null_count if is_text(cells) else 0
            count += len(cells) - null_count
    return count


def _search_for_values(
    tables: Sequence[TableReader], names: list[str], missing_tokens: list[str]
) -> dict[str, list[pa.Array]]:
    """Read rows in order until each of the columns `names` has enough values."""
    chunks: dict[str, list[pa.Array]] = {name: [] for name in names}
    pending_counts = dict.fromkeys(names, MIN_VALUE_COUNT)
    for table in tables if names else ():
        text_columns = [table.get_column_index(name) for name in names if table.has_column(name)]
        for batch in table.iterate_batches(text_columns):
            batch_chunks: dict[str, list[pa.Array]] = {name: [] for name in pending_counts}
            _append_cells(batch_chunks, table, batch)
            for name, new_chunks in batch_chunks.items():
                value_count = _count_values(new_chunks, missing_tokens)
                # Of a batch that has only tokens, keep one of each, so that memory stays bounded.
                chunks[name] += new_chunks if value_count else map(pc.unique, new_chunks)
                pending_counts[name] -= value_count
                if pending_counts[name] <= 0:
                    del pending_counts[name]
            if not pending_counts:
                return chunks
    return chunks


def _create_sample(
    name: str, chunks: list[pa.Array], tables: Sequence[TableReader]
) -> ColumnSample:
    if len({cells.type for cells in chunks}) > 1:
        if all(map(is_numeric, chunks)):
            chunks = [cells.cast(pa.float64(), safe=False) for cells in chunks]
        else:
            chunks = list(map(format_cells, chunks))
    first_table = tables[0]
    index = first_table.get_column_index(name)
    return ColumnSample(
        name,
        pa.concat_arrays(chunks) if chunks else pa.array([], pa.string()),
        declared_type=first_table.get_declared_type(index),
        declared_levels=first_table.get_declared_levels(index),
        is_na_literal=all(table.is_na_literal for table in tables),
    )
