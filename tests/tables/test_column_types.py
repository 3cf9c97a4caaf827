"""The type and the role that each column gets, and the spellings that count as missing."""

from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from xlsxwriter import Workbook

from dbnpipe.datasets.readers import open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings
from dbnpipe.tables import column_sampling
from dbnpipe.tables.dataframes import encode_frame, infer_and_encode_tables
from tests.support.sample_table import read_columns, write_file
from tests.support.typed_table import to_number, write_table

ROW_COUNT = 60


def write_column(cells, name="a"):
    """Write `cells`, as they are spelled, next to a numeric column."""
    lines = [f"{cell},{index * 0.37:.2f}\n" for index, cell in enumerate(cells)]
    return write_file(f"{name},b\n" + "".join(lines))


def read_schema(path, **settings):
    with open_training_source(Source.from_location(path, ""), DataSettings(**settings)) as stream:
        list(stream.blocks)
    return stream.schema


def repeat_cells(cells):
    return (cells * ROW_COUNT)[:ROW_COUNT]


@pytest.mark.parametrize(
    ("cells", "expected_kind"),
    [
        (["1.5", "2"], "number"),
        (["1", "2", "30"], "integer"),
        (["0", "1"], "boolean"),
        (["True", "FALSE"], "boolean"),
        (["yes", "no"], "boolean"),
        (["F", "M"], "category"),
        (["00501", "94105"], "code"),
        (["9007199254741001", "9007199254741003.0"], "code"),
        (["2", "3", "4", "5more"], "code"),
        (["20230623", "20230624", "20230701", "20231130", "20240229"], "date"),
        (["09:30", "14:45"], "time"),
        (["26:30:00", "1:02:03"], "duration"),
    ],
)
def test_kind_is_inferred_from_values(cells, expected_kind):
    assert read_schema(write_column(repeat_cells(cells))).columns[0].kind == expected_kind


@pytest.mark.parametrize("word", ["none", "None", "nil", "-", "."])
def test_missing_token_among_words_is_a_category(word):
    cells = repeat_cells([word, "penicillin", "latex"])
    assert read_columns(write_column(cells))["a"] == cells
    assert read_columns(write_column(repeat_cells([word, "1.5"])))["a"][:2] == [None, 1.5]


@pytest.mark.parametrize("label", ["", "a"])
def test_na_among_short_codes_is_a_category(label):
    cells = repeat_cells(["NA", "EU", "APAC"])
    assert read_columns(write_column(cells), label)["a"] == cells


def test_na_among_mostly_short_codes_is_a_category():
    cells = repeat_cells(["NA", "EU", "eu", "APAC.", "Rest of world"])
    assert read_columns(write_column(cells))["a"][0] == "NA"


def test_quoted_na_is_a_category_if_missing_na_is_unquoted():
    cells = repeat_cells(['"NA"', '"Europe"', "NA"])
    assert read_columns(write_column(cells))["a"][:3] == ["NA", "Europe", None]


def test_na_among_words_is_missing_and_counted(caplog):
    cells = repeat_cells(["NA", "Europe", "Asia", "", "?", "NA"])
    assert read_columns(write_column(cells))["a"][:3] == [None, "Europe", "Asia"]
    assert "Missing values in the column 'a': 20 'NA', 10 empty, 10 '?'." in caplog.text


@pytest.mark.parametrize(
    ("missing", "expected"),
    [([], ["NA", "?", "Asia", None]), (["", "?"], ["NA", None, "Asia", None])],
)
def test_missing_setting_switches_builtin_tokens_off(missing, expected):
    path = write_column(repeat_cells(["NA", "?", "Asia", ""]))
    assert read_columns(path, missing=tuple(missing))["a"][:4] == expected


BOOLEAN_SPELLINGS = [
    [False, True],
    [0, 1],
    [0.0, 1.0],
    ["FALSE", "TRUE"],
    ["no", "yes"],
    ["0", "1"],
]


@pytest.mark.parametrize("training_cells", BOOLEAN_SPELLINGS, ids=str)
def test_boolean_spellings_have_one_encoding(training_cells):
    schema, _ = infer_and_encode_tables([pa.table({"a": training_cells})], None)
    for cells in BOOLEAN_SPELLINGS:
        assert encode_frame(pa.table({"a": cells}), schema)[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"shop": pd.Categorical([990, 101, 990], [101, 205, 990])}),
        pl.DataFrame(
            {"shop": pl.Series(["990", "101", "990"], dtype=pl.Enum(["101", "205", "990"]))}
        ),
        pa.table({"shop": pa.DictionaryArray.from_arrays([2, 0, 2], [101, 205, 990])}),
    ],
    ids=["pandas", "polars", "arrow"],
)
def test_declared_categorical_keeps_its_levels(frame):
    schema, rows = infer_and_encode_tables([frame], None)
    assert schema.columns[0].categories == ["101", "205", "990"]
    assert rows[:, 0].tolist() == [2, 0, 2]


def test_large_polars_frame_is_sampled(monkeypatch):
    monkeypatch.setattr(column_sampling, "MAX_SAMPLE_ROWS", 100)
    frame = pl.DataFrame({"color": ["red", "green"] * 500})
    assert infer_and_encode_tables([frame], None)[0].columns[0].categories == ["red", "green"]


def test_compact_date_is_encoded_as_days():
    path = write_column(repeat_cells(["20230623", "20231130"]), name="order_date")
    assert read_columns(path)["order_date"][0] == to_number(date(2023, 6, 23))


def test_short_excel_duration_is_not_a_time_of_day():
    columns = {"a": repeat_cells([timedelta(minutes=5), timedelta(hours=2)])}
    columns["b"] = repeat_cells([time(0, 5), time(2)])
    path = write_table(columns, Path("table.xlsx"))
    assert [column.kind for column in read_schema(str(path)).columns] == ["duration", "time"]


