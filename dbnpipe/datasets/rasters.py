"""Images or signals of any sizes, with a label for each pixel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dbnpipe.backend import IndexArray

METADATA_FILE = "rasters.json"
COLOR_OFFSET = 2**24  # added to 0xRRGGBB, so that no color has the label of a gray level


@dataclass(frozen=True, eq=False)
class Rasters:
    """A collection of images, or of signals, which are images of height 1.

    It acts as a matrix with one row per raster. Selecting rows copies no pixels, so the arrays of
    pixels can be memory-mapped.

    Attributes
    ----------
    starts : ndarray of shape (raster_count,)
        The index of each raster's first pixel.
    sizes : ndarray of shape (raster_count, 2)
        The heights and the widths.
    pixels : ndarray of shape (pixel_count, channel_count)
    labels : integer ndarray of shape (pixel_count,), or None
    names : object ndarray of shape (raster_count,)
        For messages.
    is_1d : bool
        Whether they are signals.
    """

    starts: IndexArray
    sizes: IndexArray
    pixels: NDArray[Any]
    labels: NDArray[Any] | None
    names: NDArray[Any]
    is_1d: bool

    @classmethod
    def from_sizes(
        cls,
        sizes: ArrayLike,
        pixels: NDArray[Any],
        labels: NDArray[Any] | None,
        names: Sequence[str],
        is_1d: bool,
    ) -> Self:
        """Create consecutive rasters."""
        sizes = np.asarray(sizes, np.intp)
        areas = sizes.prod(axis=1)
        return cls(areas.cumsum() - areas, sizes, pixels, labels, np.array(names, object), is_1d)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), 1

    @property
    def channel_count(self) -> int:
        return self.pixels.shape[1]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Rasters:
        if isinstance(index, tuple):  # scikit-learn selects rows by X[indices, ...]
            index = index[0]
        return Rasters(
            self.starts[index],
            self.sizes[index],
            self.pixels,
            self.labels,
            self.names[index],
            self.is_1d,
        )

    def __repr__(self) -> str:
        return f"<{len(self):,} {'signals' if self.is_1d else 'images'}>"

    def get_image(self, index: int) -> NDArray[Any]:
        """Return a view of shape (height, width, channel_count)."""
        return self._view_raster(self.pixels, index)

    def get_mask(self, index: int) -> NDArray[Any]:
        """Return a view of shape (height, width)."""
        assert self.labels is not None
        return self._view_raster(self.labels, index)

    def _view_raster(self, values: NDArray[Any], index: int) -> NDArray[Any]:
        height, width = self.sizes[index].tolist()
        start = self.starts[index]
        return values[start : start + height * width].reshape(height, width, *values.shape[1:])


def parse_label(label: int | str) -> int:
    """Convert an integer or "#rrggbb" to its value in a mask."""
    if not isinstance(label, str):
        return label
    return int(encode_colors(np.array(list(bytes.fromhex(label[1:])))))


def format_label(label: int) -> str:
    """Invert `parse_label`."""
    return f"#{label - COLOR_OFFSET:06x}" if label // COLOR_OFFSET == 1 else str(label)


def encode_colors(colors: NDArray[Any]) -> NDArray[np.int32]:
    """Convert the last axis, of red, green and blue, to labels. A gray color is its level."""
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    is_gray = (red == green) & (red == blue)
    return np.where(is_gray, red, COLOR_OFFSET + (red << 16 | green << 8 | blue))


def decode_colors(labels: NDArray[Any]) -> NDArray[np.uint8]:
    """Invert `encode_colors`."""
    packed = np.where(labels < COLOR_OFFSET, labels * 0x010101, labels)
    return (packed[..., None] >> np.array([16, 8, 0], np.int32)).astype(np.uint8)


class RasterMetadata(msgspec.Struct):
    """The content of `rasters.json`, beside the arrays `sizes`, `pixels` and `pixel_labels`."""

    names: list[str] = []
    is_1d: bool = False

    def append_block(self, block: Rasters) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the values to append to each stored array. `block` must be consecutive."""
        assert block.labels is not None
        self.names += block.names.tolist()
        self.is_1d = block.is_1d
        yield "sizes", block.sizes
        yield "pixels", block.pixels
        yield "pixel_labels", block.labels.astype(np.int32, copy=False)

    def write_metadata(self, directory: Path) -> None:
        (directory / METADATA_FILE).write_bytes(msgspec.json.encode(self))


def load_rasters(directory: Path, load_array: Callable[[str], Any]) -> Rasters:
    """Map stored rasters into memory."""
    metadata = msgspec.json.decode((directory / METADATA_FILE).read_bytes(), type=RasterMetadata)
    sizes, pixels, labels = map(load_array, ("sizes", "pixels", "pixel_labels"))
    return Rasters.from_sizes(sizes, pixels, labels, metadata.names, metadata.is_1d)
