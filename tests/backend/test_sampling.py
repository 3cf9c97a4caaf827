"""Random draws, conditioning, log partition functions and categorical units."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import log_softmax, logsumexp
from threadpoolctl import threadpool_limits

from dbnpipe.backend import Conditioning, Epilogue
from tests.backend.helpers import ROW_COUNTS, UNIT_COUNTS, allocate_guarded, assert_guard_intact
from tests.support.numpy_reference import ACTIVATIONS, to_float32


def test_draws_are_uncorrelated_across_seeds_counters_rows_and_units(core):
    def draw_normals(seed, counter):
        values = core.allocate_aligned(256, 512)
        key = core.derive_key(seed, counter)
        core.apply_epilogue(values, Epilogue(noise="gaussian"), sample=values, key=key)
        return values.astype(float)

    fields = [draw_normals(seed, counter) for seed in range(4) for counter in range(4)]
    assert stats.kstest(np.ravel(fields), "norm").pvalue > 1e-3
    # The cross-correlation of each field with the first, at every shift of rows and units.
    spectra = np.fft.rfft2(fields)
    z_scores = np.fft.irfft2(spectra * spectra[0].conj()) / np.sqrt(fields[0].size)
    z_scores[0, 0, 0] = 0
    assert np.abs(z_scores).max() < 6
    assert np.abs(np.corrcoef(np.reshape(fields, (16, -1))) - np.eye(16)).max() < 0.012


def test_dropout_preserves_mean(core):
    dropout = Epilogue(noise="dropout", keep_probability=0.8)
    samples = core.apply_elementwise(np.ones(10**6), dropout, key=5)
    assert set(np.unique(samples)) == {0, 1.25}
    assert abs(samples.mean() - 1) < 2e-3


@given(ROW_COUNTS, UNIT_COUNTS | st.just(2100), st.sampled_from(["identity", "sigmoid", "tanh"]))
def test_conditioned_means_and_log_partitions_match_numpy(core, row_count, unit_count, activation):
    rng = np.random.default_rng(row_count)
    x = to_float32(rng, row_count, 70)
    weights = to_float32(rng, 70, unit_count) / 3
    bias = to_float32(rng, unit_count)
    clamp = np.where(rng.random((row_count, unit_count)) < 0.3, np.float32(1), np.nan)
    betas = rng.random(row_count, np.float32)
    base_bias = to_float32(rng, unit_count)
    conditioning = Conditioning(clamp, betas, base_bias)
    epilogue = Epilogue(activation)
    tempered = base_bias + betas[:, None] * (x @ weights + bias - base_bias)
    is_free = np.isnan(clamp)

    mean = allocate_guarded(row_count, unit_count)
    for matmul in (core.pack_matrix(weights).matmul, core.pack_matrix(weights.T).matmul_transposed):
        matmul(x, epilogue, bias=bias, mean=mean, conditioning=conditioning)
        assert_allclose(mean, np.where(is_free, ACTIVATIONS[activation](tempered), 1), atol=3e-5)
        assert_guard_intact(mean)

    free_terms, clamped_terms = {
        "identity": ((tempered**2 + np.log(2 * np.pi)) / 2, tempered - 0.5),
        "sigmoid": (np.logaddexp(0, tempered), tempered),
        "tanh": (np.logaddexp(tempered, -tempered), tempered),
    }[activation]
    expected = np.where(is_free, free_terms, clamped_terms).sum(1, float)
    actual = core.compute_log_partition(x @ weights, epilogue, bias=bias, conditioning=conditioning)
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


@given(ROW_COUNTS, st.lists(st.integers(1, 40), min_size=1, max_size=40))
def test_sample_categorical_matches_softmax_and_follows_row_seeds(core, row_count, group_sizes):
    rng = np.random.default_rng(row_count)
    group_ends = np.cumsum(group_sizes)
    logits = 9 * to_float32(rng, row_count, group_ends[-1])
    mean = allocate_guarded(*logits.shape)
    sample = allocate_guarded(*logits.shape)
    log_partitions = np.empty(row_count)
    with threadpool_limits(2):
        core.sample_categorical(
            logits, group_ends, mean=mean, sample=sample, key=5, log_partitions=log_partitions
        )
    groups = np.hsplit(logits, group_ends[:-1])
    log_probabilities = np.hstack([log_softmax(group, axis=1) for group in groups])
    assert_allclose(mean, np.exp(log_probabilities), atol=2e-6)
    expected = sum(logsumexp(group.astype(float), axis=1) for group in groups)
    assert_allclose(log_partitions, expected, atol=2e-4)
    assert set(sample.ravel()) <= {0, 1}
    assert (np.add.reduceat(sample, group_ends - group_sizes, axis=1) == 1).all()

    reversed_rows = logits[::-1].copy()
    conditioning = Conditioning(row_seeds=np.arange(row_count, dtype=np.uint64)[::-1].copy())
    with threadpool_limits(1):
        core.sample_categorical(
            reversed_rows, group_ends, sample=reversed_rows, key=5, conditioning=conditioning
        )
    assert_array_equal(reversed_rows[::-1], sample)
    assert_guard_intact(mean)
    assert_guard_intact(sample)


@pytest.mark.parametrize("group_ends", [[], [2], [2, 2, 3], [4], [0, 3]])
def test_sample_categorical_rejects_invalid_group_ends(core, group_ends):
    logits = np.zeros((2, 3), np.float32)
    with pytest.raises((ValueError, IndexError), match="group_ends"):
        core.sample_categorical(logits, np.array(group_ends, np.intp), mean=logits)


def test_largest_draws_never_select_an_impossible_category(core):
    uniforms = np.zeros((2_000_000, 1), np.float32)
    core.apply_epilogue(uniforms, Epilogue(noise="uniform"), sample=uniforms, key=1)
    row_seeds = uniforms[:, 0].argsort()[-4:].astype(np.uint64).repeat(100)
    logits = np.random.default_rng(0).standard_normal((400, 3000), np.float32)
    logits[:, -1] = -1e4
    conditioning = Conditioning(row_seeds=row_seeds)
    core.sample_categorical(
        logits, np.array([3000], np.intp), sample=logits, key=1, conditioning=conditioning
    )
    assert (logits.argmax(axis=1) > 2900).all()
    assert (logits[:, :-1].sum(axis=1) == 1).all()
