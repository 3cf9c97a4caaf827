"""Footnotes, units, alignment, and missing or repeated column names, in training and inference."""

import numpy as np
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from dbnpipe.datasets.readers import open_inference_source, open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings
from dbnpipe.tables import csv_reader, table_reader
from dbnpipe.tables.arrow_reader import open_frame
from tests.support.sample_table import read_columns, write_file

HEADER = "area,mass,length,y\n"
ROWS = "North,1.5,7,up\nSouth,2.5,3,down\nNorth,0.5,4,down\nSouth,3.5,9,up\n"
EXPECTED_MATRIX = [[0, 1.5, 7], [1, 2.5, 3], [0, 0.5, 4], [1, 3.5, 9]]
WORD_ROWS = "e,red,flat\np,blue,round\ne,blue,flat\np,red,round\n"


def write_workbook(content):
    with xlsxwriter.Workbook("table.xlsx", {"strings_to_numbers": True}) as workbook:
        sheet = workbook.add_worksheet()
        for row_index, line in enumerate(content.splitlines()):
            sheet.write_row(row_index, 0, line.split(","))
    return "table.xlsx"


@pytest.fixture(params=[write_file, write_workbook])
def write_table(request):
    return request.param


def read_training_data(path, label="y", **overrides):
    source = Source.from_location(path, label)
    with open_training_source(source, DataSettings(**overrides)) as stream:
        return stream.schema, np.vstack([block.rows for block in stream.blocks]).tolist()


def read_for_inference(path, schema, **overrides):
    with open_inference_source(path, 0, schema, None, DataSettings(**overrides)) as stream:
        return np.vstack([block.rows for block in stream.blocks]).tolist()


@pytest.mark.parametrize(
    ("subheader", "footer", "line_number"),
    [
        ("", ",,,\nSource: a survey,,,\nReleased in July,,,\n", 7),
        ("", "\nProvisional\n", 7),
        ("", "\nNotes\n1,Provisional figure,,\n2024,,,\n", 7),
        ("", "Source: Smith, 2020\n", 6),
        ("", "* estimated,,,\n,,,\n", 6),
        ("", "Figures are rounded to tens,,,\n", 6),
        ("", "Total,8,23,\nNote: rounded,,,\n", 7),
        (",kg,cm,\n", "", 2),
        (",kg,,\n", "", 2),
        (",-,-,\n", "", 2),
        ("(name),,,(class)\n", "", 2),
        ("Region,Body mass,Body length,Trend\n,[kg],[cm],\n", "", 3),
    ],
)
def test_notes_and_units_are_dropped_and_logged(
    write_table, subheader, footer, line_number, caplog
):
    path = write_table(HEADER + subheader + ROWS + footer)
    schema, matrix = read_training_data(path)
    assert matrix == EXPECTED_MATRIX
    assert sum(f" {line_number}" in message for message in caplog.messages) == 1
    assert read_for_inference(path, schema) == EXPECTED_MATRIX


@pytest.mark.parametrize(
    "row",
    [
        "North,,,",
        "East,,,",
        "Rio de Janeiro,,,",
        ",4.5,,",
        ",,,up",
        "NA,NA,,",
        "Exported,,,",
        "*,1,2,up",
    ],
)
def test_sparse_first_and_last_rows_are_data(write_table, row):
    _, matrix = read_training_data(write_table(f"{HEADER}{row}\n{ROWS}{row}\n"))
    assert len(matrix) == 6


@pytest.mark.parametrize("last_rows", ["Released in July,,,\n", f"Note: revised,,,\n{ROWS}"])
def test_ambiguous_row_is_kept_and_logged(last_rows, caplog):
    _, matrix = read_training_data(write_file(HEADER + ROWS + last_rows))
    assert len(matrix) == (ROWS + last_rows).count("\n")
    assert "Kept table.csv, line 6 as a row" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{HEADER}{ROWS}Nor", "line 6 has 1 cells"),
        (f"{HEADER}East,heavy,,up\n{ROWS}", "line 2, column 'mass'"),
        (f"{HEADER},<0.5,<1,\n{ROWS}", "line 2, column 'mass'"),
        ("y,a,b\nClass,Color,Shape\n" + WORD_ROWS * 6, "line 2 may be a second header row"),
    ],
)
def test_damaged_row_is_an_error(content, message):
    with pytest.raises(InputError, match=message):
        read_training_data(write_file(content))


@pytest.mark.parametrize("rows_per_block", range(8, 14))
def test_footnotes_are_found_across_a_block_boundary(write_table, rows_per_block, monkeypatch):
    monkeypatch.setattr(csv_reader, "MIN_BLOCK_BYTES", 16 * rows_per_block)
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES_PER_COLUMN", 1)
    monkeypatch.setattr(table_reader, "MIN_ROWS_PER_BATCH", rows_per_block)
    monkeypatch.setattr(table_reader, "CELLS_PER_BATCH", 1)
    path = write_table(HEADER + ROWS * 5 + ",,,\nSource: a survey,,,\nJuly,,,\n")
    assert read_training_data(path)[1] == EXPECTED_MATRIX * 5


