"""Helpers that create input files for tests."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_image(path, pixels, **save_options):
    """Save an array as an image file, creating its parent directories."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **save_options)


def encode_idx(array):
    """Return the content of an IDX file that holds a uint8 array."""
    magic_number = bytes([0, 0, 8, array.ndim])
    return magic_number + np.array(array.shape, ">u4").tobytes() + array.tobytes()
