"""Blockwise processing of rows, so that memory use does not grow with the row count."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from dbnpipe.backend import CPU, Backend, Float32Array, IndexArray

# Anything with a `shape` that can be indexed by a `RowIndex`: an array, a SciPy sparse matrix
# (which has no static type), `MappedRows` or `RowSubset`.
type Rows = Any
type RowIndex = slice | NDArray[np.integer] | NDArray[np.bool_] | list[int]

VALUES_PER_BLOCK = CPU.values_per_block
MIN_ROWS_PER_BLOCK = 16
MAX_IN_MEMORY_BYTES = 2**28


@dataclass
class MappedRows:
    """A view that applies `convert` to rows as they are read, so a sparse `source` stays sparse.

    `csr_rows`, if given, yields the same rows as `CsrBatch` blocks.
    """

    source: Rows
    convert: Callable[[Rows], NDArray[Any]]
    width: int
    csr_rows: Rows | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape[0], self.width

    def __getitem__(self, index: RowIndex) -> Float32Array:
        return self.convert(self.source[index])


@dataclass
class RowSubset:
    """A view of ``source[indices]`` that copies only the rows that are read."""

    source: Rows
    indices: IndexArray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indices), self.source.shape[1]

    def __getitem__(self, index: RowIndex) -> Rows:
        return self.source[self.indices[index]]


class NpyWriter:
    """An incremental writer of a .npy file whose row count is not known in advance."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.row_count = 0
        self._prototype: NDArray[np.generic] = np.empty(0)  # has the dtype and the row shape

    def append(self, block: NDArray[np.generic]) -> None:
        """Write rows. The first block determines the dtype and the shape of a row."""
        if self.file.tell() == 0:
            self._prototype = np.empty_like(block[:0], order="C")
            self._write_header()
        self.file.write(np.ascontiguousarray(block, self._prototype.dtype).data)
        self.row_count += len(block)

    def finalize_file(self) -> None:
        """Write the final row count, and leave the file position at the first value."""
        self.file.seek(0)
        self._write_header()
        self.file.flush()

    def _write_header(self) -> None:
        # NumPy pads the header, so its length does not depend on the row count.
        header = npy_format.header_data_from_array_1_0(self._prototype)
        header["shape"] = (self.row_count, *self._prototype.shape[1:])
        npy_format.write_array_header_1_0(self.file, header)


def load_memmap(path: Path) -> NDArray[Any]:
    """Map a .npy file into memory, read-only."""
    return np.asarray(np.load(path, mmap_mode="r"))


def is_sparse(rows: Rows) -> bool:
    """Return whether `rows` is a SciPy sparse matrix, or a subset of one."""
    return is_sparse(rows.source) if isinstance(rows, RowSubset) else hasattr(rows, "nnz")


def to_dense(block: Rows) -> NDArray[Any]:
    """Convert a sparse matrix to an array, and return an array unchanged."""
    return block if isinstance(block, np.ndarray) else block.toarray()


def iterate_blocks(row_count: int, width: int, value_count: int = 0) -> Iterator[slice]:
    """Split `row_count` rows of `width` values into slices of about `value_count` values.

    The default is `VALUES_PER_BLOCK`.
    """
    block_size = max(MIN_ROWS_PER_BLOCK, (value_count or VALUES_PER_BLOCK) // width)
    starts = range(0, row_count, block_size)
    return (slice(start, min(start + block_size, row_count)) for start in starts)


def map_blocks(
    rows: Rows,
    width: int,
    write: Callable[[Rows, Float32Array], object],
    max_width: int = 0,
    backend: Backend = CPU,
) -> Float32Array:
    """Fill a new array by calling ``write(block, out)`` for each block of `rows`.

    Parameters
    ----------
    rows : Rows of shape (row_count, column_count)
    width : int
        The column count of the result.
    write : callable
        Writes the result for `block` to `out`, of shape (block_size, width).
    max_width : int
        The column count of the widest intermediate array of `write`, which limits the block size.
    backend : Backend
        The back end of the `out` of `write`. Blocks and the result are on the host.

    Returns
    -------
    out : ndarray of shape (row_count, width)
    """
    out = np.empty((rows.shape[0], width), np.float32)
    max_width = max(width, rows.shape[1], max_width)
    if backend is CPU:
        for block in iterate_blocks(len(out), max_width):
            write(rows[block], out[block])
        return out
    for block in iterate_blocks(len(out), max_width, backend.values_per_block):
        device_out = backend.xp.empty(out[block].shape, np.float32)
        write(rows[block], device_out)
        backend.download_array(device_out, out[block])
    return out


def write_npy(
    file: IO[bytes], rows: Rows, max_width: int, convert: Callable[[Rows], Float32Array]
) -> None:
    """Write ``convert(rows)`` to `file` in .npy format. For `max_width`, see `map_blocks`."""
    writer = NpyWriter(file)
    row_count = max(rows.shape[0], 1)  # an empty block still gives the header its dtype and width
    for block in iterate_blocks(row_count, max(max_width, rows.shape[1])):
        writer.append(convert(rows[block]))
    writer.finalize_file()


def materialize_rows(
    rows: Rows,
    width: int,
    convert: Callable[[Rows], Float32Array],
    *,
    max_width: int = 0,
    scratch_directory: Path | None = None,
) -> Float32Array:
    """Compute ``convert(rows)`` once, for repeated reading during training.

    Parameters
    ----------
    rows, width, max_width
        As in `map_blocks`.
    convert : callable
        Maps a block of `rows` to an array of shape (block_size, width).
    scratch_directory : Path, optional
        Where a large result is stored. The default is the system's temporary directory, which
        may itself be in memory.

    Returns
    -------
    out : ndarray of shape (row_count, width)
        Above `MAX_IN_MEMORY_BYTES`, a read-only memory map of an unlinked temporary file.
    """
    shape = (rows.shape[0], width)
    if np.dtype(np.float32).itemsize * shape[0] * width <= MAX_IN_MEMORY_BYTES:
        return map_blocks(rows, width, lambda block, out: np.copyto(out, convert(block)), max_width)
    with tempfile.TemporaryFile(dir=scratch_directory) as file:
        write_npy(file, rows, max(width, max_width), convert)
        return np.asarray(np.memmap(file, np.float32, mode="r", offset=file.tell(), shape=shape))


def subsample_evenly(rows: Rows, max_row_count: int) -> RowSubset:
    """Select evenly spaced rows. A prefix would be biased if `rows` are sorted by class."""
    row_count = min(max_row_count, rows.shape[0])
    return RowSubset(rows, np.arange(row_count) * rows.shape[0] // max(row_count, 1))


def concatenate_lazily(parts: Sequence[Rows]) -> MappedRows:
    """Return a view of `parts` stacked vertically, which copies only the rows that are read."""
    column_count = parts[0].shape[1]
    dtype = np.result_type(*(to_dense(part[:1]) for part in parts))
    offsets = np.cumsum([0, *(part.shape[0] for part in parts)])

    def gather_rows(index_column: IndexArray) -> NDArray[Any]:
        indices = index_column[:, 0]
        batch = np.empty((len(indices), column_count), dtype)
        for part, offset in zip(parts, offsets, strict=False):
            is_in_part = (offset <= indices) & (indices < offset + part.shape[0])
            if is_in_part.any():
                batch[is_in_part] = to_dense(part[indices[is_in_part] - offset])
        return batch

    return MappedRows(np.arange(offsets[-1])[:, None], gather_rows, column_count)
