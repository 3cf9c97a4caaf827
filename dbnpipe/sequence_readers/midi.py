"""Conversion between MIDI files and piano rolls."""

import os
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
lazy import mido

from dbnpipe import limits
from dbnpipe.errors import InputError
from dbnpipe.sequence_readers.piano_rolls import KEY_COUNT, LOWEST_PITCH, Roll
from dbnpipe.utils.atomic_io import replace_atomically

PERCUSSION_CHANNEL = 9
TICKS_PER_FRAME = 480  # a frame is written as one beat
VELOCITY = 80
PARSING_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, ZeroDivisionError)
TIME_TOLERANCE = 1e-3  # in frames; tempos are rounded to microseconds


def read_midi(path: Path, name: str, frame_seconds: float) -> Roll:
    """Sample the notes that sound at the start of each frame, without percussion.

    Notes outside a piano's range are ignored.
    """
    _check_mido()
    try:
        messages = list(mido.MidiFile(path, clip=True))
    except (*PARSING_ERRORS, mido.KeySignatureError) as error:
        raise InputError(f"cannot read {name} as MIDI: {str(error) or 'it is truncated'}") from None
    times = np.cumsum([message.time for message in messages]) / frame_seconds
    frames = np.ceil(times - TIME_TOLERANCE).astype(int).tolist()
    frame_count = max(frames, default=0)
    limits.check_limit(limits.MAX_SEQUENCE_LENGTH, frame_count, "frames", name)

    changes = np.zeros((frame_count + 1, KEY_COUNT), np.int32)
    active_note_counts: Counter[tuple[int, int]] = Counter()
    for message, frame in zip(messages, frames, strict=True):
        if message.type not in ("note_on", "note_off") or message.channel == PERCUSSION_CHANNEL:
            continue
        key = message.note - LOWEST_PITCH
        change = 1 if message.type == "note_on" and message.velocity else -1
        if 0 <= key < KEY_COUNT and active_note_counts[message.channel, key] + change >= 0:
            active_note_counts[message.channel, key] += change
            changes[frame, key] += change
    return changes.cumsum(axis=0)[:-1] > 0


def write_midi(roll: ArrayLike, path: str | os.PathLike[str], frame_seconds: float) -> None:
    """Write a roll of shape (frame_count, 88). Consecutive frames of a key become one note."""
    _check_mido()
    is_on = np.asarray(roll) > 0
    if is_on.shape[1:] != (KEY_COUNT,):
        raise InputError(f"MIDI needs a roll of shape (n_frames, {KEY_COUNT}), got {is_on.shape}")
    track = mido.MidiTrack([mido.MetaMessage("set_tempo", tempo=round(frame_seconds * 1e6))])
    changes = np.diff(is_on.astype(np.int8), axis=0, prepend=0, append=0)
    previous_frame = 0
    for frame, key in np.argwhere(changes).tolist():
        kind = "note_on" if changes[frame, key] > 0 else "note_off"
        ticks = (frame - previous_frame) * TICKS_PER_FRAME
        track.append(mido.Message(kind, note=key + LOWEST_PITCH, velocity=VELOCITY, time=ticks))
        previous_frame = frame
    ticks = (len(is_on) - previous_frame) * TICKS_PER_FRAME
    track.append(mido.MetaMessage("end_of_track", time=ticks))
    with replace_atomically(Path(path).resolve()) as temporary_path:
        mido.MidiFile(ticks_per_beat=TICKS_PER_FRAME, tracks=[track]).save(temporary_path)


def _check_mido() -> None:
    if find_spec("mido") is None:
        raise InputError("MIDI files need the extra: pip install 'dbnpipe[midi]'")
