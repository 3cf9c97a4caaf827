"""The layers of a `Network` that have no coupling: normalization, pooling and merges.

An image is one row, flattened from (height, width, channel_count), and the rows are contiguous.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import ClassVar, Self

import numpy as np

from dbnpipe.backend import CPU, Backend, Float32Array, Float64Array, Parameter
from dbnpipe.layers.base import ParameterGradients
from dbnpipe.serialization.registry import serializable

NORMALIZATION_EPSILON = 1e-4
RUNNING_AVERAGE_RATE = 0.1
MIN_PIXELS_FOR_FULL_RATE = 16  # the moments of a short last batch are noisy


@dataclass(eq=False)
class ImageLayer:
    """The interface of these layers, with the defaults for one that keeps each pixel's position.

    Attributes
    ----------
    image_shape : [height, width, channel_count]
        Of the first input.
    backend : Backend
    backward_reads_inputs : bool
        If False, the inputs may be overwritten after the forward pass.
    """

    image_shape: list[int]
    backend: Backend = field(default=CPU, kw_only=True)

    backward_reads_inputs: ClassVar[bool] = False

    @property
    def output_image_shape(self) -> list[int]:
        return self.image_shape

    @property
    def input_count(self) -> int:
        return math.prod(self.image_shape)

    @property
    def output_count(self) -> int:
        return math.prod(self.output_image_shape)

    @property
    def parameters(self) -> list[Parameter]:
        return []

    def resize_input(self, image_shape: list[int]) -> Self:
        """Return a layer with the same parameters, for a first input of `image_shape`."""
        return replace(self, image_shape=image_shape)

    def find_input_range(self, first: int, last: int) -> tuple[int, int]:
        """Return the first and the last input column on which these output columns depend."""
        return first, last

    def bind_training_buffers(self, row_count: int) -> Self:
        """Return a layer with the same parameters, whose `forward` prepares `backward`."""
        return self

    def forward(self, inputs: Sequence[Float32Array], out: Float32Array) -> None:
        raise NotImplementedError

    def backward(
        self,
        inputs: Sequence[Float32Array],
        deltas: Float32Array,
        input_deltas: Sequence[Float32Array],
        scale: float,
    ) -> ParameterGradients:
        """Write `input_deltas`, and return the gradients times `scale`. Overwrites `deltas`."""
        raise NotImplementedError


@serializable(
    "BatchNormalization", ["image_shape", "activation", "gain", "bias", "means", "variances"]
)
@dataclass(eq=False)
class BatchNormalization(ImageLayer):
    """``activation(gain * (x - mean) / std + bias)`` in each channel (Ioffe and Szegedy, 2015).

    Attributes
    ----------
    activation : {"identity", "relu", "elu"}
    gain, bias : ndarray of shape (channel_count,)
    means, variances : ndarray of shape (channel_count,)
        The running averages, for inference.
    batch_moments : ndarray of shape (2, channel_count) or None
        In training, the means and the variances of the latest batch.
    noise : ndarray of shape (pixel_count, channel_count) or None
        In training, values to add to ``(x - mean) / std``, as in Rasmus et al. (2015).
    """

    activation: str
    gain: Float32Array
    bias: Float32Array
    means: Float32Array
    variances: Float32Array
    batch_moments: Float64Array | None = None
    noise: Float32Array | None = None

    backward_reads_inputs: ClassVar[bool] = True

    @classmethod
    def create_identity(cls, image_shape: list[int], activation: str) -> Self:
        """Create a layer with a gain of 1 and a bias of 0."""
        ones = np.ones(image_shape[2], np.float32)
        return cls(image_shape, activation, ones, 0 * ones, 0 * ones, ones.copy())

    @property
    def parameters(self) -> list[Parameter]:
        """The running averages are listed so that checkpoints and early stopping restore them."""
        return [self.gain, self.bias, self.means, self.variances]

    def bind_training_buffers(self, row_count: int) -> Self:
        return replace(self, batch_moments=self.backend.xp.zeros((2, len(self.gain))))

    def forward(self, inputs: Sequence[Float32Array], out: Float32Array) -> None:
        x = view_pixels(inputs[0], self.image_shape)
        xp = self.backend.xp
        if self.batch_moments is None:
            coefficients = self._compute_coefficients(self.means, self.variances)
        else:
            # Moments about one pixel do not cancel as those about zero would.
            offsets, squares = self.backend.sum_channel_moments(x, xp.stack([x[0]] * 3)) / len(x)
            means = x[0] + offsets
            variances = xp.maximum(squares - offsets**2, 0)
            self.batch_moments[:] = xp.stack([means, variances])
            coefficients = self._compute_coefficients(means, variances)
            x = self._add_noise(x, variances)
        pixels = view_pixels(out, self.image_shape)
        self.backend.combine_channels(x, coefficients, activation=self.activation, out=pixels)

    def backward(
        self,
        inputs: Sequence[Float32Array],
        deltas: Float32Array,
        input_deltas: Sequence[Float32Array],
        scale: float,
    ) -> ParameterGradients:
        assert self.batch_moments is not None
        means, variances = self.batch_moments
        x = view_pixels(inputs[0], self.image_shape)
        deltas = view_pixels(deltas, self.image_shape)
        coefficients = self._compute_coefficients(means, variances)
        sums, gain_sums = self.backend.sum_channel_moments(
            self._add_noise(x, variances), coefficients, deltas=deltas, activation=self.activation
        )
        centered_sums = gain_sums
        if self.noise is not None:
            _, centered_sums = self.backend.sum_channel_moments(x, coefficients, deltas=deltas)
        precisions = 1 / (variances + NORMALIZATION_EPSILON)
        factors = coefficients[0]
        x_factors = -factors * precisions * centered_sums / len(x)
        coefficients = self._stack_rows(
            x_factors, -factors * sums / len(x) - x_factors * means, factors
        )
        self.backend.combine_channels(
            x, coefficients, y=deltas, out=view_pixels(input_deltas[0], self.image_shape)
        )
        gradients = self._stack_rows(scale * gain_sums * precisions**0.5, scale * sums)
        return list(zip([self.gain, self.bias], gradients, strict=True))

    def update_running_averages(self, row_count: int) -> None:
        """Move `means` and `variances` toward the moments of the latest batch."""
        assert self.batch_moments is not None
        pixel_count = row_count * math.prod(self.image_shape[:2])
        rate = RUNNING_AVERAGE_RATE * min(pixel_count / MIN_PIXELS_FOR_FULL_RATE, 1)
        self.means += rate * (self.batch_moments[0] - self.means)
        self.variances += rate * (self.batch_moments[1] - self.variances)

    def compute_affine_map(self) -> tuple[Float32Array, Float32Array]:
        """Return each channel's factor and offset in inference."""
        factors, offsets, _ = self._compute_coefficients(self.means, self.variances)
        return factors, offsets

    def _add_noise(self, x: Float32Array, variances: Float64Array) -> Float32Array:
        """Return the inputs whose normalized values are those of `x` plus any `noise`."""
        if self.noise is None:
            return x
        xp = self.backend.xp
        stds = (variances + NORMALIZATION_EPSILON) ** 0.5
        coefficients = self._stack_rows(xp.ones_like(stds), xp.zeros_like(stds), stds)
        noisy_x = xp.empty_like(x)
        self.backend.combine_channels(x, coefficients, y=self.noise, out=noisy_x)
        return noisy_x

    def _compute_coefficients(
        self, means: Float32Array | Float64Array, variances: Float32Array | Float64Array
    ) -> Float32Array:
        factors = self.gain / (variances + NORMALIZATION_EPSILON) ** 0.5
        return self._stack_rows(factors, self.bias - factors * means, means)

    def _stack_rows(self, *rows: Float32Array | Float64Array) -> Float32Array:
        xp = self.backend.xp
        return xp.astype(xp.stack(rows), np.float32)


