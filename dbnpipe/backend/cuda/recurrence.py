"""Recurrent layers. One program takes a group of sequences through all their steps.

The arrays have the layouts of `kernels/recurrent/cells.pxd`.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ..types import IndexArray
from .activations import apply_activation, apply_derivative, sigmoid
from .launch import ceil_div, launch_kernel, wait_for_previous_kernel
from .matmul import load_weights, multiply_tiles
from .matrix import CudaMatrix
from .views import (
    MatrixView,
    allocate_padded,
    get_column_count,
    get_row_count,
    locate_tile,
    store_tile,
    upload_array,
    view_matrix,
    view_optional_matrix,
)

GROUP_SIZE = tl.constexpr(16)  # sequences
TILE_WIDTH = tl.constexpr(128)
TILE_DEPTH = tl.constexpr(32)


class RecurrenceArgs(NamedTuple):
    """The arguments that both passes share. In the backward pass, the states are their deltas."""

    cell: tl.constexpr
    precision: tl.constexpr
    is_reversed: tl.constexpr
    layout: torch.Tensor  # the start and the length of each sequence
    weights: MatrixView
    states: MatrixView
    products: MatrixView  # scratch, with the gates of each sequence
    outputs: MatrixView
    factors: MatrixView | None


def recurrence_forward(
    weights: CudaMatrix,
    cell: str,
    starts: IndexArray,
    lengths: IndexArray,
    is_reversed: bool,
    projections: torch.Tensor,
    projection_indices: IndexArray | None,
    *,
    states: torch.Tensor,
    outputs: torch.Tensor,
    previous_outputs: torch.Tensor | None = None,
    factors: torch.Tensor | None = None,
) -> None:
    """See `SequenceKernels.recurrence_forward`."""
    if projection_indices is not None:
        projections = projections[upload_array(projection_indices, projections.device)]
    launch_kernel(
        recurrence_forward_kernel,
        ceil_div(len(lengths), GROUP_SIZE.value) if len(outputs) else 0,
        _create_arguments(weights, cell, starts, lengths, is_reversed, states, outputs, factors),
        view_matrix(projections, "projections", len(outputs), weights.shape[1]),
        view_optional_matrix(previous_outputs, "previous_outputs", *outputs.shape),
        num_warps=8,
    )


def recurrence_backward(
    weights: CudaMatrix,
    cell: str,
    starts: IndexArray,
    lengths: IndexArray,
    is_reversed: bool,
    output_deltas: torch.Tensor,
    *,
    state_deltas: torch.Tensor,
    factors: torch.Tensor,
) -> None:
    """See `SequenceKernels.recurrence_backward`."""
    arguments = _create_arguments(
        weights, cell, starts, lengths, is_reversed, state_deltas, output_deltas, factors
    )
    program_count = ceil_div(len(lengths), GROUP_SIZE.value) if len(output_deltas) else 0
    launch_kernel(recurrence_backward_kernel, program_count, arguments, num_warps=8)


def _create_arguments(
    weights: CudaMatrix,
    cell: str,
    starts: IndexArray,
    lengths: IndexArray,
    is_reversed: bool,
    states: torch.Tensor,
    outputs: torch.Tensor,
    factors: torch.Tensor | None,
) -> RecurrenceArgs:
    unit_count, gate_width = weights.shape
    products = allocate_padded(len(lengths), gate_width, states.device)[:, :gate_width]
    return RecurrenceArgs(
        cell=tl.constexpr(cell),
        precision=tl.constexpr(weights.precision),
        is_reversed=tl.constexpr(is_reversed),
        layout=upload_array(np.column_stack([starts, lengths]), states.device),
        weights=view_matrix(weights.storage, "weights"),
        states=view_matrix(states, "states", len(lengths)),
        products=view_matrix(products, "products"),
        outputs=view_matrix(outputs, "outputs", column_count=unit_count),
        factors=None if factors is None else view_matrix(factors, "factors", len(outputs)),
    )


@triton.jit
def load_group(args: RecurrenceArgs) -> tl.tuple:
    """Return the indices, the starts and the lengths of this program's sequences, as columns."""
    sequences = tl.program_id(0) * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[:, None]
    is_sequence = sequences < get_row_count(args.states)
    starts = tl.load(args.layout + 2 * sequences, is_sequence, 0).to(tl.int32)
    lengths = tl.load(args.layout + 2 * sequences + 1, is_sequence, 0).to(tl.int32)
    return sequences, starts, lengths


