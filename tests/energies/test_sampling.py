"""The samplers and the effective sample size, against closed-form results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.signal import lfilter

from dbnpipe import EnergyModel
from dbnpipe.energies import Custom, Draws, Gaussian, Product, sample
from tests.support.energy_examples import create_quadratic_energy


def test_hmc_recovers_gaussian_of_deep_learning_tutorials():
    tutorial_rng = np.random.RandomState(123)
    mean = tutorial_rng.rand(5) * 10
    uniforms = tutorial_rng.rand(5, 5)
    covariance = np.where(np.eye(5), 1, (uniforms + uniforms.T) / 2)

    draws = sample(Gaussian.of(mean, covariance), tutorial_rng.randn(3, 5), 1000, warmup=1000)

    assert abs(draws.acceptance - 0.9) < 0.03
    standard_errors = 1 / np.sqrt(draws.effective_size)
    assert (np.abs(draws.values.mean(axis=(0, 1)) - mean) < 4 * standard_errors).all()
    assert_allclose(np.cov(draws.values.reshape(-1, 5).T), covariance, atol=0.15)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize(
    ("sampler", "target_acceptance"), [("metropolis", 0.3), ("langevin", 0.6), ("hmc", 0.9)]
)
def test_sampler_adapts_step_size_and_samples_gamma_density(sampler, target_acceptance, scale):
    energy = Custom(
        energy=lambda x: (x / scale - 4 * np.log(x)).sum(axis=1),
        by_rows=lambda x: 1 / scale - 4 / x,
    )
    start = np.full((2000, 1), 4 * scale)

    draws = sample(energy, start, 30, sampler=sampler, warmup=100, n_leaps=5)

    assert abs(draws.acceptance - target_acceptance) < 0.05
    assert stats.kstest(draws.values[-1, :, 0], stats.gamma(5, scale=scale).cdf).pvalue > 0.001


@pytest.mark.parametrize("chain_count", [1, 150])
@pytest.mark.parametrize("reverse_factors", [False, True])
def test_recorded_trajectory_matches_stepwise_trajectory(chain_count, reverse_factors, rng):
    x = rng.normal(size=(200, 9))
    model = EnergyModel(layers=(20, 7, 5), n_iter=5, learning_rate=0.05, random_state=0).fit(x)
    factors = model.energy_.factors
    energy = Product(factors[::-1] if reverse_factors else factors)

    recorded = sample(energy, x[:chain_count], 2, warmup=0)
    stepwise = sample(Custom(energy, energy.gradient), x[:chain_count], 2, warmup=0)

    assert_allclose(recorded.values, stepwise.values, atol=1e-3)


def test_step_size_adapts_only_during_warmup():
    energy = create_quadratic_energy()
    start = np.zeros((4, 3))
    short_run = sample(energy, start, 2, warmup=20)
    long_run = sample(energy, start, 50, warmup=20)

    assert short_run.step_size == long_run.step_size
    assert short_run.step_size != sample(energy, start, 2, warmup=500).step_size
    assert_array_equal(short_run.values, long_run.values[:2])


@pytest.mark.parametrize("autocorrelation", [0, 0.5, 0.9, -0.3])
def test_effective_size_matches_autoregressive_process(autocorrelation, rng):
    values = lfilter([1], [1, -autocorrelation], rng.normal(size=(4000, 10, 1)), axis=0)
    expected = values.size * (1 - autocorrelation) / (1 + autocorrelation)
    assert_allclose(Draws(values, acceptance=1, step_size=1).effective_size, expected, rtol=0.15)

    separated_chains = values + 100 * np.arange(10)[:, None]
    assert Draws(separated_chains, acceptance=1, step_size=1).effective_size < 11
