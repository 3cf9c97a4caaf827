"""Dropout, centering and the sparsity penalty, against exact gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp, softmax

from dbnpipe import DBM, RBM
from dbnpipe.boltzmann.centering import Centering
from dbnpipe.boltzmann.mean_field import run_mean_field
from dbnpipe.boltzmann.negative_phase import ContrastiveDivergence, ExactGradient
from dbnpipe.settings import RBMSettings
from dbnpipe.training.loop import fit_batch
from dbnpipe.training.optimizer import Optimizer
from tests.support.exact_reference import (
    CHAIN_COUNT,
    ExactMachine,
    ExactRBM,
    assert_arrays_close,
    match_observed,
)
from tests.support.numpy_reference import (
    collect_gradients,
    compute_finite_differences,
    enumerate_binary_states,
    run_optimizer,
    to_numpy,
)


def create_centering(layer_offsets):
    return Centering([np.vstack([offsets, offsets]) for offsets in layer_offsets])


def run_training_step(objective, rows, optimizer_name, learning_rate):
    settings = RBMSettings(optimizer=optimizer_name, learning_rate=learning_rate)
    fit_batch(objective, [rows], settings, Optimizer())


def test_dropout_gradient_is_expectation_over_masks(rng):
    exact = ExactRBM(rng, "bernoulli", "bernoulli")
    exact.machine.keep_probability = 0.7
    row = np.float32([[1, 0, 1]])
    weights = exact.weights.copy()
    expected = np.zeros((3, 3))
    for mask in enumerate_binary_states(3):
        exact.weights = weights * mask
        distribution = match_observed(exact.visible.states, row) @ exact.compute_transition_matrix()
        gradient, _, _ = exact.compute_gradients(row, distribution)
        expected += np.where(mask, 0.7, 0.3).prod() * gradient * mask

    objective = exact.create_objective(ContrastiveDivergence(1))
    actual, _, _ = collect_gradients(objective, [row.repeat(4 * CHAIN_COUNT, axis=0)])
    assert_allclose(actual, expected, atol=0.005)


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw"])
def test_rbm_centering_equals_step_in_centered_parameters(rng, optimizer_name):
    exact = ExactRBM(rng, "bernoulli", "bernoulli")
    rows = exact.sample_rows(rng, 9)
    visible_offsets, hidden_offsets = rng.random((2, 3), np.float32)
    hidden_means = expit(rows @ exact.weights + exact.hidden_bias)
    centered_parameters = [
        exact.weights.copy(),
        exact.visible_bias + exact.weights @ hidden_offsets,
        exact.hidden_bias + visible_offsets @ exact.weights,
    ]

    def set_centered_parameters(weights, visible_bias, hidden_bias):
        exact.weights = weights
        exact.visible_bias = visible_bias - weights @ hidden_offsets
        exact.hidden_bias = hidden_bias - visible_offsets @ weights

    def compute_loss(*parameters):
        set_centered_parameters(*parameters)
        return exact.compute_log_z() - exact.compute_log_weights(rows).mean()

    gradients = compute_finite_differences(compute_loss, centered_parameters)
    updated_parameters = [
        run_optimizer(optimizer_name, parameter, [gradient], 0.1, 0)
        for parameter, gradient in zip(centered_parameters, gradients, strict=True)
    ]
    set_centered_parameters(*updated_parameters)

    centering = create_centering([visible_offsets, hidden_offsets])
    run_training_step(exact.create_objective(ExactGradient(), centering), rows, optimizer_name, 0.1)
    assert_arrays_close(map(to_numpy, exact.machine.parameters), exact.parameters, 1e-4)
    expected_offsets = 0.99 * hidden_offsets + 0.01 * hidden_means.mean(0)
    assert_allclose(centering.offsets[1][0], expected_offsets, atol=1e-6)


@pytest.mark.parametrize("architecture", ["three-hidden", "general", "lateral-deep"])
def test_deep_centering_equals_step_in_centered_parameters(rng, architecture):
    exact = ExactMachine(rng, architecture)
    machine = exact.machine
    rows = rng.choice(exact.visible_states, 5)
    offsets = rng.random(exact.states.shape[1], np.float32)
    means = np.hstack([layer.value for layer in run_mean_field(machine, rows)])

    # The centered biases are the pre-activations at the offsets.
    (preactivations,) = compute_finite_differences(
        lambda states: exact.compute_log_weights(states).sum(), [offsets[None].astype(float)]
    )
    for bias, columns in zip(exact.biases, exact.layer_columns, strict=True):
        bias[:] = preactivations[0, columns]

    def compute_centered_log_weights(states):
        return exact.compute_log_weights(states - offsets.astype(float))

    def compute_loss():
        log_z = logsumexp(compute_centered_log_weights(exact.states))
        return log_z - compute_centered_log_weights(means).mean()

    gradients = exact.differentiate_loss(compute_loss)
    for parameter, gradient in zip(exact.parameters, gradients, strict=True):
        parameter -= 0.5 * gradient
    expected = softmax(compute_centered_log_weights(exact.states))

    centering = create_centering([offsets[columns] for columns in exact.layer_columns])
    run_training_step(exact.create_objective(ExactGradient(), centering), rows, "sgd", 0.5)
    exact.parameters = [to_numpy(parameter) for parameter in machine.parameters]
    assert_allclose(softmax(exact.compute_log_weights()), expected, rtol=2e-3)
    for lateral in filter(None, machine.lateral_weights):
        weights = lateral.to_numpy()
        assert_allclose(weights, weights.T, atol=1e-7)
        assert not weights.diagonal().any()


def test_sparsity_penalty_changes_weight_and_hidden_bias_gradients(rng):
    exact = ExactRBM(rng, "bernoulli", "bernoulli")
    rows = exact.sample_rows(rng, 9)
    deltas = 2 * (expit(rows @ exact.weights + exact.hidden_bias).mean(0) - 0.1)
    expected = exact.compute_gradients(rows, exact.compute_marginal())
    expected[0] += np.outer(rows.mean(0), deltas)
    expected[2] += deltas
    objective = exact.create_objective(ExactGradient(), sparsity=0.1, sparsity_cost=2)
    assert_arrays_close(collect_gradients(objective, [rows]), expected, 1e-5)


@pytest.mark.parametrize(
    "estimator",
    [
        RBM(5, sparsity=0.2, n_chains=7),
        DBM((5, 4), init="random", optimizer="sgd", n_chains=7, weight_decay=0),
    ],
)
def test_centered_bias_gradients_equal_corrected_biases(rng, monkeypatch, estimator):
    rows = rng.random((60, 6), np.float32)
    estimator.set_params(n_iter=4, batch_size=4, learning_rate=0.1, random_state=0)
    expected = list(map(to_numpy, estimator.fit(rows).machine_.parameters))
    monkeypatch.setattr("dbnpipe.boltzmann.objective.MIN_UNITS_PER_BATCH_ROW", 0)
    monkeypatch.setattr(Centering, "correct_biases", None)
    assert_arrays_close(map(to_numpy, estimator.fit(rows).machine_.parameters), expected, 1e-4)
