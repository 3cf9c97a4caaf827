"""The values and gradients of energies, and the gradient check."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from dbnpipe import RBM, EnergyModel
from dbnpipe.energies import Custom, Gaussian, Neural, Product, StudentT, check_gradients
from dbnpipe.errors import InputError
from tests.support.energy_examples import COVARIANCE, MEAN, create_quadratic_energy


def test_gaussian_matches_scipy_density(rng):
    x = rng.normal(size=(20, 3))
    energy = Gaussian.of(MEAN, COVARIANCE)
    expected = stats.multivariate_normal(MEAN, COVARIANCE).logpdf(x)
    assert_allclose(-energy(x) - energy.log_partition, expected, atol=1e-4)
    assert_allclose(energy.mean, MEAN, atol=1e-5)
    assert_allclose(energy.covariance, COVARIANCE, atol=1e-5)


def test_student_t_matches_scipy_density_up_to_constant(rng):
    x = rng.normal(size=(20, 3))
    energy = StudentT.of(np.eye(3) * np.sqrt(2 / 5), powers=3)  # five degrees of freedom
    assert np.ptp(energy(x) + stats.t(5).logpdf(x).sum(axis=1)) < 1e-5


def test_product_sums_energies(rng):
    x = rng.normal(size=(20, 3))
    gaussian = Gaussian.of(MEAN, COVARIANCE)
    student_t = StudentT.of(np.eye(3))
    assert_allclose(Product([gaussian, student_t])(x), gaussian(x) + student_t(x))


def test_gaussian_rbm_converts_to_its_free_energy(rng):
    x = rng.multivariate_normal(MEAN, COVARIANCE, 300) * [1, 10, 100]
    rbm = RBM(6, random_state=0).fit(x)
    model = EnergyModel(n_iter=0).fit(x, start=rbm)
    assert np.ptp(model.energy(x) - rbm.free_energy(x)) < 1e-3

    binary_rbm = RBM(2, n_iter=0).fit(x > 0)
    with pytest.raises(InputError, match="only an RBM of Gaussian visible"):
        EnergyModel().fit(x > 0, start=binary_rbm)


@pytest.mark.parametrize("kind", ["gaussian", "student", "network", ["student", "network"], "rbm"])
def test_builtin_gradients_match_finite_differences(kind, rng):
    x = rng.standard_t(4, (200, 3))
    model = EnergyModel(kind, layers=(9, 7), n_iter=20, learning_rate=0.03, random_state=0).fit(x)
    errors = check_gradients(model.energy_, x[:30])
    assert len(errors) == 1 + len(model.energy_.parameters)
    assert max(errors.values()) < 0.005


@pytest.mark.parametrize(
    ("energy", "message"),
    [
        (
            create_quadratic_energy(by_rows=lambda x, center: 2 * (x - center)),
            "the rows differs from finite differences by 50%",
        ),
        (create_quadratic_energy(by_rows=lambda x, center: 0 * x), "the rows differs"),
        (
            create_quadratic_energy(by_values=lambda x, weights, center: [weights @ (x - center)]),
            "parameter 0 differs",
        ),
        (
            create_quadratic_energy(by_rows=lambda x, center: x.sum(axis=1)),
            r"by_rows returned shape \(20,\)",
        ),
        (Custom(lambda x, slope: slope * x.sum(axis=1), values=[1]), "by_values must return"),
        (Custom(lambda x: x.sum(axis=1) * np.nan), "not finite"),
    ],
)
def test_fit_rejects_incorrect_custom_energy(energy, message, rng):
    with pytest.raises(InputError, match=message):
        EnergyModel().fit(rng.normal(size=(50, 3)), start=energy)


def test_fit_rejects_energy_with_different_column_count(rng):
    with pytest.raises(ValueError, match="shape"):
        EnergyModel().fit(rng.normal(size=(50, 3)), start=Neural.create_random(2, [4]))


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        (np.eye(3), r"shape \(2, 2\) to match mean, got \(3, 3\)"),
        ([[1, 0.5], [0, 1]], "asymmetric"),
        ([[1, 2], [2, 1]], "eigenvalue -1"),
    ],
)
def test_gaussian_rejects_invalid_covariance(covariance, message):
    with pytest.raises(InputError, match=message):
        Gaussian.of([0, 0], covariance)
