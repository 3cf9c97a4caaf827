"""Discretized columns, and categorical ones with an other level."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import ks_2samp

from dbnpipe import RBM
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.bins import Bins

GENERATORS = {
    "skewed": lambda rng, n: rng.lognormal(0, 2, n),
    "zero-inflated": lambda rng, n: (rng.random(n) < 0.1) * rng.lognormal(8, 1, n).round(),
    "hundreds": lambda rng, n: rng.normal(2000, 900, n).round().clip(150, 3500) * 100,
    "cents": lambda rng, n: rng.gamma(2, 30, n).round(2),
    "hours": lambda rng, n: 20_000 + rng.integers(0, 9000, n) / 24,
    "counts": lambda rng, n: rng.poisson(2, n).astype(float),
}


def draw_from_bins(bins, rng, count):
    indices = rng.choice(len(bins.frequencies), count, p=bins.frequencies)
    return bins.draw_values(indices, rng.random(count, np.float32))


@pytest.mark.parametrize("name", GENERATORS)
def test_draws_keep_distribution_and_grid(rng, name):
    values = GENERATORS[name](rng, 5000)
    bins = Bins.fit(0, values, None)
    draws = draw_from_bins(bins, rng, 20_000)
    assert ks_2samp(draws.round(6), values.round(6), method="asymp").statistic < 0.012
    assert draws.mean() == pytest.approx(values.mean(), rel=0.15)
    steps = {"skewed": 0, "hundreds": 100, "cents": 0.01, "hours": 1 / 24}
    assert bins.step == pytest.approx(steps.get(name, 1))


def test_rare_training_values_are_not_copied(rng):
    values = rng.normal(size=300)
    assert not np.isin(draw_from_bins(Bins.fit(0, values, None), rng, 5000), values).any()


@pytest.mark.parametrize("name", ["zero-inflated", "counts", "cents"])
def test_probabilities_on_grid_sum_to_one(rng, name):
    bins = Bins.fit(0, GENERATORS[name](rng, 2000), None)
    grid = (np.arange(-100_000, 300_000) * bins.step).round(2)
    probabilities = bins.frequencies[bins.find_indices(grid)] * np.exp(
        bins.compute_log_densities(grid)
    )
    assert probabilities.sum() == pytest.approx(1, abs=0.03)


@given(st.lists(st.floats(-1e30, 1e30, width=64), min_size=3, max_size=60, unique=True), st.data())
def test_any_values_give_finite_draws_and_densities(distinct_values, data):
    values = np.repeat(distinct_values, [data.draw(st.integers(1, 9)) for _ in distinct_values])
    bins = Bins.fit(0, values, None)
    assert bins.frequencies.min() > 0
    assert np.isfinite(draw_from_bins(bins, np.random.default_rng(0), 50)).all()
    assert np.isfinite(bins.compute_log_densities(values)).all()


def test_samples_keep_point_mass_bounds_and_missing_rate(rng):
    age = np.where(rng.random(1500) < 0.4, np.nan, rng.normal(40, 10, 1500).round())
    frame = pd.DataFrame({"gain": GENERATORS["zero-inflated"](rng, 1500), "age": age})
    samples = RBM(8, n_iter=10, random_state=0).fit(frame).sample(4000, n_sweeps=10)
    assert (samples.gain == 0).mean() == pytest.approx(0.9, abs=0.03)
    assert samples.age.isna().mean() == pytest.approx(0.4, abs=0.04)
    assert samples.age.dropna().between(frame.age.min(), frame.age.max()).all()
    assert not (samples.dropna() % 1).any(axis=None)


@pytest.mark.parametrize("fraction", [0.001, 0.03])
def test_sentinels_do_not_affect_imputed_values(rng, fraction):
    x = rng.random(1000)  # measurements in [0, 1] are not probabilities
    frame = pd.DataFrame({"x": x, "y": 100 * x + rng.normal(size=1000)})
    frame.loc[: round(fraction * 1000) - 1, "y"] = 999_999_999
    model = RBM(16, n_iter=30, random_state=0).fit(frame)
    imputed = model.complete(pd.DataFrame({"x": [0.2, 0.8], "y": np.nan}))
    assert_allclose(imputed.y, [20, 80], atol=15)


def test_categorical_samples_are_exact_values(rng):
    values = np.array([0.1, 13, 14, 1e9 + 1])
    rows = rng.choice(values, (100, 3))
    model = RBM(4, visible="categorical", n_iter=1, random_state=0).fit(rows)
    assert np.isin(model.sample(100, n_sweeps=2), values).all()
    assert np.isin(model.gibbs(rows), values).all()


@pytest.mark.parametrize("states", [["A", "C", "D", "W"], [1, 2, 3, 9]])
def test_unseen_state_is_less_probable_than_rare_one(rng, states):
    common, _, rare, unseen = states
    frame = pd.DataFrame(rng.choice(states[:3], (600, 4), p=[0.9, 0.07, 0.03]))
    probes = pd.DataFrame([[state] + [common] * 3 for state in (common, rare, unseen)])
    visible = "auto" if common == "A" else "categorical"
    energies = RBM(4, visible=visible, n_iter=10, random_state=0).fit(frame).free_energy(probes)
    assert (np.diff(energies) > 1).all()


def test_declared_state_gets_probability_of_its_pseudocount(rng):
    frame = pd.DataFrame({"site": rng.choice(["A", "C"], 200)})
    settings = {"method": "exact", "n_iter": 300, "batch_size": 200, "optimizer": "adamw"}
    model = RBM(1, preprocess={"alphabet": "ACGT"}, pseudocount=5, learning_rate=0.1, **settings)
    model.set_params(smoothing=0, random_state=0)
    probabilities = np.exp(model.fit(frame).log_likelihood(pd.DataFrame({"site": list("AG")})))
    assert_allclose(probabilities, np.array([(frame.site == "A").sum() + 5, 5]) / 225, rtol=0.1)
    assert model.get_weight_table()["state"].to_pylist() == [*"ACGT", "(other)"]


def test_alphabet_of_letters_is_rejected_for_numbers():
    with pytest.raises(InputError, match="must be numbers"):
        RBM(1, visible="categorical", preprocess={"alphabet": "AC"}).fit([[1], [2]])


@pytest.mark.parametrize(("name", "other"), [("town {}".format, "(other)"), (int, -1)])
def test_rare_categories_keep_their_total_frequency_but_not_their_names(rng, name, other):
    cities = np.where(
        rng.random(1500) < 0.5, rng.integers(5, size=1500), rng.integers(5, 400, 1500)
    )
    frame = pd.DataFrame({"city": list(map(name, cities)), "x": rng.normal(size=1500)})
    model = RBM(4, n_iter=2, data={"categories": ["city"]}, random_state=0).fit(frame)
    samples = model.sample(3000, n_sweeps=5)
    assert samples.city.isin(list(map(name, range(5)))).mean() == pytest.approx(0.5, abs=0.05)
    assert (samples.city == other).mean() == pytest.approx(0.42, abs=0.05)
    assert samples.city.nunique() <= 31
    completed = model.complete(frame.assign(city=None), draw=True, n_sweeps=5)
    assert completed.city.notna().all()
    assert (completed.city == other).any()


def test_samples_have_no_other_category_if_training_rows_have_none(rng):
    frame = pd.DataFrame({"size": rng.choice(["small", "large", "medium"], 30)})
    samples = RBM(4, n_iter=5, random_state=0).fit(frame).sample(1000, n_sweeps=5)
    assert set(samples["size"]) == {"small", "large", "medium"}
