"""Matrix multiplications that are fused with an activation and sampling, and the free energy."""

from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from ..backend import Conditioning, Epilogue, Float32Array, Float64Array, PackedMatrix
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
    get_choice,
    is_finite,
    prepare_output,
    resolve_key,
    unpack_output_pair,
    view_as_rows,
)
from .weights import PackedWeights, resolve_matrix

_MEAN_EPILOGUES = {
    name: Epilogue(name) for name in ("sigmoid", "tanh", "identity", "relu", "softplus")
}
_SAMPLING_EPILOGUES = {
    epilogue.activation: epilogue
    for epilogue in (*UNIT_EPILOGUES.values(), Epilogue("relu", "rectified"))
}


@overload
def propagate_up(
    v: ArrayLike,
    weights: PackedWeights | ArrayLike,
    bias: ArrayLike | None = None,
    activation: str = "sigmoid",
    *,
    sample: Literal[False] = False,
    beta: ArrayLike = 1.0,
    seed: Seed = None,
    out: Float32Array | None = None,
) -> Float32Array: ...
@overload
def propagate_up(
    v: ArrayLike,
    weights: PackedWeights | ArrayLike,
    bias: ArrayLike | None = None,
    activation: str = "sigmoid",
    *,
    sample: Literal[True],
    beta: ArrayLike = 1.0,
    seed: Seed = None,
    out: OutputPair | None = None,
) -> ArrayPair: ...
def propagate_up(
    v: ArrayLike,
    weights: PackedWeights | ArrayLike,
    bias: ArrayLike | None = None,
    activation: str = "sigmoid",
    *,
    sample: bool = False,
    beta: ArrayLike = 1.0,
    seed: Seed = None,
    out: Float32Array | OutputPair | None = None,
) -> Float32Array | ArrayPair:
    """Compute ``activation(beta * (v @ weights + bias))``, and optionally sample the hidden units.

    Parameters
    ----------
    v : array_like of shape (visible_count,) or (row_count, visible_count)
    weights : PackedWeights or array_like of shape (visible_count, hidden_count)
        An array is packed again in each call.
    bias : array_like of shape (hidden_count,), optional
    activation : {"sigmoid", "tanh", "identity", "relu", "softplus"}, default="sigmoid"
    sample : bool, default=False
        Whether to draw samples too: Bernoulli for "sigmoid", spins for "tanh", Gaussian with
        variance 1 for "identity", and noisy rectified for "relu". "softplus" cannot be sampled.
    beta : float or array_like of shape (row_count,), default=1.0
        The inverse temperature, for all rows or for each.
    seed : int or numpy.random.Generator, optional
        Only with `sample`.
    out : float32 ndarray, or with `sample` a tuple of two, optional
        Receives the result. An item that is None is allocated.

    Returns
    -------
    means : float32 ndarray of shape (hidden_count,) or (row_count, hidden_count)
    samples : float32 ndarray of the shape of `means`
        Only if `sample` is true.

    Raises
    ------
    ValueError
        If the shapes do not match, or if `sample` is true and a mean is not finite.
    """
    return _propagate_layer(v, "v", weights, bias, activation, sample, beta, seed, out)


@overload
def propagate_down(
    h: ArrayLike,
    weights: PackedWeights | ArrayLike,
    bias: ArrayLike | None = None,
    activation: str = "sigmoid",
    *,
    sample: Literal[False] = False,
    beta: ArrayLike = 1.0,
    seed: Seed = None,
    out: Float32Array | None = None,
) -> Float32Array: ...
@overload
def propagate_down(
    h: ArrayLike,
    weights: PackedWeights | ArrayLike,
    bias: ArrayLike | None = None,
    activation: str = "sigmoid",
    *,
    sample: Literal[True],
    beta: ArrayLike = 1.0,
    seed: Seed = None,
    out: OutputPair | None = None,
) -> ArrayPair: ...
def propagate_down(
    h: ArrayLike,
    weights: PackedWeights | ArrayLike,
    bias: ArrayLike | None = None,
    activation: str = "sigmoid",
    *,
    sample: bool = False,
    beta: ArrayLike = 1.0,
    seed: Seed = None,
    out: Float32Array | OutputPair | None = None,
) -> Float32Array | ArrayPair:
    """Compute ``activation(beta * (h @ weights.T + bias))``, and optionally sample.

    Parameters
    ----------
    h : array_like of shape (hidden_count,) or (row_count, hidden_count)
    weights : PackedWeights or array_like of shape (visible_count, hidden_count)
    bias : array_like of shape (visible_count,), optional
    activation, sample, beta, seed, out
        As in `propagate_up`.

    Returns
    -------
    means : float32 ndarray of shape (visible_count,) or (row_count, visible_count)
    samples : float32 ndarray of the shape of `means`
        Only if `sample` is true.
    """
    return _propagate_layer(h, "h", weights, bias, activation, sample, beta, seed, out)


