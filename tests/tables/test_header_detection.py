"""Distinguishing a header line from a data row."""

import pytest

from dbnpipe.errors import InputError
from tests.support.sample_table import read_columns, write_file


@pytest.mark.parametrize(
    ("content", "expected_names", "expected_row_count"),
    [
        ("5.1,3.5,a\n4.9,3.0,b\n4.7,3.2,a\n", ["column1", "column2", "column3"], 3),
        ("7,2\n3,5\n", ["column1", "column2"], 2),
        ("0,1,2\n4,5,6\n7,1,9\n", ["0", "1", "2"], 2),
        (",a\n0,5.5\n1,6.5\n", ["a"], 2),
        ("a,b\nx,y\nx,y\nz,w\n", ["a", "b"], 3),
        ("x\n1.5\n2\n", ["x"], 2),
    ],
)
def test_first_line_is_classified_as_header_or_data(content, expected_names, expected_row_count):
    columns = read_columns(write_file(content))
    assert list(columns) == expected_names
    assert len(columns[expected_names[0]]) == expected_row_count


def test_ambiguous_first_line_requires_header_setting_or_label():
    path = write_file("land,2019,2020\nA,1,5\nB,7,4\nB,3,3\n")
    with pytest.raises(InputError, match="line 1 may be the header or a data row"):
        read_columns(path)
    assert list(read_columns(path, header=1)) == ["land", "2019", "2020"]
    assert read_columns(path, label="land")["2019"] == [1, 7, 3]


def test_data_row_containing_label_name_is_not_header():
    columns = read_columns(write_file(",size,spam\n0,1.5,spam\n1,2.5,ham\n"), "spam")
    assert columns == {"size": [1.5, 2.5], "spam": ["spam", "ham"]}
