"""The U-Net, the FCN-8 and the 1D network, as graphs of layers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dbnpipe.layers.convolution import Convolution, TransposedConvolution
from dbnpipe.layers.image_layers import (
    BatchNormalization,
    Concatenation,
    ImageLayer,
    MaxPooling,
    Sum,
)
from dbnpipe.layers.network import Layer, Network
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings.segmentation import SegmenterSettings

type Graph = Network[Layer | ImageLayer]

AUTO_DEPTHS = {"unet": 4, "cnn1d": 8}
VGG_BLOCKS = ((2, 1), (2, 2), (3, 4), (3, 8), (3, 8))  # convolutions, and filters per width
TUTORIAL_FCN_PADDING = 100


@serializable("SegmentationNetwork", ["graph", "stride", "is_1d", "dropout_levels"])
@dataclass(eq=False)
class SegmentationNetwork:
    """A fully convolutional network, which gives class logits for each pixel.

    Attributes
    ----------
    graph : Network
        For the smallest input.
    stride : int
        The side of that input. Every input's sides must be multiples of it.
    is_1d : bool
        Whether each line of an image is processed on its own.
    dropout_levels : list of int
    """

    graph: Graph
    stride: int
    is_1d: bool
    dropout_levels: list[int]

    @property
    def strides(self) -> tuple[int, int]:
        return 1 if self.is_1d else self.stride, self.stride

    @cached_property
    def margins(self) -> tuple[int, int]:
        """The multiples of `strides` that cover the receptive field on each side of a pixel."""
        layers: list[Any] = self.graph.layers
        ranges = {len(layers): (0, self.stride - 1)}
        for level, sources in reversed(list(enumerate(self.graph.list_sources(), 1))):
            layer = getattr(layers[level - 1], "coupling", layers[level - 1])
            first, last = layer.find_input_range(*ranges[level])
            for source in sources:
                known_first, known_last = ranges.get(source, (first, last))
                ranges[source] = min(first, known_first), max(last, known_last)
        first, last = ranges[0]
        margin = math.ceil(max(-first, last + 1 - self.stride) / self.stride) * self.stride
        return 0 if self.is_1d else margin, margin

    def create_graph(self, height: int, width: int) -> Graph:
        """Return a network with the same parameters, for inputs of this size."""
        first_layer: Any = self.graph.layers[0]
        shapes = [[height, width, getattr(first_layer, "coupling", first_layer).image_shape[2]]]
        layers = []
        for layer, sources in zip(self.graph.layers, self.graph.list_sources(), strict=True):
            layers.append(layer.resize_input(shapes[sources[0]]))
            shapes.append(layers[-1].output_image_shape)
        return Network(layers, self.graph.sources)


class GraphBuilder:
    """Adds layers to a graph. Each method takes the inputs' level, and returns a new level."""

    def __init__(
        self,
        channel_count: int,
        stride: int,
        generator: np.random.Generator,
        *,
        is_1d: bool,
        is_glorot: bool,
    ) -> None:
        self.network = SegmentationNetwork(Network([], []), stride, is_1d, [])
        self.shapes = [[*self.network.strides, channel_count]]
        self.generator = generator
        self.is_1d = is_1d
        self.is_glorot = is_glorot

    def add_layer(self, layer: Layer | ImageLayer, *sources: int) -> int:
        graph = self.network.graph
        assert graph.sources is not None
        graph.layers.append(layer)
        graph.sources.append(list(sources))
        self.shapes.append(layer.output_image_shape)
        return len(graph.layers)

    def add_convolution(
        self,
        source: int,
        filter_count: int,
        filter_size: int,
        activation: str = "identity",
        *,
        stride: int = 1,
        padding: int | None = None,
        is_transposed: bool = False,
        is_normalized: bool = False,
    ) -> int:
        """Add a convolution. By default it is padded so that only `stride` changes the size."""
        shape = self.shapes[source]
        if padding is None:
            padding = (filter_size - stride + (not is_transposed) * (stride - 1)) // 2
        coupling_type = TransposedConvolution if is_transposed else Convolution
        coupling = coupling_type.create_zeroed(
            shape, filter_count, filter_size, stride=stride, padding=padding, is_1d=self.is_1d
        )
        dimension_count = 1 if self.is_1d else 2
        tap_count = filter_size**dimension_count
        if self.is_glorot:
            bound = math.sqrt(6 / (tap_count * (shape[2] + filter_count)))
            weights = bound * (2 * self.generator.random(coupling.weights.shape, np.float32) - 1)
        else:
            fan_in = tap_count * shape[2] / (stride**dimension_count if is_transposed else 1)
            weights = self.generator.standard_normal(coupling.weights.shape, np.float32)
            weights *= math.sqrt(2 / fan_in)
        coupling.weights.assign(weights)
        if is_normalized:  # which cancels a bias
            level = self.add_layer(Layer(coupling, np.zeros(0, np.float32), "identity"), source)
            return self.add_normalization(level, activation)
        bias = np.zeros(filter_count, np.float32)
        return self.add_layer(Layer(coupling, bias, activation), source)

    def add_normalization(self, source: int, activation: str) -> int:
        layer = BatchNormalization.create_identity(self.shapes[source], activation)
        return self.add_layer(layer, source)

    def add_pooling(self, source: int) -> int:
        return self.add_layer(MaxPooling(self.shapes[source], [1 if self.is_1d else 2, 2]), source)

    def add_score_upsampling(self, source: int, factor: int, padding: int | None = None) -> int:
        """Add a transposed convolution that, except in the tutorial, starts as interpolation."""
        class_count = self.shapes[source][2]
        level = self.add_convolution(
            source, class_count, 2 * factor, stride=factor, padding=padding, is_transposed=True
        )
        if not self.is_glorot:
            taps = 1 - np.abs(np.arange(2 * factor) + 0.5 - factor) / factor
            taps = taps if self.is_1d else np.outer(taps, taps).ravel()
            layer = self.network.graph.layers[-1]
            assert isinstance(layer, Layer)
            layer.coupling.weights.assign(np.kron(taps, np.eye(class_count)).astype(np.float32))
        return level


