"""Shuffling and batching of training data, and its transfer to the back end."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import CPU, Backend, Float32Array, Float64Array, IndexArray
from dbnpipe.training.device_data import ChunkLoader
from dbnpipe.utils.blockwise import Rows

type TrainingData = Sequence[Rows]  # the inputs, then any targets, all with the same row count
type Batch = Sequence[NDArray[Any]]  # the same rows of each; float32, or integer class labels
type SampleWeights = Float64Array | None  # of shape (row_count,)

# Small batches are gathered several at a time, in chunks that still fit in the CPU cache.
VALUES_PER_CHUNK = 2**16
BATCHES_PER_SORTED_POOL = 20


def shuffle_epoch(
    indices: IndexArray, sample_weight: SampleWeights, generator: np.random.Generator
) -> IndexArray:
    """Return the row indices for one epoch in random order.

    Weights are applied by systematic resampling: a row with 2.3 times the mean weight appears
    twice, and a third time with probability 0.3. No step is then larger than an unweighted one,
    and none is spent on rows of negligible weight.

    Parameters
    ----------
    indices : ndarray of shape (index_count,)
        The rows to train on.
    sample_weight : ndarray of shape (row_count,) or None
    generator : numpy.random.Generator

    Returns
    -------
    order : ndarray of shape (index_count,)
    """
    order = generator.permutation(indices)
    if sample_weight is None:
        return order
    cumulative_weights = np.cumsum(sample_weight[order])
    spacing = cumulative_weights[-1] / len(order)
    sample_points = (np.arange(len(order)) + generator.random()) * spacing
    selected = cumulative_weights[:-1].searchsorted(sample_points, "right")
    return generator.permutation(order[selected])


def group_by_length(
    order: IndexArray, lengths: IndexArray, batch_size: int, generator: np.random.Generator
) -> IndexArray:
    """Rearrange the shuffled `order` into batches of sequences of similar `lengths`.

    The last steps of a batch's longest sequence would otherwise multiply one row at a time.
    """
    full_count = len(order) // batch_size * batch_size
    pools = np.arange(full_count) // (batch_size * BATCHES_PER_SORTED_POOL)
    grouped = order[np.lexsort((lengths[order[:full_count]], pools))]
    batches = generator.permutation(grouped.reshape(-1, batch_size))
    return np.concatenate([batches.ravel(), order[full_count:]])


def iterate_batches(
    data: TrainingData, order: IndexArray, batch_size: int, backend: Backend = CPU
) -> Iterator[Batch]:
    """Yield the rows `order` of `data` in batches on `backend`. The last batch may be short.

    Buffers are reused, so a batch is valid only until the next one is requested.
    """
    if not backend.is_host:
        yield from create_chunk_loader(data, batch_size, backend)(order)
        return
    chunk_size = batch_size * max(1, VALUES_PER_CHUNK // (batch_size * data[0].shape[1]))
    batch_starts = range(0, min(chunk_size, len(order)), batch_size)
    batch_slices = [slice(start, start + batch_size) for start in batch_starts]
    chunks = create_chunk_loader(data, chunk_size, backend)(order)
    for chunk_start, chunk in zip(range(0, len(order), chunk_size), chunks, strict=True):
        slices = batch_slices[: math.ceil((len(order) - chunk_start) / batch_size)]
        # With `zip` and `map`, slicing a batch runs no Python code.
        yield from zip(*(map(array.__getitem__, slices) for array in chunk), strict=True)


def create_chunk_loader(
    data: TrainingData, chunk_size: int, backend: Backend
) -> Callable[[IndexArray], Iterator[Batch]]:
    """Return a function that yields the given rows of `data` on `backend`, in reused buffers."""
    if not backend.is_host:
        return ChunkLoader(data, chunk_size, backend).iterate_chunks
    buffers = [_allocate_buffer(rows, chunk_size) for rows in data]

    def iterate_chunks(order: IndexArray) -> Iterator[Batch]:
        for start in range(0, len(order), chunk_size):
            yield _gather_chunk(data, order[start : start + chunk_size], buffers)

    return iterate_chunks


def transfer_batch(batch: Batch, backend: Backend) -> Batch:
    """Return a batch of host arrays as arrays of `backend`."""
    return [backend.to_device(array) for array in batch]


def _allocate_buffer(rows: Rows, row_count: int) -> Float32Array | None:
    """Return a buffer for `gather_rows`, or None for labels and views, which it cannot read."""
    if isinstance(rows, np.ndarray) and rows.ndim == 2:
        return CPU.allocate_aligned(row_count, rows.shape[1])
    return None


def _gather_chunk(
    data: TrainingData, indices: IndexArray, buffers: Sequence[Float32Array | None]
) -> Batch:
    chunk: list[NDArray[Any]] = []
    for rows, buffer in zip(data, buffers, strict=True):
        if chunk and rows is data[0]:  # an autoencoder's targets are its inputs
            chunk.append(chunk[0])
        elif buffer is None:
            chunk.append(rows[indices])
        else:
            gathered = buffer[: len(indices)]
            CPU.gather_rows(rows, indices, gathered)
            chunk.append(gathered)
    return chunk
