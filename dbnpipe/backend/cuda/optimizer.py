"""Optimizer steps. One launch multiplies the factors of several gradients and applies the rule."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import batched
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import triton
import triton.language as tl

from ..types import CsrBatch, EmbeddingFactors, GradientFactors, OptimizerStep
from . import cublas
from .activations import relu
from .embedding import RowGradient, compute_csr_gradient, compute_table_gradient
from .launch import (
    ceil_div,
    launch_kernel,
    round_up_to_power_of_two,
    wait_before_exit,
    wait_for_inputs,
    wait_for_weights,
)
from .matmul import multiply_tiles
from .matrix import CudaMatrix
from .overlap import Accesses
from .tiling import UpdateTiling, choose_update_tiling
from .views import (
    MatrixView,
    check_vector,
    get_column_count,
    get_row_count,
    get_tile_indices,
    load_per_row,
    load_tile,
    store_tile,
    view_matrix,
)

# A launch is compiled for each combination of parameters, so longer ones would rarely be shared.
PARAMETERS_PER_LAUNCH = 4
BIAS_TILE_SIZE = 4096  # deltas per iteration

type Update = tuple[tuple[Any, Any], Sequence[Any]]  # ((parameter, gradient), moments)


class StepArgs(NamedTuple):
    """An `OptimizerStep` as a kernel argument.

    The first four values change from step to step. The kernel adds the four at `pointer` to them:
    zeros for a direct call, and `OptimizerStep.variables` for a recorded one.
    """

    learning_rate: float
    l1_threshold: float
    first_correction: float  # AdamW's bias corrections
    second_correction: float
    pointer: torch.Tensor
    weight_decay: float
    momentum: float
    beta2: float
    is_rms_rule: tl.constexpr


class FactorArgs(NamedTuple):
    """A `GradientFactors` as a kernel argument."""

    inputs: MatrixView | None
    deltas: MatrixView
    scale: float
    row_scales: torch.Tensor | None
    depth: tl.constexpr  # the rows per iteration
    iteration_count: int


class UpdateJob(NamedTuple):
    """The update of one parameter, by the programs from `first_program` to `end_program`."""

    parameter: MatrixView  # one row for a bias
    moments: tuple[MatrixView, ...]
    gradient: MatrixView | None
    is_selected: MatrixView | None  # per row; None updates all rows
    factors: tuple[FactorArgs, ...]
    is_matrix: tl.constexpr
    precision: tl.constexpr
    height: tl.constexpr
    width: tl.constexpr
    first_program: int
    end_program: int


def apply_optimizer_steps(step: OptimizerStep, updates: Iterable[Update]) -> None:
    """See `Backend.apply_optimizer_steps`."""
    for group in batched(map(_store_gradient, updates), PARAMETERS_PER_LAUNCH, strict=False):
        (first_parameter, first_gradient), _ = group[0]
        row_count = _count_rows(first_gradient)
        weight_count = max(_get_tensor(parameter).numel() for (parameter, _), _ in group)
        tiling = choose_update_tiling(row_count, weight_count)
        jobs: list[UpdateJob] = []
        for (parameter, gradient), moments in group:
            first_program = jobs[-1].end_program if jobs else 0
            jobs.append(_create_job(parameter, gradient, moments, tiling, first_program))
        step_arguments = _convert_step(step, _get_tensor(first_parameter).device)
        outputs = [(job.parameter, job.moments) for job in jobs]
        weights = [outputs, [job.is_selected for job in jobs]]
        launch_kernel(
            update_kernel,
            jobs[-1].end_program,
            step_arguments,
            tuple(jobs),
            accesses=Accesses(weights, (step_arguments, jobs), outputs),
            num_warps=tiling.warp_count,
            num_stages=tiling.stage_count,
        )


def _count_rows(gradient: Any) -> int:
    """Return the most rows of any factors of `gradient`, or 0 if it is not factored."""
    if not isinstance(gradient, list):
        return 0
    return max((len(factors.deltas) for factors in gradient), default=0)


def _store_gradient(update: Update) -> Update:
    """Compute a gradient in advance if it is a table's, or if cuBLAS is faster."""
    (parameter, gradient), moments = update
    if isinstance(gradient, EmbeddingFactors):
        return (parameter, compute_table_gradient(parameter, gradient)), moments
    if isinstance(gradient, list) and isinstance(gradient[0].inputs, CsrBatch):
        return (parameter, compute_csr_gradient(parameter, *gradient)), moments
    if isinstance(parameter, CudaMatrix) and cublas.is_large_gradient(
        _count_rows(gradient), math.prod(parameter.shape), parameter.precision
    ):
        stored_gradient = torch.empty_like(parameter.storage)[:, : parameter.shape[1]]
        cublas.multiply_factors(gradient, stored_gradient)
        return (parameter, stored_gradient), moments
    return update


