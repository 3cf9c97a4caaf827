"""Opening any kind of source as a `Stream`, for training or for inference."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
import pyarrow as pa

from dbnpipe.datasets.catalog import CATALOG, CatalogEntry
from dbnpipe.datasets.decompression import decompress_file, repair_zip_times
from dbnpipe.datasets.discovery import SourceFiles, describe_skipped_paths, find_files
from dbnpipe.datasets.formats import FASTA_FORMATS, check_supported_content, detect_format
from dbnpipe.datasets.partitions import PartitionReader, read_partition_keys
from dbnpipe.datasets.sources import Source
from dbnpipe.datasets.stream import Block, Stream
from dbnpipe.errors import InputError, logger
from dbnpipe.settings import DataSettings, SplitSettings, to_tuple
from dbnpipe.tables.arrow_reader import ArrowReader
from dbnpipe.tables.cells import to_category_text
from dbnpipe.tables.codecs.base import TextCodec
from dbnpipe.tables.csv_reader import CsvReader
from dbnpipe.tables.dataframes import encode_matrix
from dbnpipe.tables.encoding import EncodedBatch, TableEncoder
from dbnpipe.tables.schema import Column, Schema, normalize_column_name
from dbnpipe.tables.schema_inference import InferredSchema, infer_schema
from dbnpipe.tables.table_reader import TableReader
from dbnpipe.utils.atomic_io import create_temporary_directory
from dbnpipe.utils.blockwise import to_dense
lazy from dbnpipe.datasets.arrays import read_arrays
lazy from dbnpipe.datasets.download import download_dataset
lazy from dbnpipe.datasets.images import read_images
lazy from dbnpipe.tables.excel_reader import ExcelReader
lazy from dbnpipe.tables.fasta import ID_COLUMN, parse_fasta
lazy from dbnpipe.tables.parquet_reader import open_parquet


@contextmanager
def open_training_source(
    source: Source,
    settings: DataSettings,
    split: SplitSettings | None = None,
    scratch_directory: Path | None = None,
) -> Iterator[Stream]:
    """Open a source with its labels, inferring the schema or the image shape.

    Parameters
    ----------
    source : Source
    settings : DataSettings
    split : SplitSettings, optional
        It may name a column of groups or of times.
    scratch_directory : Path, optional
        The parent directory for decompressed files, which are deleted on exit. The default is
        the system's temporary directory.

    Yields
    ------
    stream : Stream
        It must be consumed inside the `with` block.
    """
    split = split or SplitSettings()
    if source.is_table:
        with open_training_tables(source, settings, split, scratch_directory) as opened:
            stream = _create_training_stream(*opened)
            yield stream
            # Logged only after success, so that warnings do not bury an error message.
            assert stream.encoder
            for message in stream.encoder.describe_reading():
                logger.warning(message)
        return
    column_settings = {
        "data.weight": settings.weight,
        "split.group": split.group,
        "split.time": split.time,
    }
    for key, name in column_settings.items():
        if name:
            raise InputError(f"{key} is the column name {name!r}, but {source} is not a table")
    if entry := CATALOG.get(source.location):
        yield _read_catalog_dataset(entry)
        return
    files = find_files(source.location)
    with create_temporary_directory(scratch_directory) as temporary_directory:
        if files.kind == "images":
            yield read_images(files, image_shape=None, max_side=settings.image_size)
        else:
            yield read_arrays(files, source.label, temporary_directory)
    log_skipped_paths(files)


@contextmanager
def open_training_tables(
    source: Source,
    settings: DataSettings,
    split: SplitSettings,
    scratch_directory: Path | None = None,
) -> Iterator[tuple[list[TableReader], InferredSchema]]:
    """Open a source of tables, and infer its schema. See `open_training_source`."""
    files = find_files(source.location)
    label = source.label or None
    with create_temporary_directory(scratch_directory) as temporary_directory:
        tables = open_tables(files, to_tuple(label), settings, temporary_directory)
        settings = _assign_index_role(tables, [label, split.group, split.time], settings)
        yield tables, infer_schema(tables, label, settings, split)
        _log_extra_columns(tables)
    log_skipped_paths(files)


@contextmanager
def open_inference_source(
    location: str,
    column_count: int,
    schema: Schema | None,
    image_shape: list[int] | None,
    settings: DataSettings,
    for_imputation: bool = False,
) -> Iterator[Stream]:
    """Open files without labels, and encode their rows like a model's training data.

    Parameters
    ----------
    location : str
        A file, a directory or a glob pattern.
    column_count, schema, image_shape
        Those of the training data.
    settings : DataSettings
    for_imputation : bool
        Whether the rows are read for imputation. Blocks of a table then have their source
        cells, and transparent pixels are NaN.

    Yields
    ------
    stream : Stream
        It must be consumed inside the `with` block.
    """
    files = find_files(location)
    with create_temporary_directory() as temporary_directory:
        if files.kind == "images":
            if not image_shape:
                raise InputError(
                    f"{location} contains images, but the model was not trained on images"
                )
            yield read_images(
                files, image_shape, settings.image_size, transparent_as_nan=for_imputation
            )
        elif files.kind == "arrays":
            blocks = read_arrays(files, label=None, scratch_directory=temporary_directory).blocks
            if schema:
                blocks = (Block(encode_matrix(to_dense(block.rows), schema)) for block in blocks)
            yield Stream(blocks)
        else:
            expected_columns = schema.names if schema else ()
            tables = open_tables(files, expected_columns, settings, temporary_directory)
            schema = schema or _create_positional_schema(tables[0], column_count, settings)
            missing_tokens = [*schema.extra_missing_tokens, *settings.missing_tokens]
            encoder = TableEncoder(
                msgspec.structs.replace(schema, extra_missing_tokens=missing_tokens),
                tables,
                keep_source=for_imputation,
            )
            yield _create_inference_stream(encoder)
    log_skipped_paths(files)


def reject_table_settings(settings: DataSettings, split: SplitSettings, subject: str) -> None:
    """Raise if `data.weight` or `split.time` is set. `subject` names the data in the message."""
    for key, value in {"data.weight": settings.weight, "split.time": split.time}.items():
        if value:
            raise InputError(f"{key} does not apply to {subject}, got {value!r}")


def _read_catalog_dataset(entry: CatalogEntry) -> Stream:
    dataset = download_dataset(entry)
    block = Block(dataset.rows, dataset.labels.astype(float), is_test=dataset.official_test)
    return Stream([block], Column("label", "number"), image_shape=list(entry.image_shape))


def read_fasta(path: str | os.PathLike[str]) -> pa.Table:
    """Read an aligned FASTA file, which may be compressed, as a table that the estimators accept.

    Parameters
    ----------
    path : path-like

    Returns
    -------
    alignment : pyarrow.Table
        The column `id`, and one categorical column per site: `site1`, `site2` and so on. A gap is
        the state "-", and "X" is a missing value.
    """
    with create_temporary_directory() as directory:
        return parse_fasta(decompress_file(Path(path), directory), str(path))


def open_tables(
    files: SourceFiles,
    expected_columns: Collection[str],
    settings: DataSettings,
    scratch_directory: Path,
) -> list[TableReader]:
    tables = []
    for path, keys in zip(files.paths, read_partition_keys(files), strict=True):
        key_names = set(map(normalize_column_name, keys))
        file_columns = [
            name for name in expected_columns if normalize_column_name(name) not in key_names
        ]
        name = files.get_relative_name(path)
        table = _open_table(path, name, file_columns, settings, scratch_directory)
        tables.append(PartitionReader(table, keys) if keys else table)
    return tables


def _open_table(
    path: Path,
    name: str,
    expected_columns: Collection[str],
    settings: DataSettings,
    scratch_directory: Path,
) -> TableReader:
    file_format = detect_format(path)
    decompressed_path = decompress_file(path, scratch_directory)
    if file_format in (".parquet", ".pq"):
        return open_parquet(decompressed_path, name, settings)
    if file_format in (".xlsx", ".xlsm"):
        workbook_path = repair_zip_times(decompressed_path, scratch_directory)
        return ExcelReader(workbook_path, name, expected_columns, settings)
    if file_format in FASTA_FORMATS:
        sites = parse_fasta(decompressed_path, name)
        return ArrowReader(
            name, sites.schema, len(sites), sites.to_batches, settings, index_name=ID_COLUMN
        )
    check_supported_content(decompressed_path, name)
    return CsvReader(decompressed_path, name, expected_columns, settings)


def _assign_index_role(
    tables: list[TableReader], assigned_names: list[str | None], settings: DataSettings
) -> DataSettings:
    """Make a restored pandas index the identifier, unless it has been given another role."""
    index_name = tables[0].index_name
    roles = [*assigned_names, settings.weight, settings.drop, settings.numbers, settings.categories]
    roles += list(settings.types or ())
    assigned_keys = {normalize_column_name(name) for names in roles for name in to_tuple(names)}
    if not index_name or normalize_column_name(index_name) in assigned_keys:
        return settings
    if settings.identifier or not all(table.has_column(index_name) for table in tables):
        return replace(settings, drop=(*to_tuple(settings.drop), index_name))
    return replace(settings, identifier=index_name)


def _create_training_stream(tables: list[TableReader], inferred: InferredSchema) -> Stream:
    schema = inferred.schema
    weight = Column(schema.weight, "number") if schema.weight else None
    extra_columns = [schema.label, weight, inferred.time]
    encoder = TableEncoder(schema, tables, list(filter(None, extra_columns)), is_training=True)

    def read_keys(batch: EncodedBatch, name: str | None) -> pa.Array | None:
        if name is None or not all(table.has_column(name) for table in tables):
            return None
        column = inferred.columns.get(name, Column(name, "identifier"))
        codec = TextCodec(column, schema.extra_missing_tokens, is_training=True)
        return codec.normalize_cells(batch.get_cells(name))

    def create_block(batch: EncodedBatch) -> Block:
        labels, weights, times = (
            batch.extra_values[column.name] if column else None for column in extra_columns
        )
        identifiers = read_keys(batch, schema.identifier)
        groups = read_keys(batch, schema.group)
        return Block(batch.rows, labels, identifiers, weights, groups, times)

    return Stream(map(create_block, encoder), schema.label, schema, encoder=encoder)


def _create_inference_stream(encoder: TableEncoder) -> Stream:
    def create_block(batch: EncodedBatch) -> Block:
        name = encoder.identifier
        identifiers = to_category_text(batch.get_cells(name), [""]) if name else None
        return Block(batch.rows, identifiers=identifiers, batch=batch)

    blocks = map(create_block, encoder)
    return Stream(blocks, schema=encoder.schema, identifier=encoder.identifier, encoder=encoder)


def log_skipped_paths(files: SourceFiles) -> None:
    for message in describe_skipped_paths(files.skip_reasons, files.root):
        logger.warning("%s.", message)


def _log_extra_columns(tables: list[TableReader]) -> None:
    """Warn once about each column that is ignored because the first table does not have it."""
    first_table, *other_tables = tables
    seen_keys = set(map(normalize_column_name, first_table.header))
    for table in other_tables:
        for name in table.header:
            key = normalize_column_name(name)
            if key not in seen_keys and name not in table.unnamed_columns:
                seen_keys.add(key)
                logger.warning("Dropped the column %r: it is not in %s.", name, first_table.name)


def _create_positional_schema(
    table: TableReader, column_count: int, settings: DataSettings
) -> Schema:
    """Return an all-numeric schema, for a model that was trained without column names."""
    index_name = table.index_name
    dropped_names = (*to_tuple(settings.drop), *to_tuple(index_name))
    dropped_indices = set(map(table.get_column_index, dropped_names))
    names = [name for index, name in enumerate(table.header) if index not in dropped_indices]
    if len(names) != column_count:
        raise InputError(
            f"{table.name} has {len(names)} columns, but the model expects {column_count}, "
            "matched by position; list any extra columns in data.drop"
        )
    return Schema([Column(name, "number") for name in names], table.header, identifier=index_name)
