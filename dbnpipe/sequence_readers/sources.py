"""Opening any source of sequences as a `Stream`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.datasets.decompression import decompress_file
from dbnpipe.datasets.discovery import SourceFiles, find_files
from dbnpipe.datasets.formats import SequenceTask, SourceKind, StructuredTask, find_split_name
from dbnpipe.datasets.memmap_dataset import MemmapDataset, SplitName, write_dataset
from dbnpipe.datasets.readers import log_skipped_paths, open_tables, reject_table_settings
from dbnpipe.datasets.sequences import SequenceFormat, Sequences
from dbnpipe.datasets.sources import Source
from dbnpipe.datasets.stream import Block, Stream
from dbnpipe.errors import InputError
from dbnpipe.sequence_readers.conll import read_conll
from dbnpipe.sequence_readers.context import ReadingContext
from dbnpipe.sequence_readers.long_tables import read_long_tables
from dbnpipe.sequence_readers.midi import read_midi
from dbnpipe.sequence_readers.piano_rolls import (
    create_roll_block,
    get_frame_seconds,
    read_piano_rolls,
)
from dbnpipe.sequence_readers.records import read_json_lines, read_text_files, read_text_table
from dbnpipe.settings import DataSettings, SplitSettings, parse_settings, validate_value
from dbnpipe.utils.atomic_io import create_temporary_directory
lazy from dbnpipe.datasets.download import download_files


def read_sequences(
    location: str | os.PathLike[str],
    task: SequenceTask,
    *,
    label: str = "",
    split: SplitName = "all",
    **data_settings: Any,
) -> tuple[Sequences, Any]:
    """Read sequences as `dbnpipe run` does, for the sequence estimators.

    Parameters
    ----------
    location : path-like
        A file, a directory, a glob pattern, or "atis", "jsb" or "nottingham".
    task : {"tags", "classes", "frames"}
        For `SequenceTagger`, `SequenceClassifier` or `RNNRBM`.
    label : str
        The column of the tags or the classes, if its name does not identify it.
    split : {"all", "train", "validation", "test"}
        The part to return, if the names of the files define splits.
    **data_settings
        The settings of a recipe's `[data]` section, such as `text`, `identifier` and `time`.

    Returns
    -------
    X : Sequences
    y : list of lists of tags, ndarray of classes, or None
        None marks a missing tag or class.
    """
    task = validate_value(task, SequenceTask.__value__, "task")
    settings = parse_settings(DataSettings, data_settings)
    source = Source.from_location(location, label, task)
    with create_temporary_directory() as directory:  # mapped files outlive their names
        with open_training_sequences(source, settings, SplitSettings()) as stream:
            write_dataset(stream, directory, settings)
        dataset = MemmapDataset(directory)
        indices = dataset.select_official_split(split, source.name)
        X = dataset.rows[indices]
        if task == "classes":
            labeled_indices, labels = dataset.get_labels(indices)
            y = np.full(len(indices), None)
            y[labeled_indices] = labels
            return X, y
    return X, X.split_by_sequence(X.tags.decode(X.list_steps())) if X.tags else None


@contextmanager
def open_training_sequences(
    source: Source,
    settings: DataSettings,
    split: SplitSettings,
    scratch_directory: Path | None = None,
) -> Iterator[Stream]:
    """Open sequences with their labels. See `open_training_source`."""
    assert source.structured_task
    reject_table_settings(settings, split, "sequences")
    with create_temporary_directory(scratch_directory) as directory:
        context = ReadingContext(
            source.structured_task, settings, directory, source.label, split.group
        )
        if entry := CATALOG.get(source.location):
            kind: SourceKind = "conll" if entry.structured_task == "tags" else "piano_rolls"
            files = SourceFiles(kind, directory, download_files(entry, directory), {})
        else:
            files = source.find_files()
        if split.group and files.kind not in ("tables", "json_lines"):
            raise InputError(f"split.group is {split.group!r}, but {source} has no columns")
        label = context.label_column if source.has_labels else None
        yield Stream(_check_blocks(_read_blocks(files, context), source.name), label)
    log_skipped_paths(files)


@contextmanager
def open_inference_sequences(
    location: str, task: StructuredTask, model_format: SequenceFormat, settings: DataSettings
) -> Iterator[Iterator[Block]]:
    """Yield the blocks at `location`, without labels, as a model's training data were read."""
    files = find_files(location, task)
    with create_temporary_directory() as directory:
        context = ReadingContext(task, settings, directory, model_format=model_format)
        yield _check_blocks(_read_blocks(files, context), location)
    log_skipped_paths(files)


def _read_blocks(files: SourceFiles, context: ReadingContext) -> Iterator[Block]:
    if files.kind == "texts":
        yield from read_text_files(files, context)
        return
    model_format = context.model_format
    is_long = context.settings.time or (model_format and model_format.time)
    splits = [_find_file_split(files, path) for path in files.paths]
    if files.kind != "tables":
        for path, split in zip(files.paths, splits, strict=True):
            for block in _read_file(files, path, context):
                yield block.assign_split(split)
        return

    if context.task == "frames" and not is_long:
        raise InputError("a table of frames needs data.identifier and data.time")
    settings = context.settings
    expected_names = list(filter(None, [context.label, settings.text_column, settings.time]))
    tables = open_tables(files, expected_names, settings, context.scratch_directory)
    if is_long:
        yield from read_long_tables(tables, splits, context)
        return
    for table, split in zip(tables, splits, strict=True):
        for block in read_text_table(table, context):
            yield block.assign_split(split)


def _read_file(files: SourceFiles, path: Path, context: ReadingContext) -> Iterable[Block]:
    name = files.get_display_name(path)
    if files.kind == "midi":
        path = decompress_file(path, context.scratch_directory)
        block = create_roll_block(
            [read_midi(path, name, get_frame_seconds(context))], name, context
        )
        return [block._replace(identifiers=pa.array([name] * len(block.rows), pa.string()))]
    readers = {"conll": read_conll, "json_lines": read_json_lines, "piano_rolls": read_piano_rolls}
    return readers[files.kind](path, name, context)


def _find_file_split(files: SourceFiles, path: Path) -> str:
    """Return the split that a path names. A single file has none, nor has the title of a tune."""
    name = Path(files.get_relative_name(path))
    if len(files.paths) == 1:
        return ""
    return find_split_name(str(name.parent if files.kind == "midi" else name))


def _check_blocks(blocks: Iterable[Block], name: str) -> Iterator[Block]:
    """Yield the blocks that have sequences, whose steps must all have the same parts."""
    first_description = ""
    has_identifiers = True
    for block in blocks:
        if not len(block.rows):
            continue
        features = block.rows.features
        description = "tokens" if features is None else f"{features.shape[1]} features"
        if not first_description:
            first_description = description
            has_identifiers = block.identifiers is not None
        if description != first_description:
            raise InputError(f"{name} mixes steps of {first_description} and of {description}")
        if not has_identifiers:
            block = block._replace(identifiers=None)
        elif block.identifiers is None:
            block = block._replace(identifiers=pa.nulls(len(block.rows), pa.string()))
        yield block
    if not first_description:
        raise InputError(f"{name} has no sequences")