def test_serial_number_in_date_formatted_cell_is_a_date():
    with Workbook("table.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["a", "b"])
        sheet.write_column(1, 0, [45292, 45293.5], workbook.add_format({"num_format": "d/m/yy"}))
        sheet.write_column(1, 1, [1.5, 2.5])
    expected = [to_number(date(2024, 1, 1)), to_number(datetime(2024, 1, 2, 12))]
    assert read_columns("table.xlsx")["a"] == expected


def test_mostly_numeric_tickets_are_not_measurements():
    tickets = [
        f"PC {17_000 + n}" if n % 4 == 0 else str(300_000 + 17 * n) for n in range(ROW_COUNT)
    ]
    assert read_schema(write_column(tickets)).identifier == "a"


@pytest.mark.parametrize("word", ["many", "12 kg"])
def test_stray_word_among_measurements_is_an_error(word):
    cells = [str(3 * index) for index in range(ROW_COUNT)]
    cells[40] = word
    with pytest.raises(InputError, match=f"line 42, column 'a': '{word}' is not a number"):
        read_columns(write_column(cells))


@pytest.mark.usefixtures("_vary_csv_block_size")
@pytest.mark.parametrize(
    ("cells", "kind"), [(["gold", "silver"], "category"), (["1.5", "2"], "number")]
)
def test_column_that_starts_late_is_an_input(monkeypatch, cells, kind):
    monkeypatch.setattr(column_sampling, "MAX_SAMPLE_ROWS", 20)
    schema = read_schema(write_column([*cells, *[""] * 300, *repeat_cells(cells)]))
    assert schema.columns[0].kind == kind
    assert schema.identifier is None


def test_late_value_widens_the_kind(monkeypatch):
    monkeypatch.setattr(column_sampling, "MAX_SAMPLE_ROWS", 20)
    frame = pa.table({"a": ["0", "1"] * 500 + ["2.5"], "b": ["no", "yes"] * 500 + ["maybe"]})
    schema, rows = infer_and_encode_tables([frame], None)
    assert [column.kind for column in schema.columns] == ["number", "category"]
    assert rows[-3:].tolist() == [[0, 0], [1, 1], [2.5, 2]]


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "...1", "index"])
def test_shuffled_row_index_is_dropped(rng, name):
    schema = read_schema(write_column(rng.permutation(100)[:ROW_COUNT], name))
    assert schema.names == ["b"]


def test_repeated_email_addresses_are_a_group(rng):
    cells = [f"user{index}@example.org" for index in rng.integers(40, size=120)]
    schema = read_schema(write_column(cells, "contact"))
    assert (schema.names, schema.group) == (["b"], "contact")


def test_types_setting_overrides_inference():
    path = write_column(repeat_cells(["101", "205"]))
    assert read_schema(path, types={"A": "code"}).columns[0].categories == ["101", "205"]
    assert read_schema(path, types={"a": "text"}).names == ["b"]
    with pytest.raises(InputError, match="line 2, column 'a': '101' is not a date"):
        read_schema(path, types={"a": "date"})


def test_overrides_apply_to_columns_of_an_array():
    X = np.array([[101, 1.5, 7], [205, -999, 8]])
    overrides = {"categories": "column1", "drop": "column3", "missing": -999}
    schema, rows = infer_and_encode_tables([X], overrides)
    assert schema.columns[0].categories == ["101", "205"]
    np.testing.assert_array_equal(rows, [[0, 1.5], [1, np.nan]])
    with pytest.raises(InputError, match="separator"):
        infer_and_encode_tables([X], {"separator": ";"})


def test_spaces_match_underscores_unless_both_columns_exist():
    schema, _ = infer_and_encode_tables([pa.table({"unit_price": [1.5, 2.5]})], None)
    assert encode_frame(pa.table({"Unit Price": [3.5]}), schema).tolist() == [[3.5]]
    both = pa.table({"unit price": [3.5], "unit_price": [4.5]})
    assert encode_frame(both, schema).tolist() == [[4.5]]


@pytest.mark.parametrize(
    ("cells", "is_reported"),
    [
        ([45292 + 7 * index for index in range(ROW_COUNT)], True),
        ([f"{45292 + index / 24:.6f}" for index in range(ROW_COUNT)], True),
        ([30_000 + 250 * index for index in range(ROW_COUNT)], False),
        ([30_000.99 + 37 * index for index in range(ROW_COUNT)], False),
        ([12_001 + 997 * index for index in range(ROW_COUNT)], False),
    ],
)
def test_numbers_that_may_be_spreadsheet_dates_are_reported(cells, is_reported, caplog):
    assert read_columns(write_column(cells, "joined"))["joined"][0] == float(cells[0])
    assert ('data.types={"joined"="date"}' in caplog.text) == is_reported


def test_either_override_resolves_possible_spreadsheet_dates(caplog):
    path = write_column([45292, 45299, 45306], "joined")
    assert read_columns(path, numbers="joined")["joined"][0] == 45292
    assert read_columns(path, types={"joined": "date"})["joined"][0] == to_number(date(2024, 1, 1))
    assert "may be spreadsheet dates" not in caplog.text


@pytest.mark.parametrize("cell", ["2024-01-01", date(2024, 1, 1), datetime(2024, 1, 1, 9)])
def test_date_is_rejected_by_name_if_training_had_serial_numbers(cell):
    schema, _ = infer_and_encode_tables([pd.DataFrame({"joined": [45292, 45299, 45306]})], None)
    with pytest.raises(InputError, match=r"'joined'.* is a date, but .* data\.types"):
        encode_frame(pd.DataFrame({"joined": [cell]}), schema)
