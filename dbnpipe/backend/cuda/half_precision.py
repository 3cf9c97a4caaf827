"""Float16 operands for Gibbs sweeps of discrete units.

Discrete states are exact in float16, and weights keep as many significant bits as in TF32, at twice
its speed.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..types import IDENTITY, Epilogue
from .epilogue import parse_epilogue
from .launch import ceil_div, launch_kernel, wait_before_exit, wait_for_inputs
from .matmul import launch_matmul
from .matrix import CudaMatrix, TransposedMatrix
from .overlap import Accesses
from .recording import get_active_recording
from .views import (
    ROW_ALIGNMENT,
    MatrixView,
    get_column_count,
    get_tile_indices,
    load_tile,
    store_tile,
    view_matrix,
)

MAX_FLOAT16_WEIGHT = 16  # its rounding error is below 0.004
TILE_SIDE = tl.constexpr(64)


class DiscreteMatmul:
    """The `IncrementalMatmul` of the CUDA back end. Each unit's weights are one row of its copy."""

    def __init__(self, weights: CudaMatrix | TransposedMatrix) -> None:
        self.shape = weights.shape
        is_transposed = isinstance(weights, TransposedMatrix)
        storage = (weights.source if isinstance(weights, TransposedMatrix) else weights).storage
        source = view_matrix(storage, "weights")
        copy = _create_half_matrix(*self.shape[::-1], storage.device, source, not is_transposed)
        self.weights = view_matrix(copy, "weights")

    def matmul(self, x: torch.Tensor, epilogue: Epilogue = IDENTITY, **keywords: Any) -> None:
        input_count, unit_count = self.shape
        x_view = view_matrix(x, "x", column_count=input_count)
        if x.dtype == torch.float16:  # from `allocate_discrete_states`, whose padding is zero
            x_view = view_matrix(x.as_strided((len(x), x.stride(0)), x.stride()), "x")
        arguments = parse_epilogue(x.device, len(x), unit_count, epilogue, **keywords)
        launch_matmul(x_view, self.weights, True, unit_count, "float16", *arguments)


def create_discrete_matmul(weights: Any, row_count: int) -> Any:
    """See `Backend.create_incremental_matmul`.

    Outside training, large weights are not rounded: a large bias may cancel most of their sum.
    """
    is_training = weights.precision != "float32" or get_active_recording()
    if is_training or weights.values.abs().max() <= MAX_FLOAT16_WEIGHT:
        return DiscreteMatmul(weights)
    return weights


def allocate_discrete_states(device: torch.device, row_count: int, unit_count: int) -> torch.Tensor:
    """See `Backend.allocate_discrete_states`."""
    return _create_half_matrix(row_count, unit_count, device, None, False)[:, :unit_count]


def _create_half_matrix(
    row_count: int,
    column_count: int,
    device: torch.device,
    source: MatrixView | None,
    transposes: bool,
) -> torch.Tensor:
    """Return `source`, its transpose or zeros, with padded rows. PyTorch would not overlap it."""
    padded_count = ceil_div(column_count, ROW_ALIGNMENT) * ROW_ALIGNMENT
    tensor = torch.empty((row_count, padded_count), dtype=torch.float16, device=device)
    launch_kernel(
        conversion_kernel,
        ceil_div(row_count, TILE_SIDE.value) * ceil_div(padded_count, TILE_SIDE.value),
        source,
        view_matrix(tensor, "out"),
        accesses=Accesses((), source, tensor),
        TRANSPOSES=transposes,
    )
    return tensor


@triton.jit(do_not_specialize=["readiness"])
def conversion_kernel(
    source: MatrixView | None,
    out: MatrixView,
    readiness: tl.tensor,
    TRANSPOSES: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    rows, columns = get_tile_indices(tl.program_id(0), get_column_count(out), TILE_SIDE, TILE_SIDE)
    wait_for_inputs(readiness, IS_DEPENDENT)
    if source is None:
        tile = tl.zeros((TILE_SIDE, TILE_SIDE), tl.float32)
    elif TRANSPOSES:
        tile = load_tile(source, columns, rows)
    else:
        tile = load_tile(source, rows, columns)
    store_tile(out, rows, columns, tile)
    wait_before_exit(readiness, IS_DEPENDENT)
