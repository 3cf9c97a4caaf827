"""The buffers of a training step. Those of a graph share memory if their lifetimes are disjoint."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from dbnpipe.backend import Backend, Float32Array
from dbnpipe.layers.network import Layer, Network

ALIGNMENT = 16  # floats in a cache line


class BufferRequest(NamedTuple):
    """A matrix that is in use from `first_time` to `last_time`, inclusive."""

    column_count: int
    first_time: int
    last_time: int


class TrainingBuffers(NamedTuple):
    """See `ForwardBackward`."""

    means: list[Float32Array]  # by level
    deltas: list[Float32Array]  # by level
    # For each source of each layer, where the backward pass writes: that level's `deltas` for its
    # last reader, and for any other a temporary buffer that is added to them.
    input_deltas: list[list[Float32Array]]


def allocate_training_buffers(network: Network[Any], row_count: int) -> TrainingBuffers:
    """Allocate the buffers for batches of `row_count` rows."""
    if network.sources is None:
        means = [network.allocate_rows(row_count, size) for size in network.sizes]
        deltas = [network.allocate_rows(row_count, size) for size in network.sizes[:-1]]
        return TrainingBuffers(means, [*deltas, means[-1]], [[array] for array in deltas])

    buffers = allocate_shared_buffers(_list_requests(network), row_count, network.backend)
    levels = range(len(network.layers) + 1)
    means = [buffers["means", level] for level in levels]
    deltas = [buffers.get(("deltas", level), means[-1]) for level in levels]
    input_deltas = [
        [buffers.get((reader, level), deltas[level]) for level in sources]
        for reader, sources in enumerate(network.sources, 1)
    ]
    return TrainingBuffers(means, deltas, input_deltas)


def _list_requests(network: Network[Any]) -> dict[tuple[str | int, int], BufferRequest]:
    """The layer that writes level i runs forward at time i, and backward at `end_time` - i."""
    layers: list[Any] = [None, *network.layers]
    end_time = 2 * len(layers)
    requests: dict[tuple[str | int, int], BufferRequest] = {}
    for level, (size, readers) in enumerate(
        zip(network.sizes, network.list_readers(), strict=True)
    ):
        if not readers:  # the logits, which become their deltas
            requests["means", level] = BufferRequest(size, level, end_time - level)
            continue
        last_times = [
            end_time - reader
            if isinstance(layers[level], Layer) or layers[reader].backward_reads_inputs
            else reader
            for reader in readers
        ]
        requests["means", level] = BufferRequest(size, level, max(last_times))
        requests["deltas", level] = BufferRequest(size, end_time - readers[-1], end_time - level)
        for reader in readers[:-1]:
            requests[reader, level] = BufferRequest(size, end_time - reader, end_time - reader)
    return requests


def allocate_shared_buffers[Key: Hashable](
    requests: Mapping[Key, BufferRequest], row_count: int, backend: Backend
) -> dict[Key, Float32Array]:
    """Return a contiguous matrix for each request, all in one allocation.

    The largest are assigned first, each to the lowest offset that is free throughout its lifetime.
    """
    ranges: dict[Key, tuple[int, int]] = {}
    for key, request in sorted(requests.items(), key=lambda item: -item[1].column_count):
        size = row_count * request.column_count
        occupied = [
            ranges[other]
            for other in ranges
            if requests[other].first_time <= request.last_time
            and request.first_time <= requests[other].last_time
        ]
        offset = 0
        for start, stop in sorted(occupied):
            if offset + size <= start:
                break
            offset = max(offset, stop + -stop % ALIGNMENT)
        ranges[key] = offset, offset + size
    [memory] = backend.allocate_aligned(1, max(stop for _, stop in ranges.values()))
    return {key: memory[start:stop].reshape(row_count, -1) for key, (start, stop) in ranges.items()}
