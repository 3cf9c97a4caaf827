"""Reductions over the units of each row: log partition functions and losses."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..types import Epilogue
from .activations import apply_activation, apply_derivative, marginalize_units, softplus
from .epilogue import (
    EpilogueArgs,
    apply_bias_and_temperature,
    parse_epilogue,
)
from .launch import (
    ceil_div,
    launch_kernel,
    round_up_to_power_of_two,
    wait_before_exit,
    wait_for_inputs,
    wait_for_previous_kernel,
)
from .overlap import Accesses
from .views import (
    MatrixView,
    check_vector,
    get_column_count,
    get_row_count,
    load_tile,
    store_tile,
    view_matrix,
)

MAX_CHUNK_SIZE = 1024
UNITS_PER_WARP = 256
MIN_PROGRAM_COUNT = 1024  # before a program takes several rows


def compute_log_partition(
    preactivations: torch.Tensor, epilogue: Epilogue, **keywords: Any
) -> torch.Tensor:
    """See `Backend.compute_log_partition`."""
    view = view_matrix(preactivations, "preactivations")
    arguments, _ = parse_epilogue(
        preactivations.device, view.row_count, view.column_count, epilogue, **keywords
    )
    log_partitions = preactivations.new_empty(view.row_count, dtype=torch.float64)
    launch_by_row(log_partition_kernel, view, arguments, log_partitions)
    return log_partitions


def compute_reconstruction_loss(
    preactivations: torch.Tensor,
    targets: torch.Tensor,
    epilogue: Epilogue,
    *,
    squared: bool,
    deltas: torch.Tensor,
    losses: torch.Tensor | None = None,
) -> None:
    """See `Backend.compute_reconstruction_loss`."""
    view = view_matrix(preactivations, "preactivations")
    shape = (view.row_count, view.column_count)
    launch_by_row(
        reconstruction_loss_kernel,
        view,
        view_matrix(targets, "targets", *shape),
        view_matrix(deltas, "deltas", *shape),
        check_vector(losses, "losses", view.row_count),
        epilogue.activation,
        squared,
    )


def softmax_cross_entropy(
    logits: torch.Tensor,
    labels: torch.Tensor | None,
    *,
    deltas: torch.Tensor,
    losses: torch.Tensor | None = None,
) -> None:
    """See `Backend.softmax_cross_entropy`."""
    view = view_matrix(logits, "logits")
    width = round_up_to_power_of_two(view.column_count)
    height = max(min(view.row_count // MIN_PROGRAM_COUNT, MAX_CHUNK_SIZE // width), 1)
    height = round_up_to_power_of_two(height)
    launch_kernel(
        softmax_loss_kernel,
        ceil_div(view.row_count, height),
        view,
        check_vector(labels, "labels", view.row_count, torch.int64),
        view_matrix(deltas, "deltas", view.row_count, view.column_count),
        check_vector(losses, "losses", view.row_count),
        accesses=Accesses((), (logits, labels), (deltas, losses)),
        HEIGHT=height,
        WIDTH=width,
        num_warps=min(max(height * width // UNITS_PER_WARP, 1), 16),
    )


def launch_by_row(
    kernel: Any, view: MatrixView, *arguments: object, max_chunk_size: int = MAX_CHUNK_SIZE
) -> None:
    """Launch one program per row of `view`, which processes `CHUNK_SIZE` units at a time."""
    chunk_size = round_up_to_power_of_two(max(min(view.column_count, max_chunk_size), 32))
    warp_count = min(max(chunk_size // UNITS_PER_WARP, 1), 16)
    launch_kernel(
        kernel, view.row_count, view, *arguments, CHUNK_SIZE=chunk_size, num_warps=warp_count
    )


@triton.jit
def log_partition_kernel(
    source: MatrixView,
    epilogue: EpilogueArgs,
    log_partitions: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    wait_for_previous_kernel(IS_DEPENDENT)
    total = tl.zeros((), tl.float64)
    for start in range(0, get_column_count(source), CHUNK_SIZE):
        units = start + tl.arange(0, CHUNK_SIZE)
        values = load_tile(source, row, units)
        values = apply_bias_and_temperature(values, epilogue, row, units)
        terms = marginalize_units(values, epilogue.activation)
        if epilogue.clamp is not None:
            clamp = load_tile(epilogue.clamp, row, units)
            if epilogue.activation == "identity":  # a Gaussian state s has the energy s**2 / 2
                values -= clamp / 2
            terms = tl.where(clamp == clamp, clamp * values, terms)
        total += tl.sum(tl.where(units < get_column_count(source), terms, 0.0)).to(tl.float64)
    tl.store(log_partitions + row, total)


@triton.jit
def reconstruction_loss_kernel(
    source: MatrixView,
    targets: MatrixView,
    deltas: MatrixView,
    losses: tl.tensor,
    ACTIVATION: tl.constexpr,
    IS_SQUARED: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    wait_for_previous_kernel(IS_DEPENDENT)
    totals = tl.zeros((CHUNK_SIZE,), tl.float32)
    for start in range(0, get_column_count(source), CHUNK_SIZE):
        units = start + tl.arange(0, CHUNK_SIZE)
        preactivations = load_tile(source, row, units)
        target_values = load_tile(targets, row, units)
        means = apply_activation(preactivations, ACTIVATION)
        errors = means - target_values
        if IS_SQUARED:
            terms = errors * errors
            errors = apply_derivative(2 * errors, means, ACTIVATION)
        else:
            terms = softplus(preactivations) - preactivations * target_values
        totals += tl.where(units < get_column_count(source), terms, 0.0)
        store_tile(deltas, row, units, errors)
    if losses is not None:
        tl.store(losses + row, tl.sum(totals))


@triton.jit(do_not_specialize=["readiness"])
def softmax_loss_kernel(
    source: MatrixView,
    labels: tl.tensor,
    deltas: MatrixView,
    losses: tl.tensor,
    readiness: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    classes = tl.arange(0, WIDTH)[None, :]
    is_row = rows < get_row_count(source)
    wait_for_inputs(readiness, IS_DEPENDENT)
    is_label = classes == (-1 if labels is None else tl.load(labels + rows, is_row))
    logits = tl.where(
        classes < get_column_count(source), load_tile(source, rows, classes), float("-inf")
    )
    maxima = tl.max(logits, 1, keep_dims=True)
    exponentials = tl.exp(logits - maxima)
    totals = tl.sum(exponentials, 1, keep_dims=True)
    store_tile(deltas, rows, classes, exponentials / totals - is_label.to(tl.float32))
    if losses is not None:
        label_logits = tl.sum(tl.where(is_label, logits, 0.0), 1, keep_dims=True)
        tl.store(losses + rows, maxima - label_logits + tl.log(totals), is_row)
    wait_before_exit(readiness, IS_DEPENDENT)
