"""DeepAutoencoder: unrolling, reconstruction quality and anomaly scores."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.decomposition import PCA

from dbnpipe import DBN, RBM, DBNClassifier, DeepAutoencoder
from dbnpipe.errors import InputError


def test_unrolling_mirrors_stack_without_modifying_it(digits):
    x = digits[0] / 16
    y = digits[1]
    dbn = DBN((20, 5), layer={2: {"hidden": "gaussian"}}, n_iter=2, random_state=0).fit(x)
    latent = dbn.transform(x)
    expected = latent
    for rbm in reversed(dbn.rbms_):
        expected = expit(expected @ rbm.components_ + rbm.intercept_visible_)
    assert_allclose(DeepAutoencoder(n_iter=0).fit(x, start=dbn).reconstruct(x), expected, atol=1e-5)

    DeepAutoencoder(n_iter=1).fit(x, start=dbn)
    DBNClassifier(n_iter=1).fit(x, y, start=dbn)
    assert_array_equal(dbn.transform(x), latent)


def test_unsupported_start_raises(digits):
    x = digits[0][:20]
    with pytest.raises(InputError, match="start must be a DBN or a DeepAutoencoder, got a RBM"):
        DeepAutoencoder().fit(x, start=RBM(3, n_iter=0).fit(x))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss": "squared", "dropout": 0.02},
        {"init": "random"},
        {"preprocess": {"whiten": "pca", "n_components": 0.95}},
        {"preprocess": {"whiten": "zca", "epsilon": 0.01}},
    ],
)
def test_reconstruction_error_is_lower_than_pca(digits, settings):
    x_train, _, x_test, _ = digits
    model = DeepAutoencoder((128, 6), n_iter=60, random_state=0, **settings).fit(x_train)
    reconstructions = model.inverse_transform(model.transform(x_test))
    pca = PCA(6).fit(x_train)
    pca_error = np.square(pca.inverse_transform(pca.transform(x_test)) - x_test).sum()
    assert np.square(reconstructions - x_test).sum() < 0.9 * pca_error
    assert_array_equal(reconstructions, model.reconstruct(x_test))


def test_score_samples_detects_anomaly_and_skips_missing_values(rng):
    x = rng.normal(size=(600, 2)) @ rng.normal(size=(2, 8)) + rng.normal(0, 0.02, (600, 8))
    x[::9, 0] = np.nan
    x_train = x[:500]
    x_test = x[500:].copy()
    anomaly_index = 7
    x_test[anomaly_index, 1:] = x_test[anomaly_index, :0:-1]

    model = DeepAutoencoder((32, 3), n_iter=60, random_state=0).fit(x_train)
    scores = model.score_samples(x_test)
    assert scores.argmin() == anomaly_index
    scaled_residuals = (model.reconstruct(x_test) - x_test) / np.nanstd(x_train, axis=0)
    assert_allclose(-scores, np.nansum(scaled_residuals**2, axis=1), atol=1e-4)
    assert_array_equal(model.compute_anomaly_scores(x_test), -scores)


def test_missing_ratings_are_not_reconstructed_as_zeros(rng):
    is_positive = rng.random((2000, 1)) < 0.8
    ratings = np.where(rng.random((2000, 8)) < 0.6, np.nan, np.repeat(is_positive, 8, axis=1))
    model = DeepAutoencoder((16, 2), n_iter=10, random_state=0).fit(ratings)
    assert model.reconstruct(ratings)[np.isnan(ratings)].mean() > 0.7  # zeros would give 0.32


def test_nan_in_complete_column_is_mean_imputed_and_infinity_raises(digits):
    x = digits[0] / 16
    model = DeepAutoencoder(n_iter=0).fit(x)
    incomplete = x[:5].copy()
    incomplete[:, 20] = np.nan
    imputed = x[:5].copy()
    imputed[:, 20] = x[:, 20].mean()
    assert_allclose(model.transform(incomplete), model.transform(imputed), atol=1e-5)

    incomplete[0, 3] = np.inf
    for method in (model.transform, model.fit):
        with pytest.raises(InputError, match="column 3 of the input contains inf"):
            method(incomplete)
