"""The five training methods of EnergyModel, against known densities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp
from threadpoolctl import threadpool_limits

from dbnpipe import EnergyModel, load
from dbnpipe.energies import Gaussian
from dbnpipe.errors import InputError
from tests.support.energy_examples import COVARIANCE, MEAN, create_quadratic_energy

METHODS = ["cd", "pcd", "nce", "score", "denoising"]
RING_CENTER = np.array([100, 0])


def sample_ring(row_count, rng):
    angles = rng.uniform(0, 2 * np.pi, row_count)
    radii = rng.normal(5, 0.5, row_count)
    return np.c_[radii * np.cos(angles), radii * np.sin(angles)] + RING_CENTER


@pytest.mark.parametrize("method", METHODS)
def test_method_recovers_gaussian_within_sampling_error(method, rng):
    row_count = 5000
    x = rng.multivariate_normal(MEAN, COVARIANCE, row_count)
    noise = 0.5 if method == "denoising" else 0.0
    model = EnergyModel(method=method, noise=noise, n_iter=40, learning_rate=0.01, random_state=0)

    energy = model.fit(x, start=Gaussian.of(np.zeros(3), np.eye(3))).energy_

    expected_covariance = COVARIANCE + noise**2 * np.diag(COVARIANCE).mean() * np.eye(3)
    variances = np.diag(expected_covariance)
    assert (np.abs(energy.mean - MEAN) < 4 * np.sqrt(variances / row_count)).all()
    standard_errors = np.sqrt((np.outer(variances, variances) + expected_covariance**2) / row_count)
    assert (np.abs(energy.covariance - expected_covariance) < 4 * standard_errors).all()
    if method == "nce":
        expected_log_z = np.linalg.slogdet(2 * np.pi * COVARIANCE).logabsdet / 2
        assert abs(model.log_partition_ - expected_log_z) < 4 * np.sqrt(1.5 / row_count)
        assert abs(model.log_partition_ - energy.log_partition) < 0.03


@pytest.mark.parametrize("method", METHODS)
def test_method_trains_copy_of_custom_energy_that_cannot_be_saved(method, rng, tmp_path):
    x = rng.normal(MEAN, 1, (1000, 3))
    energy = create_quadratic_energy()
    model = EnergyModel(method=method, n_iter=30, learning_rate=0.05, random_state=0)

    model.fit(x, start=energy)

    assert_allclose(model.energy_.values[0], x.mean(axis=0), atol=0.08)
    assert not energy.values[0].any()
    with pytest.raises(InputError, match="cannot be saved"):
        model.save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_nce_learns_normalized_ring_density_in_raw_units(rng, tmp_path):
    x = sample_ring(3000, rng)
    EnergyModel(layers=(32, 32), n_iter=60, random_state=0).fit(x).save(tmp_path)
    model = load(tmp_path)

    axis, spacing = np.linspace(-12, 12, 121, retstep=True)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2) + RING_CENTER
    log_integral = logsumexp(model.score_samples(grid), b=spacing**2)
    assert abs(log_integral) < 0.05

    entropy = stats.norm(5, 0.5).entropy() + np.log(2 * np.pi * 5)
    assert abs(model.score_samples(sample_ring(3000, rng)).mean() + entropy) < 0.1

    radii = np.linalg.norm(model.sample(500) - RING_CENTER, axis=1)
    assert abs(radii.mean() - 5) < 0.15
    assert radii.std() < 0.7


def test_nce_reports_no_log_partition_when_gaussian_noise_is_separable(digits):
    model = EnergyModel(n_components=None, n_iter=40, random_state=0)
    assert model.fit(digits[0]).log_partition_ is None


@pytest.mark.parametrize("method", METHODS)
def test_training_is_independent_of_thread_count(method, digits):
    x_train, _, x_test, _ = digits
    x_train = x_train[:300]
    model = EnergyModel(method=method, n_iter=1, random_state=0)
    with threadpool_limits(1):
        expected = model.fit(x_train).energy(x_test)
    with threadpool_limits(2):
        assert_array_equal(model.fit(x_train).energy(x_test), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "gausian"}, "did you mean 'gaussian'"),
        ({"method": "denoising", "noise": 0}, "needs a noise"),
        ({"method": "cd", "n_components": 4}, "n_components=4 needs kind='network' and method"),
        ({"precision": "bfloat16"}, "must be float32"),
        ({"kind": "student", "n_experts": 2}, "n_experts=2 is less than the 3 columns"),
        ({"method": "score", "learning_rate": 1e6, "optimizer": "sgd", "n_iter": 20}, "diverged"),
    ],
)
def test_invalid_settings_raise_input_error(settings, message, rng):
    with pytest.raises(InputError, match=message):
        EnergyModel(**settings).fit(rng.normal(size=(50, 3)))
