"""Mean-field inference and its variational bound."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import entr, expit, logsumexp

from dbnpipe.boltzmann.mean_field import compute_free_energy, run_mean_field
from tests.support.exact_reference import ExactMachine, for_all_architectures
from tests.support.numpy_reference import compute_finite_differences


def assert_tight_lower_bound(exact, rows, has_nan, max_gap):
    log_weights = np.array([logsumexp(exact.compute_clamped_log_weights(row)) for row in rows])
    bounds = -compute_free_energy(exact.machine, rows, has_nan=has_nan)
    assert (bounds <= log_weights + 1e-5).all()
    assert (bounds > log_weights - max_gap).all()


@for_all_architectures
@pytest.mark.parametrize("seed", range(5))
def test_variational_bound_never_exceeds_likelihood(architecture, seed):
    rng = np.random.default_rng(seed)
    exact = ExactMachine(rng, architecture)
    rows = rng.choice(exact.visible_states, 8)
    assert_tight_lower_bound(exact, rows, has_nan=False, max_gap=0.3)
    rows[:, -2:] = np.nan
    assert_tight_lower_bound(exact, rows, has_nan=True, max_gap=1)


@pytest.mark.parametrize("architecture", ["two-hidden", "three-hidden", "general", "lateral-deep"])
def test_mean_field_reaches_fixed_point_and_gives_its_bound(rng, architecture):
    exact = ExactMachine(rng, architecture)
    rows = rng.choice(exact.visible_states, 4)
    means = np.hstack([layer.value for layer in run_mean_field(exact.machine, rows)]).astype(float)
    (preactivations,) = compute_finite_differences(
        lambda states: exact.compute_log_weights(states).sum(), [means]
    )
    hidden_columns = slice(rows.shape[1], None)
    hidden_means = means[:, hidden_columns]
    assert_allclose(hidden_means, expit(preactivations[:, hidden_columns]), atol=1e-5)

    entropies = (entr(hidden_means) + entr(1 - hidden_means)).sum(1)
    bounds = exact.compute_log_weights(means) + entropies
    assert_allclose(-compute_free_energy(exact.machine, rows), bounds, atol=1e-4)
