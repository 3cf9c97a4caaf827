"""In-place parameter updates, and the contrastive divergence step."""

import math
import operator

import numpy as np
from numpy.typing import ArrayLike

from ..backend import Backend, Float32Array, GradientFactors, OptimizerStep, PackedMatrix
from ..backend.cpu import derive_key
from .arguments import (
    UNIT_EPILOGUES,
    ArrayPair,
    Seed,
    check_disjoint,
    check_finite,
    check_output,
    convert_states,
    copy_if_overlapping,
    get_choice,
    prepare_output,
    resolve_seed,
    view_as_rows,
)
from .propagation import check_means
from .weights import PackedWeights, get_updatable_matrix


def update_weights(
    weights: PackedWeights,
    v: ArrayLike,
    h: ArrayLike,
    learning_rate: float,
    *,
    negative: tuple[ArrayLike, ArrayLike] | None = None,
    weight_decay: float = 0.0,
    visible_bias: Float32Array | None = None,
    hidden_bias: Float32Array | None = None,
) -> None:
    """Compute ``weights += learning_rate * (v.T @ h / row_count - weight_decay * weights)``.

    The update takes one pass over the weights, and the product is never stored.

    Parameters
    ----------
    weights : PackedWeights of shape (visible_count, hidden_count)
        Updated in place.
    v : array_like of shape (visible_count,) or (row_count, visible_count)
    h : array_like of shape (hidden_count,) or (row_count, hidden_count)
        For gradient descent on a dense layer, `v` is its input and `h` the negative derivative of
        each row's loss with respect to its pre-activations.
    learning_rate : float
    negative : tuple of two array_like, optional
        The `v` and `h` of the negative phase, whose mean statistics are subtracted. Their row
        count may differ from that of the positive phase.
    weight_decay : float, default=0.0
        The L2 coefficient. Biases do not decay.
    visible_bias : float32 ndarray of shape (visible_count,), optional
        Updated in place by ``learning_rate * v.mean(axis=0)``, minus that of the negative phase.
    hidden_bias : float32 ndarray of shape (hidden_count,), optional
        Updated in the same way with `h`.
    """
    matrix = get_updatable_matrix(weights)
    backend = matrix.backend
    step = _create_step(learning_rate, weight_decay)
    biases = (visible_bias, hidden_bias)
    if visible_bias is not None:
        check_output(visible_bias, "visible_bias", matrix.shape[:1], backend)
    if hidden_bias is not None:
        check_output(hidden_bias, "hidden_bias", matrix.shape[1:], backend)
    check_disjoint({"visible_bias": visible_bias, "hidden_bias": hidden_bias})

    positive_phase = _convert_phase((v, h), ("v", "h"), matrix, biases)
    negative_phase = None
    if negative is not None:
        if not isinstance(negative, tuple) or len(negative) != 2:
            raise TypeError(f"negative must be a tuple (v, h), got {type(negative).__name__}")
        negative_phase = _convert_phase(negative, ("negative[0]", "negative[1]"), matrix, biases)
    _apply_update(step, matrix, visible_bias, hidden_bias, positive_phase, negative_phase)


