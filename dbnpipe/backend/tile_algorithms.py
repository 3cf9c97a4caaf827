"""The fast algorithms for a convolution with stride 1, as matrices for kernels/images/tiles.pxd.

Each computes a tile of outputs as ``output_transform @ ((filter_transform @ taps) *
(input_transform @ inputs))``, with one multiplication per point instead of one per tap and output.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from .types import ConvolutionGeometry, Float32Array

FOURIER_FILTER_WIDTHS = range(9, 256)  # a shorter filter saves less than the transforms cost


class TileAlgorithm(NamedTuple):
    """The tile shapes are (height, width). None selects the compiled transforms of winograd.pxd."""

    input_shape: tuple[int, int]
    output_shape: tuple[int, int]
    filter_transform: Float32Array  # (point_count, tap_count)
    input_transform: Float32Array | None = None  # (point_count, input width)
    output_transform: Float32Array | None = None  # (output width, point_count)


def choose_tile_algorithm(geometry: ConvolutionGeometry) -> TileAlgorithm | None:
    """Return the algorithm for `geometry`, or None if direct convolution is the only one."""
    if geometry.strides != (1, 1) or geometry.pool_size != 1:
        return None
    if geometry.filter_shape == (3, 3):
        return create_winograd_algorithm()
    filter_height, tap_count = geometry.filter_shape
    if filter_height != 1 or tap_count not in FOURIER_FILTER_WIDTHS:
        return None

    def count_operations(period: int) -> int:
        output_count = period - tap_count + 1
        tile_count = math.ceil(geometry.grid_shape[1] / output_count)
        return tile_count * period * (period + output_count + geometry.image_shape[2])

    periods = range(tap_count + tap_count % 2, 4 * tap_count, 2)
    return create_fourier_algorithm(min(periods, key=count_operations), tap_count)


@cache
def create_winograd_algorithm() -> TileAlgorithm:
    """Return F(4 x 4, 3 x 3), whose filter transform evaluates a polynomial at six points."""
    points = np.array([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)])
    denominators = (points[:, None] - points + np.eye(len(points))).prod(axis=1)
    at_infinity = [0, 0, 1]
    transform = np.vstack([np.vander(points, 3, True) / denominators[:, None], at_infinity])
    return TileAlgorithm((6, 6), (4, 4), np.kron(transform, transform).astype(np.float32))


@cache
def create_fourier_algorithm(period: int, tap_count: int) -> TileAlgorithm:
    """Return overlap-save for an even `period`, with three real products per complex one."""
    output_count = period - tap_count + 1
    angles = 2 * np.pi / period * np.outer(np.arange(period // 2 + 1), np.arange(period))
    cosines = np.cos(angles[1:-1])
    sines = np.sin(angles[1:-1])
    real_frequencies = np.cos(angles[[0, -1]])  # 0 and the Nyquist frequency
    # The real parts, the imaginary parts and their sums. The filter's spectrum is conjugated.
    input_transform = np.vstack([real_frequencies, cosines, -sines, cosines - sines])
    filter_transform = np.vstack([real_frequencies, cosines, sines, cosines + sines])
    inverse = np.vstack([real_frequencies / 2, sines + cosines, sines - cosines, -sines])
    return TileAlgorithm(
        (1, period),
        (1, output_count),
        np.ascontiguousarray(filter_transform[:, :tap_count], np.float32),
        np.ascontiguousarray(input_transform, np.float32),
        np.ascontiguousarray(inverse[:, :output_count].T * 2 / period, np.float32),
    )
