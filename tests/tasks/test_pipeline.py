"""The results and the cache of the pipeline, on the bundled digits."""

import re
from pathlib import Path

import pytest
from dbnpipe.tasks import Preprocess, Report
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import dbnpipe
from tests.support.cli import TINY_RECIPE, get_computed_stages, run_program, run_recipe

STAGES = [
    "Download",
    "Preprocess",
    "PretrainLayer",
    "PretrainLayer",
    "Unroll",
    "FinetuneAutoencoder",
    "FinetuneClassifier",
    "Evaluate",
    "Report",
]
MAX_PIXEL_VALUE = 16
MANIFEST_PATTERN = "[A-Z]*/*/manifest.json"


def run_on_digits(*overrides, recipe="tiny.toml"):
    return run_recipe("digits", *(f"--set={override}" for override in overrides), recipe=recipe)


def test_first_run_computes_every_stage(digits_run):
    assert get_computed_stages(digits_run.output) == STAGES


def test_metrics_match_saved_models_on_raw_test_rows(digits_store, digits_run):
    metrics = digits_run.output["metrics"]
    report = Report(recipe="tiny.toml", dataset="digits")
    x, y = load_digits(return_X_y=True)
    train_indices = report.data.load_indices("train")
    validation_indices = report.data.load_indices("validation")
    test_indices = report.data.load_indices("test")
    assert sorted([*train_indices, *validation_indices, *test_indices]) == list(range(len(x)))

    x_test = x[test_indices]
    model_by_metric = {
        "pca_reconstruction_error": PCA(8).fit(x[train_indices]),
        "reconstruction_error": report.get_model_stages()["autoencoder"].load_model(),
    }
    for metric_name, model in model_by_metric.items():
        residuals = (model.inverse_transform(model.transform(x_test)) - x_test) / MAX_PIXEL_VALUE
        assert metrics[metric_name] == pytest.approx((residuals**2).sum(axis=1).mean(), rel=1e-3)
    accuracy = dbnpipe.load(digits_run.output["model"]).score(x_test, y[test_indices])
    assert metrics["test_error"] == pytest.approx(1 - accuracy)


def test_pipeline_model_equals_directly_fitted_estimator(digits_store):
    data = Preprocess(recipe="tiny.toml", dataset="digits")
    pretrain = {"n_iter": 3, "layer": {2: {"hidden": "gaussian"}}}
    estimator = dbnpipe.DBNClassifier((32, 8), pretrain=pretrain, n_iter=3, random_state=0)
    _, labels = data.load_labels("train")
    estimator.fit(data.load_raw_rows("train")[:], labels)
    x_test = data.load_raw_rows("test")[:]
    pipeline_model = dbnpipe.load(run_on_digits()["model"])
    assert_array_equal(pipeline_model.predict_proba(x_test), estimator.predict_proba(x_test))


@pytest.mark.parametrize(
    ("overrides", "expected_stages"),
    [
        ([], []),
        (["pretrain.k=1", "classifier.dropout=0", "split.test=0.2"], []),
        (["classifier.learning_rate=0.01"], STAGES[-3:]),
        (["classifier.init=autoencoder"], STAGES[-3:]),
        (["autoencoder.n_iter=2"], ["FinetuneAutoencoder", "Evaluate", "Report"]),
        (["pretrain.layer.2.k=2"], STAGES[3:]),
        (["pretrain.layers=[32, 8, 4]"], STAGES[3:]),
        (["seed=1"], STAGES[2:]),
        (["preprocess.whiten=zca"], STAGES[1:]),
        (["classifier=null"], STAGES[-2:]),
    ],
)
def test_override_recomputes_only_affected_stages(
    digits_store, overrides, expected_stages, skip_figures
):
    mtimes = {path: path.stat().st_mtime_ns for path in digits_store.glob(MANIFEST_PATTERN)}
    assert get_computed_stages(run_on_digits(*overrides)) == expected_stages
    assert len(list(digits_store.glob(MANIFEST_PATTERN))) == len(mtimes) + len(expected_stages)
    assert {path: path.stat().st_mtime_ns for path in mtimes} == mtimes


def test_edited_recipe_file_is_reread(digits_store):
    assert get_computed_stages(run_on_digits()) == []
    Path("tiny.toml").write_text(TINY_RECIPE + "dropout = 0.1")
    assert get_computed_stages(run_on_digits()) == STAGES[-3:]


def test_truncated_artifact_is_rebuilt(digits_store):
    (weights_path,) = digits_store.glob("FinetuneClassifier/*/model/*.safetensors")
    content = weights_path.read_bytes()
    weights_path.write_bytes(content[:99])
    assert get_computed_stages(run_on_digits()) == ["FinetuneClassifier"]
    assert weights_path.read_bytes() == content


def test_cached_run_skips_slow_imports(digits_store):
    arguments = ["run", "tiny.toml", "--dataset", "digits"]
    result = run_program("dbnpipe", *arguments, PYTHONPROFILEIMPORTTIME="1")
    assert result.stdout.count(" cached\n") == len(STAGES)
    assert re.findall(r"(?m)\| +(sklearn|scipy|matplotlib|pyarrow)$", result.stderr) == []


@pytest.mark.parametrize(
    ("overrides", "expected_class_name"),
    [
        (["classifier=null"], "DeepAutoencoder"),
        (["classifier=null", "autoencoder=null", "split.validation=0"], "DBN"),
        (["pretrain=null", "autoencoder.init=random", "classifier.init=random"], "DBNClassifier"),
    ],
)
def test_omitted_section_skips_its_stage(digits_store, overrides, expected_class_name):
    model = dbnpipe.load(run_on_digits(*overrides)["model"])
    assert type(model).__name__ == expected_class_name


def test_whitened_recipe_learns_digits_and_writes_report(empty_store):
    run = run_on_digits(recipe="whitened")
    metrics = run["metrics"]
    assert metrics["test_error"] < 0.05
    assert metrics["reconstruction_error"] < 0.8 * metrics["pca_reconstruction_error"]

    # No validation or test row leaks into the whitener.
    x_train = Preprocess(recipe="whitened", dataset="digits").load_raw_rows("train")[:]
    whitener = dbnpipe.load(run["model"]).preprocessor_.whitener
    assert_allclose(whitener.mean_, x_train.mean(axis=0) / MAX_PIXEL_VALUE)

    page = Path(run["report"]).read_text()
    assert f"{metrics['test_error']:.2%}" in page
    for text in ("Learning curves: RBM 1", "Filters: classifier", "by PCA"):
        assert text in page
    assert all(source.startswith("data:image/") for source in re.findall('src="(.*?)"', page))


def test_recipe_name_is_escaped_in_report(digits_store):
    Path("<script>.toml").write_text(TINY_RECIPE)
    page = Path(run_on_digits(recipe="<script>.toml")["report"]).read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
