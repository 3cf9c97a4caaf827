"""The measures of samples, and the errors for a failed generative model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.stats import ks_2samp

from dbnpipe import RBM
from dbnpipe.errors import InputError
from dbnpipe.evaluation import sample_quality
from tests.support.cli import enter_working_directory, invoke_cli


def test_marginal_distances_match_scipy_and_total_variation(rng):
    real, generated = rng.integers(0, 9, (200, 2)), rng.integers(2, 12, (150, 2))
    frequencies = [np.bincount(rows[:, 1], minlength=12) / len(rows) for rows in (real, generated)]
    expected = [
        ks_2samp(real[:, 0], generated[:, 0])[0],
        np.abs(np.subtract(*frequencies)).sum() / 2,
    ]
    is_categorical = np.array([False, True])
    assert_allclose(
        sample_quality.compute_marginal_distances(real, generated, is_categorical), expected
    )


def test_covariances_and_distances_match_numpy(rng):
    features = rng.random((50, 4), np.float32)
    actual = sample_quality.compute_pair_covariances(features, np.array([0, 1, 1, 2]))
    expected = np.cov(features.T, bias=True)[[0, 0, 0, 1, 2], [1, 2, 3, 3, 3]]
    assert_allclose(np.sort(actual), np.sort(expected), atol=1e-6)
    distances = sample_quality.compute_nearest_distances(features[:10], features[5:])
    assert_allclose(distances, cdist(features[:10], features[5:]).min(axis=1), atol=1e-6)


def test_detection_sees_lost_dependencies_only(rng):
    x = rng.normal(size=1200)
    real, other = np.split(np.column_stack([x, x > 0, np.full(1200, np.nan)]), 2)
    is_categorical = np.array([False, True, False])
    assert sample_quality.compute_detection_auc(real, other, is_categorical) < 0.56
    assert (
        sample_quality.compute_detection_auc(real, rng.permuted(other, axis=0), is_categorical)
        > 0.7
    )


def test_finite_divergence_raises(rng):
    model = RBM(20, learning_rate=3, n_iter=1, n_chains=10, variance="fixed", random_state=0)
    with pytest.raises(InputError, match=r"diverged: its reconstruction error is"):
        model.fit(rng.normal(size=(100, 10)))


@pytest.mark.usefixtures("skip_figures")
def test_run_fails_if_model_is_worse_than_independent_units(tmp_path, monkeypatch, rng, caplog):
    enter_working_directory(tmp_path, monkeypatch)
    pd.DataFrame(rng.integers(2, size=(300, 12))).add_prefix("x").to_csv("bits.csv", index=False)
    overrides = ["layers=[8]", "n_iter=2", "optimizer=sgd", "learning_rate=100"]
    options = [f"--set=pretrain.{override}" for override in overrides]
    result = invoke_cli("run", "rbm", "--dataset", "bits.csv", *options)
    assert result.exit_code == 1
    assert "below that of independent units" in caplog.text
