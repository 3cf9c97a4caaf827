"""The reader for Excel workbooks."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import date, datetime, time, timedelta
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetVisibleEnum,
)

from dbnpipe import limits
from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.settings import DataSettings
from dbnpipe.tables.cells import to_union_array
from dbnpipe.tables.footnotes import find_footnotes
from dbnpipe.tables.header_detection import (
    HEAD_LINE_COUNT,
    MAX_HEADER_CANDIDATES,
    Record,
    contains_any_name,
    detect_layout,
)
from dbnpipe.tables.row_filters import drop_blank_rows, drop_totals_row
from dbnpipe.tables.table_reader import ColumnBatch, TableReader, select_sample_indices

TAIL_ROW_COUNT = 200  # the last rows, which are searched for footnotes

type _CellValue = Any  # a string, number, bool, date, time, duration or CellError


class _MergedRange(NamedTuple):
    column_index: int
    last_row_index: int
    value: _CellValue = None


class ExcelReader(TableReader):
    """One worksheet of an .xlsx or .xlsm file.

    Parameters
    ----------
    path : Path
    name : str
        The name of the file in messages.
    expected_columns : collection of str
        Column names that identify the worksheet and its header row.
    settings : DataSettings
        The worksheet and the header row are detected unless set here.
    """

    def __init__(
        self, path: Path, name: str, expected_columns: Collection[str], settings: DataSettings
    ) -> None:
        try:
            _check_workbook_size(path, name)
            with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
                self.sheet = _select_sheet(workbook, name, expected_columns, settings)
        except (CalamineError, zipfile.BadZipFile, EOFError) as error:
            raise InputError(f"cannot read {name} as a workbook: {error}") from None
        self.layout = detect_layout(_read_head(self.sheet), name, expected_columns, settings)
        super().__init__(name, self.layout.header, settings)

    def iterate_batches(self, text_columns: Collection[int] = ()) -> Iterator[ColumnBatch]:
        return self.iterate_sample_batches(step=1)

    def iterate_source_batches(self) -> Iterator[ColumnBatch]:
        # As one batch, because a column's type depends on all of its cells.
        [(first_row_number, rows)] = self._iterate_row_blocks(max(self.sheet.height, 1))
        columns = list(map(_to_source_column, zip(*rows, strict=True)))
        batch = self._create_batch(first_row_number, rows)
        batch = batch._replace(source_table=pa.table(columns, self.source_header))
        return drop_totals_row([drop_blank_rows(batch)], self.warn_once)

    def iterate_sample_batches(self, step: int) -> Iterator[ColumnBatch]:
        def iterate_unfiltered_batches() -> Iterator[ColumnBatch]:
            for first_row_number, rows in self._iterate_row_blocks(self.rows_per_batch):
                first_index = first_row_number - self.layout.first_data_line
                indices = select_sample_indices(first_index, len(rows), step)
                if len(indices):
                    yield self._create_batch(first_row_number, [rows[index] for index in indices])

        batches = map(drop_blank_rows, iterate_unfiltered_batches())
        return drop_totals_row(batches, self.warn_once if step == 1 else lambda message: None)

    def estimate_row_count(self) -> int:
        return self.sheet.height

    def get_declared_type(self, index: int) -> pa.DataType | None:
        # As text, a short duration looks like a time of day. Other values show their type.
        cell_types = {type(row[index]) for row in self._first_rows if row[index] != ""}
        return pa.duration("s") if cell_types == {timedelta} else None

    @cached_property
    def _first_rows(self) -> list[list[_CellValue]]:
        first_index = self.layout.first_data_line - 1
        return list(islice(self._iterate_rows(), first_index, first_index + HEAD_LINE_COUNT))

    def _create_batch(self, first_row_number: int, rows: list[list[_CellValue]]) -> ColumnBatch:
        columns = list(map(_to_arrow_column, zip(*rows, strict=True)))
        return ColumnBatch(columns, partial(self._locate_row, first_row_number))

    def _iterate_row_blocks(self, block_size: int) -> Iterator[tuple[int, list[list[_CellValue]]]]:
        """Yield the number of the first row, and the data rows, of each block."""
        first_row_number = self.layout.first_data_line
        data_rows = islice(self._iterate_rows(), first_row_number - 1, None)
        assert self.sheet.end is not None  # only an empty sheet has no end
        last_row_number = self.sheet.end[0] + 1
        while rows := list(islice(data_rows, block_size)):
            if first_row_number + len(rows) + TAIL_ROW_COUNT > last_row_number:
                rows = self._remove_footnotes(first_row_number, [*rows, *data_rows])
            yield first_row_number, rows
            first_row_number += len(rows)

    def _remove_footnotes(
        self, first_row_number: int, rows: list[list[_CellValue]]
    ) -> list[list[_CellValue]]:
        """Return the sheet's last rows without the notes under the table."""
        tail_start = max(len(rows) - TAIL_ROW_COUNT, 0)
        tail = [list(map(_format_cell, row)) for row in rows[tail_start:]]
        locate_row = partial(self._locate_row, first_row_number + tail_start)
        footnote_index = find_footnotes(tail, len(self.header), locate_row, self.warn_once)
        return rows if footnote_index is None else rows[: tail_start + footnote_index]

    def _iterate_rows(self) -> Iterator[list[_CellValue]]:
        """Yield all rows, repeating the value of a vertically merged cell in each of its rows."""
        ranges_by_first_row = self._find_merged_ranges()
        open_ranges: list[_MergedRange] = []
        for row_index, row in enumerate(_iterate_sheet_rows(self.sheet)):
            open_ranges = [merged for merged in open_ranges if merged.last_row_index >= row_index]
            for merged in open_ranges:
                row[merged.column_index] = merged.value
            for merged in ranges_by_first_row.get(row_index, ()):
                open_ranges.append(merged._replace(value=row[merged.column_index]))
            yield row

    def _find_merged_ranges(self) -> dict[int, list[_MergedRange]]:
        """Return the merged ranges that start in the data rows, by their first row index."""
        assert self.sheet.start is not None  # only an empty sheet has no start
        _, first_column = self.sheet.start
        ranges = defaultdict(list)
        for (top, left), (bottom, _) in self.sheet.merged_cell_ranges or ():
            column_index = left - first_column
            if top >= self.layout.first_data_line - 1 and 0 <= column_index < len(self.header):
                ranges[top].append(_MergedRange(column_index, bottom))
        return ranges

    def _locate_row(self, first_row_number: int, row_index: int) -> str:
        return f"{self.name}, row {first_row_number + row_index}"


