"""The exchange of a block of chains with a random range of the others."""

import torch
import triton
import triton.language as tl

from .launch import wait_for_previous_kernel
from .rng import DeferredKey, convert_key, to_uint64
from .row_kernels import launch_by_row
from .views import MatrixView, get_column_count, load_tile, store_tile, view_matrix


def swap_random_rows(rows: torch.Tensor, block_size: int, key: int | DeferredKey) -> None:
    """See `Backend.swap_random_rows`."""
    if not 0 < block_size <= len(rows) // 2:
        raise ValueError(f"block_size must be in [1, {len(rows) // 2}], got {block_size}")
    block = view_matrix(rows[:block_size], "rows")
    others = view_matrix(rows[block_size:], "rows")
    launch_by_row(row_swap_kernel, block, others, others.row_count, *convert_key(key, rows.device))


@triton.jit(do_not_specialize=["other_count", "key_mask"])
def row_swap_kernel(
    block: MatrixView,
    others: MatrixView,
    other_count: tl.int64,
    key_pointer: tl.tensor,
    key_mask: tl.int64,
    CHUNK_SIZE: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    wait_for_previous_kernel(IS_DEPENDENT)
    key = to_uint64(tl.load(key_pointer)) ^ to_uint64(key_mask)
    other_row = ((key % to_uint64(other_count)).to(tl.int64) + row) % other_count
    for start in range(0, get_column_count(block), CHUNK_SIZE):
        units = start + tl.arange(0, CHUNK_SIZE)
        values = load_tile(block, row, units)
        other_values = load_tile(others, other_row, units)
        store_tile(block, row, units, other_values)
        store_tile(others, other_row, units, values)
