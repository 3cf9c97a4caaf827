"""Conversion of numeric arrays to the form that the kernels take."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import CPU, Float32Array
from dbnpipe.errors import InputError
from dbnpipe.utils.blockwise import Rows


def is_kernel_compatible(values: Rows) -> bool:
    """Return whether `values` is an aligned, C-contiguous float32 array."""
    is_float32 = isinstance(values, np.ndarray) and values.dtype == np.float32
    return is_float32 and values.flags.c_contiguous and values.flags.aligned


def to_float32(values: NDArray[Any]) -> Float32Array:
    """Convert `values` to a kernel-compatible array, copying only if necessary."""
    if is_kernel_compatible(values):
        return values
    with np.errstate(over="ignore"):  # `to_finite_float32` reports the offending value
        return np.array(values, np.float32, order="C")


def to_finite_float32(values: NDArray[Any]) -> Float32Array:
    """Convert a matrix as `to_float32` does, and raise `InputError` for NaN or infinity."""
    converted = to_float32(values)
    minimum, _ = CPU.compute_value_range(converted)
    if math.isnan(minimum):
        row, column = np.argwhere(~np.isfinite(converted))[0]
        value = values[row, column]
        cause = "NaN" if np.isnan(value) else "infinity, or a value too large for float32,"
        raise InputError(f"column {column} of the input contains {value}; {cause} is not supported")
    return converted
