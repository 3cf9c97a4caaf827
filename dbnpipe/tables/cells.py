"""Type tests and text normalization for Arrow columns, and the exception for an invalid cell."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

PROBED_CELL_COUNT = 16


class InvalidCellError(Exception):
    """A cell cannot be parsed. `TableEncoder` adds the file, line, column and value.

    Parameters
    ----------
    row_index : int
        The index of the cell in its batch.
    reason : str
        The text that follows the value in the message, such as "is not a number".
    hint : str
        The setting that resolves the error, if there is a specific one.
    """

    def __init__(self, row_index: int, reason: str, hint: str = "") -> None:
        self.row_index = row_index
        self.reason = reason
        self.hint = hint


def raise_on_first_invalid(is_invalid: pa.Array, reason: str, *, hint: str = "") -> None:
    """Raise an InvalidCellError for the first true entry of `is_invalid`, if any."""
    row_index = pc.index(is_invalid, True).as_py()
    if row_index >= 0:
        raise InvalidCellError(row_index, reason, hint)


def is_text(cells: pa.Array) -> bool:
    return pa.types.is_string(cells.type)


def is_numeric(cells: pa.Array) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)


def is_string_like(cell_type: pa.DataType) -> bool:
    return cell_type in (pa.string(), pa.large_string(), pa.string_view())


def cast_to_numbers(text: pa.Array) -> pa.Array:
    """Parse plain numbers, or raise `pyarrow.ArrowInvalid`."""
    # Arrow formats an error for every invalid cell, which is slow for a column of words.
    text.slice(0, PROBED_CELL_COUNT).cast(pa.float64())
    return text.cast(pa.float64())


def to_trimmed_text(cells: pa.Array, missing_tokens: Sequence[str]) -> pa.Array:
    """Convert to trimmed strings, with null for `missing_tokens` (case-insensitive)."""
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    lowercase_tokens = pa.array([token.lower() for token in missing_tokens], text.type)
    is_missing = pc.is_in(pc.utf8_lower(text), lowercase_tokens)
    return pc.if_else(is_missing, None, text) if is_missing.true_count else text


def to_category_text(cells: pa.Array, missing_tokens: Sequence[str]) -> pa.Array:
    """Convert categories or identifiers like `to_trimmed_text`, and also "12.0" to "12"."""
    text = to_trimmed_text(cells, missing_tokens)
    if pc.ends_with(text, ".0").true_count:
        return pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
    return text


def to_union_array(values: Sequence[object]) -> pa.Array:
    """Convert Python values to their one Arrow type, or to a union if they have several."""
    value_types = list(dict.fromkeys(type(value) for value in values if value is not None))
    if len(value_types) <= 1:
        return pa.array(values)
    type_indices = [0 if value is None else value_types.index(type(value)) for value in values]
    children = [
        pa.array([value if type(value) is value_type else None for value in values])
        for value_type in value_types
    ]
    return pa.UnionArray.from_sparse(pa.array(type_indices, pa.int8()), children)
