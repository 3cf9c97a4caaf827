"""Unit types, and the kernels that sample pooled and laterally connected units."""

import runpy

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp, softmax
from scipy.stats import norm

from dbnpipe.backend import Conditioning, Epilogue
from dbnpipe.boltzmann.units import UNIT_TYPES, Rectified
from dbnpipe.settings import choices
from tests.support.numpy_reference import ACTIVATIONS, to_float32


def test_builtin_unit_kinds_equal_registered_classes():
    # Registration extends the imported list, so compare with a fresh copy of the module.
    listed_names = runpy.run_path(choices.__file__)["UNIT_KINDS"].names
    registered_names = [
        name for name, cls in UNIT_TYPES.items() if cls.__module__.startswith("dbnpipe.")
    ]
    assert registered_names == listed_names  # the order determines a mixed layer's layout


def test_rectified_samples_have_rectified_normal_moments():
    preactivations = np.float32([-3, -0.5, 0, 1, 6])
    means, samples = np.empty((2, 200_000, 5), np.float32)
    Rectified(preactivations).draw(np.broadcast_to(preactivations, means.shape), means, samples)

    stds = np.sqrt(expit(preactivations))
    positive_probabilities = norm.cdf(preactivations / stds)
    sample_means = preactivations * positive_probabilities + stds * norm.pdf(preactivations / stds)
    assert_allclose(means[0], np.maximum(preactivations, 0))
    assert_allclose((samples > 0).mean(0), positive_probabilities, atol=0.004)
    assert_allclose(samples.mean(0, float), sample_means, atol=0.008)


@given(st.integers(1, 40), st.integers(1, 150), st.sampled_from(["sigmoid", "tanh"]))
def test_sample_sequentially_updates_one_unit_at_a_time(core, row_count, unit_count, activation):
    rng = np.random.default_rng(unit_count)
    upper_triangle = np.triu(to_float32(rng, unit_count, unit_count), 1)
    weights = (upper_triangle + upper_triangle.T) / unit_count**0.5
    preactivations, states, actual = to_float32(rng, 3, row_count, unit_count)
    betas = rng.random(row_count, np.float32)
    clamp = np.where(rng.random(states.shape) < 0.2, np.float32(1), np.nan)

    core.pack_matrix(weights).sample_sequentially(
        preactivations,
        states,
        Epilogue(activation),
        mean=actual,
        conditioning=Conditioning(clamp, betas),
    )

    expected = np.where(np.isnan(clamp), states, clamp)
    for unit in range(unit_count):
        inputs = preactivations[:, unit] + expected @ weights[unit]
        means = ACTIVATIONS[activation](betas * inputs)
        expected[:, unit] = np.where(np.isnan(clamp[:, unit]), means, 1)
    assert_allclose(actual, expected, atol=2e-5)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 40))
def test_sample_pooled_is_softmax_with_off_state(core, pool_count, pool_size, filter_count):
    rng = np.random.default_rng(pool_size)
    preactivations = 20 * to_float32(rng, 3, pool_count, pool_size, filter_count)
    means, samples = np.empty((2, *preactivations.shape), np.float32)
    log_partitions = np.empty(3)

    core.sample_pooled(
        preactivations.reshape(3, -1),
        pool_size,
        filter_count,
        mean=means.reshape(3, -1),
        sample=samples.reshape(3, -1),
        log_partitions=log_partitions,
    )

    logits = np.pad(preactivations.astype(float), [(0, 0), (0, 0), (0, 1), (0, 0)])  # off is 0
    assert_allclose(means, softmax(logits, axis=2)[:, :, :-1], atol=1e-5)
    assert_allclose(log_partitions, logsumexp(logits, axis=2).sum((1, 2)), rtol=1e-5, atol=1e-5)
    assert np.isin(samples, (0, 1)).all()
    assert samples.sum(2).max() <= 1
