"""Which columns become features, and how categories are compared."""

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tests.support.sample_table import read_columns, write_file


def test_identifier_columns_are_dropped_and_logged(caplog, rng):
    row_count = 200
    identifiers = {
        "Unnamed: 0": range(row_count),
        "CustomerID": rng.permutation(row_count) + 10**17,
        "patient_id": np.arange(row_count) // 3,
        "email": [f"{number}@example.org" for number in range(row_count)],
    }
    features = {
        "store_id": rng.integers(3, size=row_count),
        "paid": rng.permutation(row_count) * 7,
        "year": np.arange(row_count) + 1800,
        "uv_index": rng.permutation(row_count),
    }
    pyarrow.csv.write_csv(pa.table(identifiers | features), "table.csv")

    columns = read_columns("table.csv")
    assert list(columns) == list(features)
    assert set(columns["store_id"]) == {"0", "1", "2"}
    for name in identifiers:
        assert f"Dropped the column {name!r}" in caplog.text
    assert "patient_id" in read_columns("table.csv", numbers="patient_id")
    assert "year" not in read_columns("table.csv", identifier="YEAR")


def test_short_codes_are_case_sensitive_and_none_is_valid_class():
    path = write_file("gene,churned\nAa,None\naa,mild\nAA,NA\nAa,none\naa,mild\n")
    columns = read_columns(path, "churned")
    assert columns["gene"][:3] == ["Aa", "aa", "AA"]
    assert columns["churned"] == ["None", "mild", None, "None", "mild"]
