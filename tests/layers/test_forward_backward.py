"""The forward and backward passes, run directly and recorded in graphs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.forward_backward import ForwardBackward
from dbnpipe.layers.network import Network
from tests.support.numpy_reference import (
    ACTIVATIONS,
    compute_finite_differences,
    to_float32,
)

ROW_COUNT = 3


@pytest.fixture(params=["untransposed", "transposed"])
def network(request, rng):
    network = Network.create_random([4, 5, 3, 2], ["tanh", "sigmoid", "sigmoid"], CounterRNG(0))
    for layer in network.layers:
        layer.bias[:] = to_float32(rng, len(layer.bias))
    if request.param == "transposed":
        last = network.layers[-1]
        last.coupling = Dense(CPU.pack_matrix(last.coupling.to_numpy().T), transposed=True)
    return network


@pytest.fixture
def x(rng):
    return to_float32(rng, ROW_COUNT, 4)


def compute_reference_logits(network, x):
    for layer in network.layers:
        logits = x @ layer.coupling.to_numpy().astype(float) + layer.bias
        x = ACTIVATIONS[layer.activation](logits)
    return logits


def compute_reference_input_gradient(network, x):
    def sum_logits(x):
        return compute_reference_logits(network, x).sum()

    return compute_finite_differences(sum_logits, [x.astype(float)])[0]


def test_network_forward_matches_reference(network, x):
    expected = compute_reference_logits(network, x)
    assert_allclose(network.forward(x, logits=True), expected, atol=1e-5)
    out = np.empty((ROW_COUNT, 2), np.float32)
    assert network.forward(x, out) is out
    assert_allclose(out, ACTIVATIONS["sigmoid"](expected), atol=1e-5)


def test_input_gradient_matches_finite_differences(network, x):
    passes = ForwardBackward(network, ROW_COUNT)
    logits = passes.forward(x)
    assert_allclose(logits, compute_reference_logits(network, x), atol=1e-5)
    logits[:] = 1
    expected = compute_reference_input_gradient(network, x)
    assert_allclose(passes.compute_input_gradient(), expected, atol=1e-5)


def test_input_gradient_calls_follow_x_and_add_offset(network, x, rng):
    out = np.empty_like(x)
    calls = ForwardBackward(network, ROW_COUNT).list_input_gradient_calls(x, out=out, offset=out)
    for _ in range(2):
        x[:] = to_float32(rng, *x.shape)
        out[:] = 7
        for call in calls:
            call()
        assert_allclose(out, compute_reference_input_gradient(network, x) + 7, atol=1e-5)


def test_backward_pass_drops_same_units_as_forward_pass(network, x):
    passes = ForwardBackward(network, ROW_COUNT, [0, 0.5, 0])
    passes.forward(x, CounterRNG(0))
    passes.compute_input_gradient()
    is_dropped = passes.activations[1] == 0
    assert 0 < is_dropped.mean() < 1
    assert_array_equal(passes.deltas[1] == 0, is_dropped)
