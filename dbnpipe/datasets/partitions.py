"""Hive partitioning: directories named ``key=value`` supply columns to the tables under them."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property

import pyarrow as pa
lazy import pyarrow.dataset as ds
lazy from pyarrow.fs import LocalFileSystem

from dbnpipe.datasets.discovery import SourceFiles
from dbnpipe.errors import InputError
from dbnpipe.tables.table_reader import ColumnBatch, TableReader

type PartitionKeys = dict[str, pa.Scalar]


def read_partition_keys(files: SourceFiles) -> list[PartitionKeys]:
    """Return the keys of each of `files.paths`. A key that only other files have is null."""
    prefixes = list(map(files.get_partition_prefix, files.paths))
    if not any(prefixes):
        return [{} for _ in prefixes]
    try:
        # Only the names are parsed, so the format is irrelevant and no file is opened.
        factory = ds.FileSystemDatasetFactory(
            LocalFileSystem(),
            [f"/{prefix}file" for prefix in prefixes],
            ds.IpcFileFormat(),
            ds.FileSystemFactoryOptions(partitioning=ds.HivePartitioning.discover()),
        )
        names = factory.inspect(fragments=0).names
        # Arrow's inferred types would change the key 00501 to 501.
        partitioning = ds.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
        rows = [ds.get_partition_keys(partitioning.parse(f"{prefix}file")) for prefix in prefixes]
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"cannot read the partition keys under {files.root}: {error}") from None
    columns = {
        name: _cast_losslessly(pa.array([row.get(name) for row in rows], pa.string()))
        for name in names
    }
    return [{name: columns[name][index] for name in names} for index in range(len(rows))]


def _cast_losslessly(text: pa.Array) -> pa.Array:
    """Cast to numbers if that preserves the text, so that a file's decimal mark does not apply."""
    for number_type in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            numbers = text.cast(number_type)
            if numbers.cast(pa.string()).equals(text):
                return numbers
    return text


class PartitionReader(TableReader):
    """The columns of `table`, followed by a constant column for each of `keys` that it lacks."""

    def __init__(self, table: TableReader, keys: PartitionKeys) -> None:
        self._table = table
        self._keys = {name: value for name, value in keys.items() if not table.has_column(name)}
        source_names = dict.fromkeys(table.unnamed_columns, "")
        for name, copies in table.duplicate_names.items():
            source_names |= dict.fromkeys(copies, name)
        header = [source_names.get(name, name) for name in table.header]
        super().__init__(table.name, [*header, *self._keys], table.settings)
        self.ambiguous_marks = table.ambiguous_marks
        self.has_types = table.has_types
        self.null_spelling = table.null_spelling
        self.is_na_literal = table.is_na_literal
        self.index_name = table.index_name

    def iterate_batches(self, text_columns: Collection[int] = ()) -> Iterator[ColumnBatch]:
        file_text_columns = {index for index in text_columns if index < len(self._table.header)}
        return map(self._append_keys, self._table.iterate_batches(file_text_columns))

    def iterate_source_batches(self) -> Iterator[ColumnBatch]:
        return map(self._append_keys, self._table.iterate_source_batches())

    def iterate_sample_batches(self, step: int) -> Iterator[ColumnBatch]:
        return map(self._append_keys, self._table.iterate_sample_batches(step))

    def estimate_row_count(self) -> int:
        return self._table.estimate_row_count()

    def get_declared_type(self, index: int) -> pa.DataType | None:
        return self._table.get_declared_type(index) if index < len(self._table.header) else None

    def get_declared_levels(self, index: int) -> tuple[str, ...]:
        return self._table.get_declared_levels(index) if index < len(self._table.header) else ()

    @cached_property
    def decimal_mark(self) -> str | None:
        return self._table.decimal_mark

    def _append_keys(self, batch: ColumnBatch) -> ColumnBatch:
        columns = list(batch.columns)
        source_table = batch.source_table
        for name, value in self._keys.items():
            cells = pa.repeat(value, batch.row_count)
            if source_table is not None:
                source_table = source_table.add_column(len(columns), name, cells)
            columns.append(cells)
        return batch._replace(columns=columns, source_table=source_table)
