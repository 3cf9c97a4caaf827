"""The graphs of couplings and of feed-forward networks."""

import math

import numpy as np

from dbnpipe.backend import CPU, EmbeddingKind, Float32Array
from dbnpipe.export.graph import Tensor, make_unsupported_error
from dbnpipe.layers.base import Coupling
from dbnpipe.layers.convolution import Convolution, TransposedConvolution
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.embedding import Embedding
from dbnpipe.layers.network import Network
from dbnpipe.layers.tiled import TiledWeights

OPERATOR_BY_ACTIVATION = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}


def apply_network(x: Tensor, network: Network) -> Tensor:
    """Add `Network.forward`."""
    for layer in network.layers:
        coupling = layer.coupling
        assert not isinstance(coupling, TransposedConvolution)  # only a Segmenter has one
        bias = np.tile(layer.bias, coupling.shape[1] // len(layer.bias))  # it may be per filter
        x = apply_activation(propagate_up(x, coupling) + bias, layer.activation)
    return x


def apply_activation(x: Tensor, activation: str) -> Tensor:
    if activation == "identity":
        return x
    if activation not in OPERATOR_BY_ACTIVATION:
        raise make_unsupported_error(f"the activation {activation!r}")
    return x.apply(OPERATOR_BY_ACTIVATION[activation])


def propagate_up(x: Tensor, coupling: Coupling | Embedding) -> Tensor:
    """Add ``x @ W``."""
    if isinstance(coupling, Embedding):
        return _embed_rows(x, coupling)
    if isinstance(coupling, Convolution):
        return _apply_convolution(x, coupling)
    return x @ _get_dense_weights(coupling)


def propagate_down(x: Tensor, coupling: Coupling) -> Tensor:
    """Add ``x @ W.T``, for a coupling of a Boltzmann machine."""
    if isinstance(coupling, Convolution):
        return _convolve_transposed(x, coupling)
    return x.apply("Gemm", _get_dense_weights(coupling), transB=1)


def _get_dense_weights(coupling: Coupling) -> Float32Array:
    if not isinstance(coupling, Dense | TiledWeights):
        raise make_unsupported_error(f"the coupling {type(coupling).__name__}")
    return coupling.to_numpy()


def _get_filters(convolution: Convolution) -> Float32Array:
    """Return the filters, of shape (filter_count, channel_count, filter_size, filter_size)."""
    return convolution.get_filters().reshape(-1, *convolution.filter_shape).transpose(0, 3, 1, 2)


def _apply_convolution(x: Tensor, convolution: Convolution) -> Tensor:
    height, width, filter_count = convolution.output_image_shape
    pool = convolution.pool_size
    images = x.reshape_rows(*convolution.image_shape).transpose(0, 3, 1, 2)
    maps = images.apply("Conv", _get_filters(convolution))
    if convolution.unpooled:
        maps = maps.slice(0, height * pool, axis=2).slice(0, width * pool, axis=3)
        maps = maps.reshape_rows(filter_count, height, pool, width, pool)
        return maps.transpose(0, 2, 4, 3, 5, 1).reshape_rows(convolution.shape[1])
    if pool > 1:
        maps = maps.apply("MaxPool", kernel_shape=[pool, pool], strides=[pool, pool])
    return maps.transpose(0, 2, 3, 1).reshape_rows(convolution.shape[1])


def _convolve_transposed(x: Tensor, convolution: Convolution) -> Tensor:
    assert convolution.unpooled
    height, width, filter_count = convolution.output_image_shape
    pool = convolution.pool_size
    maps = x.reshape_rows(height, width, pool, pool, filter_count).transpose(0, 5, 1, 3, 2, 4)
    maps = maps.reshape_rows(filter_count, height * pool, width * pool)
    images = maps.apply("ConvTranspose", _get_filters(convolution))
    margins = [(side - convolution.filter_size + 1) % pool for side in convolution.image_shape[:2]]
    images = images.pad_end([0, 0, *margins])  # the pixels that no whole pool covers
    return images.transpose(0, 2, 3, 1).reshape_rows(math.prod(convolution.image_shape))


def _embed_rows(x: Tensor, embedding: Embedding) -> Tensor:
    """Evaluate every kind of input as a piecewise-linear function with knots at integers."""
    table_parts = []
    limits = []
    factors = []
    for kind, _, first_row, row_count in embedding.inputs.tolist():
        if kind == EmbeddingKind.LOOKUP:  # the first and the last knot are invalid codes
            knots, factor = np.arange(-1, row_count + 2), 1
        elif kind == EmbeddingKind.SPLINE:
            knots, factor = np.arange(row_count), row_count - 1
        else:
            knots, factor = np.arange(2), 1
        layout = embedding.layout._replace(inputs=np.array([[kind, 0, first_row, row_count]]))
        values = CPU.allocate_aligned(len(knots), embedding.weights.shape[1])
        points = (knots[:, None] / factor).astype(np.float32)
        CPU.embed_rows(embedding.weights, layout, points, values)
        table_parts.append(values)
        limits.append((knots[0], knots[-2]))
        factors.append(factor)

    lower, upper = np.transpose(limits)
    first_rows = np.cumsum([0, *map(len, table_parts[:-1])])
    positions = x * factors
    intervals = positions.apply("Floor").clip(lower, upper)
    fractions = positions - intervals
    rows = intervals.cast(np.int64) + (first_rows - lower)

    # Each group is padded to one size with copies of input 0, which get the weight 0.
    groups = embedding.inputs[:, 1]
    sizes = np.bincount(groups)
    is_used = np.arange(sizes.max()) < sizes[:, None]
    members = np.zeros(is_used.shape, np.intp)
    members[is_used] = np.argsort(groups, kind="stable")
    rows = rows.take(members)
    upper_weights = fractions.take(members) * is_used
    lower_weights = upper_weights * -1 + is_used
    weights = lower_weights.apply("Concat", upper_weights, axis=2).expand_dims(3)
    table = x.graph.to_tensor(np.vstack(table_parts), np.float32)
    vectors = table.take(rows.apply("Concat", rows + 1, axis=2), axis=0)
    return (vectors * weights).sum(axis=2).reshape_rows(embedding.shape[1])
