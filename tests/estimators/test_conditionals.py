"""The conditional distributions of `RBM`, compared with their formulas."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from dbnpipe import RBM

SAMPLE_COUNT = 4000
MEAN_FUNCTIONS = {"bernoulli": expit, "spin": np.tanh, "gaussian": lambda z: z}


def fit_random_rbm(x, rng, y=None, **settings):
    rbm = RBM(4, n_iter=0, random_state=0, **settings).fit(x, y)
    rbm.components_ = rng.normal(0, 0.5, rbm.components_.shape)
    rbm.intercept_hidden_ = rng.normal(size=4)
    return rbm


def assert_mean_close(samples, expected):
    samples = samples.astype(float)
    assert (
        abs(samples.mean(axis=0) - expected) <= 5 * samples.std(axis=0) / SAMPLE_COUNT**0.5
    ).all()


@pytest.fixture
def binary(rng):
    return (rng.random((50, 6)) < 0.5).astype(np.float32)


@pytest.mark.parametrize("hidden", [*MEAN_FUNCTIONS, "categorical", "rectified", "drelu"])
def test_hidden_samples_have_conditional_means(hidden, binary, rng):
    rbm = fit_random_rbm(binary, rng, hidden=hidden, levels=4)
    samples = rbm.sample_hidden(np.tile(binary[0], (SAMPLE_COUNT, 1)))
    z = rbm.components_ @ binary[0] + rbm.intercept_hidden_
    if hidden == "rectified":
        noise = np.sqrt(expit(z)) * rng.normal(size=(100_000, 4))
        expected = np.maximum(z + noise, 0).mean(axis=0)
    elif hidden == "drelu":
        expected = z  # its initial potential is that of a Gaussian unit
    else:
        expected = MEAN_FUNCTIONS.get(hidden, softmax)(z)
    assert_mean_close(samples, expected)
    assert samples.std(axis=0).min() > 0


@pytest.mark.parametrize("visible", MEAN_FUNCTIONS)
def test_visible_means_and_samples_are_in_raw_units(visible, binary, rng):
    x = 10 + 4 * binary
    scale = "standard" if visible == "gaussian" else "range"
    rbm = fit_random_rbm(x, rng, visible=visible, preprocess={"scale": scale})
    h = np.array([1, 0, 1, 1])
    means = MEAN_FUNCTIONS[visible](h @ rbm.components_ + rbm.intercept_visible_)
    expected = {
        "bernoulli": 10 + 4 * means,
        "spin": 12 + 2 * means,
        "gaussian": x.mean(axis=0) + x.std(axis=0) * means,
    }[visible]
    assert_allclose(rbm.compute_visible_means(h, decode=False), means, atol=1e-5)
    assert_allclose(rbm.compute_visible_means(h), expected, rtol=1e-4)
    assert_mean_close(rbm.sample_visible(np.tile(h, (SAMPLE_COUNT, 1))), expected)


def test_replicated_softmax_takes_document_lengths(rng):
    rbm = fit_random_rbm(rng.poisson(2, (30, 6)), rng, visible="replicated_softmax")
    h = np.eye(4)[:2]
    probabilities = softmax(h @ rbm.components_ + rbm.intercept_visible_, axis=1)
    assert_allclose(rbm.compute_visible_means(h, totals=7), 7 * probabilities, rtol=1e-4)
    assert_array_equal(rbm.sample_visible(h, totals=[3, 9]).sum(axis=1), [3, 9])
    for totals, message in [(None, "require totals"), ([1, 2, 3], "2 rows"), (-1, "nonnegative")]:
        with pytest.raises(ValueError, match=message):
            rbm.sample_visible(h, totals=totals)


def test_class_units_are_clamped_to_y(binary, rng):
    rbm = fit_random_rbm(binary, rng, np.arange(50) % 2, labels=True)
    z = rbm.components_ @ [*binary[0], 0, 1] + rbm.intercept_hidden_
    assert_mean_close(rbm.sample_hidden(np.tile(binary[0], (SAMPLE_COUNT, 1)), y=1), expit(z))


def test_gibbs_is_sample_hidden_then_sample_visible(binary, rng):
    rbm = fit_random_rbm(binary, rng, dropout=0.3)
    counter = rbm.rng_.counter
    expected = rbm.gibbs(binary)
    assert (rbm.gibbs(binary) != expected).any()
    rbm.rng_.counter = counter
    assert_array_equal(rbm.sample_visible(rbm.sample_hidden(binary)), expected)


@pytest.mark.parametrize("convert", [np.asarray, list, pd.Series, scipy.sparse.coo_array])
def test_gibbs_takes_single_row(convert, binary, rng):
    rbm = fit_random_rbm(binary, rng)
    expected = rbm.gibbs(binary[:1], random_state=1)[0]
    assert_array_equal(rbm.gibbs(convert(binary[0]), random_state=1), expected, strict=True)


def test_table_rows_are_decoded(rng):
    table = pd.DataFrame(
        {"color": rng.choice(["red", "green", "blue"], 90), "size": rng.random(90)}
    )
    rbm = fit_random_rbm(table, rng)
    expected = rbm.gibbs(table[:1], random_state=1)[0]
    for row in (table.iloc[0][::-1], table.iloc[0].to_dict(), list(table.iloc[0])):
        assert_array_equal(rbm.gibbs(row, random_state=1), expected)

    h = rbm.sample_hidden(table.iloc[0])
    units = rbm.get_weight_table().to_pandas()
    is_color = (units["column"] == "color").to_numpy()
    probabilities = softmax((h @ rbm.components_ + rbm.intercept_visible_)[is_color])
    assert_allclose(rbm.compute_visible_means(h, decode=False)[is_color], probabilities, atol=1e-5)
    samples = rbm.sample_visible(np.tile(h, (SAMPLE_COUNT, 1)))
    color, size = rbm.compute_visible_means(h)
    assert color == units["state"][is_color].iloc[probabilities.argmax()]
    assert_allclose((samples[:, 0] == color).mean(), probabilities.max(), atol=0.04)
    assert_mean_close(samples[:, 1], size)


def test_invalid_hidden_states_are_rejected(binary, rng):
    rbm = fit_random_rbm(binary, rng)
    with pytest.raises(ValueError, match="h has 3 columns, but the RBM has 4 hidden units"):
        rbm.sample_visible([0, 1, 0])
    with pytest.raises(ValueError, match="h contains NaN"):
        rbm.compute_visible_means([0, 1, 0, np.nan])
    with pytest.raises(ValueError, match="totals applies only"):
        rbm.sample_visible([0, 1, 0, 1], totals=3)
    with pytest.raises(ValueError, match="not fitted"):
        RBM().sample_hidden(binary)
