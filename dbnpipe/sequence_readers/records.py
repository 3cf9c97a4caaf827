"""Sources with one sequence per record: a table's text column, JSON Lines, or text files."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from dbnpipe.datasets.discovery import SourceFiles
from dbnpipe.datasets.formats import find_split_name, parse_image_path
from dbnpipe.datasets.readers import log_skipped_paths
from dbnpipe.datasets.sequences import SequenceFormat
from dbnpipe.datasets.stream import Block
from dbnpipe.errors import InputError
from dbnpipe.sequence_readers.column_roles import find_column, require_column
from dbnpipe.sequence_readers.context import RECORDS_PER_BLOCK, ReadingContext
from dbnpipe.sequence_readers.objects import Locator, attach_tags, convert_sequences
from dbnpipe.tables.formatting import format_cells
from dbnpipe.tables.table_reader import TableReader

UNLABELED_DIRECTORIES = ("unsup", "unlabeled", "unlabelled")

type ColumnsByRole = dict[str, list[Any]]


def read_text_table(table: TableReader, context: ReadingContext) -> Iterator[Block]:
    """Read a table with one text per row."""
    names = _assign_roles(table.header, table.name, context)
    for columns, describe_location in iterate_text_columns(table, names):
        yield _create_block(columns, names, describe_location, context)


def iterate_text_columns(
    table: TableReader, names: dict[str, str]
) -> Iterator[tuple[ColumnsByRole, Locator]]:
    """Yield batches of the columns `names`, which are given by role, as strings or None."""
    indices = {role: table.get_column_index(name) for role, name in names.items()}
    for batch in table.iterate_batches(set(indices.values())):
        cells = {role: format_cells(batch.columns[index]) for role, index in indices.items()}
        yield {role: column.to_pylist() for role, column in cells.items()}, batch.locate_row


def read_json_lines(path: Path, name: str, context: ReadingContext) -> Iterator[Block]:
    """Read one JSON object per line. The keys of the first one determine the roles."""
    lines = (item for item in context.iterate_lines(path, name) if item[1].strip())
    names: dict[str, str] = {}
    for batch in batched(lines, RECORDS_PER_BLOCK, strict=False):
        locations = [f"{name}, line {number}" for number, _ in batch]
        records = list(map(_parse_object, [line for _, line in batch], locations, strict=True))
        names = names or _assign_roles(list(records[0]), locations[0], context)
        for record, location in zip(records, locations, strict=True):
            if names["text"] not in record:
                raise InputError(f"{location} lacks the key {names['text']!r}")
            label = record.get(names.get("label", ""))
            if context.task == "classes" and isinstance(label, list | dict):
                raise InputError(f"{location}: {names['label']!r} must be a single class")
        columns = {role: [record.get(key) for record in records] for role, key in names.items()}
        yield _create_block(columns, names, locations.__getitem__, context)


def read_text_files(files: SourceFiles, context: ReadingContext) -> Iterator[Block]:
    """Read one text per file. Its path is ``[split/]class/name.txt``."""
    class_names = {
        path: parse_image_path(files.get_display_name(path)).class_name for path in files.paths
    }
    if context.reads_labels:
        skip_reasons = {
            path: "it is not in the directory of a class"
            for path, name in class_names.items()
            if name is None or name.lower() in UNLABELED_DIRECTORIES
        }
        if len(skip_reasons) == len(class_names):
            raise InputError(f"{files.root} has no subdirectory of text files for each class")
        log_skipped_paths(files._replace(skip_reasons=skip_reasons))
        class_names = {path: name for path, name in class_names.items() if path not in skip_reasons}
    for paths in batched(class_names, RECORDS_PER_BLOCK, strict=False):
        names = list(map(files.get_display_name, paths))
        texts = [_read_text(path, name, context) for path, name in zip(paths, names, strict=True)]
        columns: ColumnsByRole = {"text": texts}
        if context.reads_labels:
            columns["label"] = [class_names[path] for path in paths]
        else:
            columns["identifier"] = names
        block = _create_block(columns, {"identifier": "file"}, names.__getitem__, context)
        directories = [Path(name).parts[:-2] for name in names]
        splits = np.array([find_split_name(parts[0]) if parts else "" for parts in directories])
        yield block._replace(is_test=splits == "test", is_validation=splits == "validation")


def _read_text(path: Path, name: str, context: ReadingContext) -> str:
    if path.suffix.lower() == ".txt" and path.stat().st_size < 2**20:
        content = path.read_bytes()
        if content.isascii() and 0 not in content:  # detection would take most of the time
            return content.decode()
    return "\n".join(line for _, line in context.iterate_lines(path, name))


def _parse_object(line: str, location: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{location} is not a JSON object: {error}") from None


def _assign_roles(header: list[str], source: str, context: ReadingContext) -> dict[str, str]:
    """Return the names of the columns "text", and of any "label", "identifier" and "group"."""
    settings = context.settings
    model_format = context.model_format or SequenceFormat()
    text = settings.text_column
    if not text and model_format.text:
        keys = [name.casefold() for name in header]
        text = model_format.text if model_format.text.casefold() in keys else None
    names = {"text": require_column(header, "text", text, source)}
    if context.reads_labels:
        names["label"] = require_column(header, context.task, context.label, source)
        context.label_column.name = names["label"]
    identifier = settings.identifier
    if not identifier and model_format.identifier in header:
        identifier = model_format.identifier
    if identifier := find_column(header, "identifier", identifier, source):
        names["identifier"] = identifier
    if context.group:
        names["group"] = require_column(header, "identifier", context.group, source)
    return names


def _create_block(
    columns: ColumnsByRole,
    names: dict[str, str],
    describe_location: Locator,
    context: ReadingContext,
) -> Block:
    has_classes = context.task == "classes"
    sequences = convert_sequences(
        columns["text"], describe_location, splits_punctuation=has_classes
    )
    sequence_format = SequenceFormat(names.get("text"), names.get("identifier"))
    sequences = replace(sequences, format=sequence_format)
    labels = None
    if "label" in columns and has_classes:
        labels = context.encode_classes(columns["label"])
    elif "label" in columns:
        sequences = attach_tags(
            sequences, [tags or None for tags in columns["label"]], describe_location
        )
    identifiers, groups = (
        to_key_array(columns[role]) if role in columns else None for role in ("identifier", "group")
    )
    return Block(sequences, labels, identifiers, groups=groups)


def to_key_array(values: list[Any]) -> pa.Array:
    """Convert identifiers or groups to trimmed strings."""
    return pa.array([None if key is None else str(key).strip() for key in values], pa.string())
