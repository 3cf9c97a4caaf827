"""Reading and writing a mask as an image file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, PngImagePlugin

from dbnpipe.datasets.images import MIN_OPAQUE_ALPHA, check_single_frame, open_image
from dbnpipe.datasets.rasters import COLOR_OFFSET, decode_colors, encode_colors
from dbnpipe.errors import InputError

SOFTWARE_NAME = "dbnpipe"
MAX_JPEG_NOISE = 64  # levels, in a binary mask
MIN_CLEAN_JPEG_FRACTION = 0.98


def read_mask(path: Path, threshold: int | None) -> NDArray[Any]:
    """Return the labels, of shape (height, width). See `encode_colors` and `data.mask_threshold`.

    A palette gives colors, not indices: programs that save or optimize a file reorder them.
    """
    with open_image(path) as image:
        check_single_frame(image, path)
        is_lossy = image.format == "JPEG"
        ImageOps.exif_transpose(image, in_place=True)
        if (
            image.mode == "F"
            or image.mode.startswith("I")
            or (image.mode == "P" and _has_repeated_colors(image))
        ):
            labels = np.asarray(image)
        else:
            is_gray = threshold is not None or is_lossy or Image.getmodebase(image.mode) == "L"
            labels = _read_opaque_levels(image, is_gray=is_gray)
    if threshold is None and is_lossy:
        is_clean = (labels < MAX_JPEG_NOISE) | (labels > 255 - MAX_JPEG_NOISE)
        if is_clean.mean() < MIN_CLEAN_JPEG_FRACTION or 0 < labels.max() < 255 - MAX_JPEG_NOISE:
            raise InputError(
                f"{path} is a JPEG file, whose compression changes labels, and it is not black "
                "and white; save the masks as PNG, or set data.mask_threshold"
            )
        threshold = 128
    return labels if threshold is None else np.uint8(255) * (labels >= threshold)


def write_mask(labels: NDArray[Any], classes: NDArray[Any], path: Path) -> None:
    """Write a PNG file that `read_mask` reads as `labels`, in a mode that holds all `classes`."""
    if classes.max() < 2**16:
        pixels = labels.astype(np.min_scalar_type(classes.max()))
    elif ((classes < 256) | (classes // COLOR_OFFSET == 1)).all():
        pixels = decode_colors(labels.astype(np.int32))
    else:
        raise InputError(f"a PNG file cannot hold the label {classes.max()}; write a .npy file")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", SOFTWARE_NAME)
    Image.fromarray(pixels).save(path, "PNG", pnginfo=metadata)


def is_predicted_mask(path: Path) -> bool:
    """Return whether `write_mask` wrote the image at `path`."""
    with open_image(path) as image:
        return image.info.get("Software") == SOFTWARE_NAME


def _has_repeated_colors(image: Image.Image) -> bool:
    """Return whether two of the palette's used indices have one color."""
    return len(image.getcolors() or ()) > len(image.convert("RGBA").getcolors() or ())


def _read_opaque_levels(image: Image.Image, *, is_gray: bool) -> NDArray[Any]:
    """Transparent pixels are 0. If the opaque ones are all black, they are the foreground."""
    colors = image.convert("RGBA") if image.has_transparency_data else image
    labels = np.asarray(colors.convert("L" if is_gray else "RGB"))
    labels = labels if is_gray else encode_colors(labels)
    if not image.has_transparency_data:
        return labels
    alpha = np.asarray(colors.getchannel("A"))
    is_opaque = alpha >= MIN_OPAQUE_ALPHA
    if is_opaque.all():
        return labels
    return labels * is_opaque if labels[is_opaque].any() else np.uint8(255) * is_opaque
