"""The matrix multiplication with a fused epilogue."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from . import launch
from .epilogue import EpilogueArgs, apply_tile_epilogue, load_epilogue_inputs
from .launch import ceil_div, launch_kernel, wait_before_exit, wait_for_inputs, wait_for_weights
from .overlap import Accesses
from .tiling import Tiling, choose_tiling
from .views import VECTOR_BYTES, MatrixView, get_row_count, get_tile_indices, load_operand


def launch_matmul(
    x: MatrixView,
    weights: MatrixView,
    is_transposed: bool,
    unit_count: int,
    precision: str,
    epilogue: EpilogueArgs,
    key_mask: int,
) -> None:
    """Multiply `x` by `weights` or its transpose, and apply `epilogue`. See `multiply_tiles`."""
    tiling = choose_tiling(x.row_count, unit_count, x.column_count, precision, is_transposed)
    tiling = _fit_shared_memory(tiling, x, weights)
    iteration_count = ceil_div(x.column_count, tiling.depth * tiling.split_count)
    x_descriptor = weight_descriptor = None
    if tiling.prefers_descriptors and launch.supports_descriptors() and _is_aligned(x):
        x_descriptor = TensorDescriptor.from_tensor(x.pointer, [tiling.height, tiling.depth])
        block_shape = [tiling.width, tiling.depth][:: 1 if is_transposed else -1]
        weight_descriptor = TensorDescriptor.from_tensor(weights.pointer, block_shape)
    launch_kernel(
        matmul_kernel,
        ceil_div(x.row_count, tiling.height) * ceil_div(unit_count, tiling.width),
        x,
        weights,
        x_descriptor,
        weight_descriptor,
        epilogue,
        key_mask,
        unit_count,
        iteration_count,
        accesses=Accesses(weights, (x, epilogue), epilogue.outputs),
        IS_TRANSPOSED=is_transposed,
        IS_SWAPPED=tiling.is_swapped,
        IS_SINGLE_ITERATION=iteration_count == 1 and x_descriptor is None,
        PRECISION=precision,
        HEIGHT=tiling.height,
        WIDTH=tiling.width,
        DEPTH=tiling.depth,
        SPLIT_COUNT=tiling.split_count,
        num_warps=tiling.warp_count,
        num_stages=tiling.stage_count,
        maxnreg=tiling.max_register_count,
    )


def _fit_shared_memory(tiling: Tiling, x: MatrixView, weights: MatrixView) -> Tiling:
    """Each pipeline stage buffers one tile of each operand, and a converted tile needs one more."""
    bytes_per_term = tiling.height * x.pointer.itemsize + tiling.width * weights.pointer.itemsize
    stage_bytes = bytes_per_term * tiling.depth * tiling.split_count
    is_converted = x.pointer.dtype != weights.pointer.dtype
    max_stage_count = (launch.get_shared_memory_bytes() - 1024) // stage_bytes - is_converted
    if max_stage_count < 1:
        return _fit_shared_memory(tiling._replace(depth=tiling.depth // 2), x, weights)
    return tiling._replace(stage_count=min(tiling.stage_count, max_stage_count))


def _is_aligned(view: MatrixView) -> bool:
    """Return whether a descriptor can address the rows."""
    tensor = view.pointer
    if tensor.ndim != 2 or not tensor.numel() or tensor.stride(1) != 1:
        return False
    row_bytes = tensor.stride(0) * tensor.itemsize
    return row_bytes > 0 and row_bytes % VECTOR_BYTES == tensor.data_ptr() % VECTOR_BYTES == 0


@triton.jit
def multiply_tiles(
    left: tl.tensor, right: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """Return ``sums + left @ right``, with float32 sums and operands rounded to `PRECISION`.

    "float32" is computed as three "tf32" products, which the tensor cores run.
    """
    if PRECISION == "float16":
        sums = tl.dot(left.to(tl.float16), right.to(tl.float16), sums)
    elif PRECISION == "tf32":
        sums = tl.dot(left.to(tl.float32), right, sums, input_precision="tf32")
    else:
        sums = tl.dot(left.to(tl.float32), right, sums, input_precision="tf32x3")
    return sums


@triton.jit
def load_weights(
    weights: MatrixView, inputs: tl.tensor, units: tl.tensor, IS_TRANSPOSED: tl.constexpr
) -> tl.tensor:
    if IS_TRANSPOSED:
        tile = load_operand(weights, units, inputs)
    else:
        tile = load_operand(weights, inputs, units)
    return tile


@triton.jit(do_not_specialize=["key_mask", "unit_count", "iteration_count", "readiness"])
def matmul_kernel(
    x: MatrixView,
    weights: MatrixView,
    x_descriptor: tl.tensor_descriptor,
    weight_descriptor: tl.tensor_descriptor,
    epilogue: EpilogueArgs,
    key_mask: tl.int64,
    unit_count: tl.tensor,
    iteration_count: tl.tensor,
    readiness: tl.tensor,
    IS_TRANSPOSED: tl.constexpr,
    IS_SWAPPED: tl.constexpr,
    IS_SINGLE_ITERATION: tl.constexpr,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_COUNT: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    rows, units = get_tile_indices(tl.program_id(0), unit_count, HEIGHT, WIDTH)
    first_row = tl.program_id(0) // tl.cdiv(unit_count, WIDTH) * HEIGHT
    first_unit = tl.program_id(0) % tl.cdiv(unit_count, WIDTH) * WIDTH
    inputs = tl.arange(0, DEPTH)
    if SPLIT_COUNT == 1:
        sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
        x_rows = rows
        x_inputs = inputs[None, :]
        weight_inputs = inputs[:, None]
        weight_units = units
    else:
        # A small tile has work for only one warp, so the sum is split along a batch dimension.
        sums = tl.zeros((SPLIT_COUNT, HEIGHT, WIDTH), tl.float32)
        offsets = tl.arange(0, SPLIT_COUNT)[:, None, None] * DEPTH
        x_rows = rows[None, :, :]
        x_inputs = offsets + inputs[None, None, :]
        weight_inputs = offsets + inputs[None, :, None]
        weight_units = units[None, :, :]

    if IS_SINGLE_ITERATION:
        wait_for_weights(readiness, IS_DEPENDENT)
        all_weights = load_weights(weights, weight_inputs, weight_units, IS_TRANSPOSED)
    wait_for_inputs(readiness, IS_DEPENDENT)
    # A small tile hides the latency of these loads, but a large one has no registers to spare.
    IS_SMALL: tl.constexpr = HEIGHT * WIDTH <= 4096
    if IS_SMALL:
        epilogue_inputs = load_epilogue_inputs(epilogue, key_mask, rows, units, get_row_count(x))
    if IS_SINGLE_ITERATION:
        sums = multiply_tiles(load_operand(x, x_rows, x_inputs), all_weights, sums, PRECISION)
    else:
        if IS_SWAPPED:
            sums = sums.T
        for iteration in range(iteration_count):
            start = iteration * (DEPTH * SPLIT_COUNT)
            if x_descriptor is None:
                x_tile = load_operand(x, x_rows, start + x_inputs)
                tile = load_weights(weights, start + weight_inputs, weight_units, IS_TRANSPOSED)
            else:
                x_tile = x_descriptor.load([first_row, start])
                if IS_TRANSPOSED:
                    tile = weight_descriptor.load([first_unit, start]).T
                else:
                    tile = weight_descriptor.load([start, first_unit])
            if IS_SWAPPED:  # the addition moves the operand to registers, which transposes it
                sums = multiply_tiles(tile.T + 0.0, x_tile.to(tl.float32).T, sums, PRECISION)
            else:
                sums = multiply_tiles(x_tile, tile, sums, PRECISION)
        if IS_SWAPPED:
            sums = sums.T
    products = sums if SPLIT_COUNT == 1 else tl.sum(sums, axis=0)
    if not IS_SMALL:
        epilogue_inputs = load_epilogue_inputs(epilogue, key_mask, rows, units, get_row_count(x))
    apply_tile_epilogue(products, epilogue, epilogue_inputs, rows, units)
    wait_before_exit(readiness, IS_DEPENDENT)
