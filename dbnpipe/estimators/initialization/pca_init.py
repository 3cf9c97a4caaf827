"""An autoencoder that initially computes PCA, and has spare units with which to improve on it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dbnpipe.backend import Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.estimators.encoder_base import EncoderDecoder
from dbnpipe.layers.network import Layer, Network
from dbnpipe.preprocessing.image_whitener import ImageWhitener
from dbnpipe.preprocessing.whitener import Whitener
from dbnpipe.utils.blockwise import MappedRows, Rows, to_dense
from dbnpipe.utils.thread_limits import limit_blas_threads


class AffineMap(NamedTuple):
    """The function ``x @ weights + bias``."""

    weights: Float64Array
    bias: Float64Array


def fit_baseline_pca(scaled_rows: Rows, latent_size: int) -> Whitener:
    """Fit PCA with `latent_size` components, or as many as the shape of `scaled_rows` allows."""
    # `Whitener.fit` reads `MappedRows` block by block, whatever their source is.
    rows = MappedRows(scaled_rows, to_dense, scaled_rows.shape[1])
    return Whitener(min(latent_size, *rows.shape), whiten="none").fit(rows)


def create_pca_autoencoder(
    pca: Whitener,
    whitener: Whitener | ImageWhitener | None,
    layer_sizes: Sequence[int],
    rng: CounterRNG,
) -> EncoderDecoder:
    """Create networks whose reconstructions equal those of `pca`.

    Parameters
    ----------
    pca : Whitener
        Fitted to scaled rows, with at most ``min(layer_sizes)`` components.
    whitener : Whitener, ImageWhitener or None
        The whitening of the encoder's inputs. The decoder's outputs are not whitened.
    layer_sizes : sequence of int
        The output count of each layer of the encoder.
    rng : CounterRNG
        Draws the weights of the spare units.
    """
    components = pca.components_
    component_count, column_count = components.shape
    identity = AffineMap(np.eye(component_count), np.zeros(component_count))
    hidden_maps = [identity] * (len(layer_sizes) - 1)
    with limit_blas_threads():
        weights = components.T
        offset = -pca.mean_
        if whitener:
            (inverse_whitening,) = whitener.inverse_network_.layers
            weights = inverse_whitening.coupling.to_numpy() @ weights
            offset = offset + inverse_whitening.bias
        encoder_maps = [AffineMap(weights, offset @ components.T), *hidden_maps]
        decoder_maps = [*hidden_maps, AffineMap(components, pca.mean_)]
        return EncoderDecoder(
            _embed_affine_maps(encoder_maps, [len(weights), *layer_sizes], rng),
            _embed_affine_maps(decoder_maps, [*layer_sizes[::-1], column_count], rng),
        )


def _embed_affine_maps(maps: Sequence[AffineMap], sizes: Sequence[int], rng: CounterRNG) -> Network:
    """Create a random network whose first units compute `maps`, independently of the others.

    A hidden layer passes each value x through two ReLUs, as ``relu(x) - relu(-x)``. If it has too
    few units for that, it is linear.
    """
    layers: list[Layer] = []
    for (weights, bias), (input_count, output_count) in zip(maps, pairwise(sizes), strict=True):
        if layers and layers[-1].activation == "relu":
            weights = np.vstack([weights, -weights])
        activation = "identity"
        is_hidden = len(layers) < len(maps) - 1
        if is_hidden and output_count >= 2 * len(bias):
            activation = "relu"
            weights = np.hstack([weights, -weights])
            bias = np.append(bias, -bias)

        random_layer = Layer.create_random(input_count, output_count, activation, rng)
        layer_weights = random_layer.coupling.to_numpy()
        layer_weights[:, : len(bias)] = np.pad(weights, [(0, input_count - len(weights)), (0, 0)])
        layer_bias = np.pad(bias, (0, output_count - len(bias)))
        layers.append(Layer.from_arrays(layer_weights, layer_bias, activation))
    return Network(layers)
