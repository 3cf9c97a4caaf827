"""Gibbs sampling, annealing and parallel tempering, against exact distributions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe.backend import cpu_loop
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann import gibbs
from dbnpipe.boltzmann.annealing import sample_by_annealing
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerState, Machine
from dbnpipe.boltzmann.negative_phase import ContrastiveDivergence, ParallelTempering, Persistent
from dbnpipe.boltzmann.units import Bernoulli
from dbnpipe.layers.dense import Dense
from dbnpipe.settings import RBMSettings
from tests.support.exact_reference import (
    CHAIN_COUNT,
    ExactMachine,
    ExactRBM,
    create_random_machine,
    for_all_architectures,
    for_all_kind_pairs,
)
from tests.support.numpy_reference import enumerate_binary_states, joint_distribution


def create_tempering(machine, temperature_count, chain_count):
    settings = RBMSettings(k=1, n_temperatures=temperature_count)
    return ParallelTempering.from_settings(machine, settings, chain_count)


def advance_chains(chains, machine, step_count, sampling_rng):
    """Return the samples of the last step."""
    for _ in range(step_count):
        samples = chains.draw(machine, (), (), sampling_rng)
    return samples


@for_all_kind_pairs
def test_gibbs_and_annealing_sample_rbm_marginals(rng, kinds):
    exact = ExactRBM(rng, *kinds)
    gibbs_state = exact.machine.create_state(CHAIN_COUNT)
    run_gibbs_sweeps(exact.machine, gibbs_state, gibbs_state, CounterRNG(0), 15)
    annealed_state = sample_by_annealing(exact.machine, CHAIN_COUNT, 24, CounterRNG(1))

    visible_marginal = exact.compute_marginal()
    hidden_marginal = visible_marginal @ exact.compute_posterior(exact.visible.states)
    for visible, hidden in (gibbs_state, annealed_state):
        exact.visible.assert_distribution(visible.value, visible_marginal)
        exact.hidden.assert_distribution(hidden.value, hidden_marginal)


@for_all_architectures
def test_samplers_match_joint_distribution(rng, architecture):
    exact = ExactMachine(rng, architecture)
    machine = exact.machine
    sampling_rng = CounterRNG(0)

    state = machine.create_state(CHAIN_COUNT)
    run_gibbs_sweeps(machine, state, state, sampling_rng, 30)
    exact.assert_distribution(state)

    exact.assert_distribution(sample_by_annealing(machine, CHAIN_COUNT, 40, sampling_rng))

    chains = create_tempering(machine, 3, CHAIN_COUNT // 4)
    advance_chains(chains, machine, 25, sampling_rng)
    model_rows = chains.chain_indices[0].astype(int)
    exact.assert_distribution([LayerState(layer.value[model_rows]) for layer in chains.state])

    # One sweep leaves the stationary distribution invariant.
    exact.assert_distribution(ContrastiveDivergence(1).draw(machine, state, (), sampling_rng))


@for_all_kind_pairs
def test_tempering_samples_rbm_marginal_at_beta_one(rng, kinds):
    exact = ExactRBM(rng, *kinds)
    chains = create_tempering(exact.machine, 4, 5000)
    visible, _ = advance_chains(chains, exact.machine, 25, CounterRNG(0))
    exact.visible.assert_distribution(visible.value, exact.compute_marginal())
    assert (chains.swap_rates > 0.3).all()
    assert (chains.swap_rates < 1).all()


def test_tempering_mixes_between_modes_where_pcd_does_not():
    weights = np.full((8, 8), 2.5, np.float32)
    layers = [Bernoulli(np.full(8, bias, np.float32)) for bias in (-9.9, -10)]
    machine = Machine(layers, [Dense.from_array(weights)], np.full(8, 0.5, np.float32))
    marginal = joint_distribution(weights, layers[0].bias, layers[1].bias).sum(1)
    expected_mean = marginal @ enumerate_binary_states(8).mean(1)
    sampling_rng = CounterRNG(0)

    visible, _ = advance_chains(create_tempering(machine, 10, 1000), machine, 300, sampling_rng)
    assert visible.value.mean() == pytest.approx(expected_mean, abs=0.05)

    plain_chains = Persistent(1, machine.create_state(1000))
    visible, _ = advance_chains(plain_chains, machine, 300, sampling_rng)
    assert visible.value.mean() < 0.05


@for_all_architectures
def test_multiple_sweeps_equal_repeated_single_sweeps(rng, architecture):
    """Only a call with multiple sweeps uses incremental multiplications and graphs."""
    machine = create_random_machine(rng, architecture)
    actual = machine.create_state(50)
    run_gibbs_sweeps(machine, actual, actual, CounterRNG(0), 70)

    expected = machine.create_state(50)
    sampling_rng = CounterRNG(0)
    for _ in range(70):
        run_gibbs_sweeps(machine, expected, expected, sampling_rng)

    for actual_layer, expected_layer in zip(actual, expected, strict=True):
        assert_array_equal(actual_layer.value, expected_layer.value)
        assert_allclose(actual_layer.mean_or_sample, expected_layer.mean_or_sample, atol=1e-5)


@pytest.mark.parametrize("hidden_layer_count", [1, 2])
@pytest.mark.parametrize("is_in_place", [True, False])
@pytest.mark.parametrize("sweep_count", [2, 70])
def test_recorded_sweeps_equal_direct_sweeps_bitwise(
    rng, monkeypatch, hidden_layer_count, is_in_place, sweep_count
):
    if hidden_layer_count == 1:
        machine = ExactRBM(rng, "bernoulli", "spin").machine
    else:
        machine = create_random_machine(rng, "two-hidden")

    def sample_chains():
        sampling_rng = CounterRNG(3, counter=5)
        start = machine.create_state(50)
        run_gibbs_sweeps(machine, start, start, sampling_rng)
        state = start if is_in_place else machine.create_state(50)
        run_gibbs_sweeps(machine, start, state, sampling_rng, sweep_count)
        assert sampling_rng.counter == 5 + (1 + sweep_count) * len(machine.layers)
        return np.hstack([array for layer in state for array in layer if array is not None])

    monkeypatch.setattr(cpu_loop, "MIN_RECORDED_ITERATIONS", 0)
    recorded = sample_chains()
    monkeypatch.setattr(gibbs, "MIN_SWEEPS_FOR_LOOP", math.inf)
    assert_array_equal(recorded, sample_chains())
