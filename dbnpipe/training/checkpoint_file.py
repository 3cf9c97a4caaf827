"""The checkpoint file, format 1.

A file is the 32-byte SHA-256 digest of its remainder, followed by a safetensors archive. The
tensor "json" holds the bytes of a `CheckpointMetadata`, and the tensors "0", "1", ... hold
`Snapshot.arrays`. The `name` of a struct field is its stored key, which must not change.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.numpy

from dbnpipe.backend import Float32Array
from dbnpipe.errors import logger
from dbnpipe.utils.atomic_io import write_atomically

FORMAT_VERSION = 1
DIGEST_SIZE = 32


class LoopState(msgspec.Struct, kw_only=True):
    """The scalar part of a `TrainingState`."""

    history: list[dict[str, int | float]]
    shuffle_key: int | None = msgspec.field(name="shuffle")
    best_scores: list[float]
    epochs_without_improvement: int = msgspec.field(name="waited")
    rng_counter: int = msgspec.field(name="draws")
    step_count: int = msgspec.field(name="steps")
    moment_counts: list[int] = msgspec.field(name="moments")  # one count per parameter


class CheckpointMetadata(msgspec.Struct, kw_only=True):
    """The JSON part of a checkpoint."""

    format_version: int = msgspec.field(name="format")
    trial_results: list[float | None] = msgspec.field(name="results")
    loop_state: LoopState = msgspec.field(name="facts")


class Snapshot(NamedTuple):
    """A host copy of a `TrainingState`.

    Attributes
    ----------
    loop_state : LoopState
    arrays : sequence of ndarray
        The parameters, the persistent arrays, the optimizer's moments and, under early stopping,
        the best parameters so far, in this order.
    """

    loop_state: LoopState
    arrays: Sequence[Float32Array]


class Checkpoint(NamedTuple):
    """The results of the trials so far, and the state of the fit that was running."""

    trial_results: list[float | None]
    snapshot: Snapshot


def write_checkpoint(path: Path, checkpoint: Checkpoint, permission_mask: int) -> None:
    """Replace the file `path` atomically. Only one process at a time may write to it."""
    metadata = CheckpointMetadata(
        format_version=FORMAT_VERSION,
        trial_results=checkpoint.trial_results,
        loop_state=checkpoint.snapshot.loop_state,
    )
    # Unlike msgspec, `json` preserves infinite scores. The hook converts NumPy scalars.
    text = json.dumps(msgspec.to_builtins(metadata, enc_hook=float))
    arrays = checkpoint.snapshot.arrays
    tensors = {str(index): np.ascontiguousarray(array) for index, array in enumerate(arrays)}
    content = safetensors.numpy.save(tensors | {"json": np.frombuffer(text.encode(), np.uint8)})
    # The store's garbage collection recognizes a killed run's temporary file by this name.
    temporary_path = path.with_name(f"{path.name}~")
    digest = hashlib.sha256(content).digest()
    write_atomically(
        path, digest + content, temporary_path=temporary_path, permission_mask=permission_mask
    )


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Read the file `path`, or return None if it is missing, damaged or of another format."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        digest = file.read(DIGEST_SIZE)
        content = file.read()
    if hashlib.sha256(content).digest() != digest:
        logger.warning("The checkpoint %s is damaged (SHA-256 mismatch); training restarts.", path)
        return None
    tensors = safetensors.numpy.load(content)
    document = json.loads(tensors.pop("json").tobytes())
    if document["format"] != FORMAT_VERSION:
        return None
    metadata = msgspec.convert(document, CheckpointMetadata)
    arrays = [tensors[str(index)] for index in range(len(tensors))]
    return Checkpoint(metadata.trial_results, Snapshot(metadata.loop_state, arrays))
