"""A sequential Gibbs scan over binary units with lateral connections, one program per row."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..types import Epilogue
from .activations import apply_activation
from .epilogue import (
    EpilogueArgs,
    apply_bias_and_temperature,
    apply_clamp,
    apply_noise,
    derive_row_keys,
    parse_epilogue,
)
from .launch import wait_for_previous_kernel
from .row_kernels import launch_by_row
from .views import MatrixView, get_column_count, get_row_count, load_tile, store_tile, view_matrix


def sample_sequentially(
    weights: torch.Tensor,
    preactivations: torch.Tensor,
    states: torch.Tensor,
    epilogue: Epilogue,
    **keywords: Any,
) -> None:
    """See `PackedMatrix.sample_sequentially`."""
    shape = (len(states), len(weights))
    launch_by_row(
        lateral_gibbs_kernel,
        view_matrix(states, "states", *shape),
        view_matrix(preactivations, "preactivations", *shape),
        view_matrix(weights, "weights", len(weights), len(weights)),
        *parse_epilogue(states.device, *shape, epilogue, **keywords),
        max_chunk_size=len(weights),
    )


@triton.jit(do_not_specialize=["key_mask"])
def lateral_gibbs_kernel(
    initial_states: MatrixView,
    source: MatrixView,
    weights: MatrixView,
    epilogue: EpilogueArgs,
    key_mask: tl.int64,
    CHUNK_SIZE: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    units = tl.arange(0, CHUNK_SIZE)
    wait_for_previous_kernel(IS_DEPENDENT)
    states = apply_clamp(load_tile(initial_states, row, units), epilogue, row, units)
    inputs = load_tile(source, row, units)
    means = tl.zeros((CHUNK_SIZE,), tl.float32)
    if epilogue.noise != "none":
        row_key = derive_row_keys(epilogue, key_mask, row, get_row_count(source))

    for index in range(get_column_count(source)):
        unit = tl.full((), index, tl.int32)
        is_unit = units == unit
        # The weights are symmetric with a zero diagonal, so row `unit` holds its incoming ones.
        value = tl.sum(tl.where(is_unit, inputs, load_tile(weights, unit, units) * states))
        value = apply_bias_and_temperature(value, epilogue, row, unit)
        mean = apply_activation(value, epilogue.activation)
        state = mean
        if epilogue.noise != "none":
            state = apply_noise(value, mean, epilogue, row_key, unit)
        means = tl.where(is_unit, mean, means)
        states = tl.where(is_unit, apply_clamp(state, epilogue, row, unit), states)

    if epilogue.mean is not None:
        store_tile(epilogue.mean, row, units, apply_clamp(means, epilogue, row, units))
    if epilogue.sample is not None:
        store_tile(epilogue.sample, row, units, states)
