"""Imputation and training with missing visible states, against exact conditional distributions."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.imputation import estimate_missing_means, sample_missing
from dbnpipe.boltzmann.mean_field import compute_free_energy
from dbnpipe.boltzmann.negative_phase import ExactGradient
from tests.support.exact_reference import (
    CHAIN_COUNT,
    GRID_STEP,
    ExactMachine,
    ExactRBM,
    assert_arrays_close,
    for_all_architectures,
    for_selected_kind_pairs,
    match_observed,
)
from tests.support.numpy_reference import collect_gradients


def sample_incomplete_row(exact, rng):
    """Return a row with only its first variable observed, and p(v | that variable)."""
    row = exact.sample_rows(rng, 1)
    row[:, exact.machine.layers[0].variable_ends[0] :] = np.nan
    probabilities = exact.compute_marginal() * match_observed(exact.visible.states, row)
    return row, probabilities / probabilities.sum()


@for_selected_kind_pairs
def test_clamped_rbm_chains_match_conditional_means(rng, kinds):
    exact = ExactRBM(rng, *kinds)
    row, conditional = sample_incomplete_row(exact, rng)
    expected_means = conditional @ exact.visible.states

    samples = np.vstack(
        [sample_missing(exact.machine, row, 20, CounterRNG(seed))[0].value for seed in range(1500)]
    )
    is_observed = ~np.isnan(row[0])
    assert (samples[:, is_observed] == row[:, is_observed]).all()
    standard_error = samples.std(0).max() / np.sqrt(len(samples))
    assert_allclose(samples.mean(0), expected_means, atol=4 * standard_error)

    means = estimate_missing_means(exact.machine, row, 20_000, CounterRNG(0))
    assert_allclose(means[0], expected_means, atol=0.05)


@for_all_architectures
def test_imputed_means_match_conditional_means(rng, architecture):
    exact = ExactMachine(rng, architecture)
    row = rng.choice(exact.visible_states, 1)
    row[:, 1:] = np.nan
    means = estimate_missing_means(exact.machine, row, 6000, CounterRNG(0))
    conditional = softmax(exact.compute_clamped_log_weights(row))
    assert_allclose(means[0], conditional @ exact.visible_states, atol=0.06)


@for_selected_kind_pairs
def test_gradient_and_free_energy_marginalize_missing_values(rng, kinds):
    exact = ExactRBM(rng, *kinds)
    machine = exact.machine
    states = exact.visible.states
    row, conditional = sample_incomplete_row(exact, rng)

    objective = exact.create_objective(ExactGradient(), k=20)
    actual = collect_gradients(objective, [row.repeat(CHAIN_COUNT, axis=0)])
    expected = exact.compute_statistics(states, exact.compute_marginal() - conditional)
    assert_arrays_close(actual, expected, 0.03)

    log_weight = logsumexp(exact.compute_log_weights(states)[match_observed(states, row)])
    log_weight += np.log(GRID_STEP) * (exact.visible.is_gaussian & np.isnan(row)).sum()
    (bound,) = -compute_free_energy(machine, row, has_nan=True)
    assert log_weight - 1 < bound <= log_weight + 1e-5

    complete_rows = exact.sample_rows(rng, 5)
    assert_allclose(
        compute_free_energy(machine, complete_rows, has_nan=True),
        compute_free_energy(machine, complete_rows),
        rtol=1e-5,
    )
