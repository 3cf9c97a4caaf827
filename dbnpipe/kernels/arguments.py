"""Conversion and validation of the arguments of the public kernels."""

import math
import operator
import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..backend import CPU, Backend, Epilogue, Float32Array, Parameter
from ..backend.cpu import derive_key
from ..backend.devices import get_array_backend

type Seed = int | np.random.Generator | None
type ArrayPair = tuple[Float32Array, Float32Array]
type OutputPair = tuple[Float32Array | None, Float32Array | None]

# The activation and the noise that sample each type of unit.
UNIT_EPILOGUES = {
    "bernoulli": Epilogue("sigmoid", "bernoulli"),
    "spin": Epilogue("tanh", "spin"),
    "gaussian": Epilogue("identity", "gaussian"),
}


def get_choice[T](choices: dict[str, T], value: str, name: str) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return choices[value]


def resolve_seed(seed: Seed) -> int:
    """Return a 64-bit seed. This advances a Generator."""
    if seed is None:
        return int.from_bytes(os.urandom(8))
    if isinstance(seed, int) or hasattr(seed, "__index__"):
        return operator.index(seed) % 2**64
    if not isinstance(seed, np.random.Generator):
        raise TypeError(
            f"seed must be an int, a numpy.random.Generator or None, got {type(seed).__name__}"
        )
    # Two draws, because MT19937 yields 32 bits. `Generator.integers` takes several times as long.
    draw_bits = seed.bit_generator.random_raw
    return (draw_bits() << 32 ^ draw_bits()) % 2**64


def resolve_key(seed: Seed) -> int:
    """Return the key of a function that makes a single random kernel call."""
    return derive_key(resolve_seed(seed), 0)


def to_float32(values: Any, backend: Backend) -> Float32Array:
    """Return `values` as an aligned, C-contiguous float32 array, copying only if necessary."""
    if backend is not CPU and get_array_backend(values) is backend:
        return values.detach().float().contiguous()
    try:
        array = np.asarray(values, np.float32, order="C")
    except ValueError:
        if hasattr(values, "toarray"):
            raise TypeError(
                f"the kernels need dense arrays, got {type(values).__name__}; call toarray()"
            ) from None
        raise
    return backend.to_device(array if array.flags.aligned else array.copy())


def convert_states(values: ArrayLike, name: str, unit_count: int, backend: Backend) -> Float32Array:
    """Return one row, or a batch of rows, of `unit_count` units as float32."""
    if backend is CPU and get_array_backend(values) is not CPU:
        raise ValueError(f"{name} is on a GPU, but weights is on the CPU; pack a GPU tensor")
    states = to_float32(values, backend)
    if states.ndim not in (1, 2) or states.shape[-1] != unit_count:
        raise ValueError(
            f"{name} has shape {tuple(states.shape)}, expected ({unit_count},) or "
            f"(row_count, {unit_count}) to match weights"
        )
    return states


def convert_bias(values: ArrayLike, name: str, unit_count: int, backend: Backend) -> Float32Array:
    bias = to_float32(values, backend)
    if bias.shape != (unit_count,):
        raise ValueError(f"{name} has shape {tuple(bias.shape)}, expected ({unit_count},)")
    return bias


def is_scalar_one(factor: ArrayLike) -> bool:
    return isinstance(factor, (float, int)) and factor == 1


def convert_beta(
    beta: ArrayLike, batch_shape: tuple[int, ...], backend: Backend
) -> Float32Array | None:
    """Return one inverse temperature per row, as a vector, or None for the scalar 1."""
    if is_scalar_one(beta):
        return None
    betas = to_float32(beta, backend)
    if betas.shape not in ((), batch_shape):
        raise ValueError(
            f"beta has shape {tuple(betas.shape)}, expected a scalar or {tuple(batch_shape)}"
        )
    check_finite(backend, beta=betas)
    if betas.ndim == 0:
        return backend.xp.full((math.prod(batch_shape),), float(betas), np.float32)
    return betas.reshape(-1)


def view_as_rows(states: Float32Array) -> Float32Array:
    return states if states.ndim == 2 else states[None]


def is_finite(values: Parameter, backend: Backend) -> bool:
    """Like `Backend.is_finite`, but scans a contiguous array without a temporary one."""
    if isinstance(values, backend.matrix_type):
        return values.is_finite()
    array: Any = values
    return 0 in array.shape or not math.isnan(backend.compute_value_range(array.reshape(1, -1))[0])


def check_finite(backend: Backend, **arguments: Parameter | None) -> None:
    for name, values in arguments.items():
        if values is not None and not is_finite(values, backend):
            raise ValueError(f"{name} must be finite, but contains NaN or infinity")


def check_output(
    out: Any, name: str, shape: tuple[int, ...], backend: Backend, dtype: Any = np.float32
) -> NDArray[Any]:
    """Return `out` if a kernel can write to it."""
    if backend is CPU:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"{name} must be a NumPy array, got {type(out).__name__}")
        is_writable = out.flags.carray
    else:
        if get_array_backend(out) is not backend:
            raise TypeError(f"{name} must be a tensor on the GPU, got {type(out).__name__}")
        dtype = getattr(backend.xp, dtype.__name__)
        is_writable = out.is_contiguous() and not out.requires_grad
    if out.dtype != dtype:
        raise TypeError(
            f"{name} must have dtype {getattr(dtype, '__name__', dtype)}, got {out.dtype}"
        )
    if out.shape != shape:
        raise ValueError(f"{name} has shape {tuple(out.shape)}, expected {tuple(shape)}")
    if not is_writable:
        raise ValueError(f"{name} must be writable, aligned and C-contiguous")
    return out


def prepare_output(
    out: Any, name: str, shape: tuple[int, ...], backend: Backend, dtype: Any = np.float32
) -> NDArray[Any]:
    """Return `out` after validating it, or a new array if it is None."""
    if out is None:
        return backend.xp.empty(shape, dtype)
    return check_output(out, name, shape, backend, dtype)


def unpack_output_pair(out: Any, condition: str) -> tuple[Any, Any]:
    """Return the two items of `out`, which `condition` requires to be a pair or None."""
    if out is None:
        return None, None
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(
            f"out must be a tuple of two arrays if {condition}, got {type(out).__name__}"
        )
    return out


def has_overlap(first: Any, second: Any) -> bool:
    """Return whether two contiguous arrays share memory. Either may be None."""
    if first is None or second is None:
        return False
    if isinstance(first, np.ndarray):
        return np.may_share_memory(first, second)
    return (
        first.data_ptr() < second.data_ptr() + second.nbytes
        and second.data_ptr() < first.data_ptr() + first.nbytes
    )


def check_disjoint(outputs: dict[str, Any]) -> None:
    """Raise an error if any two of the named `outputs` overlap."""
    remaining = list(outputs.items())
    while remaining:
        name, output = remaining.pop()
        for other_name, other in remaining:
            if has_overlap(output, other):
                raise ValueError(f"{other_name} and {name} must not share memory")


def copy_if_overlapping[T](values: T, outputs: tuple[Any, ...], backend: Backend) -> T:
    """Return the input `values`, copied if writing to one of `outputs` would change it."""
    for output in outputs:
        if has_overlap(values, output):
            return backend.xp.asarray(values, copy=True)
    return values
