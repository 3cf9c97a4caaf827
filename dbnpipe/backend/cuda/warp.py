"""Image resampling by Catmull-Rom interpolation."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .launch import wait_for_previous_kernel
from .row_kernels import launch_by_row
from .views import MatrixView, get_column_count, load_tile, store_tile, view_matrix


def warp_images(
    images: torch.Tensor,
    image_shape: Sequence[int],
    y_coordinates: torch.Tensor,
    x_coordinates: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """See `Backend.warp_images`."""
    height, width, channel_count = image_shape
    row_count, pixel_count = y_coordinates.shape
    launch_by_row(
        warp_kernel,
        view_matrix(images, "images", row_count, height * width * channel_count),
        view_matrix(y_coordinates, "y_coordinates", row_count, pixel_count),
        view_matrix(x_coordinates, "x_coordinates", row_count, pixel_count),
        view_matrix(out, "out", row_count, pixel_count * channel_count),
        *image_shape,
    )


@triton.jit
def compute_taps(coordinates: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Return the floors of the clipped `coordinates`, and the weights of floor - 1 to floor + 2."""
    coordinates = tl.minimum(tl.where(coordinates > 0, coordinates, 0.0), length - 1)
    floors = tl.floor(coordinates)
    fractions = coordinates - floors
    complements = 1 - fractions
    first = -0.5 * fractions * complements * complements
    last = -0.5 * fractions * fractions * complements
    weights = (first, complements - 2 * first + last, fractions - 2 * last + first, last)
    return floors.to(tl.int32), weights


@triton.jit
def warp_kernel(
    images: MatrixView,
    y_coordinates: MatrixView,
    x_coordinates: MatrixView,
    out: MatrixView,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    wait_for_previous_kernel(IS_DEPENDENT)
    for start in range(0, get_column_count(out), CHUNK_SIZE):
        columns = start + tl.arange(0, CHUNK_SIZE)
        pixels = columns // channel_count
        y_floors, y_weights = compute_taps(load_tile(y_coordinates, row, pixels), height)
        x_floors, x_weights = compute_taps(load_tile(x_coordinates, row, pixels), width)
        totals = tl.zeros((CHUNK_SIZE,), tl.float32)
        minima = tl.full((CHUNK_SIZE,), float("inf"), tl.float32)
        maxima = -minima
        for i in tl.static_range(4):
            y = tl.minimum(tl.maximum(y_floors + i - 1, 0), height - 1)
            for j in tl.static_range(4):
                x = tl.minimum(tl.maximum(x_floors + j - 1, 0), width - 1)
                sources = (y * width + x) * channel_count + columns % channel_count
                values = load_tile(images, row, sources)
                totals += values * y_weights[i] * x_weights[j]
                if (i == 1 or i == 2) and (j == 1 or j == 2):  # the four nearest pixels
                    minima = tl.minimum(minima, values)
                    maxima = tl.maximum(maxima, values)
        store_tile(out, row, columns, tl.minimum(tl.maximum(totals, minima), maxima))
