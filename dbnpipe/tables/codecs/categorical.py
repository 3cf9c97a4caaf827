"""The column types category, code and boolean."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dbnpipe import limits
from dbnpipe.backend import Float64Array
from dbnpipe.errors import InputError
from dbnpipe.tables.cells import is_numeric, to_category_text
from dbnpipe.tables.codecs.base import Codec
from dbnpipe.tables.codecs.numeric import IntegerCodec
from dbnpipe.tables.conventions import Conventions
from dbnpipe.tables.formatting import format_cells
from dbnpipe.tables.schema import (
    OTHER_CATEGORY,
    UNSEEN_CODE,
    Column,
    normalize_category,
    normalize_text,
)

BOOLEAN_PAIRS = (("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y"), ("0", "1"))
UNSEEN_BOOLEAN = 0.5  # neither false nor true, but not missing

_VALUE_BY_WORD = {word: value for pair in BOOLEAN_PAIRS for value, word in enumerate(pair)}


class CategoryCodec(Codec):
    """One of a set of names. Outside training, a new one is encoded as `UNSEEN_CODE`."""

    reads_text = True

    def __init__(
        self, column: Column, extra_missing_tokens: Sequence[str], *, is_training: bool
    ) -> None:
        super().__init__(column, extra_missing_tokens, is_training=is_training)
        self._code_by_key: dict[str, int] = {}
        self._code_by_raw_text: dict[str | None, float] = {None: np.nan}  # normalized only once

    def encode(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        return self.encode_names(cells, conventions.table.name)

    def encode_names(self, cells: pa.Array, source_name: str) -> Float64Array:
        """Return the code of each cell. `source_name` is for an error message."""
        if not self._code_by_key:
            self._index_categories()
        distinct = cells.dictionary_encode()
        cache = self._code_by_raw_text
        codes = [
            cache[raw_text] if raw_text in cache else self._assign_code(raw_text)
            for raw_text in to_category_text(distinct.dictionary, self.missing_tokens).to_pylist()
        ]
        if len(self.column.categories) > limits.MAX_CATEGORIES:
            raise InputError(
                f"{source_name}, column {self.column.name!r} exceeds the limit of "
                f"{limits.MAX_CATEGORIES:,} categories; add it to data.drop"
            )
        return pa.array(codes, pa.float64()).take(distinct.indices).to_numpy(zero_copy_only=False)

    def decode(self, values: NDArray[Any]) -> pa.Array:
        return _select_names(self.column, values)

    def decode_to_text(
        self, values: NDArray[Any], examples: pa.Array, conventions: Conventions
    ) -> pa.Array:
        return _select_names(self.column, values, pa.string())

    def _index_categories(self) -> None:
        names = self.column.categories
        self._code_by_key = {normalize_category(name): code for code, name in enumerate(names)}
        if not self.is_training:  # "m" matches "M" if the training data had no "m"
            for code, name in enumerate(names):
                self._code_by_key.setdefault(name.swapcase(), code)

    def _assign_code(self, raw_text: str) -> int:
        name = normalize_text(raw_text)
        key = normalize_category(name)
        if key not in self._code_by_key:
            code = self._find_similar_code(name)
            if code is None:
                if not self.is_training:
                    return UNSEEN_CODE
                code = len(self.column.categories)
                self.column.categories.append(name)
            self._code_by_key[key] = code
        code = self._code_by_key[key]
        if self.is_training:
            spellings = (self.column.categories[code], name)
            self.column.categories[code] = min(spellings, key=_count_irregularities)
        self._code_by_raw_text[raw_text] = code
        return code

    def _find_similar_code(self, name: str) -> int | None:
        """Return the code of a category that differs from `name` only by a final period."""
        bare_name = name.removesuffix(".")
        if not bare_name[-1:].isalnum():
            return None
        other_name = f"{name}." if name == bare_name else bare_name
        return self._code_by_key.get(normalize_category(other_name))


class CodeCodec(CategoryCodec):
    """A category that is written with digits, such as a postal code."""

    def _index_categories(self) -> None:
        super()._index_categories()
        if not self.is_training:  # a spreadsheet saves 00501 as 501
            for code, name in enumerate(self.column.categories):
                if name.isdecimal():
                    self._code_by_key.setdefault(name.lstrip("0") or "0", code)


class BooleanCodec(Codec):
    """False or true, in any spelling of `BOOLEAN_PAIRS`.

    In training, any other value makes the column an integer if it was written with digits, and
    otherwise a category. The values that were already encoded stay valid.
    """

    def __init__(
        self, column: Column, extra_missing_tokens: Sequence[str], *, is_training: bool
    ) -> None:
        super().__init__(column, extra_missing_tokens, is_training=is_training)
        general_type = CategoryCodec if column.categories else IntegerCodec
        self._general_codec = general_type(column, extra_missing_tokens, is_training=is_training)

    def encode(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        has_words = bool(self.column.categories)
        if self.column.kind == "boolean" and (has_words or not is_numeric(cells)):
            distinct = cells.dictionary_encode()
            words = to_category_text(distinct.dictionary, self.missing_tokens).to_pylist()
            values = np.array(list(map(parse_boolean, words)), float)
            is_unseen = values == UNSEEN_BOOLEAN
            if not is_unseen.any() or (has_words and not self.is_training):
                if is_unseen.any():
                    conventions.table.warn_once(
                        f"{conventions.table.name}, column {self.column.name!r} has values that "
                        "are neither true nor false."
                    )
                return pa.array(values).take(distinct.indices).to_numpy(zero_copy_only=False)
            if has_words:
                self.column.kind = "category"
        values = self._general_codec.encode(cells, conventions)
        if (
            self.is_training
            and self.column.kind == "boolean"
            and ((values < 0) | (values > 1)).any()
        ):
            self.column.kind = "integer"
        return values

    def decode(self, values: NDArray[Any]) -> pa.Array:
        return self._general_codec.decode(values.round().clip(0, 1))

    def decode_to_text(
        self, values: NDArray[Any], examples: pa.Array, conventions: Conventions
    ) -> pa.Array:
        words = find_boolean_words(pc.unique(to_category_text(examples, [])).to_pylist())
        if words is None:
            return format_cells(self.decode(values))
        return _select_names(Column("", "boolean", words), values.round().clip(0, 1))


def parse_boolean(word: str | None) -> float:
    """Return 0, 1, `UNSEEN_BOOLEAN`, or NaN for None."""
    if word is None:
        return np.nan
    return _VALUE_BY_WORD.get(word.lower().removesuffix("."), UNSEEN_BOOLEAN)


def find_boolean_words(words: Sequence[str]) -> list[str] | None:
    """Return the spellings of false and true, or None unless the distinct `words` are Booleans."""
    if UNSEEN_BOOLEAN in map(parse_boolean, words):
        return None
    for pair in BOOLEAN_PAIRS:
        found = {word.lower(): word for word in reversed(words) if word.lower() in pair}
        # One letter can be anything: F may be female, and N north.
        if len(found) >= (2 if pair[0] in "fn" else 1):
            example = next(iter(found.values()))
            set_case = str.upper if example.isupper() else str.title if example.istitle() else str
            return [found.get(word, set_case(word)) for word in pair]
    return None


def _select_names(
    column: Column, codes: NDArray[Any], cell_type: pa.DataType | None = None
) -> pa.Array:
    """Look up `codes` in the categories, as `cell_type` or else the column's `value_type`."""
    names = pa.array([*column.categories, _name_other_category(column)], pa.string())
    with suppress(pa.ArrowInvalid):  # another file of the dataset may have had text
        names = names.cast(cell_type or column.value_type)
    indices = np.where(codes >= 0, codes, len(column.categories)).astype(int)
    return names.take(pa.array(indices, mask=np.isnan(codes)))


def _name_other_category(column: Column) -> str | None:
    """Return a spelling of `UNSEEN_CODE` that the column's `value_type` can hold, if any."""
    if not column.categories:
        return None
    if column.value_type == "string":
        return OTHER_CATEGORY
    is_signed = column.value_type in ("int64", "double")
    return str(UNSEEN_CODE) if is_signed and str(UNSEEN_CODE) not in column.categories else None


def _count_irregularities(name: str) -> int:
    """Rank the spellings of a category: a final period and full-width letters count against."""
    return name.endswith(".") + (not unicodedata.is_normalized("NFKC", name))
