"""One encoder and one decoder per column type, for training, prediction, sampling and imputation.

=========================  ===================================================
number, integer, boolean   the value, with 0 for false and 1 for true
date, time, duration       days; a date counts from 1970-01-01 UTC
category, code             an index into `Column.categories`, or `UNSEEN_CODE`
identifier, group, text    not encoded, as they are never inputs
=========================  ===================================================

A missing value is NaN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dbnpipe.tables.codecs.base import Codec, TextCodec
from dbnpipe.tables.codecs.categorical import BooleanCodec, CategoryCodec, CodeCodec
from dbnpipe.tables.codecs.numeric import IntegerCodec, NumberCodec
from dbnpipe.tables.codecs.temporal import DateCodec, DurationCodec, TimeCodec
from dbnpipe.tables.formatting import to_timestamps
from dbnpipe.tables.schema import NUMERIC_KINDS, Column, Schema

CODEC_BY_KIND: dict[str, type[Codec]] = {
    "number": NumberCodec,
    "integer": IntegerCodec,
    "boolean": BooleanCodec,
    "category": CategoryCodec,
    "code": CodeCodec,
    "date": DateCodec,
    "time": TimeCodec,
    "duration": DurationCodec,
    "identifier": TextCodec,
    "group": TextCodec,
    "text": TextCodec,
}


def create_codec(
    column: Column, extra_missing_tokens: Sequence[str] = (), *, is_training: bool = False
) -> Codec:
    """Return the codec of `column`. The parameters are those of `Codec`."""
    return CODEC_BY_KIND[column.kind](column, extra_missing_tokens, is_training=is_training)


def decode_column(column: Column, values: NDArray[Any]) -> pa.Array:
    """Convert the encoded `values` of `column`, of shape (row_count,), to typed cells."""
    return create_codec(column).decode(values)


def decode_rows(rows: NDArray[Any], schema: Schema) -> NDArray[Any]:
    """Replace category codes and days by Python values. Numbers are not rounded.

    The result has the shape of `rows`, and dtype object unless all columns are numbers.
    """
    indices = [
        index
        for index, column in enumerate(schema.columns)
        if column.kind not in NUMERIC_KINDS or column.categories
    ]
    cells = rows.astype(object) if indices else rows
    for index in indices:
        column = schema.columns[index]
        values = rows[:, index].astype(float)
        decoded = to_timestamps(values) if column.kind == "date" else decode_column(column, values)
        cells[:, index] = np.array(decoded.to_pylist(), object)
    return cells
