"""An energy defined by the user's functions of NumPy arrays. It always runs on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dbnpipe.backend import Float32Array
from dbnpipe.energies.base import BoundEnergy, Energy, GradientCalls, ParameterGradients
from dbnpipe.errors import InputError


@dataclass(eq=False, init=False)
class Custom(Energy):
    """An energy given as plain functions. In each, ``x`` has the shape (row_count, column_count).

    Parameters
    ----------
    energy : callable
        ``energy(x, *values)`` returns the energies, of shape (row_count,).
    by_rows : callable, optional
        ``by_rows(x, *values)`` returns the gradient with respect to ``x``, of the same shape.
        Training and gradient-based samplers need it.
    by_values : callable, optional
        ``by_values(x, weights, *values)`` returns a list with the gradient of
        ``sum(weights * energy(x, *values))`` with respect to each of `values`. Training needs it.
    values : sequence of array-like
        The initial parameters, which are copied as float32.
    """

    energy: Callable[..., ArrayLike]
    by_rows: Callable[..., ArrayLike] | None
    by_values: Callable[..., Sequence[ArrayLike]] | None
    values: list[Float32Array]

    def __init__(
        self,
        energy: Callable[..., ArrayLike],
        by_rows: Callable[..., ArrayLike] | None = None,
        by_values: Callable[..., Sequence[ArrayLike]] | None = None,
        values: Sequence[ArrayLike] = (),
    ) -> None:
        self.energy = energy
        self.by_rows = by_rows
        self.by_values = by_values
        self.values = [np.array(value, np.float32, order="C") for value in values]

    @property
    def parameters(self) -> list[Float32Array]:
        return [value.reshape(-1) for value in self.values]

    def bind_input(self, x: Float32Array) -> BoundEnergy:
        return BoundCustom(self, x)


class BoundCustom:
    """The `BoundEnergy` of `Custom`, which validates what the user's functions return."""

    def __init__(self, custom: Custom, x: Float32Array) -> None:
        self.custom = custom
        self.x = x

    def forward(self) -> None:
        """Do nothing: the user's functions share no intermediate results."""

    def compute_energies(self) -> Float32Array:
        energies = self.custom.energy(self.x, *self.custom.values)
        return _copy_result(energies, self.x.shape[:1], "energy")

    def compute_input_gradient(self) -> Float32Array:
        if self.custom.by_rows is None:
            raise InputError("the gradient with respect to the rows is needed, but by_rows is None")
        gradient = self.custom.by_rows(self.x, *self.custom.values)
        return _copy_result(gradient, self.x.shape, "by_rows")

    def compute_parameter_gradients(self, row_weights: Float32Array) -> ParameterGradients:
        custom = self.custom
        results = custom.by_values(self.x, row_weights, *custom.values) if custom.by_values else ()
        if len(results) != len(custom.values):
            raise InputError(
                f"by_values must return a list of {len(custom.values)} gradients, one for each "
                f"of values, got {len(results)}"
            )
        gradients = [
            _copy_result(results[index], value.shape, f"by_values[{index}]").ravel()
            for index, value in enumerate(custom.values)
        ]
        return zip(custom.parameters, gradients, strict=True)

    def list_gradient_calls(self, out: Float32Array, *, accumulate: bool) -> GradientCalls | None:
        return None


def _copy_result(result: ArrayLike, expected_shape: tuple[int, ...], name: str) -> Float32Array:
    """Check the shape of `result`, and copy it, because a function may return its own argument."""
    array = np.array(result, np.float32, order="C")
    if array.shape != expected_shape:
        raise InputError(f"{name} returned shape {array.shape}, expected {expected_shape}")
    return array
