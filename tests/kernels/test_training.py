"""The public `update_weights` and `run_cd_step`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from threadpoolctl import threadpool_limits

from tests.support.numpy_reference import (
    enumerate_binary_states,
    fit_to_distribution,
    joint_distribution,
    to_float32,
)

MEAN_FUNCTIONS = {"bernoulli": expit, "spin": np.tanh, "gaussian": lambda z: z}


def create_parameters(rng, visible_count, hidden_count):
    shapes = [(visible_count, hidden_count), (visible_count,), (hidden_count,)]
    return [to_float32(rng, *shape) / 2 for shape in shapes]


def compute_update(parameters, positive, negative, learning_rate, weight_decay):
    """Return the parameters after a step, given the (v, h) of both phases."""

    def compute_statistics(v, h):
        return [v.T @ h / len(v), v.mean(axis=0), h.mean(axis=0)]

    penalties = [weight_decay * parameters[0], 0, 0]
    statistics = (compute_statistics(*positive), compute_statistics(*negative))
    return [
        value + learning_rate * (data_term - model_term - penalty)
        for value, data_term, model_term, penalty in zip(
            parameters, *statistics, penalties, strict=True
        )
    ]


def assert_parameters_close(actual, expected):
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert_allclose(np.asarray(actual_values), expected_values, atol=1e-5)


@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_update_with_both_phases_matches_numpy(public, rng, weight_decay):
    values, visible_bias, hidden_bias = parameters = create_parameters(rng, 45, 70)
    positive = (rng.integers(2, size=(45, 9)).T, rng.random((9, 70)))
    negative = (rng.random((4, 45)), rng.random((4, 70)))
    expected = compute_update(parameters, positive, negative, 0.3, weight_decay)
    weights = public.PackedWeights(values)
    biases = {"visible_bias": visible_bias, "hidden_bias": hidden_bias}
    public.update_weights(
        weights, *positive, 0.3, negative=negative, weight_decay=weight_decay, **biases
    )
    assert_parameters_close([weights, visible_bias, hidden_bias], expected)


def test_update_reads_factors_before_writing_overlapping_biases(public, rng):
    v, h = to_float32(rng, 2, 6)
    expected = [np.outer(v, h), h + v, v + h]
    weights = public.PackedWeights(np.zeros((6, 6)))
    public.update_weights(weights, v, h, 1, visible_bias=h, hidden_bias=v)
    assert_parameters_close([weights, h, v], expected)


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ({"weights": np.zeros((3, 2))}, TypeError, "weights must be PackedWeights"),
        ({"h": np.ones((5, 2))}, ValueError, "v has 4 rows, but h has 5"),
        ({"v": np.ones((0, 3))}, ValueError, "v must have at least one row"),
        ({"negative": np.ones((2, 3))}, TypeError, "negative must be a tuple"),
        ({"negative": (np.ones(3), np.ones(3))}, ValueError, r"negative\[1\] has shape"),
        ({"hidden_bias": np.zeros(2)}, TypeError, "hidden_bias must have dtype float32"),
        ({"learning_rate": np.nan}, ValueError, "learning_rate"),
    ],
)
def test_update_rejects_invalid_arguments_before_writing(public, override, error, message):
    weights = public.PackedWeights(np.zeros((3, 2)))
    valid = {"weights": weights, "v": np.ones((4, 3)), "h": np.ones((4, 2)), "learning_rate": 1}
    with pytest.raises(error, match=message):
        public.update_weights(**valid | override)
    assert not weights.to_numpy().any()


@pytest.mark.parametrize("units", MEAN_FUNCTIONS)
@pytest.mark.parametrize("chain_count", [None, 3])
def test_cd_step_applies_gradient_of_its_samples(public, rng, units, chain_count):
    values, *biases = create_parameters(rng, 9, 7)
    parameters = [values, *(bias.copy() for bias in biases)]
    weights = public.PackedWeights(values)
    v = rng.random((5, 9))
    persistent = chain_count and np.zeros((chain_count, 7), np.float32)
    settings = {"visible": units, "hidden": units, "weight_decay": 0.2, "persistent": persistent}
    samples = public.run_cd_step(v, weights, *biases, 0.1, seed=0, **settings)

    assert samples.shape == (chain_count or 5, 9)
    if units != "gaussian":
        assert set(samples.flat) == ({0, 1} if units == "bernoulli" else {-1, 1})
    phases = [(x, MEAN_FUNCTIONS[units](x @ values + parameters[2])) for x in (v, samples)]
    assert_parameters_close([weights, *biases], compute_update(parameters, *phases, 0.1, 0.2))


@pytest.mark.parametrize("steps", [1, 3])
def test_cd_samples_follow_enumerated_transition_matrix(public, rng, steps):
    values, *biases = create_parameters(rng, 4, 3)
    values *= 4  # slow mixing distinguishes the step counts
    joint = joint_distribution(values.astype(float), *biases)
    transitions = (joint / joint.sum(axis=1, keepdims=True)) @ (joint / joint.sum(axis=0)).T
    v = np.tile(enumerate_binary_states(4)[5], (20_000, 1))
    samples = public.run_cd_step(v, public.PackedWeights(values), *biases, 0, steps=steps, seed=0)
    assert fit_to_distribution(samples, np.linalg.matrix_power(transitions, steps)[5]) > 1e-3


def test_persistent_chains_converge_to_enumerated_distribution(public, rng):
    values, *biases = create_parameters(rng, 4, 3)
    weights = public.PackedWeights(values)
    chains = np.zeros((20_000, 3), np.float32)
    for _ in range(6):
        public.run_cd_step(np.ones(4), weights, *biases, 0, steps=2, persistent=chains, seed=rng)
    expected = joint_distribution(values.astype(float), *biases).sum(axis=0)
    assert fit_to_distribution(chains, expected) > 1e-3


def test_cd_step_is_independent_of_thread_count_and_of_out(public, rng):
    values, *initial_biases = create_parameters(rng, 300, 200)
    batch = rng.random((20, 300), np.float32)
    results = []
    for thread_count, out in [(1, None), (2, batch)]:
        weights = public.PackedWeights(values)
        biases = [bias.copy() for bias in initial_biases]
        with threadpool_limits(thread_count):
            samples = public.run_cd_step(batch, weights, *biases, 0.1, seed=1, out=out)
        results.append([samples, weights.to_numpy(), *biases])
    for first, second in zip(*results, strict=True):
        assert_array_equal(first, second)


@pytest.mark.parametrize("name", ["v", "weights", "visible_bias", "hidden_bias", "persistent"])
def test_cd_step_rejects_nan_without_changing_state(public, name):
    shapes = {
        "v": (4, 3),
        "weights": (3, 2),
        "visible_bias": 3,
        "hidden_bias": 2,
        "persistent": (5, 2),
    }
    arguments = {key: np.ones(shape, np.float32) for key, shape in shapes.items()}
    arguments[name].flat[0] = np.nan
    expected = [array.copy() for array in arguments.values()]
    arguments["weights"] = public.PackedWeights(arguments["weights"])
    with pytest.raises(ValueError, match=f"{name} must be finite"):
        public.run_cd_step(**arguments, learning_rate=0.1)
    assert_parameters_close(arguments.values(), expected)
