"""`dbnpipe sample` and `dbnpipe complete`, and the recipe `rbm` that trains for them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import dbnpipe
from tests.support.cli import SALES_PATH, invoke_cli, run_inference, run_recipe

SMALL_RBM_OPTIONS = [
    "--set=pretrain.layers=[12]",
    "--set=pretrain.n_iter=30",
    "--set=pretrain.learning_rate=0.02",
]


def run_rbm_recipe(dataset, *options):
    return run_recipe(dataset, *SMALL_RBM_OPTIONS, *options, recipe="rbm")


def get_error_output(*arguments):
    """Run a command, assert that it fails, and return what it printed."""
    result = invoke_cli(*arguments)
    assert result.exit_code == 1
    return result.output


def read_report(run):
    return Path(run["report"]).read_text(encoding="utf-8")


@pytest.fixture
def sales():
    return pd.read_csv(SALES_PATH)


@pytest.fixture(scope="module")
def sales_run(tmp_path_factory):
    """A run on the sales table, with the label in the RBM's visible layer."""
    store = tmp_path_factory.mktemp("sales") / "store"
    overrides = ["--set=pretrain.labels=true", "--set=pretrain.method=tempering"]
    return run_rbm_recipe(SALES_PATH, "--label", "churned", "--store", store, *overrides)


@pytest.fixture(scope="module")
def digits_model(tmp_path_factory):
    """The directory of an RBM without class units."""
    store = tmp_path_factory.mktemp("digits") / "store"
    return run_rbm_recipe("digits", "--store", store)["model"]


def test_sample_writes_source_columns_and_types(sales_run, sales):
    result = invoke_cli("sample", sales_run["model"], "-n", 700, "--sweeps", 50, "-o", "out.csv")
    assert result.exit_code == 0
    samples = pd.read_csv("out.csv", parse_dates=["joined"])
    assert list(samples) == list(sales)[1:]  # without the row identifier
    assert len(samples) == 700
    assert_allclose(samples.isna().mean(), sales.isna().mean()[1:], atol=0.04)
    assert not (samples.age.dropna() % 1).any()
    assert samples.age.dropna().between(sales.age.min(), sales.age.max()).all()
    assert set(samples.plan) == set(sales.plan)
    assert set(samples.churned) == {"yes", "no"}
    assert_allclose(samples.monthly_spend.mean(), sales.monthly_spend.mean(), rtol=0.15)


def test_sample_honors_class_and_seed(sales_run):
    def sample_class(seed):
        options = ["-n", 9, "--class", "yes", "--seed", seed]
        return invoke_cli("sample", sales_run["model"], *options).stdout

    output = sample_class(seed=1)
    assert output.count('"yes"') == 9
    assert sample_class(seed=1) == output
    assert sample_class(seed=2) != output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--class", "yess"], "did you mean 'yes'"),
        (["-o", "out.png"], "not images"),
        (["-o", "out.npy"], "cannot hold the column 'joined'"),
    ],
)
def test_sample_rejects_unknown_class_and_unsuitable_format(sales_run, options, message):
    assert message in get_error_output("sample", sales_run["model"], *options)


@pytest.mark.parametrize("source", ["incomplete.csv", "incomplete.parquet"])
def test_complete_imputes_table_and_preserves_other_cells(sales_run, sales, source):
    model = sales_run["model"]
    incomplete = sales.assign(code="007").iloc[:, ::-1].rename(columns=str.upper)
    incomplete.loc[::3, "PLAN"] = None
    incomplete.loc[1::3, "JOINED"] = None
    incomplete.loc[1, "REGION"] = "Mars"  # unseen in training
    incomplete.to_csv("incomplete.csv", index=False, sep=";", decimal=",", na_rep="N/A")
    incomplete.to_parquet("incomplete.parquet")

    completed = run_inference("complete", model, source)
    assert list(completed) == list(incomplete)
    assert completed.notna().all(axis=None)
    is_observed = incomplete.notna().to_numpy()
    assert_array_equal(completed.to_numpy()[is_observed], incomplete.to_numpy()[is_observed])
    assert np.mean(completed.PLAN[::3] == sales.plan[::3]) > 0.6
    assert not completed.equals(run_inference("complete", model, source, "--draw"))
    assert "is one of the input files" in get_error_output("complete", model, source, "-o", source)


def test_class_units_predict_and_appear_in_report(sales_run, sales):
    predictions = run_inference("predict", sales_run["model"], SALES_PATH).prediction
    assert np.mean(predictions == sales.churned) > 0.7
    assert {"test_error", "log_likelihood", "validation_log_loss"} <= set(sales_run["metrics"])
    page = read_report(sales_run)
    for text in ("Swap rates", ">Samples</h2", ">Completions</h2", "exact Z", "by RBM 1"):
        assert text in page


