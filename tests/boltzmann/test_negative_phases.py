"""The gradient of each negative phase, against its exact expectation."""

import itertools
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp, softmax

from dbnpipe.boltzmann.enumeration import compute_exact_phase
from dbnpipe.boltzmann.machine import LayerState
from dbnpipe.boltzmann.mean_field import run_mean_field
from dbnpipe.boltzmann.negative_phase import (
    NEGATIVE_PHASES,
    ContrastiveDivergence,
    ExactGradient,
    FastPCD,
    PseudoLikelihood,
    subtract_statistics,
)
from dbnpipe.boltzmann.pseudo_likelihood import compute_pseudo_likelihood
from dbnpipe.settings import RBMSettings, choices
from tests.support.exact_reference import (
    CHAIN_COUNT,
    PURE_KINDS,
    ExactMachine,
    ExactRBM,
    assert_arrays_close,
    for_all_architectures,
    for_all_kind_pairs,
    for_selected_kind_pairs,
    match_observed,
)
from tests.support.numpy_reference import (
    collect_gradients,
    compute_finite_differences,
    materialize_gradient,
    to_numpy,
)


def create_accurate_phase(method, machine):
    """Create a negative phase with enough chains and sweeps to approach the exact statistics."""
    settings = RBMSettings(k=25, n_temperatures=2, fast_rate=0.1)
    return NEGATIVE_PHASES[method].from_settings(machine, settings, CHAIN_COUNT)


def test_builtin_sampling_methods_equal_registered_classes():
    # Registration extends the imported list, so compare with a fresh copy of the module.
    listed_names = runpy.run_path(choices.__file__)["SAMPLING_METHODS"].names
    registered_names = [
        name for name, cls in NEGATIVE_PHASES.items() if cls.__module__.startswith("dbnpipe.")
    ]
    assert sorted(registered_names) == sorted(listed_names)


@for_all_kind_pairs
def test_exact_rbm_gradient_matches_finite_differences(rng, kinds):
    exact = ExactRBM(rng, *kinds)
    rows = exact.sample_rows(rng, 7)
    log_stds = exact.visible.is_gaussian * rng.uniform(-0.5, 0.5)
    exact.machine.log_stds = log_stds.astype(np.float32)

    def compute_loss(*_):
        gaussian_log_stds = log_stds * exact.visible.is_gaussian
        log_weights = exact.compute_log_weights(rows / np.exp(gaussian_log_stds))
        return exact.compute_log_z() + gaussian_log_stds.sum() - log_weights.mean()

    expected = compute_finite_differences(compute_loss, [*exact.parameters, log_stds])
    actual = collect_gradients(exact.create_objective(ExactGradient()), [rows])
    assert_arrays_close(actual, expected, 2e-4)


@for_all_architectures
def test_exact_statistics_give_likelihood_gradient(rng, architecture):
    exact = ExactMachine(rng, architecture)
    machine = exact.machine
    row = rng.choice(exact.visible_states)
    posterior = softmax(exact.compute_clamped_log_weights(row)).astype(np.float32)
    data = [LayerState(exact.states[:, columns]) for columns in exact.layer_columns]
    factors = subtract_statistics(machine, data, posterior, *compute_exact_phase(machine))
    actual = map(materialize_gradient, machine.convert_gradients(factors))
    expected = exact.differentiate_loss(lambda: -exact.compute_log_likelihood(row))
    exact.assert_gradients_close(actual, expected, 2e-4)


@for_selected_kind_pairs
@pytest.mark.parametrize("method", ["pcd", "fpcd", "tempering"])
def test_converged_chains_give_likelihood_gradient(rng, kinds, method):
    exact = ExactRBM(rng, *kinds)
    rows = exact.sample_rows(rng, 10)  # far fewer than chains: each phase must be a mean
    objective = exact.create_objective(create_accurate_phase(method, exact.machine))
    expected = exact.compute_gradients(rows, exact.compute_marginal())
    assert_arrays_close(collect_gradients(objective, [rows]), expected, 0.04)


@for_all_architectures
@pytest.mark.parametrize("method", ["exact", "pcd"])
def test_gradient_matches_mean_field_bound(rng, architecture, method):
    exact = ExactMachine(rng, architecture)
    rows = rng.choice(exact.visible_states, 5)
    # The bound is stationary in the means, so they can be held constant.
    means = np.hstack([layer.value for layer in run_mean_field(exact.machine, rows)])
    expected = exact.differentiate_loss(
        lambda: exact.compute_log_z() - exact.compute_log_weights(means).mean()
    )
    objective = exact.create_objective(create_accurate_phase(method, exact.machine))
    tolerance = 2e-4 if method == "exact" else 0.02
    exact.assert_gradients_close(collect_gradients(objective, [rows]), expected, tolerance)


