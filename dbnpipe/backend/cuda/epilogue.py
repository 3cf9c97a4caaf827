"""Bias, activation and sampling. Every matmul applies them to its tile while it is in registers."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..types import IDENTITY, Conditioning, Epilogue, WeightingConditioning
from .activations import (
    apply_activation,
    apply_derivative,
    exponentiate,
    relu,
    sigmoid,
    subtract_log_partitions,
)
from .launch import ceil_div, launch_kernel, round_up_to_power_of_two, wait_for_previous_kernel
from .rng import (
    DeferredKey,
    convert_key,
    draw_integers,
    draw_normal,
    draw_uniform,
    split_key,
    to_uint64,
)
from .views import (
    MatrixView,
    check_vector,
    get_column_count,
    get_row_count,
    get_tile_indices,
    load_per_row,
    load_tile,
    store_tile,
    view_column,
    view_matrix,
    view_optional_matrix,
)

ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu", "softplus")
NOISES = ("none", "bernoulli", "gaussian", "dropout", "spin", "rectified", "uniform")
VALUES_PER_PROGRAM = 1024
_UNCONDITIONED = Conditioning()


class EpilogueArgs(NamedTuple):
    """The arguments of `Backend.apply_epilogue`. Those that are None are compiled out."""

    activation: tl.constexpr
    noise: tl.constexpr
    keep_probability: float
    bias: MatrixView | None
    mean: MatrixView | None
    sample: MatrixView | None
    forward_output: MatrixView | None
    clamp: MatrixView | None
    betas: MatrixView | None
    base_bias: MatrixView | None
    row_seeds: torch.Tensor | None
    key_pointer: torch.Tensor | None
    log_weights: torch.Tensor | None  # these three come from a `WeightingConditioning`
    previous_betas: MatrixView | None
    next_betas: MatrixView | None

    @property
    def outputs(self) -> tuple[object, ...]:
        return self.mean, self.sample, self.log_weights


def parse_epilogue(
    device: torch.device,
    row_count: int,
    unit_count: int,
    epilogue: Epilogue = IDENTITY,
    *,
    bias: torch.Tensor | None = None,
    mean: torch.Tensor | None = None,
    sample: torch.Tensor | None = None,
    key: int | DeferredKey = 0,
    forward_output: torch.Tensor | None = None,
    conditioning: Conditioning | WeightingConditioning | None = None,
) -> tuple[EpilogueArgs, int]:
    """Validate the arguments, and return two kernel arguments: their views, and `key_mask`."""
    activation, noise, keep_probability = epilogue
    if activation not in ACTIVATIONS or noise not in NOISES:
        raise ValueError(f"epilogue has an unknown activation or noise: {epilogue}")
    if activation == "softplus" and forward_output is not None:
        raise ValueError("forward_output is not supported for the activation 'softplus'")
    if sample is None:
        noise = "none"
    betas = base_bias = log_weights = previous_betas = next_betas = clamp = row_seeds = None
    if isinstance(conditioning, WeightingConditioning):
        betas, base_bias, log_weights, previous_betas, next_betas = conditioning
    else:
        clamp, betas, base_bias, row_seeds = conditioning or _UNCONDITIONED
    key_pointer, key_mask = (None, 0) if noise == "none" else convert_key(key, device)
    shape = (row_count, unit_count)
    arguments = EpilogueArgs(
        activation=tl.constexpr(activation),
        noise=tl.constexpr(noise),
        keep_probability=float(keep_probability),
        bias=view_optional_matrix(bias, "bias", *shape),
        mean=view_optional_matrix(mean, "mean", *shape),
        sample=view_optional_matrix(sample, "sample", *shape),
        forward_output=view_optional_matrix(forward_output, "forward_output", *shape),
        clamp=view_optional_matrix(clamp, "clamp", *shape),
        betas=view_column(betas, "betas", row_count),
        base_bias=None if betas is None else view_optional_matrix(base_bias, "base_bias", *shape),
        row_seeds=check_vector(row_seeds, "row_seeds", row_count, torch.int64),
        key_pointer=key_pointer,
        log_weights=check_vector(log_weights, "log_weights", row_count, torch.float64),
        previous_betas=view_column(previous_betas, "previous_betas", row_count),
        next_betas=view_column(next_betas, "next_betas", row_count),
    )
    return arguments, key_mask


def apply_epilogue(preactivations: torch.Tensor, epilogue: Epilogue, **keywords: Any) -> None:
    """See `Backend.apply_epilogue`."""
    view = view_matrix(preactivations, "preactivations")
    shape = (view.row_count, view.column_count)
    arguments = parse_epilogue(preactivations.device, *shape, epilogue, **keywords)
    tile_width = min(max(round_up_to_power_of_two(view.column_count), 32), VALUES_PER_PROGRAM)
    tile_height = VALUES_PER_PROGRAM // tile_width
    program_count = ceil_div(view.row_count, tile_height) * ceil_div(view.column_count, tile_width)
    launch_kernel(epilogue_kernel, program_count, view, *arguments, tile_height, tile_width)


def apply_elementwise(
    values: torch.Tensor, epilogue: Epilogue, key: int | DeferredKey = 0
) -> torch.Tensor:
    """See `Backend.apply_elementwise`."""
    row = values.detach().float().contiguous().view(1, values.numel())
    samples = torch.empty_like(row)
    apply_epilogue(row, epilogue, sample=samples, key=key)
    return samples.view(values.shape)


@triton.jit
def derive_row_keys(
    epilogue: EpilogueArgs, key_mask: tl.tensor, rows: tl.tensor, row_count: tl.tensor
) -> tl.tensor:
    key = to_uint64(tl.load(epilogue.key_pointer)) ^ to_uint64(key_mask)
    if epilogue.row_seeds is not None:
        rows = tl.load(epilogue.row_seeds + rows, rows < row_count)
    return split_key(key, to_uint64(rows))


@triton.jit
def load_per_unit(view: MatrixView, rows: tl.tensor, units: tl.tensor) -> tl.tensor:
    """Load a bias. If all rows share it, only one row is loaded."""
    if view.is_shared:
        values = load_tile(view, tl.zeros_like(units), units)
    else:
        values = load_tile(view, rows, units)
    return values


@triton.jit
def apply_bias_and_temperature(
    preactivations: tl.tensor, epilogue: EpilogueArgs, rows: tl.tensor, units: tl.tensor
) -> tl.tensor:
    if epilogue.bias is not None:
        preactivations += load_per_unit(epilogue.bias, rows, units)
    return apply_temperature(preactivations, epilogue.betas, epilogue, rows, units)


@triton.jit
def apply_temperature(
    preactivations: tl.tensor,
    betas: MatrixView | None,
    epilogue: EpilogueArgs,
    rows: tl.tensor,
    units: tl.tensor,
) -> tl.tensor:
    if epilogue.base_bias is not None:
        base_bias = load_per_unit(epilogue.base_bias, rows, units)
        preactivations = (preactivations - base_bias) * load_per_row(betas, rows) + base_bias
    elif betas is not None:
        preactivations *= load_per_row(betas, rows)
    return preactivations


@triton.jit
def add_log_weights(
    log_weights: tl.tensor, terms: tl.tensor, sample: MatrixView, rows: tl.tensor, units: tl.tensor
) -> None:
    sums = tl.sum(tl.where(units < get_column_count(sample), terms, 0.0), 1, keep_dims=True)
    # Sums of multiples of 2**-30 are exact, so the order of the atomic additions has no effect.
    rounded = tl.floor(sums * 1073741824.0 + 0.5).to(tl.float64) * (1.0 / 1073741824)
    tl.atomic_add(log_weights + rows, rounded, rows < get_row_count(sample), "relaxed")


@triton.jit
def apply_clamp(
    values: tl.tensor, epilogue: EpilogueArgs, rows: tl.tensor, units: tl.tensor
) -> tl.tensor:
    if epilogue.clamp is not None:
        clamp = load_tile(epilogue.clamp, rows, units)
        values = tl.where(clamp == clamp, clamp, values)
    return values


@triton.jit
def apply_noise(
    preactivations: tl.tensor,
    means: tl.tensor,
    epilogue: EpilogueArgs,
    row_keys: tl.tensor,
    units: tl.tensor,
) -> tl.tensor:
    IS_LOGISTIC: tl.constexpr = epilogue.noise == "bernoulli" and epilogue.activation == "sigmoid"
    if epilogue.noise == "gaussian":
        samples = means + draw_normal(row_keys, units)
    elif epilogue.noise == "rectified":
        stds = tl.sqrt(sigmoid(preactivations))
        samples = relu(preactivations + stds * draw_normal(row_keys, units))
    elif IS_LOGISTIC and epilogue.forward_output is None:
        # Unless the means are stored too, this saves their division.
        draws = draw_integers(row_keys, units)
        samples = tl.where(draws * exponentiate(-preactivations) + draws < 16777216.0, 1.0, 0.0)
    else:
        uniforms = draw_uniform(row_keys, units)
        if epilogue.noise == "bernoulli":
            samples = tl.where(uniforms < means, 1.0, 0.0)
        elif epilogue.noise == "spin":
            samples = tl.where(2 * uniforms - 1 < means, 1.0, -1.0)
        elif epilogue.noise == "dropout":
            scaled_means = means * (1 / epilogue.keep_probability)
            samples = tl.where(uniforms < epilogue.keep_probability, scaled_means, 0.0)
        else:
            samples = means + uniforms
    return samples


@triton.jit
def load_epilogue_inputs(
    epilogue: EpilogueArgs,
    key_mask: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    row_count: tl.tensor,
) -> tl.tuple:
    """Return a tile's bias, forward output and row keys, with a zero for each that is unused."""
    bias = 0.0 if epilogue.bias is None else load_per_unit(epilogue.bias, rows, units)
    forward_output = 0.0
    if epilogue.forward_output is not None:
        forward_output = load_tile(epilogue.forward_output, rows, units)
    keys = 0 if epilogue.noise == "none" else derive_row_keys(epilogue, key_mask, rows, row_count)
    return bias, forward_output, keys


