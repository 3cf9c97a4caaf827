"""The layers of a segmentation network in float64 NumPy, on arrays of shape (n, h, w, c)."""

import numpy as np

from dbnpipe.layers.convolution import TransposedConvolution
from dbnpipe.layers.image_layers import BatchNormalization, Concatenation, MaxPooling, Sum

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
}


def pad_images(images, padding):
    """A negative padding crops."""
    images = np.pad(images, [(0, 0), *((max(side, 0),) * 2 for side in padding), (0, 0)])
    top, left = (max(-side, 0) for side in padding)
    return images[:, top : images.shape[1] - top, left : images.shape[2] - left]


def convolve(images, filters, geometry):
    windows = np.lib.stride_tricks.sliding_window_view(
        pad_images(images, geometry.padding), geometry.filter_shape, axis=(1, 2)
    )
    windows = windows[:, :: geometry.strides[0], :: geometry.strides[1]]
    filters = filters.reshape(len(filters), *geometry.filter_shape, -1)
    return np.tensordot(windows, filters.astype(float), ([4, 5, 3], [1, 2, 3]))


def convolve_transposed(maps, filters, geometry):
    filters = filters.reshape(len(filters), *geometry.filter_shape, -1).astype(float)
    images = pad_images(np.zeros((len(maps), *geometry.image_shape)), geometry.padding)
    y_stride, x_stride = geometry.strides
    for y, x in np.ndindex(geometry.filter_shape):
        part = images[:, y::y_stride, x::x_stride][:, : maps.shape[1], : maps.shape[2]]
        part += maps @ filters[:, y, x]
    return pad_images(images, [-side for side in geometry.padding])


def compute_graph_outputs(graph, images, values_by_id, *, is_training):
    """`values_by_id` has the float64 values of each of the graph's parameters."""
    levels = [images.astype(float)]
    for layer, sources in zip(graph.layers, graph.list_sources(), strict=True):
        inputs = [levels[source] for source in sources]
        values = [values_by_id[id(parameter)] for parameter in layer.parameters]
        levels.append(_apply_layer(layer, inputs, values, is_training))
    return levels[-1]


def _apply_layer(layer, inputs, values, is_training):
    x = inputs[0]
    if isinstance(layer, Sum):
        return x + inputs[1]
    if isinstance(layer, Concatenation):
        return np.concatenate(inputs, axis=3)
    if isinstance(layer, MaxPooling):
        windows = np.lib.stride_tricks.sliding_window_view(x, layer.pool_shape, axis=(1, 2))
        return windows[:, :: layer.pool_shape[0], :: layer.pool_shape[1]].max(axis=(4, 5))
    if isinstance(layer, BatchNormalization):
        gain, bias, means, variances = values
        if is_training:
            means, variances = x.mean(axis=(0, 1, 2)), x.var(axis=(0, 1, 2))
        x = gain * (x - means) / np.sqrt(variances + 1e-4) + bias
    elif isinstance(layer.coupling, TransposedConvolution):
        x = convolve_transposed(x, values[0], layer.coupling.convolution.geometry) + sum(values[1:])
    else:
        x = convolve(x, values[0], layer.coupling.geometry) + sum(values[1:])
    return ACTIVATIONS[layer.activation](x)
