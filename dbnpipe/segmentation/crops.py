"""Random crops of images and their masks, which get the same flips and warps."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import CPU, Float32Array, Float64Array, IndexArray
from dbnpipe.datasets.rasters import Rasters
from dbnpipe.preprocessing.raster_encoder import IGNORED_CLASS, RasterEncoder
from dbnpipe.segmentation.architectures import SegmentationNetwork
from dbnpipe.segmentation.symmetries import Symmetry, find_symmetries
from dbnpipe.segmentation.tiling import read_window
from dbnpipe.settings.segmentation import SegmenterSettings

AUTO_IMAGE_CROP = 128
AUTO_SIGNAL_CROP = 2048
CONTROL_POINT_COUNT = 4  # per axis; the cubic spline through four points is one polynomial
MIN_STEPS_PER_EPOCH = 20
AUTO_FULL_ROTATION = 180.0
AUTO_LIMITED_ROTATION = 15.0
FLIPS_BY_NAME = {
    "none": Symmetry(0),
    "horizontal": Symmetry.HORIZONTAL_FLIP,
    "vertical": Symmetry.VERTICAL_FLIP,
    "both": Symmetry.HORIZONTAL_FLIP | Symmetry.VERTICAL_FLIP,
}


class CropSampler:
    """Draws the training examples of `network`, of the size `shape`, from some `rasters`."""

    def __init__(
        self,
        network: SegmentationNetwork,
        encoder: RasterEncoder,
        settings: SegmenterSettings,
        rasters: Rasters,
    ) -> None:
        self.encoder = encoder
        self.settings = settings
        self.is_1d = network.is_1d
        side = settings.crop_size
        if side == "auto":
            side = AUTO_SIGNAL_CROP if self.is_1d else AUTO_IMAGE_CROP
        sides = np.minimum([1 if self.is_1d else side, side], rasters.sizes.max(axis=0))
        height, width = (-(-sides // network.strides) * network.strides).tolist()
        self.shape = height, width
        self._spline_bases = list(map(_compute_spline_basis, self.shape))
        self.flips, self.rotation = self._resolve_augmentation(rasters)

    def _resolve_augmentation(self, rasters: Rasters) -> tuple[str, float]:
        """Return the values of `flips` and `rotation`, with "auto" replaced."""
        flips: str = self.settings.flips
        rotation = self.settings.rotation
        symmetries = Symmetry(0)  # a signal has a direction
        if "auto" in (flips, rotation) and not self.is_1d:
            symmetries = find_symmetries(rasters, self.encoder)
        if flips == "auto":
            axes = symmetries & ~Symmetry.ROTATION
            flips = next(name for name, value in FLIPS_BY_NAME.items() if value == axes)
        if rotation == "auto":
            rotation = 0.0 if self.is_1d else AUTO_LIMITED_ROTATION
            if Symmetry.ROTATION in symmetries:
                rotation = AUTO_FULL_ROTATION
        return flips, rotation

    def list_epoch_indices(self, rasters: Rasters) -> IndexArray:
        """Return the index of a raster for each crop of an epoch, which has only full batches.

        This also replaces a `settings.batch_size` of "auto" by its value.
        """
        settings = self.settings
        counts: Any = settings.crops_per_image
        if counts == "auto":
            counts = np.maximum(np.round(rasters.sizes.prod(axis=1) / math.prod(self.shape)), 1)
            min_total = MIN_STEPS_PER_EPOCH * settings.get_batch_size(2**30)
            counts = counts.astype(np.intp) * math.ceil(min_total / counts.sum())
        indices = np.arange(len(rasters)).repeat(counts)
        if settings.batch_size == "auto":
            settings.batch_size = settings.get_batch_size(len(indices))
        extra_count = -len(indices) % settings.batch_size
        extra_positions = np.arange(extra_count) * len(indices) // max(extra_count, 1)
        return np.concatenate([indices, indices[extra_positions]])

    def sample_crops(
        self, rasters: Rasters, generator: np.random.Generator
    ) -> tuple[Float32Array, IndexArray]:
        """Return one crop of each raster.

        Returns
        -------
        pixels : ndarray of shape (raster_count, height, width, channel_count)
            Standardized.
        classes : ndarray of shape (raster_count, height, width)
        """
        settings = self.settings
        pixels = np.empty((len(rasters), *self.shape, rasters.channel_count), np.float32)
        labels = np.full(pixels.shape[:3], IGNORED_CLASS, np.int32)
        is_warped = settings.zoom or settings.elastic
        is_warped = is_warped or (not self.is_1d and (self.rotation or settings.shear))
        corners = generator.integers(np.maximum(rasters.sizes - self.shape, 0), endpoint=True)
        axes = FLIPS_BY_NAME[self.flips]
        is_flippable = [Symmetry.VERTICAL_FLIP in axes, Symmetry.HORIZONTAL_FLIP in axes]
        steps = 1 - 2 * (is_flippable & (generator.random((len(rasters), 2)) < 0.5))
        for index, (top, left) in enumerate(corners.tolist()):
            image = rasters.get_image(index)
            mask = rasters.get_mask(index)
            flipped = index, slice(None, None, steps[index, 0]), slice(None, None, steps[index, 1])
            lines = range(top, top + self.shape[0])
            columns = range(left, left + self.shape[1])
            if is_warped:
                y, x = self._draw_coordinates(lines, columns, generator)
                pixels[flipped], labels[flipped] = self._warp_raster(image, mask, y, x)
            else:
                window = read_window(image, lines, columns)
                pixels[flipped] = self.encoder.standardize_pixels(window)
                window = mask[top : lines.stop, left : columns.stop]
                labels[flipped][: window.shape[0], : window.shape[1]] = window
        if settings.intensity:
            shape = (2, len(rasters), 1, 1, rasters.channel_count)
            offsets, log_gains = settings.intensity * generator.standard_normal(shape, np.float32)
            pixels = pixels * np.exp(log_gains) + offsets
        return pixels, self.encoder.encode_labels(labels)

    def _draw_coordinates(
        self, lines: range, columns: range, generator: np.random.Generator
    ) -> list[Float32Array | Float64Array]:
        """Return the y and the x from which each pixel of a warped window is read."""
        settings = self.settings
        angle, shear, zoom = generator.uniform(-1, 1, 3)
        angle *= 0 if self.is_1d else math.radians(self.rotation)
        shear *= 0 if self.is_1d else settings.shear
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        matrix = (1 + settings.zoom) ** zoom * rotation @ [[1, 0], [shear, 1]]
        # The spline reproduces an affine map, so only the control points need to be moved.
        half_sides = (np.array(self.shape) - 1) / 2
        grid = np.linspace(-half_sides, half_sides, CONTROL_POINT_COUNT).T
        points = np.tensordot(matrix, np.meshgrid(*grid, indexing="ij"), 1)
        points += settings.elastic * generator.standard_normal(points.shape)
        points[0] *= not self.is_1d
        points += (half_sides + np.array([lines.start, columns.start]))[:, None, None]
        y_basis, x_basis = self._spline_bases
        return [np.einsum("yj,jx->yx", y_basis @ part, x_basis.T) for part in points]

    def _warp_raster(
        self, image: NDArray[Any], mask: NDArray[Any], y: NDArray[Any], x: NDArray[Any]
    ) -> tuple[Float32Array, NDArray[Any]]:
        """Interpolate the pixels, and take the nearest labels. The edges reflect."""
        y = _reflect_coordinates(y, mask.shape[0])
        x = _reflect_coordinates(x, mask.shape[1])
        radius = 0 if self.is_1d else 2  # of the interpolation
        top = max(round(y.min()) - radius, 0)
        left = max(round(x.min()) - 2, 0)
        window = image[top : round(y.max()) + radius + 1, left : round(x.max()) + 3]
        pixels = np.empty((1, y.size * image.shape[2]), np.float32)
        CPU.warp_images(
            self.encoder.standardize_pixels(window).reshape(1, -1),
            window.shape,
            (y - top).astype(np.float32).reshape(1, -1),
            (x - left).astype(np.float32).reshape(1, -1),
            pixels,
        )
        nearest = (y + 0.5).astype(np.intp) * mask.shape[1] + (x + 0.5).astype(np.intp)
        return pixels.reshape(*y.shape, -1), mask.reshape(-1)[nearest]


def _compute_spline_basis(length: int) -> Float64Array:
    """Return the weights of the control points at each pixel, of shape (length, point_count)."""
    powers = np.vander(np.linspace(0, 1, length), CONTROL_POINT_COUNT)
    return powers @ np.linalg.inv(np.vander(np.linspace(0, 1, CONTROL_POINT_COUNT)))


def _reflect_coordinates(coordinates: NDArray[Any], length: int) -> NDArray[Any]:
    last = length - 1
    if coordinates.min() >= 0 and coordinates.max() <= last:
        return coordinates
    period = max(2 * last, 1)
    return np.minimum(np.abs(coordinates - period * np.round(coordinates / period)), last)
