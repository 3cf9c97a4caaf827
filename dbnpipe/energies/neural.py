"""An energy that is the scalar output of a multilayer perceptron."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dbnpipe.backend import CPU, Backend, Float32Array, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies.base import BoundEnergy, Energy, GradientCalls, ParameterGradients
from dbnpipe.layers.forward_backward import ForwardBackward
from dbnpipe.layers.network import Layer, Network
from dbnpipe.serialization.registry import serializable


@serializable("NeuralEnergy", ["network"])
@dataclass(eq=False)
class Neural(Energy):
    """``E(x) = network(x)``, for tanh hidden layers and one linear output.

    This energy is bounded, so its density is normalizable only in a `Product` with another one.
    """

    network: Network

    @classmethod
    def create_random(
        cls,
        column_count: int,
        hidden_sizes: Sequence[int],
        seed: int = 0,
        *,
        backend: Backend = CPU,
    ) -> Self:
        """Create an energy with random hidden layers and a zero output layer, so that E(x) = 0.

        The first layer's weights and biases spread its units over data of about unit variance.
        """
        rng = CounterRNG(seed)
        activations = ["tanh"] * len(hidden_sizes)
        hidden = Network.create_random(
            [column_count, *hidden_sizes], activations, rng, backend=backend
        )
        weights = rng.sample_normal((column_count, hidden_sizes[0]), 1.5 / math.sqrt(column_count))
        bias = rng.sample_normal((1, hidden_sizes[0]), 1)[0]
        hidden.layers[0] = Layer.from_arrays(weights, bias, "tanh", backend=backend)
        output_layer = Layer.create_zeroed(hidden_sizes[-1], 1, backend=backend)
        return cls(hidden + Network([output_layer]))

    @property
    def backend(self) -> Backend:
        return self.network.backend

    @property
    def parameters(self) -> list[Parameter]:
        return self.network.parameters

    def bind_input(self, x: Float32Array) -> BoundEnergy:
        return BoundNeural(self.network, x)


class BoundNeural:
    """The `BoundEnergy` of `Neural`."""

    def __init__(self, network: Network, x: Float32Array) -> None:
        self.network = network
        self.x = x
        self.forward_backward = ForwardBackward(network, len(x))
        self.energies: Float32Array = network.backend.xp.empty(len(x), np.float32)
        # The forward pass writes the energies here, and a backward pass reads its deltas here.
        self.output_buffer = self.forward_backward.deltas[-1][:, 0]

    def forward(self) -> None:
        self.forward_backward.forward(self.x)
        self.energies[...] = self.output_buffer

    def compute_energies(self) -> Float32Array:
        return self.energies

    def compute_input_gradient(self) -> Float32Array:
        self.output_buffer.fill(1)
        return self.forward_backward.compute_input_gradient()

    def compute_parameter_gradients(self, row_weights: Float32Array) -> ParameterGradients:
        self.output_buffer[...] = row_weights
        # A complete backward pass before any update leaves each thread its own rows.
        return list(self.forward_backward.compute_parameter_gradients(1))

    def list_gradient_calls(self, out: Float32Array, *, accumulate: bool) -> GradientCalls | None:
        offset = out if accumulate else None
        return self._gradient_buffers.list_input_gradient_calls(self.x, out=out, offset=offset)

    @cached_property
    def _gradient_buffers(self) -> ForwardBackward:
        """A second set of buffers, because `forward` would overwrite the output deltas."""
        return ForwardBackward(self.network, len(self.x))
