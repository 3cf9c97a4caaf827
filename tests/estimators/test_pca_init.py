"""The initialization of DeepAutoencoder from PCA, and when ``init="auto"`` selects it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from dbnpipe import DBNClassifier, DeepAutoencoder
from dbnpipe.errors import InputError

STANDARDIZE = {"scale": "standard", "whiten": "none"}


@pytest.fixture
def low_rank_rows(rng):
    """Rows near a 6-dimensional subspace, for which PCA is the optimal autoencoder."""
    return rng.normal(size=(300, 6)) @ rng.normal(size=(6, 60)) + rng.normal(5, 0.3, (300, 60))


def reconstruct_with_pca(x_train, x_test, component_count):
    scaler = StandardScaler().fit(x_train)
    pca = PCA(component_count, svd_solver="full").fit(scaler.transform(x_train))
    return scaler.inverse_transform(pca.inverse_transform(pca.transform(scaler.transform(x_test))))


@pytest.mark.parametrize("whiten", ["none", "pca", "zca"])
@pytest.mark.parametrize("layers", [(4,), (32, 4), (32, 5, 8, 4), (9, 4, 7), (300, 150, 4)])
def test_untrained_network_equals_pca(low_rank_rows, layers, whiten):
    x_train, x_test = np.split(low_rank_rows, [200])
    preprocess = STANDARDIZE | {"whiten": whiten}
    model = DeepAutoencoder(layers, init="pca", n_iter=0, preprocess=preprocess).fit(x_train)
    assert model.encoder_.sizes[1:] == list(layers)
    assert_allclose(model.reconstruct(x_test), reconstruct_with_pca(x_train, x_test, 4), atol=2e-3)


def test_latent_size_may_exceed_row_count(low_rank_rows):
    x = low_rank_rows[:10]
    model = DeepAutoencoder((64, 30), init="pca", n_iter=0).fit(x, sample_weight=range(10))
    assert_allclose(model.reconstruct(x[1:]), x[1:], atol=1e-3)  # row 0 has the weight 0


def test_finetuning_improves_on_pca_for_nonlinear_data(digits):
    x_train, _, x_test, _ = digits

    def compute_test_error(epoch_count):
        model = DeepAutoencoder((64, 5), init="pca", n_iter=epoch_count, random_state=0)
        return -model.fit(x_train).score_samples(x_test).mean()

    assert compute_test_error(20) < 0.8 * compute_test_error(0)


# Without validation rows, fit cannot detect that fine-tuning overfits slightly.
@pytest.mark.parametrize(("has_validation", "max_error_ratio"), [(True, 1.01), (False, 1.1)])
def test_auto_init_matches_pca_on_linear_data(low_rank_rows, has_validation, max_error_ratio):
    x_train, x_validation, x_test = np.split(low_rank_rows, [200, 250])

    def fit_autoencoder(init):
        model = DeepAutoencoder((32, 6), init=init, preprocess=STANDARDIZE, random_state=0)
        return model.fit(x_train, validation=x_validation if has_validation else None)

    def compute_test_error(model):
        return np.square(model.reconstruct(x_test) - x_test).mean()

    pca_error = np.square(reconstruct_with_pca(x_train, x_test, 6) - x_test).mean()
    automatic = fit_autoencoder("auto")
    assert automatic.chosen_["init"] == "pca"
    assert compute_test_error(automatic) < max_error_ratio * pca_error
    assert compute_test_error(fit_autoencoder("stack")) > 1.5 * pca_error


def test_auto_init_keeps_stack_with_lower_error(digits):
    x_train, _, x_test, _ = digits
    automatic = DeepAutoencoder((64, 3), init="auto", n_iter=10, random_state=0).fit(x_train)
    unrolled = DeepAutoencoder((64, 3), init="stack", n_iter=10, random_state=0).fit(x_train)
    assert automatic.chosen_["init"] == "stack"
    assert_array_equal(automatic.transform(x_test), unrolled.transform(x_test))


def test_classifier_starts_from_pca_autoencoder(low_rank_rows):
    x = low_rank_rows
    y = x[:, 0] > 5
    model = DBNClassifier(
        (32, 6), init="autoencoder", autoencoder={"init": "pca"}, n_iter=20, random_state=0
    )
    assert model.fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.85


def test_pca_init_rejects_cross_entropy(low_rank_rows):
    with pytest.raises(InputError, match="linear outputs"):
        DeepAutoencoder(init="pca", loss="cross_entropy").fit(low_rank_rows)
