"""Opening paired directories, or files of arrays, as a `Stream` of `Rasters`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dbnpipe.datasets.arrays import load_arrays
from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.datasets.discovery import SourceFiles, find_files
from dbnpipe.datasets.formats import list_zip_members
from dbnpipe.datasets.images import read_full_image, scan_headers
from dbnpipe.datasets.memmap_dataset import MemmapDataset, SplitName, write_dataset
from dbnpipe.datasets.rasters import Rasters
from dbnpipe.datasets.readers import log_skipped_paths, reject_table_settings
from dbnpipe.datasets.sources import Source
from dbnpipe.datasets.stream import Block, Stream
from dbnpipe.errors import InputError, logger
from dbnpipe.limits import MAX_MASK_CLASSES
from dbnpipe.raster_readers.categories import (
    MIN_USUAL_GROUP_COUNT,
    has_category_names,
    has_exclusive_labels,
)
from dbnpipe.raster_readers.mask_images import read_mask
from dbnpipe.raster_readers.objects import check_same_axes, convert_raster, convert_stack
from dbnpipe.raster_readers.pairing import Entry, Pair, pair_entries
from dbnpipe.settings import DataSettings, SplitSettings, parse_settings
from dbnpipe.utils.atomic_io import create_temporary_directory
from dbnpipe.utils.blockwise import iterate_blocks
lazy from dbnpipe.datasets.download import download_files

GROUP_ARRAY_NAMES = ("group", "groups")
MAX_STACK_COUNT = 3  # one per split; with more pairs of 2-D arrays, each is an image
SAMPLED_MASKS_PER_DIRECTORY = 3


class EntryReader:
    """Lists the entries of `files`, and loads them."""

    def __init__(self, files: SourceFiles, scratch_directory: Path) -> None:
        self.files = files
        self.entries: list[Entry] = []
        for path in files.paths:
            name = PurePath(files.get_relative_name(path))
            members = list_zip_members(path) if path.suffix.lower() == ".npz" else [""]
            self.entries += [Entry(name, member.removesuffix(".npy")) for member in members]
        self._load_arrays = lru_cache(2)(partial(load_arrays, scratch_directory=scratch_directory))

    def get_path(self, entry: Entry) -> Path:
        return self.files.root / entry.path

    def load_array(self, entry: Entry) -> NDArray[Any]:
        """Memory-map an array."""
        arrays = self._load_arrays(self.get_path(entry))
        array = arrays[entry.member] if entry.member in arrays else next(iter(arrays.values()))
        if not isinstance(array, np.ndarray) or not array.ndim:
            raise InputError(f"{entry} must be a dense array with at least one axis")
        return array


def read_masks(
    location: str | os.PathLike[str],
    *,
    label: str = "",
    split: SplitName = "all",
    **data_settings: Any,
) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """Read images or signals with their masks as `dbnpipe run` does, for `Segmenter`.

    Parameters
    ----------
    location : path-like
        A directory, a .npz file, a glob pattern, or "isbi2012".
    label : str
        The name of the masks' directory or array, if it is not a usual one.
    split : {"all", "train", "validation", "test"}
        The part to return, if the names of the directories or the arrays define splits.
    **data_settings
        The settings of a recipe's `[data]` section, such as `mask_threshold`.

    Returns
    -------
    X : list of ndarray of shape (height, width, n_channels) or (length, n_channels)
    y : list of ndarray of shape (height, width) or (length,)
        Both are memory-mapped.
    """
    settings = parse_settings(DataSettings, data_settings)
    source = Source.from_location(location, label, "masks")
    with create_temporary_directory() as directory:  # mapped files outlive their names
        with open_training_rasters(source, settings, SplitSettings()) as stream:
            write_dataset(stream, directory, settings)
        dataset = MemmapDataset(directory)
        rasters = dataset.rows[dataset.select_official_split(split, source.name)]
    pixel_rows = 0 if rasters.is_1d else slice(None)
    indices = range(len(rasters))
    return (
        [rasters.get_image(index)[pixel_rows] for index in indices],
        [rasters.get_mask(index)[pixel_rows] for index in indices],
    )


@contextmanager
def open_training_rasters(
    source: Source,
    settings: DataSettings,
    split: SplitSettings,
    scratch_directory: Path | None = None,
) -> Iterator[Stream]:
    """Open inputs with their masks. See `open_training_source`."""
    reject_table_settings(settings, split, "segmentation")
    with create_temporary_directory(scratch_directory) as directory:
        if entry := CATALOG.get(source.location):
            download_files(entry, directory)
        files = find_files(f"{directory}/*" if entry else source.location, "masks")
        reader = EntryReader(files, directory)
        pairs = pair_entries(reader.entries, source.label, source.name)
        yield Stream(_check_blocks(_read_pairs(reader, pairs, settings, split.group)))
    log_skipped_paths(files)


def _read_pairs(
    reader: EntryReader, pairs: Sequence[Pair], settings: DataSettings, group_setting: str | None
) -> Iterator[Block]:
    image_paths = [reader.get_path(pair.image) for pair in pairs if not pair.image.is_array]
    has_color = False
    dtypes = {reader.load_array(pair.image).dtype for pair in pairs if pair.image.is_array}
    if image_paths:
        shape, image_dtype = scan_headers(image_paths, 1)
        has_color = len(shape) == 3
        dtypes.add(image_dtype)
    dtype = np.result_type(*dtypes)
    has_directory_groups = not group_setting and _has_directory_groups(reader, pairs, settings)
    has_volume_groups = len(pairs) > MAX_STACK_COUNT and not has_category_names(
        {pair.image.find_name() for pair in pairs}
    )

    for pair in pairs:
        if pair.mask.is_array:
            masks = reader.load_array(pair.mask)
        else:
            masks = read_mask(reader.get_path(pair.mask), settings.mask_threshold)
        if pair.image.is_array:
            images = reader.load_array(pair.image)
        else:
            images = read_full_image(reader.get_path(pair.image), has_color=has_color)

        is_stack = pair.image.is_array and pair.mask.is_array
        is_stack &= masks.squeeze().ndim == 3 or (masks.ndim > 1 and len(pairs) <= MAX_STACK_COUNT)
        groups = _find_array_groups(reader, pair, group_setting, len(images)) if is_stack else None
        if groups is None:
            group = _find_name_group(pair.image, group_setting)
            if not group and has_directory_groups:
                group = pair.image.find_group()
            if not group and is_stack and has_volume_groups:
                group = str(pair.image)  # the slices of one volume
            groups = np.full(len(images) if is_stack else 1, group)
        for rows, rasters in _convert_pair(pair, images, masks, is_stack=is_stack):
            rasters = replace(rasters, pixels=rasters.pixels.astype(dtype, copy=False))
            block = Block(rasters, groups=pa.array(groups[rows].tolist(), pa.string()))
            yield block.assign_split(pair.image.find_split())


def _has_directory_groups(
    reader: EntryReader, pairs: Sequence[Pair], settings: DataSettings
) -> bool:
    """Return whether there are several subdirectories, and they are not categories."""
    masks_by_directory = defaultdict(list)
    for pair in pairs:
        masks_by_directory[pair.image.find_group()].append(pair.mask)
    directory_count = len(masks_by_directory)
    if directory_count < 2:
        return False
    has_categories = has_category_names([name for name in masks_by_directory if name])
    if not has_categories and directory_count < min(len(pairs), MAX_MASK_CLASSES):
        has_categories = has_exclusive_labels(
            [_sample_labels(reader, masks, settings) for masks in masks_by_directory.values()]
        )
    if has_categories:
        logger.warning(
            "The %d subdirectories are read as categories, whose files are split individually. If "
            "they are patients or videos, set split.group='.*/' to keep each in one split.",
            directory_count,
        )
    elif directory_count < MIN_USUAL_GROUP_COUNT:
        logger.warning(
            "Each of the %d subdirectories stays in one split. If they are categories, and not "
            "patients or videos, set split.group='.*' to split by file.",
            directory_count,
        )
    return not has_categories


def _sample_labels(reader: EntryReader, masks: Sequence[Entry], settings: DataSettings) -> set[int]:
    """Return the labels of the first few of `masks` that are image files."""
    paths = [reader.get_path(mask) for mask in masks if not mask.is_array]
    return {
        label
        for path in paths[:SAMPLED_MASKS_PER_DIRECTORY]
        for label in np.unique(read_mask(path, settings.mask_threshold)).tolist()
    }


def _convert_pair(
    pair: Pair, images: NDArray[Any], masks: NDArray[Any], *, is_stack: bool
) -> Iterator[tuple[slice, Rasters]]:
    if not is_stack:
        yield slice(1), convert_raster(images, masks, str(pair.image))
        return
    if len(images) != len(masks) or not len(images):
        raise InputError(f"{pair.image} has {len(images)} items, and {pair.mask} has {len(masks)}")
    for rows in iterate_blocks(len(images), max(images[0].size, 1)):
        names = [f"{pair.image}[{index}]" for index in range(len(images))[rows]]
        yield rows, convert_stack(images[rows], masks[rows], names)


def _find_array_groups(
    reader: EntryReader, pair: Pair, name: str | None, item_count: int
) -> NDArray[np.str_] | None:
    """Return the values of the array of groups in the file and the split of `pair`, if any."""
    pattern = "|".join(map(re.escape, [name] if name else GROUP_ARRAY_NAMES))
    for entry in reader.entries if pair.image.member else ():
        if (
            entry.path == pair.image.path
            and re.search(rf"(?i)(^|_)({pattern})($|_)", entry.member)
            and entry.find_split() == pair.image.find_split()
        ):
            groups = reader.load_array(entry)
            if groups.shape != (item_count,):
                raise InputError(f"{entry} has the shape {groups.shape}, expected ({item_count},)")
            return groups.astype(str)
    return None


def _find_name_group(entry: Entry, pattern: str | None) -> str:
    """Return the part of the name of `entry` that `split.group` matches."""
    if not pattern:
        return ""
    try:
        match = re.search(pattern, str(entry))
    except re.PatternError as error:
        raise InputError(f"split.group={pattern!r} is not a regular expression: {error}") from None
    if not match:
        raise InputError(f"split.group={pattern!r} names no array, and does not match {entry}")
    return match[0]


def _check_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    first = None
    for block in blocks:
        first = first or block.rows
        check_same_axes(block.rows, first)
        yield block
