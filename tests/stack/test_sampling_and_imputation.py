"""`sample` and `complete`, for images and for tables with mixed column types."""

from copy import deepcopy

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe import DBN, RBM, DeepAutoencoder
from dbnpipe.errors import InputError
from tests.support.generative_examples import GENERATIVE_SETTINGS

TABLE_CONVERTERS = {
    "pandas": lambda frame: frame,
    "categories": lambda frame: frame.astype({"job": "category"}),
    "polars": pl.from_pandas,
    "records": lambda frame: frame.astype(object).where(frame.notna(), None).to_dict("records"),
    "objects": lambda frame: frame.drop(columns="note").to_numpy(),
}


@pytest.fixture(scope="module")
def people():
    """A category, with a number and a flag that depend on it, and an independent date."""
    rng = np.random.default_rng(0)
    job = rng.integers(3, size=900)
    return pd.DataFrame(
        {
            "job": np.array(["baker", "pilot", "poet"])[job],
            "pay": (np.array([3000, 9000, 1000])[job] + 300 * rng.normal(size=900)).round(2),
            "flies": ((job == 1) ^ (rng.random(900) < 0.02)).astype(int),
            "since": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=900), "D"),
        }
    )


@pytest.fixture(scope="module")
def people_rbm(people):
    """An RBM that was trained on `people` with a fifth of the cells missing."""
    incomplete = people.mask(np.random.default_rng(1).random(people.shape) < 0.2)
    settings = GENERATIVE_SETTINGS | {"learning_rate": 0.005}
    return RBM(100, n_iter=100, random_state=0, **settings).fit(incomplete)


def test_table_samples_have_source_types_and_units(people, people_rbm):
    segments = people_rbm.machine_.layers[0].iterate_segments()
    unit_kinds = [type(units).__name__ for _, units in segments]
    assert unit_kinds == ["Bernoulli", "Categorical"]

    samples = people_rbm.sample(600).dropna()
    assert set(samples.flies) == {0, 1}
    assert (samples.pay == samples.pay.round(2)).all()
    assert samples.since.between(people.since.min(), people.since.max()).all()
    expected_pay = people.groupby("job").pay.median()
    assert_allclose(samples.groupby("job").pay.median(), expected_pay, atol=900)
    assert samples.job.value_counts(normalize=True).min() > 0.15


def test_samples_match_data_variance_after_training_on_means(rng):
    x = rng.normal(size=(400, 2)) @ rng.normal(size=(2, 6)) + rng.normal(0, 0.3, (400, 6))
    dbn = DBN((64,), optimizer="adamw", n_iter=150, random_state=0).fit(x)
    std_ratios = dbn.sample(500, n_sweeps=200).std(0) / x.std(0)
    assert abs(np.median(std_ratios) - 1) < 0.2


@pytest.mark.parametrize("table_format", TABLE_CONVERTERS)
def test_complete_changes_only_missing_cells(people, people_rbm, table_format):
    incomplete = people[:200].assign(note="kept").set_axis(range(200, 0, -1))
    incomplete.iloc[:100, 0] = None
    incomplete.iloc[100:, 1] = np.nan
    incomplete.iloc[::2, 3] = pd.NaT
    incomplete.iloc[150, 0] = "Acrobat"  # unseen in training
    table = TABLE_CONVERTERS[table_format](incomplete)
    original_table = deepcopy(table)

    result = people_rbm.complete(table)
    assert type(result) is type(table)
    assert str(table) == str(original_table)
    if isinstance(table, pd.DataFrame):
        assert result.dtypes.map(str).equals(table.dtypes.map(str))

    completed = pd.DataFrame(result.to_dicts() if table_format == "polars" else result)
    assert not completed.isna().any(axis=None)
    cells = completed.to_numpy()
    expected = incomplete.iloc[:, : cells.shape[1]]
    is_observed = expected.notna().to_numpy()
    assert_array_equal(cells[is_observed], expected.to_numpy()[is_observed])
    assert np.mean(cells[:100, 0] == people.job[:100]) > 0.9
    assert np.median(np.abs(cells[100:, 1] - people.pay[100:200])) < 500


def test_complete_imputes_lower_half_of_images(digits):
    x_train, _, x_test, _ = digits
    masked = np.where(np.arange(64) < 32, x_test, np.nan)
    rbm = RBM(64, n_iter=30, random_state=0, **GENERATIVE_SETTINGS).fit(x_train)
    means = rbm.complete(masked)
    samples = rbm.complete(masked, draw=True)
    assert_array_equal(means[:, :32], x_test[:, :32])
    assert_array_equal(samples[:, :32], x_test[:, :32])

    squared_error = np.square(means - x_test).sum()
    assert squared_error < 0.8 * np.square(x_train.mean(0) - x_test)[:, 32:].sum()
    assert squared_error < np.square(samples - x_test).sum()
    assert_array_equal(rbm.complete(scipy.sparse.csr_array(x_test)), x_test)


def test_complete_rejects_whitened_inputs(digits):
    x_train, _, x_test, _ = digits
    rbm = RBM(4, n_iter=1, preprocess={"whiten": "zca"}).fit(x_train)
    with pytest.raises(InputError, match="whitening mixes its input columns"):
        rbm.complete(np.where(np.arange(64) < 32, x_test, np.nan))


@pytest.mark.parametrize("hidden", ["bernoulli", "spin", "gaussian", "rectified"])
def test_unrolled_dbn_matches_means_and_reconstructs_mixed_table(people, hidden):
    settings = {"variance": "learned", "dropout": 0.2, "optimizer": "adamw", "random_state": 0}
    dbn = DBN((9, 4), hidden=hidden, **settings).fit(people)
    unrolled = DeepAutoencoder(n_iter=0).fit(people, start=dbn)
    assert_allclose(unrolled.transform(people), dbn.transform(people), atol=1e-4)
    finetuned = DeepAutoencoder(n_iter=20, random_state=0).fit(people, start=dbn)
    assert np.mean(finetuned.reconstruct(people)[:, 0] == people.job) > 0.95
