"""dReLU units, against numerical integration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import kstest

from dbnpipe import DBN, RBM
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.annealing import run_forward_ais
from dbnpipe.boltzmann.enumeration import compute_exact_log_z
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.negative_phase import ExactGradient
from dbnpipe.boltzmann.objective import LikelihoodObjective
from dbnpipe.boltzmann.units import create_units
from dbnpipe.errors import InputError
from dbnpipe.layers.dense import Dense
from dbnpipe.settings import RBMSettings
from tests.support.exact_reference import StateSpace, assert_arrays_close
from tests.support.numpy_reference import collect_gradients, compute_finite_differences, to_float32

STEP = 0.004
GRID = np.arange(-60, 60, STEP) + STEP / 2


def compute_log_densities(preactivations, potential):
    """Return the unnormalized log density on `GRID`, in a new last axis."""
    thresholds, asymmetries = np.reshape(potential, (2, -1, 1))
    energies = np.exp(-2 * asymmetries * np.sign(GRID)) * GRID**2 / 2 + thresholds * np.abs(GRID)
    return preactivations[..., None] * GRID - energies + np.log(STEP)


def test_means_and_log_partitions_match_integration(core, rng):
    preactivations = 4 * to_float32(rng, 5, 19)
    potential = np.float32([*rng.normal(0, 2, 19), *rng.uniform(-0.5, 0.5, 19)])
    means = np.empty_like(preactivations)
    log_partitions = np.empty(5)
    core.sample_double_relu(preactivations, potential, mean=means, log_partitions=log_partitions)
    log_densities = compute_log_densities(preactivations, potential)
    assert_allclose(means, softmax(log_densities, axis=2) @ GRID, atol=2e-4)
    assert_allclose(log_partitions, logsumexp(log_densities, axis=2).sum(axis=1), rtol=2e-5)


@pytest.mark.parametrize(
    ("preactivation", "threshold", "asymmetry"),
    [(0, 0, 0), (0.3, -3, 0.2), (-1, 8, -0.5), (15, 1, 0.3), (-6, -1, -0.4)],
)
def test_samples_follow_conditional_distribution(core, preactivation, threshold, asymmetry):
    preactivations = np.full((4000, 3), preactivation, np.float32)
    samples = np.empty_like(preactivations)
    potential = np.float32([threshold, asymmetry]).repeat(3)
    core.sample_double_relu(preactivations, potential, sample=samples, key=1)
    cdf = softmax(compute_log_densities(preactivations[0], potential)[0]).cumsum()
    assert kstest(samples.ravel(), lambda x: np.interp(x, GRID + STEP / 2, cdf)).pvalue > 1e-3


def test_gradient_and_log_z_match_enumeration(rng):
    states = StateSpace("categorical").states
    layers = [create_units("categorical", [3, 2]), create_units("drelu", [2])]
    machine = Machine(layers, [Dense.from_array(to_float32(rng, 5, 2) / 2)])
    for vector in machine.parameters[1:]:
        vector[:] = to_float32(rng, len(vector)) / 3
    parameters = [machine.couplings[0].to_numpy(), *machine.parameters[1:]]
    parameters = [np.array(values, float) for values in parameters]

    def compute_log_weights(weights, visible_bias, hidden_bias, potential):
        log_densities = compute_log_densities(states @ weights + hidden_bias, potential)
        return states @ visible_bias + logsumexp(log_densities, axis=2).sum(axis=1)

    def compute_loss(*_):
        log_weights = compute_log_weights(*parameters)
        return logsumexp(log_weights) - log_weights[:4].mean()

    log_z = logsumexp(compute_log_weights(*parameters))
    assert compute_exact_log_z(machine) == pytest.approx(log_z, abs=1e-4)
    assert run_forward_ais(machine, 200, 100, CounterRNG(0)).value == pytest.approx(log_z, abs=0.05)
    objective = LikelihoodObjective(machine, ExactGradient(), CounterRNG(0), RBMSettings())
    actual = collect_gradients(objective, [states[:4].astype(np.float32)])
    assert_arrays_close(actual, compute_finite_differences(compute_loss, parameters), 1e-4)


def test_one_unit_learns_two_clusters(rng):
    rows = (rng.random((600, 1)) < 0.5) ^ (rng.random((600, 10)) < 0.05)
    settings = {"method": "exact", "n_iter": 30, "batch_size": 50, "learning_rate": 0.05, "gain": 1}
    drelu = RBM(1, hidden="drelu", optimizer="adamw", random_state=0, **settings).fit(rows)
    assert drelu.machine_.layers[1].potential[0] < 0  # bimodal
    entropy = np.log(2) - 10 * (0.05 * np.log(0.05) + 0.95 * np.log(0.95))
    assert drelu.log_likelihood(rows).mean() == pytest.approx(-entropy, abs=0.15)


def test_lower_layer_is_rejected(rng):
    with pytest.raises(InputError, match="only be the top hidden layer"):
        DBN((3, 2), hidden="drelu").fit(rng.random((10, 4)))
