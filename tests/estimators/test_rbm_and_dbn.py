"""The RBM and DBN estimators: compatibility with BernoulliRBM, unit selection and stacking."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone
from sklearn.neural_network import BernoulliRBM

from dbnpipe import DBN, RBM
from dbnpipe.errors import InputError


def test_rbm_replaces_sklearn_bernoulli_rbm(digits):
    x = (digits[0] > 7).astype(float)
    settings = {"learning_rate": 0.05, "batch_size": 20, "n_iter": 20, "random_state": 0}
    rbm = RBM(40, **settings).fit(x)
    reference = BernoulliRBM(40, **settings).fit(x)
    public_names = {name for name in dir(reference) if not name.startswith("_")}
    assert public_names - {"random_state_"} <= set(dir(rbm))
    assert rbm.h_samples_.shape[1] == reference.h_samples_.shape[1]
    assert rbm.score_samples(x).mean() > reference.score_samples(x).mean() - 2.5
    assert rbm.gibbs(x).dtype == bool

    for name in ("components_", "intercept_hidden_", "intercept_visible_"):
        setattr(rbm, name, getattr(reference, name))
    assert_allclose(rbm.transform(x), reference.transform(x), atol=1e-5)
    assert_allclose(rbm.free_energy(x), reference._free_energy(x), atol=1e-3)

    # The pseudo-likelihood flips one random bit, so it must equal the score for one of the 64.
    energy_differences = [
        reference._free_energy(x) - reference._free_energy(abs(x - bit)) for bit in np.eye(64)
    ]
    scores_by_bit = -64 * np.logaddexp(0, energy_differences)
    assert np.abs(scores_by_bit - rbm.score_samples(x)).min(axis=0).max() < 1e-2
    assert rbm.score_samples(x).mean() == pytest.approx(scores_by_bit.mean(), abs=3)


def test_partial_fit_continues_training(digits):
    x = digits[0] / 16
    rbm = RBM(30, random_state=0)
    initial_score = rbm.partial_fit(x[:100]).score_samples(x > 0.5).mean()
    for batch in np.split(np.tile(x, (10, 1)), 650):
        rbm.partial_fit(batch)
    assert rbm.score_samples(x > 0.5).mean() > initial_score + 3
    with pytest.raises(InputError, match=r"span \[0, 16\]"):
        rbm.partial_fit(digits[0])


def test_auto_visible_units_match_data_range(rng, digits):
    signed = rng.uniform(-3, 3, (50, 4)).clip(-2.9, 2.95) + np.arange(4) / 100
    cases = [(signed, "Gaussian"), (digits[0], "Bernoulli"), (digits[0] / 17, "Bernoulli")]
    for x, expected_type_name in cases:
        visible_units = RBM(3, n_iter=1).fit(x).machine_.layers[0]
        assert type(visible_units).__name__ == expected_type_name


@pytest.mark.parametrize("estimator_type", [RBM, DBN])
def test_explicit_bernoulli_units_reject_values_outside_unit_range(estimator_type, digits):
    with pytest.raises(InputError, match=r"span \[0, 16\]"):
        estimator_type(visible="bernoulli").fit(digits[0])


@pytest.mark.parametrize("hidden", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("hidden_count", [8, 1000])
def test_gaussian_visible_units_train_with_default_learning_rate(rng, hidden, hidden_count):
    x = rng.normal(size=(1000, 2)) @ rng.normal(size=(2, 20)) * 1e3 + rng.normal(size=(1000, 20))
    history = RBM(hidden_count, hidden=hidden, method="cd", random_state=0).fit(x).history_
    assert history[-1]["reconstruction_error"] < 10  # predicting the mean gives 20


def test_dbn_composes_its_rbms_and_extends_start(digits):
    x = digits[0] / 16
    settings = {"n_iter": 2, "random_state": 1}
    dbn = DBN((20, 10, 4), layer={3: {"hidden": "gaussian"}}, **settings).fit(x)
    first, second, third = dbn.rbms_
    hidden = expit(first.transform(x) @ second.components_.T + second.intercept_hidden_)
    expected = hidden @ third.components_.T + third.intercept_hidden_
    assert_allclose(dbn.transform(x), expected, atol=1e-5)

    extended = clone(dbn).fit(x, start=DBN((20, 10), **settings).fit(x))
    assert_array_equal(extended.transform(x), dbn.transform(x))


def test_dbn_on_whitened_rows_does_not_collapse(digits):
    x_train, _, x_test, _ = digits
    settings = {"layer": {3: {"hidden": "gaussian"}}, "n_iter": 60, "random_state": 0}
    dbn = DBN((100, 50, 6), preprocess={"n_components": 0.95}, **settings).fit(x_train)
    assert dbn.transform(x_test).std(axis=0).min() > 0.1  # about 1e-4 if it collapses
