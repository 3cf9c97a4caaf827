"""The objective that trains a feed-forward network by backpropagation."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from dbnpipe.backend import Float32Array, Gradient, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.forward_backward import ForwardBackward
from dbnpipe.layers.network import Layer, Network
from dbnpipe.networks.losses import Loss
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import Batch
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import resolve_learning_rate


class Backpropagation(Objective):
    """Minimize ``loss(network(x), targets)`` over batches ``[x, targets]``.

    A batch may end with a third array of shape (row_count, 1), which weights each row's loss.

    Parameters
    ----------
    name : str
        Shown, with the layer sizes, in progress bars and errors.
    network : Network
        Trained in place.
    loss : Loss
    dropout_rates : sequence of float
        The probability of dropping each input of each layer. Empty for no dropout.
    rng : CounterRNG
        The source of dropout masks.
    max_norm : float, optional
        After each step, limit the L2 norm of each dense hidden unit's incoming weights to this.
    noise_std : float
        As in `ForwardBackward`.
    """

    is_recordable = True

    def __init__(
        self,
        name: str,
        network: Network[Any],
        loss: Loss,
        dropout_rates: Sequence[float],
        rng: CounterRNG,
        max_norm: float | None = None,
        *,
        noise_std: float = 0.0,
    ) -> None:
        coupled_layers = [layer for layer in network.layers if isinstance(layer, Layer)]
        sizes = [network.sizes[0], *(layer.output_count for layer in coupled_layers)]
        self.name = f"{name} {'-'.join(map(str, sizes))}"
        self.backend = network.backend
        self.parameters = network.parameters
        self.accepts_csr = (
            type(self) is Backpropagation  # subclasses compute with the inputs
            and self.backend.is_host
            and coupled_layers[0].coupling.accepts_csr
        )
        self.network = network
        self.loss = loss
        self.rng = rng
        self.max_norm = max_norm
        self.constrained_weights = [
            layer.coupling.weights
            for layer in coupled_layers[:-1]
            if isinstance(layer.coupling, Dense)
        ]
        # Takes a row count: the buffers for each batch size are allocated once.
        self.get_forward_backward = cache(
            partial(ForwardBackward, network, dropout_rates=dropout_rates, noise_std=noise_std)
        )

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        sgd_rate = 0.1 if self.loss.has_bounded_gradient else 0.001
        # AdamW changes every weight by about its learning rate, which adds up over a wide layer.
        adamw_rate = min(0.01, 0.1 / math.sqrt(max(self.network.sizes)))
        return resolve_learning_rate(settings, sgd=sgd_rate, adamw=adamw_rate)

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        x, targets, *weights = batch
        forward_backward = self.get_forward_backward(len(x))
        logits = forward_backward.forward(x, self.rng)
        self.loss.compute_deltas(logits, targets)
        if weights:
            logits *= weights[0]
        return forward_backward.compute_parameter_gradients(scale)

    def after_step(self) -> None:
        if self.max_norm:
            for weights in self.constrained_weights:
                weights.clip_column_norms(self.max_norm)

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        x, targets, *weights = batch
        metrics = self.loss.compute_metrics(self.network.forward(x, logits=True), targets)
        if weights:
            return {name: values * weights[0][:, 0] for name, values in metrics.items()}
        return metrics
