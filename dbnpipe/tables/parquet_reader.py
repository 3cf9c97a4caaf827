"""Opening a Parquet file, with the index and the categories that pandas keeps in its metadata."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dbnpipe import limits
from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings
from dbnpipe.tables.arrow_reader import ArrowReader
from dbnpipe.tables.schema import normalize_column_name

UNNAMED_INDEX_COLUMN = "__index_level_0__"  # as pandas stores it
DEFAULT_INDEX_NAME = "index"


def open_parquet(path: Path, name: str, settings: DataSettings) -> ArrowReader:
    """Return a reader for a Parquet file. A pandas index is a column, unless it numbers the rows.

    Parameters
    ----------
    path : Path
    name : str
        The name of the file in messages.
    settings : DataSettings
    """
    try:
        with _open_file(path) as file:
            metadata = file.metadata
            stored_schema = file.schema_arrow
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {name} as Parquet: {error}") from None
    float64_bytes = 8 * metadata.num_rows * metadata.num_columns
    limits.check_limit(
        limits.MAX_DECOMPRESSED_BYTES, float64_bytes, "bytes when decompressed", name
    )
    is_index = [column.startswith("__index_level_") for column in stored_schema.names]
    order = sorted(range(len(is_index)), key=is_index.__getitem__)  # data columns come first
    categorical_types = _find_categorical_types(metadata, stored_schema)
    fields = [
        stored_schema.field(index).with_type(
            categorical_types.get(index, stored_schema.types[index])
        )
        for index in order
    ]
    data_count = is_index.count(False)
    header = [field.name for field in fields[:data_count]]
    schema_metadata = stored_schema.metadata
    index_name, index_range = _find_range_index(metadata)
    if index_name:
        header.append(index_name)
        fields.insert(data_count, pa.field(index_name, pa.int64()))
        schema_metadata = _declare_index_column(schema_metadata, index_name)
    elif _has_unnamed_text_index(stored_schema) and fields[data_count].name == UNNAMED_INDEX_COLUMN:
        index_name = DEFAULT_INDEX_NAME
        header.append(index_name)
    schema = pa.schema(fields, schema_metadata)

    def read_record_batches(max_row_count: int) -> Iterator[pa.RecordBatch]:
        remaining_range = index_range
        with _open_file(path) as file:
            for batch in file.iter_batches(max_row_count):
                columns = [
                    batch.column(index).dictionary_encode()
                    if index in categorical_types
                    else batch.column(index)
                    for index in order
                ]
                if remaining_range:
                    columns.insert(data_count, pa.array(remaining_range[: len(batch)], pa.int64()))
                    remaining_range = remaining_range[len(batch) :]
                yield pa.RecordBatch.from_arrays(columns, schema=schema)

    row_count = metadata.num_rows
    return ArrowReader(name, schema, row_count, read_record_batches, settings, header, index_name)


def _open_file(path: Path) -> pq.ParquetFile:
    # INT96 timestamps are nanoseconds by default, which overflow outside the years 1678-2262.
    return pq.ParquetFile(
        path, pre_buffer=False, buffer_size=2**16, coerce_int96_timestamp_unit="us"
    )


def _find_categorical_types(metadata: pq.FileMetaData, schema: pa.Schema) -> dict[int, pa.DataType]:
    """Return the types, by index, of categoricals of numbers, which Arrow reads as plain ones."""
    with suppress(KeyError, TypeError, ValueError, OSError):  # another program wrote the file
        content = base64.b64decode(metadata.metadata[b"ARROW:schema"])
        written_types = pa.ipc.read_schema(pa.py_buffer(content)).types
        return {
            index: pa.dictionary(pa.int32(), read_type)
            for index, (written_type, read_type) in enumerate(
                zip(written_types, schema.types, strict=True)
            )
            if pa.types.is_dictionary(written_type) and not pa.types.is_dictionary(read_type)
        }
    return {}


def _declare_index_column(metadata: dict[bytes, bytes], name: str) -> dict[bytes, bytes]:
    """Return schema metadata with which pandas reads the column `name` as the index."""
    values = json.loads(metadata[b"pandas"])
    types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
    values["columns"] = [*values.get("columns", []), {"name": name, "field_name": name, **types}]
    return metadata | {b"pandas": json.dumps(values | {"index_columns": [name]}).encode()}


def _find_range_index(metadata: pq.FileMetaData) -> tuple[str | None, range]:
    """Return the name and the values of a named RangeIndex, which pandas stores as metadata."""
    try:
        [index] = json.loads(metadata.metadata[b"pandas"])["index_columns"]
        index_name = index["name"]
        values = range(index["start"], index["stop"], index["step"])
        # Each file of a partitioned table has the range of the whole table.
        if index_name not in (None, "") and len(values) == metadata.num_rows:
            stored_keys = map(normalize_column_name, metadata.schema.names)
            if normalize_column_name(str(index_name)) not in stored_keys:
                return str(index_name), values
    except KeyError, TypeError, ValueError, OverflowError:  # no metadata, or another index type
        pass
    return None, range(0)


def _has_unnamed_text_index(schema: pa.Schema) -> bool:
    return (
        schema.names.count(UNNAMED_INDEX_COLUMN) == 1
        and schema.field(UNNAMED_INDEX_COLUMN).type in (pa.string(), pa.large_string())
        and DEFAULT_INDEX_NAME not in map(normalize_column_name, schema.names)
    )
