"""The objective of a denoising, contractive or sparse autoencoder with one hidden layer."""

from collections.abc import Iterator
from typing import NamedTuple

from dbnpipe.backend import Epilogue, Float32Array, Gradient, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.network import Network
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.losses import ReconstructionLoss
from dbnpipe.settings import RegularizationSettings
from dbnpipe.training.batches import Batch

HIDDEN_LEVEL = 1  # the hidden layer's index in the lists of `ForwardBackward`
MIN_MEAN_ACTIVATION = 1e-4  # keeps the gradient of the KL divergence finite


class ValueRange(NamedTuple):
    low: int
    high: int


ACTIVATION_RANGES = {"sigmoid": ValueRange(0, 1), "tanh": ValueRange(-1, 1)}
UNBOUNDED_SALT_AND_PEPPER = ValueRange(-1, 1)  # for outputs with no range of their own


class RegularizedAutoencoderObjective(Backpropagation):
    """Minimize the reconstruction loss of corrupted inputs plus two penalties, over ``[x]``.

    With the hidden activations ``h = f(corrupt(x) @ W + b)``, the loss of a row is::

        loss(decode(h), x)                              denoising (Vincent et al., 2008)
        + contraction * sum_j f'_j**2 * |W[:, j]|**2    contractive (Rifai et al., 2011)
        + sparsity_cost * sum_j KL(sparsity || q_j)     sparse

    The second sum is the squared Frobenius norm of the encoder's Jacobian. ``q_j`` is the batch
    mean of ``h_j``, rescaled to [0, 1].

    Parameters
    ----------
    network : Network
        An encoder layer and a decoder layer, which may share their weights. Trained in place.
    loss : ReconstructionLoss
    settings : RegularizationSettings
    rng : CounterRNG
        The source of the corruption.
    """

    def __init__(
        self,
        network: Network,
        loss: ReconstructionLoss,
        settings: RegularizationSettings,
        rng: CounterRNG,
    ) -> None:
        super().__init__("autoencoder", network, loss, dropout_rates=(), rng=rng)
        self.settings = settings
        self.encoder, self.decoder = network.layers
        self.encoder_epilogue = Epilogue(self.encoder.activation)
        self.encoder_weights = self.encoder.coupling.weights
        self.has_tied_weights = self.decoder.coupling.weights is self.encoder_weights
        if self.has_tied_weights:
            self.parameters = [self.encoder_weights, self.encoder.bias, self.decoder.bias]
        # The contractive penalty's gradient is not a sum of outer products, so it needs storage.
        self.gradient_buffer = None
        if settings.contraction:
            self.gradient_buffer = self.backend.zeros_like(self.encoder_weights)

    def corrupt_inputs(self, x: Float32Array) -> Float32Array:
        """Return `x` with the noise that `settings.corruption` and `settings.noise` select."""
        noise_level = self.settings.noise
        if not noise_level:
            return x
        if self.settings.corruption == "gaussian":
            return x + self.rng.sample_normal(x.shape, noise_level, self.backend)
        uniforms = self.rng.sample_uniform(x.shape, self.backend)
        if self.settings.corruption == "masking":
            return x * (uniforms >= noise_level)
        xp = self.backend.xp
        low, high = ACTIVATION_RANGES.get(self.decoder.activation, UNBOUNDED_SALT_AND_PEPPER)
        salted = xp.where(uniforms < noise_level, high, x)
        return xp.where(uniforms < noise_level / 2, low, salted)

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        (x,) = batch
        # Finish the backward pass before any parameter is updated. It starts at the decoder.
        (
            (decoder_weights, decoder_gradient),
            (decoder_bias, decoder_bias_gradient),
            (encoder_weights, encoder_gradient),
            (encoder_bias, encoder_bias_gradient),
        ) = super().compute_gradients([self.corrupt_inputs(x), x], scale)
        if self.has_tied_weights:
            assert isinstance(encoder_gradient, list) and isinstance(decoder_gradient, list)
            encoder_gradient = encoder_gradient + decoder_gradient

        # The encoder's gradients are factors that refer to `hidden_deltas`, so a penalty that is
        # added there reaches both its weights and its bias.
        forward_backward = self.get_forward_backward(len(x))
        hidden = forward_backward.means[HIDDEN_LEVEL]
        hidden_deltas = forward_backward.deltas[HIDDEN_LEVEL]
        if self.settings.sparsity:
            hidden_deltas += self._compute_sparsity_deltas(hidden, self.settings.sparsity)
        if self.gradient_buffer is not None:
            # The contractive penalty depends on W through the derivatives f', and directly.
            strength = 2 * self.settings.contraction
            squared_derivatives = self.backend.xp.square(self._compute_derivatives(hidden))
            hidden_deltas += (
                strength
                * squared_derivatives
                * self._compute_curvature_ratios(hidden)
                * self.encoder_weights.compute_squared_column_norms()
            )
            column_factors = strength * scale * squared_derivatives.sum(axis=0)
            self.encoder_weights.scale_columns(column_factors, self.gradient_buffer)
            self.backend.accumulate_gradient(self.gradient_buffer, encoder_gradient)
            encoder_gradient = self.gradient_buffer

        yield encoder_weights, encoder_gradient
        yield encoder_bias, encoder_bias_gradient
        yield decoder_bias, decoder_bias_gradient
        if not self.has_tied_weights:
            yield decoder_weights, decoder_gradient

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        return super().compute_metrics([batch[0], batch[0]])

    def _compute_derivatives(self, hidden: Float32Array) -> Float32Array:
        """Return f' at the activations `hidden`, by backpropagating ones."""
        derivatives = self.backend.allocate_aligned(*hidden.shape)
        ones = self.backend.xp.ones_like(hidden)
        self.backend.apply_epilogue(
            ones, self.encoder_epilogue, mean=derivatives, forward_output=hidden
        )
        return derivatives

    def _compute_curvature_ratios(self, hidden: Float32Array) -> Float32Array | float:
        """Return f'' / f': ``1 - 2h`` for sigmoid, ``-2h`` for tanh, and otherwise 0."""
        if self.encoder.activation not in ACTIVATION_RANGES:
            return 0
        low, high = ACTIVATION_RANGES[self.encoder.activation]
        return low + high - 2 * hidden

    def _compute_sparsity_deltas(self, hidden: Float32Array, target: float) -> Float32Array:
        """Return the sparsity penalty's derivatives with respect to the pre-activations."""
        low, high = ACTIVATION_RANGES[self.encoder.activation]
        means = (hidden.mean(axis=0) - low) / (high - low)
        means = means.clip(MIN_MEAN_ACTIVATION, 1 - MIN_MEAN_ACTIVATION)
        kl_gradients = (means - target) / (means * (1 - means)) / (high - low)
        return self.settings.sparsity_cost * kl_gradients * self._compute_derivatives(hidden)
