"""`dbnpipe predict`, `transform` and `score` on a model of a table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from python_calamine import CalamineWorkbook

import dbnpipe
from dbnpipe.datasets.arrays import read_idx
from tests.support.cli import SALES_PATH, invoke_cli, run_inference, run_recipe, snapshot_directory

pytestmark = pytest.mark.usefixtures("sales")


@pytest.fixture
def model_path(sales_run):
    return sales_run.output["model"]


def read_worksheet(path):
    sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
    header, *rows = sheet.to_python()
    return pd.DataFrame(rows, columns=header)


def test_commands_match_estimator_methods_in_input_order(model_path, sales):
    table = sales.sample(50, random_state=0).drop(columns="churned")
    reformatted = table.iloc[:, ::-1].rename(columns=str.title)
    reformatted.to_csv("new.csv", sep=";", decimal=",", index=False)
    model = dbnpipe.load(model_path)

    output = run_inference("predict", model_path, "new.csv")
    assert list(output) == ["customer_id", "prediction", "probability_no", "probability_yes"]
    assert_array_equal(output.customer_id, table.customer_id)
    assert_array_equal(output.prediction, model.predict(table))
    assert_array_equal(output.iloc[:, 2:], model.predict_proba(table))

    latent_vectors = run_inference("transform", model_path, "new.csv").iloc[:, 1:]
    assert_array_equal(latent_vectors, model.autoencoder_.transform(table))
    scores = run_inference("score", model_path, "new.csv").anomaly_score
    assert_array_equal(scores, -model.companions_["anomaly_detector"].score_samples(table))


def test_output_suffix_selects_format(model_path):
    expected = run_inference("transform", model_path, SALES_PATH).iloc[:, 1:]
    readers = {
        "out.csv": pd.read_csv,
        "out.CSV.gz": pd.read_csv,
        "out.tsv": lambda path: pd.read_csv(path, sep="\t"),
        "out.xlsx": read_worksheet,
        "out.npy": np.load,
        "out.npz": lambda path: np.load(path)["arr_0"],
        "out.idx": lambda path: read_idx(np.fromfile(path, np.uint8), path),
    }
    for file_name, read_output in readers.items():
        assert invoke_cli("transform", model_path, SALES_PATH, "-o", file_name).exit_code == 0
        actual = np.asarray(read_output(file_name))[:, -expected.shape[1] :]
        assert_allclose(actual.astype(float), expected, rtol=1e-6)
    assert invoke_cli("transform", model_path, SALES_PATH).stdout == Path("out.csv").read_text()


def test_npy_predictions_hold_class_names(model_path):
    invoke_cli("predict", model_path, SALES_PATH, "-o", "out.npy")
    assert set(np.load("out.npy")) == {"yes", "no"}


def test_unseen_categories_are_counted_and_score_as_anomalies(model_path, sales, caplog):
    table = sales.dropna()[:9]
    regions = ["Mars"] * 4 + table.region[4:].tolist()
    table.assign(region=regions, support_calls=[None] + [1] * 8).to_csv("new.csv")
    scores = run_inference("score", model_path, "new.csv").anomaly_score
    assert "unseen in training: 4 in 'region'" in caplog.text
    assert "1 in 'support_calls'" in caplog.text
    assert scores[:4].mean() > scores[4:].mean()


@pytest.mark.parametrize(
    ("modify", "output_name", "expected_message"),
    [
        (
            lambda table: table.drop(columns=["region", "plan"]),
            "out.csv",
            "the columns 'region', 'plan'",
        ),
        (
            lambda table: table.assign(age=[*table.age[:-1], "old"]),
            "out.csv",
            "line 501, column 'age': 'old'",
        ),
        (lambda table: table, "out.json", "the file extension must be one of"),
        (lambda table: table, "new.csv", "is one of the input files"),
    ],
)
def test_failed_prediction_changes_no_file(
    model_path, sales, modify, output_name, expected_message
):
    Path(output_name).write_text("existing content")
    modify(sales).to_csv("new.csv", index=False)
    snapshot = snapshot_directory(".")
    result = invoke_cli("predict", model_path, "new.csv", "-o", output_name)
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert snapshot_directory(".") == snapshot


def test_markup_and_formulas_in_table_are_escaped(sales):
    formulas = {"yes": "=1+1", "no": "{=SUM(1)}"}
    table = sales.rename(columns={"age": "<script>$\\x$"}).replace({"churned": formulas})
    table.assign(customer_id="@" + table.customer_id).to_csv("table.csv", index=False)
    run = run_recipe("table.csv", "--label", "churned", "--set", "classifier.n_iter=40")
    page = Path(run["report"]).read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page

    for file_name in ("out.csv", "out.xlsx"):
        invoke_cli("predict", run["model"], "table.csv", "-o", file_name)
    assert set(read_worksheet("out.xlsx").prediction) == set(formulas.values())
    csv_output = pd.read_csv("out.csv")
    assert set(csv_output.prediction) == {"'=1+1", "{=SUM(1)}"}
    assert csv_output.customer_id.str.startswith("'@").all()
