"""The public `PackedWeights`, `propagate_up`, `propagate_down` and `compute_free_energy`."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.special import expit, logsumexp

from tests.support.numpy_reference import enumerate_binary_states, to_float32

ACTIVATIONS = {
    "sigmoid": expit,
    "tanh": np.tanh,
    "identity": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "softplus": lambda z: np.logaddexp(0, z),
}


def test_packed_weights_convert_to_and_from_arrays(public, rng):
    values = rng.integers(-9, 9, (70, 33)).T
    weights = public.PackedWeights(values)
    copies = [weights.copy(), copy.copy(weights), copy.deepcopy(weights)]
    weights.assign(2 * values)
    assert weights.shape == (33, 70)
    assert_array_equal(np.asarray(weights), (2 * values).astype(np.float32), strict=True)
    for independent in copies:
        assert_array_equal(independent.to_numpy(), values)
    with pytest.raises(ValueError, match=r"expected \(33, 70\)"):
        weights.assign(values.T)
    with pytest.raises(TypeError):
        weights -= values


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("batch_shape", [(), (0,), (5,), (40,)])
def test_means_match_numpy(public, rng, activation, batch_shape):
    values = rng.normal(0, 0.2, (45, 70))
    beta = rng.random(batch_shape)
    for propagate, matrix in [(public.propagate_up, values), (public.propagate_down, values.T)]:
        x = rng.normal(size=(*batch_shape, 2 * len(matrix)))[..., ::2]
        bias = rng.normal(size=matrix.shape[1])
        expected = ACTIVATIONS[activation](beta[..., None] * (x @ matrix + bias))
        for weights in (values, public.PackedWeights(values)):
            assert_allclose(propagate(x, weights, bias, activation, beta=beta), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "compute_variance"),
    [("sigmoid", lambda m: m * (1 - m)), ("tanh", lambda m: 1 - m**2), ("identity", np.ones_like)],
)
def test_samples_have_expected_moments(public, rng, activation, compute_variance):
    values = rng.normal(size=(3, 4))
    v = np.ones((20_000, 3))
    means, samples = public.propagate_up(v, values, None, activation, sample=True, beta=0.5, seed=0)
    expected = ACTIVATIONS[activation](0.5 * values.sum(axis=0))
    assert_allclose(means[-1], expected, atol=1e-5)
    assert_allclose(samples.mean(axis=0), expected, atol=0.03)
    assert_allclose(samples.var(axis=0), compute_variance(expected), atol=0.04)


def test_outputs_may_overlap_inputs(public, rng):
    weights = public.PackedWeights(to_float32(rng, 200, 200) / 10)
    for propagate in (public.propagate_up, public.propagate_down):
        x, samples = to_float32(rng, 2, 40, 200)
        arguments = (x, weights, samples[0])
        settings = {"sample": True, "beta": x[1, :40], "seed": 0}
        expected = propagate(*arguments, **settings)
        actual = propagate(*arguments, **settings, out=(x, samples))
        assert actual[0] is x
        assert actual[1] is samples
        assert_array_equal(actual, expected)


SHARED_OUTPUT = np.empty((2, 4), np.float32)


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ({"v": np.ones((2, 4))}, ValueError, r"v has shape \(2, 4\)"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\)"),
        ({"beta": np.ones(3)}, ValueError, r"beta has shape \(3,\)"),
        ({"beta": np.nan}, ValueError, "beta must be finite"),
        ({"activation": "softplus"}, ValueError, "activation with sample=True must be one of"),
        ({"v": csr_array(np.ones((2, 3)))}, TypeError, "need dense arrays, got csr_array"),
        ({"sample": False, "seed": 0}, ValueError, "seed requires sample=True"),
        ({"seed": 0.5}, TypeError, "seed must be"),
        ({"out": SHARED_OUTPUT}, TypeError, "out must be a tuple"),
        ({"out": (SHARED_OUTPUT, SHARED_OUTPUT)}, ValueError, "must not share memory"),
        ({"out": (None, np.empty((2, 4)))}, TypeError, r"out\[1\] must have dtype float32"),
        ({"v": [[0, np.nan, 0]]}, ValueError, "v must be finite"),
        ({"bias": [0, 0, 0, np.nan]}, ValueError, "bias must be finite"),
        ({"weights": np.full((3, 4), np.nan)}, ValueError, "weights must be finite"),
        ({"weights": np.full((3, 4), 3e38), "beta": 0}, ValueError, "overflow"),
    ],
)
def test_propagation_rejects_invalid_arguments(public, override, error, message):
    valid = {"v": np.ones((2, 3)), "weights": np.ones((3, 4)), "sample": True}
    with pytest.raises(error, match=message):
        public.propagate_up(**valid | override)


@pytest.mark.parametrize("visible", ["bernoulli", "spin", "gaussian"])
@pytest.mark.parametrize("hidden", ["bernoulli", "spin", "gaussian"])
def test_free_energy_matches_sum_over_hidden_states(public, rng, visible, hidden):
    weights, visible_bias, hidden_bias = (rng.normal(0, 0.5, size) for size in [(5, 2), 5, 2])
    bits = rng.integers(2, size=(6, 5))
    v = {"bernoulli": bits, "spin": 2 * bits - 1, "gaussian": rng.normal(size=(6, 5))}[visible]
    beta = rng.random(6)
    h = enumerate_binary_states(2)
    log_measure = 0
    if hidden == "spin":
        h = 2 * h - 1
    elif hidden == "gaussian":  # quadrature
        h = np.mgrid[-12:12:0.5, -12:12:0.5].reshape(2, -1).T
        log_measure = np.log(0.5**2) - (h**2).sum(axis=1) / 2
    logits = beta[:, None] * (v @ weights @ h.T + (v @ visible_bias)[:, None] + h @ hidden_bias)
    expected = -logsumexp(logits + log_measure, axis=1)
    if visible == "gaussian":
        expected += (v**2).sum(axis=1) / 2

    parameters = (public.PackedWeights(weights), visible_bias, hidden_bias)
    units = {"visible": visible, "hidden": hidden}
    out = np.empty(6)
    assert public.compute_free_energy(v, *parameters, **units, beta=beta, out=out) is out
    assert_allclose(out, expected, atol=1e-5)
    assert public.compute_free_energy(v[0], *parameters, **units, beta=beta[0]) == out[0]
