"""Tiling of images into a grid."""

import numpy as np
from numpy import nan
from numpy.testing import assert_array_equal

from dbnpipe.utils.image_grid import make_image_grid


def test_square_grid_fills_gaps_with_nan():
    grid = make_image_grid(np.arange(6).reshape(3, 2), [1, 2])
    assert_array_equal(grid, [[0, 1, nan, 2, 3], [nan] * 5, [4, 5, nan, nan, nan]])


def test_grid_keeps_channels_and_ignores_extra_columns():
    grid = make_image_grid(np.ones((4, 13)), [2, 2, 3], column_count=4)
    assert grid.shape == (2, 11, 3)
