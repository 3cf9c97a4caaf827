"""The default training of `RBM`, and that of the recipe `rbm`, on small data."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from dbnpipe import RBM
from dbnpipe.estimators.auto_defaults import resolve_auto_settings
from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
from dbnpipe.settings import RBMSettings

RECIPE_SETTINGS = {"k": 5, "optimizer": "adamw", "n_iter": "auto", "batch_size": "auto"}


@pytest.mark.parametrize(
    ("as_frame", "settings", "min_correlation"),
    [(False, {}, 0.9), (True, {}, 0.85), (True, RECIPE_SETTINGS | {"n_components": 22}, 0.8)],
)
def test_samples_keep_petal_correlation(as_frame, settings, min_correlation):
    model = RBM(**settings, random_state=0).fit(load_iris(as_frame=as_frame).data)
    samples = np.asarray(model.sample(500))
    assert np.corrcoef(samples.T)[2, 3] > min_correlation


def test_gaussian_units_separate_tight_clusters(rng):
    centers = 10 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    rows = centers[rng.integers(4, size=1000)] + rng.normal(0, 0.5, (1000, 3))
    samples = RBM(random_state=0).fit(rows).sample(400)
    distances = np.linalg.norm(samples[:, None] - centers, axis=2)
    assert (distances.min(axis=1) < 2).mean() > 0.5


@pytest.mark.parametrize(("row_count", "epoch_count"), [(20, 40), (1000, 100), (60_000, 10)])
def test_default_epoch_count_and_optimizer_for_pixels(row_count, epoch_count):
    rows = np.broadcast_to(np.float32(0), (row_count, 784))
    chosen = resolve_auto_settings(RBMSettings(), PreprocessedData(Preprocessor(784), rows, rows))
    assert (chosen["n_iter"], chosen["optimizer"]) == (epoch_count, "sgd")


def test_explicit_learning_rate_and_partial_fit_use_sgd(rng):
    rows = rng.normal(size=(20, 3))
    assert RBM(2, n_iter=1, learning_rate=0.01).fit(rows).chosen_["optimizer"] == "sgd"
    default, sgd = (
        RBM(2, optimizer=name, random_state=0).partial_fit(rows).partial_fit(rows)
        for name in ("auto", "sgd")
    )
    assert np.array_equal(default.components_, sgd.components_)


def test_rows_in_one_bin_get_independent_draws(rng):
    table = pd.DataFrame({"size": rng.normal(size=400), "color": rng.choice(["red", "blue"], 400)})
    model = RBM(4, n_iter=2, random_state=0).fit(table)
    incomplete = table[:200].assign(size=0.1 + 1e-5 * np.arange(200), color=None)
    colors = model.complete(incomplete, draw=True, n_sweeps=10)["color"]
    assert 0.3 < (colors == "red").mean() < 0.7
