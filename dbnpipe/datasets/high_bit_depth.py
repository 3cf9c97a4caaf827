"""Images with 16 or 32 bits per sample.

Every sample is divided by 257, which maps 16-bit white to 255. The scale depends on neither the
image nor the dataset, so it is the same in training and at inference.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

MAX_16_BIT_VALUE = 2**16 - 1
LEVELS_PER_8_BIT_LEVEL = 257
MIN_INTERQUARTILE_RANGE = 2**12  # of an image that loses no contrast in 8 bits
MAX_QUARTILE_SAMPLE_SIDE = 64
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow
TIFF_UNSIGNED_FORMATS = (1, (1,))  # Pillow returns the SampleFormat tag in either form

_COLOR_RAW_MODE = re.compile(r"RGB[AX]?;16[BLN]")


def get_pixel_dtype(image: ImageFile.ImageFile) -> type[np.number[Any]]:
    """Return the dtype that holds all levels of `image`, which must not be loaded yet."""
    if image.mode == "I":
        return np.float64
    if image.mode.startswith("I;16") or _COLOR_RAW_MODE.fullmatch(_get_raw_mode(image)):
        return np.float32
    return np.uint8


def read_samples(image: ImageFile.ImageFile, path: Path) -> NDArray[Any]:
    """Load and rotate `image`, opened from `path`. Return integers of shape (height, width, n)."""
    is_unsigned = (
        image.format == "TIFF"
        and image.getexif().get(ExifTags.Base.SampleFormat, 1) in TIFF_UNSIGNED_FORMATS
    )
    ImageOps.exif_transpose(image, in_place=True)
    samples = np.atleast_3d(np.asarray(image))
    if samples.dtype == np.uint8:
        return samples.astype(np.uint16) << 8 | _read_low_bytes(path)
    # Pillow has no unsigned 32-bit mode.
    return samples.view(np.uint32) if is_unsigned and samples.dtype == np.int32 else samples


def is_8_bit_sufficient(samples: NDArray[Any]) -> bool:
    """Return whether `samples` are scaled 8-bit values, or are spread over the 16-bit range."""
    colors = samples[..., :3]
    max_value = colors.max()
    if colors.min() < 0 or max_value > MAX_16_BIT_VALUE:
        return False
    if max_value > MAX_16_BIT_VALUE // 2:
        # Unlike the range, the quartiles ignore a few saturated pixels in a dark image.
        step = max(1, min(colors.shape[:2]) // MAX_QUARTILE_SAMPLE_SIDE)
        lower, upper = np.percentile(colors[::step, ::step], [25, 75])
        if upper - lower >= MIN_INTERQUARTILE_RANGE:
            return True
    return not any((part % LEVELS_PER_8_BIT_LEVEL).any() for part in (colors[0], colors))


def convert_to_8_bits(gray_samples: NDArray[Any]) -> Image.Image:
    return Image.fromarray((gray_samples / LEVELS_PER_8_BIT_LEVEL).round().astype(np.uint8))


def resize_samples(
    samples: NDArray[Any], shape: Sequence[int], *, transparent_as_nan: bool
) -> NDArray[np.float64]:
    """Convert the result of `read_samples` to pixel values, without rounding.

    Parameters
    ----------
    samples : ndarray of shape (source_height, source_width, channel_count)
        Gray, RGB or RGBA.
    shape : (height, width) or (height, width, 3)
    transparent_as_nan : bool
        Whether transparent pixels are missing values. Otherwise they are white.
    """
    if samples.shape[2] < 4:
        pixels = _resize_channels(samples, shape)
    else:
        alpha = samples[..., 3:] / MAX_16_BIT_VALUE
        pixels = _resize_channels(samples[..., :3] * alpha, shape)
        alpha = _resize_channels(alpha, shape)
        if transparent_as_nan:
            pixels /= np.where(alpha < 0.5, np.nan, alpha)
        else:
            pixels += (1 - alpha) * MAX_16_BIT_VALUE
    if len(shape) == 3:
        pixels = np.broadcast_to(pixels, shape)
    elif pixels.shape[2] == 3:
        pixels = pixels @ LUMA_WEIGHTS
    return pixels / LEVELS_PER_8_BIT_LEVEL


def _resize_channels(samples: NDArray[Any], shape: Sequence[int]) -> NDArray[np.float64]:
    height, width = shape[:2]
    if samples.shape[:2] == (height, width):
        return samples.astype(float)
    channels = []
    for channel in np.moveaxis(samples, 2, 0):
        # Pillow resizes in float32, which would merge the levels above a large offset.
        offset = float(channel.min())
        image = Image.fromarray((channel - offset).astype(np.float32))
        resized = image.resize((width, height), Image.Resampling.BILINEAR)
        channels.append(np.asarray(resized, float) + offset)
    return np.dstack(channels)


def _get_raw_mode(image: ImageFile.ImageFile) -> str:
    """Return Pillow's name for the pixel layout in a PNG or TIFF file, or ""."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _read_low_bytes(path: Path) -> NDArray[np.uint8]:
    """Decode with the opposite byte order, as Pillow keeps only the high byte of each color."""
    with Image.open(path, formats=("PNG", "TIFF")) as image:
        raw_mode = _get_raw_mode(image)
        byte_order = raw_mode[-1].replace("N", sys.byteorder[0].upper())
        swapped_mode = raw_mode[:-1] + ("L" if byte_order == "B" else "B")
        image.tile = [
            tile._replace(
                args=(swapped_mode, *tile.args[1:])
                if isinstance(tile.args, tuple)
                else swapped_mode
            )
            for tile in image.tile
        ]
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)
