"""An export against the profile of an earlier one."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dbnpipe.datasets.memmap_dataset import MemmapDataset, write_dataset
from dbnpipe.datasets.readers import open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.errors import InputError
from dbnpipe.evaluation.data_profile import compute_profile
from dbnpipe.retraining.candidate import Export
from dbnpipe.retraining.export_checks import check_row_count, compare_with_profile
from dbnpipe.settings import DataSettings


def generate_table(seed, row_count=3000):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "amount": rng.normal(100, 10, row_count).round(2),
            "refund": (rng.random(row_count) < 0.1) * rng.integers(1, 500, row_count),
            "city": rng.choice(["Oslo", "Rome", "Lima"], row_count, p=[0.6, 0.3, 0.1]),
            "day": np.datetime64("2026-01-01") + rng.integers(300, size=row_count).astype("m8[D]"),
            "y": np.where(rng.random(row_count) < 0.04, "fraud", "ok"),
        }
    )


@pytest.fixture
def find_problems(tmp_path):
    def store_table(table):
        directory = Path(tempfile.mkdtemp(dir=tmp_path))
        table.to_parquet(directory / "table.parquet")
        source = Source.from_location(directory / "table.parquet", "y")
        with open_training_source(source, DataSettings()) as stream:
            write_dataset(stream, directory, DataSettings())
        return MemmapDataset(directory)

    profile = compute_profile(store_table(generate_table(0)), "settings")
    return lambda table, *ignored: (
        compare_with_profile(Export(store_table(table), "settings"), profile, ignored).problems
    )


@pytest.mark.parametrize("row_count", [100, 3000, 30_000])
def test_samples_of_one_population_have_no_problem(find_problems, row_count):
    for seed in range(1, 6):
        assert find_problems(generate_table(seed, row_count)) == []


def test_slow_drift_later_dates_and_layout_are_no_problem(find_problems):
    table = generate_table(1)
    table = table.assign(amount=table.amount + 2, day=table.day + pd.Timedelta(days=400))
    assert find_problems(table.iloc[::-1, ::-1].rename(columns=str.upper)) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"amount": 0.0}, "the column 'amount' is always 0, but its most frequent value had 0."),
        ({"city": "Oslo"}, "the column 'city' is always 'Oslo', but"),
        ({"amount": lambda t: t.amount * 100}, "the column 'amount' is above "),
        ({"refund": lambda t: t.refund * 100}, "the column 'refund' is above "),
        ({"amount": lambda t: t.amount[:2100]}, "is missing in 30.0% of the rows, against 0.0%"),
        ({"amount": np.nan}, "the column 'amount' was an input, but now it has no values"),
        ({"amount": lambda t: t.city}, "the column 'amount' has categories, against numbers"),
        ({"city": lambda t: t.city.replace("Lima", "LIM")}, "the column 'city' is "),
        ({"day": lambda t: t.day - pd.Timedelta(days=365)}, "'day' ends on 2025-10-27, but"),
        ({"fee": lambda t: t.amount}, "the column 'fee' is a new input"),
        ({"y": lambda t: t.y.map({"ok": "fraud", "fraud": "ok"})}, "the label 'y' is "),
        ({"y": lambda t: t.y.where(t.index < 200, "ok")}, "the label 'y' is "),
    ],
)
def test_broken_column_is_named_with_both_values(find_problems, changes, expected):
    assert expected in find_problems(generate_table(1).assign(**changes))[0]


def test_lost_column_and_repeated_rows_are_problems(find_problems):
    table = generate_table(1)
    assert find_problems(table.drop(columns="city")) == [
        "the column 'city' is absent, but was an input"
    ]
    assert find_problems(pd.concat([table] * 2)) == [
        "50.0% of the rows are duplicates, against 0.1%"
    ]


def test_ignored_column_may_drift(find_problems):
    table = generate_table(1).assign(city="Oslo")
    assert find_problems(table, "City") == []
    with pytest.raises(InputError, match="cty"):
        find_problems(table, "cty")


@pytest.mark.parametrize(
    ("row_count", "earlier_counts", "is_accepted"),
    [
        (10, [], True),
        (800, [1000], True),
        (700, [1000], False),
        (1000, [1000, 1100, 1200], False),
        (350, [1000, 400, 1000], True),
        (100_000, [1000], True),
    ],
)
def test_row_count_is_judged_by_the_series(row_count, earlier_counts, is_accepted):
    assert (check_row_count(row_count, earlier_counts) == []) == is_accepted
