"""Backpropagation against finite differences, and the max-norm constraint."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax

from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.network import Layer, Network
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.elastic_distortion import DistortedObjective, ElasticDistortion
from dbnpipe.networks.losses import ReconstructionLoss, SoftmaxCrossEntropy
from tests.support.numpy_reference import (
    ACTIVATIONS,
    collect_gradients,
    compute_finite_differences,
    convolve,
    to_float32,
    to_numpy,
)

# Each loss with its reference implementation, a function of the logits z and the targets y.
LOSSES = {
    "softmax": (SoftmaxCrossEntropy(), lambda z, y: -log_softmax(z, axis=1)[np.arange(len(y)), y]),
    "binary_cross_entropy": (
        ReconstructionLoss("sigmoid", squared=False),
        lambda z, y: np.logaddexp(0, z) - z * y,
    ),
    "squared_sigmoid": (
        ReconstructionLoss("sigmoid", squared=True),
        lambda z, y: (expit(z) - y) ** 2,
    ),
    "squared_linear": (ReconstructionLoss("identity", squared=True), lambda z, y: (z - y) ** 2),
}


@pytest.mark.parametrize("row_count", [5, 40])
@pytest.mark.parametrize("dropout_rate", [0, 0.3])
@pytest.mark.parametrize("loss_name", LOSSES)
def test_dense_gradients_match_finite_differences(rng, loss_name, dropout_rate, row_count):
    activations = ["tanh", "relu", "sigmoid", "identity", "identity"]
    network = Network.create_random([4, 5, 6, 5, 3, 4], activations, CounterRNG(0))
    output_layer = network.layers[-1]
    transposed_weights = CPU.pack_matrix(output_layer.coupling.to_numpy().T)
    output_layer.coupling = Dense(transposed_weights, transposed=True)
    for layer in network.layers:
        layer.bias[:] = to_float32(rng, len(layer.bias))
    loss, compute_reference_losses = LOSSES[loss_name]
    x = to_float32(rng, row_count, 4)
    if loss_name == "softmax":
        targets = rng.integers(4, size=row_count)
    else:
        targets = rng.random((row_count, 4), np.float32)

    objective = Backpropagation("network", network, loss, [dropout_rate] * 5, CounterRNG(1))
    gradients = collect_gradients(objective, [x, targets])

    no_masks = [1] * 5
    dropout_masks = no_masks
    if dropout_rate:
        layer_inputs = objective.get_forward_backward(row_count).activations[:-1]
        dropout_masks = [(inputs != 0) / (1 - dropout_rate) for inputs in layer_inputs]

    def compute_mean_loss(*parameters, masks=dropout_masks):
        outputs = x
        for index, layer in enumerate(network.layers):
            weights, bias = parameters[2 * index : 2 * index + 2]
            if layer is output_layer:
                weights = weights.T
            outputs = ACTIVATIONS[layer.activation](outputs * masks[index] @ weights + bias)
        return compute_reference_losses(outputs, targets).sum() / row_count

    parameters = [to_numpy(parameter) for parameter in network.parameters]
    expected_gradients = compute_finite_differences(compute_mean_loss, parameters)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert_allclose(gradient, expected, atol=1e-4)
    reported_loss = objective.compute_metrics([x, targets])["loss"].mean()
    assert reported_loss == pytest.approx(compute_mean_loss(*parameters, masks=no_masks), rel=1e-5)


def test_convolutional_gradients_match_finite_differences(rng):
    x = to_float32(rng, 4, 10 * 9 * 2)
    labels = rng.integers(3, size=4)
    model_rng = CounterRNG(0)
    network = Network(
        [
            Layer.create_convolutional([10, 9, 2], 3, 2, 2, "tanh", model_rng),
            Layer.create_convolutional([4, 4, 3], 2, 3, 1, "sigmoid", model_rng),
            Layer.create_random(8, 3, "identity", model_rng),
        ]
    )

    def compute_mean_loss(w1, b1, w2, b2, w3, b3):
        hidden = np.tanh(convolve(x, w1, (10, 9, 2), 2, 2) + np.tile(b1, 16))
        hidden = expit(convolve(hidden, w2, (4, 4, 3), 3, 1) + np.tile(b2, 4))
        return -log_softmax(hidden @ w3 + b3, axis=1)[np.arange(4), labels].mean()

    objective = Backpropagation("network", network, SoftmaxCrossEntropy(), (), model_rng)
    gradients = collect_gradients(objective, [x, labels])

    parameters = [to_numpy(parameter) for parameter in network.parameters]
    expected_gradients = compute_finite_differences(compute_mean_loss, parameters)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert_allclose(gradient, expected, atol=1e-4)


@pytest.mark.parametrize("is_distorted", [False, True])
def test_max_norm_clips_hidden_weights_only_in_after_step(rng, is_distorted):
    network = Network.create_random([9, 6, 3], ["tanh", "identity"], CounterRNG(0))
    hidden, output = (layer.coupling for layer in network.layers)
    initial_hidden_weights = hidden.to_numpy()
    initial_output_weights = output.to_numpy()
    objective = Backpropagation(
        "network", network, SoftmaxCrossEntropy(), (), CounterRNG(1), max_norm=0.1
    )
    if is_distorted:
        distortion = ElasticDistortion((3, 3, 1), 0.5)
        objective = DistortedObjective(objective, distortion, is_autoencoder=False)

    collect_gradients(objective, [to_float32(rng, 4, 9), rng.integers(3, size=4)])
    assert_array_equal(hidden.to_numpy(), initial_hidden_weights)

    objective.after_step()
    assert_allclose(np.linalg.norm(hidden.to_numpy(), axis=0), 0.1, rtol=1e-5)
    assert_array_equal(output.to_numpy(), initial_output_weights)
