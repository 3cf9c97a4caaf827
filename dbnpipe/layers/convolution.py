"""The convolutional coupling, fused with max-pooling, and its transpose."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self, Unpack

import numpy as np

from dbnpipe.backend import (
    CPU,
    IDENTITY,
    Backend,
    ConvolutionGeometry,
    ConvolutionPlan,
    Epilogue,
    Float32Array,
    Gradient,
    GradientFactors,
    Matmul,
    PackedMatrix,
)
from dbnpipe.errors import InputError
from dbnpipe.layers.base import EpilogueArguments, PreparedMatmuls
from dbnpipe.serialization.registry import serializable


@serializable(
    "Convolution",
    [
        "weights",
        "image_shape",
        "filter_size",
        "pool_size",
        "unpooled",
        "stride",
        "padding",
        "is_1d",
    ],
)
@dataclass(eq=False)
class Convolution:
    """A `Coupling` of square or, if `is_1d`, of horizontal filters.

    Attributes
    ----------
    weights : PackedMatrix of shape (filter_count, tap_count * channel_count)
    image_shape : [height, width, channel_count]
    filter_size, pool_size : int
        The side of a filter and of a pool.
    unpooled : bool
        If False, the upper units are the maxima of the pools, flattened from (pool_count,
        filter_count). If True, they are flattened from (pool_count, pool_size**2, filter_count).
    stride, padding : int
        As in `ConvolutionGeometry`.
    is_1d : bool
        Whether the filters have one line, and the stride and the padding are only horizontal.
    argmax_indices : ndarray of shape (row_count, upper_count), optional
        The position of each pool's maximum, which `propagate_up` writes for the backward pass.
        See `bind_training_buffers`.
    """

    weights: PackedMatrix
    image_shape: list[int]
    filter_size: int
    pool_size: int = 1
    unpooled: bool = False
    stride: int = 1
    padding: int = 0
    is_1d: bool = False
    argmax_indices: Float32Array | None = None

    accepts_csr: ClassVar[bool] = False

    @classmethod
    def create_zeroed(
        cls,
        image_shape: list[int],
        filter_count: int,
        filter_size: int,
        pool_size: int = 1,
        *,
        unpooled: bool = False,
        stride: int = 1,
        padding: int = 0,
        is_1d: bool = False,
        backend: Backend = CPU,
    ) -> Self:
        """Create a coupling with zero filters, or raise InputError if no pool fits the image."""
        height, width, channel_count = image_shape
        tap_count = filter_size if is_1d else filter_size**2
        weights = backend.create_matrix(filter_count, tap_count * channel_count)
        coupling = cls(
            weights, list(image_shape), filter_size, pool_size, unpooled, stride, padding, is_1d
        )
        if min(coupling.geometry.grid_shape) < 1:
            raise InputError(
                f"a convolutional layer's input of {height} x {width} pixels is too small for "
                f"filter_size {filter_size} and pool {pool_size}"
            )
        return coupling

    @cached_property
    def geometry(self) -> ConvolutionGeometry:
        return ConvolutionGeometry(
            tuple(self.image_shape),
            filter_shape=(1 if self.is_1d else self.filter_size, self.filter_size),
            strides=(1 if self.is_1d else self.stride, self.stride),
            padding=(0 if self.is_1d else self.padding, self.padding),
            pool_size=self.pool_size,
            unpooled=self.unpooled,
        )

    @property
    def plan(self) -> ConvolutionPlan:
        """The back end's cached plan for `geometry`."""
        return self.weights.backend.plan_convolution(self.geometry)

    @property
    def filter_shape(self) -> list[int]:
        """[height, width, channel_count]"""
        return [*self.geometry.filter_shape, self.image_shape[2]]

    @property
    def output_image_shape(self) -> list[int]:
        """[height, width, filter_count] after pooling."""
        return [*self.geometry.grid_shape, self.weights.shape[0]]

    def resize_input(self, image_shape: list[int]) -> Self:
        """Return a coupling with the same weights, for inputs of `image_shape`."""
        return replace(self, image_shape=image_shape)

    def find_input_range(self, first: int, last: int) -> tuple[int, int]:
        """Return the first and the last input column on which these output columns depend."""
        last = (last + 1) * self.pool_size - 1
        start = first * self.pool_size * self.stride - self.padding
        return start, last * self.stride - self.padding + self.filter_size - 1

    @property
    def position_count(self) -> int:
        return self.plan.position_count

    @property
    def shape(self) -> tuple[int, int]:
        plan = self.plan
        return plan.input_size, plan.position_count * self.weights.shape[0]

    def propagate_up(
        self,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        **arguments: Unpack[EpilogueArguments],
    ) -> None:
        """Convolve and pool the images `x`. `bias` has one value per upper unit or per filter."""
        if bias is not None and bias.shape[-1] != self.shape[1]:
            bias = self.weights.backend.xp.tile(bias, (self.position_count,))
        self.plan.convolve(self.weights, self.argmax_indices, x, epilogue, bias=bias, **arguments)

    def propagate_down(
        self,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        **arguments: Unpack[EpilogueArguments],
    ) -> None:
        """Apply the transposed convolution to the feature maps `x`."""
        self.plan.convolve_transposed(
            self.weights, self.argmax_indices, x, epilogue, bias=bias, **arguments
        )

    def prepare_matmuls(
        self, row_count: int, sweep_count: int, is_incremental: tuple[bool, bool]
    ) -> PreparedMatmuls:
        return PreparedMatmuls(self.propagate_up, self.propagate_down)

    def compute_weight_gradient(self, factors: list[GradientFactors]) -> Gradient:
        plan = self.plan
        gradient = self.weights.backend.zeros_like(self.weights)
        for inputs, deltas, scale in factors:
            assert inputs is not None  # only a bias has no inputs
            if not isinstance(scale, float | int | np.floating):
                inputs = inputs * scale[:, None]  # the kernel takes only one scale for all rows
                scale = 1
            plan.accumulate_filter_gradient(
                gradient, self.argmax_indices, inputs, deltas, scale / plan.position_count
            )
        return gradient

    def get_filters(self) -> Float32Array:
        """Return a host copy of the filters, one per row."""
        return self.weights.to_numpy()

    def to_numpy(self) -> Float32Array:
        """Return a host copy of the filters, one per column."""
        return self.get_filters().T

    def bind_training_buffers(self, row_count: int) -> Self:
        """Return a coupling with the same weights and `argmax_indices` for `row_count` rows."""
        if self.pool_size == 1:
            return self
        argmax_indices = self.weights.backend.allocate_aligned(row_count, self.shape[1])
        return replace(self, argmax_indices=argmax_indices)