@triton.jit
def locate_step(args: RecurrenceArgs, group: tl.tuple, time: tl.tensor) -> tl.tuple:
    """Return the rows of the sequences and of their steps: out of bounds for those that ended."""
    sequences, starts, lengths = group
    steps = starts + (lengths - 1 - time if args.is_reversed else time)
    return (
        tl.where(time < lengths, sequences, get_row_count(args.states)),
        tl.where(time < lengths, steps, get_row_count(args.outputs)),
    )


@triton.jit
def load_part(view: MatrixView, rows: tl.tensor, units: tl.tuple, PART: tl.constexpr) -> tl.tensor:
    """Load from one of a row's parts. `units` has the indices within a part, and its length."""
    indices, count = units
    pointers, mask = locate_tile(view, rows, PART * count + indices)
    return tl.load(pointers, mask & (indices < count), 0.0)


@triton.jit
def store_part(
    view: MatrixView, rows: tl.tensor, units: tl.tuple, PART: tl.constexpr, values: tl.tensor
) -> None:
    indices, count = units
    pointers, mask = locate_tile(view, rows, PART * count + indices)
    tl.store(pointers, values, mask & (indices < count))


@triton.jit
def multiply_group(
    args: RecurrenceArgs,
    sequences: tl.tensor,
    x: MatrixView,
    out: MatrixView,
    IS_TRANSPOSED: tl.constexpr,
) -> None:
    """Multiply the first columns of `x` by the weights or by their transpose."""
    unit_count = get_column_count(args.outputs)
    gate_width = get_column_count(args.products)
    input_count = gate_width if IS_TRANSPOSED else unit_count
    output_count = unit_count if IS_TRANSPOSED else gate_width
    tl.debug_barrier()  # each thread reads what others wrote
    for first_output in range(0, output_count, TILE_WIDTH):
        outputs = first_output + tl.arange(0, TILE_WIDTH)[None, :]
        sums = tl.zeros((GROUP_SIZE, TILE_WIDTH), tl.float32)
        for first_input in range(0, input_count, TILE_DEPTH):
            inputs = first_input + tl.arange(0, TILE_DEPTH)
            left = load_part(x, sequences, (inputs[None, :], input_count), 0)
            right = load_weights(args.weights, inputs[:, None], outputs, IS_TRANSPOSED)
            sums = multiply_tiles(left, right, sums, args.precision)
        store_part(out, sequences, (outputs, output_count), 0, sums)
    tl.debug_barrier()


@triton.jit
def load_gate(
    args: RecurrenceArgs,
    projections: MatrixView,
    rows: tl.tuple,
    units: tl.tuple,
    GATE: tl.constexpr,
) -> tl.tensor:
    sequences, steps = rows
    products = load_part(args.products, sequences, units, GATE)
    return products + load_part(projections, steps, units, GATE)


