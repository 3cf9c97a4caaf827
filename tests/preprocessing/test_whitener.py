import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import fractional_matrix_power
from sklearn.decomposition import PCA

from dbnpipe import Whitener
from dbnpipe.errors import InputError
from dbnpipe.preprocessing import pca


def make_correlated_rows(rng, row_count=300, column_count=8):
    factors = rng.normal(size=(row_count, column_count))
    return factors @ rng.normal(size=(column_count, column_count)) + 5


@pytest.mark.parametrize("shape", [(300, 8), (12, 40)])
@pytest.mark.parametrize("n_components", [3, 0.9])
@pytest.mark.parametrize("whiten", ["none", "pca"])
def test_whitener_matches_sklearn_pca(rng, shape, n_components, whiten):
    X = make_correlated_rows(rng, *shape)
    whitener = Whitener(n_components, whiten=whiten).fit(X)
    reference = PCA(n_components, whiten=whiten == "pca", svd_solver="full").fit(X)
    assert whitener.n_components_ == reference.n_components_
    assert_allclose(
        whitener.explained_variance_ratio_, reference.explained_variance_ratio_, rtol=1e-4
    )
    components = reference.transform(X)
    assert_allclose(whitener.transform(X), components, atol=1e-3)
    assert_allclose(
        whitener.inverse_transform(components), reference.inverse_transform(components), atol=1e-3
    )


@pytest.mark.parametrize("epsilon", [0, 0.5])
def test_zca_multiplies_by_inverse_square_root_of_covariance(rng, epsilon):
    X = make_correlated_rows(rng)
    covariance = np.cov(X.T) + epsilon * np.eye(8)
    expected = (X - X.mean(axis=0)) @ fractional_matrix_power(covariance, -0.5)
    assert_allclose(Whitener(whiten="zca", epsilon=epsilon).fit_transform(X), expected, atol=2e-3)


@given(st.integers(0, 99), st.sampled_from(["none", "pca", "zca"]), st.integers(2, 30))
def test_inverse_transform_restores_training_rows(seed, whiten, row_count):
    X = np.random.default_rng(seed).normal(3, 1, (row_count, 6))
    whitener = Whitener(whiten=whiten).fit(X)
    assert_allclose(whitener.inverse_transform(whitener.transform(X)), X, atol=1e-2)


def test_whitening_is_accurate_for_extreme_scales_and_means(rng):
    X = rng.normal(size=(2000, 3)) * [1e4, 1, 1e-1] + [0, 1e9, 0]
    assert_allclose(np.cov(Whitener().fit_transform(X).T), np.eye(3), atol=1e-3)


def test_constant_and_collinear_columns_give_zero_components(rng):
    X = rng.normal(size=(200, 2))
    X = np.column_stack([X, np.full(200, 0.1), 3 * X[:, 0]])
    whitener = Whitener().fit(X)
    assert_allclose(whitener.transform(X).var(axis=0, ddof=1), [1, 1, 0, 0], atol=1e-4)
    assert (whitener.transform(X + 1)[:, 2:] == 0).all()
    assert (Whitener(0.9).fit_transform(np.full((7, 2), 0.1)) == 0).all()


def test_sparse_input_matches_dense_input(rng):
    X = np.maximum(make_correlated_rows(rng) - 5, 0)
    sparse_result = Whitener(4).fit_transform(scipy.sparse.csr_array(X))
    assert_allclose(sparse_result, Whitener(4).fit_transform(X))


def test_more_components_than_columns_raises(rng):
    with pytest.raises(ValueError, match="n_components is 9, but must be at most 8"):
        Whitener(9).fit(make_correlated_rows(rng))


@pytest.mark.parametrize("shape", [(300, 120), (90, 400)])
def test_subspace_iteration_matches_exact_leading_axes(rng, shape, monkeypatch):
    row_count, column_count = shape
    factors = rng.normal(size=(row_count, 8)) * 2.0 ** np.arange(8)
    X = factors @ rng.normal(size=(8, column_count))
    X += rng.normal(np.arange(column_count) * 100, 0.3, shape)
    monkeypatch.setattr(pca, "MAX_COVARIANCE_WIDTH", 0)
    monkeypatch.setattr(pca, "MAX_SVD_SIZE", 0)
    monkeypatch.delattr(pca, "_decompose_scatter_matrix")  # the exact solvers must not run
    monkeypatch.delattr(pca, "_decompose_by_svd")
    whitener = Whitener(8).fit(X)
    reference = PCA(8, svd_solver="full").fit(X)
    assert_allclose(
        whitener.explained_variance_ratio_, reference.explained_variance_ratio_, rtol=1e-3
    )
    assert_allclose(whitener.components_, reference.components_, atol=1e-4)
    assert_allclose(np.cov(whitener.transform(X).T), np.eye(8), atol=2e-3)


@pytest.mark.parametrize("uses_subspace_iteration", [False, True])
@pytest.mark.parametrize("scale", [1e18, 1e37])
def test_overflowing_column_is_named(scale, uses_subspace_iteration, monkeypatch):
    if uses_subspace_iteration:
        monkeypatch.setattr("dbnpipe.preprocessing.pca.MAX_COVARIANCE_WIDTH", 0)
        monkeypatch.setattr("dbnpipe.preprocessing.pca.MAX_SVD_SIZE", 0)
    rows = np.random.default_rng(0).normal(size=(1000, 30))
    rows[:, 7] *= scale
    with pytest.raises(InputError, match="column 7 of the input is too large for PCA"):
        Whitener(2).fit(rows)
