"""The reader for a directory of images, with one subdirectory per class."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from dbnpipe import limits
from dbnpipe.datasets import high_bit_depth
from dbnpipe.datasets.discovery import SourceFiles
from dbnpipe.datasets.formats import parse_image_path
from dbnpipe.datasets.stream import Block, Stream
from dbnpipe.errors import InputError
from dbnpipe.tables.prefetch import map_with_prefetch
from dbnpipe.tables.schema import Column, normalize_text

PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
IMAGES_PER_BLOCK = 64
MIN_OPAQUE_ALPHA = 128
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF values that swap the width and the height


def read_images(
    files: SourceFiles,
    image_shape: Sequence[int] | None,
    max_side: int,
    *,
    transparent_as_nan: bool = False,
) -> Stream:
    """Stream images as rows of pixel values, decoding them in parallel.

    Black is 0 and white is 255 at every bit depth, so 16-bit pixels have fractional values.

    Parameters
    ----------
    files : SourceFiles
    image_shape : sequence of int or None
        (height, width) or (height, width, 3), to which every image is resized. None selects the
        most frequent size, and gives all blocks the same dtype.
    max_side : int
        The maximum height and width, if `image_shape` is None.
    transparent_as_nan : bool
        Whether transparent pixels are missing values. Otherwise they are white.
    """
    shape, dtype = (image_shape, None) if image_shape else scan_headers(files.paths, max_side)
    file_names = list(map(files.get_display_name, files.paths))
    roles = list(map(parse_image_path, file_names))
    class_names = [normalize_text(role.class_name or "") for role in roles]
    label = Column("class", "category", sorted(set(filter(None, class_names))))
    code_by_class = {name: code for code, name in enumerate(label.categories)}
    is_test = np.array([role.is_test for role in roles])
    if is_test.all():  # no training images would remain
        is_test[:] = False

    def read_block(start: int) -> Block:
        file_slice = slice(start, start + IMAGES_PER_BLOCK)
        rows = [
            _read_pixels(path, shape, transparent_as_nan=transparent_as_nan)
            for path in files.paths[file_slice]
        ]
        return Block(
            rows=np.stack(rows, dtype=dtype),
            labels=np.array([code_by_class.get(name, np.nan) for name in class_names[file_slice]]),
            identifiers=pa.array(file_names[file_slice]),
            is_test=is_test[file_slice],
        )

    return Stream(
        map_with_prefetch(read_block, range(0, len(file_names), IMAGES_PER_BLOCK)),
        label=label if label.categories else None,
        image_shape=list(shape),
        identifier="file",
    )


def read_full_image(path: Path, *, has_color: bool) -> NDArray[Any]:
    """Decode an image at its own size, to the shape (height, width) or (height, width, 3)."""
    with open_image(path) as image:
        check_single_frame(image, path)
        width, height = _get_displayed_size(image)
    shape = (height, width, 3) if has_color else (height, width)
    return _read_pixels(path, shape, transparent_as_nan=False).reshape(shape)


def check_single_frame(image: Image.Image, path: Path) -> None:
    """Reject a stack of images. The further frames of a photograph are only previews."""
    frame_count = getattr(image, "n_frames", 1)
    if frame_count > 1 and image.format != "MPO":
        raise InputError(f"{path} has {frame_count} pages; save them as files or as one .npy file")


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image, and convert Pillow's errors inside the block to InputError."""
    try:
        with Image.open(path, formats=PILLOW_FORMATS) as image:
            limits.check_limit(limits.MAX_IMAGE_PIXELS, image.width * image.height, "pixels", path)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise InputError(
            f"{path} exceeds the limit of {limits.MAX_IMAGE_PIXELS:,} pixels"
        ) from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


def scan_headers(paths: list[Path], max_side: int) -> tuple[list[int], np.dtype[Any]]:
    """Return the shape of the images, and a dtype that holds the pixels of all of them.

    The shape is the most frequent size, scaled to `max_side`, with 3 channels if any has color.
    """
    size_counts: Counter[tuple[int, int]] = Counter()
    has_color = False
    dtypes = set()
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        for path in paths:
            with open_image(path) as image:
                size_counts[_get_displayed_size(image)] += 1
                has_color = has_color or Image.getmodebase(image.mode) != "L"
                dtypes.add(high_bit_depth.get_pixel_dtype(image))
    [((width, height), _)] = size_counts.most_common(1)
    scale = min(1, max_side / max(width, height))
    shape = [max(1, round(side * scale)) for side in (height, width)]
    return [*shape, 3] if has_color else shape, np.result_type(*dtypes)


def _get_displayed_size(image: Image.Image) -> tuple[int, int]:
    # Pillow has already rotated a TIFF's size. A PNG's own `getexif` would decode the pixels.
    if image.format != "TIFF" and image.info:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in TRANSPOSING_ORIENTATIONS:
            return image.height, image.width
    return image.size


def _read_pixels(path: Path, shape: Sequence[int], *, transparent_as_nan: bool) -> NDArray[Any]:
    """Decode one image to a flat array, which is uint8 unless it has fractions or NaN."""
    with open_image(path) as image:
        if image.mode == "F":
            raise InputError(
                f"{path} has floating-point pixels, which are not supported; "
                "save the images as one .npy file"
            )
        dtype = high_bit_depth.get_pixel_dtype(image)
        if dtype is np.uint8:
            draft_side = 2 * max(shape[:2])
            image.draft(None, (draft_side, draft_side))  # lets the JPEG decoder downscale
            ImageOps.exif_transpose(image, in_place=True)
            return _resize_8_bit_image(image, shape, transparent_as_nan=transparent_as_nan)
        samples = high_bit_depth.read_samples(image, path)
        if high_bit_depth.is_8_bit_sufficient(samples):
            is_gray = samples.shape[2] == 1  # Pillow itself reduces color images to 8 bits
            reduced = high_bit_depth.convert_to_8_bits(samples[..., 0]) if is_gray else image
            return _resize_8_bit_image(reduced, shape, transparent_as_nan=transparent_as_nan)
        pixels = high_bit_depth.resize_samples(
            samples, shape, transparent_as_nan=transparent_as_nan
        )
        return pixels.astype(dtype).ravel()


def _resize_8_bit_image(
    image: Image.Image, shape: Sequence[int], *, transparent_as_nan: bool
) -> NDArray[np.uint8 | np.float32]:
    height, width = shape[:2]
    mode = "RGB" if len(shape) == 3 else "L"
    if transparent_as_nan:
        # Pillow premultiplies alpha, so transparent pixels do not affect their neighbors.
        image = image.convert("RGBA").resize((width, height), Image.Resampling.BILINEAR)
        pixels = np.array(image.convert(mode), np.float32)
        pixels[np.asarray(image.getchannel("A")) < MIN_OPAQUE_ALPHA] = np.nan
        return pixels.ravel()
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    image = image.convert(mode).resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).ravel()
