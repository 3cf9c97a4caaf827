"""Converting arrays of images or signals, and of their masks, to `Rasters`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.datasets.rasters import Rasters
from dbnpipe.errors import InputError
from dbnpipe.tables.encoding import MAX_FLOAT32

MISSING_LABEL = -1
MAX_LABEL = 2**31 - 1


def convert_rasters(X: Any, y: Any = None, channel_count: int | None = None) -> Rasters:
    """Convert the arguments of `Segmenter`. Without masks `y`, `channel_count` finds the axes."""
    if not hasattr(X, "__len__") or isinstance(X, str) or hasattr(X, "toarray"):
        raise InputError(f"X must be an array or a list of arrays, got {type(X).__name__}")
    if y is not None and (not hasattr(y, "__len__") or len(y) != len(X)):
        raise InputError(f"y must have one mask for each of the {len(X)} items of X")
    if not len(X):
        raise InputError("X has no images or signals")
    if hasattr(X, "shape") and (y is None or hasattr(y, "shape")) and len(X.shape) > 1:
        names = [f"item {index}" for index in range(len(X))]
        masks = None if y is None else np.asarray(y)
        return convert_stack(np.asarray(X), masks, names, channel_count)
    examples = zip(X, [None] * len(X) if y is None else y, strict=True)
    return concatenate_rasters(
        [
            convert_raster(image, mask, f"item {index}", channel_count)
            for index, (image, mask) in enumerate(examples)
        ]
    )


def convert_raster(image: Any, mask: Any, name: str, channel_count: int | None = None) -> Rasters:
    """`convert_stack` for one image or signal."""
    masks = None if mask is None else np.asarray(mask)[None]
    return convert_stack(np.asarray(image)[None], masks, [name], channel_count)


def convert_stack(
    images: NDArray[Any],
    masks: NDArray[Any] | None,
    names: Sequence[str],
    channel_count: int | None = None,
) -> Rasters:
    """Convert rasters of one size, along the first axis. Any channels come first or last."""
    if masks is not None and masks.ndim > 2 and masks.shape[-1] == 1:
        masks = masks[..., 0]
    if masks is None:
        images = _find_channels_by_count(images, channel_count or 1, names[0])
    else:
        images = _find_channels_by_mask(images, masks.shape, names[0])
    if images.dtype.kind not in "biuf" or not images.size:
        raise InputError(
            f"{names[0]} must be a non-empty numeric array, "
            f"got shape {images.shape[1:]} and dtype {images.dtype}"
        )
    pixels = images.reshape(-1, images.shape[-1])
    if images.dtype.kind == "f":
        values = pixels.reshape(len(images), -1)
        is_finite = np.maximum(values.max(axis=1), -values.min(axis=1)) <= MAX_FLOAT32
        if not is_finite.all():
            raise InputError(f"{names[is_finite.argmin()]} contains NaN or infinite values")
    sizes = np.tile((1, *images.shape[1:-1])[-2:], (len(images), 1))
    labels = None if masks is None else _convert_labels(masks, names).reshape(-1)
    return Rasters.from_sizes(sizes, pixels, labels, names, images.ndim == 3)


def concatenate_rasters(parts: Sequence[Rasters]) -> Rasters:
    """Join consecutive rasters that have the same axes."""
    for part in parts:
        check_same_axes(part, parts[0])
    labels = [part.labels for part in parts if part.labels is not None]
    return Rasters.from_sizes(
        np.concatenate([part.sizes for part in parts]),
        np.concatenate([part.pixels for part in parts]),
        np.concatenate(labels) if labels else None,
        [name for part in parts for name in part.names],
        parts[0].is_1d,
    )


def check_same_axes(rasters: Rasters, first: Rasters) -> None:
    """Raise `InputError` unless both are signals or both images, with as many channels."""
    descriptions = [
        f"{'a signal' if part.is_1d else 'an image'} of {part.channel_count} channels"
        for part in (rasters, first)
    ]
    if descriptions[0] != descriptions[1]:
        raise InputError(
            f"{rasters.names[0]} is {descriptions[0]}, but {first.names[0]} is {descriptions[1]}"
        )


def _find_channels_by_mask(
    images: NDArray[Any], mask_shape: tuple[int, ...], name: str
) -> NDArray[Any]:
    """Return `images` with the channels last."""
    if len(mask_shape) in (2, 3):
        if images.shape == mask_shape:
            return images[..., None]
        if images.shape[:-1] == mask_shape:
            return images
        if images.shape[2:] == mask_shape[1:]:
            return np.moveaxis(images, 1, -1)
    raise InputError(
        f"the mask of {name} has the shape {mask_shape[1:]}, which must be the length, or the "
        f"height and the width, of its input of shape {images.shape[1:]}"
    )


def _find_channels_by_count(images: NDArray[Any], channel_count: int, name: str) -> NDArray[Any]:
    """Return `images` with the channels last."""
    if images.ndim in (3, 4) and images.shape[-1] == channel_count:
        return images
    if channel_count == 1 and images.ndim in (2, 3):
        return images[..., None]
    if images.ndim in (3, 4) and images.shape[1] == channel_count:
        return np.moveaxis(images, 1, -1)
    raise InputError(
        f"{name} has the shape {images.shape[1:]}, but the model takes signals or images of "
        f"{channel_count} channels"
    )


def _convert_labels(masks: NDArray[Any], names: Sequence[str]) -> NDArray[Any]:
    if masks.dtype.kind == "b":
        return masks.view(np.uint8)
    if masks.dtype.kind not in "iuf":
        raise InputError(f"the mask of {names[0]} must have integers, got dtype {masks.dtype}")
    if np.can_cast(masks.dtype, np.int32):
        return masks
    masks = np.where(masks >= 0, masks, np.int64(MISSING_LABEL))
    is_invalid = ((masks > MAX_LABEL) | (masks != np.floor(masks))).reshape(len(masks), -1)
    if is_invalid.any():
        index = is_invalid.any(axis=1).argmax()
        value = masks[index].ravel()[is_invalid[index].argmax()]
        raise InputError(f"the mask of {names[index]} has the label {value}, which is not an int32")
    return masks.astype(np.int32)