def create_network(
    settings: SegmenterSettings,
    channel_count: int,
    class_count: int,
    generator: np.random.Generator,
    *,
    is_1d: bool,
) -> SegmentationNetwork:
    """Create the network of `settings` with random weights, for signals if `is_1d`."""
    name = settings.architecture
    depth = AUTO_DEPTHS.get(name, len(VGG_BLOCKS)) if settings.depth == "auto" else settings.depth
    builder = GraphBuilder(
        channel_count,
        settings.stride if name == "cnn1d" else 2**depth,
        generator,
        is_1d=is_1d or name == "cnn1d",
        is_glorot=settings.variant == "tutorial" and name != "unet",
    )
    build = {"unet": _build_unet, "fcn8": _build_fcn8, "cnn1d": _build_cnn1d}[name]
    build(builder, settings, depth, class_count)
    return builder.network


def _build_unet(
    builder: GraphBuilder, settings: SegmenterSettings, depth: int, class_count: int
) -> None:
    def add_block(level: int, filter_count: int) -> int:
        for _ in range(2):
            level = builder.add_convolution(level, filter_count, 3, "elu", is_normalized=True)
        return level

    level = 0
    skip_levels = []
    for index in range(depth):
        skip_levels.append(add_block(level, settings.width * 2**index))
        level = builder.add_pooling(skip_levels[-1])
    level = add_block(level, settings.width * 2**depth)
    for skip_level in reversed(skip_levels):
        channel_counts = [builder.shapes[source][2] for source in (level, skip_level)]
        level = builder.add_convolution(
            level, channel_counts[0], 2, "elu", stride=2, is_transposed=True, is_normalized=True
        )
        concatenation = Concatenation(builder.shapes[level], channel_counts)
        level = add_block(builder.add_layer(concatenation, level, skip_level), channel_counts[1])
    builder.add_convolution(level, class_count, 1)


def _build_fcn8(
    builder: GraphBuilder, settings: SegmenterSettings, depth: int, class_count: int
) -> None:
    is_tutorial = settings.variant == "tutorial"
    level = 0
    pooled_levels = []
    for convolution_count, factor in VGG_BLOCKS:
        for _ in range(convolution_count):
            padding = TUTORIAL_FCN_PADDING if is_tutorial and not level else None
            filter_count = settings.width * factor
            level = builder.add_convolution(
                level, filter_count, 3, "relu", padding=padding, is_normalized=not is_tutorial
            )
        level = builder.add_pooling(level)
        pooled_levels.append(level)

    unpadded = 0 if is_tutorial else None
    filter_count = settings.width * (64 if is_tutorial else 16)
    for filter_size in (7 if is_tutorial else 3, 1):
        level = builder.add_convolution(level, filter_count, filter_size, "relu", padding=unpadded)
        builder.network.dropout_levels.append(level)
    level = builder.add_convolution(level, class_count, 1)
    for pooled_level in (pooled_levels[3], pooled_levels[2]):
        level = builder.add_score_upsampling(level, 2, unpadded)
        # A negative padding crops the center.
        padding = (builder.shapes[level][1] - builder.shapes[pooled_level][1]) // 2
        scores = builder.add_convolution(pooled_level, class_count, 1, padding=padding)
        level = builder.add_layer(Sum(builder.shapes[level]), level, scores)
    excess = 8 * (builder.shapes[level][1] + 1) - builder.network.stride
    builder.add_score_upsampling(level, 8, excess // 2)


def _build_cnn1d(
    builder: GraphBuilder, settings: SegmenterSettings, depth: int, class_count: int
) -> None:
    is_tutorial = settings.variant == "tutorial"
    level = 0
    for index in range(depth):
        level = builder.add_convolution(
            builder.add_normalization(level, "relu") if is_tutorial else level,
            settings.width,
            settings.filter_size,
            "identity" if is_tutorial else "relu",
            stride=1 if index else settings.stride,
            is_normalized=not is_tutorial,
        )
    level = builder.add_convolution(level, class_count, 1)
    if settings.stride > 1:
        builder.add_score_upsampling(level, settings.stride)