@serializable("TransposedConvolution", ["convolution"])
@dataclass(eq=False)
class TransposedConvolution:
    """A `NetworkCoupling` that maps the outputs of an unpooled `convolution` to its inputs."""

    convolution: Convolution

    accepts_csr: ClassVar[bool] = False

    @classmethod
    def create_zeroed(
        cls,
        image_shape: list[int],
        filter_count: int,
        filter_size: int,
        *,
        stride: int = 1,
        padding: int = 0,
        is_1d: bool = False,
    ) -> Self:
        """Create a coupling from `image_shape` to `filter_count` channels. `padding` crops."""
        convolution = Convolution.create_zeroed(
            [filter_size, filter_size, filter_count],
            image_shape[2],
            filter_size,
            stride=stride,
            padding=padding,
            is_1d=is_1d,
        )
        return cls(convolution).resize_input(image_shape)

    @property
    def weights(self) -> PackedMatrix:
        return self.convolution.weights

    @property
    def shape(self) -> tuple[int, int]:
        output_count, input_count = self.convolution.shape
        return input_count, output_count

    @property
    def image_shape(self) -> list[int]:
        return self.convolution.output_image_shape

    @property
    def output_image_shape(self) -> list[int]:
        return self.convolution.image_shape

    @property
    def position_count(self) -> int:
        return math.prod(self.output_image_shape[:2])

    def resize_input(self, image_shape: list[int]) -> Self:
        """Return a coupling with the same weights, for inputs of `image_shape`."""
        _, filter_shape, strides, padding, *_ = self.convolution.geometry
        sides = [
            (image_shape[axis] - 1) * strides[axis] + filter_shape[axis] - 2 * padding[axis]
            for axis in (0, 1)
        ]
        return type(self)(self.convolution.resize_input([*sides, self.output_image_shape[2]]))

    def find_input_range(self, first: int, last: int) -> tuple[int, int]:
        """Return the first and the last input column on which these output columns depend."""
        stride = self.convolution.stride
        padding = self.convolution.padding
        start = math.ceil((first + padding - self.convolution.filter_size + 1) / stride)
        return start, (last + padding) // stride

    def propagate_up(
        self,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        **arguments: Unpack[EpilogueArguments],
    ) -> None:
        """`bias` has one value per output channel."""
        if bias is not None:
            bias = self.weights.backend.xp.tile(bias, (self.position_count,))
        self.convolution.propagate_down(x, epilogue, bias=bias, **arguments)

    @property
    def propagate_down(self) -> Matmul:
        return self.convolution.propagate_up

    def compute_weight_gradient(self, factors: list[GradientFactors]) -> Gradient:
        ((inputs, deltas, scale),) = factors
        assert inputs is not None  # only a bias has no inputs
        scale = scale * self.convolution.position_count / self.position_count
        return self.convolution.compute_weight_gradient([GradientFactors(deltas, inputs, scale)])

    def to_numpy(self) -> Float32Array:
        return self.weights.to_numpy()

    def bind_training_buffers(self, row_count: int) -> Self:
        """Return this coupling, which needs no buffers for its backward pass."""
        return self