def _create_job(
    parameter: Any, gradient: Any, moments: Sequence[Any], tiling: UpdateTiling, first_program: int
) -> UpdateJob:
    is_matrix = isinstance(parameter, CudaMatrix)
    values = view_matrix(_get_tensor(parameter), "parameter")
    shape = (values.row_count, values.column_count)
    height, width, max_depth = tiling[:3]
    if not is_matrix:
        height = 1
        width = 32 if 32 * _count_rows(gradient) <= BIAS_TILE_SIZE else 8
        max_depth = BIAS_TILE_SIZE // width
    factors: tuple[FactorArgs, ...] = ()
    gradient_view = None
    is_selected = None
    if isinstance(gradient, RowGradient):
        is_selected = view_matrix(gradient.is_selected, "is_selected")
        gradient = gradient.values
    if isinstance(gradient, list):
        factors = tuple(_convert_factors(item, parameter, max_depth) for item in gradient)
    else:
        # One from cuBLAS lacks the padding, which is then read as zeros.
        column_count = shape[1] if isinstance(gradient, CudaMatrix) else parameter.shape[-1]
        gradient_view = view_matrix(_get_tensor(gradient), "gradient", shape[0], column_count)
    return UpdateJob(
        parameter=values,
        moments=tuple(view_matrix(_get_tensor(item), "moment", *shape) for item in moments),
        gradient=gradient_view,
        is_selected=is_selected,
        factors=factors,
        is_matrix=tl.constexpr(is_matrix),
        precision=tl.constexpr(parameter.precision if is_matrix else "float32"),
        height=tl.constexpr(height),
        width=tl.constexpr(width),
        first_program=first_program,
        end_program=first_program + ceil_div(shape[0], height) * ceil_div(shape[1], width),
    )


def _convert_factors(factors: GradientFactors, parameter: Any, max_depth: int) -> FactorArgs:
    inputs, deltas, scale = factors
    row_count = len(deltas)
    inputs_view = None
    if isinstance(parameter, CudaMatrix):
        inputs_view = view_matrix(inputs, "inputs", row_count, parameter.shape[0])
    row_scales = scale if isinstance(scale, torch.Tensor) else None
    depth = min(max(round_up_to_power_of_two(row_count), 16), max_depth)
    return FactorArgs(
        inputs=inputs_view,
        deltas=view_matrix(deltas, "deltas", row_count, parameter.shape[-1]),
        scale=float(scale) if row_scales is None else 1.0,
        row_scales=check_vector(row_scales, "scale", row_count),
        depth=tl.constexpr(depth),
        iteration_count=ceil_div(row_count, depth),
    )


def _get_tensor(parameter: Any) -> torch.Tensor:
    """Return the tensor to update. A matrix's padding has zero gradients, so it stays zero."""
    return parameter.storage if isinstance(parameter, CudaMatrix) else parameter


def _convert_step(step: OptimizerStep, device: torch.device) -> StepArgs:
    if step.variables is not None:
        return StepArgs(0.0, 0.0, 0.0, 0.0, cast(Any, step.variables), *_get_constants(step))
    return StepArgs(*_compute_variables(step), _get_zero_variables(device), *_get_constants(step))


def _compute_variables(step: OptimizerStep) -> tuple[float, float, float, float]:
    # The corrections must match the decay rates that the kernel applies, which are float32.
    return (
        float(step.learning_rate),
        float(step.l1_threshold),
        1 / (1 - _round_to_float32(step.momentum) ** step.step_count),
        1 / (1 - _round_to_float32(step.beta2) ** step.step_count),
    )


@cache
def _round_to_float32(value: float) -> float:
    return float(np.float32(value))


def _get_constants(step: OptimizerStep) -> tuple[float, float, float, tl.constexpr]:
    rates = float(step.weight_decay), float(step.momentum), float(step.beta2)
    return *rates, tl.constexpr(step.is_rms_rule)


@cache
def _get_zero_variables(device: torch.device) -> torch.Tensor:
    return torch.zeros(4, dtype=torch.float32, device=device)