@triton.jit
def apply_tile_epilogue(
    preactivations: tl.tensor,
    epilogue: EpilogueArgs,
    inputs: tl.tuple,
    rows: tl.tensor,
    units: tl.tensor,
) -> None:
    """Write the outputs for a tile, whose `rows` are a column vector and `units` a row vector.

    `inputs` is the result of `load_epilogue_inputs`.
    """
    bias, forward_output, row_keys = inputs
    untempered = preactivations + bias
    preactivations = apply_temperature(untempered, epilogue.betas, epilogue, rows, units)
    if epilogue.previous_betas is not None:
        previous = apply_temperature(untempered, epilogue.previous_betas, epilogue, rows, units)
        log_ratios = subtract_log_partitions(preactivations, previous, epilogue.activation)
        add_log_weights(epilogue.log_weights, log_ratios, epilogue.sample, rows, units)
    if epilogue.forward_output is not None:
        means = apply_derivative(preactivations, forward_output, epilogue.activation)
    else:
        means = apply_activation(preactivations, epilogue.activation)
    samples = means
    if epilogue.noise != "none":
        samples = apply_noise(preactivations, means, epilogue, row_keys, units)
    if epilogue.next_betas is not None:
        beta_changes = load_per_row(epilogue.next_betas, rows) - load_per_row(epilogue.betas, rows)
        bias_terms = samples * (bias - load_per_unit(epilogue.base_bias, rows, units))
        add_log_weights(
            epilogue.log_weights, beta_changes * bias_terms, epilogue.sample, rows, units
        )
    if epilogue.mean is not None:
        store_tile(epilogue.mean, rows, units, apply_clamp(means, epilogue, rows, units))
    if epilogue.sample is not None:
        store_tile(epilogue.sample, rows, units, apply_clamp(samples, epilogue, rows, units))


@triton.jit(do_not_specialize=["key_mask"])
def epilogue_kernel(
    source: MatrixView,
    epilogue: EpilogueArgs,
    key_mask: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
) -> None:
    rows, units = get_tile_indices(tl.program_id(0), get_column_count(source), HEIGHT, WIDTH)
    wait_for_previous_kernel(IS_DEPENDENT)
    inputs = load_epilogue_inputs(epilogue, key_mask, rows, units, get_row_count(source))
    tile = load_tile(source, rows, units)
    apply_tile_epilogue(tile, epilogue, inputs, rows, units)
