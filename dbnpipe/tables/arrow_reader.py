"""The reader for sources with typed columns, and the conversion of data frames to Arrow."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings
from dbnpipe.tables.cells import is_numeric, to_category_text
from dbnpipe.tables.formatting import format_cells, format_objects
from dbnpipe.tables.table_reader import ColumnBatch, TableReader, select_sample_indices
from dbnpipe.utils.frames import is_pandas_frame

# A data frame of any library, a list of dicts or a 2-D array. They have no common base class.
type TabularInput = Any


class ArrowReader(TableReader):
    """A table of record batches.

    Parameters
    ----------
    name : str
        The name of the table in messages.
    schema : pyarrow.Schema
        That of the record batches.
    row_count : int
    read_record_batches : callable
        Takes the maximum row count of a batch, and yields all rows.
    settings : DataSettings
    header : sequence of str, optional
        The names of the first columns of `schema`, if the others are not data.
    index_name : str, optional
        The column that was restored from a pandas index.
    """

    def __init__(
        self,
        name: str,
        schema: pa.Schema,
        row_count: int,
        read_record_batches: Callable[[int], Iterable[pa.RecordBatch]],
        settings: DataSettings,
        header: Sequence[str] | None = None,
        index_name: str | None = None,
    ) -> None:
        super().__init__(name, schema.names if header is None else header, settings)
        self.index_name = index_name
        self._schema = schema
        self._row_count = row_count
        self._read_record_batches = read_record_batches
        if not self.header:
            raise InputError(f"{name} has no columns")

    def iterate_batches(self, text_columns: Collection[int] = ()) -> Iterator[ColumnBatch]:
        return starmap(self._create_batch, self._iterate_record_batches())

    def iterate_source_batches(self) -> Iterator[ColumnBatch]:
        for first_index, records in self._iterate_record_batches():
            source_table = pa.Table.from_batches([records])
            yield self._create_batch(first_index, records)._replace(source_table=source_table)

    def iterate_sample_batches(self, step: int) -> Iterator[ColumnBatch]:
        for first_index, records in self._iterate_record_batches():
            indices = select_sample_indices(first_index, len(records), step)
            # `take` does not support every type, but slicing does.
            runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
            if len(indices):
                slices = [records.slice(run[0], len(run)) for run in runs]
                yield self._create_batch(first_index, pa.concat_batches(slices))

    def estimate_row_count(self) -> int:
        return self._row_count

    def get_declared_type(self, index: int) -> pa.DataType | None:
        return self._schema.field(index).type

    def get_declared_levels(self, index: int) -> tuple[str, ...]:
        if not (pa.types.is_dictionary(self.get_declared_type(index)) and self._row_count):
            return ()
        levels = _cast_to_supported_type(self._first_records.column(index).dictionary)
        return tuple(pc.unique(to_category_text(levels, [""]).drop_null()).to_pylist())

    @cached_property
    def _first_records(self) -> pa.RecordBatch:
        return next(self._iterate_record_batches())[1]

    def _iterate_record_batches(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield the index of the first row of each non-empty batch, and the batch."""
        first_index = 0
        try:
            for records in filter(len, self._read_record_batches(self.rows_per_batch)):
                yield first_index, records
                first_index += len(records)
        except (pa.ArrowInvalid, OSError) as error:
            raise InputError(f"cannot read {self.name}: {error}") from None

    def _create_batch(self, first_index: int, records: pa.RecordBatch) -> ColumnBatch:
        return ColumnBatch(
            list(map(_cast_to_supported_type, records.columns[: len(self.header)])),
            lambda row_index: f"{self.name}, row {first_index + row_index + 1}",
        )


def open_frame(
    frame: TabularInput,
    column_names: Sequence[str] | None = None,
    settings: DataSettings | None = None,
) -> ArrowReader:
    """Return a reader for in-memory data. See `to_arrow_table` for `frame` and `column_names`."""
    table = to_arrow_table(frame, column_names)
    settings = settings or DataSettings()
    return ArrowReader("the input", table.schema, len(table), table.to_batches, settings)


def to_arrow_table(frame: TabularInput, column_names: Sequence[str] | None = None) -> pa.Table:
    """Convert a data frame, a list of dicts, or a 2-D array with `column_names`."""
    if column_names is not None:
        return pa.table(list(map(_to_arrow_array, frame.T)), names=column_names)
    if isinstance(frame, list):
        keys = dict.fromkeys(key for row in frame for key in row)
        return pa.table(
            {str(key): _to_arrow_array([row.get(key) for row in frame]) for key in keys}
        )
    if is_pandas_frame(frame):
        # The Arrow export of pandas adds the index, and rejects columns of mixed types.
        columns = [_to_arrow_array(column) for _, column in frame.items()]
        return pa.table(columns, names=list(map(str, frame.columns)))
    return pa.table(frame)


def _to_arrow_array(values: Iterable[object]) -> pa.Array:
    """Convert Python objects to their common Arrow type, or to strings if they have none."""
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError:
        return format_objects(values)


def _cast_to_supported_type(cells: pa.Array) -> pa.Array:
    """Cast a column to a numeric, temporal or string type."""
    if pa.types.is_dictionary(cells.type) and is_numeric(cells.dictionary):
        cells = cells.dictionary.take(cells.indices)
    if pa.types.is_decimal(cells.type) or pa.types.is_float16(cells.type):
        return cells.cast(pa.float64())
    if is_numeric(cells) or pa.types.is_temporal(cells.type):
        return cells
    return format_cells(cells)
