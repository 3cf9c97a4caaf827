"""The hash of `kernels/sampling/rng.pxd`, so that a seed gives the same draws on both devices."""

from functools import cache
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from .launch import ceil_div, launch_kernel, wait_for_previous_kernel

KEYS_PER_PROGRAM = 128


class DeferredKey(NamedTuple):
    """The key of a recorded kernel call, which is read from device memory at each replay."""

    table: torch.Tensor
    slot: int
    mask: int = 0

    def __xor__(self, mask: int) -> Self:
        return self._replace(mask=self.mask ^ mask)


def convert_key(key: int | DeferredKey, device: torch.device) -> tuple[torch.Tensor, int]:
    """Return a pointer and an immediate value, whose exclusive or is `key`.

    Direct and recorded calls thus share one compiled kernel.
    """
    if isinstance(key, DeferredKey):
        return key.table[key.slot], key.mask
    return _get_zero_key(device), _to_signed(key)


def allocate_key_table(key_count: int, device: torch.device) -> torch.Tensor:
    """Return rows of 16 bytes: Triton would compile another kernel for a misaligned pointer."""
    return torch.empty((key_count, 2), dtype=torch.int64, device=device)


def fill_key_table(table: torch.Tensor, seed: int, first_counter: int) -> None:
    """Set ``table[i, 0] = derive_key(seed, first_counter + i)``."""
    program_count = ceil_div(len(table), KEYS_PER_PROGRAM)
    arguments = (table, len(table), _to_signed(seed), first_counter)
    launch_kernel(key_table_kernel, program_count, *arguments, BLOCK_SIZE=KEYS_PER_PROGRAM)


@cache
def _get_zero_key(device: torch.device) -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int64, device=device)


def _to_signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


@triton.jit
def to_uint64(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int64).to(tl.uint64)


@triton.jit
def split_key(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return subkey `index` of the uint64 `key`."""
    key = key + (index + 1) * 0x9E3779B97F4A7C15
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    return key ^ (key >> 31)


@triton.jit
def draw_integers(row_keys: tl.tensor, units: tl.tensor) -> tl.tensor:
    """Return 24-bit integers as floats, for the broadcast `row_keys` and `units`."""
    hashes = units.to(tl.uint32) * 0x9E3779B9 + row_keys.to(tl.uint32)
    hashes = (hashes ^ (hashes >> 16)) * 0x7FEB352D
    hashes = (hashes ^ (hashes >> 15) ^ (row_keys >> 32).to(tl.uint32)) * 0x846CA68B
    return ((hashes ^ (hashes >> 16)) >> 8).to(tl.float32)


@triton.jit
def draw_uniform(row_keys: tl.tensor, units: tl.tensor) -> tl.tensor:
    """Return draws in [0, 1)."""
    return draw_integers(row_keys, units) * (1.0 / 16777216)


@triton.jit
def draw_normal(row_keys: tl.tensor, units: tl.tensor) -> tl.tensor:
    """Return standard normal draws, by the Box-Muller transform."""
    radius = tl.sqrt(tl.abs(2 * tl.log(1 - draw_uniform(row_keys, units))))
    uniform = draw_uniform(split_key(row_keys, tl.zeros_like(row_keys)), units)
    return radius * tl.sin((uniform - 0.5) * 3.141592653589793)


@triton.jit(do_not_specialize=["key_count", "seed", "first_counter"])
def key_table_kernel(
    table: tl.tensor,
    key_count: tl.int64,
    seed: tl.int64,
    first_counter: tl.int64,
    BLOCK_SIZE: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    wait_for_previous_kernel(IS_DEPENDENT)
    slots = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    seed_key = split_key(to_uint64(seed), tl.zeros((), tl.uint64))
    keys = split_key(seed_key, to_uint64(first_counter + slots))
    tl.store(table + 2 * slots, keys.to(tl.int64, bitcast=True), slots < key_count)
