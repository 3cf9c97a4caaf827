"""Training an RBM with each method, unit kind and regularizer."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone

from dbnpipe import RBM, DBNClassifier, load
from dbnpipe.errors import InputError
from dbnpipe.training.checkpoints import CheckpointManager, Interrupted
from dbnpipe.training.context import FitContext
from tests.support.generative_examples import (
    GENERATIVE_SETTINGS,
    PAIRED_PROBABILITIES,
    PAIRED_STATES,
    compute_joint_distribution,
    sample_paired_bits,
)
from tests.support.numpy_reference import fit_to_distribution

METHODS = ("cd", "pcd", "fpcd", "tempering", "pseudo", "exact")
UNIT_KINDS = ("bernoulli", "spin", "gaussian", "rectified", "categorical")
SETTING_VARIANTS = [
    *({"method": method} for method in METHODS),
    *({"visible": kind, "hidden": kind} for kind in UNIT_KINDS),
    {"visible": {0: "gaussian", "1": "spin", 2: "categorical"}, "labels": True},
    {"centering": True, "optimizer": "adamw", "sparsity": 0.2, "l1_decay": 0.01},
    {"dropout": 0.3, "binarize": True},
]


def compute_kl_divergence(probabilities):
    """Return the divergence of `probabilities` from the distribution of the training rows."""
    return PAIRED_PROBABILITIES @ np.log(PAIRED_PROBABILITIES / probabilities)


def create_ternary_rows(digits, settings):
    """Return rows of 0, 0.5 and 1 with three classes, and NaN if `settings` allow it."""
    x = (digits[0][:120, 20:30] // 6) / 2
    x[::7, 4] = 0 if settings.get("method") == "pseudo" else np.nan
    return x, digits[1][:120] % 3


@pytest.mark.parametrize("method", METHODS)
def test_method_learns_small_distribution(rng, method):
    settings = GENERATIVE_SETTINGS | {"learning_rate": 0.05, "batch_size": 100}
    rbm = RBM(8, method=method, n_iter=15, gain=1, random_state=0, **settings)
    rbm.fit(sample_paired_bits(rng, 4000))

    learned = compute_joint_distribution(rbm).sum(1)
    bit_means = PAIRED_PROBABILITIES @ PAIRED_STATES
    independent = np.abs(1 - PAIRED_STATES - bit_means).prod(1)
    assert compute_kl_divergence(learned) < 0.05 * compute_kl_divergence(independent)
    assert_allclose(rbm.log_likelihood(PAIRED_STATES), np.log(learned), atol=1e-4)
    assert fit_to_distribution(rbm.sample(20_000, n_sweeps=60), learned) > 1e-3
    assert hasattr(rbm, "swap_rates_") == ("lowest_swap_rate" in rbm.history_[-1])


@pytest.mark.parametrize(("visible", "hidden"), list(itertools.product(UNIT_KINDS, UNIT_KINDS)))
def test_unit_kind_pair_reduces_reconstruction_error(digits, visible, hidden):
    x = (digits[0][:600, 16:48] // 6) / 2
    rbm = RBM(16, visible=visible, hidden=hidden, n_iter=0, random_state=0)
    rbm.set_params(optimizer="adamw", learning_rate=0.004)
    initial_error = rbm.fit(x).reconstruction_error(x).mean()

    rbm.set_params(n_iter=40).fit(x)
    assert rbm.reconstruction_error(x).mean() < 0.9 * initial_error
    assert np.isfinite(rbm.score_samples(x)).all()
    samples = rbm.sample(200, n_sweeps=40)
    assert np.abs(samples.mean(0) - x.mean(0)).mean() < 0.15
    if visible == "categorical":
        assert set(samples.ravel()) == {0, 0.5, 1}


@pytest.mark.parametrize("settings", SETTING_VARIANTS, ids=str)
def test_resumed_and_reloaded_rbm_is_bitwise_identical(digits, tmp_path, settings):
    x, y = create_ternary_rows(digits, settings)
    rbm = RBM(8, n_iter=3, random_state=0, **settings)
    uninterrupted = clone(rbm).fit(x, y, sample_weight=1 + y)

    def stop_after_half(fraction, status):
        if fraction > 0.5:
            stopping_manager.request_stop()

    stopping_manager = CheckpointManager(tmp_path / "checkpoint", 0, stop_after_half)
    with pytest.raises(Interrupted):
        rbm.fit(x, y, sample_weight=1 + y, context=FitContext(stopping_manager))
    resuming_manager = CheckpointManager(tmp_path / "checkpoint", math.inf)
    assert resuming_manager.snapshot
    rbm.fit(x, y, sample_weight=1 + y, context=FitContext(resuming_manager))
    assert_array_equal(rbm.components_, uninterrupted.components_)

    rbm.partial_fit(x, y).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    rbm.partial_fit(x, y)
    loaded.partial_fit(x, y)
    for method in (RBM.transform, RBM.score_samples, RBM.gibbs):
        assert_array_equal(method(loaded, x), method(rbm, x))
    assert_array_equal(loaded.sample(3, n_sweeps=8), rbm.sample(3, n_sweeps=8))
    assert_array_equal(loaded.complete(x[:8], n_sweeps=8), rbm.complete(x[:8], n_sweeps=8))


def test_missing_values_are_not_learned_as_zeros(rng):
    ratings = (rng.random((3000, 8)) < 0.9).astype(float)
    ratings[:, :4][rng.random((3000, 4)) < 0.8] = np.nan
    rbm = RBM(6, n_iter=10, random_state=0).fit(ratings)
    assert rbm.components_.shape == (6, 8)
    assert_allclose(rbm.sample(4000, n_sweeps=20).mean(0), 0.9, atol=0.04)


def test_rbm_sample_weight_acts_as_row_frequency():
    x = np.float32([[1e6, -5], [0, 1], [1, 0], [1, 1]] * 300)
    rbm = RBM(4, n_iter=100, gain=1, random_state=0, **GENERATIVE_SETTINGS)
    rbm.fit(x, sample_weight=[0, 1, 3, 0] * 300)
    assert_allclose(np.exp(rbm.log_likelihood(x[1:4])), [0.25, 0.75, 0], atol=0.04)

    weights = rbm.components_
    assert_array_equal(rbm.partial_fit(x[1:3], sample_weight=[0, 0]).components_, weights)

    unweighted = clone(rbm).fit(x[1:3])
    equally_weighted = clone(rbm).fit(x[1:3], sample_weight=[2, 2])
    assert_array_equal(equally_weighted.components_, unweighted.components_)


def test_classifier_sample_weight_sets_class_prior():
    classifier = DBNClassifier((8,), n_iter=20, random_state=0)
    classifier.fit(np.ones((400, 2)), [0, 1] * 200, sample_weight=[1, 4] * 200)
    assert classifier.predict_proba([[1, 1]])[0, 1] == pytest.approx(0.8, abs=0.05)


def test_sparsity_sets_mean_hidden_activation(digits):
    hidden_means = RBM(30, n_iter=10, sparsity=0.05, random_state=0).fit_transform(digits[0])
    assert_allclose(hidden_means.mean(0), 0.05, atol=0.02)


def test_l1_decay_zeroes_weights(digits):
    def compute_zero_fraction(l1_decay):
        rbm = RBM(30, n_iter=10, l1_decay=l1_decay, random_state=0).fit(digits[0])
        return np.mean(rbm.components_ == 0)

    assert compute_zero_fraction(0) == 0
    assert compute_zero_fraction(0.02) > 0.1


def test_components_include_learned_standard_deviations(rng):
    x = rng.normal(size=(500, 1)) + 0.3 * rng.normal(size=(500, 4))
    x = (x - x.mean(0)) / x.std(0)
    rbm = RBM(5, n_iter=60, random_state=0, **GENERATIVE_SETTINGS).fit(x)
    assert rbm.deviations_.max() < 0.7
    expected = expit(x @ rbm.components_.T + rbm.intercept_hidden_)
    assert_allclose(rbm.transform(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "tempering", "dropout": 0.5}, "requires an energy function"),
        ({"method": "exact", "n_components": 40}, r"at most 2\*\*21 states"),
        ({"hidden": "gaussian", "sparsity": 0.1}, "sparsity does not apply"),
        ({"visible": "spn"}, "did you mean 'spin'"),
        ({"visible": {"64": "spin"}}, "unknown column of visible '64'"),
        ({"visible": "spin", "preprocess": {"whiten": "pca"}}, "need Gaussian visible units"),
        ({"labels": True}, "requires y"),
    ],
)
def test_fit_rejects_invalid_settings(digits, settings, message):
    with pytest.raises(InputError, match=message):
        RBM(4, n_iter=1).set_params(**settings).fit(digits[0])