@serializable("MaxPooling", ["image_shape", "pool_shape"])
@dataclass(eq=False)
class MaxPooling(ImageLayer):
    """The maximum of each pool of [height, width] pixels. An edge that fills no pool is dropped."""

    pool_shape: list[int]
    argmax_indices: Float32Array | None = None

    @property
    def output_image_shape(self) -> list[int]:
        height, width, channel_count = self.image_shape
        return [height // self.pool_shape[0], width // self.pool_shape[1], channel_count]

    def find_input_range(self, first: int, last: int) -> tuple[int, int]:
        return first * self.pool_shape[1], (last + 1) * self.pool_shape[1] - 1

    def bind_training_buffers(self, row_count: int) -> Self:
        argmax_indices = self.backend.allocate_aligned(row_count, self.output_count)
        return replace(self, argmax_indices=argmax_indices)

    def forward(self, inputs: Sequence[Float32Array], out: Float32Array) -> None:
        shapes = self.image_shape, self.pool_shape
        self.backend.pool_images(inputs[0], *shapes, pooled=out, argmax_indices=self.argmax_indices)

    def backward(
        self,
        inputs: Sequence[Float32Array],
        deltas: Float32Array,
        input_deltas: Sequence[Float32Array],
        scale: float,
    ) -> ParameterGradients:
        assert self.argmax_indices is not None
        shapes = self.image_shape, self.pool_shape
        self.backend.unpool_images(deltas, *shapes, self.argmax_indices, images=input_deltas[0])
        return []


@serializable("Concatenation", ["image_shape", "channel_counts"])
@dataclass(eq=False)
class Concatenation(ImageLayer):
    """The channels of all inputs in turn. `channel_counts` has the number of each."""

    channel_counts: list[int]

    @property
    def output_image_shape(self) -> list[int]:
        return [*self.image_shape[:2], sum(self.channel_counts)]

    def forward(self, inputs: Sequence[Float32Array], out: Float32Array) -> None:
        for images, part in zip(inputs, self._split_channels(out), strict=True):
            self._copy_pixels(view_pixels(images, part.shape), out=part)

    def backward(
        self,
        inputs: Sequence[Float32Array],
        deltas: Float32Array,
        input_deltas: Sequence[Float32Array],
        scale: float,
    ) -> ParameterGradients:
        for images, part in zip(input_deltas, self._split_channels(deltas), strict=True):
            self._copy_pixels(part, out=view_pixels(images, part.shape))
        return []

    def _split_channels(self, images: Float32Array) -> list[Float32Array]:
        pixels = view_pixels(images, self.output_image_shape)
        bounds = pairwise(accumulate(self.channel_counts, initial=0))
        return [pixels[:, start:stop] for start, stop in bounds]

    def _copy_pixels(self, x: Float32Array, *, out: Float32Array) -> None:
        """Copy on all threads. NumPy is slow on short rows."""
        coefficients = np.repeat(np.array([[1], [0], [0]], np.float32), x.shape[1], axis=1)
        self.backend.combine_channels(x, self.backend.get_constant(coefficients), out=out)


@serializable("Sum", ["image_shape"])
@dataclass(eq=False)
class Sum(ImageLayer):
    """The sum of two inputs of the same shape."""

    def forward(self, inputs: Sequence[Float32Array], out: Float32Array) -> None:
        self.backend.xp.add(inputs[0], inputs[1], out=out)

    def backward(
        self,
        inputs: Sequence[Float32Array],
        deltas: Float32Array,
        input_deltas: Sequence[Float32Array],
        scale: float,
    ) -> ParameterGradients:
        for images in input_deltas:
            images[:] = deltas
        return []


def view_pixels(images: Float32Array, shape: Sequence[int]) -> Float32Array:
    """View `images` with one row per pixel. The last item of `shape` is the channel count."""
    return images.reshape(-1, shape[-1])
