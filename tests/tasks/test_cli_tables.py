"""`dbnpipe run` on a user's tables, sparse matrices and images."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from dbnpipe.tasks import Preprocess
from numpy.testing import assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import dbnpipe
from tests.support.cli import (
    LUIGI_COMMAND,
    SALES_PATH,
    get_computed_stages,
    invoke_cli,
    run_inference,
    run_program,
    run_recipe,
    snapshot_directory,
)
from tests.support.files import write_image

pytestmark = pytest.mark.usefixtures("sales", "skip_figures")


def test_default_recipe_is_as_accurate_as_logistic_regression(sales_run, sales):
    data = Preprocess(dataset=SALES_PATH, label="churned", store=sales_run.store)
    train_indices = data.load_indices("train")
    test_indices = data.load_indices("test")
    features = sales.drop(columns=["customer_id", "churned"])
    features["joined"] = pd.to_datetime(sales.joined).astype(int)
    x = scale(pd.get_dummies(features).fillna(sales.age.mean()))
    y = sales.churned
    baseline = LogisticRegression().fit(x[train_indices], y[train_indices])
    baseline_accuracy = baseline.score(x[test_indices], y[test_indices])
    assert 1 - sales_run.output["metrics"]["test_error"] > baseline_accuracy - 0.04


def test_automatic_choices_are_logged_and_reported(sales_run):
    assert "Dropped the column 'customer_id'" in sales_run.log
    page = Path(sales_run.output["report"]).read_text()
    for text in ("pretrain.layers", "pretrain.visible", "classifier.n_iter", "standardized"):
        assert text in page.partition("Automatic settings")[2]


def test_numeric_label_selects_regression(sales):
    run = run_recipe(SALES_PATH, "--label", "monthly_spend", recipe="default")
    assert run["metrics"]["test_r2"] > 0.5
    predictions = run_inference("predict", run["model"], SALES_PATH).prediction
    assert np.corrcoef(predictions, sales.monthly_spend)[0, 1] > 0.75
    assert "variance explained" in Path(run["report"]).read_text()


def test_run_without_label_ends_at_autoencoder():
    run = run_recipe(SALES_PATH)
    assert "FinetuneClassifier" not in get_computed_stages(run)
    assert run_inference("transform", run["model"], SALES_PATH).shape == (500, 9)
    assert "without labels" in invoke_cli("predict", run["model"], SALES_PATH).stderr


@pytest.mark.usefixtures("skip_figures")
def test_pretraining_uses_unlabeled_rows_and_ignores_test_rows(sales):
    def run_without_finetuning(table):
        table.to_csv("table.csv", index=False)
        return run_recipe("table.csv", "--label", "churned", "--set", "classifier.n_iter=0")

    def load_first_weights(run):
        return dbnpipe.load(run["model"]).network_.layers[0].coupling.to_numpy()

    expected_weights = load_first_weights(run_without_finetuning(sales))
    data = Preprocess(recipe="tiny.toml", dataset="table.csv", label="churned")
    test_rows = sales.index[data.load_indices("test")]
    modified = sales.assign(churned=sales.churned.where(sales.index % 4 == 0))
    modified.loc[test_rows, ["age", "region", "support_calls"]] = [1e6, "Mars", np.nan]
    modified.loc[test_rows[0], "churned"] = "perhaps"
    run = run_without_finetuning(modified)
    assert_array_equal(load_first_weights(run), expected_weights)
    assert dbnpipe.load(run["model"]).classes_.tolist() == ["no", "yes"]
    assert "never predicted: perhaps." in Path(run["report"]).read_text()


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.system
def test_luigi_and_dbnpipe_share_cache_keyed_by_content(sales):
    shutil.copy(SALES_PATH, "table.csv")
    options = ["--recipe", "tiny.toml", "--dataset", "table.csv", "--label", "churned"]
    assert run_program(*LUIGI_COMMAND, "Report", *options, "--workers", "2").returncode == 0
    assert get_computed_stages(run_recipe("table.csv", "--label", "churned")) == []
    assert get_computed_stages(run_recipe(SALES_PATH, "--label", "churned")) == ["Report"]
    sales[1:].to_csv("table.csv", index=False)
    assert "Download" in get_computed_stages(run_recipe("table.csv", "--label", "churned"))


@pytest.mark.usefixtures("skip_figures")
def test_sparse_input_is_stored_sparse_and_matches_dense_input(digits):
    x = digits[0] * (digits[0] > 14)
    np.save("labels.npy", digits[1])
    np.save("dense.npy", x)
    scipy.sparse.save_npz("sparse.npz", scipy.sparse.csr_array(x))
    pd.DataFrame(x).to_csv("dense.csv", index=False, header=False)

    sparse_run = run_recipe("sparse.npz", "--label", "labels.npy")
    assert sum(path.stat().st_size for path in Path("data").rglob("*.npy")) < x.nbytes / 2
    dense_run = run_recipe("dense.npy", "--label", "labels.npy")
    assert sparse_run["metrics"] == pytest.approx(dense_run["metrics"])
    expected = dbnpipe.load(sparse_run["model"]).predict(x)
    for source in ("sparse.npz", "dense.npy", "dense.csv"):
        predictions = run_inference("predict", sparse_run["model"], source).prediction
        assert_array_equal(predictions, expected)


def test_image_directories_are_classes(rng):
    class_names = ["red", "green", "blue"]
    for index in range(60):
        pixels = rng.integers(100, size=(6 + index % 2, 6, 3), dtype=np.uint8)
        pixels[..., index % 3] += 150
        write_image(f"images/{class_names[index % 3]}/{index}.png", pixels)
    run = run_recipe(
        "images",
        "--set=pretrain.layers=[32,16,8,4]",
        "--set=autoencoder.n_iter=1",
        recipe="default",
    )
    output = run_inference("predict", run["model"], "images")
    assert_array_equal(output.prediction, [Path(file).parent.name for file in output.file])


@pytest.mark.system
@pytest.mark.parametrize(
    ("file_name", "corrupt", "expected_message"),
    [
        ("bad.csv", lambda text: b"", "is empty"),
        ("bad.csv", lambda text: text + b"C9,1\n", "line 502 has 2 cells"),
        ("bad.csv", lambda text: text.replace(b"churned", b"churn"), "did you mean 'churn'"),
        ("bad.csv", lambda text: text.replace(b",yes\n", b",no\n"), "one class, 'no'"),
        ("bad.csv", lambda text: text.replace(b",44,", b",inf,"), "'inf' is infinite"),
        ("bad.csv.gz", lambda text: gzip.compress(text)[:-99], "truncated"),
    ],
)
def test_invalid_table_prints_one_line_and_leaves_store_unchanged(
    sales_run, file_name, corrupt, expected_message
):
    Path(file_name).write_bytes(corrupt(SALES_PATH.read_bytes()))
    snapshot = snapshot_directory(sales_run.store)
    options = ["--dataset", file_name, "--label", "churned", "--store", sales_run.store]
    result = run_program("dbnpipe", "run", *options)
    assert result.returncode == 1
    assert expected_message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert snapshot_directory(sales_run.store) == snapshot
