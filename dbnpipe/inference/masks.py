"""The command `predict` for a segmenter."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import IndexArray
from dbnpipe.datasets.discovery import find_files
from dbnpipe.datasets.images import read_full_image
from dbnpipe.datasets.rasters import Rasters
from dbnpipe.datasets.readers import log_skipped_paths
from dbnpipe.errors import InputError, logger
from dbnpipe.estimators import Segmenter
from dbnpipe.raster_readers.mask_images import is_predicted_mask, write_mask
from dbnpipe.raster_readers.objects import concatenate_rasters, convert_raster, convert_stack
from dbnpipe.raster_readers.pairing import Entry, select_inputs
from dbnpipe.raster_readers.sources import EntryReader
from dbnpipe.utils.atomic_io import create_temporary_directory, replace_atomically

MASK_SUFFIXES = (".png", ".npy")
IMAGE_CHANNEL_COUNTS = (1, 3)
MAX_BATCH_PIXELS = 2**20  # per call of `predict`, which has a fixed cost; a larger input is alone
WRITER_THREAD_COUNT = 4


class _Input(NamedTuple):
    entry: Entry
    rasters: Rasters
    is_stack: bool  # whether the entry's first axis indexes `rasters`
    output_path: Path


def write_masks(model: Segmenter, location: str, output_path: Path | None) -> None:
    """Write the mask of each input at `location`: a PNG for an image file, and a .npy for an array.

    `output_path` is a directory, in which the inputs keep their relative names, or one such file.
    """
    if output_path is None:
        raise InputError("masks need an output directory; name it with -o")
    files = find_files(location, "masks")
    with create_temporary_directory() as scratch_directory:
        reader = EntryReader(files, scratch_directory)
        entries = select_inputs(reader.entries)
        if len(reader.entries) == 1:  # even if it is named like a mask
            entries = reader.entries
        if skipped := sorted(set(reader.entries) - set(entries)):
            logger.warning(
                "Skipped %d masks or other arrays, such as %s.", len(skipped), skipped[0]
            )
        inputs = (
            _read_input(model, reader, entry, path)
            for path, entry in _assign_output_paths(reader, entries, output_path).items()
        )
        with ThreadPoolExecutor(WRITER_THREAD_COUNT) as pool:  # overlap the files' fsync calls
            for batch in _iterate_batches(inputs):
                masks = _predict_batch(model, batch)
                list(pool.map(partial(_write_output, model.classes_), batch, masks))
    log_skipped_paths(files)


def _assign_output_paths(
    reader: EntryReader, entries: list[Entry], output_path: Path
) -> dict[Path, Entry]:
    """Raise `InputError` if a path would be used twice, or if it may hold true masks or inputs."""
    if not entries:
        raise InputError(f"{reader.files.root} has only files that are named like masks")
    is_single_file = output_path.suffix.lower() in MASK_SUFFIXES
    if is_single_file and len(entries) > 1:
        raise InputError(f"there are {len(entries)} inputs, so -o must be a directory")
    if not is_single_file and output_path.suffix and not output_path.is_dir():
        raise InputError(f"-o must be a directory, a .png or a .npy file, got {output_path}")
    entries_by_path: dict[Path, Entry] = {}
    input_paths = {path.resolve() for path in reader.files.paths}
    for entry in entries:
        stem = "-".join(filter(None, [entry.path.stem, entry.member.replace("/", "-")]))
        # A .npy file cannot record that it is a prediction, so its name does.
        name = f"{stem}-predicted.npy" if entry.is_array else f"{stem}.png"
        path = output_path if is_single_file else output_path / entry.path.parent / name
        if (other := entries_by_path.setdefault(path, entry)) != entry:
            raise InputError(f"the masks of {other} and {entry} would both be written to {path}")
        is_foreign_image = path.suffix.lower() == ".png" and path.exists()
        if path.resolve() in input_paths or (is_foreign_image and not is_predicted_mask(path)):
            raise InputError(f"{path} is an input or was not predicted by dbnpipe; write elsewhere")
    return entries_by_path


def _read_input(model: Segmenter, reader: EntryReader, entry: Entry, output_path: Path) -> _Input:
    channel_count = len(model.encoder_.means)
    is_stack = False
    if entry.is_array:
        array = reader.load_array(entry)
        has_channel_axis = channel_count > 1 or (array.ndim > 1 and array.shape[-1] == 1)
        is_stack = array.ndim - has_channel_axis > (1 if model.network_.is_1d else 2)
    elif channel_count in IMAGE_CHANNEL_COUNTS:
        array = read_full_image(reader.get_path(entry), has_color=channel_count == 3)
    else:
        raise InputError(f"{entry} is an image, but the model takes {channel_count} channels")
    if is_stack:
        names = [f"{entry}[{index}]" for index in range(max(len(array), 1))]
        rasters = convert_stack(array, None, names, channel_count)
    else:
        rasters = convert_raster(array, None, str(entry), channel_count)
    return _Input(entry, rasters, is_stack, output_path)


def _iterate_batches(inputs: Iterable[_Input]) -> Iterator[list[_Input]]:
    """Group consecutive inputs that have the same axes, up to `MAX_BATCH_PIXELS`."""
    batch: list[_Input] = []
    pixel_count = 0
    for item in inputs:
        is_too_large = pixel_count + len(item.rasters.pixels) > MAX_BATCH_PIXELS
        if batch and (is_too_large or item.rasters.is_1d != batch[0].rasters.is_1d):
            yield batch
            batch = []
            pixel_count = 0
        batch.append(item)
        pixel_count += len(item.rasters.pixels)
    if batch:
        yield batch


def _predict_batch(model: Segmenter, batch: list[_Input]) -> list[NDArray[Any]]:
    """Return one array per input: its mask, or the masks of a stack."""
    parts = [item.rasters for item in batch]
    # A single input may be large and memory-mapped, so it is not copied.
    masks = iter(model.predict(concatenate_rasters(parts) if len(parts) > 1 else parts[0]))
    return [
        np.stack(list(islice(masks, len(item.rasters)))) if item.is_stack else next(masks)
        for item in batch
    ]


def _write_output(classes: IndexArray, item: _Input, masks: NDArray[Any]) -> None:
    is_png = item.output_path.suffix.lower() == ".png"
    if is_png and masks.ndim != 2:
        raise InputError(f"the masks of {item.entry} have the shape {masks.shape}; write a .npy")
    item.output_path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(item.output_path.resolve()) as temporary_path:
        if is_png:
            write_mask(masks, classes, temporary_path)
        else:
            with temporary_path.open("wb") as file:
                np.save(file, masks)
