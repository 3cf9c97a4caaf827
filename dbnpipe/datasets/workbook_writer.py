"""Writing tables to an .xlsx workbook. A value that a cell cannot hold is an error."""

from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from xlsxwriter import Workbook

from dbnpipe.errors import InputError
from dbnpipe.tables.formatting import format_cells

MAX_SHEET_ROWS = 1_048_575  # below the header
MAX_SHEET_COLUMNS = 16_384
MAX_CELL_CHARACTERS = 32_767
MAX_EXACT_DIGITS = 15  # Excel discards any further significant digits
DATE_RANGE = (date(1900, 3, 1), date(9999, 12, 31))  # programs disagree on earlier serial numbers
TEMPORAL_COLUMN_WIDTH = 20  # a narrower column shows ####

_NUMBER_FORMATS = {
    date: "yyyy-mm-dd",
    datetime: "yyyy-mm-dd hh:mm:ss",
    time: "hh:mm:ss",
    timedelta: "[h]:mm:ss",
}
_NATIVE_TYPE_TESTS = (
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_temporal,
)
_WORKBOOK_OPTIONS = {
    "constant_memory": True,
    "strings_to_formulas": False,
    "strings_to_urls": False,
    "nan_inf_to_errors": True,
}


def write_workbook(tables: Iterable[pa.Table], path: Path) -> None:
    """Write the concatenation of `tables`. Temporary files go to the directory of `path`."""
    with Workbook(path, _WORKBOOK_OPTIONS | {"tmpdir": path.parent}) as workbook:
        sheet = workbook.add_worksheet()
        _add_write_handlers(workbook, sheet)
        row_count = 0
        for table in tables:
            if row_count + len(table) > MAX_SHEET_ROWS or table.num_columns > MAX_SHEET_COLUMNS:
                raise InputError(
                    f"the output exceeds the .xlsx limit of {MAX_SHEET_ROWS:,} rows or "
                    f"{MAX_SHEET_COLUMNS:,} columns; write .csv or .parquet"
                )
            if row_count == 0:
                for index, cell_type in enumerate(table.schema.types):
                    if pa.types.is_temporal(cell_type) or pa.types.is_union(cell_type):
                        sheet.set_column(index, index, TEMPORAL_COLUMN_WIDTH)
                sheet.write_row(0, 0, table.column_names)
            columns = map(_convert_column, table.column_names, table.columns, strict=True)
            for row in zip(*columns, strict=True):
                row_count += 1
                sheet.write_row(row_count, 0, row)


def _add_write_handlers(workbook: Workbook, sheet: Any) -> None:
    # Despite `strings_to_formulas`, a string like "{=...}" would become an array formula.
    sheet.add_write_handler(str, lambda sheet, *arguments: sheet.write_string(*arguments))

    def write_temporal(
        cell_format: Any, sheet: Any, row: int, column: int, value: Any, *_: Any
    ) -> int:
        return sheet.write_datetime(row, column, value, cell_format)

    # Without a number format, a date would appear as its serial number.
    for value_type, number_format in _NUMBER_FORMATS.items():
        cell_format = workbook.add_format({"num_format": number_format})
        sheet.add_write_handler(value_type, partial(write_temporal, cell_format))


def _convert_column(name: str, chunked_cells: pa.ChunkedArray) -> list[Any]:
    cells = chunked_cells.combine_chunks()
    if pa.types.is_union(cells.type):  # these cells come from a worksheet
        return cells.to_pylist()
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if not any(has_type(cells.type) for has_type in _NATIVE_TYPE_TESTS):
        cells = format_cells(cells)
    elif cells.type in (pa.float16(), pa.float32()):  # 0.1 would become 0.100000001
        cells = format_cells(cells).cast(pa.float64())
    if content := _find_unsupported_content(cells):
        raise InputError(
            f"the column {name!r} contains {content}, which .xlsx cannot hold; write .csv or "
            ".parquet"
        )
    if getattr(cells.type, "unit", None) == "ns":  # Python's types end at microseconds
        coarser_types = {"timestamp": pa.timestamp, "time64": pa.time64, "duration": pa.duration}
        cells = cells.cast(coarser_types[str(cells.type).partition("[")[0]]("us"), safe=False)
    return cells.to_pylist()


def _find_unsupported_content(cells: pa.Array) -> str | None:
    if cells.null_count == len(cells):
        return None
    if pa.types.is_string(cells.type):
        if pc.max(pc.utf8_length(cells)).as_py() > MAX_CELL_CHARACTERS:
            return f"text of more than {MAX_CELL_CHARACTERS:,} characters"
    elif pa.types.is_integer(cells.type):
        if max(map(abs, pc.min_max(cells).as_py().values())) >= 10**MAX_EXACT_DIGITS:
            return f"an integer of more than {MAX_EXACT_DIGITS} digits"
    elif pa.types.is_decimal(cells.type):
        digits = pc.replace_substring_regex(format_cells(cells), r"^[-0.]+|\.|0*(E.*)?$", "")
        if pc.max(pc.utf8_length(digits)).as_py() > MAX_EXACT_DIGITS:
            return f"a decimal of more than {MAX_EXACT_DIGITS} digits"
    elif pa.types.is_timestamp(cells.type) and cells.type.tz:
        return "times with a time zone"
    elif pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        days = cells.cast(pa.date32(), safe=False)
        first_day, last_day = DATE_RANGE
        if pc.any(pc.or_(pc.less(days, first_day), pc.greater(days, last_day))).as_py():
            return f"a date outside {first_day} to {last_day}"
    return None
