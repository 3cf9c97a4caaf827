"""The interface of an energy function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from dbnpipe.backend import CPU, Backend, Float32Array, Gradient, Parameter
from dbnpipe.errors import InputError

type ParameterGradients = Iterable[tuple[Parameter, Gradient]]
type GradientCalls = list[Callable[[], None]]


class BoundEnergy(Protocol):
    """An energy bound to one input array ``x`` of shape (row_count, column_count).

    It owns the buffers for that shape, so repeated evaluations allocate little. A result may be
    such a buffer, and is valid only until the next call.
    """

    def forward(self) -> None:
        """Run the forward pass. Call it first, and whenever ``x`` or a parameter has changed."""

    def compute_energies(self) -> Float32Array:
        """Return ``E(x)``, of shape (row_count,)."""

    def compute_input_gradient(self) -> Float32Array:
        """Return ``dE/dx``, of the shape of ``x``."""

    def compute_parameter_gradients(self, row_weights: Float32Array) -> ParameterGradients:
        """Return each parameter with the gradient of ``sum(row_weights * E(x))``."""

    def list_gradient_calls(self, out: Float32Array, *, accumulate: bool) -> GradientCalls | None:
        """Return a faster way to compute ``dE/dx`` many times, if there is one.

        Parameters
        ----------
        out : ndarray of the shape of ``x``
        accumulate : bool
            Add the gradient to `out` instead of overwriting it.

        Returns
        -------
        calls : list of callable, or None
            In order, they read ``x`` and write `out`. They are valid until a parameter changes.
        """


class Energy(ABC):
    """A function ``E(x)`` of real rows, which defines the density ``exp(-E(x)) / Z``."""

    @property
    def backend(self) -> Backend:
        """The back end that owns the parameters."""
        return CPU

    @property
    @abstractmethod
    def parameters(self) -> Sequence[Parameter]:
        """The trainable arrays, which an optimizer updates in place."""

    @abstractmethod
    def bind_input(self, x: Float32Array) -> BoundEnergy:
        """Return this energy bound to the array `x`, which is neither copied nor read yet."""

    def forward(self, x: Float32Array) -> BoundEnergy:
        """Bind this energy to `x` and run the forward pass."""
        bound = self.bind_input(x)
        bound.forward()
        return bound

    def __call__(self, x: ArrayLike) -> Float32Array:
        """Return the energy of each row of `x`, of shape (row_count,)."""
        return self.forward(copy_rows(x, self.backend)).compute_energies()

    def gradient(self, x: ArrayLike) -> Float32Array:
        """Return the gradient of each row's energy with respect to that row, shaped like `x`."""
        return self.forward(copy_rows(x, self.backend)).compute_input_gradient()


def copy_rows(x: ArrayLike, backend: Backend, name: str = "x") -> Float32Array:
    """Return a contiguous float32 copy of a non-empty 2-D array, called `name` in the error."""
    rows = backend.xp.array(x, np.float32, order="C")
    if rows.ndim != 2 or not rows.size:
        raise InputError(f"{name} must be a non-empty 2-D array of rows, got shape {rows.shape}")
    return rows
