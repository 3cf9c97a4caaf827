"""The inputs of a graph, and the conversion between a table's columns and raw rows."""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from dbnpipe.export.graph import STRING, Graph, Output, Tensor, merge_columns, stack_columns
from dbnpipe.tables.cells import to_category_text
from dbnpipe.tables.codecs import create_codec
from dbnpipe.tables.codecs.categorical import (
    BOOLEAN_PAIRS,
    UNSEEN_BOOLEAN,
    CategoryCodec,
    parse_boolean,
)
from dbnpipe.tables.dates import SECONDS_PER_DAY
from dbnpipe.tables.missing_values import list_missing_numbers
from dbnpipe.tables.schema import TEMPORAL_KINDS, UNSEEN_CODE, Column, Schema

ARRAY_INPUT_NAME = "X"
PADDING_WORD = "\x01"

_UNIT_BY_KIND = {
    "date": "seconds since 1970-01-01 UTC",
    "time": "seconds since midnight",
    "duration": "seconds",
}


def add_inputs(graph: Graph, column_count: int, schema: Schema | None) -> Tensor:
    """Declare the inputs, and return the float64 raw rows, of shape (row_count, column_count)."""
    if schema is None:
        return graph.add_input(ARRAY_INPUT_NAME, np.float64, [column_count], "raw rows")
    inputs = [
        graph.add_input(
            column.name, STRING if _is_text(column) else np.float64, [], _describe_input(column)
        )
        for column in schema.columns
    ]
    parts = []
    for is_text, encode in ((False, _encode_numbers), (True, _encode_text)):
        indices = [index for index, item in enumerate(schema.columns) if _is_text(item) == is_text]
        if indices:
            cells = stack_columns([inputs[index] for index in indices])
            columns = [schema.columns[index] for index in indices]
            parts.append((indices, encode(cells, columns, schema.extra_missing_tokens)))
    return merge_columns(parts)


def decode_columns(rows: Tensor, schema: Schema, name_prefix: str) -> Iterator[Output]:
    """Convert raw rows to one output per column, with the type and the unit of its input."""
    for index, column in enumerate(schema.columns):
        values = rows.take(index)
        if _is_text(column):
            if column.kind == "boolean":
                values = (values > 0.5).cast(np.float64)
            names = rows.graph.to_tensor([*column.categories, ""], STRING)  # "" for the code -1
            values = names.take(values.cast(np.int64), axis=0)
        elif column.kind in TEMPORAL_KINDS:
            values = values * SECONDS_PER_DAY
        yield Output(name_prefix + column.name, values)


def _is_text(column: Column) -> bool:
    return column.is_categorical or (column.kind == "boolean" and bool(column.categories))


def _describe_input(column: Column) -> str:
    unit = f" in {_UNIT_BY_KIND[column.kind]}" if column.kind in _UNIT_BY_KIND else ""
    return f"{column.kind}{unit}; {'an empty string' if _is_text(column) else 'NaN'} if missing"


def _encode_numbers(
    cells: Tensor, columns: Sequence[Column], extra_missing_tokens: Sequence[str]
) -> Tensor:
    is_temporal = np.array([column.kind in TEMPORAL_KINDS for column in columns])
    for number in list_missing_numbers(extra_missing_tokens):
        cells = cells.replace_where(cells.equals(np.where(is_temporal, np.nan, number)), np.nan)
    return cells / np.where(is_temporal, SECONDS_PER_DAY, 1) if is_temporal.any() else cells


def _encode_text(
    cells: Tensor, columns: Sequence[Column], extra_missing_tokens: Sequence[str]
) -> Tensor:
    """Look up all strings in one table, whose keys are a column's index and a cell's words.

    Splitting a cell and joining its words removes extra spaces. A graph can only join a fixed
    number of them, so each cell is padded to one word more than the longest known spelling.
    """
    code_by_words = {
        (str(index), *spelling.split()): code
        for index, column in enumerate(columns)
        for spelling, code in _encode_spellings(column, extra_missing_tokens).items()
    }
    word_count = max(map(len, code_by_words))
    keys = [
        " ".join([*words, *[PADDING_WORD] * (word_count + 1 - len(words))])
        for words in code_by_words
    ]
    graph = cells.graph
    padded = cells + f" {PADDING_WORD}" * word_count
    words = padded.apply("StringSplit", output_count=2, maxsplit=word_count)
    joined = graph.to_tensor(list(map(str, range(len(columns)))), STRING)
    for index in range(word_count):  # Gather would fail on an empty batch, which has no words
        joined = joined + " " + words.slice(index, index + 1, axis=2).reshape_rows(len(columns))
    codes = graph.add_node(
        "LabelEncoder",
        [joined],
        np.float32,
        domain="ai.onnx.ml",
        keys_strings=keys,
        values_floats=list(code_by_words.values()),
        default_float=float(UNSEEN_CODE),
    ).cast(np.float64)
    unseen_codes = [UNSEEN_CODE if item.is_categorical else UNSEEN_BOOLEAN for item in columns]
    return codes.replace_where(codes.equals(UNSEEN_CODE), unseen_codes)


def _encode_spellings(column: Column, extra_missing_tokens: Sequence[str]) -> dict[str, float]:
    """Encode the usual spellings of each value and of a missing value, as prediction does.

    They are listed because ONNX's only case conversion needs a locale on the target machine.
    """
    codec = create_codec(column, extra_missing_tokens)
    names = column.categories
    if not column.is_categorical:
        names = [word for pair in BOOLEAN_PAIRS for word in pair]
    texts = [variant for name in names for variant in _list_variants(name)]
    spellings = list(
        dict.fromkeys(
            spelling
            for text in (*texts, *codec.missing_tokens)
            for spelling in (text, text.lower(), text.upper(), text.title(), text.capitalize())
        )
    )
    cells = pa.array(spellings, pa.string())
    if isinstance(codec, CategoryCodec):
        codes = codec.encode_names(cells, column.name).tolist()
    else:
        words = to_category_text(cells, codec.missing_tokens).to_pylist()
        codes = [float(parse_boolean(word)) for word in words]
    return dict(zip(spellings, codes, strict=True))


def _list_variants(name: str) -> list[str]:
    """Return the spellings that may equal the category `name`, apart from letter case."""
    bare_name = name.removesuffix(".")
    variants = [name, bare_name, f"{bare_name}."]
    if name.removeprefix("-").isdecimal():  # a program may have converted the code to a number
        digits = name.lstrip("0") or "0"
        variants += [f"{name}.0", digits, f"{digits}.0"]
    return variants + [unicodedata.normalize(form, name) for form in ("NFD", "NFKC")]
