"""Trajectory tempering, the particle filter, adiabatic PCD and collapsed sampling."""

from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from dbnpipe import DBM, RBM
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.adiabatic import PosteriorChains
from dbnpipe.boltzmann.annealing import create_independent_machine, sample_by_annealing
from dbnpipe.boltzmann.imputation import estimate_means_by_collapsed_sampling
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.negative_phase import ParticleFilter, TrajectoryTempering
from dbnpipe.boltzmann.temperature import apply_temperature
from dbnpipe.boltzmann.trajectory import TrajectorySampler
from dbnpipe.boltzmann.units import Bernoulli, Composite, create_units
from dbnpipe.boltzmann.units.contract import check_unit_contract
from dbnpipe.errors import InputError
from dbnpipe.layers.dense import Dense
from dbnpipe.settings import RBMSettings
from tests.support.exact_reference import (
    ExactRBM,
    assert_arrays_close,
    for_selected_kind_pairs,
    match_observed,
)
from tests.support.generative_examples import sample_clusters
from tests.support.numpy_reference import collect_gradients, to_float32


@for_selected_kind_pairs
def test_trajectory_sampler_matches_enumeration(rng, kinds):
    exact = ExactRBM(rng, *kinds)
    halfway = deepcopy(exact.machine)
    halfway.couplings[0].weights.assign(np.float32(exact.weights / 2))
    trajectory = [create_independent_machine(exact.machine), halfway, exact.machine]
    samples = TrajectorySampler(trajectory, CounterRNG(0)).draw_visible(2000, 200)
    exact.visible.assert_distribution(samples, exact.compute_marginal())
    log_z, error = TrajectorySampler(trajectory, CounterRNG(1)).estimate_log_z(60)
    assert error < 0.05
    assert log_z == pytest.approx(exact.compute_log_z(), abs=4 * error)


def test_trajectory_gradient_matches_enumeration(rng):
    exact = ExactRBM(rng, "discrete", "bernoulli")
    rows = exact.sample_rows(rng, 7)
    phase = TrajectoryTempering.from_settings(exact.machine, RBMSettings(), 200)
    objective = exact.create_objective(phase)
    steps = [collect_gradients(objective, [rows]) for _ in range(150)]
    means = [np.mean(gradients, axis=0) for gradients in zip(*steps, strict=True)]
    assert_arrays_close(means, exact.compute_gradients(rows, exact.compute_marginal()), 0.02)


def test_particle_weights_follow_changed_parameters_without_sweep(rng):
    exact = ExactRBM(rng, "discrete", "bernoulli")
    rows = exact.sample_rows(rng, 7)
    phase = ParticleFilter.from_settings(exact.machine, RBMSettings(k=20), 40_000)
    objective = exact.create_objective(phase)
    before = collect_gradients(objective, [rows])
    particles = phase.state[0].value.copy()
    exact.visible_bias[0] += 0.4
    exact.machine.layers[0].bias[0] += 0.4
    after = collect_gradients(objective, [rows])
    assert (phase.state[0].value == particles).all()
    assert abs(after[1][0] - before[1][0]) > 0.05
    assert_arrays_close(after, exact.compute_gradients(rows, exact.compute_marginal()), 0.012)

    exact.machine.layers[0].bias[0] += 3  # the effective number of particles falls
    collect_gradients(objective, [rows])
    assert (phase.state[0].value != particles).any()


def test_fresh_trajectory_samples_keep_cluster_proportions(rng):
    rows, centers = sample_clusters(rng, 600)
    model = RBM(12, method="trajectory", batch_size=200, n_iter=60, random_state=0).fit(rows)
    expected = np.bincount(((2 * rows - 1) @ centers.T).argmax(axis=1)) / len(rows)
    samples = model.sample(2000, start="fresh", n_sweeps=100)
    assert_allclose(
        np.bincount(((2 * samples - 1) @ centers.T).argmax(axis=1)) / 2000, expected, atol=0.05
    )
    log_z = model.log_partition(method="trajectory", n_temperatures=60)
    exact_log_z = model.log_partition(method="exact").value
    assert_allclose([log_z.forward, log_z.reverse], exact_log_z, atol=0.2)


@pytest.mark.parametrize("has_nan", [False, True])
def test_adiabatic_chains_reach_exact_posterior(rng, has_nan):
    layers = [create_units("bernoulli", [size]) for size in (3, 2, 2)]
    weights = [1.5 * to_float32(rng, 3, 2), 1.5 * to_float32(rng, 2, 2)]
    machine = Machine(layers, list(map(Dense.from_array, weights)))
    row = np.float32([1, 0, np.nan if has_nan else 1])
    states = (np.arange(128)[:, None] >> np.arange(7)) & 1
    states = states[match_observed(states[:, :3], row)]
    visible, lower, upper = np.hsplit(states, [3, 5])
    log_weights = (visible @ weights[0] * lower).sum(axis=1) + (lower @ weights[1] * upper).sum(1)

    chains = PosteriorChains(machine, 20_000, sweep_count=2)
    counter_rng = CounterRNG(0)
    for _ in range(8):
        indices = rng.permutation(20_000)
        state = chains.advance_chains(
            machine, np.tile(row, (20_000, 1)), indices, counter_rng, has_nan=has_nan
        )
    actual = state[1].mean_or_sample.T @ state[2].mean_or_sample / 20_000
    assert_allclose(actual, lower.T * softmax(log_weights) @ upper, atol=0.012)


def test_adiabatic_dbm_learns_clusters(rng):
    rows, _ = sample_clusters(rng, 300)
    model = DBM((6, 3), init="random", data_phase="adiabatic", n_iter=20, learning_rate=0.03)
    gains = model.fit(rows).log_likelihood(rows) - model.compute_independent_log_likelihood(rows)
    assert gains.mean() > 5


def test_collapsed_means_match_enumeration(rng):
    exact = ExactRBM(rng, "categorical", "bernoulli")
    rows = np.float32([[np.nan] * 3 + [0, 1], [np.nan] * 5])
    means = estimate_means_by_collapsed_sampling(exact.machine, rows, 30_000, CounterRNG(0))
    for row, actual in zip(rows, means, strict=True):
        weights = exact.compute_marginal() * match_observed(exact.visible.states, row)
        assert_allclose(actual, weights @ exact.visible.states / weights.sum(), atol=0.01)


@for_selected_kind_pairs
def test_temperature_divides_energy(rng, kinds):
    exact = ExactRBM(rng, *kinds)
    tempered = apply_temperature(exact.machine, 0.6)
    samples = tempered.unstandardize(
        sample_by_annealing(tempered, 8000, 40, CounterRNG(0))[0].value
    )
    log_joint = exact.compute_log_joint(exact.visible.states)
    exact.visible.assert_distribution(samples, softmax(log_joint / 0.6).sum(axis=1))


@pytest.mark.parametrize("method", ["draw", "log_partition"])
def test_unit_type_that_ignores_conditioning_is_rejected(method):
    class Careless(Bernoulli, Composite):
        def draw(self, preactivations, mean, sample=None, key=0, conditioning=None):
            conditioning = None if method == "draw" else conditioning
            super().draw(preactivations, mean, sample, key, conditioning)

        def log_partition(self, preactivations, conditioning=None):
            return super().log_partition(preactivations)

    with pytest.raises(InputError, match=f"Careless.{method} does not apply conditioning.betas"):
        check_unit_contract(Careless, [4])