@triton.jit
def multiply_factors(
    job: UpdateJob, factors: FactorArgs, inputs: tl.tensor, outputs: tl.tensor
) -> tl.tensor:
    """Return one tile of ``factors.inputs.T * scale @ factors.deltas``."""
    if job.is_matrix:
        sums = tl.zeros((job.height, job.width), tl.float32)
    else:
        sums = tl.zeros((factors.depth, job.width), tl.float32)
    for iteration in range(factors.iteration_count):
        rows = iteration * factors.depth + tl.arange(0, factors.depth)
        deltas = load_tile(factors.deltas, rows[:, None], outputs)
        if factors.row_scales is not None:
            row_scales = tl.load(
                factors.row_scales + rows, rows < get_row_count(factors.deltas), 0.0
            )
            deltas *= row_scales[:, None]
        if job.is_matrix:
            transposed_inputs = load_tile(factors.inputs, rows[None, :], inputs)
            sums = multiply_tiles(transposed_inputs, deltas, sums, job.precision)
        else:
            sums += deltas
    return factors.scale * (sums if job.is_matrix else tl.sum(sums, axis=0, keep_dims=True))


@triton.jit
def apply_moments(
    step: StepArgs, moments: tl.tuple, gradient: tl.tensor, decay: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """Return the direction of a step, with the weight `decay`, and both new `moments`.

    `COUNT` of them are in use, which selects SGD, momentum or AdamW, or else RMSProp or Adadelta.
    """
    first, second = moments
    if step.is_rms_rule:
        first = first * step.beta2 + gradient * gradient * (1 - step.beta2)
        if COUNT == 1:
            direction = gradient * tl.rsqrt(first + 1e-16)
        else:
            direction = gradient * tl.sqrt((second + 1e-6) / (first + 1e-6))
            second = second * step.beta2 + direction * direction * (1 - step.beta2)
        direction += decay
    elif COUNT == 2:
        first = (first - gradient) * step.momentum + gradient
        second = second * step.beta2 + gradient * gradient * (1 - step.beta2)
        mean = first * (step.first_correction + tl.load(step.pointer + 2))
        mean_square = second * (step.second_correction + tl.load(step.pointer + 3))
        direction = mean * tl.rsqrt(mean_square + 1e-16) + decay
    elif COUNT == 1:
        direction = gradient + decay + step.momentum * first
        first = direction
    else:
        direction = gradient + decay
    return direction, first, second


@triton.jit
def update_tile(
    step: StepArgs,
    job: UpdateJob,
    program: tl.tensor,
    readiness: tl.tensor,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    rows, columns = get_tile_indices(
        program, get_column_count(job.parameter), job.height, job.width
    )
    wait_for_weights(readiness, IS_DEPENDENT)
    if job.is_selected is not None:  # a row that is out of bounds is neither loaded nor stored
        rows = tl.where(load_per_row(job.is_selected, rows) > 0, rows, get_row_count(job.parameter))
    values = load_tile(job.parameter, rows, columns)
    first = load_tile(job.moments[0], rows, columns) if len(job.moments) > 0 else 0.0
    second = load_tile(job.moments[1], rows, columns) if len(job.moments) > 1 else 0.0
    wait_for_inputs(readiness, IS_DEPENDENT)
    # These loads come first, so that their latency overlaps with the multiplication.
    learning_rate = step.learning_rate + tl.load(step.pointer)
    l1_threshold = step.l1_threshold + tl.load(step.pointer + 1)

    if job.gradient is not None:
        gradient = load_tile(job.gradient, rows, columns)
    else:
        gradient = tl.zeros((job.height, job.width), tl.float32)
    for index in tl.static_range(len(job.factors)):
        gradient += multiply_factors(job, job.factors[index], rows, columns)
    decay = step.weight_decay * values if job.is_matrix else 0.0
    direction, first, second = apply_moments(
        step, (first, second), gradient, decay, len(job.moments)
    )
    if len(job.moments) > 0:
        store_tile(job.moments[0], rows, columns, first)
    if len(job.moments) > 1:
        store_tile(job.moments[1], rows, columns, second)
    values -= learning_rate * direction
    if job.is_matrix:
        values = relu(values - l1_threshold) - relu(-values - l1_threshold)
    store_tile(job.parameter, rows, columns, values)


@triton.jit(do_not_specialize=["readiness"])
def update_kernel(
    step: StepArgs, jobs: tl.tuple, readiness: tl.tensor, IS_DEPENDENT: tl.constexpr
) -> None:
    program = tl.program_id(0)
    for index in tl.static_range(len(jobs)):
        first_program = jobs[index].first_program
        if (program >= first_program) & (program < jobs[index].end_program):
            update_tile(step, jobs[index], program - first_program, readiness, IS_DEPENDENT)
    wait_before_exit(readiness, IS_DEPENDENT)
