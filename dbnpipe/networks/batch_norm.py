"""Batch normalization of an MLP during training. The fitted network is a plain chain again."""

import numpy as np

from dbnpipe.backend import Float32Array
from dbnpipe.errors import InputError
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.image_layers import NORMALIZATION_EPSILON, BatchNormalization
from dbnpipe.layers.network import Layer, Network

type NormalizedNetwork = Network[Layer | BatchNormalization]


def insert_batch_norm(
    network: Network, rows: Float32Array, *, keep_outputs: bool = True
) -> NormalizedNetwork:
    """Normalize the pre-activations of each dense hidden layer.

    Parameters
    ----------
    network : Network
        A chain on the host, whose couplings the result shares.
    rows : ndarray of shape (row_count, input_count)
        A sample of the inputs, which gives the initial means and variances.
    keep_outputs : bool
        Whether the gains and biases undo the normalization. Otherwise they are 1 and 0, which
        suits random weights.
    """
    *hidden_layers, output_layer = network.layers
    layers: list[Layer | BatchNormalization] = []
    for layer in hidden_layers:
        parts: list[Layer | BatchNormalization] = [layer]
        if isinstance(layer.coupling, Dense):
            parts = _split_layer(layer, rows, keep_outputs)
        rows = Network(parts).forward(rows)
        layers += parts
    return Network([*layers, output_layer])


def _split_layer(
    layer: Layer, rows: Float32Array, keep_outputs: bool
) -> list[Layer | BatchNormalization]:
    """Return a linear layer, and a normalization that applies the bias and the activation."""
    if layer.activation != "relu":
        raise InputError(
            f"batch_norm needs 'relu' hidden layers, but the network has {layer.activation!r} "
            "ones; set init='random' with activation='relu', or pretrain.hidden='rectified'"
        )
    linear = Layer(layer.coupling, np.zeros(0, np.float32), "identity")
    products = Network([linear]).forward(rows)
    normalization = BatchNormalization.create_identity([1, 1, layer.output_count], "relu")
    normalization.means[:] = products.mean(axis=0)
    normalization.variances[:] = products.var(axis=0)
    if keep_outputs:
        normalization.gain[:] = np.sqrt(normalization.variances + NORMALIZATION_EPSILON)
        normalization.bias[:] = layer.bias + normalization.means
    return [linear, normalization]


def fold_batch_norm(network: NormalizedNetwork) -> Network:
    """Return a chain in which each normalization is part of the preceding weights and biases."""
    layers: list[Layer] = []
    for layer in network.layers:
        if isinstance(layer, BatchNormalization):
            factors, bias = layer.compute_affine_map()
            weights = layers.pop().coupling.to_numpy() * factors
            layers.append(Layer.from_arrays(weights, bias, layer.activation))
        else:
            layers.append(layer)
    return Network(layers)
