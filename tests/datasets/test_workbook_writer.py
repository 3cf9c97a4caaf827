"""Cells keep their values and types in a workbook, or writing fails and leaves no file."""

from datetime import date, datetime, time, timedelta

import numpy as np
import pyarrow as pa
import pytest
from python_calamine import CalamineWorkbook

from dbnpipe.datasets.writers import write_output
from dbnpipe.errors import InputError

MOMENT = datetime(2024, 2, 29, 13, 5, 59)


def write_table(path, columns):
    write_output([(pa.table(columns), np.empty(0))], path)


def test_cells_keep_their_values_and_types(tmp_path):
    row = [MOMENT.date(), MOMENT, time(9, 30), timedelta(hours=30), 10**15 - 1, "x" * 32_767, "end"]
    columns = {f"column{index}": [value, None] for index, value in enumerate(row)}
    columns["nanoseconds"] = pa.array([MOMENT, MOMENT], pa.timestamp("ns"))
    write_table(tmp_path / "out.xlsx", columns)
    workbook = CalamineWorkbook.from_path(tmp_path / "out.xlsx")
    sheet = workbook.get_sheet_by_index(0, load_merged_cells=False)
    assert sheet.to_python() == [list(columns), [*row, MOMENT], [""] * len(row) + [MOMENT]]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["x" * 32_768], "text of more than 32,767 characters"),
        ([-(2**60)], "an integer of more than 15 digits"),
        (pa.array([MOMENT], pa.timestamp("s", "Asia/Tokyo")), "times with a time zone"),
        ([date(1850, 1, 1)], "a date outside 1900-03-01"),
        (pa.array([10**12], pa.timestamp("s")), "a date outside 1900-03-01"),
    ],
)
def test_value_that_no_cell_can_hold_is_an_error(tmp_path, cells, cause):
    with pytest.raises(InputError, match=f"the column 'value' contains {cause}"):
        write_table(tmp_path / "out.xlsx", {"value": cells})
    assert list(tmp_path.iterdir()) == []
