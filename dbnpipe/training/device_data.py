"""Training data for a GPU: resident in device memory if it fits, and otherwise streamed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import CPU, Backend, IndexArray
from dbnpipe.utils.blockwise import Rows, iterate_blocks

MAX_FRACTION_OF_FREE_MEMORY = 0.5  # the rest is for optimizer moments and activations


class ResidentRows:
    """A copy of `rows` in device memory, as the array `values`."""

    def __init__(self, rows: Rows, row_count: int, backend: Backend) -> None:
        self.values = _allocate_like(rows, row_count, backend)
        self.shape = tuple(self.values.shape)
        for block in iterate_blocks(row_count, rows[:1].size or 1):
            backend.upload_async(rows[block], self.values[block])


def load_on_device(data: Sequence[Rows], backend: Backend) -> Sequence[Rows]:
    """Return `data` as `ResidentRows`, or unchanged on the CPU or if it is too large."""
    if backend.is_host:
        return data
    row_count = data[0].shape[0]
    unique_rows = {id(rows): rows for rows in data}
    byte_count = row_count * sum(rows[:1].nbytes for rows in unique_rows.values())
    if byte_count > MAX_FRACTION_OF_FREE_MEMORY * backend.get_free_bytes():
        return data
    resident = {key: ResidentRows(rows, row_count, backend) for key, rows in unique_rows.items()}
    return [resident[id(rows)] for rows in data]


class ChunkLoader:
    """Gathers rows into device buffers of `chunk_size` rows."""

    def __init__(self, data: Sequence[Rows], chunk_size: int, backend: Backend) -> None:
        self.chunk_size = chunk_size
        self.backend = backend
        self._sources = {id(rows): rows for rows in data}
        self._buffers = {
            key: _allocate_like(rows, chunk_size, backend) for key, rows in self._sources.items()
        }
        self._outputs = [self._buffers[id(rows)] for rows in data]

    def iterate_chunks(self, order: IndexArray) -> Iterator[list[NDArray[Any]]]:
        """Yield each chunk of the rows `order`, as one array per item of `data`."""
        device_order = self.backend.to_device(order)
        for start in range(0, len(order), self.chunk_size):
            chunk = slice(start, start + self.chunk_size)
            indices = order[chunk]
            for key, rows in self._sources.items():
                out = self._buffers[key][: len(indices)]
                if isinstance(rows, ResidentRows):
                    self.backend.gather_rows(rows.values, device_order[chunk], out)
                else:
                    self.backend.upload_async(_gather_on_host(rows, indices), out)
            yield [buffer[: len(indices)] for buffer in self._outputs]


def _allocate_like(rows: Rows, row_count: int, backend: Backend) -> NDArray[Any]:
    first_row = rows.values[:1] if isinstance(rows, ResidentRows) else rows[:1]
    return backend.xp.empty((row_count, *first_row.shape[1:]), first_row.dtype)


def _gather_on_host(rows: Rows, indices: IndexArray) -> NDArray[Any]:
    if not (isinstance(rows, np.ndarray) and rows.ndim == 2):
        return rows[indices]
    out = np.empty((len(indices), rows.shape[1]), np.float32)
    CPU.gather_rows(rows, indices, out)
    return out
