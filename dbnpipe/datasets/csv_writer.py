"""Writing tables as delimited text."""

from collections.abc import Iterable
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dbnpipe.tables.cells import is_numeric
from dbnpipe.tables.formatting import format_cells

_FORMULA_PATTERN = r"(?s)^([=@\t\r]|[-+].*[(|!])"
# A source's cell changes only if it calls a function or another program, unlike @name or +1 (555).
_SOURCE_FORMULA_PATTERN = r"(?s)^([=\t\r]|[-+@].*(\pL.*\(|[|!]))"


class SourceStyle(NamedTuple):
    """Selects output that differs from a source file only in its changed cells.

    Cells are then quoted only where necessary. With `is_na_literal`, null is written as NA, and
    the string "NA" is quoted.
    """

    is_na_literal: bool = False


def write_csv(
    tables: Iterable[pa.Table], file: IO[bytes], separator: str, style: SourceStyle | None = None
) -> None:
    """Write the concatenation of `tables`. Without a `style`, all text is quoted."""
    pattern = _FORMULA_PATTERN if style is None else _SOURCE_FORMULA_PATTERN
    for table_index, table in enumerate(tables):
        columns = [_escape_formulas(cells.combine_chunks(), pattern) for cells in table.columns]
        names = _escape_formulas(pa.array(table.column_names, pa.string()), pattern)
        if style is None:
            options = pyarrow.csv.WriteOptions(include_header=table_index == 0, delimiter=separator)
            pyarrow.csv.write_csv(pa.table(columns, names.to_pylist()), file, options)
            continue
        if table_index == 0:
            header = separator.join(_quote_cells(names, separator, style).to_pylist())
            file.write(f"{header}\n".encode())
        quoted_columns = [_quote_cells(format_cells(cells), separator, style) for cells in columns]
        lines = pc.binary_join_element_wise(*quoted_columns, separator).to_pylist()
        file.write("\n".join([*lines, ""]).encode())


def _escape_formulas(cells: pa.Array, pattern: str) -> pa.Array:
    """Prefix an apostrophe to strings that a spreadsheet would evaluate (CSV injection)."""
    if is_numeric(cells):
        return cells
    return pc.replace_substring_regex(format_cells(cells), pattern, r"'\1")


def _quote_cells(text: pa.Array, separator: str, style: SourceStyle) -> pa.Array:
    pattern = f'[{separator}"\r\n]' + ("|^NA$" if style.is_na_literal else "")
    needs_quotes = pc.match_substring_regex(text, pattern)
    if needs_quotes.true_count:
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(needs_quotes, quoted, text)
    return text.fill_null("NA" if style.is_na_literal else "")
