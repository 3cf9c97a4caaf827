"""Conversion of pretrained layers to feed-forward networks.

All weights are copied, so an unrolled encoder and decoder are untied.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logit

from dbnpipe.boltzmann.machine import LayerState
from dbnpipe.boltzmann.mean_field import run_mean_field
from dbnpipe.boltzmann.units import MIN_PROBABILITY, Categorical, DoubleRelu
from dbnpipe.errors import InputError
from dbnpipe.estimators.autoencoder import Autoencoder
from dbnpipe.estimators.boltzmann_base import BoltzmannEstimator
from dbnpipe.estimators.convolutional import ConvolutionalRBM
from dbnpipe.estimators.rbm import RBM
from dbnpipe.layers.network import Layer, Network

type LayerEstimator = RBM | ConvolutionalRBM | Autoencoder


def unroll_encoder(stack: Sequence[LayerEstimator]) -> Network:
    """Create the network that computes the hidden means of `stack`, from the bottom up."""
    for model in stack:
        if isinstance(model.get_stack_level().output_units, Categorical | DoubleRelu):
            raise InputError("a network cannot start from categorical or dReLU hidden units")
    return Network([create_encoder_layer(model) for model in stack])


def unroll_decoder(stack: Sequence[LayerEstimator]) -> Network:
    """Create the network that computes the visible means of `stack`, from the top down."""
    return Network([_create_decoder_layer(model) for model in reversed(stack)])


def create_encoder_layer(model: Autoencoder | BoltzmannEstimator[Any]) -> Layer:
    """Create the layer that maps preprocessed rows to the first hidden layer of `model`.

    Any class units are fixed at their means, which become part of the bias.
    """
    if isinstance(model, Autoencoder):
        return _copy_only_layer(model.encoder_)
    visible_encoder = model.visible_encoder_
    if visible_encoder.category_values is not None:
        raise InputError(
            "a network cannot start from categorical units over numeric columns; "
            "name those columns in data.categories"
        )
    if isinstance(model, ConvolutionalRBM):
        return _create_convolutional_layer(model)

    machine = model.machine_
    hidden_units = machine.layers[1]
    bias = hidden_units.bias
    if not visible_encoder.is_identity:
        # The visible state of an all-zero row, with NaN in the class units.
        origin = np.full(len(machine.layers[0]), np.nan, np.float32)
        offset = np.asarray(visible_encoder.offset)
        origin[: visible_encoder.unit_count] = -offset / visible_encoder.scale
        bias = bias + np.einsum("i,ji", machine.impute_means(origin), model.components_)
    gain = 2 if 1 in machine.doubled_layers else 1
    weights = model.get_weights_by_column()
    return Layer.from_arrays(gain * weights, gain * bias, hidden_units.activation)


def _copy_only_layer(network: Network) -> Layer:
    (layer,) = network.layers
    return Layer.from_arrays(layer.coupling.to_numpy(), layer.bias, layer.activation)


def _create_convolutional_layer(rbm: ConvolutionalRBM) -> Layer:
    """Approximate probabilistic max-pooling by the sigmoid of each pool's largest input."""
    if not rbm.visible_encoder_.is_identity or rbm.machine_.log_stds is not None:
        raise InputError(
            "a network cannot start from a convolutional RBM with learned variances; set frozen"
        )
    coupling = replace(deepcopy(rbm.convolution), unpooled=False)
    filter_biases = rbm.machine_.layers[1].bias[: rbm.n_components].copy()
    return Layer(coupling, filter_biases, "sigmoid")


def _create_decoder_layer(model: LayerEstimator) -> Layer:
    if isinstance(model, Autoencoder):
        return _copy_only_layer(model.decoder_)
    if isinstance(model, ConvolutionalRBM):
        raise InputError("convolutional RBMs cannot be unrolled into an autoencoder")
    if model.visible_encoder_.source_columns is not None:
        return _linearize_visible_means(model)

    machine = model.machine_
    _, visible_units = next(machine.layers[0].iterate_segments())
    gain = 2 if 0 in machine.doubled_layers else 1
    transposed_weights = machine.couplings[0].to_numpy().T
    weights = machine.unstandardize(transposed_weights * machine.keep_probability * gain)
    bias = machine.unstandardize(machine.layers[0].bias * gain)
    unit_count = model.visible_encoder_.unit_count  # excludes any class units
    return Layer.from_arrays(weights[:, :unit_count], bias[:unit_count], visible_units.activation)


def _linearize_visible_means(rbm: RBM) -> Layer:
    """Approximate the visible means to first order, around the hidden means of the mean row.

    Visible units of mixed kinds need this, because a layer has only one activation.
    """
    machine = rbm.machine_
    assert machine.visible_means is not None
    center = run_mean_field(machine, machine.visible_means[None])[1].value
    # Row 0 is the center, and row j + 1 has hidden unit j increased by 1.
    hidden = LayerState(np.vstack([center, center + np.eye(center.size, dtype=np.float32)]))
    visible_means = machine.compute_visible_means([hidden, hidden])
    outputs = rbm.visible_encoder_.decode(machine.unstandardize(visible_means))

    activation = "identity"
    if rbm.preprocessor_.in_unit_range and rbm.visible != "gaussian":
        activation = "sigmoid"
        outputs = logit(outputs.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
    weights = outputs[1:] - outputs[0]
    bias = outputs[0] - np.einsum("i,ij", center[0], weights)
    return Layer.from_arrays(weights, bias, activation)
