"""Log-likelihoods and partition functions, against enumeration and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning

from dbnpipe import DBN, RBM
from dbnpipe.boltzmann.annealing import run_forward_ais
from dbnpipe.errors import InputError
from tests.support.generative_examples import (
    GENERATIVE_SETTINGS,
    PAIRED_STATES,
    compute_joint_distribution,
    sample_paired_bits,
)
from tests.support.numpy_reference import fit_to_distribution


def test_gaussian_density_is_in_raw_units(rng):
    x = rng.normal([100, -2, 5], [30, 0.01, 1], (4000, 3))
    x[:, 2] = 7
    min_std = 0.1  # the lower limit, which the constant column reaches
    rbm = RBM(4, visible="gaussian", n_iter=10, random_state=0).fit(x)
    expected = norm([100, -2, 7], [30, 0.01, min_std]).logpdf(x).sum(1).mean()
    assert rbm.log_likelihood(x).mean() == pytest.approx(expected, abs=0.1)
    assert rbm.deviations_.min() == pytest.approx(min_std, rel=0.01)


def test_ais_matches_exact_log_z_or_warns(digits):
    x = digits[0] > 7
    rbm = RBM(16, n_iter=30, random_state=0, **GENERATIVE_SETTINGS).fit(x)
    exact_log_z = rbm.log_partition().forward
    estimate = rbm.log_partition(x, method="ais", n_temperatures=2000)
    assert abs(estimate.forward - exact_log_z) < 4 * estimate.forward_error < 0.2
    assert abs(estimate.reverse - exact_log_z) < 4 * estimate.reverse_error + 0.1

    rbm.components_ = 4 * rbm.components_
    with pytest.warns(ConvergenceWarning, match="do not mix"):
        rbm.log_partition(x, method="ais", n_temperatures=5)


def test_default_ais_stops_early_only_if_precise(digits, monkeypatch):
    x = digits[0] > 7
    rbm = RBM(16, n_iter=1, random_state=0, **GENERATIVE_SETTINGS).fit(x)
    temperature_counts = []

    def run_recorded_ais(machine, run_count, temperature_count, rng):
        temperature_counts.append(temperature_count)
        return run_forward_ais(machine, run_count, min(temperature_count, 1000), rng)

    monkeypatch.setattr("dbnpipe.stack.log_partition.run_forward_ais", run_recorded_ais)
    estimate = rbm.log_partition(x, method="ais")
    assert temperature_counts == [1000]
    assert estimate.forward == pytest.approx(rbm.log_partition().forward, abs=0.075)

    rbm.components_ = np.random.default_rng(0).normal(0, 0.5, rbm.components_.shape)
    rbm.log_partition(x, method="ais", n_runs=10)
    assert temperature_counts[-1] > 1000


def test_row_results_are_independent_of_batch(digits):
    x = digits[0][:70].astype(float)
    dbn = DBN((12, 6), n_iter=2, random_state=0).fit(x)
    incomplete = np.where(np.eye(70, 64) + np.eye(70, 64, 9), np.nan, x)
    indices = [40, 3]
    for method, rows in [
        (dbn.log_likelihood, incomplete),
        (dbn.transform, incomplete),
        (dbn.complete, incomplete),
        (dbn.rbms_[0].pseudo_likelihood, x),
    ]:
        assert_allclose(method(rows[indices]), method(rows)[indices], rtol=1e-5)


def test_dbn_samples_and_variational_bound_match_enumeration(rng):
    settings = GENERATIVE_SETTINGS | {"method": "pcd", "learning_rate": 0.05, "n_iter": 10}
    dbn = DBN((5, 3), random_state=0, **settings).fit(sample_paired_bits(rng, 2000))
    lower_joint, upper_joint = map(compute_joint_distribution, dbn.rbms_)
    joint = lower_joint / lower_joint.sum(0) * upper_joint.sum(1)  # p(v | h) p(h)
    marginal = joint.sum(1)
    assert fit_to_distribution(dbn.sample(30_000, n_sweeps=60), marginal / marginal.sum()) > 1e-3

    posterior = lower_joint / lower_joint.sum(1, keepdims=True)  # q(h | v)
    bound = (posterior * np.log(joint / posterior)).sum(1)
    assert (bound < np.log(marginal)).all()
    estimates = []
    for seed in range(40):
        dbn.rbms_[-1].rng_.seed = seed
        estimates.append(dbn.log_likelihood(PAIRED_STATES))
    standard_error = np.std(estimates, axis=0).max() / 6
    assert_allclose(np.mean(estimates, axis=0), bound, atol=4.5 * standard_error)


@pytest.mark.parametrize(
    ("settings", "method_name", "message"),
    [
        ({"hidden": "rectified"}, "log_likelihood", "rectified units have no energy"),
        ({"dropout": 0.5}, "log_likelihood", "with dropout"),
        ({"visible": "gaussian"}, "pseudo_likelihood", "needs discrete visible units"),
    ],
)
def test_undefined_likelihood_raises_with_reason(digits, settings, method_name, message):
    x_train, _, x_test, _ = digits
    rbm = RBM(4, n_iter=1, **settings).fit(x_train)
    with pytest.raises(InputError, match=message):
        getattr(rbm, method_name)(x_test)
