"""Batch normalization of the classifier and the regressor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import log_softmax
from sklearn.base import clone

from dbnpipe import DBNClassifier, DBNRegressor
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.errors import InputError
from dbnpipe.layers.forward_backward import ForwardBackward
from dbnpipe.layers.network import Network
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.batch_norm import fold_batch_norm, insert_batch_norm
from dbnpipe.networks.losses import SoftmaxCrossEntropy
from dbnpipe.networks.virtual_adversarial import VirtualAdversarialObjective
from tests.support.interruption import fit_with_interruption
from tests.support.numpy_reference import (
    compute_finite_differences,
    materialize_gradient,
    to_float32,
    to_numpy,
)


@pytest.fixture
def network(rng):
    network = Network.create_random([4, 6, 5, 3], ["relu", "relu", "identity"], CounterRNG(0))
    for layer in network.layers:
        layer.bias[:] = to_float32(rng, len(layer.bias))
    network.layers[1].coupling.weights.assign(to_float32(rng, 6, 5) * np.float32([0, 1, 1, 1, 1]))
    return network


def create_classifier(**settings):
    defaults = {"init": "random", "batch_norm": True, "n_iter": 8, "random_state": 0}
    return DBNClassifier((48, 24), **defaults | settings)


def test_inserting_and_folding_keep_the_outputs(network, rng):
    x = to_float32(rng, 9, 4)
    normalized = insert_batch_norm(network, to_float32(rng, 20, 4))
    assert_allclose(normalized.forward(x), network.forward(x), atol=1e-5)

    for normalization in normalized.layers[1::2]:
        for parameter in normalization.parameters:
            parameter += rng.random(len(parameter))
    folded = fold_batch_norm(normalized)
    assert folded.sizes == network.sizes
    assert_allclose(folded.forward(x), normalized.forward(x), atol=1e-5)


@pytest.mark.parametrize(("dropout_rate", "noise_std"), [(0, 0), (0.3, 0), (0, 0.5)])
def test_gradients_match_finite_differences(network, rng, dropout_rate, noise_std):
    x = to_float32(rng, 7, 4)
    labels = rng.integers(3, size=len(x))
    normalized = insert_batch_norm(network, x)
    rates = [0, 0, dropout_rate, 0, dropout_rate]
    loss = SoftmaxCrossEntropy()
    objective = Backpropagation(
        "network", normalized, loss, rates, CounterRNG(1), noise_std=noise_std
    )
    pairs = [
        (to_numpy(parameter), materialize_gradient(gradient))
        for parameter, gradient in objective.compute_gradients([x, labels], 1)
    ]
    parameters, gradients = zip(*pairs, strict=True)
    masks = [1, 1]
    if dropout_rate:
        activations = objective.get_forward_backward(len(x)).activations
        masks = [(activations[level] != 0) / (1 - dropout_rate) for level in (2, 4)]

    noise_rng = CounterRNG(1)
    noise_by_size = {size: noise_rng.sample_normal((len(x), size), noise_std) for size in (6, 5)}

    def apply_batch_norm(products, gain, bias):
        scores = (products - products.mean(axis=0)) / np.sqrt(products.var(axis=0) + 1e-4)
        return np.maximum(gain * (scores + noise_by_size[len(gain)]) + bias, 0)

    def compute_loss(rows, weights3, bias3, gain2, bias2, weights2, gain1, bias1, weights1):
        hidden = apply_batch_norm(rows @ weights1, gain1, bias1) * masks[0]
        hidden = apply_batch_norm(hidden @ weights2, gain2, bias2) * masks[1]
        return -log_softmax(hidden @ weights3 + bias3, axis=1)[range(len(rows)), labels].sum()

    passes = ForwardBackward(normalized, len(x), rates, noise_std)
    loss.compute_deltas(passes.forward(x, CounterRNG(1)), labels)
    input_gradient = passes.compute_input_gradient()
    expected_gradients = compute_finite_differences(compute_loss, [to_numpy(x), *parameters])
    for gradient, expected in zip([input_gradient, *gradients], expected_gradients, strict=True):
        assert_allclose(gradient, expected, atol=1e-3)


def test_running_averages_ignore_adversarial_rows(network, rng):
    x = to_float32(rng, 100, 4)
    normalized = insert_batch_norm(network, x)
    expected = normalized.forward(x)
    objective = VirtualAdversarialObjective(normalized, (), CounterRNG(0), None, radius=5.0)
    list(objective.compute_gradients([x, rng.integers(3, size=len(x))], 1))
    assert_allclose(normalized.forward(x), expected, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"adversarial": 0.5, "dropout": 0.1, "input_dropout": 0.1, "noise": 0.2},
        {"filters": (4,), "filter_size": 3, "max_norm": 3.0, "adversarial": 0.5},
        {"init": "stack", "pretrain": {"hidden": "rectified", "n_iter": 2}},
    ],
    ids=str,
)
def test_classifier_is_accurate_and_has_plain_layers(digits, settings):
    x_train, y_train, x_test, y_test = digits
    model = create_classifier(**settings).fit(x_train, y_train)
    assert model.score(x_test, y_test) > 0.94
    assert model.network_.sizes[-3:] == [48, 24, 10]


def test_last_batch_of_one_row_does_no_harm(digits):
    x_train, y_train, x_test, y_test = digits
    model = create_classifier(batch_size=100).fit(x_train[:1001], y_train[:1001])
    assert model.score(x_test, y_test) > 0.94


def test_running_averages_are_valid_after_few_steps(digits):
    x_train, y_train, x_test, y_test = digits
    model = create_classifier(batch_size=400, n_iter=3).fit(x_train, y_train)
    assert model.score(x_test, y_test) > 0.8


def test_sparse_rows_give_the_dense_result(rng):
    x = sparse.random_array((200, 2000), density=0.005, dtype=np.float32, rng=rng).tocsr()
    y = x[:, :1000].sum(axis=1) > x[:, 1000:].sum(axis=1)
    model = create_classifier(n_iter=1, optimizer="sgd", learning_rate=0.01)
    expected = clone(model).fit(x.toarray(), y).predict_proba(x)
    assert_allclose(model.fit(x, y).predict_proba(x), expected, atol=1e-3)


def test_regressor_learns_a_product(rng):
    x = rng.normal(size=(1200, 2))
    y = x.prod(axis=1)
    model = DBNRegressor(**create_classifier(batch_size=100, n_iter=30).get_params(deep=False))
    assert model.fit(x[:1000], y[:1000]).score(x[1000:], y[1000:]) > 0.9


def test_warm_start_continues_from_the_fitted_outputs(digits):
    x_train, y_train, x_test, _ = digits
    model = create_classifier(batch_size=200).fit(x_train, y_train)
    expected = model.predict(x_test)
    model.set_params(warm_start=True, n_iter=1, learning_rate=1e-9).fit(x_train, y_train)
    assert np.mean(model.predict(x_test) == expected) > 0.99


def test_resumed_fit_equals_an_uninterrupted_one(digits, tmp_path):
    x, y, _, _ = digits
    model = create_classifier(n_iter=3, adversarial=0.5, noise=0.2, dropout=0.1)
    resumed = fit_with_interruption(model, tmp_path, x[:200], y[:200])
    assert_array_equal(resumed.predict_proba(x), model.fit(x[:200], y[:200]).predict_proba(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": "tanh"}, "has 'tanh' ones"),
        ({"init": "stack", "pretrain": {"n_iter": 1}}, "has 'sigmoid' ones"),
        ({"batch_norm": False, "noise": 0.1}, "noise needs batch_norm"),
        ({"batch_size": 1}, "batch_size of at least 2"),
        ({"optimizer": "cg"}, "batch_norm"),
    ],
)
def test_unsupported_settings_are_rejected(digits, settings, message):
    x, y, _, _ = digits
    with pytest.raises(InputError, match=message):
        create_classifier(**settings).fit(x[:50], y[:50])
