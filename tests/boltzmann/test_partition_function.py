"""The energy, and log Z by enumeration and by AIS, against exact sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.annealing import run_forward_ais, run_reverse_ais, sample_by_annealing
from dbnpipe.boltzmann.enumeration import compute_exact_log_z
from dbnpipe.boltzmann.machine import LayerState
from dbnpipe.boltzmann.mean_field import compute_free_energy
from dbnpipe.errors import InputError
from tests.support.exact_reference import (
    ExactMachine,
    ExactRBM,
    for_all_architectures,
    for_all_kind_pairs,
)


def assert_log_z_estimates(machine, expected, temperature_count, max_tolerance):
    assert compute_exact_log_z(machine) == pytest.approx(expected, abs=1e-4)
    samples = sample_by_annealing(machine, 100, 50, CounterRNG(2))[0].value
    forward = run_forward_ais(machine, 100, temperature_count, CounterRNG(0))
    reverse = run_reverse_ais(machine, samples, temperature_count, CounterRNG(1))
    for estimate in (forward, reverse):
        tolerance = 4 * estimate.error + 0.01
        assert tolerance < max_tolerance
        assert abs(estimate.value - expected) < tolerance


@for_all_architectures
def test_interaction_energy_is_energy_without_bias_terms(rng, architecture):
    exact = ExactMachine(rng, architecture)
    states = rng.choice(exact.states, 20)
    state = [LayerState(states[:, columns]) for columns in exact.layer_columns]
    actual = exact.machine.compute_interaction_energy(state, range(len(state)))
    expected = states @ np.hstack(exact.biases) - exact.compute_log_weights(states)
    assert_allclose(actual, expected, atol=1e-5)


@for_all_kind_pairs
def test_rbm_free_energy_and_log_z_match_exact_sums(rng, kinds):
    exact = ExactRBM(rng, *kinds)
    rows = exact.sample_rows(rng, 100)
    free_energies = compute_free_energy(exact.machine, rows)
    assert_allclose(-free_energies, exact.compute_log_weights(rows), atol=1e-4)
    assert_log_z_estimates(exact.machine, exact.compute_log_z(), 300, max_tolerance=0.1)


@for_all_architectures
def test_log_z_matches_exact_sum(rng, architecture):
    exact = ExactMachine(rng, architecture)
    assert_log_z_estimates(exact.machine, exact.compute_log_z(), 400, max_tolerance=0.12)


def test_exact_log_z_rejects_unnormalizable_gaussian_layers(rng):
    machine = ExactRBM(rng, "gaussian", "gaussian").machine
    machine.couplings[0].weights.assign(np.eye(2, dtype=np.float32) * 1.1)
    with pytest.raises(InputError, match=r"Z is infinite.*got 1\.1"):
        compute_exact_log_z(machine)