def compute_free_energy(
    v: ArrayLike,
    weights: PackedWeights | ArrayLike,
    visible_bias: ArrayLike,
    hidden_bias: ArrayLike,
    *,
    visible: str = "bernoulli",
    hidden: str = "bernoulli",
    beta: ArrayLike = 1.0,
    out: Float64Array | None = None,
) -> Float64Array:
    """Compute the free energy ``F(v) = -log(sum(exp(-E(v, h)) for all h))`` of an RBM.

    ``E(v, h) = -beta * (v @ weights @ h + v @ visible_bias + h @ hidden_bias)``, plus ``s**2 / 2``
    for each Gaussian unit ``s``.

    Parameters
    ----------
    v : array_like of shape (visible_count,) or (row_count, visible_count)
    weights : PackedWeights or array_like of shape (visible_count, hidden_count)
    visible_bias : array_like of shape (visible_count,)
    hidden_bias : array_like of shape (hidden_count,)
    visible, hidden : {"bernoulli", "spin", "gaussian"}, default="bernoulli"
        The type of each layer's units.
    beta : float or array_like of shape (row_count,), default=1.0
        The inverse temperature, for all rows or for each.
    out : float64 ndarray of shape ``v.shape[:-1]``, optional

    Returns
    -------
    free_energies : float64 ndarray of shape ``v.shape[:-1]``
    """
    visible_epilogue = get_choice(UNIT_EPILOGUES, visible, "visible")
    hidden_epilogue = get_choice(UNIT_EPILOGUES, hidden, "hidden")
    matrix = resolve_matrix(weights, v)
    backend = matrix.backend
    visible_count, hidden_count = matrix.shape
    v = convert_states(v, "v", visible_count, backend)
    visible_bias = convert_bias(visible_bias, "visible_bias", visible_count, backend)
    hidden_bias = convert_bias(hidden_bias, "hidden_bias", hidden_count, backend)
    betas = convert_beta(beta, v.shape[:-1], backend)
    out = prepare_output(out, "out", v.shape[:-1], backend, np.float64)

    rows = view_as_rows(v)
    preactivations = backend.xp.empty((len(rows), hidden_count), np.float32)
    matrix.matmul(rows, bias=hidden_bias, mean=preactivations)
    hidden_terms = backend.compute_log_partition(
        preactivations, hidden_epilogue, conditioning=Conditioning(betas=betas)
    )
    # The log partition function of a clamped layer is its negative energy.
    visible_terms = backend.compute_log_partition(
        backend.xp.broadcast_to(visible_bias, rows.shape),
        visible_epilogue,
        conditioning=Conditioning(clamp=rows, betas=betas),
    )
    out[...] = -(hidden_terms + visible_terms).reshape(out.shape)
    return out


def check_means(means: Float32Array, matrix: PackedMatrix, **inputs: Float32Array | None) -> None:
    """Raise an error that names the cause if the `means` of sampled units are not finite.

    Comparisons with NaN are false, so it would silently produce valid-looking samples. Scanning
    the means costs much less than scanning the weights.
    """
    if not is_finite(means, matrix.backend):
        check_finite(matrix.backend, **inputs, weights=matrix)
        raise ValueError("the pre-activations overflow float32; reduce the weights or the inputs")


def _propagate_layer(
    states: ArrayLike,
    name: Literal["v", "h"],
    weights: PackedWeights | ArrayLike,
    bias: ArrayLike | None,
    activation: str,
    sample: bool,
    beta: ArrayLike,
    seed: Seed,
    out: Any,
) -> Float32Array | ArrayPair:
    """Propagate `states` up if their `name` is "v", and down if it is "h"."""
    matrix = resolve_matrix(weights, states)
    backend = matrix.backend
    input_count, unit_count = matrix.shape if name == "v" else matrix.shape[::-1]
    multiply = matrix.matmul if name == "v" else matrix.matmul_transposed
    states = convert_states(states, name, input_count, backend)
    batch_shape = states.shape[:-1]
    shape = (*batch_shape, unit_count)

    outputs: tuple[Float32Array, ...]
    if sample:
        epilogue = get_choice(_SAMPLING_EPILOGUES, activation, "activation with sample=True")
        means, samples = unpack_output_pair(out, "sample=True")
        means = prepare_output(means, "out[0]", shape, backend)
        samples = prepare_output(samples, "out[1]", shape, backend)
        outputs = (means, samples)
    else:
        if seed is not None:
            raise ValueError("seed requires sample=True; without it, only the means are returned")
        epilogue = get_choice(_MEAN_EPILOGUES, activation, "activation")
        means = prepare_output(out, "out", shape, backend)
        outputs = (means,)

    if bias is not None:
        bias = convert_bias(bias, "bias", unit_count, backend)
    betas = convert_beta(beta, batch_shape, backend)
    if out is not None:
        if sample:
            check_disjoint({"out[0]": means, "out[1]": samples})
        states = copy_if_overlapping(states, outputs, backend)
        bias = copy_if_overlapping(bias, outputs, backend)
        betas = copy_if_overlapping(betas, outputs, backend)

    multiply(
        view_as_rows(states),
        epilogue,
        bias=bias,
        mean=view_as_rows(means),
        sample=view_as_rows(samples) if sample else None,
        key=resolve_key(seed) if sample else 0,
        conditioning=None if betas is None else Conditioning(betas=betas),
    )
    if not sample:
        return means
    check_means(means, matrix, **{name: states, "bias": bias})
    return means, samples
