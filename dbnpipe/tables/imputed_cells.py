"""Writing imputed values into the missing cells of a source. No other cell changes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dbnpipe.backend import IndexArray
from dbnpipe.tables.cells import is_string_like, to_union_array
from dbnpipe.tables.codecs.base import Codec
from dbnpipe.tables.conventions import Conventions
from dbnpipe.tables.encoding import EncodedBatch
from dbnpipe.tables.formatting import format_cells
from dbnpipe.tables.schema import NUMERIC_KINDS, TEMPORAL_KINDS

MAX_EXAMPLE_COUNT = 30  # known cells that show how a column is spelled


class ImputedCells(NamedTuple):
    """The imputed values of one column of a batch."""

    column_index: int  # in the source
    row_indices: IndexArray
    values: NDArray[Any]  # encoded, of shape (len(row_indices),)
    codec: Codec
    examples: pa.Array
    conventions: Conventions

    def decode_as(self, cell_type: pa.DataType) -> pa.Array:
        """Return the values as `cell_type` if that can hold them, or else in their own type."""
        if pa.types.is_dictionary(cell_type):
            return self.decode_as(cell_type.value_type)
        if not (pa.types.is_null(cell_type) or pa.types.is_union(cell_type)):
            with suppress(pa.ArrowException):
                return self._cast_values(cell_type)
        return self.codec.decode(self.values)

    def _cast_values(self, cell_type: pa.DataType) -> pa.Array:
        kind = self.codec.column.kind
        if kind in TEMPORAL_KINDS and pa.types.is_temporal(cell_type):
            return self.codec.decode(self.values).cast(cell_type, safe=False)
        if kind in NUMERIC_KINDS and not is_string_like(cell_type):
            is_integer = pa.types.is_integer(cell_type) or pa.types.is_boolean(cell_type)
            return pa.array(self.values.round() if is_integer else self.values).cast(cell_type)
        text = self.codec.decode_to_text(self.values, self.examples, self.conventions)
        return text.cast(cell_type)


def iterate_imputed_cells(
    batch: EncodedBatch, codecs: Sequence[Codec], imputed_rows: NDArray[Any]
) -> Iterator[ImputedCells]:
    """Yield the values of `imputed_rows`, of the shape of `batch.rows`, where that has NaN."""
    is_missing = np.isnan(batch.rows)
    for feature_index in np.flatnonzero(is_missing.any(axis=0)).tolist():
        codec = codecs[feature_index]
        values = imputed_rows[:, feature_index].astype(float)
        # A column without any training value has nothing to impute.
        is_empty = codec.column.is_categorical and not codec.column.categories
        is_imputed = ~np.isnan(values) & (not is_empty)
        row_indices = np.flatnonzero(is_missing[:, feature_index] & is_imputed)
        example_indices = np.flatnonzero(~is_missing[:, feature_index])[:MAX_EXAMPLE_COUNT]
        yield ImputedCells(
            batch.conventions.table.get_column_index(codec.column.name),
            row_indices,
            values[row_indices],
            codec,
            batch.get_cells(codec.column.name).take(example_indices),
            batch.conventions,
        )


def fill_source_table(
    batch: EncodedBatch, codecs: Sequence[Codec], imputed_rows: NDArray[Any]
) -> pa.Table:
    """Return the source table of `batch`, with the missing features from `imputed_rows`."""
    table = batch.source.source_table
    assert table is not None
    for imputed in iterate_imputed_cells(batch, codecs, imputed_rows):
        index = imputed.column_index
        cells = _replace_cells(table.column(index).combine_chunks(), imputed)
        table = table.set_column(index, table.field(index).with_type(cells.type), cells)
    return table


def _replace_cells(cells: pa.Array, imputed: ImputedCells) -> pa.Array:
    # Polars exports string views, but Arrow cannot select from them.
    if pa.types.is_string_view(cells.type):
        return _replace_cells(cells.cast(pa.large_string()), imputed).cast(cells.type)
    replacements = imputed.decode_as(cells.type)
    indices = np.arange(len(cells))
    indices[imputed.row_indices] = len(cells) + np.arange(len(replacements))
    if pa.types.is_union(cells.type):
        if pa.types.is_integer(replacements.type):  # a worksheet has one type of number
            replacements = replacements.cast(pa.float64())
        values = [*cells.to_pylist(), *replacements.to_pylist()]
        return to_union_array([values[index] for index in indices])
    if pa.types.is_dictionary(cells.type) and replacements.type == cells.type.value_type:
        return _replace_categories(cells, replacements, indices)
    if cells.null_count == len(cells):
        cells = pa.nulls(len(cells), replacements.type)
    elif replacements.type != cells.type:
        cells = format_cells(cells)
        replacements = format_cells(replacements)
    return pa.concat_arrays([cells, replacements]).take(indices)


def _replace_categories(
    cells: pa.DictionaryArray, replacements: pa.Array, indices: IndexArray
) -> pa.DictionaryArray:
    """Select `indices` from `cells` and `replacements`. The declared levels keep their order."""
    levels = pc.unique(pa.concat_arrays([cells.dictionary, replacements]))
    new_codes = pc.index_in(format_cells(replacements), format_cells(levels))
    codes = pa.concat_arrays([cells.indices, new_codes.cast(cells.type.index_type)])
    return pa.DictionaryArray.from_arrays(codes.take(indices), levels, ordered=cells.type.ordered)