def test_sample_writes_same_images_to_png_and_npy(digits_model):
    for path in ("out.png", "out.npy"):
        assert invoke_cli("sample", digits_model, "-n", 9, "-o", path).exit_code == 0
    images = np.load("out.npy")
    grid = np.asarray(Image.open("out.png"))
    assert images.shape == (9, 8, 8)
    assert grid.shape == (26, 26)
    assert_allclose(grid[:8, 9:17], images[1] * 255 / 16, atol=0.51)


def test_sample_rejects_class_without_class_units(digits_model):
    assert "trained with labels=False" in get_error_output("sample", digits_model, "--class", 3)


def test_complete_imputes_transparent_and_nan_pixels(digits_model, digits):
    image = digits[0][0].reshape(8, 8)
    is_opaque = np.arange(64).reshape(8, 8) < 32
    masked = np.where(is_opaque, image, np.nan)
    Path("masked").mkdir()
    Image.fromarray(np.uint8(np.dstack([image, 255 * is_opaque]))).save("masked/image.png")
    np.save("masked.npy", masked[None])

    expected = dbnpipe.load(digits_model).complete(masked.reshape(1, -1))[0]
    for source in ("masked", "masked.npy"):
        assert invoke_cli("complete", digits_model, source, "-o", "out.npy").exit_code == 0
        assert_allclose(np.load("out.npy").ravel(), expected)
        assert_array_equal(np.load("out.npy")[0, :4], image[:4])


@pytest.mark.usefixtures("skip_figures")
def test_run_reports_forward_and_reverse_ais():
    run = run_rbm_recipe("digits", "--set=pretrain.layers=[40, 30]", "--set=pretrain.n_iter=3")
    metrics = run["metrics"]
    assert metrics["log_likelihood"] == pytest.approx(metrics["reverse_log_likelihood"], abs=0.2)
    assert 0 < metrics["log_likelihood_error"] < 0.1
    assert -30 < metrics["log_likelihood"] < -20
    assert "by reverse AIS" in read_report(run)


def test_whitened_model_samples_but_cannot_complete(digits):
    run = run_rbm_recipe("digits", "--set=preprocess.whiten=pca", "--set=preprocess.n_components=9")
    np.save("x.npy", digits[0][:2])
    message = "whitening mixes its input columns"
    assert message in get_error_output("complete", run["model"], "x.npy")
    assert message in read_report(run)
    assert invoke_cli("sample", run["model"], "-n", 2, "-o", "out.png").exit_code == 0


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize("options", [["--label", "churned"], []], ids=["labeled", "unlabeled"])
def test_pretraining_rbms_of_a_table_are_refused(options):
    epochs = [f"--set={section}.n_iter=1" for section in ("pretrain", "autoencoder", "classifier")]
    model = run_recipe(SALES_PATH, *options, *epochs, recipe="default")["model"]
    commands = [["sample"], ["complete", SALES_PATH], ["couplings"], ["mutants", SALES_PATH]]
    for command, *arguments in commands:
        assert "the recipe `rbm`" in get_error_output(command, model, *arguments)
    assert invoke_cli("weights", model).exit_code == 0


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize(
    "arguments", [["digits"], [SALES_PATH, "--label=churned", "--set=pretrain.method=pcd"]]
)
def test_classifier_samples_from_rbms_of_images_or_of_pcd(arguments, caplog):
    model = run_recipe(*arguments)["model"]
    assert invoke_cli("sample", model, "-n", 3).stdout.count("\n") == 4
    assert "The rbm recipe" in caplog.text


def test_sample_rejects_classifier_without_generative_model(digits):
    dbnpipe.DBNClassifier((3,), init="random", n_iter=1).fit(*digits[:2]).save("classifier")
    assert "contains no generative model" in get_error_output("sample", "classifier")


@pytest.mark.usefixtures("skip_figures")
def test_weight_column_sets_sample_frequencies(caplog):
    table = pd.DataFrame({"a": ["x", "y", "z"] * 200, "b": [0, 1, 0] * 200, "n": [1, 4, 0] * 200})
    table.to_csv("counts.csv", index=False)
    model = dbnpipe.load(run_rbm_recipe("counts.csv", "--set=data.weight=N")["model"])
    categories = model.sample(2000, n_sweeps=50)[:, 0]
    assert set(categories) == {"x", "y"}
    assert np.mean(categories == "y") == pytest.approx(0.8, abs=0.07)

    table.loc[4, "n"] = -1
    table.to_csv("counts.csv", index=False)
    get_error_output("run", "rbm", "--dataset", "counts.csv", "--set=data.weight=n")
    assert "line 6, column 'n': '-1' is not a valid sample weight" in caplog.text


@pytest.mark.usefixtures("skip_figures")
def test_sweep_ranks_generative_models():
    options = [*SMALL_RBM_OPTIONS, "--vary", "pretrain.n_iter=0,10", "--json"]
    output = json.loads(invoke_cli("sweep", "rbm", "--dataset", "digits", *options).stdout)
    assert [entry["pretrain.n_iter"] for entry in output["ranking"]] == ["10", "0"]
