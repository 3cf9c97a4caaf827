"""The command `export`, models of earlier formats, and what is rejected."""

import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

import dbnpipe
from dbnpipe.errors import InputError
from dbnpipe.tables.dataframes import infer_column_names
from tests.support.cli import (
    REPOSITORY_ROOT,
    SALES_PATH,
    enter_working_directory,
    invoke_cli,
    run_inference,
    run_recipe,
)
from tests.support.onnx_runs import run_onnx_file

SAVED_DIRECTORY = REPOSITORY_ROOT / "tests/saved"
RBM_DIRECTORY = SAVED_DIRECTORY / "format-1/RBM"
UNSUPPORTED_PARTS = {
    "BoltzmannMachine": "lateral connections",
    "boltzmann-machine": "lateral connections",
    "classifier-of-a-shapebm": "lateral connections",
    "classifier-of-spikes": "the feature extractor SpikingRBM",
    "discretized-table": "the unit type DoubleRelu",
    "fcn8": "Segmenter",
    "ratings": "RatingsRBM",
    "replicated-softmax": "the unit type ReplicatedSoftmax",
    "rnn-rbm": "RNNRBM",
    "series-classifier": "SequenceClassifier",
    "tagger": "SequenceTagger",
    "unet": "Segmenter",
}


@pytest.mark.parametrize(
    "directory",
    sorted(SAVED_DIRECTORY.glob("format-*/*")),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_saved_model_exports_its_recorded_outputs_or_is_rejected_by_name(directory):
    model = dbnpipe.load(directory)
    unsupported_part = UNSUPPORTED_PARTS.get(directory.name)
    if isinstance(model, dbnpipe.EnergyModel | dbnpipe.SpikingRBM | dbnpipe.AnomalyDetector):
        unsupported_part = type(model).__name__
    if unsupported_part:
        with pytest.raises(InputError, match=f"{unsupported_part}.* cannot be exported to ONNX"):
            model.export_onnx("model.onnx")
        assert not any(Path().iterdir())
        return
    expected = json.loads((directory / "expected.json").read_text())
    rows = expected["rows"]
    if hasattr(model, "preprocessor_") and (schema := model.preprocessor_.schema):
        names = None if type(rows[0]) is dict else infer_column_names(np.array(rows), schema)
        rows = pd.DataFrame(rows, columns=names)
    model.export_onnx("model.onnx")
    *_, outputs = run_onnx_file("model.onnx", rows).values()
    assert_allclose(outputs.reshape(len(rows), -1), expected["outputs"], rtol=1e-6, atol=1e-4)


def test_command_exports_what_predict_and_transform_compute(tmp_path, monkeypatch, skip_figures):
    enter_working_directory(tmp_path, monkeypatch)
    model = run_recipe(SALES_PATH, "--label", "churned")["model"]
    frame = pd.read_csv(SALES_PATH)

    assert invoke_cli("export", model, "-o", "model.onnx").exit_code == 0
    outputs = run_onnx_file("model.onnx", frame)
    expected = run_inference("predict", model, SALES_PATH)
    assert outputs["label"].tolist() == expected["prediction"].tolist()
    assert_allclose(outputs["probabilities"], expected.filter(like="probability"), atol=1e-5)
    metadata = {item.key: item.value for item in onnx.load("model.onnx").metadata_props}
    assert metadata == {"method": "predict", "classes": '["no", "yes"]'}

    assert invoke_cli("export", model, "-o", "model.onnx", "--method", "transform").exit_code == 0
    expected = run_inference("transform", model, SALES_PATH).filter(like="code")
    assert_allclose(run_onnx_file("model.onnx", frame)["features"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([RBM_DIRECTORY, "-o", "model.json"], "must be .onnx"),
        ([RBM_DIRECTORY, "-o", "absent/model.onnx"], "the directory absent does not exist"),
        ([RBM_DIRECTORY, "-o", "a.onnx", "--method", "predict"], "choose from transform"),
        (["absent", "-o", "model.onnx"], "absent"),
        (
            [SAVED_DIRECTORY / "format-1/DBNClassifier", "-o", "a.onnx", "--method", "transform"],
            "this model only predicts",
        ),
    ],
)
def test_invalid_command_writes_nothing(arguments, expected_message):
    result = invoke_cli("export", *arguments)
    assert result.exit_code == 1
    assert expected_message in result.output
    assert not any(Path().iterdir())


def test_command_says_that_a_labeled_rbm_exports_only_features(caplog):
    dbnpipe.RBM(2, labels=True, n_iter=1).fit(np.eye(4), [0, 0, 1, 1]).save("model")
    assert invoke_cli("export", "model", "-o", "model.onnx").exit_code == 0
    assert "Exported the features of this RBM, not its classes" in caplog.text


def test_failed_write_keeps_the_previous_file(monkeypatch):
    def fail_fsync(descriptor):
        raise OSError("no space left on device")

    Path("model.onnx").write_bytes(b"previous")
    monkeypatch.setattr("os.fsync", fail_fsync)
    assert invoke_cli("export", RBM_DIRECTORY, "-o", "model.onnx").exit_code == 1
    assert [path.read_bytes() for path in Path().iterdir()] == [b"previous"]


def test_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setattr("dbnpipe.export.onnx_files.find_spec", lambda name: None)
    result = invoke_cli("export", RBM_DIRECTORY, "-o", "model.onnx")
    assert "pip install 'dbnpipe[onnx]'" in result.output


def test_weights_beyond_the_file_size_limit_are_rejected(monkeypatch):
    monkeypatch.setattr("dbnpipe.export.graph.MAX_CONSTANT_BYTES", 10)
    with pytest.raises(InputError, match="the weights exceed"):
        dbnpipe.load(RBM_DIRECTORY).export_onnx("model.onnx")


def test_unfitted_estimator_is_rejected():
    with pytest.raises(NotFittedError):
        dbnpipe.RBM().export_onnx("model.onnx")