def _iterate_sheet_rows(sheet: CalamineSheet) -> Iterator[list[_CellValue]]:
    """Iterate over rows, in which an error such as #N/A is a CellError and not a blank."""
    return sheet.iter_rows(preserve_errors=True)


def _to_arrow_column(cells: tuple[_CellValue, ...]) -> pa.Array:
    """Convert to float64 if all non-empty cells are numbers, and otherwise to strings."""
    if all(type(cell) in (int, float) or cell == "" for cell in cells):
        return pa.array([None if cell == "" else float(cell) for cell in cells], pa.float64())
    return pa.array(map(_format_cell, cells), pa.string())


def _to_source_column(cells: tuple[_CellValue, ...]) -> pa.Array:
    """Convert cells without changing their types. A column of mixed types becomes a union."""
    has_times = datetime in map(type, cells)

    def convert_cell(cell: _CellValue) -> object:
        if type(cell) is date and has_times:  # calamine returns midnight as a date
            return datetime.combine(cell, time())
        if isinstance(cell, CellError):
            return cell.value
        return None if cell == "" else float(cell) if type(cell) is int else cell

    return to_union_array(list(map(convert_cell, cells)))


def _format_cell(cell: _CellValue) -> str:
    if isinstance(cell, float):
        if cell.is_integer():
            return str(int(cell))
        # 1.234 becomes 1.2340, so that the point cannot be parsed as a thousands separator.
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(cell))
    if isinstance(cell, CellError):
        return cell.value
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def _read_head(sheet: CalamineSheet) -> list[Record]:
    if not sheet.height:
        return []
    rows = islice(_iterate_sheet_rows(sheet), HEAD_LINE_COUNT)
    # `detect_layout` would count a line break in a header cell as an additional row.
    return [
        Record(row_number, [_format_cell(cell).replace("\n", " ") for cell in row])
        for row_number, row in enumerate(rows, 1)
    ]


def _select_sheet(
    workbook: CalamineWorkbook, name: str, expected_columns: Collection[str], settings: DataSettings
) -> CalamineSheet:
    """Return `settings.sheet`, or else the only visible sheet that contains the table."""
    load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=True)
    if settings.sheet is not None:
        if settings.sheet not in workbook.sheet_names:
            raise make_unknown_name_error("sheet", settings.sheet, workbook.sheet_names)
        return load_sheet(settings.sheet)
    visible_names = [
        metadata.name
        for metadata in workbook.sheets_metadata
        if metadata.visible == SheetVisibleEnum.Visible
    ]
    sheets = list(map(load_sheet, visible_names or workbook.sheet_names))
    sheets = [sheet for sheet in sheets if sheet.height > 1 and sheet.width > 1] or sheets[:1]
    sheets = [sheet for sheet in sheets if _has_any_column(sheet, expected_columns)] or sheets
    if len(sheets) != 1:
        sheet_names = ", ".join(repr(sheet.name) for sheet in sheets)
        raise InputError(
            f"{name} has tables on the sheets {sheet_names}; set data.sheet to one of them"
        )
    return sheets[0]


def _has_any_column(sheet: CalamineSheet, column_names: Collection[str]) -> bool:
    records = _read_head(sheet)[:MAX_HEADER_CANDIDATES]
    return any(contains_any_name(record.cells, column_names) for record in records)


def _check_workbook_size(path: Path, name: str) -> None:
    """Check the limits before loading, which allocates every cell of a sheet's used range."""
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
        limits.check_limit(limits.MAX_WORKBOOK_BYTES, byte_count, "bytes when decompressed", name)
        for member_name in archive.namelist():
            with archive.open(member_name) as file:
                dimension = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', file.read(4096))
            if dimension:
                last_column, last_row = dimension.groups()
                cell_count = _parse_column_letters(last_column) * int(last_row)
                limits.check_limit(limits.MAX_WORKBOOK_CELLS, cell_count, "cells", name)


def _parse_column_letters(letters: bytes) -> int:
    """Convert A to 1, Z to 26 and AA to 27."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number
