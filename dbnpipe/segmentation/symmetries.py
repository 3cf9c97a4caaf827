"""Finding the flips and rotations under which the classes of some images keep their meaning.

Each statistic compares two classes in one image, and changes its sign under some transformations.
If it has the same sign in most images, those transformations would contradict the labels.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Flag, auto
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.datasets.rasters import Rasters
from dbnpipe.preprocessing.raster_encoder import IGNORED_CLASS, RasterEncoder

MAX_IMAGE_COUNT = 200
MAX_SIDE = 128  # in pixels; a larger image is subsampled
OFFSETS = (1, 2, 4, 8, 16, 32)  # in subsampled pixels

# An image counts as evidence if a statistic is at least this large.
MIN_CENTROID_DISTANCE = 0.05  # as a fraction of the side
MIN_SKEWNESS_DIFFERENCE = 0.2
MIN_COOCCURRENCE_ASYMMETRY = 0.5
MIN_INTENSITY_DIFFERENCE = 0.25  # in standard deviations
MIN_HARMONIC_DIFFERENCE = 0.2

MIN_MEAN_SIGN = 0.7  # among the images with both classes
MIN_Z_SCORE = 3  # of the sum of the signs, unless that is half of the number of all images

# The values have the shape (class_count, class_count), and are divided by their threshold.
type Statistic = tuple[Symmetry, Float64Array]


class Symmetry(Flag):
    """A set of transformations of an image."""

    VERTICAL_FLIP = auto()
    HORIZONTAL_FLIP = auto()
    ROTATION = auto()


def find_symmetries(rasters: Rasters, encoder: RasterEncoder) -> Symmetry:
    """Return the transformations on which no class of `rasters` consistently depends."""
    image_count = min(len(rasters), MAX_IMAGE_COUNT)
    pair_counts = np.zeros((len(encoder.classes),) * 2, np.int16)
    sign_sums = defaultdict[tuple[int, Symmetry], NDArray[np.int16]](
        lambda: np.zeros_like(pair_counts)
    )
    for index in (np.arange(image_count) * len(rasters) // image_count).tolist():
        step = math.ceil(rasters.sizes[index].max() / MAX_SIDE)
        classes = encoder.encode_labels(rasters.get_mask(index)[::step, ::step])
        present_classes = np.setdiff1d(classes, [IGNORED_CLASS])
        class_count = len(present_classes)
        if class_count < 2:
            continue
        pairs = np.ix_(present_classes, present_classes)
        pair_counts[pairs] += 1
        classes = np.where(
            classes == IGNORED_CLASS, class_count, present_classes.searchsorted(classes)
        )
        read_intensities = partial(_read_intensities, rasters.get_image(index), step, encoder)
        statistics = _compute_statistics(read_intensities, classes, class_count)
        for number, (transformation, values) in enumerate(statistics):
            sign_sums[number, transformation][pairs] += values.clip(-1, 1).astype(np.int16)

    min_significant_sums = np.minimum(MIN_Z_SCORE * np.sqrt(pair_counts), image_count / 2)
    min_sums = np.maximum(MIN_MEAN_SIGN * pair_counts, min_significant_sums).clip(1)
    symmetries = ~Symmetry(0)
    for (_, transformation), sums in sign_sums.items():
        if (np.abs(sums) >= min_sums).any():
            symmetries &= ~(transformation | Symmetry.ROTATION)
    return symmetries


def _read_intensities(
    image: NDArray[Any], step: int, encoder: RasterEncoder, y_offset: int, x_offset: int
) -> Float64Array:
    """Return the mean standardized channel at an offset from every `step`-th pixel."""
    y, x = (
        (np.arange(0, side, step) + offset).clip(0, side - 1)
        for side, offset in zip(image.shape[:2], (y_offset, x_offset), strict=True)
    )
    return encoder.standardize_pixels(image[y[:, None], x]).mean(axis=2, dtype=float)


def _compute_statistics(
    read_intensities: Callable[[int, int], Float64Array], classes: IndexArray, class_count: int
) -> Iterator[Statistic]:
    """Yield each statistic of one image. In `classes`, `class_count` marks an ignored pixel."""
    intensities = read_intensities(0, 0)
    for values in _compute_axis_statistics(intensities, classes, class_count):
        yield Symmetry.VERTICAL_FLIP, values
    for values in _compute_axis_statistics(intensities.T, classes.T, class_count):
        yield Symmetry.HORIZONTAL_FLIP, values
    horizontal = read_intensities(0, 1) - read_intensities(0, -1)
    vertical = read_intensities(1, 0) - read_intensities(-1, 0)
    gradients = horizontal + 1j * vertical
    yield from _compute_edge_statistics(gradients, classes, class_count)


def _compute_axis_statistics(
    intensities: Float64Array, classes: IndexArray, class_count: int
) -> Iterator[Float64Array]:
    """Yield the statistics whose sign changes if the first axis is reversed."""

    def average_by_class(values: Float64Array, indices: IndexArray = classes) -> Float64Array:
        counts = _sum_by_class(indices, None, class_count)
        return _sum_by_class(indices, values, class_count) / np.maximum(counts, 1)

    # The position and the shape of each class
    positions: Float64Array = np.indices(classes.shape, float)[0] / len(classes)
    centroids = average_by_class(positions)
    deviations = positions - np.append(centroids, 0)[classes]
    variances = average_by_class(deviations**2) + 1 / len(classes) ** 2
    skewnesses = average_by_class(deviations**2 * deviations) / variances**1.5
    yield _subtract_pairs(centroids) / MIN_CENTROID_DISTANCE
    yield _subtract_pairs(skewnesses) / MIN_SKEWNESS_DIFFERENCE

    # The classes and the intensities before and after each class
    for offset in OFFSETS:
        first, second = classes[:-offset], classes[offset:]
        counts = _sum_by_class(first * (class_count + 1) + second, None, (class_count + 1) ** 2)
        counts = counts.reshape(class_count + 1, -1)[:-1, :-1]
        yield (counts - counts.T) / np.maximum(counts + counts.T, 1) / MIN_COOCCURRENCE_ASYMMETRY
        differences = average_by_class(intensities[offset:], first)
        differences -= average_by_class(intensities[:-offset], second)
        yield _subtract_pairs(differences) / MIN_INTENSITY_DIFFERENCE


def _compute_edge_statistics(
    gradients: NDArray[np.complex128], classes: IndexArray, class_count: int
) -> Iterator[Statistic]:
    """Yield the second and the third circular harmonics of the directions of `gradients`."""
    magnitudes = np.abs(gradients)
    directions = gradients / np.where(magnitudes, magnitudes, 1)
    totals = _sum_by_class(classes, magnitudes, class_count)
    second = gradients * directions
    third = second * directions
    for transformation, values in (
        (Symmetry.ROTATION, second.real),  # horizontal against vertical edges
        (Symmetry.VERTICAL_FLIP | Symmetry.HORIZONTAL_FLIP, second.imag),  # the two diagonals
        (Symmetry.HORIZONTAL_FLIP, third.real),
        (Symmetry.VERTICAL_FLIP, third.imag),
    ):
        means = _sum_by_class(classes, values, class_count) / np.where(totals, totals, 1)
        yield transformation, _subtract_pairs(means) / MIN_HARMONIC_DIFFERENCE


def _sum_by_class(
    classes: IndexArray, values: Float64Array | None, class_count: int
) -> NDArray[Any]:
    """Sum `values`, or count the pixels for None. Indices from `class_count` on are omitted."""
    weights = None if values is None else values.ravel()
    return np.bincount(classes.ravel(), weights, class_count)[:class_count]


def _subtract_pairs(values: Float64Array) -> Float64Array:
    return values[:, None] - values