@pytest.mark.usefixtures("_vary_csv_block_size")
@pytest.mark.parametrize(
    "content",
    [
        "  1.5   12  a\n -2.5    3  b\n 10.5  100  a\n",
        "1.5 12 a\r\n-2.5 3 b\r\n10.5 100 a\r\n",
        '1.5    12\t"a"\n-2.5    3\t"b"\n10.5  100\t"a"\n',
        "# measured in 2020 by the lab\n# x n y\n1.5  12 a\n-2.5  3 b\n10.5  100 a\n",
        "1,5    12  a\n-2,5    3  b\n10,5  100  a\n",
        "x     n    y\n1.5   12   a \n-2.5  3    b\n\n10.5  100  a\nSource: a small survey\n",
    ],
)
def test_space_aligned_table_is_read(content):
    columns = read_columns(write_file(content, "table.data"))
    assert list(columns.values()) == [[1.5, -2.5, 10.5], [12, 3, 100], ["a", "b", "a"]]


@pytest.mark.parametrize(
    ("content", "expected_names"),
    [
        ("time\n2024-01-01 10:00\n2024-01-02 11:00\n", ["time"]),
        ("home city\nNew York\nNew York\nSan Jose\n", ["home city"]),
        ("home city\tn\nNew York\t5\nNew York\t3\nSan Jose\t9\n", ["home city", "n"]),
        ("a,   b\n1.5,   2\n2.5,   7\n", ["a", "b"]),
    ],
)
def test_spaces_inside_cells_do_not_separate(content, expected_names):
    assert list(read_columns(write_file(content))) == expected_names


@pytest.mark.parametrize("label", ["", "column1"])
def test_headerless_table_of_words_keeps_first_row(write_table, label):
    assert read_columns(write_table(WORD_ROWS), label)["column1"] == ["e", "p", "e", "p"]


def test_ambiguous_first_row_of_words_names_header_setting(write_table):
    path = write_table("e,green,oval\n" + WORD_ROWS)
    with pytest.raises(InputError, match=r"line 1 may be the header .* set data\.header"):
        read_columns(path)
    assert len(read_columns(path, header=0)["column1"]) == 5


@pytest.mark.parametrize(("header", "label"), [("", "column1"), ("y,color,shape\n", "y")])
@pytest.mark.parametrize("has_label", [False, True])
def test_headerless_input_is_matched_by_position(write_table, header, label, has_label):
    schema, expected_matrix = read_training_data(write_table(header + WORD_ROWS), label)
    content = "".join(line[0 if has_label else 2 :] for line in WORD_ROWS.splitlines(True))
    assert read_for_inference(write_table(content), schema) == expected_matrix


@pytest.mark.parametrize("content", ["1,5.5,7\n", "5.5,7\n", "5.5,7,\n", "1,5.5,7,\n"])
def test_trailing_separator_in_training_does_not_shift_columns(content):
    schema, _ = read_training_data(write_file("1,5.5,7,\n0,2.5,3,\n"), "column1")
    assert read_for_inference(write_file(content), schema) == [[5.5, 7]]


def test_single_row_of_words_requires_header_setting():
    schema, _ = read_training_data(write_file(WORD_ROWS), "column1")
    path = write_file("blue,flat\n")
    with pytest.raises(InputError, match=r"set data\.header"):
        read_for_inference(path, schema)
    assert read_for_inference(path, schema, header=0) == [[1, 0]]


@pytest.mark.parametrize(
    ("drop", "expected_names"),
    [((), ["area", "x_1", "x_2"]), ("x", ["area"]), ("x_1", ["area", "x_2"])],
)
def test_duplicate_columns_are_suffixed_or_dropped(write_table, drop, expected_names):
    path = write_table("area,x,x,y\n" + ROWS)
    schema, matrix = read_training_data(path, drop=drop)
    assert schema.names == expected_names
    assert read_for_inference(path, schema) == matrix


def test_feature_that_is_repeated_only_at_inference_is_an_error():
    schema, _ = read_training_data(write_file(HEADER + ROWS))
    with pytest.raises(InputError, match="more than one column named 'mass'"):
        read_for_inference(write_file("area,mass,length,mass\nNorth,1,2,3\n"), schema)


@settings(max_examples=100)
@given(st.lists(st.sampled_from(["a", "A", "a_", "a_1", "a__1", "", "column2"]), min_size=1))
def test_each_column_has_a_unique_name(names):
    table = open_frame(np.zeros((1, len(names))), names)
    assert list(map(table.get_column_index, table.header)) == list(range(len(names)))


@pytest.mark.parametrize("rows", ["yes.\nno\nyes\nno.\n", "\uff59es\nNo.\nyes\nno\n"])
def test_category_is_named_by_its_plain_spelling(rows):
    assert read_columns(write_file(f"answer\n{rows * 2}"))["answer"] == ["yes", "no"] * 4


def test_final_period_is_ignored_at_inference():
    schema, _ = read_training_data(write_file(HEADER + ROWS))
    assert read_for_inference(write_file(HEADER + "South.,1,2,\n"), schema) == [[1, 1, 2]]


def test_serial_number_in_date_column_is_a_date(write_table):
    schema, matrix = read_training_data(write_table("day,y\n2024-01-01,a\n2024-01-31 12:00,b\n"))
    assert read_for_inference(write_table("day,y\n45292,a\n45322.5,b\n"), schema) == matrix
    with pytest.raises(InputError, match="is not a date"):
        read_for_inference(write_table("day,y\n2024,a\n"), schema)
