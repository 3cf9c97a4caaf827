"""Tiling of flattened images into one image."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float32Array


def make_image_grid(
    rows: NDArray[np.generic], image_shape: Sequence[int], column_count: int = 0
) -> Float32Array:
    """Arrange images in a grid, separated by one pixel of NaN.

    Parameters
    ----------
    rows : ndarray of shape (image_count, width)
        Flattened images. Values beyond the size of an image are ignored.
    image_shape : (height, width) or (height, width, channel_count)
    column_count : int
        The number of images in a grid row. 0 selects a square grid.

    Returns
    -------
    grid : ndarray with the number of dimensions of `image_shape`
    """
    image_count = len(rows)
    column_count = column_count or math.ceil(math.sqrt(image_count))
    row_count = math.ceil(image_count / column_count)
    height, width, *channels = image_shape
    cell_shape = (height + 1, width + 1, *channels)
    cells = np.full((row_count * column_count, *cell_shape), np.nan, np.float32)
    images = rows[:, : math.prod(image_shape)].reshape(-1, *image_shape)
    cells[:image_count, :height, :width] = images
    grid = np.vstack([np.hstack(list(grid_row)) for grid_row in np.split(cells, row_count)])
    return grid[:-1, :-1]
