"""Activations and sampling without a matrix multiplication."""

import numpy as np
from numpy.typing import ArrayLike

from ..backend import Backend, Epilogue, Float32Array
from ..backend.devices import get_array_backend
from .arguments import (
    UNIT_EPILOGUES,
    Seed,
    check_finite,
    check_output,
    convert_beta,
    copy_if_overlapping,
    is_scalar_one,
    prepare_output,
    resolve_key,
    to_float32,
)

_SIGMOID = Epilogue("sigmoid")
_SOFTPLUS = Epilogue("softplus")
_BERNOULLI = Epilogue("identity", "bernoulli")


def sigmoid(
    x: ArrayLike, *, beta: ArrayLike = 1.0, out: Float32Array | None = None
) -> Float32Array:
    """Compute ``1 / (1 + exp(-beta * x))``. At ``beta=1``, the relative error is below 2e-6.

    Parameters
    ----------
    x : array_like
        Of any shape and numeric dtype.
    beta : float or array_like of shape ``x.shape[:-1]``, default=1.0
        The inverse temperature, for all rows or for each.
    out : float32 ndarray of the shape of `x`, optional

    Returns
    -------
    y : float32 ndarray of the shape of `x`
    """
    backend = get_array_backend(x)
    if not is_scalar_one(beta):  # the conversion would double the time of a small call
        x = _scale_rows(x, beta, backend)
    return _apply_epilogue(x, _SIGMOID, 0, out, backend)


def softplus(x: ArrayLike, *, out: Float32Array | None = None) -> Float32Array:
    """Compute ``log(1 + exp(x))`` with a relative error below 2e-6 and without overflow.

    Parameters
    ----------
    x : array_like
        Of any shape and numeric dtype.
    out : float32 ndarray of the shape of `x`, optional

    Returns
    -------
    y : float32 ndarray of the shape of `x`
    """
    return _apply_epilogue(x, _SOFTPLUS, 0, out, get_array_backend(x))


def sample_bernoulli(
    p: ArrayLike, seed: Seed = None, *, out: Float32Array | None = None
) -> Float32Array:
    """Draw independent Bernoulli samples.

    Parameters
    ----------
    p : array_like
        Probabilities in [0, 1], of any shape.
    seed : int or numpy.random.Generator, optional
        By default, each call takes a new seed from the operating system.
    out : float32 ndarray of the shape of `p`, optional

    Returns
    -------
    samples : float32 ndarray of the shape of `p`
        1 with probability `p`, and otherwise 0.

    Raises
    ------
    ValueError
        If a probability is NaN or outside [0, 1].
    """
    backend = get_array_backend(p)
    p = to_float32(p, backend)
    if 0 not in p.shape and not (p.min() >= 0 and p.max() <= 1):
        raise ValueError(f"p must be in [0, 1], got values in [{p.min()}, {p.max()}]")
    return _apply_epilogue(p, _BERNOULLI, resolve_key(seed), out, backend)


def sample_spin(
    fields: ArrayLike, seed: Seed = None, *, beta: ArrayLike = 1.0, out: Float32Array | None = None
) -> Float32Array:
    """Draw independent spins, whose means are ``tanh(beta * fields)``.

    Parameters
    ----------
    fields : array_like
        The local fields (pre-activations), of any shape.
    seed : int or numpy.random.Generator, optional
    beta : float or array_like of shape ``fields.shape[:-1]``, default=1.0
        The inverse temperature, for all rows or for each.
    out : float32 ndarray of the shape of `fields`, optional

    Returns
    -------
    samples : float32 ndarray of the shape of `fields`
        1 with probability ``sigmoid(2 * beta * fields)``, and otherwise -1.

    Raises
    ------
    ValueError
        If a value is not finite.
    """
    backend = get_array_backend(fields)
    fields = to_float32(fields, backend)
    check_finite(backend, fields=fields)
    scaled_fields = _scale_rows(fields, beta, backend)
    return _apply_epilogue(scaled_fields, UNIT_EPILOGUES["spin"], resolve_key(seed), out, backend)


