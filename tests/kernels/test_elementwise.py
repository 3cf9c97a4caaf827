"""The public activations and samplers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from scipy.stats import kstest

REFERENCES = {"sigmoid": expit, "softplus": lambda x: np.logaddexp(0, x)}


@pytest.mark.parametrize("name", REFERENCES)
def test_relative_error_is_bounded_for_normal_results(public, name):
    every_exponent = np.arange(0, 0x7F800000, 2039, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every_exponent, -every_exponent, np.linspace(-90, 90, 10**6, dtype="f4")])
    actual = getattr(public, name)(x)
    expected = REFERENCES[name](x.astype(float))
    is_normal = expected >= np.finfo(np.float32).tiny
    assert np.abs(actual[is_normal] / expected[is_normal] - 1).max() < 2e-6
    assert ((actual[~is_normal] >= 0) & (actual[~is_normal] < 1.2e-38)).all()


def test_infinities_give_limits_and_nan_propagates(public):
    x = [-np.inf, np.inf, np.nan, -np.nan]
    assert_array_equal(public.sigmoid(x), [0, 1, np.nan, np.nan])
    assert_array_equal(public.softplus(x), [0, np.inf, np.nan, np.nan])


def test_results_are_independent_of_dtype_and_layout(public, rng):
    x = rng.integers(0, 2, (6, 7, 5)).astype(np.float32)
    read_only = x.copy()
    read_only.flags.writeable = False
    strided = np.repeat(x, 2, axis=2)[..., ::2]
    converted = [x.astype(dtype) for dtype in (np.int8, bool, float, ">f4")]
    for equivalent in [*converted, np.asfortranarray(x), strided, read_only, x.tolist()]:
        assert_array_equal(public.sigmoid(equivalent), public.sigmoid(x))
        assert_array_equal(public.sample_bernoulli(equivalent), x)
    assert public.sigmoid(0) == 0.5
    assert public.softplus(np.empty((0, 3))).shape == (0, 3)


def test_kernels_restore_denormal_mode_of_caller(public):
    public.sigmoid(np.zeros(10**6))
    assert np.float32(1e-38) / np.float32(10) > 0


def test_sample_bernoulli_frequencies_match_probabilities(public):
    p = np.array([0, 1e-3, 0.2, 0.5, 0.999, 1], np.float32)
    samples = public.sample_bernoulli(np.tile(p, (200_000, 1)), seed=3)
    standard_error = np.sqrt(p * (1 - p) / len(samples))
    assert (np.abs(samples.mean(0, dtype=float) - p) <= 4 * standard_error).all()


def test_sample_bernoulli_repeats_only_with_seed(public):
    p = np.full(200, 0.5)
    assert_array_equal(public.sample_bernoulli(p, 1), public.sample_bernoulli(p, 1))
    assert (public.sample_bernoulli(p) != public.sample_bernoulli(p)).any()


def test_sample_bernoulli_rejects_invalid_probability(public):
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        public.sample_bernoulli([0.5, 2])


@pytest.mark.parametrize("shape", [(), (3,), (4, 3), (2, 4, 3)])
def test_sigmoid_applies_beta_to_each_row(public, rng, shape):
    x = rng.normal(size=shape)
    beta = rng.random(shape[:-1])
    assert_allclose(public.sigmoid(x, beta=beta), expit((x.T * beta.T).T), rtol=1e-5)
    assert_allclose(public.sigmoid(x, beta=2), expit(2 * x), rtol=1e-5)


def test_spin_means_match_tanh(public):
    fields = np.array([-30, -1, 0, 0.4])
    samples = public.sample_spin(np.tile(fields, (50_000, 1)), seed=0, beta=0.5)
    assert_array_equal(np.unique(samples), [-1, 1])
    assert_allclose(samples.mean(axis=0), np.tanh(0.5 * fields), atol=0.02)


@pytest.mark.parametrize("std", [1, 0.1, [3, 0.5]])
def test_gaussian_samples_are_normal(public, rng, std):
    mean = rng.normal(size=(5000, 2))
    samples = public.sample_gaussian(mean, seed=0, std=std)
    assert kstest(((samples - mean) / std).ravel(), "norm").pvalue > 1e-3


def test_categorical_frequencies_match_softmax_of_each_group(public):
    logits = np.array([0, 1, -1e30, 2, 1])
    samples = public.sample_categorical(
        np.tile(logits, (2, 20_000, 1)), seed=0, group_sizes=[2, 3], beta=2
    ).reshape(-1, 5)
    assert (np.add.reduceat(samples, [0, 2], axis=1) == 1).all()
    expected = np.concatenate([softmax(2 * logits[:2]), softmax(2 * logits[2:])])
    assert_allclose(samples.mean(axis=0), expected, atol=0.007)
    assert_array_equal(public.sample_categorical([0, 99, 0]), [0, 1, 0])


@pytest.mark.parametrize("bit_generator", [np.random.PCG64, np.random.MT19937])
def test_generator_advances_and_reproduces(public, bit_generator):
    first, second = (np.random.Generator(bit_generator(0)) for _ in range(2))
    p = np.full(200, 0.5)
    samples = public.sample_bernoulli(p, first)
    assert_array_equal(public.sample_bernoulli(p, second), samples)
    assert (public.sample_bernoulli(p, first) != samples).any()


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("sigmoid", {}),
        ("softplus", {}),
        ("sample_bernoulli", {"seed": 0}),
        ("sample_spin", {"seed": 0}),
        ("sample_gaussian", {"seed": 0}),
        ("sample_gaussian", {"seed": 0, "std": 2}),
        ("sample_categorical", {"seed": 0}),
    ],
)
def test_out_may_overlap_input(public, rng, name, keywords, offset):
    buffer = rng.random((43, 5), np.float32)
    x = buffer[:40]
    out = buffer[offset : offset + 40] if offset else x
    expected = getattr(public, name)(x, **keywords)
    assert getattr(public, name)(x, **keywords, out=out) is out
    assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        ([[0, 0]] * 3, TypeError, "out must be a NumPy array, got list"),
        (np.empty((3, 2)), TypeError, "out must have dtype float32, got float64"),
        (np.empty((3, 2), ">f4"), TypeError, "out must have dtype float32"),
        (np.empty(6, "f4"), ValueError, r"out has shape \(6,\), expected \(3, 2\)"),
        (np.empty((2, 3), "f4").T, ValueError, "C-contiguous"),
        (np.frombuffer(bytes(24), "f4").reshape(3, 2), ValueError, "writable"),
    ],
)
def test_invalid_out_is_rejected(public, out, error, message):
    with pytest.raises(error, match=message):
        public.sigmoid(np.zeros((3, 2)), out=out)


@pytest.mark.parametrize(
    ("name", "values", "keywords", "message"),
    [
        ("sample_spin", [0, np.nan], {}, "fields must be finite"),
        ("sample_gaussian", [0, np.nan], {}, "mean must be finite"),
        ("sample_gaussian", [0, 0], {"std": -1}, "std must be at least 0"),
        ("sample_gaussian", [0, 0], {"std": [1, 1, 1]}, "std has shape"),
        ("sample_categorical", [0, np.nan], {}, "logits must be finite"),
        ("sample_categorical", [], {}, "at least one category"),
        ("sample_categorical", [0, 0], {"group_sizes": [2, 0]}, "group_sizes"),
        ("sample_categorical", [0, 0], {"group_sizes": [1]}, "group_sizes"),
    ],
)
def test_samplers_reject_invalid_arguments(public, name, values, keywords, message):
    with pytest.raises(ValueError, match=message):
        getattr(public, name)(values, **keywords)
