"""Standardizing the channels of images and signals, and converting labels to class indices."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.datasets.rasters import Rasters, format_label, parse_label
from dbnpipe.errors import InputError
from dbnpipe.limits import MAX_MASK_CLASSES, check_limit
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings.segmentation import SegmenterSettings

IGNORED_CLASS = -1
VOID_LABEL = 255
MAX_SMALL_INDEX = 31
MAX_FITTED_VALUES = 2**22


@serializable("RasterEncoder", ["means", "stds", "classes", "ignored_label"])
@dataclass(eq=False)
class RasterEncoder:
    """The preprocessing of a `Segmenter`.

    Attributes
    ----------
    means, stds : ndarray of shape (channel_count,)
    classes : ndarray of shape (class_count,)
        The sorted labels.
    ignored_label : int or None
    """

    means: Float64Array
    stds: Float64Array
    classes: IndexArray
    ignored_label: int | None

    @classmethod
    def fit(cls, rasters: Rasters, settings: SegmenterSettings) -> Self:
        """Fit to the training `rasters`."""
        areas = rasters.sizes.prod(axis=1)
        count = min(areas.sum(), MAX_FITTED_VALUES // rasters.channel_count + 1)
        positions = np.arange(count)
        if count < areas.sum():  # an even spacing could alias with a periodic signal
            positions = np.sort(np.random.default_rng(0).integers(areas.sum(), size=count))
        indices = areas.cumsum().searchsorted(positions, "right")
        sample = rasters.pixels[positions + (rasters.starts - areas.cumsum() + areas)[indices]]
        stds = sample.std(axis=0, dtype=float)
        classes, ignored_label = _choose_labels(rasters, settings)
        return cls(
            sample.mean(axis=0, dtype=float), np.where(stds, stds, 1), classes, ignored_label
        )

    def standardize_pixels(self, pixels: NDArray[Any]) -> Float32Array:
        """Convert an array whose last axis has the channels."""
        dtype = np.result_type(pixels.dtype, np.float32)
        values = (pixels - self.means.astype(dtype)) * (1 / self.stds).astype(dtype)
        return values.astype(np.float32, copy=False)

    def encode_labels(self, labels: NDArray[Any]) -> IndexArray:
        """Return the index of each label in `classes`, or `IGNORED_CLASS` if it has none."""
        indices = self.classes[:-1].searchsorted(labels)
        return np.where(self.classes[indices] == labels, indices, IGNORED_CLASS)

    def find_unknown_label(self, rasters: Rasters) -> str:
        """Return a message about the first label that is neither a class nor ignored, or ""."""
        known_labels = {*self.classes.tolist(), self.ignored_label}
        for index, name in enumerate(rasters.names):
            if unknown_labels := _list_labels(rasters.get_mask(index)) - known_labels:
                classes = ", ".join(map(format_label, self.classes.tolist()))
                label = format_label(min(unknown_labels))
                return (
                    f"the mask of {name} has the unknown label {label}; "
                    f"the classes are {classes}. Correct it, or set labels or ignore_label"
                )
        return ""

    def check_labels(self, rasters: Rasters) -> None:
        """Raise `InputError` for the result of `find_unknown_label`."""
        if message := self.find_unknown_label(rasters):
            raise InputError(message)


def _list_labels(mask: NDArray[Any]) -> set[int]:
    """Return the distinct labels that are not negative."""
    values = mask.ravel()
    run_values = np.append(values[:-1][values[1:] != values[:-1]], values[-1:])
    return {label for label in np.unique(run_values).tolist() if label >= 0}


def _choose_labels(rasters: Rasters, settings: SegmenterSettings) -> tuple[IndexArray, int | None]:
    """Return the classes and the ignored label."""
    is_automatic = settings.ignore_label == "auto"
    ignored_label = None
    if not is_automatic and settings.ignore_label is not None:
        ignored_label = parse_label(settings.ignore_label)
    if settings.labels is not None:
        labels = set(map(parse_label, settings.labels))
        if is_automatic and _has_void_label(labels | {VOID_LABEL}) and VOID_LABEL not in labels:
            ignored_label = VOID_LABEL
    else:
        label_sets = [_list_labels(rasters.get_mask(index)) for index in range(len(rasters))]
        labels = set().union(*label_sets)
        if is_automatic and _has_void_label(labels):
            _check_one_foreground_label(rasters, label_sets)
            ignored_label = VOID_LABEL
        _check_regions(rasters, labels - {ignored_label})
    classes = np.array(sorted(labels - {ignored_label}), np.intp)
    if len(classes) < 2:
        names = list(map(format_label, classes.tolist()))
        raise InputError(f"the training masks must have at least 2 classes, got {names}")
    check_limit(MAX_MASK_CLASSES, len(classes), "classes", "the set of training masks")
    return classes, ignored_label


def _has_void_label(labels: set[int]) -> bool:
    others = labels - {VOID_LABEL}
    max_index = min(max(MAX_SMALL_INDEX, 2 * len(others)), VOID_LABEL - 2)
    return VOID_LABEL in labels and len(others) >= 2 and max(others) <= max_index


def _check_one_foreground_label(rasters: Rasters, label_sets: list[set[int]]) -> None:
    """Reject binary masks of which some are 0 and 1, and the others 0 and 255."""
    if all(labels <= {0, 1} or labels <= {0, VOID_LABEL} for labels in label_sets):
        first, second = (
            rasters.names[[label in labels for labels in label_sets].index(True)]
            for label in (1, VOID_LABEL)
        )
        raise InputError(
            f"the foreground is 1 in the mask of {first}, but 255 in that of {second}; use one "
            "value, or set ignore_label to 255 if those pixels are unlabeled"
        )


def _check_regions(rasters: Rasters, labels: set[int]) -> None:
    """Reject a label that mostly covers no 2 x 2 pixels, as anti-aliasing produces them."""
    if len(labels) <= 2 or rasters.is_1d:
        return
    intermediate_labels = labels - {min(labels), max(labels)}
    balances: Counter[int] = Counter()  # masks without a region of the label, minus those with one
    names: dict[int, str] = {}
    for index, name in enumerate(rasters.names):
        mask = rasters.get_mask(index)
        corners = mask[1:, 1:]
        is_region = (corners == mask[:-1, 1:]) & (corners == mask[1:, :-1])
        is_region &= corners == mask[:-1, :-1]
        if not is_region.any():
            continue
        region_labels = _list_labels(corners[is_region])
        for label in _list_labels(mask) & intermediate_labels:
            balances[label] += -1 if label in region_labels else 1
            if label not in region_labels:
                names.setdefault(label, name)
    for label, balance in balances.most_common(1):
        if balance > 0:
            raise InputError(
                f"the mask of {names[label]} has the unknown label {format_label(label)}, only in "
                "isolated pixels or thin lines. If the masks are anti-aliased, set "
                "data.mask_threshold=128; if it is a class, list all classes in labels"
            )