def sample_gaussian(
    mean: ArrayLike, seed: Seed = None, *, std: ArrayLike = 1.0, out: Float32Array | None = None
) -> Float32Array:
    """Draw independent normal samples.

    Parameters
    ----------
    mean : array_like
        Of any shape.
    seed : int or numpy.random.Generator, optional
    std : float or array_like, default=1.0
        Standard deviations that broadcast to the shape of `mean`.
    out : float32 ndarray of the shape of `mean`, optional

    Returns
    -------
    samples : float32 ndarray of the shape of `mean`

    Raises
    ------
    ValueError
        If a value is not finite, or `std` is negative.
    """
    backend = get_array_backend(mean)
    mean = to_float32(mean, backend)
    check_finite(backend, mean=mean)
    epilogue = UNIT_EPILOGUES["gaussian"]
    if is_scalar_one(std):
        return _apply_epilogue(mean, epilogue, resolve_key(seed), out, backend)

    std = to_float32(std, backend)
    check_finite(backend, std=std)
    if (std < 0).any():
        raise ValueError(f"std must be at least 0, got {float(std.min())}")
    sizes = zip(reversed(std.shape), reversed(mean.shape), strict=False)
    if std.ndim > mean.ndim or any(size not in (1, expected) for size, expected in sizes):
        raise ValueError(
            f"std has shape {tuple(std.shape)}, which does not broadcast to {tuple(mean.shape)}"
        )
    out = prepare_output(out, "out", mean.shape, backend)
    noise = backend.apply_elementwise(backend.xp.zeros_like(mean), epilogue, resolve_key(seed))
    noise *= std
    backend.xp.add(mean, noise, out=out)
    return out


def sample_categorical(
    logits: ArrayLike,
    seed: Seed = None,
    *,
    group_sizes: ArrayLike | None = None,
    beta: ArrayLike = 1.0,
    out: Float32Array | None = None,
) -> Float32Array:
    """Draw one-hot samples from ``softmax(beta * logits)`` along the last axis.

    Parameters
    ----------
    logits : array_like of shape (..., unit_count)
        Unnormalized log-probabilities. Use a large negative value instead of ``-inf``.
    seed : int or numpy.random.Generator, optional
    group_sizes : array_like of int, optional
        Splits the last axis into adjacent groups, which are sampled independently. The sizes must
        sum to `unit_count`. By default, there is one group.
    beta : float or array_like of shape ``logits.shape[:-1]``, default=1.0
        The inverse temperature, for all rows or for each.
    out : float32 ndarray of the shape of `logits`, optional

    Returns
    -------
    samples : float32 ndarray of the shape of `logits`
        One unit of each group is 1, and the others are 0.

    Raises
    ------
    ValueError
        If a value is not finite, or `group_sizes` does not partition the last axis.
    """
    backend = get_array_backend(logits)
    logits = to_float32(logits, backend)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must have at least one category, got shape {tuple(logits.shape)}")
    unit_count = logits.shape[-1]
    sizes = np.asarray([unit_count] if group_sizes is None else group_sizes)
    if (
        sizes.ndim != 1
        or sizes.dtype.kind not in "iu"
        or sizes.sum() != unit_count
        or sizes.min() < 1
    ):
        raise ValueError(
            f"group_sizes must be positive integers that sum to {unit_count}, got {sizes}"
        )
    out = prepare_output(out, "out", logits.shape, backend)
    rows = _scale_rows(logits, beta, backend).reshape(-1, unit_count)
    check_finite(backend, logits=rows)
    backend.sample_categorical(
        copy_if_overlapping(rows, (out,), backend),
        sizes.cumsum(dtype=np.intp),
        sample=out.reshape(-1, unit_count),
        key=resolve_key(seed),
    )
    return out


def _scale_rows(values: ArrayLike, beta: ArrayLike, backend: Backend) -> Float32Array:
    """Return ``beta * values`` as float32. An epilogue's `betas` cannot apply to flattened rows."""
    array = to_float32(values, backend)
    batch_shape = array.shape[:-1]
    betas = convert_beta(beta, batch_shape, backend)
    if betas is None:
        return array
    return to_float32(array * betas.reshape((*batch_shape, 1)[: array.ndim]), backend)


def _apply_epilogue(
    values: ArrayLike, epilogue: Epilogue, key: int, out: Float32Array | None, backend: Backend
) -> Float32Array:
    """Extend `Backend.apply_elementwise` with `out`. Both treat the array as a single row."""
    if out is None:
        return backend.apply_elementwise(values, epilogue, key)
    inputs = to_float32(values, backend)
    check_output(out, "out", inputs.shape, backend)
    if inputs is not out:
        inputs = copy_if_overlapping(inputs, (out,), backend)
    backend.apply_epilogue(inputs.reshape(1, -1), epilogue, sample=out.reshape(1, -1), key=key)
    return out
