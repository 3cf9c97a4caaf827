"""The work of one program, by shape. Tuning at run time would make the rounding irreproducible.

The rules follow timings of single kernels on an H200, except for `Tiling.is_swapped`.
"""

from functools import cache
from typing import NamedTuple

from .launch import ceil_div, round_up_to_power_of_two

MULTIPROCESSOR_COUNT = 132


class Tiling(NamedTuple):
    """One program of a matmul, in which `split_count` warps each sum `depth` terms per iteration.

    Attributes
    ----------
    prefers_descriptors : bool
        Load through the tensor memory accelerator, if the GPU and the alignment allow it.
    is_swapped : bool
        Compute the transposed tile. In TF32, only the left operand may have either layout.
    """

    height: int
    width: int
    depth: int
    split_count: int
    warp_count: int
    stage_count: int
    prefers_descriptors: bool = False
    is_swapped: bool = False

    @property
    def max_register_count(self) -> int | None:
        """Per thread. With two programs on a multiprocessor, one hides the other's epilogue."""
        return 128 if self.warp_count == 8 and self.height * self.width == 128 * 128 else None


class UpdateTiling(NamedTuple):
    """One program of an optimizer step on a weight matrix."""

    height: int
    width: int
    max_depth: int
    warp_count: int
    stage_count: int


@cache
def choose_tiling(
    row_count: int, unit_count: int, input_count: int, precision: str, is_transposed: bool
) -> Tiling:
    """Choose the smallest tiles that leave one program for each multiprocessor."""

    def is_one_wave(height: int, width: int) -> bool:
        return ceil_div(row_count, height) * ceil_div(unit_count, width) <= MULTIPROCESSOR_COUNT

    max_depth = max(round_up_to_power_of_two(input_count), 16)
    if is_one_wave(16, 16):
        width = 8 if is_transposed and is_one_wave(16, 8) else 16
        if max_depth <= 64:
            return Tiling(16, 16, max_depth, 1, 1, 1)
        if precision == "tf32" and max_depth <= 1024:
            return Tiling(16, width, max_depth // 8, 8, 8, 1)
        return Tiling(16, width, min(max_depth // 4, 64), 4, 4, 5)
    if precision == "float32":
        return Tiling(32, 32, 32, 4, 4, 3) if is_one_wave(32, 64) else Tiling(64, 64, 32, 1, 4, 4)

    is_swapped = precision == "tf32" and not is_transposed
    for side, depth, stage_count in ((16, 128, 5), (32, 64, 7), (64, 64, 5)):
        height, width = (side, 64) if is_swapped else (64, side)
        if is_one_wave(height, width):
            return Tiling(height, width, min(depth, max_depth), 1, 4, stage_count, True, is_swapped)
    depth = 64 if precision == "float16" else 32
    return Tiling(128, 128, min(depth, max_depth), 1, 8, 3, True, is_swapped)


@cache
def choose_update_tiling(row_count: int, weight_count: int) -> UpdateTiling:
    """With 64 lines, TF32 would select instructions that need transposed copies of the factors."""
    return UpdateTiling(32, 64, 32, 4, 3)