def run_cd_step(
    v: ArrayLike,
    weights: PackedWeights,
    visible_bias: Float32Array,
    hidden_bias: Float32Array,
    learning_rate: float,
    *,
    steps: int = 1,
    persistent: Float32Array | None = None,
    weight_decay: float = 0.0,
    visible: str = "bernoulli",
    hidden: str = "bernoulli",
    seed: Seed = None,
    out: Float32Array | None = None,
) -> Float32Array:
    """Update an RBM in place by one step of contrastive divergence: CD-k, or PCD-k.

    The statistics are those of the hidden means, with `v` in the positive phase and with sampled
    visible states in the negative phase.

    Parameters
    ----------
    v : array_like of shape (visible_count,) or (row_count, visible_count)
        The batch.
    weights : PackedWeights of shape (visible_count, hidden_count)
    visible_bias : float32 ndarray of shape (visible_count,)
    hidden_bias : float32 ndarray of shape (hidden_count,)
        All three are updated in place.
    learning_rate : float
        The factor of the mean gradient over the rows.
    steps : int, default=1
        The number of Gibbs sweeps, k.
    persistent : float32 ndarray of shape (chain_count, hidden_count), optional
        The hidden states of PCD's chains, which are advanced in place. By default, the chains
        start from the batch.
    weight_decay : float, default=0.0
        The L2 coefficient of the weights.
    visible, hidden : {"bernoulli", "spin", "gaussian"}, default="bernoulli"
        The type of each layer's units. Gaussian units have variance 1.
    seed : int or numpy.random.Generator, optional
    out : float32 ndarray of the shape of the result, optional

    Returns
    -------
    samples : float32 ndarray of the shape of `v`, or (chain_count, visible_count)
        The visible states of the negative phase.

    Raises
    ------
    ValueError
        If the shapes do not match, or a value is not finite, as after divergence. The parameters
        and `persistent` are then unchanged.
    """
    if operator.index(steps) < 1:
        raise ValueError(f"steps must be at least 1, got {steps}")
    step = _create_step(learning_rate, weight_decay)
    visible_epilogue = get_choice(UNIT_EPILOGUES, visible, "visible")
    hidden_epilogue = get_choice(UNIT_EPILOGUES, hidden, "hidden")
    matrix = get_updatable_matrix(weights)
    backend = matrix.backend
    visible_count, hidden_count = matrix.shape
    v = _convert_batch(v, "v", visible_count, backend)
    check_finite(backend, v=v)
    check_output(visible_bias, "visible_bias", (visible_count,), backend)
    check_output(hidden_bias, "hidden_bias", (hidden_count,), backend)
    out_shape = v.shape
    if persistent is not None:
        chains = view_as_rows(_convert_batch(persistent, "persistent", hidden_count, backend))
        check_output(persistent, "persistent", chains.shape, backend)
        out_shape = (len(chains), visible_count)
    out = prepare_output(out, "out", out_shape, backend)
    outputs = {
        "visible_bias": visible_bias,
        "hidden_bias": hidden_bias,
        "persistent": persistent,
        "out": out,
    }
    check_disjoint(outputs)
    batch = view_as_rows(copy_if_overlapping(v, tuple(outputs.values()), backend))
    seed = resolve_seed(seed)

    visible_states = view_as_rows(out)
    visible_means = backend.xp.empty(visible_states.shape, np.float32)
    positive_means = backend.xp.empty((len(batch), hidden_count), np.float32)
    negative_means = backend.xp.empty((len(visible_states), hidden_count), np.float32)
    hidden_states = backend.xp.empty(negative_means.shape, np.float32)

    def sample_hidden(
        inputs: Float32Array, means: Float32Array, samples: Float32Array | None, counter: int
    ) -> None:
        key = derive_key(seed, counter)
        matrix.matmul(
            inputs, hidden_epilogue, bias=hidden_bias, mean=means, sample=samples, key=key
        )
        check_means(means, matrix, hidden_bias=hidden_bias)

    sample_hidden(batch, positive_means, hidden_states if persistent is None else None, 0)
    for sweep in range(1, steps + 1):
        matrix.matmul_transposed(
            persistent if persistent is not None and sweep == 1 else hidden_states,
            visible_epilogue,
            bias=visible_bias,
            mean=visible_means,
            sample=visible_states,
            key=derive_key(seed, 2 * sweep - 1),
        )
        check_means(visible_means, matrix, visible_bias=visible_bias, persistent=persistent)
        needs_samples = persistent is not None or sweep < steps
        samples = hidden_states if needs_samples else None
        sample_hidden(visible_states, negative_means, samples, 2 * sweep)

    if persistent is not None:
        persistent[...] = hidden_states
    positive = (batch, positive_means)
    negative = (visible_states, negative_means)
    _apply_update(step, matrix, visible_bias, hidden_bias, positive, negative)
    return out


def _create_step(learning_rate: float, weight_decay: float) -> OptimizerStep:
    if not (math.isfinite(learning_rate) and math.isfinite(weight_decay)):
        raise ValueError(
            f"learning_rate and weight_decay must be finite, got {learning_rate} and {weight_decay}"
        )
    return OptimizerStep(float(learning_rate), float(weight_decay))


def _convert_batch(values: ArrayLike, name: str, unit_count: int, backend: Backend) -> Float32Array:
    states = convert_states(values, name, unit_count, backend)
    if len(states) == 0:
        raise ValueError(f"{name} must have at least one row, got shape {tuple(states.shape)}")
    return states


def _convert_phase(
    factors: tuple[ArrayLike, ArrayLike],
    names: tuple[str, str],
    matrix: PackedMatrix,
    outputs: tuple[Float32Array | None, ...],
) -> ArrayPair:
    """Return the visible and hidden `factors` as matrices that do not overlap `outputs`."""
    backend = matrix.backend
    visible_count, hidden_count = matrix.shape
    v = view_as_rows(_convert_batch(factors[0], names[0], visible_count, backend))
    h = view_as_rows(_convert_batch(factors[1], names[1], hidden_count, backend))
    if len(v) != len(h):
        raise ValueError(f"{names[0]} has {len(v)} rows, but {names[1]} has {len(h)}")
    return copy_if_overlapping(v, outputs, backend), copy_if_overlapping(h, outputs, backend)


def _apply_update(
    step: OptimizerStep,
    matrix: PackedMatrix,
    visible_bias: Float32Array | None,
    hidden_bias: Float32Array | None,
    positive: ArrayPair,
    negative: ArrayPair | None,
) -> None:
    phases = [(*positive, -1 / len(positive[0]))]  # negated, because the optimizer descends
    if negative is not None:
        phases.append((*negative, 1 / len(negative[0])))
    gradient = [GradientFactors(v, h, scale) for v, h, scale in phases]
    apply_step = matrix.backend.apply_optimizer_step
    apply_step(step, matrix, gradient)
    if hidden_bias is not None:
        apply_step(step, hidden_bias, gradient)
    if visible_bias is not None:
        apply_step(step, visible_bias, [GradientFactors(None, v, scale) for v, _, scale in phases])
