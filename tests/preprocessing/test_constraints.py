"""Samples and completions satisfy what holds in every training row."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dbnpipe
from dbnpipe import RBM

DAY = pd.Timedelta(days=1)


def create_orders(row_count, seed=0):
    rng = np.random.default_rng(seed)
    days = rng.choice(pd.bdate_range("2023-01-01", "2024-12-31"), row_count)
    start = days + pd.to_timedelta(rng.integers(9 * 60 + 30, 17 * 60, row_count), "min")
    net = rng.uniform(10, 500, row_count).round(2)
    tax = rng.uniform(0, 50, row_count).round(2)
    end = start + pd.to_timedelta(rng.integers(1, 5, row_count), "D")
    total = (net + tax).round(2)
    return pd.DataFrame({"start": start, "end": end, "net": net, "tax": tax, "total": total})


def assert_valid_orders(orders):
    assert (orders.start.dt.day_of_week < 5).all()
    assert (orders.start.dt.hour + orders.start.dt.minute / 60).between(9.5, 17, "left").all()
    assert ((orders.end - orders.start) / DAY).isin([1, 2, 3, 4]).all()
    assert_allclose(orders.total, orders.net + orders.tax, atol=1e-9)
    assert (orders[["net", "tax"]] >= 0).all(axis=None)


def fit_model(rows, **settings):
    return RBM(4, n_iter=1, random_state=0, **settings).fit(rows)


@pytest.fixture(scope="module")
def model():
    return fit_model(create_orders(1000))


def test_samples_satisfy_constraints_and_keep_frequencies(model, tmp_path):
    model.save(tmp_path)
    samples = dbnpipe.load(tmp_path).sample(2000, n_sweeps=2)
    assert_valid_orders(samples)
    assert_allclose(samples.start.dt.day_of_week.value_counts(normalize=True), 0.2, atol=0.05)
    assert_allclose((samples.end - samples.start).value_counts(normalize=True), 0.25, atol=0.05)
    assert samples.net.mean() == pytest.approx(255, abs=15)


@pytest.mark.parametrize(
    "conditions",
    [
        {"total": 15.5, "end": pd.Timestamp("2024-03-05 10:00")},
        {"net": 900.0, "start": pd.Timestamp("2026-03-05 10:00")},  # beyond the training range
    ],
)
def test_free_cells_follow_conditions(model, conditions):
    samples = model.sample(100, conditions=conditions, n_sweeps=2)
    assert_valid_orders(samples)
    for name, value in conditions.items():
        assert (samples[name] == value).all()


@pytest.mark.parametrize("draw", [False, True])
def test_completions_satisfy_constraints_and_keep_observed_cells(model, rng, draw):
    orders = create_orders(100, seed=1)
    is_missing = rng.random(orders.shape) < 0.3
    incomplete = orders.mask(is_missing)
    completed = model.complete(incomplete, draw=draw, n_sweeps=5)
    assert_valid_orders(completed)
    assert completed.mask(is_missing).equals(incomplete)
    assert model.complete(incomplete[50:], draw=draw, n_sweeps=5).equals(completed[50:])


def test_contradictory_conditions_are_kept(model):
    sample = model.sample(conditions={"net": 100, "tax": 10, "total": 20}, n_sweeps=2)
    assert sample[["net", "tax", "total"]].to_numpy().tolist() == [[100, 10, 20]]


def test_rounded_relation_and_order_hold_with_missing_values(rng):
    net = rng.lognormal(4, 1, 500).round(2)
    low = rng.normal(size=500)
    frame = pd.DataFrame({"net": net, "gross": (1.19 * net + 5).round(2), "low": low})
    frame["high"] = low + rng.exponential(size=500)
    frame["month"] = rng.choice(pd.date_range("2000-01-01", periods=300, freq="MS"), 500)
    samples = fit_model(frame.mask(rng.random(frame.shape) < 0.1)).sample(1000, n_sweeps=2)
    assert samples.gross.isna().mean() == pytest.approx(0.1, abs=0.05)
    assert (samples.gross - 1.19 * samples.net - 5).abs().max() < 0.011
    assert not (samples.high < samples.low).any()
    assert (samples.month.dropna().dt.day == 1).all()


def test_independent_columns_have_no_constraints(rng):
    frame = pd.DataFrame(rng.normal([0, 0, 0, 0, 100], size=(300, 5))).add_prefix("x")
    frame["time"] = pd.to_datetime(rng.integers(10**9, size=300), unit="s")
    assert fit_model(frame).visible_encoder_.constraints == []


def test_warm_start_drops_constraint_that_new_rows_violate(rng):
    orders = create_orders(300)
    model = fit_model(orders, warm_start=True)
    model.fit(orders.assign(start=orders.start + rng.integers(7, size=300) * DAY))
    assert (model.sample(300, n_sweeps=2).start.dt.day_of_week >= 5).mean() > 0.15
