"""The forward pass and the gradient of an embedding table. See `EmbeddingLayout`."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ..types import CsrBatch, EmbeddingFactors, EmbeddingKind, EmbeddingLayout, GradientFactors
from .indexed_rows import multiply_transposed_csr
from .launch import ceil_div, launch_kernel, wait_for_previous_kernel
from .matrix import CudaMatrix
from .views import MatrixView, get_column_count, get_row_count, load_tile, store_tile, view_matrix

ROWS_PER_TILE = tl.constexpr(64)
MAX_EMBEDDING_SIZE = tl.constexpr(16)
LINEAR = tl.constexpr(EmbeddingKind.LINEAR.value)
SPLINE = tl.constexpr(EmbeddingKind.SPLINE.value)


class RowGradient(NamedTuple):
    """The gradient of a table, of which a step updates only the rows where `is_selected` is 1."""

    values: CudaMatrix
    is_selected: torch.Tensor  # float32, of shape (table_row_count, 1)


class EmbeddingArgs(NamedTuple):
    """The arguments that both kernels share."""

    table: MatrixView  # or its gradient
    inputs: torch.Tensor
    x: MatrixView
    outputs: MatrixView  # or their deltas
    gain: float
    level_decay: float


def embed_rows(
    table: CudaMatrix, layout: EmbeddingLayout, x: torch.Tensor, out: torch.Tensor
) -> None:
    """See `Backend.embed_rows`."""
    group_count = out.shape[1] // table.shape[1]
    arguments = _create_arguments(table, layout, x, out, 1.0)
    launch_kernel(embedding_kernel, ceil_div(len(x), ROWS_PER_TILE.value) * group_count, arguments)


def compute_table_gradient(table: CudaMatrix, factors: EmbeddingFactors) -> RowGradient:
    """Sum each table row's gradient in one program, which needs no atomic additions."""
    layout, x, deltas, scale = factors
    backend = table.backend
    gradient = _create_zeroed_gradient(table)
    _, _, first_rows, row_counts = layout.inputs.T
    columns = np.arange(len(row_counts)).repeat(row_counts)
    indices = np.arange(len(columns)) - (row_counts.cumsum() - row_counts)[columns]
    launch_kernel(
        embedding_gradient_kernel,
        len(columns),
        _create_arguments(gradient.values, layout, x, deltas, scale),
        backend.get_constant(np.column_stack([columns, first_rows[columns] + indices])),
        gradient.is_selected,
    )
    return gradient


def compute_csr_gradient(table: CudaMatrix, factors: GradientFactors) -> RowGradient:
    """Sum the gradient of a product with a `CsrBatch`, whose `update_intervals` must be 1."""
    x, deltas, scale = factors
    assert isinstance(x, CsrBatch) and x.update_intervals is not None
    if (x.update_intervals[x.indices] != 1).any():
        raise ValueError("update_intervals must be 1 on a GPU")
    gradient = _create_zeroed_gradient(table)
    multiply_transposed_csr(x, deltas * float(scale), gradient.values.values)
    gradient.is_selected.index_fill_(0, table.backend.to_device(x.indices), 1)
    return gradient


def _create_zeroed_gradient(table: CudaMatrix) -> RowGradient:
    backend = table.backend
    return RowGradient(backend.zeros_like(table), backend.xp.zeros((table.shape[0], 1), np.float32))


def _create_arguments(
    table: CudaMatrix, layout: EmbeddingLayout, x: torch.Tensor, outputs: torch.Tensor, scale: float
) -> EmbeddingArgs:
    if table.shape[1] > MAX_EMBEDDING_SIZE.value:
        raise ValueError(f"table must be a matrix of at most {MAX_EMBEDDING_SIZE.value} columns")
    return EmbeddingArgs(
        table=view_matrix(table.values, "table"),
        inputs=table.backend.get_constant(layout.inputs),
        x=view_matrix(x, "x", column_count=len(layout.inputs)),
        outputs=view_matrix(outputs, "outputs", len(x)),
        gain=float(scale * layout.gain),
        level_decay=float(layout.level_decay),
    )


