"""A recurrent network in float64 NumPy, one sequence and one step at a time."""

import numpy as np
from scipy.special import expit

from dbnpipe.backend import CPU

ACTIVATIONS = {"tanh": np.tanh, "sigmoid": expit, "relu": lambda z: np.maximum(z, 0)}


def copy_parameters(parameters):
    """Return float64 copies, by the `id` of each parameter."""
    return {id(item): CPU.copy_to_host(item).astype(float) for item in parameters}


def run_direction(layer, values, inputs):
    size = layer.unit_count
    state = values.get(id(layer.initial_state), np.zeros(layer.state_width))
    output, cell = state[:size], state[size:]
    outputs = np.empty((len(inputs), size))
    for time in range(len(inputs))[:: -1 if layer.is_reversed else 1]:
        z = inputs[time] @ values[id(layer.input_weights)] + values[id(layer.bias)]
        z += output @ values[id(layer.weights)]
        if layer.cell == "lstm":
            input_gate, forget_gate, candidate, output_gate = np.split(z, 4)
            cell = expit(forget_gate) * cell + expit(input_gate) * np.tanh(candidate)
            output = expit(output_gate) * np.tanh(cell)
        else:
            output = ACTIVATIONS[layer.cell](z)
        outputs[time] = output
    return outputs


def compute_outputs(network, values, codes, features):
    """Return one sequence's outputs, given each step's embedding rows, its features, or both."""
    parts = []
    if codes is not None:
        table = values[id(network.embeddings)]
        padding = np.zeros((network.window // 2, codes.shape[1]), int)
        embeddings = table[np.vstack([padding, codes, padding])].sum(axis=1)
        parts = [embeddings[shift : shift + len(codes)] for shift in range(network.window)]
    outputs = np.hstack(parts if features is None else [*parts, features])
    for directions in network.layers:
        outputs = np.hstack([run_direction(layer, values, outputs) for layer in directions])
    if network.readout == "previous":
        outputs = np.vstack([np.zeros(outputs.shape[1]), outputs[:-1]])
    elif network.readout != "current":
        outputs = getattr(outputs, network.readout)(axis=0, keepdims=True)
    return outputs @ values[id(network.weights)] + values[id(network.bias)]


def store_gradients(gradients):
    """Return each factored gradient as an array, by the `id` of its parameter."""
    arrays = {}
    for parameter, gradient in gradients:
        total = CPU.zeros_like(parameter)
        CPU.accumulate_gradient(total, gradient)
        arrays[id(parameter)] = CPU.copy_to_host(total)
    return arrays


def assert_gradients_match(compute_loss, values, gradients, generator):
    """Compare with central differences of `compute_loss`, along random directions."""
    assert gradients.keys() == values.keys()
    for key, gradient in gradients.items():
        for _ in range(2):
            direction = generator.normal(size=gradient.shape)
            higher, lower = (
                compute_loss(values | {key: values[key] + step * direction})
                for step in (1e-6, -1e-6)
            )
            tolerance = 1e-4 * np.linalg.norm(gradient) + 1e-6
            assert abs((higher - lower) / 2e-6 - (gradient * direction).sum()) < tolerance
