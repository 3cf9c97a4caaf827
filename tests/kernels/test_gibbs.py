"""The public `gibbs`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from tests.support.numpy_reference import fit_to_distribution, joint_distribution, to_float32


def test_gibbs_converges_to_enumerated_distribution(public, rng):
    parameters = (to_float32(rng, 5, 4), to_float32(rng, 5) / 2, to_float32(rng, 4) / 2)
    expected = joint_distribution(*(parameter.astype(float) for parameter in parameters)).sum(1)
    initial = np.zeros((100_000, 5))
    assert fit_to_distribution(public.gibbs(initial, *parameters, 30, seed=0), expected) > 1e-3
    assert fit_to_distribution(public.gibbs(initial, *parameters, 1, seed=0), expected) < 1e-9


def test_tempered_visible_and_hidden_states_follow_joint_distribution(public, rng):
    parameters = (to_float32(rng, 3, 2), to_float32(rng, 3), to_float32(rng, 2))
    betas = np.repeat([1.0, 0.3], 10_001)
    initial = np.zeros((len(betas), 3))
    states = public.gibbs(initial, *parameters, 15, rng, beta=betas, return_hidden=True)
    for beta in np.unique(betas):
        expected = joint_distribution(*(beta * parameter for parameter in parameters))
        assert fit_to_distribution(np.hstack(states)[betas == beta], expected.ravel()) > 1e-3


def test_gibbs_in_place_on_packed_weights_gives_same_samples(public, rng):
    values, *biases = (to_float32(rng, 30, 20), to_float32(rng, 30), to_float32(rng, 20))
    v = rng.random((40, 30), np.float32)
    expected = public.gibbs(v, values, *biases, 3, 0)
    weights = public.PackedWeights(values)
    visible, hidden = public.gibbs(v, weights, *biases, 3, 0, return_hidden=True, out=(v, None))
    assert visible is v
    assert hidden.shape == (40, 20)
    assert_array_equal(v, expected)


@pytest.mark.parametrize("chain_count", [1, 20, 700])
def test_gibbs_is_independent_of_thread_count(public, rng, chain_count):
    parameters = (to_float32(rng, 400, 300) / 9, to_float32(rng, 400), to_float32(rng, 300))
    initial = rng.random((chain_count, 400))
    results = []
    for thread_count in (1, 2, 5):
        with threadpool_limits(thread_count):
            results.append(public.gibbs(initial, *parameters, steps=3, seed=7))
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])
    assert_array_equal(public.gibbs(initial[0], *parameters, steps=3, seed=7), results[0][0])


def test_gibbs_accepts_zero_chains_and_zero_steps(public):
    parameters = (np.ones((3, 2)), np.zeros(3), np.zeros(2))
    assert public.gibbs(np.zeros((0, 3)), *parameters).shape == (0, 3)
    assert_array_equal(public.gibbs([1, 0, 1], *parameters, steps=0), [1, 0, 1])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"v": np.zeros((2, 4))}, "v has shape"),
        ({"weights": np.zeros(3)}, "must be a matrix"),
        ({"visible_bias": np.zeros(2)}, "visible_bias has shape"),
        ({"hidden_bias": np.zeros((1, 2))}, "hidden_bias has shape"),
        ({"weights": np.full((3, 2), np.nan)}, "weights must be finite"),
        ({"steps": -1}, "steps"),
        ({"steps": 0, "return_hidden": True}, "steps must be at least 1"),
    ],
)
def test_gibbs_rejects_invalid_arguments(public, override, message):
    valid = {"v": [0] * 3, "weights": [[0, 0]] * 3, "visible_bias": [0] * 3, "hidden_bias": [0, 0]}
    with pytest.raises(ValueError, match=message):
        public.gibbs(**valid | override)
