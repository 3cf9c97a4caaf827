"""Converting encoded rows from one schema to another."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array
from dbnpipe.tables.codecs.categorical import UNSEEN_BOOLEAN, parse_boolean
from dbnpipe.tables.schema import (
    NUMERIC_KINDS,
    UNSEEN_CODE,
    Column,
    Schema,
    normalize_category,
    normalize_column_name,
)
from dbnpipe.utils.blockwise import MappedRows, Rows

_MISSING_VALUE_INDEX = -2  # of the NaN entry in a table from `_make_code_table`
# The kinds of one family have the same encoding.
_FAMILY_BY_KIND = dict.fromkeys([*NUMERIC_KINDS, "duration"], "number") | {"time": "date"}


def can_convert_schema(source: Schema, target: Schema) -> bool:
    """Return whether `source` has every column of `target`, with a type that converts to it."""
    columns = {normalize_column_name(column.name): column for column in source.columns}
    return all(
        (key := normalize_column_name(column.name)) in columns
        and _can_convert_column(columns[key], column)
        for column in target.columns
    )


def convert_to_schema(rows: Rows, source: Schema | None, target: Schema | None) -> Rows:
    """Return a lazy view of `rows` in the column order and category codes of `target`.

    `rows` follows `source`, for which `can_convert_schema` must hold. Categories that `target`
    lacks become `UNSEEN_CODE`.
    """
    if not (source and target) or source.columns == target.columns:
        return rows
    index_by_name = {name: index for index, name in enumerate(source.names)}
    index_by_normalized_name = {
        normalize_column_name(name): index for index, name in enumerate(source.names)
    }
    source_indices = [
        index_by_name.get(name, index_by_normalized_name[normalize_column_name(name)])
        for name in target.names
    ]
    pairs = zip([source.columns[index] for index in source_indices], target.columns, strict=True)
    code_tables = {
        index: _make_code_table(source_column, target_column)
        for index, (source_column, target_column) in enumerate(pairs)
        if source_column != target_column
        and (source_column.is_categorical or target_column.is_categorical)
    }

    def convert_block(block: NDArray[Any]) -> NDArray[Any]:
        block = block.take(source_indices, axis=1)
        for index, code_table in code_tables.items():
            codes = np.nan_to_num(block[:, index], nan=_MISSING_VALUE_INDEX).astype(int)
            block[:, index] = code_table[codes]
        return block

    return MappedRows(rows, convert_block, len(source_indices))


def _can_convert_column(source: Column, target: Column) -> bool:
    if target.is_categorical:
        return source.is_categorical or source.kind == "boolean"
    if source.is_categorical:
        return not np.isnan(_make_code_table(source, target)[:_MISSING_VALUE_INDEX]).any()
    source_family = _FAMILY_BY_KIND.get(source.kind, source.kind)
    return source_family == _FAMILY_BY_KIND.get(target.kind, target.kind)


def _make_code_table(source: Column, target: Column) -> Float64Array:
    """Map `source`'s codes to `target`'s values. Index -2 is a missing value, and -1 unseen."""
    if target.is_categorical:
        names = source.categories or ["0", "1"]
        codes = {normalize_category(name): code for code, name in enumerate(target.categories)}
        values = [codes.get(normalize_category(name), UNSEEN_CODE) for name in names]
        return np.array([*values, np.nan, UNSEEN_CODE])
    if target.kind == "boolean" and target.categories:
        return np.array([*map(parse_boolean, source.categories), np.nan, UNSEEN_BOOLEAN])
    is_numeric = target.kind in NUMERIC_KINDS
    numbers = [
        float(name) if is_numeric and name.isdecimal() else np.nan for name in source.categories
    ]
    return np.array([*numbers, np.nan, np.nan])
