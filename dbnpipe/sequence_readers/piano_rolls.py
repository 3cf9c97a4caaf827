"""Piano rolls: one row per frame, and one binary column per key."""

import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
lazy from scipy.io import loadmat
lazy from scipy.io.matlab import MatReadError

from dbnpipe.datasets.decompression import decompress_file
from dbnpipe.datasets.formats import detect_format, find_split_name
from dbnpipe.datasets.sequences import SequenceFormat
from dbnpipe.datasets.stream import Block
from dbnpipe.errors import InputError
from dbnpipe.sequence_readers.context import ReadingContext
from dbnpipe.sequence_readers.objects import convert_sequences

LOWEST_PITCH = 21  # the MIDI number of a piano's first key
KEY_COUNT = 88
PITCH_COUNT = 128  # of MIDI

type Roll = NDArray[Any]
type Pieces = list[list[list[int | float]]]  # the pitches of each frame of each piece


def read_piano_rolls(path: Path, name: str, context: ReadingContext) -> Iterator[Block]:
    """Read the rolls of a .json, .mat, .npy or .npz file. Its keys may name the splits."""
    file_format = detect_format(path)
    path = decompress_file(path, context.scratch_directory)
    try:
        rolls_by_key = (
            _read_json(path) if file_format == ".json" else _read_arrays(path, file_format)
        )
    except (ValueError, OSError, EOFError, NotImplementedError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read piano rolls from {name}: {error}") from None
    for key, rolls in rolls_by_key.items():
        block = create_roll_block(rolls, f"{name} {key}".strip(), context)
        yield block.assign_split(find_split_name(key.removesuffix("data")))


def create_roll_block(rolls: list[Roll], name: str, context: ReadingContext) -> Block:
    """Combine `rolls`, in which any positive value, such as a velocity, is a note that sounds."""

    def describe_location(index: int) -> str:
        return f"{name}, piece {index + 1}" if len(rolls) > 1 else name

    for index, roll in enumerate(rolls):
        if roll.size and (roll.ndim != 2 or roll.dtype.kind not in "biuf" or not (roll >= 0).all()):
            raise InputError(
                f"{describe_location(index)} is not a piano roll: expected a matrix of "
                f"numbers >= 0, got shape {roll.shape} of {roll.dtype}"
            )
        if roll.size and len(roll) in (KEY_COUNT, PITCH_COUNT) and roll.shape[1] > PITCH_COUNT:
            raise InputError(
                f"{describe_location(index)} has shape {roll.shape}, but a row must be a frame; "
                "transpose it"
            )
    rolls = [(roll > 0).astype(np.uint8) for roll in rolls if roll.size]
    sequences = convert_sequences(rolls, describe_location, splits_punctuation=False)
    sequence_format = SequenceFormat(frame_seconds=get_frame_seconds(context))
    return Block(replace(sequences, format=sequence_format))


def get_frame_seconds(context: ReadingContext) -> float:
    """Return the duration of a frame: that of the model's training data, if there is a model."""
    model_seconds = context.model_format.frame_seconds if context.model_format else None
    return model_seconds or context.settings.frame_seconds


def _read_json(path: Path) -> dict[str, list[Roll]]:
    content = msgspec.json.decode(path.read_bytes(), type=Pieces | dict[str, Pieces])
    pieces_by_key = content if isinstance(content, dict) else {"": content}
    return {key: list(map(_convert_pitches, pieces)) for key, pieces in pieces_by_key.items()}


def _convert_pitches(frames: list[list[float]]) -> Roll:
    roll = np.zeros((len(frames), KEY_COUNT), np.uint8)
    for index, pitches in enumerate(frames):
        for pitch in pitches:
            if pitch not in range(LOWEST_PITCH, LOWEST_PITCH + KEY_COUNT):
                raise ValueError(f"frame {index + 1} has the pitch {pitch}, outside 21 to 108")
            roll[index, int(pitch) - LOWEST_PITCH] = 1
    return roll


def _read_arrays(path: Path, file_format: str) -> dict[str, list[Roll]]:
    if file_format == ".npy":
        arrays = {"": np.load(path)}
    elif file_format == ".npz":
        with np.load(path) as archive:
            arrays = dict(archive)
    else:
        try:
            arrays = {key: value for key, value in loadmat(path).items() if key[:2] != "__"}
        except (MatReadError, IndexError, TypeError) as error:
            raise ValueError(error) from None
    return {key: _list_rolls(array) for key, array in arrays.items()}


def _list_rolls(array: NDArray[Any]) -> list[Roll]:
    if array.dtype == object:  # a MATLAB cell array
        return list(map(np.asarray, array.ravel()))
    return list(array) if array.ndim == 3 else [array]