@triton.jit
def load_input(inputs: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Return the kind, the group, the first table row and the row count of an input."""
    fields = inputs + 4 * column
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def compute_positions(values: tl.tensor, knot_count: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.where(values > 0, values, 0.0), 1.0) * (knot_count - 1)


@triton.jit
def compute_basis(
    values: tl.tensor, indices: tl.tensor, kind: tl.tensor, row_count: tl.tensor, decay: tl.tensor
) -> tl.tensor:
    """Return the factor of an input's table rows `indices` in the embedding of its `values`."""
    interval_count = tl.maximum(row_count - 1, 1)
    half_widths = tl.where(indices == 0, interval_count, indices & -indices).to(tl.float32)
    levels = tl.log2(interval_count / half_widths)
    distances = tl.abs(compute_positions(values, row_count) - indices) / half_widths
    spline = tl.maximum(1 - distances, 0.0) * tl.exp2(levels * tl.log2(decay))
    lookup = tl.where((tl.floor(values) == indices) & (indices < row_count), 1.0, 0.0)
    return tl.where(kind == LINEAR, values, tl.where(kind == SPLINE, spline, lookup))


@triton.jit
def load_terms(
    args: EmbeddingArgs, column: tl.tensor, values: tl.tensor, indices: tl.tensor
) -> tl.tensor:
    """Return the contributions of the input's table rows `indices`, one per row of `values`."""
    kind, _, first_row, row_count = load_input(args.inputs, column)
    rows = load_tile(args.table, first_row + indices, tl.arange(0, MAX_EMBEDDING_SIZE)[None, :])
    return rows * compute_basis(values, indices, kind, row_count, args.level_decay)


@triton.jit
def embedding_kernel(args: EmbeddingArgs, IS_DEPENDENT: tl.constexpr) -> None:
    size = get_column_count(args.table)
    group_count = get_column_count(args.outputs) // size
    own_group = tl.program_id(0) % group_count
    rows = tl.program_id(0) // group_count * ROWS_PER_TILE + tl.arange(0, ROWS_PER_TILE)[:, None]
    wait_for_previous_kernel(IS_DEPENDENT)
    sums = tl.zeros((ROWS_PER_TILE, MAX_EMBEDDING_SIZE), tl.float32)
    for column in range(get_column_count(args.x)):
        kind, group, _, row_count = load_input(args.inputs, column)
        if group == own_group:
            values = load_tile(args.x, rows, column + tl.zeros_like(rows))
            is_code = (kind != LINEAR) & (kind != SPLINE) & (values >= 0) & (values < row_count)
            indices = tl.where(is_code, values, 0.0).to(tl.int64)
            sums += load_terms(args, column, values, indices)
            # A spline adds its last knot, and then one knot of each level.
            last_index = row_count - 1
            half_width = tl.where(kind == SPLINE, last_index, 0)
            positions = tl.minimum(
                compute_positions(values, row_count).to(tl.int64), last_index - 1
            )
            while half_width > 0:
                knots = positions // (2 * half_width) * (2 * half_width) + half_width
                sums += load_terms(args, column, values, knots)
                half_width //= 2
    lanes = tl.arange(0, MAX_EMBEDDING_SIZE)[None, :]
    columns = tl.where(lanes < size, own_group * size + lanes, get_column_count(args.outputs))
    store_tile(args.outputs, rows, columns, args.gain * sums)


@triton.jit
def embedding_gradient_kernel(
    args: EmbeddingArgs, programs: tl.tensor, is_selected: tl.tensor, IS_DEPENDENT: tl.constexpr
) -> None:
    """`programs` has the input and the table row of each program."""
    wait_for_previous_kernel(IS_DEPENDENT)
    column = tl.load(programs + 2 * tl.program_id(0))
    table_row = tl.load(programs + 2 * tl.program_id(0) + 1)
    kind, group, first_row, row_count = load_input(args.inputs, column)
    size = get_column_count(args.table)
    lanes = tl.arange(0, MAX_EMBEDDING_SIZE)[None, :]
    columns = tl.where(lanes < size, group * size + lanes, get_column_count(args.outputs))
    sums = tl.zeros((ROWS_PER_TILE, MAX_EMBEDDING_SIZE), tl.float32)
    counts = tl.zeros((ROWS_PER_TILE, 1), tl.float32)
    for start in range(0, get_row_count(args.x), ROWS_PER_TILE):
        rows = start + tl.arange(0, ROWS_PER_TILE)[:, None]
        values = load_tile(args.x, rows, column + tl.zeros_like(rows))
        indices = table_row - first_row + tl.zeros_like(rows)
        factors = compute_basis(values, indices, kind, row_count, args.level_decay)
        factors = tl.where(rows < get_row_count(args.x), factors, 0.0)
        sums += factors * load_tile(args.outputs, rows, columns)
        counts += factors
    table_rows = table_row + tl.zeros_like(lanes)
    store_tile(args.table, table_rows, lanes, args.gain * tl.sum(sums, axis=0, keep_dims=True))
    is_updated = (kind == LINEAR) | (kind == SPLINE) | (tl.sum(counts) > 0)
    tl.store(is_selected + table_row, is_updated.to(tl.float32))