def test_fast_weights_update_decay_and_affect_chains(rng):
    exact = ExactRBM(rng, "bernoulli", "spin")
    rows = exact.sample_rows(rng, 10)
    chains = FastPCD.from_settings(exact.machine, RBMSettings(k=25, fast_rate=2), CHAIN_COUNT)
    objective = exact.create_objective(chains)

    first_gradients = collect_gradients(objective, [rows])
    expected = [-2 * gradient for gradient in first_gradients]
    assert_arrays_close(map(to_numpy, chains.fast_machine.parameters), expected, 3e-3)

    second_gradients = collect_gradients(objective, [rows])
    expected = [
        -2 * (0.95 * first + second)
        for first, second in zip(first_gradients, second_gradients, strict=True)
    ]
    assert_arrays_close(map(to_numpy, chains.fast_machine.parameters), expected, 3e-3)

    # Only the negative phase of the second step includes the fast weights.
    positive = exact.compute_statistics(rows, np.full(10, 0.1))
    for parameter, gradient in zip(exact.parameters, first_gradients, strict=True):
        parameter -= 2 * gradient
    negative = exact.compute_statistics(exact.visible.states, exact.compute_marginal())
    expected = [model - data for model, data in zip(negative, positive, strict=True)]
    assert_arrays_close(second_gradients, expected, 0.03)


@for_selected_kind_pairs
@pytest.mark.parametrize("k", [1, 3])
def test_contrastive_divergence_matches_exact_expectation(rng, kinds, k):
    exact = ExactRBM(rng, *kinds)
    row = exact.sample_rows(rng, 1)
    transitions = np.linalg.matrix_power(exact.compute_transition_matrix(), k)
    distribution = match_observed(exact.visible.states, row) @ transitions
    objective = exact.create_objective(ContrastiveDivergence(k))
    actual = collect_gradients(objective, [row.repeat(4 * CHAIN_COUNT, axis=0)])
    assert_arrays_close(actual, exact.compute_gradients(row, distribution), 0.02)


def test_contrastive_divergence_with_visible_means_matches_exact_expectation(rng):
    exact = ExactRBM(rng, "bernoulli", "bernoulli")
    row = np.float32([[1, 0, 1]])
    reconstructions = expit(exact.hidden.states @ exact.weights.T + exact.visible_bias)
    negative, _, _ = exact.compute_statistics(reconstructions, exact.compute_posterior(row)[0])
    positive, _, _ = exact.compute_statistics(row, np.ones(1))
    objective = exact.create_objective(ContrastiveDivergence(1, uses_visible_means=True))
    actual, _, _ = collect_gradients(objective, [row.repeat(4 * CHAIN_COUNT, axis=0)])
    assert_allclose(actual, negative - positive, atol=0.003)


@pytest.mark.parametrize("visible_kind", ["bernoulli", "spin", "categorical", "discrete"])
@pytest.mark.parametrize("hidden_kind", PURE_KINDS)
def test_pseudo_likelihood_and_gradient_match_exact_sums(rng, visible_kind, hidden_kind):
    exact = ExactRBM(rng, visible_kind, hidden_kind)
    rows = exact.sample_rows(rng, 6)
    states = exact.visible.states
    variable_ends = exact.machine.layers[0].variable_ends

    def compute_reference():
        log_weights = exact.compute_log_weights(states)
        results = len(variable_ends) * exact.compute_log_weights(rows)
        for index, row in enumerate(rows):
            for start, end in itertools.pairwise([0, *variable_ends]):
                masked_row = row.copy()
                masked_row[start:end] = np.nan
                results[index] -= logsumexp(log_weights[match_observed(states, masked_row)])
        return results

    assert_allclose(compute_pseudo_likelihood(exact.machine, rows), compute_reference(), atol=1e-4)
    expected = compute_finite_differences(lambda *_: -compute_reference().mean(), exact.parameters)
    actual = collect_gradients(exact.create_objective(PseudoLikelihood()), [rows])
    assert_arrays_close(actual, expected, 2e-4)
