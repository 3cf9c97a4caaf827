"""Finding the header and the first data row of a text file or a worksheet."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.backend import BoolArray
from dbnpipe.errors import InputError, logger
from dbnpipe.settings import DataSettings
from dbnpipe.tables.cells import to_trimmed_text
from dbnpipe.tables.dates import match_dates, match_durations
from dbnpipe.tables.missing_values import MISSING_TOKENS
from dbnpipe.tables.numbers import match_numbers
from dbnpipe.tables.schema import is_positional_name, normalize_column_name

HEAD_LINE_COUNT = 200  # the lines that a reader passes to `detect_layout`
MAX_HEADER_CANDIDATES = 30  # the lines that are searched for an expected column name
MAX_SUBHEADER_ROWS = 3  # rows of units or descriptions under the header
REFERENCE_ROW_COUNT = 20  # the rows with which a possible subheader is compared

_DASHES = {"-", "--", "\N{EN DASH}", "\N{EM DASH}"}
_DIGIT = re.compile(r"\d")
_PLAIN_NUMBER = re.compile(r" *-?\d+(\.\d+)? *")
_BRACKETED_TEXT = re.compile(r"\(.*\)|\[.*\]")
_QUALIFIED_NUMBER = re.compile(r"[<>≤≥~]=? ?[\d.]|\d+\w*\+?$")  # <0.5 and 5more are values


class Record(NamedTuple):
    """One parsed row, and the 1-based line on which it starts."""

    line_number: int
    cells: list[str]


class TableLayout(NamedTuple):
    """The position of a table in its file."""

    header: list[str]  # one name per column, or "" for an unnamed one
    first_data_line: int  # 1-based


def detect_layout(
    head: Iterable[Record], name: str, expected_columns: Collection[str], settings: DataSettings
) -> TableLayout:
    """Find the header among the first lines, skipping titles above it and units below it.

    Parameters
    ----------
    head : iterable of Record
        The first lines of the file.
    name : str
        The name of the file in messages.
    expected_columns : collection of str
        Column names that are known in advance. A line that contains one is the header.
    settings : DataSettings
        `settings.header` overrides the detection.
    """
    records = [record for record in head if _count_nonblank(record.cells)]
    if not records:
        raise InputError(f"{name} is empty")
    if settings.header == 0:
        return TableLayout([""] * len(records[0].cells), records[0].line_number)
    if settings.header:
        records = [record for record in records if record.line_number >= settings.header]
        if not records:
            raise InputError(f"{name} has no header on line {settings.header} (data.header)")
        header_index = 0
    else:
        header_index = _find_header_index([record.cells for record in records], expected_columns)
    line_number, header = records[header_index]
    data_rows = [record.cells for record in records[header_index + 1 :]]

    if not (settings.header or contains_any_name(header, expected_columns)):
        expects_no_header = bool(expected_columns) and all(
            map(is_positional_name, expected_columns)
        )
        is_data = _is_data_row(header, data_rows, expects_no_header)
        if is_data is None or (is_data and header_index > 0):
            raise InputError(
                f"{name}, line {line_number} may be the header or a data row; "
                "set data.header to the header's line number, or to 0 if there is no header"
            )
        if is_data:
            return TableLayout([""] * len(header), line_number)
    header_line_count = 1 + "".join(header).count("\n")
    first_data_line = line_number + header_line_count
    missing_tokens = [*MISSING_TOKENS, *settings.missing_tokens]
    if subheader_count := _count_subheader_rows(data_rows, missing_tokens):
        for subheader in records[header_index + 1 :][:subheader_count]:
            logger.warning(
                "Dropped %s, line %d: it is a row of units or a second header row.",
                name,
                subheader.line_number,
            )
        data_rows = data_rows[subheader_count:]
        first_data_line = records[header_index + 1 + subheader_count].line_number
    elif not settings.header and _may_be_second_header(data_rows):
        raise InputError(
            f"{name}, line {records[header_index + 1].line_number} may be a second header row; "
            f"delete it, or set data.header to {line_number} to read it as a data row"
        )
    if not data_rows:
        raise InputError(f"{name} has a header, but no rows")
    column_count = _count_columns(header, data_rows)
    return TableLayout((header + [""] * column_count)[:column_count], first_data_line)


def contains_any_name(cells: Sequence[str], names: Collection[str]) -> bool:
    keys = set(map(normalize_column_name, names))
    return not keys.isdisjoint(map(normalize_column_name, cells))


def match_numeric_cells(cells: Sequence[str]) -> pa.Array:
    """Return a mask of the cells of one row that are numbers."""
    return match_numbers(to_trimmed_text(pa.array(cells, pa.string()), MISSING_TOKENS))


def has_numbers(cells: Sequence[str]) -> bool:
    return match_numeric_cells(cells).true_count > 0


def classify_cells(
    cells: Sequence[str], missing_tokens: Sequence[str] = MISSING_TOKENS
) -> tuple[BoolArray, BoolArray]:
    """Return a mask of the numbers and dates, and a mask of the other non-missing cells."""
    text = to_trimmed_text(pa.array(cells, pa.string()), missing_tokens)
    # Arrow compiles a pattern in each call, which takes longer than matching a row.
    has_digit = pa.array([_DIGIT.search(cell) is not None for cell in cells], pa.bool_())
    is_quantity = match_numbers(text) if has_digit.true_count else has_digit
    if pc.and_not(has_digit, is_quantity).true_count:
        is_temporal = pc.or_(match_dates(text), match_durations(text)).fill_null(False)
        is_quantity = pc.or_(is_quantity, is_temporal)
    return np.asarray(is_quantity), np.asarray(pc.and_not(text.is_valid(), is_quantity))


def _count_nonblank(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _count_columns(header: list[str], data_rows: list[list[str]]) -> int:
    """Count the columns, ignoring a trailing separator in only the header or only the rows."""
    row_lengths = Counter(map(len, data_rows))
    if len(header) in row_lengths:
        return len(header)
    [(common_length, _)] = row_lengths.most_common(1)
    shared_length = min(common_length, len(header))
    if any(_count_nonblank(cells[shared_length:]) for cells in (header, *data_rows)):
        return len(header)
    return common_length


def _find_header_index(rows: list[list[str]], expected_columns: Collection[str]) -> int:
    """Return the index of the row that is most likely the header."""
    cell_counts = list(map(_count_nonblank, rows))
    typical_count = sorted(cell_counts)[len(cell_counts) * 3 // 4]
    # Titles and notes fill at most half of the columns.
    candidates = [index for index, count in enumerate(cell_counts) if count > typical_count / 2]

    matches = [
        index
        for index in candidates[:MAX_HEADER_CANDIDATES]
        if contains_any_name(rows[index], expected_columns)
    ]
    if matches:
        # A title may contain a column name too, so take the first of the fullest rows.
        return max(matches, key=lambda index: min(cell_counts[index] + 1, typical_count))

    first = candidates[0]
    if len(candidates) > 1:
        # A row of group names above the header has more blank cells than the header.
        second = candidates[1]
        if cell_counts[second] > cell_counts[first] + 1 and not has_numbers(rows[second]):
            return second if any(map(has_numbers, rows[second : second + 9])) else first
    if first > 0 and typical_count == 2:
        # A header of an unnamed index and one name fills only half of the columns.
        previous_row = rows[first - 1]
        if len(previous_row) == 2 and not previous_row[0]:
            return first - 1
    return first


def _is_data_row(
    row: list[str], next_rows: list[list[str]], expects_no_header: bool
) -> bool | None:
    """Return whether `row` contains values instead of column names, or None if ambiguous.

    `expects_no_header` means that the caller refers to columns by position, as in "column3".
    """
    next_rows = [cells for cells in next_rows if len(cells) == len(row)]
    row_below = next_rows[0] if next_rows else row
    is_quantity, is_text = classify_cells(row)
    if any(_PLAIN_NUMBER.fullmatch(cell) for cell in compress(row_below, is_text)):
        return False  # the common case, without the slower test below
    if (is_text & classify_cells(row_below)[0]).any():
        return False
    is_number = np.asarray(match_numeric_cells(row))
    is_date = is_quantity & ~is_number
    if (is_date & np.asarray(match_numeric_cells(row_below))).any():
        return False  # one column per date
    numbers = [row[index].strip() for index in np.flatnonzero(is_number)]
    if _is_numeric_header(numbers):
        return None if expects_no_header else False

    # Text that occurs again in its column is a category, unless the header itself is repeated.
    text_indices = np.flatnonzero(is_text).tolist()
    other_rows = [cells for cells in next_rows if cells != row]
    category_count = sum(_is_repeated_in_column(row, index, other_rows) for index in text_indices)
    if is_quantity.any():
        return True if category_count or not text_indices or expects_no_header else None
    if 2 * category_count > len(text_indices) or (category_count and expects_no_header):
        return True
    return None if category_count or expects_no_header or row in next_rows[:1] else False


def _is_repeated_in_column(row: list[str], index: int, other_rows: list[list[str]]) -> bool:
    """Return whether the cell `row[index]` occurs in the same column of `other_rows`."""
    cell = row[index].strip()
    return any(cells[index].strip() == cell for cells in other_rows if index < len(cells))


def _count_subheader_rows(rows: list[list[str]], missing_tokens: Sequence[str]) -> int:
    """Count the leading `rows` that contain units or names. At least one row remains."""
    row_count = 0
    while row_count < min(MAX_SUBHEADER_ROWS, len(rows) - 1) and _is_subheader(
        rows[row_count], rows[row_count + 1 :], missing_tokens
    ):
        row_count += 1
    return row_count


def _is_subheader(
    row: list[str], next_rows: list[list[str]], missing_tokens: Sequence[str]
) -> bool:
    """Return whether `row` has no value, and has text where `next_rows` have numbers or dates."""
    if any(map(_PLAIN_NUMBER.fullmatch, row)):
        return False  # the common case, without the slower test below
    is_quantity, is_text = classify_cells(row, missing_tokens)
    if is_quantity.any():
        return False
    if not is_text.any():
        # A dash means "no unit", unless its column uses it for missing values.
        return all(
            cell.strip() in _DASHES and not _is_repeated_in_column(row, index, next_rows)
            for index, cell in enumerate(row)
            if cell.strip()
        )
    texts = {index: row[index].strip() for index in np.flatnonzero(is_text).tolist()}
    if any(map(_QUALIFIED_NUMBER.match, texts.values())):
        return False
    if any(_is_repeated_in_column(row, index, next_rows) for index in texts):
        return False
    reference_cells = [
        cells[index] if index < len(cells) else ""
        for cells in next_rows[:REFERENCE_ROW_COUNT]
        for index in texts
    ]
    quantity_counts, text_counts = (
        mask.reshape(-1, len(texts)).sum(axis=0)
        for mask in classify_cells(reference_cells, missing_tokens)
    )
    mismatch_count = np.count_nonzero(quantity_counts > text_counts)
    if all(map(_BRACKETED_TEXT.fullmatch, texts.values())):
        return not all(_BRACKETED_TEXT.fullmatch(cell) for cell in reference_cells if cell)
    # Next to other text, one word in a numeric column may be a mistake in a data row.
    return bool(mismatch_count >= min(2, len(texts)))


def _may_be_second_header(rows: list[list[str]]) -> bool:
    """Return whether only the first of `rows` has unique values in a table of categories."""
    if len(rows) <= REFERENCE_ROW_COUNT or len(rows[0]) < 2:
        return False
    for index, cell in enumerate(rows[0]):
        counts = Counter(cells[index].strip() for cells in rows[1:] if index < len(cells))
        if cell.strip() in counts or min(counts.values(), default=1) == 1:
            return False
    return bool(classify_cells(rows[0])[1].all())


def _is_numeric_header(numbers: list[str]) -> bool:
    """Recognize 0, 1, 2, ... (the default in pandas) and increasing years or wavelengths."""
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):
        return True
    sort_keys = [(len(number.partition(".")[0]), number) for number in numbers]
    return len(numbers) >= 10 and all(left < right for left, right in pairwise(sort_keys))