@triton.jit
def lstm_forward(
    args: RecurrenceArgs, projections: MatrixView, rows: tl.tuple, units: tl.tuple
) -> tl.tensor:
    """Update the cells, store any factors, and return the outputs."""
    sequences, steps = rows
    input_gates = sigmoid(load_gate(args, projections, rows, units, 0))
    forget_gates = sigmoid(load_gate(args, projections, rows, units, 1))
    candidates = apply_activation(load_gate(args, projections, rows, units, 2), "tanh")
    output_gates = sigmoid(load_gate(args, projections, rows, units, 3))
    previous_cells = load_part(args.states, sequences, units, 1)
    cells = forget_gates * previous_cells + input_gates * candidates
    cell_tanh = apply_activation(cells, "tanh")
    store_part(args.states, sequences, units, 1, cells)
    if args.factors is not None:
        factors = (
            apply_derivative(candidates, input_gates, "sigmoid"),
            apply_derivative(previous_cells, forget_gates, "sigmoid"),
            apply_derivative(input_gates, candidates, "tanh"),
            apply_derivative(cell_tanh, output_gates, "sigmoid"),
            apply_derivative(output_gates, cell_tanh, "tanh"),
            forget_gates,
        )
        for part in tl.static_range(6):
            store_part(args.factors, steps, units, part, factors[part])
    return output_gates * cell_tanh


@triton.jit
def recurrence_forward_kernel(
    args: RecurrenceArgs,
    projections: MatrixView,
    previous_outputs: MatrixView | None,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    wait_for_previous_kernel(IS_DEPENDENT)
    group = load_group(args)
    unit_count = get_column_count(args.outputs)
    for time in range(tl.max(group[2])):
        sequences, steps = locate_step(args, group, time)
        multiply_group(args, sequences, args.states, args.products, False)
        for first_unit in range(0, unit_count, TILE_WIDTH):
            indices = first_unit + tl.arange(0, TILE_WIDTH)[None, :]
            units = (indices, unit_count)
            if previous_outputs is not None:
                previous = load_part(args.states, sequences, units, 0)
                store_tile(previous_outputs, steps, indices, previous)
                tl.debug_barrier()  # another thread may overwrite these states
            if args.cell == "lstm":
                outputs = lstm_forward(args, projections, (sequences, steps), units)
            else:
                gates = load_gate(args, projections, (sequences, steps), units, 0)
                outputs = apply_activation(gates, args.cell)
                if args.factors is not None:
                    derivatives = apply_derivative(tl.zeros_like(gates) + 1, outputs, args.cell)
                    store_tile(args.factors, steps, indices, derivatives)
            store_part(args.states, sequences, units, 0, outputs)
            store_tile(args.outputs, steps, indices, outputs)


@triton.jit
def store_deltas(
    args: RecurrenceArgs, rows: tl.tuple, units: tl.tuple, GATE: tl.constexpr, upstream: tl.tensor
) -> None:
    sequences, steps = rows
    deltas = upstream * load_part(args.factors, steps, units, GATE)
    store_part(args.factors, steps, units, GATE, deltas)
    store_part(args.products, sequences, units, GATE, deltas)


@triton.jit
def recurrence_backward_kernel(args: RecurrenceArgs, IS_DEPENDENT: tl.constexpr) -> None:
    wait_for_previous_kernel(IS_DEPENDENT)
    group = load_group(args)
    unit_count = get_column_count(args.outputs)
    max_length = tl.max(group[2])
    for iteration in range(max_length):
        sequences, steps = locate_step(args, group, max_length - 1 - iteration)
        for first_unit in range(0, unit_count, TILE_WIDTH):
            units = (first_unit + tl.arange(0, TILE_WIDTH)[None, :], unit_count)
            output_deltas = load_part(args.outputs, steps, units, 0)
            output_deltas += load_part(args.states, sequences, units, 0)
            if args.cell == "lstm":
                cell_deltas = output_deltas * load_part(args.factors, steps, units, 4)
                cell_deltas += load_part(args.states, sequences, units, 1)
                for gate in tl.static_range(3):
                    store_deltas(args, (sequences, steps), units, gate, cell_deltas)
                store_deltas(args, (sequences, steps), units, 3, output_deltas)
                forget_gates = load_part(args.factors, steps, units, 5)
                store_part(args.states, sequences, units, 1, cell_deltas * forget_gates)
            else:
                store_deltas(args, (sequences, steps), units, 0, output_deltas)
        multiply_group(args, sequences, args.products, args.states, True)
