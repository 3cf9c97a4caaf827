"""Encoding the batches of a table as float64 rows, according to a schema."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.backend import BoolArray, Float64Array
from dbnpipe.errors import InputError
from dbnpipe.tables.cells import InvalidCellError, to_trimmed_text
from dbnpipe.tables.codecs import create_codec
from dbnpipe.tables.conventions import Conventions
from dbnpipe.tables.formatting import format_cells
from dbnpipe.tables.missing_values import MissingCounts, describe_missing_tokens
from dbnpipe.tables.schema import Column, Schema
from dbnpipe.tables.table_reader import ColumnBatch, TableReader

MAX_FLOAT32 = float(np.finfo(np.float32).max)
MAX_LISTED_COLUMNS = 10
MAX_QUOTED_CHARACTERS = 80

_TRAINING_HINT = "correct the value, or set data.missing, data.categories or data.drop"


class EncodedBatch(NamedTuple):
    """The output of `TableEncoder` for one batch."""

    rows: Float64Array  # (row_count, feature_count)
    extra_values: dict[str, Float64Array]  # of the extra columns, by name
    source: ColumnBatch
    conventions: Conventions

    def get_cells(self, name: str) -> pa.Array:
        """Return the cells of the column `name`, as the reader gave them."""
        return self.source.columns[self.conventions.table.get_column_index(name)]


class TableEncoder:
    """An iterable of `EncodedBatch` over the concatenation of some tables.

    Parameters
    ----------
    schema : Schema
        The features to encode. If `is_training`, iteration completes its columns and `day_first`.
    tables : sequence of TableReader
        Each must contain the features and the extra columns, in any order.
    extra_columns : sequence of Column
        Further columns to encode, such as the label.
    is_training : bool
        Whether to accept new categories, and to count the missing values.
    keep_source : bool
        Whether each batch needs its `ColumnBatch.source_table`.

    Attributes
    ----------
    identifier : str or None
        The schema's identifier column, if all tables have it.
    missing_counts : MissingCounts
        Complete after the last batch, if `is_training`.
    """

    def __init__(
        self,
        schema: Schema,
        tables: Sequence[TableReader],
        extra_columns: Sequence[Column] = (),
        *,
        is_training: bool = False,
        keep_source: bool = False,
    ) -> None:
        self.schema = schema
        self.tables = tables
        self.is_training = is_training
        self.keep_source = keep_source
        self.missing_counts: MissingCounts = {}
        columns_by_name = {column.name: column for column in [*schema.columns, *extra_columns]}
        self._columns = list(columns_by_name.values())
        self._extra_names = [column.name for column in extra_columns]
        for table in tables:
            if not is_training and len(table.unnamed_columns) == len(table.header):
                _name_columns_by_position(table, schema)
            self._check_columns_exist(table)

        self.identifier: str | None = None
        if schema.identifier and self._is_in_all_tables(schema.identifier):
            self.identifier = schema.identifier
        self.codecs = [
            create_codec(column, schema.extra_missing_tokens, is_training=is_training)
            for column in self._columns
        ]

    def __iter__(self) -> Iterator[EncodedBatch]:
        for table in self.tables:
            yield from self._encode_table(table)

    def describe_reading(self) -> list[str]:
        """Return the log lines on dropped columns and missing values, after training."""
        return [
            *self.schema.describe_dropped_columns(),
            *describe_missing_tokens(self.missing_counts),
        ]

    def _is_in_all_tables(self, column_name: str) -> bool:
        return all(table.has_column(column_name) for table in self.tables)

    def _check_columns_exist(self, table: TableReader) -> None:
        missing = [column.name for column in self._columns if not table.has_column(column.name)]
        if missing:
            noun = "column" if len(missing) == 1 else "columns"
            names = ", ".join(map(repr, missing[:MAX_LISTED_COLUMNS]))
            if len(missing) > MAX_LISTED_COLUMNS:
                names += f" and {len(missing) - MAX_LISTED_COLUMNS} more"
            if len(missing) == len(self._columns):
                names += "; if it has no header, set data.header to 0"
            raise InputError(f"{table.name} lacks the {noun} {names}")

    def _encode_table(self, table: TableReader) -> Iterator[EncodedBatch]:
        conventions = Conventions(table, self.tables, self.schema.day_first)
        text_names = [codec.column.name for codec in self.codecs if codec.reads_text]
        text_names += filter(table.has_column, filter(None, [self.identifier, self.schema.group]))
        if self.keep_source:
            batches = table.iterate_source_batches()
        else:
            batches = table.iterate_batches(set(map(table.get_column_index, text_names)))
        column_indices = [table.get_column_index(column.name) for column in self._columns]
        index_by_name = {column.name: index for index, column in enumerate(self._columns)}
        for batch in batches:
            cells_by_column = [batch.columns[index] for index in column_indices]
            values = self._encode_batch(batch, cells_by_column, conventions)
            if self.is_training:
                self.schema.day_first = conventions.day_first
            extra_values = {name: values[index_by_name[name]] for name in self._extra_names}
            yield EncodedBatch(
                values[: len(self.schema.columns)].T, extra_values, batch, conventions
            )

    def _encode_batch(
        self, batch: ColumnBatch, cells_by_column: list[pa.Array], conventions: Conventions
    ) -> Float64Array:
        """Return the values of shape (column_count, row_count): features, then extra columns."""

        def make_cell_error(column_index: int, row_index: int, reason: str) -> InputError:
            cell = format_cells(cells_by_column[column_index].slice(row_index, 1))[0].as_py()
            return InputError(
                f"{batch.locate_row(row_index)}, column {self._columns[column_index].name!r}: "
                f"{(cell or '')[:MAX_QUOTED_CHARACTERS]!r} {reason}"
            )

        values = np.empty((len(self._columns), batch.row_count))
        for column_index, codec in enumerate(self.codecs):
            try:
                values[column_index] = codec.encode(cells_by_column[column_index], conventions)
            except InvalidCellError as error:
                reason = error.reason
                if error.hint or self.is_training:
                    reason += f"; {error.hint or _TRAINING_HINT}"
                raise make_cell_error(column_index, error.row_index, reason) from None
            if self.is_training and codec.column.name == self.schema.weight:
                is_valid_weight = values[column_index] >= 0  # false for NaN
                if not is_valid_weight.all():
                    reason = "is not a valid sample weight; data.weight requires numbers >= 0"
                    raise make_cell_error(column_index, int(np.argmin(is_valid_weight)), reason)

        # A column with a missing value has the magnitude NaN, so the others need no further pass.
        magnitudes = np.maximum(values.max(axis=1), -values.min(axis=1))
        for column_index in np.flatnonzero(~(magnitudes <= MAX_FLOAT32)).tolist():
            is_too_large = np.abs(values[column_index]) > MAX_FLOAT32
            if is_too_large.any():
                reason = "is infinite, or too large for float32"
                raise make_cell_error(column_index, int(is_too_large.argmax()), reason)
            if self.is_training:
                is_missing = np.isnan(values[column_index])
                name = self._columns[column_index].name
                self._count_missing(
                    name, cells_by_column[column_index], is_missing, conventions.table.null_spelling
                )
        return values

    def _count_missing(
        self, name: str, cells: pa.Array, is_missing: BoolArray, null_spelling: str
    ) -> None:
        counts = Counter(self.missing_counts.get(name))
        counts[null_spelling] += cells.null_count
        if np.count_nonzero(is_missing) > cells.null_count:
            tokens, token_counts = pc.value_counts(cells.filter(is_missing).drop_null()).flatten()
            spellings = format_cells(tokens).to_pylist()
            for spelling, count in zip(spellings, token_counts.to_pylist(), strict=True):
                counts[spelling.strip()] += count
        self.missing_counts[name] = dict(+counts)


def _name_columns_by_position(table: TableReader, schema: Schema) -> None:
    """Name the columns of a headerless table after the training table's, based on their count."""
    label_name = schema.label.name if schema.label else None
    header = schema.header
    if header[-1] not in (*schema.names, *schema.dropped_columns, label_name):
        # A trailing separator added an empty column in training, which `table` may lack.
        first_batch = next(table.iterate_batches(), None)
        if first_batch and len(to_trimmed_text(first_batch.columns[-1], [""]).drop_null()):
            header = header[:-1]
    for names in (header, [name for name in header if name != label_name], schema.names):
        if len(names) == len(table.header):
            if names != table.header:
                table.set_header(names)
                listed_names = ", ".join(names[:MAX_LISTED_COLUMNS])
                ellipsis = ", ..." if len(names) > MAX_LISTED_COLUMNS else ""
                table.warn_once(
                    f"{table.name} has no header; reading its columns as {listed_names}{ellipsis}."
                )
            return
