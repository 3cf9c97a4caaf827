"""Tensors as kernel arguments: validation on the host, and masked tile access on the device."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from .launch import ceil_div

VECTOR_BYTES = 16  # of one load instruction
ROW_ALIGNMENT = 32  # values


class MatrixView(NamedTuple):
    """A matrix with contiguous rows.

    Triton compiles a kernel again for each pattern of integers that are 1 or multiples of 16. So
    that one kernel serves all shapes, each size ``n`` is passed as the odd number ``2 * n + 1``.
    """

    pointer: torch.Tensor
    odd_row_count: int
    odd_column_count: int
    odd_row_stride: int
    alignment: tl.constexpr  # a divisor of column_count and row_stride, for vectorized access
    is_shared: tl.constexpr  # whether row_stride is 0, which repeats one row

    @property
    def row_count(self) -> int:
        return self.odd_row_count >> 1

    @property
    def column_count(self) -> int:
        return self.odd_column_count >> 1


def view_matrix(
    tensor: torch.Tensor,
    name: str,
    row_count: int | None = None,
    column_count: int | None = None,
) -> MatrixView:
    """Validate `tensor` against the counts that are given, and return its view.

    A 1-D tensor stands for `row_count` equal rows. `name` identifies it in error messages.
    """
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a float32 tensor, got {type(tensor).__name__}")
    if tensor.itemsize > 4:
        raise TypeError(f"{name} must be a float32 tensor, got dtype {tensor.dtype}")
    if tensor.ndim == 1:
        shape = (1 if row_count is None else row_count, len(tensor))
        strides = (0, tensor.stride(0))
    else:
        shape = tensor.shape
        strides = tensor.stride()
    if len(shape) != 2 or row_count not in (None, shape[0]) or column_count not in (None, shape[1]):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, expected ({row_count}, {column_count})"
        )
    if strides[1] != 1 and shape[1] > 1:
        raise ValueError(f"{name} must have contiguous rows, got strides {strides}")
    alignment = tl.constexpr(math.gcd(VECTOR_BYTES // tensor.itemsize, shape[1], strides[0]))
    odd_sizes = (2 * shape[0] + 1, 2 * shape[1] + 1, 2 * strides[0] + 1)
    return MatrixView(tensor, *odd_sizes, alignment, tl.constexpr(strides[0] == 0))


def view_optional_matrix(
    tensor: torch.Tensor | None, name: str, row_count: int, column_count: int
) -> MatrixView | None:
    return None if tensor is None else view_matrix(tensor, name, row_count, column_count)


def view_column(tensor: torch.Tensor | None, name: str, row_count: int) -> MatrixView | None:
    """Return the view of one value per row, which may be a broadcast scalar."""
    return None if tensor is None else view_matrix(tensor[:, None], name, row_count, 1)


def check_vector(
    tensor: torch.Tensor | None, name: str, length: int, dtype: torch.dtype = torch.float32
) -> torch.Tensor | None:
    """Return `tensor` if it is None, or contiguous with the given `length` and `dtype`."""
    if tensor is None:
        return None
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != dtype:
        raise TypeError(f"{name} must be a tensor of dtype {dtype}")
    if tensor.shape != (length,) or not tensor.is_contiguous():
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected contiguous ({length},)")
    return tensor


def allocate_padded(row_count: int, column_count: int, device: torch.device) -> torch.Tensor:
    """Return zeros whose column count is rounded up to a multiple of `ROW_ALIGNMENT`."""
    padded_count = ceil_div(column_count, ROW_ALIGNMENT) * ROW_ALIGNMENT
    return torch.zeros((row_count, padded_count), dtype=torch.float32, device=device)


def wrap_array(array: NDArray[Any]) -> torch.Tensor:
    """Return a host tensor that shares the memory of `array` if possible. It is only read."""
    if array.dtype == np.uint64:  # row seeds; PyTorch has few operations on this dtype
        array = array.view(np.int64)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about read-only arrays
        return torch.from_numpy(np.asarray(array, order="C"))


def upload_array(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Return a copy on `device`. The driver has staged pageable memory when the call returns."""
    if isinstance(array, torch.Tensor):
        return array
    tensor = wrap_array(array)
    return tensor.to(device, non_blocking=True, copy=True, memory_format=torch.contiguous_format)


@triton.jit
def get_row_count(view: MatrixView) -> tl.tensor:
    return view.odd_row_count >> 1


@triton.jit
def get_column_count(view: MatrixView) -> tl.tensor:
    # Rounding does not change the value, but proves its alignment to the compiler.
    return (view.odd_column_count >> 1) // view.alignment * view.alignment


@triton.jit
def locate_tile(view: MatrixView, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Return the pointers to, and the bounds mask of, the broadcast `rows` and `columns`."""
    row_stride = (view.odd_row_stride >> 1) // view.alignment * view.alignment
    if len(rows.shape) == 0:  # the interpreter cannot broadcast the comparison of a scalar
        rows += tl.zeros_like(columns)
    pointers = view.pointer + rows.to(tl.int64) * row_stride + columns
    return pointers, (rows < get_row_count(view)) & (columns < get_column_count(view))


@triton.jit
def load_tile(view: MatrixView, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Load a tile as float32, with zeros outside the matrix."""
    return load_operand(view, rows, columns).to(tl.float32)


@triton.jit
def load_operand(view: MatrixView, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Load a tile in the dtype of the matrix."""
    pointers, mask = locate_tile(view, rows, columns)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def load_per_row(view: MatrixView, rows: tl.tensor) -> tl.tensor:
    """Load from the result of `view_column`."""
    return load_tile(view, rows, tl.zeros_like(rows))


@triton.jit
def store_tile(view: MatrixView, rows: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    pointers, mask = locate_tile(view, rows, columns)
    tl.store(pointers, values, mask)


@triton.jit
def get_tile_indices(
    program: tl.tensor, column_count: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Return the indices of tile `program`, in row-major order: (HEIGHT, 1) and (1, WIDTH)."""
    tiles_per_row = tl.cdiv(column_count, WIDTH)
    rows = program // tiles_per_row * HEIGHT + tl.arange(0, HEIGHT)
    columns = program % tiles_per_row * WIDTH + tl.arange(0, WIDTH)
    return rows[:, None], columns[None, :]
