"""Categorical and pooled units. Both are softmax groups; a pool also has an all-off state."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ..types import Epilogue, IndexArray
from .epilogue import (
    EpilogueArgs,
    apply_bias_and_temperature,
    apply_clamp,
    derive_row_keys,
    parse_epilogue,
)
from .launch import ceil_div, launch_kernel, round_up_to_power_of_two, wait_for_previous_kernel
from .rng import draw_uniform
from .views import MatrixView, get_column_count, get_row_count, load_tile, store_tile, view_matrix

VALUES_PER_PROGRAM = 512
_UNIFORM_DRAWS = Epilogue(noise="uniform")


class Groups(NamedTuple):
    """Group ``g`` consists of the units ``starts[g] + i * unit_stride`` for ``i < sizes[g]``."""

    starts: torch.Tensor
    sizes: torch.Tensor
    group_count: int
    unit_stride: int
    max_size: tl.constexpr  # rounded up to a power of two
    is_pooled: tl.constexpr


def sample_categorical(
    preactivations: torch.Tensor, group_ends: IndexArray, **keywords: Any
) -> None:
    """See `Backend.sample_categorical`."""
    groups = _get_categorical_groups(group_ends.astype(np.intp).tobytes(), preactivations.device)
    view = view_matrix(preactivations, "preactivations", column_count=int(group_ends[-1]))
    _sample_groups(view, groups, **keywords)


def sample_pooled(
    preactivations: torch.Tensor, pool_size: int, filter_count: int, **keywords: Any
) -> None:
    """See `Backend.sample_pooled`."""
    view = view_matrix(preactivations, "preactivations")
    groups = _get_pools(view.column_count, pool_size, filter_count, preactivations.device)
    _sample_groups(view, groups, **keywords)


def _sample_groups(
    view: MatrixView, groups: Groups, log_partitions: torch.Tensor | None = None, **keywords: Any
) -> None:
    shape = (view.row_count, view.column_count)
    arguments = parse_epilogue(view.pointer.device, *shape, _UNIFORM_DRAWS, **keywords)
    log_sums = None
    if log_partitions is not None:
        log_sums = view.pointer.new_empty((view.row_count, groups.group_count))
    groups_per_program = max(VALUES_PER_PROGRAM // groups.max_size.value, 1)
    program_count = view.row_count * ceil_div(groups.group_count, groups_per_program)
    launch_kernel(
        softmax_group_kernel, program_count, view, groups, log_sums, *arguments, groups_per_program
    )
    if log_sums is not None:
        torch.sum(log_sums, dim=1, dtype=torch.float64, out=log_partitions)


# These are cached for good, because a recorded step may refer to their tensors.
@cache
def _get_categorical_groups(group_ends: bytes, device: torch.device) -> Groups:
    ends = np.frombuffer(group_ends, np.intp)
    sizes = np.diff(ends, prepend=0)
    return _create_groups(ends - sizes, sizes, 1, False, device)


@cache
def _get_pools(unit_count: int, pool_size: int, filter_count: int, device: torch.device) -> Groups:
    starts = np.arange(unit_count).reshape(-1, pool_size, filter_count)[:, 0].ravel()
    return _create_groups(starts, np.full(len(starts), pool_size), filter_count, True, device)


def _create_groups(
    starts: IndexArray, sizes: IndexArray, unit_stride: int, is_pooled: bool, device: torch.device
) -> Groups:
    return Groups(
        starts=torch.tensor(starts, dtype=torch.int32, device=device),
        sizes=torch.tensor(sizes, dtype=torch.int32, device=device),
        group_count=len(starts),
        unit_stride=unit_stride,
        max_size=tl.constexpr(round_up_to_power_of_two(max(int(sizes.max()), 2))),
        is_pooled=tl.constexpr(is_pooled),
    )


@triton.jit(do_not_specialize=["key_mask"])
def softmax_group_kernel(
    source: MatrixView,
    groups: Groups,
    log_sums: tl.tensor,
    epilogue: EpilogueArgs,
    key_mask: tl.int64,
    BLOCK_SIZE: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    programs_per_row = tl.cdiv(groups.group_count, BLOCK_SIZE)
    row = tl.program_id(0) // programs_per_row
    indices = tl.program_id(0) % programs_per_row * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
    categories = tl.arange(0, groups.max_size)[None, :]
    wait_for_previous_kernel(IS_DEPENDENT)
    starts = tl.load(groups.starts + indices, indices < groups.group_count, other=0)
    sizes = tl.load(groups.sizes + indices, indices < groups.group_count, other=0)
    is_member = categories < sizes
    units = tl.where(is_member, starts + categories * groups.unit_stride, get_column_count(source))

    logits = load_tile(source, row, units)
    logits = apply_bias_and_temperature(logits, epilogue, row, units)
    off_logits = tl.full((BLOCK_SIZE, 1), 0.0 if groups.is_pooled else float("-inf"), tl.float32)
    if epilogue.clamp is not None:  # states that contradict the clamp get probability 0
        clamp = load_tile(epilogue.clamp, row, units)
        logits = tl.where(clamp < (0.5 if groups.is_pooled else 1e-30), -1e30, logits)
        if groups.is_pooled:
            on_counts = tl.sum((clamp > 0.5).to(tl.int32), axis=1, keep_dims=True)
            off_logits = tl.where(on_counts > 0, -1e30, off_logits)
    logits = tl.where(is_member, logits, float("-inf"))
    maxima = tl.maximum(tl.max(logits, axis=1, keep_dims=True), off_logits)
    weights = tl.exp(logits - maxima)
    totals = tl.sum(weights, axis=1, keep_dims=True) + tl.exp(off_logits - maxima)
    probabilities = weights / totals

    if log_sums is not None:
        pointers = log_sums + row.to(tl.int64) * groups.group_count + indices
        tl.store(pointers, maxima + tl.log(totals), indices < groups.group_count)
    if epilogue.mean is not None:
        store_tile(epilogue.mean, row, units, apply_clamp(probabilities, epilogue, row, units))
    if epilogue.sample is not None:
        row_key = derive_row_keys(epilogue, key_mask, row, get_row_count(source))
        uniforms = draw_uniform(row_key, starts if groups.is_pooled else indices)
        is_below = is_member & (tl.cumsum(probabilities, axis=1) <= uniforms)
        selected = tl.sum(is_below.to(tl.int32), axis=1, keep_dims=True)
        if not groups.is_pooled:  # rounding error must not select past the last possible category
            last_possible = tl.max(tl.where(weights > 0, categories, 0), axis=1, keep_dims=True)
            selected = tl.minimum(selected, last_possible)
        samples = (categories == selected).to(tl.float32)
        store_tile(epilogue.sample, row, units, apply_clamp(samples, epilogue, row, units))
