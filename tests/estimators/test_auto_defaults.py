"""The values that estimators choose for "auto" settings, including those of the preprocessing."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dbnpipe import DBN, RBM, DBNClassifier, DBNRegressor


@pytest.mark.parametrize(
    ("estimator_type", "expected_dropout"), [(DBNClassifier, 0.2), (DBNRegressor, 0)]
)
def test_auto_dropout_applies_only_to_classifier(digits, estimator_type, expected_dropout):
    x, y, _, _ = digits
    settings = {"init": "random", "n_iter": 2, "random_state": 0}
    automatic = estimator_type((8,), dropout="auto", **settings).fit(x, y)
    explicit = estimator_type((8,), dropout=expected_dropout, **settings).fit(x, y)
    assert automatic.history_ == explicit.history_


def test_auto_epoch_count_is_lower_for_noisy_labels(rng):
    x_moons, y_moons = make_moons(300, noise=0.1, random_state=0)
    x_noisy = rng.normal(size=(300, 20))
    y_noisy = x_noisy[:, 0] + rng.normal(size=300) > 0
    model = DBNClassifier((32, 16), random_state=0)
    moons_epoch_count = model.fit(x_moons, y_moons).chosen_["n_iter"]
    noisy_epoch_count = model.fit(x_noisy, y_noisy).chosen_["n_iter"]
    assert moons_epoch_count >= 8 * noisy_epoch_count


def test_auto_scaling_handles_columns_of_different_magnitudes():
    x, y = load_wine(return_X_y=True)
    accuracy = cross_val_score(DBNClassifier(n_iter=20, random_state=0), x, y, cv=3).mean()
    baseline = make_pipeline(StandardScaler(), LogisticRegression())
    assert accuracy > cross_val_score(baseline, x, y, cv=3).mean() - 0.03


def test_auto_scaling_rescales_small_column_within_unit_range(rng):
    x = rng.random((300, 3)) * [1, 1e-4, 1]
    y = x[:, 1] > 5e-5
    model = DBNClassifier((32,), random_state=0).fit(x[:200], y[:200])
    assert model.score(x[200:], y[200:]) > 0.9


def test_auto_scaling_preserves_zeros_of_sparse_counts(rng):
    dense_counts = rng.poisson(rng.random(100) * 9, (300, 100)) * (rng.random((300, 100)) < 0.05)
    counts = scipy.sparse.csr_array(dense_counts)
    preprocessor = DBN((2,), n_iter=0).fit(counts).preprocessor_
    expected = dense_counts / dense_counts.max(axis=0).clip(1)
    assert_allclose(preprocessor.scale_rows(counts), expected)


def test_auto_whitening_applies_only_to_complete_low_rank_numbers(rng):
    spectra = rng.normal(size=(200, 5)) * [100, 1, 9, 3, 30] @ rng.normal(size=(5, 80))
    frame = pd.DataFrame(spectra + rng.normal(0, 0.01, spectra.shape)).add_prefix("band")

    def fit_whitener(rows, estimator_type=DBN):
        return estimator_type(n_iter=0).fit(rows).preprocessor_.whitener

    assert fit_whitener(frame).n_components_ == 5
    assert not fit_whitener(frame, RBM)
    assert not fit_whitener(frame.assign(kind=["ant", "bee"] * 100))
    assert not fit_whitener(frame.mask(np.eye(200, 80, dtype=bool)))
    assert not fit_whitener(rng.normal(size=(200, 80)))
