"""Excel workbooks, compared with the values from which they were written."""

import pytest
import xlsxwriter

from dbnpipe.errors import InputError
from tests.support.sample_table import EXPECTED_COLUMNS, HEADER, ROWS, read_columns

WORKBOOK_PATH = "table.xlsx"


def write_workbook(rows_by_sheet, first_row=0, first_column=0):
    with xlsxwriter.Workbook(WORKBOOK_PATH, {"default_date_format": "dd/mm/yy"}) as workbook:
        for sheet_name, rows in rows_by_sheet.items():
            sheet = workbook.add_worksheet(sheet_name)
            for row_index, row in enumerate(rows, first_row):
                sheet.write_row(row_index, first_column, row)
    return WORKBOOK_PATH


def test_sheet_is_selected_by_label_or_setting():
    sheets = {"notes": [["a", "b"], [1, 2]], "data": [["Sales"], [], HEADER, *ROWS]}
    path = write_workbook(sheets, first_row=2, first_column=1)
    assert read_columns(path, "churned") == EXPECTED_COLUMNS
    assert read_columns(path, sheet="notes") == {"a": [1], "b": [2]}
    with pytest.raises(InputError, match=r"sheets 'notes', 'data'; set data\.sheet"):
        read_columns(path)


def test_invalid_cell_error_names_sheet_row():
    rows = [["x", "y"], [1.234, 1], [3, 1], ["two", 2]]
    path = write_workbook({"data": rows}, first_row=2, first_column=1)
    with pytest.raises(InputError, match="row 6, column 'x': 'two' is not a number"):
        read_columns(path, "y")


def test_numeric_cell_keeps_its_value_in_text_column():
    path = write_workbook({"data": [["x", "y"], [1.234, 1], ["5", 2]]})
    assert read_columns(path, "y")["x"] == [1.234, 5]


def test_merged_cell_is_repeated_in_each_row():
    with xlsxwriter.Workbook(WORKBOOK_PATH) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("B2", ["team", "size"])
        sheet.write_column("C3", [1.5, 2, 3, 4])
        sheet.merge_range("B3:B5", "ant")
    assert read_columns(WORKBOOK_PATH)["team"] == ["ant", "ant", "ant", None]
