"""Block Gibbs sampling in a binary RBM."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from ..backend import CPU, Backend, Conditioning, Float32Array, IncrementalMatmul, PackedMatrix
from ..backend.cpu import get_thread_count
from ..backend.rng import CounterRNG
from .arguments import (
    UNIT_EPILOGUES,
    ArrayPair,
    OutputPair,
    Seed,
    check_disjoint,
    check_finite,
    convert_beta,
    convert_bias,
    convert_states,
    copy_if_overlapping,
    prepare_output,
    resolve_seed,
    unpack_output_pair,
    view_as_rows,
)
from .weights import PackedWeights, resolve_matrix

_SIGMOID_BERNOULLI = UNIT_EPILOGUES["bernoulli"]
_CHAINS_PER_THREAD = 100  # as many as fit in one core's cache
_MIN_CHAINS_FOR_INCREMENTAL_MATMUL = 32


@overload
def gibbs(
    v: ArrayLike,
    weights: PackedWeights | ArrayLike,
    visible_bias: ArrayLike,
    hidden_bias: ArrayLike,
    steps: int = 1,
    seed: Seed = None,
    *,
    beta: ArrayLike = 1.0,
    return_hidden: Literal[False] = False,
    out: Float32Array | None = None,
) -> Float32Array: ...
@overload
def gibbs(
    v: ArrayLike,
    weights: PackedWeights | ArrayLike,
    visible_bias: ArrayLike,
    hidden_bias: ArrayLike,
    steps: int = 1,
    seed: Seed = None,
    *,
    beta: ArrayLike = 1.0,
    return_hidden: Literal[True],
    out: OutputPair | None = None,
) -> ArrayPair: ...
def gibbs(
    v: ArrayLike,
    weights: PackedWeights | ArrayLike,
    visible_bias: ArrayLike,
    hidden_bias: ArrayLike,
    steps: int = 1,
    seed: Seed = None,
    *,
    beta: ArrayLike = 1.0,
    return_hidden: bool = False,
    out: Float32Array | OutputPair | None = None,
) -> Float32Array | ArrayPair:
    """Run block Gibbs sampling in a binary RBM.

    Parameters
    ----------
    v : array_like of shape (visible_count,) or (chain_count, visible_count)
        The initial visible state of each chain. It is not modified, unless it is also `out`.
    weights : PackedWeights or array_like of shape (visible_count, hidden_count)
    visible_bias : array_like of shape (visible_count,)
    hidden_bias : array_like of shape (hidden_count,)
    steps : int, default=1
        The number of sweeps. Each samples the hidden units and then the visible units.
    seed : int or numpy.random.Generator, optional
        By default, each call takes a new seed from the operating system.
    beta : float or array_like of shape (chain_count,), default=1.0
        The inverse temperature, for all chains or for each.
    return_hidden : bool, default=False
        Whether to return the hidden states too.
    out : float32 ndarray, or with `return_hidden` a tuple of two, optional
        Receives the result. An item that is None is allocated.

    Returns
    -------
    visible_states : float32 ndarray of the shape of `v`
        The visible states after the last sweep.
    hidden_states : float32 ndarray of shape (hidden_count,) or (chain_count, hidden_count)
        The states from which `visible_states` was sampled. Only if `return_hidden` is true.

    Raises
    ------
    ValueError
        If the shapes do not match, a value is not finite, or `steps` is negative.
    """
    if operator.index(steps) < 0:
        raise ValueError(f"steps must be at least 0, got {steps}")
    if return_hidden and steps == 0:
        raise ValueError("steps must be at least 1 if return_hidden=True, got 0")
    matrix = resolve_matrix(weights, v)
    backend = matrix.backend
    visible_count, hidden_count = matrix.shape
    v = convert_states(v, "v", visible_count, backend)
    visible_bias = convert_bias(visible_bias, "visible_bias", visible_count, backend)
    hidden_bias = convert_bias(hidden_bias, "hidden_bias", hidden_count, backend)
    betas = convert_beta(beta, v.shape[:-1], backend)
    # Comparisons with NaN are false, so it would silently produce samples of 0.
    check_finite(backend, v=v, weights=matrix, visible_bias=visible_bias, hidden_bias=hidden_bias)

    hidden = None
    if return_hidden:
        visible, hidden = unpack_output_pair(out, "return_hidden=True")
        visible = prepare_output(visible, "out[0]", v.shape, backend)
        hidden = prepare_output(hidden, "out[1]", (*v.shape[:-1], hidden_count), backend)
        check_disjoint({"out[0]": visible, "out[1]": hidden})
    else:
        visible = prepare_output(out, "out", v.shape, backend)
    if out is not None:
        v, visible_bias, hidden_bias = (
            copy_if_overlapping(values, (visible, hidden), backend)
            for values in (v, visible_bias, hidden_bias)
        )
        betas = copy_if_overlapping(betas, (visible, hidden), backend)

    seed = resolve_seed(seed)
    visible[...] = v
    _advance_chains(
        backend,
        view_as_rows(visible),
        matrix,
        visible_bias,
        hidden_bias,
        steps,
        seed,
        betas,
        hidden_out=None if hidden is None else view_as_rows(hidden),
    )
    return visible if hidden is None else (visible, hidden)


def _advance_chains(
    backend: Backend,
    chains: Float32Array,
    weights: PackedMatrix,
    visible_bias: Float32Array,
    hidden_bias: Float32Array,
    sweep_count: int,
    seed: int,
    betas: Float32Array | None,
    hidden_out: Float32Array | None,
) -> None:
    """Update `chains` in place. Each cache-sized block runs all sweeps before the next starts."""
    is_incremental = sweep_count > 1 and len(chains) >= _MIN_CHAINS_FOR_INCREMENTAL_MATMUL
    block_size = _CHAINS_PER_THREAD * get_thread_count()
    if backend is not CPU:
        block_size = max(backend.values_per_chain_block // max(weights.shape), 1)
    for start in range(0, len(chains), block_size):
        visible = chains[start : start + block_size]
        chain_count = len(visible)
        allocate = backend.allocate_discrete_states if is_incremental else backend.allocate_aligned
        hidden = allocate(chain_count, weights.shape[1])
        # Seeding rows by their global index makes the draws independent of block_size.
        row_seeds = np.arange(start, start + chain_count, dtype=np.uint64)
        conditioning = Conditioning(
            betas=None if betas is None else betas[start : start + block_size],
            row_seeds=backend.to_device(row_seeds),
        )

        to_hidden: PackedMatrix | IncrementalMatmul = weights
        to_visible: PackedMatrix | IncrementalMatmul = weights.get_transposed()
        if is_incremental:
            to_hidden = backend.create_incremental_matmul(weights, chain_count)
            to_visible = backend.create_incremental_matmul(weights.get_transposed(), chain_count)

        rng = CounterRNG(seed, counter=-1)
        half_sweeps = [
            partial(to_hidden.matmul, visible, bias=hidden_bias, sample=hidden),
            partial(to_visible.matmul, hidden, bias=visible_bias, sample=visible),
        ]
        backend.create_loop(partial(_run_sweep, half_sweeps, conditioning, rng), rng)(sweep_count)
        if hidden_out is not None:
            hidden_out[start : start + block_size] = hidden


def _run_sweep(
    half_sweeps: Sequence[Callable[..., None]], conditioning: Conditioning, rng: CounterRNG
) -> None:
    for sample_layer in half_sweeps:
        sample_layer(_SIGMOID_BERNOULLI, key=rng.next_key(), conditioning=conditioning)
