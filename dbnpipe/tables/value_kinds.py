"""Inferring a column's type from a sample of its cells, or from its declared Arrow type."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dbnpipe.settings import ColumnKind
from dbnpipe.tables.cells import cast_to_numbers, is_numeric, is_text, to_category_text
from dbnpipe.tables.codecs.categorical import find_boolean_words
from dbnpipe.tables.dates import (
    SECONDS_PER_DAY,
    match_compact_dates,
    match_dates,
    match_durations,
    match_serial_numbers,
    match_times,
)
from dbnpipe.tables.missing_values import (
    MISSING_TOKENS,
    WORD_TOKENS,
    find_literal_tokens,
    list_missing_tokens,
)
from dbnpipe.tables.numbers import match_numbers

MAX_EXACT_INTEGER = 10**15  # a longer one is a serial number, which float64 would round
MIN_DISTINCT_COMPACT_DATES = 5  # fewer numbers may look like dates by chance
MIN_DISTINCT_SERIAL_DATES = 3
PLAUSIBLE_SERIAL_NUMBERS = (10_959, 62_094)  # 1930-01-01 and 2070-01-01
MAX_SECOND_ERROR = 0.05  # of a serial number with six decimal places
MIN_COUNTER_FRACTION = 0.95  # of steps of one; a sample has gaps
MAX_ORDINAL_LEVELS = 20  # as in 2, 3, 4 and 5more
MIN_ORDINAL_WORD_FRACTION = 0.02
MIN_DISTINCT_CODES = 5  # fewer words among many numbers are mistakes
MIN_WORDS_PER_SENTENCE = 4

_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datum|dob)($|[\W_]))|_(at|on)$|[a-z]Date$")
_TIME_NAME = re.compile(r"(?i)time|epoch|(^|_)ts$")
_CODE = r"^[\pL\d][\pL\d ./_-]*$"
_EMAIL = r"^[^@ ]+@[^@ ]+\.\w+$"
_MEASUREMENT_WITH_UNIT = r"^[\d.,]+( \pL+| ?\p{Ll}+)\.?$"  # 12 kg


class ColumnProfile(NamedTuple):
    """What a sample shows about a column, apart from its role."""

    kind: ColumnKind
    value_count: int
    distinct_count: int = 0  # 0 for fractions and temporal values
    counter_start: int | None = None  # the first value, if the values are consecutive integers
    is_prose: bool = False
    is_email: bool = False
    literal_tokens: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()  # declared levels, or the words for false and true
    value_type: str = "string"
    may_be_serial_dates: bool = False  # the numbers may be a spreadsheet's day numbers


class ColumnSample(NamedTuple):
    """Cells from all parts of a column."""

    name: str
    cells: pa.Array  # numeric, temporal or strings, without nulls
    declared_type: pa.DataType | None  # None if the format has no types
    declared_levels: tuple[str, ...]
    is_na_literal: bool


def profile_column(sample: ColumnSample, extra_missing_tokens: list[str]) -> ColumnProfile | None:
    """Infer the type of a column, or return None if the sample has no values."""
    cells = sample.cells
    declared_type = sample.declared_type or pa.null()
    if pa.types.is_dictionary(declared_type):
        return _profile_declared_categories(sample, declared_type.value_type)
    if not len(cells):
        return None
    if temporal_kind := _get_temporal_kind(declared_type) or _get_temporal_kind(cells.type):
        return ColumnProfile(temporal_kind, len(cells), value_type="date32")
    if is_numeric(cells):
        values = cells.to_numpy()
        profile = _profile_numbers(sample.name, values[values == values])
        if profile and pa.types.is_floating(declared_type) and profile.kind == "integer":
            return profile._replace(kind="number")
        return profile
    profile = _profile_text(sample, extra_missing_tokens)
    if profile and pa.types.is_boolean(declared_type):
        return profile._replace(value_type="bool")
    return profile


def _get_temporal_kind(cell_type: pa.DataType) -> ColumnKind | None:
    if pa.types.is_duration(cell_type):
        return "duration"
    if pa.types.is_time(cell_type):
        return "time"
    return "date" if pa.types.is_date(cell_type) or pa.types.is_timestamp(cell_type) else None


def _profile_declared_categories(
    sample: ColumnSample, level_type: pa.DataType
) -> ColumnProfile | None:
    if not len(sample.cells):
        return None
    value_type = "string"
    if pa.types.is_integer(level_type):
        value_type = "int64"
    elif pa.types.is_floating(level_type):
        value_type = "double"
    elif pa.types.is_boolean(level_type):
        value_type = "bool"
    return ColumnProfile(
        "category",
        len(sample.cells),
        len(pc.unique(sample.cells)),
        literal_tokens=MISSING_TOKENS[1:],
        categories=sample.declared_levels,
        value_type=value_type,
    )


def _profile_numbers(name: str, values: NDArray[Any]) -> ColumnProfile | None:
    if not len(values):
        return None
    is_integer = bool((values == np.floor(values)).all() and np.isfinite(values).all())
    distinct = np.unique(values) if is_integer else np.array([values.min(), values.max()])
    if _is_date_number(name, distinct, is_integer=is_integer):
        return ColumnProfile("date", len(values), value_type="date32")
    may_be_dates = _may_be_serial_dates(values, distinct[0], distinct[-1])
    if not is_integer:
        return ColumnProfile("number", len(values), may_be_serial_dates=may_be_dates)
    kind: ColumnKind = "integer"
    if distinct.tolist() == [0, 1]:
        kind = "boolean"
    elif distinct[0] >= MAX_EXACT_INTEGER and not _TIME_NAME.search(name):
        kind = "code" if values.dtype.kind != "f" else "number"
    step_count = np.count_nonzero(np.diff(values) == 1)
    is_counter = step_count >= max(1, MIN_COUNTER_FRACTION * (len(values) - 1))
    is_counter &= len(distinct) == len(values)
    counter_start = int(values[0]) if is_counter else None
    return ColumnProfile(
        kind,
        len(values),
        len(distinct),
        counter_start,
        value_type="int64",
        may_be_serial_dates=may_be_dates,
    )


def _may_be_serial_dates(values: NDArray[Any], minimum: float, maximum: float) -> bool:
    """Return whether `values` are plausible as days, with any fraction in whole seconds."""
    earliest, latest = PLAUSIBLE_SERIAL_NUMBERS
    if not earliest <= minimum < maximum <= latest:
        return False
    if len(np.unique(values)) < MIN_DISTINCT_SERIAL_DATES:
        return False
    if not (values % 1).any():
        return bool((values % 5).any())  # round numbers are amounts
    seconds = values.astype(float) * SECONDS_PER_DAY
    is_amount = (values.round(2) == values).all()
    return not is_amount and bool((np.abs(seconds - seconds.round()) < MAX_SECOND_ERROR).all())


def _is_date_number(name: str, distinct: NDArray[Any], *, is_integer: bool) -> bool:
    """Recognize 20240131 and, under a date's name, a spreadsheet's 45322. `distinct` is sorted."""
    if not 1e4 <= distinct[0] <= distinct[-1] < 1e8:
        return False
    has_date_name = _DATE_NAME.search(name) is not None
    if distinct[-1] < 1e5:
        return has_date_name and not match_serial_numbers(_format_integers(distinct)).false_count
    has_evidence = has_date_name or len(distinct) >= MIN_DISTINCT_COMPACT_DATES
    return (
        is_integer
        and has_evidence
        and not match_compact_dates(_format_integers(distinct)).false_count
    )


def _format_integers(values: NDArray[Any]) -> pa.Array:
    return pa.array(values.astype(np.int64)).cast(pa.string())


def _profile_text(sample: ColumnSample, extra_missing_tokens: list[str]) -> ColumnProfile | None:
    assert is_text(sample.cells)
    if not extra_missing_tokens and (profile := _profile_plain_numbers(sample.name, sample.cells)):
        return profile
    text = to_category_text(sample.cells, list_missing_tokens(extra_missing_tokens)).drop_null()
    if len(text) and (profile := _profile_quantities(sample.name, text)):
        return profile

    all_words = pc.unique(to_category_text(sample.cells, [])).to_pylist()
    literal_tokens = find_literal_tokens(set(all_words), is_na_literal=sample.is_na_literal)
    if boolean_words := find_boolean_words(pc.unique(text).to_pylist()):
        # Next to yes and no, "None" or "-" can be a third answer.
        has_answer = any(word.lower() in map(str.lower, WORD_TOKENS) for word in all_words)
        if not has_answer or boolean_words[1].lower() == "true":
            words = tuple(boolean_words)
            return ColumnProfile("boolean", len(text), len(words), categories=words)
    missing_tokens = list_missing_tokens(extra_missing_tokens, literal_tokens)
    text = to_category_text(sample.cells, missing_tokens).drop_null()
    if not len(text):
        return None
    distinct = pc.unique(text)
    has_digit = pc.match_substring_regex(distinct, r"^[^ ]*\d")
    is_prose = pc.mean(pc.count_substring(distinct, " ")).as_py() + 1 >= MIN_WORDS_PER_SENTENCE
    return ColumnProfile(
        "code" if has_digit.true_count > has_digit.false_count else "category",
        len(text),
        len(distinct),
        is_prose=is_prose,
        is_email=2 * pc.match_substring_regex(distinct, _EMAIL).true_count > len(distinct),
        literal_tokens=tuple(literal_tokens),
    )


def _profile_plain_numbers(name: str, text: pa.Array) -> ColumnProfile | None:
    """The fast path for unformatted numbers. Return None if any string is something else."""
    with suppress(pa.ArrowInvalid):
        values = cast_to_numbers(text).to_numpy()
        if (np.floor(values) < values).any():
            return _profile_numbers(name, values[values == values])
        if pc.match_substring_regex(text, r"^0\d").true_count:
            return ColumnProfile("code", len(text), len(pc.unique(text)))
        if np.nanmin(values, initial=np.inf) >= MAX_EXACT_INTEGER and not _TIME_NAME.search(name):
            digits = to_category_text(text, [])
            if not pc.ascii_is_decimal(digits).false_count:
                return ColumnProfile("code", len(text), len(pc.unique(digits)))
        if not np.isnan(values).any():
            return _profile_numbers(name, values)
    return None


def _profile_quantities(name: str, text: pa.Array) -> ColumnProfile | None:
    """Return the profile of numbers or temporal values, or None for words and codes."""
    if profile := _profile_plain_numbers(name, text):
        return profile
    distinct, frequencies = pc.value_counts(text).flatten()

    def count_cells(is_match: pa.Array) -> int:
        return pc.sum(frequencies.filter(is_match)).as_py() or 0

    def is_majority(is_match: pa.Array) -> bool:
        # Count both cells and distinct values, so that neither one frequent word nor many rare
        # words make a numeric column categorical.
        return 2 * count_cells(is_match) >= len(text) or is_match.true_count > is_match.false_count

    is_number = match_numbers(distinct)
    if is_majority(is_number):
        numbers = distinct.filter(is_number)
        words = distinct.filter(pc.invert(is_number))
        word_count = len(text) - count_cells(is_number)
        if find_boolean_words(distinct.to_pylist()):
            return None
        if not pc.ascii_is_decimal(numbers).false_count:
            is_frequent = word_count >= max(2, MIN_ORDINAL_WORD_FRACTION * len(text))
            if (is_frequent and len(distinct) <= MAX_ORDINAL_LEVELS) or _are_codes(words, numbers):
                return None
        has_fractions = (
            pc.match_substring_regex(distinct, r"[.,]\d\d?\D*$|^-?0[.,]|%").true_count > 0
        )
        if has_fractions:
            return ColumnProfile("number", len(text))
        return ColumnProfile("integer", len(text), len(distinct))
    is_time = match_times(distinct)
    is_duration = match_durations(distinct)
    if is_majority(is_duration) and pc.and_not(is_duration, is_time).true_count:
        return ColumnProfile("duration", len(text))
    if is_majority(is_time):
        return ColumnProfile("time", len(text))
    if is_majority(match_dates(distinct)):
        return ColumnProfile("date", len(text), value_type="date32")
    return None


def _are_codes(words: pa.Array, numbers: pa.Array) -> bool:
    """Return whether the distinct `words` among `numbers` are codes, such as "PC 17599"."""
    if pc.match_substring_regex(numbers, r"^0\d").true_count:
        return True
    is_code = pc.and_(
        pc.match_substring_regex(words, _CODE), pc.match_substring_regex(words, r"\d")
    )
    is_code = pc.and_not(is_code, pc.match_substring_regex(words, _MEASUREMENT_WITH_UNIT))
    is_code = pc.and_not(is_code, match_dates(words))
    return is_code.true_count >= max(MIN_DISTINCT_CODES, is_code.false_count)
