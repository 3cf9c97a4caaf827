"""`coefs_` and `intercepts_`, checked by a forward pass in NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.neural_network import MLPClassifier

from dbnpipe import DBN, DBNClassifier
from tests.support.epoch_models import create_case
from tests.support.estimators import compute_outputs

ACTIVATIONS = {
    "identity": lambda z: z,
    "sigmoid": expit,
    "tanh": np.tanh,
    "relu": lambda z: np.maximum(z, 0),
    "softmax": lambda z: softmax(z, axis=1),
}


def run_forward_pass(model, x):
    values = model.compute_network_inputs(x).astype(float)
    layers = zip(model.coefs_, model.intercepts_, model.activations_, strict=True)
    for weights, bias, activation in layers:
        if weights.ndim == 4:  # of 8 x 8 images, with pools of 2 x 2
            patches = sliding_window_view(values.reshape(-1, 8, 8, 1), (3, 3), axis=(1, 2))
            maps = np.einsum("nyxcij,ijcf->nyxf", patches, weights) + bias
            z = maps.reshape(len(x), 3, 2, 3, 2, -1).max(axis=(2, 4)).reshape(len(x), -1)
        else:
            z = values @ weights + bias
        values = ACTIVATIONS[activation](z)
    return values


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("classifier", {}),
        ("classifier", {"frozen": True, "pretrain": {"n_iter": 1, "layers": [4]}}),
        ("classifier", {"init": "random", "filters": (2,), "filter_size": 3, "pool": 2}),
        ("classifier", {"embedding": 2, "ensemble_size": 3}),
        ("regressor", {"preprocess": {"whiten": "pca", "n_components": 5}}),
        ("ensemble", {}),
        ("contrastive", {}),
        ("dbn", {"top": "gaussian"}),
    ],
)
def test_forward_pass_gives_model_outputs(name, changes, digits):
    model, x, y = create_case(name, digits)
    model.set_params(**changes).fit(x, y)
    assert_allclose(run_forward_pass(model, x), compute_outputs(model, x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["autoencoder", "deep_autoencoder"])
def test_forward_pass_gives_scaled_reconstruction(name, digits):
    model, x, _ = create_case(name, digits)
    model.set_params(preprocess={"scale": "range"}).fit(x)
    assert_allclose(x.max() * run_forward_pass(model, x), model.reconstruct(x), atol=1e-4)


@pytest.mark.parametrize("class_count", [2, 3])
def test_weights_can_be_assigned_to_sklearn_mlp(class_count, digits):
    x, y = digits[0][:40], digits[1][:40] % class_count
    model = DBNClassifier((6, 4), init="random", n_iter=2, random_state=0).fit(x, y)
    mlp = MLPClassifier((6, 4), random_state=0).partial_fit(x, y, classes=np.unique(y))
    mlp.coefs_, mlp.intercepts_ = model.coefs_, model.intercepts_
    inputs = model.compute_network_inputs(x)
    assert_allclose(mlp.predict_proba(inputs), model.predict_proba(x), atol=1e-5)
    with pytest.raises(ValueError, match="read-only"):
        model.coefs_[0][:] = 0


def test_attributes_are_absent_without_network(digits):
    assert not hasattr(DBNClassifier(), "coefs_")
    assert not hasattr(DBN((4,), hidden="categorical", n_iter=0).fit(digits[0][:40]), "coefs_")
