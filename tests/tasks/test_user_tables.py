"""Splits that do not leak, the size of the store, and what the commands tell the user."""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dbnpipe.tasks import Preprocess

import dbnpipe
from dbnpipe.errors import InputError
from tests.support.cli import SALES_PATH, STORE_PATH, invoke_cli, run_recipe

pytestmark = pytest.mark.usefixtures("empty_store", "skip_figures")


def make_table(rng, row_count=400):
    table = pd.DataFrame(rng.normal(size=(row_count, 2)).round(3), columns=["a", "b"])
    return table.assign(y=np.where(table.a > 0, "up", "down"))


def assign_splits(table, *overrides):
    """Return the name of each row's split."""
    table.to_csv("table.csv", index=False)
    stage = Preprocess(recipe="tiny.toml", dataset="table.csv", label="y", set=overrides)
    for task in (stage.source, stage):
        task.run()
    splits = pd.Series("", table.index)
    for name in ("train", "validation", "test"):
        splits.iloc[stage.load_indices(name)] = name
    return splits


@pytest.mark.parametrize(
    ("name", "overrides"), [("patient_id", ()), ("ward", ("split.group=ward",))]
)
def test_rows_of_one_group_share_a_split(rng, name, overrides):
    table = make_table(rng, 900).assign(**{name: rng.permutation(900) // 15})
    splits = assign_splits(table, *overrides)
    assert (splits.groupby(table[name]).nunique() == 1).all()
    assert splits.nunique() == 3


def test_copies_with_different_identifiers_share_a_split(rng):
    table = pd.concat([make_table(rng)] * 3, ignore_index=True)
    splits = assign_splits(table.assign(id=table.index + 1000)).to_numpy().reshape(3, -1)
    assert (splits == splits[0]).all()


def test_time_split_holds_out_latest_rows(rng):
    days = [date(2024, 1, 1) + timedelta(days=int(n)) for n in rng.integers(100, size=400)]
    table = make_table(rng).assign(day=days)
    splits = assign_splits(table, "split.time=day", "split.test=0.25")
    bounds = table.day.groupby(splits).agg(["min", "max"])
    assert bounds["max"].train < bounds["min"].validation
    assert bounds["max"].validation < bounds["min"].test
    assert (splits == "test").mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("override", "message"),
    [("split.time=y", "needs dates or numbers"), ("split.group=ward", "ward")],
)
def test_unsuitable_split_column_is_rejected(rng, override, message):
    with pytest.raises(InputError, match=message):
        assign_splits(make_table(rng), override)


@pytest.mark.parametrize("has_drift", [True, False])
def test_error_on_later_rows_is_reported_if_time_matters(rng, has_drift):
    table = make_table(rng, 1000).assign(day=pd.date_range("2020-01-01", periods=1000))
    level = np.where(table.index > 850, 10.0 * has_drift, 0)
    table.assign(y=table.a + level + rng.normal(0, 0.3, 1000)).to_csv("table.csv", index=False)
    run = run_recipe("table.csv", "--label", "y", "--set", "autoencoder=null")
    assert ("later_rmse" in run["metrics"]) == has_drift
    assert ("on later rows" in Path(run["report"]).read_text()) == has_drift
    if has_drift:
        assert run["metrics"]["later_rmse"] > 7  # three quarters of the later rows are 10 higher


def test_store_holds_codes_instead_of_one_hot_columns(rng):
    cells = rng.integers(100, size=(3000, 10))
    table = pd.DataFrame(cells).map("w{}".format).add_prefix("c").assign(y=cells[:, 0] % 2)
    assign_splits(table)
    byte_count = sum(path.stat().st_size for path in STORE_PATH.rglob("*") if path.is_file())
    assert byte_count < 20 * cells.size


def test_saved_model_omits_rare_categories(rng):
    names = [f"name{index}" for index in rng.integers(400, size=900)]
    names[::3] = ["frequent"] * 300
    table = make_table(rng, 900).assign(supplier=names, contact=[f"{n}@example.org" for n in names])
    model = dbnpipe.DBNClassifier((4,), n_iter=1).fit(table.drop(columns="y"), table.y)
    model.save("model")
    text = Path("model/model.json").read_text()
    assert "@example.org" not in text
    assert "frequent" in text
    assert text.count('"name') - text.count('"name"') < 30


def test_log_and_report_name_affected_columns(rng, caplog):
    table = make_table(rng).astype({"b": object})
    table.loc[:9, "a"] = 999_999
    table.loc[:6, "b"] = "n/a"
    table.to_csv("table.csv", index=False)
    run = run_recipe("table.csv", "--label", "y")
    page = Path(run["report"]).read_text()
    assert "numbers, with extreme values compressed" in page
    assert "numbers; missing: 7 &#39;n/a&#39;" in page

    make_table(rng, 20).assign(b=1e5).to_csv("new.csv", index=False)
    invoke_cli("predict", run["model"], "new.csv")
    assert (
        "far outside the training range, which were clipped for the model: 20 in 'b'" in caplog.text
    )


def test_inspect_agrees_with_pandas_and_writes_nothing():
    sales = pd.read_csv(SALES_PATH)
    summary = json.loads(invoke_cli("inspect", SALES_PATH, "--label", "churned", "--json").stdout)
    assert (summary["row_count"], summary["task"]) == (len(sales), "classification")
    columns = {column["name"]: column for column in summary["columns"]}
    assert list(columns) == list(sales)
    for name, column in columns.items():
        assert sum(column["missing"].values()) == sales[name].isna().sum()
    assert list(map(float, columns["age"]["range"])) == [sales.age.min(), sales.age.max()]
    assert columns["churned"]["top_categories"] == sales.churned.value_counts().to_dict()
    assert (columns["customer_id"]["role"], columns["churned"]["role"]) == ("identifier", "label")
    assert not STORE_PATH.exists()


def test_inspect_prints_table_with_overrides():
    result = invoke_cli("inspect", SALES_PATH, "--set", "data.drop=age")
    assert result.stdout.split()[:5] == ["column", "type", "missing", "values", "role"]
    assert "dropped: it is listed in data.drop" in result.stdout
    assert "8 x 8 pixels" in invoke_cli("inspect", "digits").stdout
