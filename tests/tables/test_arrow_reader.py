"""Parquet files, alone and concatenated with text files."""

import datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dbnpipe.datasets.readers import open_inference_source
from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings
from tests.support.sample_arrays import store_dataset
from tests.support.sample_table import (
    EXPECTED_COLUMNS,
    ROWS,
    format_csv,
    read_columns,
    to_columns,
    write_file,
)


def test_parquet_yields_written_values():
    pq.write_table(pa.table(to_columns(ROWS)), "table.parquet")
    assert read_columns("table.parquet", "churned") == EXPECTED_COLUMNS


def test_directory_or_glob_concatenates_csv_and_parquet_files():
    Path("parts/store").mkdir(parents=True)
    format_date = "{:%d/%m/%Y}".format
    write_file(format_csv(rows=ROWS[:1], format_date=format_date), "parts/part1.csv")
    # The date 02/11/2020 in this file is ambiguous without the first file.
    write_file(
        format_csv(rows=ROWS[1:2], format_date=format_date, delimiter=";"), "parts/part2.csv"
    )
    reversed_columns = dict(reversed(to_columns(ROWS[2:]).items()))
    pq.write_table(pa.table(reversed_columns), "parts/part10.parquet")
    for ignored_file in (".hidden.csv", "README.txt", "store/dbnpipe-store.json", "store/x.csv"):
        write_file("a\n1", f"parts/{ignored_file}")
    assert read_columns("parts", "churned") == EXPECTED_COLUMNS
    assert read_columns("parts/part*", "churned") == EXPECTED_COLUMNS

    write_file("id,city\n1,Bonn", "parts/part3.csv")
    with pytest.raises(InputError, match=r"part3.csv.*'income'"):
        read_columns("parts", "churned")


def write_indexed_frame(index, path="table.parquet", **options):
    frame = pd.DataFrame({"a": [1.5, 2.5, 0.5], "b": ["x", "y", "x"]}, index=index)
    frame.to_parquet(path, **options)


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(700, 640, -20, name="customer"), pd.Index(["p53", "myc", "p53"])]
)
def test_pandas_index_is_identifier(index, monkeypatch):
    monkeypatch.setattr("dbnpipe.tables.arrow_reader.ArrowReader.rows_per_batch", 2)
    write_indexed_frame(index)
    schema = store_dataset("table.parquet").metadata.schema
    assert schema.names == ["a", "b"]
    with open_inference_source("table.parquet", 2, schema, None, DataSettings()) as stream:
        identifiers = [value for block in stream.blocks for value in block.identifiers.to_pylist()]
    assert stream.identifier == (index.name or "index")
    assert identifiers == list(map(str, index))


@pytest.mark.parametrize("index", [pd.RangeIndex(3), pd.Index([2, 0, 1])])
def test_unnamed_row_numbers_are_not_a_column(index):
    write_indexed_frame(index)
    assert store_dataset("table.parquet").metadata.schema.header == ["a", "b"]


def test_settings_override_role_of_pandas_index():
    write_indexed_frame(pd.RangeIndex(2001, 2004, name="year"))
    assert read_columns("table.parquet", numbers="year")["year"] == [2001, 2002, 2003]
    schema = store_dataset("table.parquet", identifier="b").metadata.schema
    assert (schema.identifier, schema.names) == ("b", ["a"])


def test_range_of_whole_table_is_not_applied_to_partition():
    write_indexed_frame(pd.RangeIndex(5, 8, name="customer"), "parts", partition_cols=["b"])
    assert read_columns("parts") == {"a": [1.5, 0.5, 2.5], "b": ["x", "x", "y"]}


def test_pandas_index_is_not_matched_by_position():
    pd.DataFrame({"a": [1.5]}, pd.RangeIndex(7, 8, name="customer")).to_parquet("table.parquet")
    with open_inference_source("table.parquet", 1, None, None, DataSettings()) as stream:
        assert [block.rows.tolist() for block in stream.blocks] == [[[1.5]]]


def test_int96_dates_outside_nanosecond_range_are_kept():
    dates = [datetime.date(9999, 12, 31), datetime.date(1, 1, 1), datetime.date(2024, 2, 29)]
    table = pa.table({"end": pa.array(dates).cast(pa.timestamp("ms"))})
    pq.write_table(table, "table.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    expected = [(date - datetime.date(1970, 1, 1)).days for date in dates]
    assert read_columns("table.parquet") == {"end": expected}


def test_nested_date_after_year_9999_is_a_category():
    dates = pa.array([[0], [4_000_000], [4_000_001], [0]], pa.list_(pa.date32()))
    pq.write_table(pa.table({"dates": dates}), "table.parquet")
    categories = read_columns("table.parquet")["dates"]
    assert categories[0] == categories[3] == "[datetime.date(1970, 1, 1)]"
    assert len(set(categories)) == 3
