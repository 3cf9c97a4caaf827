"""Feed-forward layers, and the network that they form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from dbnpipe.backend import CPU, IDENTITY, Backend, Float32Array, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.base import get_epilogue
from dbnpipe.layers.convolution import Convolution, TransposedConvolution
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.embedding import Embedding
from dbnpipe.layers.image_layers import ImageLayer
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings.finetuning import ConvolutionalLayerSettings

# Glorot and Bengio's scale suits tanh. The sigmoid's derivative at zero is a quarter of tanh's.
INITIALIZATION_GAINS = {"identity": 1, "tanh": 1, "sigmoid": 4, "relu": math.sqrt(2)}

# The shapes for which `Dense.transposed` is faster.
MAX_OUTPUTS_FOR_TRANSPOSED = 32
MIN_INPUTS_FOR_TRANSPOSED = 128


@serializable("Layer", ["coupling", "bias", "activation"])
@dataclass(eq=False)
class Layer:
    """The function ``activation(x @ W + bias)``.

    Attributes
    ----------
    coupling : Dense, Convolution, TransposedConvolution or Embedding
    bias : ndarray of shape (output_count,) or (filter_count,)
        Empty if the layer has none.
    activation : {"identity", "sigmoid", "tanh", "relu"}
    """

    coupling: Dense | Convolution | TransposedConvolution | Embedding
    bias: Float32Array
    activation: str

    backward_reads_inputs: ClassVar[bool] = True

    @classmethod
    def from_arrays(
        cls, weights: ArrayLike, bias: ArrayLike, activation: str, *, backend: Backend = CPU
    ) -> Self:
        """Create a dense layer with copies of `weights` (input_count, output_count) and `bias`."""
        coupling = Dense.from_array(weights, backend=backend)
        return cls(coupling, backend.to_device(np.array(bias, np.float32)), activation)

    @classmethod
    def create_zeroed(cls, input_count: int, output_count: int, *, backend: Backend = CPU) -> Self:
        """Create a linear output layer with zero weights and biases."""
        if output_count <= MAX_OUTPUTS_FOR_TRANSPOSED and input_count >= MIN_INPUTS_FOR_TRANSPOSED:
            coupling = Dense(backend.create_matrix(output_count, input_count), transposed=True)
        else:
            coupling = Dense.create_zeroed(input_count, output_count, backend=backend)
        return cls(coupling, backend.xp.zeros(output_count, np.float32), "identity")

    @classmethod
    def create_random(
        cls,
        input_count: int,
        output_count: int,
        activation: str,
        rng: CounterRNG,
        *,
        backend: Backend = CPU,
    ) -> Self:
        """Create a dense layer with Glorot normal weights and zero biases."""
        std = _compute_glorot_std(input_count + output_count, activation)
        weights = rng.sample_normal((input_count, output_count), std)
        bias = np.zeros(output_count, np.float32)
        return cls.from_arrays(weights, bias, activation, backend=backend)

    @classmethod
    def create_convolutional(
        cls,
        image_shape: Sequence[int],
        filter_count: int,
        filter_size: int,
        pool_size: int,
        activation: str,
        rng: CounterRNG,
        *,
        backend: Backend = CPU,
    ) -> Self:
        """Create a max-pooled convolutional layer with Glorot normal filters and zero biases."""
        coupling = Convolution.create_zeroed(
            list(image_shape), filter_count, filter_size, pool_size, backend=backend
        )
        fan_sum = filter_size**2 * (image_shape[2] + filter_count / pool_size**2)
        std = _compute_glorot_std(fan_sum, activation)
        coupling.weights.assign(rng.sample_normal(coupling.weights.shape, std))
        return cls(coupling, backend.xp.zeros(filter_count, np.float32), activation)

    @property
    def input_count(self) -> int:
        return self.coupling.shape[0]

    @property
    def output_count(self) -> int:
        return self.coupling.shape[1]

    @property
    def parameters(self) -> list[Parameter]:
        return [self.coupling.weights, self.bias] if len(self.bias) else [self.coupling.weights]

    @property
    def output_image_shape(self) -> list[int]:
        """[height, width, channel_count], for a convolutional layer."""
        assert isinstance(self.coupling, Convolution | TransposedConvolution)
        return self.coupling.output_image_shape

    def resize_input(self, image_shape: list[int]) -> Self:
        """Return a convolutional layer with the same parameters, for inputs of `image_shape`."""
        assert isinstance(self.coupling, Convolution | TransposedConvolution)
        return replace(self, coupling=self.coupling.resize_input(image_shape))

    def scale_outputs(self, factor: float) -> None:
        """Multiply the pre-activations of this host layer by `factor`, in place."""
        weights = self.coupling.weights
        weights.assign(np.float32(factor) * weights.to_numpy())
        self.bias *= factor


@serializable("Network", ["layers", "sources"])
@dataclass(eq=False)
class Network[L: Layer | ImageLayer = Layer]:
    """A directed acyclic graph of layers. Training uses `ForwardBackward`.

    Level 0 is the input, level ``i`` is the output of ``layers[i - 1]``, and the last level is the
    network's output. ``first + second`` joins two chains, and shares their layers.

    Attributes
    ----------
    layers : list of Layer or ImageLayer
    sources : list of list of int, or None
        The distinct earlier levels that each layer reads. None is a chain.
    """

    layers: list[L]
    sources: list[list[int]] | None = None

    @staticmethod
    def create_random(
        sizes: Sequence[int],
        activations: Sequence[str],
        rng: CounterRNG,
        *,
        backend: Backend = CPU,
    ) -> Network:
        """Create one dense layer per activation. `sizes` starts with the number of inputs."""
        layers = [
            Layer.create_random(*shape, activation, rng, backend=backend)
            for shape, activation in zip(pairwise(sizes), activations, strict=True)
        ]
        return Network(layers)

    @staticmethod
    def create_hidden_layers(
        input_shape: Sequence[int],
        settings: ConvolutionalLayerSettings,
        sizes: Sequence[int],
        activation: str,
        rng: CounterRNG,
    ) -> Network:
        """Create random convolutional layers, followed by random dense layers.

        Parameters
        ----------
        input_shape : sequence of int
            (height, width, channel_count) if there are convolutional layers, and otherwise any.
        settings : ConvolutionalLayerSettings
            `filters` has the filter count of each convolutional layer, and may be empty.
        sizes : sequence of int
            The output count of each dense layer.
        activation : str
            For all layers.
        rng : CounterRNG
        """
        layers = []
        for filter_count in settings.filters:
            layer = Layer.create_convolutional(
                input_shape, filter_count, settings.filter_size, settings.pool, activation, rng
            )
            input_shape = layer.output_image_shape
            layers.append(layer)
        dense_sizes = [math.prod(input_shape), *sizes]
        dense = Network.create_random(dense_sizes, [activation] * len(sizes), rng)
        return Network(layers + dense.layers)

    def __add__(self, other: Network[L]) -> Network[L]:
        assert self.sources is None and other.sources is None
        return Network(self.layers + other.layers)

    @property
    def backend(self) -> Backend:
        """The back end of the weights, or the CPU if there are none."""
        for layer in self.layers:
            if isinstance(layer, Layer):
                return layer.coupling.weights.backend
        return CPU

    @property
    def sizes(self) -> list[int]:
        """The number of values of each level."""
        return [self.layers[0].input_count] + [layer.output_count for layer in self.layers]

    @property
    def parameters(self) -> list[Parameter]:
        """Those of each layer, from the first to the last."""
        return [parameter for layer in self.layers for parameter in layer.parameters]

    def list_sources(self) -> list[list[int]]:
        """Return the levels that each layer reads."""
        return self.sources or [[level] for level in range(len(self.layers))]

    def list_readers(self) -> list[list[int]]:
        """Return for each level the ascending levels of the layers that read it."""
        readers: list[list[int]] = [[] for _ in range(len(self.layers) + 1)]
        for level, sources in enumerate(self.list_sources(), 1):
            for source in sources:
                readers[source].append(level)
        return readers

    def allocate_rows(self, row_count: int, size: int) -> Float32Array:
        """Return zeros for one level: aligned rows in a chain, or else one contiguous block."""
        if self.sources is None:
            return self.backend.allocate_aligned(row_count, size)
        return self.backend.allocate_aligned(1, row_count * size).reshape(row_count, size)

    def forward(
        self, x: Float32Array, out: Float32Array | None = None, *, logits: bool = False
    ) -> Float32Array:
        """Compute the outputs, without dropout. Each level is released after its last reader.

        Parameters
        ----------
        x : ndarray of shape (row_count, input_count)
        out : ndarray of shape (row_count, output_count), optional
            Output. By default, a new array.
        logits : bool
            Omit the activation of the last layer.

        Returns
        -------
        out : ndarray of shape (row_count, output_count)
        """
        readers = self.list_readers()
        levels = {0: x}
        connections = zip(self.layers, self.list_sources(), strict=True)
        for level, (layer, sources) in enumerate(connections, 1):
            is_last = level == len(self.layers)
            inputs = [
                levels.pop(source) if readers[source][-1] == level else levels[source]
                for source in sources
            ]
            if is_last and out is not None:
                levels[level] = out
            else:
                levels[level] = self.allocate_rows(len(x), layer.output_count)
            if isinstance(layer, Layer):
                epilogue = IDENTITY if is_last and logits else get_epilogue(layer.activation)
                bias = layer.bias if len(layer.bias) else None
                layer.coupling.propagate_up(inputs[0], epilogue, bias=bias, mean=levels[level])
            else:
                layer.forward(inputs, levels[level])
        return levels[len(self.layers)]


def _compute_glorot_std(fan_sum: float, activation: str) -> float:
    """Return the initial standard deviation of weights, for ``fan_sum = fan_in + fan_out``."""
    return INITIALIZATION_GAINS[activation] * math.sqrt(2 / fan_sum)
