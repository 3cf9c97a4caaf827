"""Virtual adversarial training."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from dbnpipe import DBNClassifier
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.network import Network
from dbnpipe.networks.virtual_adversarial import PseudoLabeler, VirtualAdversarialObjective
from tests.support.numpy_reference import (
    collect_gradients,
    compute_finite_differences,
    to_float32,
    to_numpy,
)


def compute_log_probabilities(x, w1, b1, w2, b2):
    return log_softmax(np.tanh(x @ w1 + b1) @ w2 + b2, axis=1)


def rescale_rows(rows, norm):
    return norm * rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("has_unlabeled_rows", [False, True])
def test_gradients_match_finite_differences(has_unlabeled_rows, rng):
    network = Network.create_random([4, 6, 3], ["tanh", "identity"], CounterRNG(0))
    parameters = [to_numpy(parameter) for parameter in network.parameters]
    x = to_float32(rng, 5, 4)
    labels = np.array([2, 0, -1, 1, -1] if has_unlabeled_rows else [2, 0, 0, 1, 2])
    radius = 0.5

    probabilities = np.exp(compute_log_probabilities(x, *parameters))

    def compute_consistency_loss(rows, parameters):
        return -(probabilities * compute_log_probabilities(rows, *parameters)).sum()

    noise = CounterRNG(1).sample_normal(x.shape, 1).astype(float)
    (input_gradient,) = compute_finite_differences(
        lambda rows: compute_consistency_loss(rows, parameters),
        [x + rescale_rows(noise, radius / 4)],
    )
    adversarial_x = x + rescale_rows(input_gradient, radius)

    targets = np.eye(3)[labels]
    adversarial_targets = probabilities
    pseudo_labeler = None
    if has_unlabeled_rows:
        frequencies = np.float32([0.5, 0.3, 0.2])
        pseudo_labeler = PseudoLabeler(frequencies, network.backend)
        is_unlabeled = labels < 0
        means = frequencies + 0.05 * (probabilities[is_unlabeled] - frequencies).sum(axis=0) / 5
        squares = np.square(probabilities[is_unlabeled] * frequencies / means)
        targets[is_unlabeled] = squares / squares.sum(axis=1, keepdims=True)
        adversarial_targets = targets

    def compute_mean_loss(*parameters):
        terms = targets * compute_log_probabilities(x, *parameters)
        terms += adversarial_targets * compute_log_probabilities(adversarial_x, *parameters)
        return -terms.sum() / len(x)

    objective = VirtualAdversarialObjective(
        network, (), CounterRNG(1), None, radius, pseudo_labeler
    )
    gradients = collect_gradients(objective, [x, labels])
    expected_gradients = compute_finite_differences(compute_mean_loss, parameters)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert_allclose(gradient, expected, atol=2e-4)


def test_unlabeled_rows_improve_accuracy(digits):
    x_train, y_train, x_test, y_test = digits

    def compute_mean_accuracy(**settings):
        models = [
            DBNClassifier([100], init="random", n_labels=30, random_state=seed, **settings)
            for seed in range(3)
        ]
        return np.mean([model.fit(x_train, y_train).score(x_test, y_test) for model in models])

    supervised_accuracy = compute_mean_accuracy(n_iter=400)
    assert 0.6 < supervised_accuracy < 0.9  # training on all labels gives 0.97
    accuracy = compute_mean_accuracy(adversarial=0.7, n_iter=40, batch_size=60)
    assert accuracy > supervised_accuracy + 0.03


def test_balanced_labels_do_not_impose_their_frequencies_on_imbalanced_rows(digits):
    x_train, y_train, x_test, _ = digits
    model = DBNClassifier(
        [100], init="random", n_labels=30, adversarial=0.7, n_iter=20, batch_size=60, random_state=0
    )
    predictions = model.fit(x_train, y_train == 3).predict(x_test)
    assert predictions.mean() < 0.35  # aligned with the labels, it would be a half
