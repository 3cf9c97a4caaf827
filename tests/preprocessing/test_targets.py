"""Which extreme labels a regression discards, and the mean that it predicts from the others."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import dbnpipe
from dbnpipe import DBNRegressor
from dbnpipe.preprocessing.tails import TailCompression
from dbnpipe.preprocessing.targets import find_outliers, find_target_limits

ROW_COUNT = 1000
FAST_ENSEMBLE = {"ensemble_size": 2, "n_iter": 15, "init": "random", "random_state": 0}
FAST_NETWORK = {"layers": (16,), "n_iter": 15, "init": "random", "random_state": 0}


@pytest.fixture
def inputs():
    return np.random.default_rng(0).normal(size=(ROW_COUNT, 5))


def select_random_rows(row_count, seed=1):
    return np.random.default_rng(seed).permutation(ROW_COUNT) < row_count


def detect_outliers(y, inputs):
    return find_outliers(y, find_target_limits(y, inputs))


def generate_plans():
    rng = np.random.default_rng(0)
    plans = rng.choice(["standard", "enterprise"], ROW_COUNT, p=[0.9, 0.1])
    X = pd.DataFrame({"plan": plans, "seats": rng.integers(1, 11, ROW_COUNT)})
    return X, np.where(plans == "enterprise", 5000, 10.0 * X.seats)


@pytest.mark.parametrize("settings", [FAST_ENSEMBLE, FAST_NETWORK], ids=["ensemble", "network"])
def test_flat_price_is_predicted_despite_sentinels_and_typo(settings):
    X, clean_y = generate_plans()
    y = np.where(select_random_rows(20), -999, clean_y)
    y[0] = 1e9
    assert DBNRegressor(**settings).fit(X[:800], y[:800]).score(X[800:], clean_y[800:]) > 0.99


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("row_count", [4, 20, 150])
@pytest.mark.parametrize("value", [5000, -5000, 9999])
def test_extreme_labels_are_kept_only_if_predictable(inputs, row_count, value, convert):
    is_extreme = select_random_rows(row_count)
    y = np.where(is_extreme, value, 50 + 10 * inputs[:, 0])
    assert_array_equal(detect_outliers(y, convert(inputs)), is_extreme)
    assert not detect_outliers(y, convert(np.column_stack([inputs, is_extreme]))).any()


def test_partly_predictable_labels_are_kept(inputs):
    is_extreme = (inputs[:, 1] > 1) & select_random_rows(600)
    assert not detect_outliers(np.where(is_extreme, 5000, inputs[:, 0]), inputs).any()


@pytest.mark.parametrize("sentinel", [-99, -999, 999_999_999])
def test_frequent_predictable_sentinel_is_discarded(inputs, sentinel):
    is_sentinel = inputs[:, 1] > 0.3
    y = np.where(is_sentinel, sentinel, 50 + 10 * inputs[:, 0])
    assert_array_equal(detect_outliers(y, inputs), is_sentinel)


def test_labels_in_wrong_unit_are_discarded(inputs):
    is_typo = select_random_rows(20)
    y = (50 + 10 * inputs[:, 0]) * np.where(is_typo, 1000, 1)
    assert_array_equal(detect_outliers(y, inputs), is_typo)


def test_copies_of_typo_are_discarded(inputs):
    y = np.where(select_random_rows(2), 1e9, inputs[:, 0]).repeat(4)
    assert_array_equal(detect_outliers(y, inputs.repeat(4, axis=0)), y == 1e9)


@pytest.mark.parametrize("levels", [[0, 1], [1, 2, 3, 4, 5]])
@pytest.mark.parametrize(("value", "row_count"), [(1e9, 1), (99, 150), (-999, 300)])
def test_outliers_among_few_levels_are_discarded(inputs, levels, value, row_count):
    is_outlier = select_random_rows(row_count)
    y = np.where(is_outlier, float(value), np.resize(levels, ROW_COUNT))
    assert_array_equal(detect_outliers(y, inputs), is_outlier)


def test_zeros_rare_positive_labels_and_ordinary_nines_are_kept(inputs, rng):
    claims = select_random_rows(10) * rng.uniform(1000, 5000, ROW_COUNT)
    prices = select_random_rows(990) * rng.uniform(1000, 1010, ROW_COUNT)
    integers = np.resize(np.arange(-99.0, 100), ROW_COUNT)
    for y in (claims, prices, integers, rng.lognormal(0, 1, ROW_COUNT), np.ones(ROW_COUNT)):
        assert not detect_outliers(y, inputs).any()


def test_typo_in_validation_labels_is_discarded(inputs):
    y = inputs[:, 0].copy()
    y[-1] = 1e9
    model = DBNRegressor(**FAST_NETWORK)
    model.fit(inputs[:800], y[:800], validation=(inputs[800:], y[800:]))
    assert model.history_[-1]["validation_squared_error"] < 0.1


@pytest.mark.parametrize("settings", [FAST_ENSEMBLE, FAST_NETWORK], ids=["ensemble", "network"])
def test_predicted_total_of_heavy_tailed_label_is_unbiased(settings):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(2000, 3))).add_prefix("x")
    y = np.exp(7 + 0.7 * X.x0 + 1.8 * rng.normal(size=len(X)))
    predictions = DBNRegressor(**settings).fit(X, y).predict(X)
    assert predictions.sum() == pytest.approx(y.sum(), rel=0.1)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_warm_start_learns_new_flat_price(tmp_path, is_compressed):
    X, y = generate_plans()
    earlier_y = 10.0 * X.seats.to_numpy()
    earlier_model = DBNRegressor(**FAST_NETWORK).fit(X, earlier_y)
    if is_compressed:
        extremes = np.array([[y.min()], [y.max()]])
        earlier_model.target_tails_ = TailCompression.fit(y[:, None], extremes, np.arange(1))
    earlier_model.save(tmp_path / "model")
    model = DBNRegressor(n_iter=60, random_state=0)
    model.fit(X, y, start=dbnpipe.load(tmp_path / "model"))
    assert model.target_tails_ is None
    assert model.score(X, y) > 0.99
