"""`dbnpipe score` with and without an anomaly detector, and the choice of predicted classes."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import dbnpipe
from dbnpipe import DBN, AnomalyDetector, DBNClassifier, EnergyModel
from dbnpipe.estimators.bundle import ModelBundle
from dbnpipe.evaluation.run_result import RunResult, Split
from dbnpipe.families.dispatch import create_bundle
from tests.support.cli import invoke_cli, run_inference, run_recipe

SMALL_RBM = ["--set=pretrain.layers=[4]", "--set=pretrain.n_iter=1"]
FAST_SETTINGS = {"n_iter": 1, "random_state": 0}


def test_run_names_column_of_weighted_training_anomalies(rng, skip_figures):
    frame = pd.DataFrame(rng.standard_normal((400, 4)), columns=["a", "=b", "c", "d"])
    frame.loc[:199, "=b"] += 20  # half of the rows, but with little weight
    frame.assign(w=np.repeat([0.02, 1], 200)).to_csv("table.csv", index=False)
    run = run_recipe("table.csv", "--set=data.weight=w", *SMALL_RBM, recipe="rbm")

    output = run_inference("score", run["model"], "table.csv")
    assert list(output)[:3] == ["anomaly_score", "top_column_1", "top_contribution_1"]
    assert output.anomaly_score[:200].min() > output.anomaly_score[200:].max()
    assert set(output.top_column_1[:200]) == {"=b"}
    detector = dbnpipe.load(run["model"]).companions_["anomaly_detector"]
    contributions = np.sort(detector.compute_contributions(frame))
    assert_array_equal(output.filter(like="contribution"), contributions[:, :0:-1])
    assert ",=b" not in invoke_cli("score", run["model"], "table.csv").stdout  # not a formula


def test_retrain_publishes_detector(rng, skip_figures):
    pd.DataFrame(rng.random((200, 3)), columns=list("abc")).to_csv("table.csv", index=False)
    arguments = ["rbm", "--dataset", "table.csv", "--name", "nightly", "--json", *SMALL_RBM]
    result = invoke_cli("retrain", *arguments)
    assert result.exit_code == 0, result.output
    assert "top_column_1" in run_inference("score", json.loads(result.stdout)["model"], "table.csv")


def test_saved_detector_serves_only_score():
    frame = pd.DataFrame({"id": range(100), "color": ["red"] * 90 + ["blue"] * 10})
    AnomalyDetector(n_steps=1).fit(frame).save("model")
    frame.to_csv("table.csv", index=False)
    output = run_inference("score", "model", "table.csv")
    assert list(output) == ["id", "anomaly_score", "top_column_1", "top_contribution_1"]
    assert set(output.top_column_1[90:]) == {"color"}
    for command in ("predict", "transform", "complete"):
        result = invoke_cli(command, "model", "table.csv")
        assert result.exit_code != 0
        assert "AnomalyDetector" in result.output


def test_model_without_detector_keeps_its_own_scores(rng):
    x = rng.standard_normal((30, 4))
    model = DBN((3,), **FAST_SETTINGS).fit(x)
    ModelBundle(model).save("model")
    np.save("x.npy", x)
    output = run_inference("score", "model", "x.npy")
    assert list(output) == ["anomaly_score"]
    assert_array_equal(output.anomaly_score, model.compute_anomaly_scores(x))


@pytest.mark.parametrize(
    ("data_kind", "expected"),
    [("wide", True), ("pixels", False), ("image", False), ("sparse", False), ("energy", False)],
)
def test_only_tables_get_detector(data_kind, expected, rng):
    x = {
        "wide": rng.standard_normal((30, 70)) * np.arange(1, 71),
        "pixels": rng.integers(2, size=(30, 64)) * 255,
        "sparse": scipy.sparse.random_array((30, 70), density=0.05, format="csr", rng=rng) * 9,
    }.get(data_kind, rng.standard_normal((30, 4)))
    preprocess = {"image": [2, 2]} if data_kind == "image" else None
    models = {"pretrain": DBN((3,), preprocess=preprocess, **FAST_SETTINGS).fit(x)}
    if data_kind == "energy":
        models["energy"] = EnergyModel(**FAST_SETTINGS).fit(x)
    bundle = create_bundle(RunResult(models, {"train": Split(x)}))
    assert (bundle.anomaly_detector is not None) == expected


def test_predict_uses_select_classes(rng, monkeypatch):
    x = rng.random((30, 3))
    labels = np.where(x[:, 0] > 0.5, "yes", "no")
    DBNClassifier((2,), init="random", **FAST_SETTINGS).fit(x, labels).save("model")

    def select_least_probable(model, probabilities):
        return model.classes_[probabilities.argmin(axis=1)]

    monkeypatch.setattr(DBNClassifier, "select_classes", select_least_probable, raising=False)
    np.save("x.npy", x)
    output = run_inference("predict", "model", "x.npy")
    assert_array_equal(output.prediction == "yes", output.probability_yes < output.probability_no)
