import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from dbnpipe import DBN, RBM, DBNClassifier, DeepAutoencoder, load
from dbnpipe.errors import InputError
from dbnpipe.estimators.bundle import ModelBundle
from tests.support.estimators import SMALL_ESTIMATORS, compute_outputs

WHITENED_DBN = DBN((4, 3), layer={2: {"k": 2}}, preprocess={"n_components": 5}, n_iter=1)
PREDICT_SCRIPT = """
import dbnpipe, numpy as np
np.save("probabilities", dbnpipe.load("model").predict_proba(np.load("X.npy")))
"""


@pytest.mark.parametrize("estimator", [*SMALL_ESTIMATORS, WHITENED_DBN])
def test_round_trip_keeps_outputs_and_parameters(estimator, digits, tmp_path):
    X = digits[0] * np.arange(64)
    model = clone(estimator).fit(X, digits[1])
    model.save(tmp_path)
    loaded = load(tmp_path)
    assert_array_equal(compute_outputs(loaded, X), compute_outputs(model, X))
    assert loaded.get_params() == model.get_params()
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize("dtype", [str, object, bool, float])
def test_round_trip_keeps_class_names_and_dtype(digits, tmp_path, dtype):
    classes = ["pair", "impair é"] if dtype in (str, object) else [0, 1]
    X = digits[0]
    model = DBNClassifier((8,), n_iter=1).fit(X, np.array(classes, dtype)[digits[1] % 2])
    model.save(tmp_path)
    assert_array_equal(load(tmp_path).predict(X), model.predict(X), strict=True)


def test_round_trip_keeps_fitted_attribute_added_by_user(digits, tmp_path):
    model = RBM(2, n_iter=0).fit(digits[0])
    model.threshold_ = 0.25
    model.save(tmp_path)
    assert load(tmp_path).threshold_ == 0.25


def test_other_instruction_set_predicts_from_raw_rows(digits, tmp_path, monkeypatch):
    X, y = digits[:2]
    model = DBNClassifier((30,), preprocess={"whiten": "zca"}, n_iter=2, random_state=0).fit(X, y)
    model.save(tmp_path / "model")
    np.save(tmp_path / "X.npy", X)
    monkeypatch.setenv("DBNPIPE_ISA", "baseline")
    subprocess.run([sys.executable, "-c", PREDICT_SCRIPT], cwd=tmp_path, check=True)
    assert_allclose(np.load(tmp_path / "probabilities.npy"), model.predict_proba(X), atol=1e-5)


def test_partial_fit_continues_bitwise_after_loading(digits, tmp_path):
    X = digits[0][:50]
    rbm = RBM(9, optimizer="adamw", random_state=0).partial_fit(X)
    rbm.save(tmp_path)
    assert_array_equal(load(tmp_path).partial_fit(X).components_, rbm.partial_fit(X).components_)


def test_bundle_exposes_companions_until_refit(digits, tmp_path):
    X, y = digits[:2]
    stack = DBN((6,), n_iter=1).fit(X)
    autoencoder = DeepAutoencoder(n_iter=0).fit(X, start=stack)
    classifier = DBNClassifier(n_iter=1).fit(X, y, start=stack)
    ModelBundle(classifier, {"stack": stack, "autoencoder": autoencoder}).save(tmp_path / "first")
    assert not hasattr(classifier, "stack_")

    load(tmp_path / "first").save(tmp_path / "second")
    loaded = load(tmp_path / "second")
    assert_array_equal(loaded.stack_.transform(X), stack.transform(X))
    assert_array_equal(loaded.autoencoder_.reconstruct(X), autoencoder.reconstruct(X))
    assert not hasattr(loaded.fit(X, y, start=stack), "stack_")


def test_saving_replaces_model_and_keeps_other_files(digits, tmp_path):
    (tmp_path / "notes.txt").write_text("user's file")
    RBM(2, n_iter=0).fit(digits[0]).save(tmp_path)
    RBM(3, n_iter=0).fit(digits[0]).save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    assert load(tmp_path).n_components == 3


def test_failed_save_keeps_previous_model(digits, tmp_path, monkeypatch):
    RBM(3, n_iter=0).fit(digits[0]).save(tmp_path)

    def raise_disk_full(*_):
        raise OSError("no space left")

    monkeypatch.setattr(Path, "replace", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        RBM(4, n_iter=0).fit(digits[0]).save(tmp_path)
    assert load(tmp_path).n_components == 3


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda document: document.update(format=99), "upgrade dbnpipe"),
        (lambda document: document["model"].update(type="Popen"), "type 'Popen' is unknown"),
        (lambda document: document["model"].update(node="code"), "damaged"),
        (lambda document: document["model"]["fields"].pop("rng_"), "'rng_' of RBM is missing"),
        (lambda document: document.pop("model"), "damaged"),
        (lambda document: document.update(sha256="../../elsewhere"), "damaged"),
        (lambda document: document.clear(), "no readable dbnpipe model"),
    ],
)
def test_corrupt_document_is_rejected(digits, tmp_path, corrupt, message):
    RBM(2, n_iter=0).fit(digits[0]).save(tmp_path)
    document = json.loads((tmp_path / "model.json").read_text())
    corrupt(document)
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_corrupt_weights_are_rejected(digits, tmp_path):
    RBM(2, n_iter=0).fit(digits[0]).save(tmp_path)
    (weights_path,) = tmp_path.glob("*.safetensors")
    weights_path.write_bytes(weights_path.read_bytes()[:-1] + b"!")
    with pytest.raises(InputError, match="do not match their digest"):
        load(tmp_path)


def test_classifier_with_string_dtype_labels_is_loaded(tmp_path):
    rows = np.eye(4)
    labels = np.array(["a", "b", "a", "b"], np.dtypes.StringDType())
    model = DBNClassifier([2], n_iter=1, random_state=0).fit(rows, labels)
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").predict(rows).tolist() == model.predict(rows).tolist()
