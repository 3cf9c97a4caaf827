"""Tables with one row per step, in which an identifier and a time give the sequences."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np

from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.datasets.sequences import SequenceFormat, Sequences, Symbols
from dbnpipe.datasets.stream import Block
from dbnpipe.errors import InputError, logger
from dbnpipe.sequence_readers.column_roles import find_column, require_column
from dbnpipe.sequence_readers.context import ReadingContext
from dbnpipe.sequence_readers.objects import Locator, check_lengths
from dbnpipe.sequence_readers.records import ColumnsByRole, iterate_text_columns, to_key_array
from dbnpipe.settings import SplitSettings, to_tuple
from dbnpipe.tables.encoding import TableEncoder
from dbnpipe.tables.schema_inference import infer_schema
from dbnpipe.tables.table_reader import TableReader


def read_long_tables(
    tables: list[TableReader], splits: list[str], context: ReadingContext
) -> list[Block]:
    """Read `tables` into memory. A sequence may span those of one split, in any order of rows."""
    names = _assign_roles(tables[0], context)
    sequence_format = context.model_format
    if not (sequence_format and sequence_format.time):
        sequence_format = _infer_format(tables, names, context)
    blocks = []
    for split in dict.fromkeys(splits):
        selected = [table for table, name in zip(tables, splits, strict=True) if name == split]
        blocks.append(_read_block(selected, names, sequence_format, context).assign_split(split))
    return blocks


def _read_block(
    tables: list[TableReader],
    names: dict[str, str],
    sequence_format: SequenceFormat,
    context: ReadingContext,
) -> Block:
    assert sequence_format.schema and sequence_format.time
    time_column = sequence_format.time
    columns, describe_location = _read_text_columns(tables, names)
    is_training = sequence_format is not context.model_format
    encoder = TableEncoder(sequence_format.schema, tables, [time_column], is_training=is_training)
    batches = [(batch.rows, batch.extra_values[time_column.name]) for batch in encoder]
    features, times = map(np.concatenate, zip(*batches, strict=True))

    keys = Symbols.from_values([(key or "").strip() or None for key in columns["identifier"]])
    missing_masks = [(names["identifier"], keys.codes < 0), (time_column.name, np.isnan(times))]
    for name, is_missing in missing_masks:
        if is_missing.any():
            raise InputError(
                f"{describe_location(int(is_missing.argmax()))}: the column {name!r} is empty"
            )
    order = np.lexsort((times, keys.codes))
    sequences = Sequences.from_lengths(
        np.bincount(keys.codes),
        features=features[order] if features.shape[1] else None,
        format=sequence_format,
    )
    first_rows = order[sequences.starts]
    check_lengths(
        sequences, lambda index: f"the sequence at {describe_location(int(first_rows[index]))}"
    )
    if "text" in columns:
        tokens = Symbols.from_values([(token or "").strip() for token in columns["text"]])
        sequences = replace(sequences, tokens=tokens._replace(codes=tokens.codes[order]))

    labels = None
    if "label" in columns:
        labels = context.encode_classes(columns["label"])
    if labels is not None and context.task == "tags":
        codes = np.nan_to_num(labels[order], nan=-1).astype(np.int32)
        sequences = replace(sequences, tags=Symbols(codes, context.label_column.categories))
        labels = None
    elif labels is not None:
        labels = _reduce_labels(
            labels, keys.codes.astype(np.intp), names["label"], describe_location
        )
    groups = None
    if "group" in columns:
        groups = to_key_array(columns["group"]).take(first_rows)
    return Block(sequences, labels, to_key_array(keys.names), groups=groups)


def _assign_roles(table: TableReader, context: ReadingContext) -> dict[str, str]:
    settings = context.settings
    header = table.header
    model_format = context.model_format
    identifier = settings.identifier or (model_format.identifier if model_format else None)
    names = {"identifier": require_column(header, "identifier", identifier, table.name)}
    if model_format is None or model_format.text:
        requested = settings.text_column or (model_format.text if model_format else None)
        if text := find_column(header, "token", requested, table.name):
            names["text"] = text
    if context.reads_labels:
        names["label"] = require_column(header, context.task, context.label, table.name)
        context.label_column.name = names["label"]
    if context.group:
        names["group"] = require_column(header, "identifier", context.group, table.name)
    return names


def _infer_format(
    tables: list[TableReader], names: dict[str, str], context: ReadingContext
) -> SequenceFormat:
    """Infer the feature columns. A detected group is added to `names`."""
    settings = context.settings
    assert settings.time
    other_names = [settings.time, *(names[role] for role in ("text", "label") if role in names)]
    inferred = infer_schema(
        tables,
        None,
        replace(
            settings, identifier=names["identifier"], drop=(*to_tuple(settings.drop), *other_names)
        ),
        SplitSettings(time=settings.time, group=context.group),
        requires_features="text" not in names,
    )
    schema = inferred.schema
    assert inferred.time
    if schema.group:
        names["group"] = schema.group
    for name, reason in schema.dropped_columns.items():
        if name not in (*names.values(), inferred.time.name):
            logger.warning("Dropped the column %r: %s.", name, reason)
    return SequenceFormat(names.get("text"), names["identifier"], inferred.time, schema)


def _read_text_columns(
    tables: Sequence[TableReader], names: dict[str, str]
) -> tuple[ColumnsByRole, Locator]:
    batches = [batch for table in tables for batch in iterate_text_columns(table, names)]
    if not batches:
        raise InputError(f"{tables[0].name} has no rows")
    offsets = [0, *accumulate(len(columns["identifier"]) for columns, _ in batches)]
    locators = [describe_location for _, describe_location in batches]

    def describe_location(row_index: int) -> str:
        batch_index = bisect_right(offsets, row_index) - 1
        return locators[batch_index](row_index - offsets[batch_index])

    columns = {role: list(chain(*(batch[role] for batch, _ in batches))) for role in names}
    return columns, describe_location


def _reduce_labels(
    labels: Float64Array, sequence_indices: IndexArray, name: str, describe_location: Locator
) -> Float64Array:
    """Return the one class of each sequence, which some of its rows may omit."""
    rows = np.flatnonzero(~np.isnan(labels))
    classes = np.full(sequence_indices.max() + 1, np.nan)
    classes[sequence_indices[rows[::-1]]] = labels[rows[::-1]]
    conflicts = rows[labels[rows] != classes[sequence_indices[rows]]]
    if len(conflicts):
        raise InputError(
            f"{describe_location(int(conflicts[0]))}: the label {name!r} differs from that of "
            "an earlier row of its sequence; for one label per step, use the recipe tagger"
        )
    return classes
