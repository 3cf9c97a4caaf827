"""Prediction for rasters of any size, in overlapping tiles of bounded memory."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import batched, groupby, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float32Array, IndexArray
from dbnpipe.datasets.rasters import Rasters
from dbnpipe.preprocessing.raster_encoder import IGNORED_CLASS, RasterEncoder
from dbnpipe.segmentation.architectures import SegmentationNetwork

MAX_VALUES_PER_LEVEL = 2**25  # about two such levels exist at once
PIXELS_PER_BATCH = 2**16  # smaller tiles of one size are processed together
REFERENCE_SIDE = 1024  # a multiple of every stride


class AxisRange(NamedTuple):
    """Along one axis, the pixels that a tile reads, and those whose logits it provides."""

    window: range
    kept: range

    @property
    def kept_slice(self) -> slice:
        """The kept part of the window."""
        return slice(self.kept.start - self.window.start, self.kept.stop - self.window.start)


class Tile(NamedTuple):
    """A part of the raster with the index `raster`."""

    raster: int
    lines: AxisRange
    columns: AxisRange

    @property
    def region(self) -> tuple[slice, slice]:
        """The pixels of the raster that this tile provides."""
        lines = self.lines.kept
        columns = self.columns.kept
        return slice(lines.start, lines.stop), slice(columns.start, columns.stop)


def iterate_logits(
    network: SegmentationNetwork, encoder: RasterEncoder, rasters: Rasters
) -> Iterator[tuple[Tile, Float32Array]]:
    """Yield tiles that partition `rasters`, with host logits (height, width, n_classes)."""
    backend = network.graph.backend
    create_graph = lru_cache(4)(network.create_graph)
    tiles = _iterate_tiles(network, rasters)
    for shape, equal_tiles in groupby(tiles, _get_window_shape):
        for batch in batched(equal_tiles, math.ceil(PIXELS_PER_BATCH / math.prod(shape))):  # noqa: B911
            windows = [
                read_window(rasters.get_image(tile.raster), tile.lines.window, tile.columns.window)
                for tile in batch
            ]
            x = encoder.standardize_pixels(np.stack(windows)).reshape(len(batch), -1)
            outputs = create_graph(*shape).forward(backend.to_device(x))
            logits = backend.to_host(outputs).reshape(len(batch), *shape, -1)
            for tile, values in zip(batch, logits, strict=True):
                yield tile, values[tile.lines.kept_slice, tile.columns.kept_slice]


def count_confusions(
    network: SegmentationNetwork, encoder: RasterEncoder, rasters: Rasters
) -> IndexArray:
    """Return the number of pixels of each true class (rows) and predicted class (columns)."""
    class_count = len(encoder.classes)
    counts = np.zeros(class_count**2, np.intp)
    for tile, logits in iterate_logits(network, encoder, rasters):
        classes = encoder.encode_labels(rasters.get_mask(tile.raster)[tile.region])
        pairs = classes * class_count + logits.argmax(axis=2)
        counts += np.bincount(pairs[classes != IGNORED_CLASS], minlength=len(counts))
    return counts.reshape(class_count, class_count)


def read_window(image: NDArray[Any], lines: range, columns: range) -> NDArray[Any]:
    """Return a part of `image`, whose last line and column are repeated as needed."""
    window = image[lines.start : lines.stop, columns.start : columns.stop]
    padding = [(0, len(lines) - window.shape[0]), (0, len(columns) - window.shape[1]), (0, 0)]
    return np.pad(window, padding, "edge") if padding[0][1] or padding[1][1] else window


def _get_window_shape(tile: Tile) -> tuple[int, int]:
    return len(tile.lines.window), len(tile.columns.window)


def _iterate_tiles(network: SegmentationNetwork, rasters: Rasters) -> Iterator[Tile]:
    reference_shape = (1 if network.is_1d else REFERENCE_SIDE, REFERENCE_SIDE)
    values_per_pixel = max(network.create_graph(*reference_shape).sizes) / math.prod(
        reference_shape
    )
    max_area = int(MAX_VALUES_PER_LEVEL / values_per_pixel)
    y_stride, x_stride = network.strides
    y_margin, x_margin = network.margins
    for index, (height, width) in enumerate(rasters.sizes.tolist()):
        max_width = max_area if network.is_1d else max(math.isqrt(max_area), max_area // height)
        column_ranges = _split_axis(width, x_stride, x_margin, max_width)
        max_height = max_area // max(len(columns.window) for columns in column_ranges)
        line_ranges = _split_axis(height, y_stride, y_margin, max_height)
        for lines, columns in product(line_ranges, column_ranges):
            yield Tile(index, lines, columns)


def _split_axis(length: int, stride: int, margin: int, max_length: int) -> list[AxisRange]:
    """Windows start at multiples of `stride`, so that each pools as the whole raster would."""
    padded_length = math.ceil(length / stride) * stride
    if padded_length <= max_length:
        return [AxisRange(range(padded_length), range(length))]
    step = max((max_length - 2 * margin) // stride * stride, 2 * margin, stride)
    return [
        AxisRange(
            range(max(start - margin, 0), min(start + step + margin, padded_length)),
            range(start, min(start + step, length)),
        )
        for start in range(0, length, step)
    ]
