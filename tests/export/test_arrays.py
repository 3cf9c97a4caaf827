"""Exported models of arrays and images give the results of the estimators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_digits

from dbnpipe import (
    DBM,
    DBN,
    RBM,
    Autoencoder,
    ContrastiveEncoder,
    ConvolutionalRBM,
    DBNClassifier,
    DBNRegressor,
    DeepAutoencoder,
    ShapeBM,
    Whitener,
)
from tests.support.onnx_runs import assert_export_matches, export_and_run

FAST = {"n_iter": 2, "random_state": 0}
IMAGE = {"preprocess": {"image": [8, 8]}}
COLOR_IMAGE = {"preprocess": {"image": [4, 8, 2]}}


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return X[:200], y[:200]


def generate_measurements(seed, *, is_incomplete=True):
    """Return rows with a large offset, a heavy tail, a constant, a flag and three levels."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 6))
    X[:, 0] += 1.7e9
    X[:, 1] = np.exp(3 * X[:, 1])
    X[:, 2] = 7
    X[:, 3] = X[:, 3] > 0
    X[:, 4] = rng.integers(3, size=200)
    y = X[:, 1] + X[:, 3]
    if is_incomplete:
        X[:, [1, 4]] = np.where(rng.random((200, 2)) < 0.1, np.nan, X[:, [1, 4]])
    return X, y


def generate_unusual_measurements():
    X = generate_measurements(1)[0][:30]
    X[0] = np.nan
    X[1] = 1e12
    X[2] = -1e12
    X[3, 2] = 8
    X[4, 0] = np.nan
    return X


@pytest.mark.parametrize(
    "estimator",
    [
        RBM(8, **FAST),
        RBM(8, dropout=0.3, **FAST),
        RBM(8, doubled="both", **FAST),
        RBM(8, hidden="spin", visible="gaussian", **FAST),
        RBM(8, hidden="rectified", **FAST),
        RBM(7, hidden="categorical", levels=3, **FAST),
        RBM(8, labels=True, **FAST),
        RBM(8, overlap=2, **FAST),
        RBM(8, preprocess={"threshold": 0.4}, **FAST),
        RBM(8, preprocess={"whiten": "zca"}, **FAST),
        DBN((12, 5), labels=True, **FAST),
        DBM((8, 6, 4), pretrain={"n_iter": 1}, **FAST),
        ShapeBM((8, 4), pretrain={"n_iter": 1}, **FAST),
        ConvolutionalRBM(3, filter_size=4, pool=2, **FAST),
        ConvolutionalRBM(3, filter_size=2, pool=2, **COLOR_IMAGE, **FAST),
        ContrastiveEncoder((6,), head=(3,), **FAST),
        DBNClassifier((8,), **FAST),
        DBNClassifier((8,), frozen=True, **FAST),
        DBNClassifier((8, 4), init="dbm", dbm={"n_iter": 1}, pretrain={"n_iter": 1}, **FAST),
        DBNClassifier((8,), init="random", filters=(3, 2), filter_size=2, **IMAGE, **FAST),
        DBNClassifier((8,), init="random", filters=(3,), filter_size=2, **COLOR_IMAGE, **FAST),
    ],
    ids=repr,
)
def test_model_of_images_matches_with_and_without_missing_pixels(estimator, digits):
    X, y = digits
    model = clone(estimator).fit(X, y)
    rows = X[:5].copy()
    assert_export_matches(model, rows)
    rows[1, 20:40] = np.nan
    assert_export_matches(model, rows)


@pytest.mark.parametrize("is_incomplete", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [
        RBM(8, **FAST),
        RBM(8, visible="gaussian", dropout=0.2, **FAST),
        RBM(8, visible={4: "categorical"}, **FAST),
        DBM((8, 4), pretrain={"n_iter": 1}, **FAST),
        DeepAutoencoder((8, 2), **FAST),
        DBNRegressor((8,), **FAST),
        DBNRegressor((8,), frozen=True, **FAST),
        DBNRegressor((8, 4), init="dbm", dbm={"n_iter": 1}, pretrain={"n_iter": 1}, **FAST),
        DBNRegressor((8,), preprocess={"threshold": 0.5}, **FAST),
        DBNRegressor((8,), preprocess={"whiten": "pca", "n_components": 3}, **FAST),
        DBNRegressor((8,), embedding=4, ensemble_size=2, **FAST),
    ],
    ids=repr,
)
def test_model_of_measurements_matches_on_missing_and_extreme_values(estimator, is_incomplete):
    model = clone(estimator).fit(*generate_measurements(0, is_incomplete=is_incomplete))
    assert model.preprocessor_.tails or model.preprocessor_.threshold
    assert_export_matches(model, generate_unusual_measurements())


def test_whitener_keeps_precision_at_large_offset():
    X = np.random.default_rng(0).normal(size=(50, 3)) + 1.7e9
    assert_export_matches(Whitener(2).fit(X), X)


@pytest.mark.parametrize(
    "estimator",
    [
        DeepAutoencoder((8, 2), **FAST),
        Autoencoder(4, preprocess={"whiten": "pca", "n_components": 3}, **FAST),
    ],
    ids=repr,
)
def test_autoencoder_exports_reconstructions_and_scores(estimator):
    model = clone(estimator).fit(generate_measurements(0)[0])
    X = generate_unusual_measurements()
    reconstruction = export_and_run(model, X, "reconstruct")["reconstruction"]
    center = np.nanmedian(X, axis=0)
    assert_allclose(reconstruction - center, model.reconstruct(X) - center, rtol=1e-4, atol=1e-4)
    scores = export_and_run(model, X, "score_samples")["score"]
    assert_allclose(scores, model.score_samples(X), rtol=1e-4, strict=True)


@pytest.mark.parametrize("classes", [[False, True], [3, 2**40], [1.0, 2.0], ["né", "yes"]])
def test_labels_keep_their_type_and_follow_the_threshold(classes, digits):
    X, y = digits
    labels = np.array(classes)[(y > 6).astype(int)]
    model = DBNClassifier((8,), threshold=0.3, **FAST).fit(X, labels)
    assert (model.predict(X) != model.classes_[model.predict_proba(X).argmax(axis=1)]).any()
    assert_export_matches(model, X)
    assert export_and_run(model, X)["label"].tolist()[0] in classes


def test_whitened_photographs(rng):
    images = rng.normal(size=(60, 4, 8, 2)).cumsum(axis=1).cumsum(axis=2)
    X = images.reshape(60, -1)
    model = ConvolutionalRBM(3, filter_size=3, **COLOR_IMAGE, **FAST).fit(X)
    assert model.preprocessor_.whitener
    assert_export_matches(model, X)
