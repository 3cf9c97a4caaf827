"""Outliers, sentinels, heavy tails, inputs beyond the training range, and constant columns."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import trapezoid

from dbnpipe import RBM, Autoencoder, DBNClassifier, DBNRegressor, EnergyModel
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.settings import PreprocessSettings

FAST_SETTINGS = {"n_iter": 15, "batch_size": 25, "init": "random", "random_state": 0}
TRAIN = slice(1000)
TEST = slice(1000, None)


@pytest.fixture
def normal_rows(rng):
    return rng.normal(size=(1500, 3))


def replace_some(values, fraction, sentinel):
    """Replace one training value, and a `fraction` of all."""
    is_replaced = np.random.default_rng(1).random(len(values)) < fraction
    is_replaced[5] = True
    return np.where(is_replaced, sentinel, values), ~is_replaced


@pytest.mark.parametrize(
    "distort",
    [
        lambda z: replace_some(50_000 + 10_000 * z, 0, 999_999_999),
        lambda z: replace_some(50_000 + 10_000 * z, 0.02, 999_999_999),
        lambda z: replace_some(40 + z, 0.3, -99_999),
        lambda z: (np.sinh(4 * z), np.ones(len(z), bool)),
    ],
    ids=["outlier", "rare sentinel", "frequent sentinel", "heavy tails"],
)
def test_extreme_inputs_do_not_cost_other_rows(normal_rows, distort, caplog):
    y = normal_rows[:, 0] > 0
    incomes, is_ordinary = distort(normal_rows[:, 0])
    X = pd.DataFrame({"income": incomes, "noise": normal_rows[:, 1]})
    model = DBNClassifier((32,), **FAST_SETTINGS).fit(X[TRAIN], y[TRAIN])
    assert (model.predict(X[TEST]) != y[TEST])[is_ordinary[TEST]].mean() < 0.05
    assert "extreme values of the column 'income'." in caplog.text


def test_ordinary_columns_and_pixels_are_not_compressed(normal_rows, digits, rng):
    for X in (normal_rows, rng.random((500, 3)), rng.poisson(2, (500, 3)), digits[0]):
        assert Preprocessor.fit(X, PreprocessSettings()).tails is None
    assert Preprocessor.fit(digits[0], PreprocessSettings()).input_bounds is None


def test_sentinel_in_every_column_of_wide_table_is_compressed(rng):
    answers = np.where(rng.random((300, 80)) < 0.02, 9999, rng.integers(1, 6, (300, 80)))
    scaled = Preprocessor.fit(answers, PreprocessSettings()).scale_rows(answers)
    assert scaled[answers == 5].mean() - scaled[answers == 1].mean() > 0.2


@given(st.integers(0, 999))
def test_compression_is_monotonic_and_invertible(seed):
    X = np.sort(np.random.default_rng(seed).standard_cauchy((200, 2)), axis=0)
    preprocessor = Preprocessor.fit(X, PreprocessSettings())
    scaled = preprocessor.scale_rows(X)
    assert (np.diff(scaled, axis=0) >= 0).all()
    assert_allclose(preprocessor.inverse_transform(scaled), X, rtol=1e-4, atol=1e-5)
    assert np.isfinite(preprocessor.inverse_transform(1e6 * scaled)).all()


def test_density_with_compressed_tails_integrates_to_one(rng):
    model = RBM(3, n_iter=5, random_state=0).fit(rng.standard_t(2, (400, 1)))
    assert model.preprocessor_.tails
    grid = np.sinh(np.linspace(-25, 25, 20_001))
    densities = np.exp(model.log_likelihood(grid[:, None]))
    assert trapezoid(densities, grid) == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize(("fraction", "sentinel"), [(0, 1e9), (0.02, -999)])
def test_extreme_labels_do_not_cost_other_rows(normal_rows, fraction, sentinel, caplog):
    clean_y = 10 * normal_rows[:, 0] + normal_rows[:, 2]
    X = normal_rows[:, :2]
    errors = []
    for y in (clean_y, replace_some(clean_y, fraction, sentinel)[0]):
        model = DBNRegressor((32,), **FAST_SETTINGS).fit(X[TRAIN], y[TRAIN])
        errors.append(np.sqrt(np.mean((model.predict(X[TEST]) - clean_y[TEST]) ** 2)))
    assert errors[1] < 1.1 * errors[0] < 1.5
    assert f"such as {sentinel:g}, are treated as missing" in caplog.text


@pytest.fixture
def frame(normal_rows):
    columns = {"a": normal_rows[:200, 0], "b": normal_rows[:200, 1]}
    return pd.DataFrame(columns | {"batch": 7, "site": "north", "unused": np.nan})


CHANGES = [{"batch": 700}, {"batch": -700}, {"batch": np.nan}, {"site": "south"}, {"unused": 1e4}]


@pytest.mark.parametrize(
    "model",
    [DBNClassifier((8,), n_iter=2), DBNRegressor((8,), n_iter=2), RBM(8, n_iter=2, labels=True)],
    ids=repr,
)
def test_column_without_information_cannot_affect_prediction(model, frame):
    model.fit(frame, (frame.a > 0).astype(int))
    predict = getattr(model, "predict_proba", model.predict)
    for change in CHANGES:
        assert_array_equal(predict(frame.assign(**change)), predict(frame))


def test_empty_column_of_array_cannot_affect_prediction(normal_rows):
    X = normal_rows[:100] * [1, 1, np.nan]
    model = DBNRegressor((8,), n_iter=2).fit(X, X[:, 0])
    assert_array_equal(model.predict(normal_rows[:100]), model.predict(X))


@pytest.mark.parametrize(
    "model", [RBM(8, n_iter=2), Autoencoder(2, n_iter=2), EnergyModel(n_iter=2)], ids=repr
)
@pytest.mark.parametrize("change", [{"batch": 700}, {"batch": -700}, {"site": "south"}, {"a": 1e4}])
def test_anomaly_score_reacts_beyond_the_bounds(model, frame, change):
    model.fit(frame)
    scores = model.compute_anomaly_scores(frame)
    assert (model.compute_anomaly_scores(frame.assign(**change)) > scores).all()


def test_inputs_are_bounded_half_a_range_beyond_training(frame):
    model = DBNRegressor((8,), n_iter=2).fit(frame, frame.a)
    bound = frame.a.max() + np.ptp(frame.a) / 2
    expected = model.predict(frame.assign(a=bound))
    assert_allclose(model.predict(frame.assign(a=10_000 * bound)), expected)
    assert (model.predict(frame.assign(a=0.9 * bound)) != expected).any()


def test_keep_leaves_values_as_they_are(rng):
    X = rng.standard_cauchy((200, 2))
    preprocessor = Preprocessor.fit(X, PreprocessSettings(outliers="keep"))
    assert_allclose(preprocessor.scale_rows(1e4 * X), (1e4 * X - X.mean(0)) / X.std(0), rtol=1e-6)


def test_partial_fit_is_not_bounded_by_its_first_batch(normal_rows):
    model = RBM(4, random_state=0).partial_fit(normal_rows[:20] * [1, 1, 0])
    assert (model.transform(normal_rows) != model.transform(normal_rows * [1, 1, 0])).any()
