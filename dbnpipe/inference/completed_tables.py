"""The output tables of `complete`: the source's own cells, with the missing ones imputed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dbnpipe.errors import InputError
from dbnpipe.tables.encoding import EncodedBatch, TableEncoder
from dbnpipe.tables.formatting import format_cells
from dbnpipe.tables.imputed_cells import fill_source_table
from dbnpipe.tables.schema import NUMERIC_KINDS, normalize_column_name
from dbnpipe.tables.table_reader import TableReader

MAX_EXACT_FLOAT = 2**53


class CompletedTables:
    """Builds one output table per batch of `encoder`, all with the same columns and types.

    Parameters
    ----------
    encoder : TableEncoder
        With ``keep_source=True``.
    has_typed_output : bool
        Whether the output format has types. Numeric features of a text file then become numbers.
    """

    def __init__(self, encoder: TableEncoder, *, has_typed_output: bool) -> None:
        self.encoder = encoder
        has_text_source = not all(reader.has_types for reader in encoder.tables)
        self._parses_numbers = has_typed_output and has_text_source
        self._common_types = _find_common_types(encoder.tables) if len(encoder.tables) > 1 else {}

    def create_table(self, batch: EncodedBatch, imputed_rows: NDArray[Any]) -> pa.Table:
        """Return the rows of `batch`, with the missing features from `imputed_rows`."""
        reader = batch.conventions.table
        table = fill_source_table(batch, self.encoder.codecs, imputed_rows)
        if not (self._common_types or self._parses_numbers):
            return table
        columns = dict(zip(reader.header, table.columns, strict=False))
        numbers = self._get_numeric_features(reader, imputed_rows) if self._parses_numbers else {}
        if not self._common_types:
            return pa.table(columns | numbers)
        output_columns = {}
        for name, cell_type in self._common_types.items():
            source_name = reader.get_column_name(name) if reader.has_column(name) else None
            if source_name in numbers:
                output_columns[name] = numbers[source_name]
            elif source_name is None:
                output_columns[name] = pa.nulls(len(table), cell_type)
            else:
                output_columns[name] = _cast_cells(columns[source_name].combine_chunks(), cell_type)
        return pa.table(output_columns)

    def _get_numeric_features(self, reader: TableReader, rows: NDArray[Any]) -> dict[str, pa.Array]:
        features = {}
        for column, values in zip(self.encoder.schema.columns, rows.T, strict=True):
            if column.kind not in NUMERIC_KINDS or column.categories:
                continue
            if column.kind == "integer" and (np.abs(values) > MAX_EXACT_FLOAT).any():
                raise InputError(
                    f"{reader.name}, column {column.name!r} has an integer that a floating-point "
                    "number would round; write .csv"
                )
            features[reader.get_column_name(column.name)] = pa.array(values)
        return features


def _find_common_types(readers: Sequence[TableReader]) -> dict[str, pa.DataType]:
    """Return a type for each column of any reader. It is text if their own types differ."""
    types: dict[str, set[pa.DataType]] = {}
    name_by_key: dict[str, str] = {}
    for reader in readers:
        batch = next(reader.iterate_source_batches(), None)
        source_types = batch.source_table.schema.types if batch and batch.source_table else []
        for name, cell_type in zip(reader.header, source_types, strict=False):
            is_first = reader is readers[0]  # its names may differ only in case
            key = normalize_column_name(name)
            common_name = name if is_first or name in types else name_by_key.get(key, name)
            name_by_key.setdefault(key, common_name)
            types.setdefault(common_name, set()).add(cell_type)
    return {name: _select_type(column_types - {pa.null()}) for name, column_types in types.items()}


def _select_type(cell_types: set[pa.DataType]) -> pa.DataType:
    if len(cell_types) == 1 and not any(map(pa.types.is_union, cell_types)):
        return cell_types.pop()
    if cell_types == {pa.int64(), pa.float64()}:  # pandas turns integers with NaN into floats
        return pa.float64()
    return pa.string()


def _cast_cells(cells: pa.Array, cell_type: pa.DataType) -> pa.Array:
    try:
        return format_cells(cells) if cell_type == pa.string() else cells.cast(cell_type)
    except pa.ArrowException as error:
        raise InputError(f"the input files have conflicting column types: {error}") from None
