"""Distinguishing the notes under a table from sparse data rows."""

import re
from collections.abc import Callable
from itertools import takewhile

from dbnpipe.tables.header_detection import classify_cells

MAX_NOTE_COUNT = 100
REFERENCE_ROW_COUNT = 100  # the rows above the notes, with which they are compared
MIN_SENTENCE_WORDS = 4  # shorter text may be a name, such as "Rio de Janeiro"

_NOTE_PREFIX = re.compile(
    r"""(?ix)
    (data\ )?(sources?|(foot)?notes?|remarks?|legend|quelle|fuente|fonte)(\ \d+)?\ ?:
    | (foot)?notes$
    | (exported|generated|printed|downloaded|retrieved|last\ updated|copyright)
      (:|\ (on|at|by|from)\b|\ [\d©(])
    | ([*†‡©¹²³]+|\#+\ |\(\w\)\ |\[\w\]\ |\d\)\ )\ ?\w
    | \(?\d+\ rows?\b  # the footer of a database client
    """
)


def find_footnotes(
    rows: list[list[str]],
    column_count: int,
    locate_row: Callable[[int], str],
    warn: Callable[[str], None],
) -> int | None:
    """Return the index at which the notes under a table start, or None if there are none.

    Parameters
    ----------
    rows : list of list of str
        The last rows of the table, including blank ones.
    column_count : int
    locate_row : callable
        Maps an index into `rows` to text such as "sales.csv, line 7".
    warn : callable
        Receives a message about the notes, and about a row that is kept but may be a note.
    """
    if column_count == 1:
        return None
    indices = [index for index, row in enumerate(rows) if any(map(str.strip, row))]
    indices = indices[1:][-MAX_NOTE_COUNT:]  # a note needs a row above it for comparison
    # A heading such as "Notes:" also covers numbered notes and other sparse rows after it.
    sparse_indices = _take_last(indices, lambda index: _is_sparse(rows[index], column_count))
    text_indices = _take_last(indices, lambda index: _may_be_note(rows[index], column_count))
    heading_indices = [index for index in indices if _is_heading(rows[index], column_count)]
    candidate_indices = sorted({*heading_indices, *text_indices})

    ambiguous_index = None
    for index in candidate_indices:
        table_end = min(index, text_indices[0]) if text_indices else index
        table_rows = rows[:table_end][-REFERENCE_ROW_COUNT:]
        while table_rows and not _get_values(table_rows[-1]):
            table_rows.pop()
        follows_blank_row = not _get_values(rows[index - 1])
        is_note = _is_note(rows[index], table_rows, column_count, follows_blank_row)
        if is_note and (index in text_indices or (follows_blank_row and index in sparse_indices)):
            other_count = len(indices) - indices.index(index) - 1
            extent = f" and {other_count} more" if other_count else ""
            warn(f"Dropped {locate_row(index)}{extent}: the text is a note under the table.")
            return index
        if is_note is not False:
            ambiguous_index = index
    if ambiguous_index is not None:
        warn(f"Kept {locate_row(ambiguous_index)} as a row, but it may be a note under the table.")
    return None


def _take_last(indices: list[int], predicate: Callable[[int], bool]) -> list[int]:
    """Return the longest suffix of `indices` whose items satisfy `predicate`."""
    return list(takewhile(predicate, reversed(indices)))[::-1]


def _is_sparse(row: list[str], column_count: int) -> bool:
    return len(row) != column_count or len(_get_values(row)) <= max(1, column_count / 2)


def _is_heading(row: list[str], column_count: int) -> bool:
    return bool(_NOTE_PREFIX.match(_get_values(row)[0])) and _is_sparse(row, column_count)


def _get_values(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _may_be_note(row: list[str], column_count: int) -> bool:
    """Return whether `row` has one text cell, or is incomplete and starts like a note."""
    values = _get_values(row)
    if prefix := _NOTE_PREFIX.match(values[0]):
        # "Source: Smith, 2020" fills a table of two columns.
        return _is_sparse(row, column_count) or (column_count == 2 and prefix[0].endswith(":"))
    if len(row) != column_count:  # unquoted commas split a sentence
        return bool(classify_cells(values)[1].all()) and (len(values) == 1 or " " in values[0])
    return len(values) == 1 and bool(classify_cells(values)[1][0])


def _is_note(
    row: list[str], table_rows: list[list[str]], column_count: int, follows_blank_row: bool
) -> bool | None:
    """Return whether the first value of `row` is unlike its column, or None if ambiguous."""
    index, text = next((index, cell.strip()) for index, cell in enumerate(row) if cell.strip())
    column = _get_values([cells[index] for cells in table_rows if index < len(cells)])
    if _mask_digits(text) in map(_mask_digits, column):
        return False
    if _NOTE_PREFIX.match(text):
        return not any(map(_NOTE_PREFIX.match, column))
    if follows_blank_row and all(map(_get_values, table_rows)):
        return True
    word_count = sum(bool(re.search(r"[^\W\d]{2}", word)) for word in text.split())
    if len(row) != column_count:  # unless it is a note, the reader rejects it as truncated
        return word_count >= MIN_SENTENCE_WORDS or not re.search(r"\w", "".join(row))
    is_quantity, is_text = classify_cells(column)
    if is_quantity.any() and not is_text.any():
        return True if word_count > 1 else None
    if word_count <= max((len(cell.split()) for cell in column), default=0):
        return None if follows_blank_row else False
    return True if word_count >= MIN_SENTENCE_WORDS and index == 0 else None


def _mask_digits(text: str) -> str:
    """Map "Area 7" and "Area 400" to the same pattern."""
    return re.sub(r"\d+", "0", text)
