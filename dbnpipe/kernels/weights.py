"""Weight matrices in the layout of the kernels."""

import threading
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..backend import CPU, Float32Array, PackedMatrix
from ..backend.devices import get_array_backend
from .arguments import to_float32

_MAX_CACHED_MATRIX_SIZE = 2**22
_thread_cache = threading.local()


class PackedWeights:
    """A float32 copy of a weight matrix, in the layout that the kernels multiply and update.

    Packing takes longer than multiplying a small batch, so pack once, outside the training loop.
    ``np.asarray(weights)`` unpacks a copy.

    Parameters
    ----------
    values : array_like of shape (visible_count, hidden_count)
        If this is a tensor on a GPU, the weights stay there, and kernels that use them run there.
    """

    __slots__ = ("_matrix",)

    def __init__(self, values: ArrayLike) -> None:
        backend = get_array_backend(values)
        self._matrix = backend.pack_matrix(to_float32(values, backend))

    @property
    def shape(self) -> tuple[int, int]:
        """(visible_count, hidden_count)"""
        return self._matrix.shape

    def to_numpy(self) -> Float32Array:
        """Return a copy of the weights, as a float32 ndarray of shape `shape`."""
        return self._matrix.to_numpy()

    def assign(self, values: ArrayLike) -> None:
        """Overwrite the weights with `values`, of the same shape."""
        self._matrix.assign(to_float32(values, self._matrix.backend))

    def copy(self) -> PackedWeights:
        """Return an independent copy on the same device."""
        return PackedWeights(self._matrix.backend.to_device(self.to_numpy()))

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeights:
        return self.copy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("PackedWeights cannot be viewed as an array with copy=False")
        return np.asarray(self.to_numpy(), dtype)

    # Otherwise `weights -= array` would silently rebind `weights` to an unpacked copy.
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"<PackedWeights of shape {self.shape} on {self._matrix.backend.name}>"


def get_updatable_matrix(weights: PackedWeights) -> PackedMatrix:
    if not isinstance(weights, PackedWeights):
        raise TypeError(
            f"weights must be PackedWeights to be updated in place, got {type(weights).__name__}"
        )
    return weights._matrix


def resolve_matrix(weights: PackedWeights | ArrayLike, states: ArrayLike) -> PackedMatrix:
    """Return the matrix of packed `weights`, or pack an array for one call on `states`."""
    if isinstance(weights, PackedWeights):
        return weights._matrix
    backend = get_array_backend(states)
    values = to_float32(weights, backend)
    if backend is not CPU:
        return backend.pack_matrix(values)
    # Reuse this thread's previous matrix if possible: allocation outweighs a short call.
    matrix = getattr(_thread_cache, "matrix", None)
    if isinstance(matrix, CPU.matrix_type) and matrix.shape == values.shape:
        matrix.assign(values)
        return matrix
    matrix = CPU.pack_matrix(values)
    _thread_cache.matrix = matrix if values.size <= _MAX_CACHED_MATRIX_SIZE else None
    return matrix
