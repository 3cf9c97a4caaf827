"""The initial networks of a deep autoencoder. Each decoder outputs scaled, unwhitened rows."""

from collections.abc import Sequence

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.estimators.encoder_base import EncoderDecoder
from dbnpipe.estimators.initialization.unrolling import (
    LayerEstimator,
    unroll_decoder,
    unroll_encoder,
)
from dbnpipe.layers.network import Layer, Network
from dbnpipe.preprocessing.preprocessor import Preprocessor


def create_random_autoencoder(
    preprocessor: Preprocessor, layer_sizes: Sequence[int], activation: str, rng: CounterRNG
) -> EncoderDecoder:
    """Create random networks with a linear latent layer, and `activation` in the hidden ones."""
    sizes = [preprocessor.width, *layer_sizes]
    hidden_activations = [activation] * (len(layer_sizes) - 1)
    output_activation = "sigmoid" if preprocessor.in_unit_range else "identity"
    encoder = Network.create_random(sizes, [*hidden_activations, "identity"], rng)
    decoder = Network.create_random(sizes[::-1], [*hidden_activations, output_activation], rng)
    return EncoderDecoder(encoder, _fold_inverse_whitening(decoder, preprocessor))


def unroll_autoencoder(
    pretrained_layers: Sequence[LayerEstimator], preprocessor: Preprocessor
) -> EncoderDecoder:
    """Create networks that pass rows up through `pretrained_layers`, and down again."""
    encoder = unroll_encoder(pretrained_layers)
    decoder = unroll_decoder(pretrained_layers)
    return EncoderDecoder(encoder, _fold_inverse_whitening(decoder, preprocessor))


def _fold_inverse_whitening(decoder: Network, preprocessor: Preprocessor) -> Network:
    """Compose the decoder's last layer with the inverse of any whitening.

    Fine-tuning then minimizes the error in the user's columns, and not in whitened components,
    where those of low variance would count as much as the others.
    """
    if not preprocessor.whitener:
        return decoder
    *hidden_layers, output_layer = decoder.layers
    inverse = preprocessor.whitener.inverse_network_
    weights = inverse.forward(output_layer.coupling.to_numpy()) - inverse.layers[0].bias
    bias = inverse.forward(output_layer.bias[None])[0]
    return Network([*hidden_layers, Layer.from_arrays(weights, bias, "identity")])
