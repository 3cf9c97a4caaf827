"""Verification of an energy's analytic gradients by central finite differences."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
from numpy.typing import ArrayLike

from dbnpipe.backend import Float32Array, Float64Array, Gradient, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies.base import Energy, copy_rows
from dbnpipe.energies.custom import Custom
from dbnpipe.errors import InputError

# A large step has truncation error and a small one rounding error, so the best of these counts.
STEP_SIZES = 10.0 ** np.arange(1, -5, -0.5)
DIRECTION_COUNT = 4


def check_gradients(energy: Energy, x: ArrayLike, tolerance: float = 0.02) -> dict[str, float]:
    """Compare the gradients of `energy` with finite differences along random directions.

    Parameters
    ----------
    energy : Energy
        Not modified.
    x : array-like of shape (row_count, column_count)
        The rows at which to compare.
    tolerance : float
        The largest relative error that passes.

    Returns
    -------
    errors : dict of str to float
        The relative error of the gradient with respect to "the rows", "parameter 0", and so on.

    Raises
    ------
    InputError
        If an error exceeds `tolerance`, or an energy is not finite.
    """
    energy = deepcopy(energy)
    rows = copy_rows(x, energy.backend)
    rng = CounterRNG(0)
    row_weights = rng.sample_normal((1, len(rows)), 1)[0]
    is_finite = np.isfinite(energy(rows))
    if not is_finite.all():
        raise InputError(f"the energy of row {is_finite.argmin()} is not finite")

    errors = {}
    if not isinstance(energy, Custom) or energy.by_rows:
        errors["the rows"] = _compute_input_error(energy, rows, rng)
    gradients = energy.forward(rows).compute_parameter_gradients(row_weights)
    for index, (parameter, gradient) in enumerate(gradients):
        errors[f"parameter {index}"] = _compute_parameter_error(
            energy, rows, row_weights, parameter, gradient, rng
        )

    for name, error in errors.items():
        if not error <= tolerance:
            raise InputError(
                f"the gradient with respect to {name} differs from finite differences by "
                f"{error:.0%} (tolerance={tolerance})"
            )
    return errors


def _compute_input_error(energy: Energy, rows: Float32Array, rng: CounterRNG) -> float:
    """Return the relative error of ``energy.gradient(rows)``."""
    directions = [rng.sample_normal(rows.shape, 1) for _ in range(DIRECTION_COUNT)]
    gradient = energy.gradient(rows)
    analytic = np.array([np.sum(gradient * direction, axis=1) for direction in directions])
    return _compute_relative_error(lambda offset: energy(rows + offset), directions, analytic)


def _compute_parameter_error(
    energy: Energy,
    rows: Float32Array,
    row_weights: Float32Array,
    parameter: Parameter,
    gradient: Gradient,
    rng: CounterRNG,
) -> float:
    """Return the relative error of `gradient`, that of ``sum(row_weights * energy(rows))``."""
    backend = energy.backend
    initial_values = backend.copy_to_host(parameter)

    def compute_weighted_energy(offset: Float32Array) -> float:
        backend.assign(parameter, initial_values + offset)
        total = np.sum(energy(rows) * row_weights, dtype=float)
        backend.assign(parameter, initial_values)
        return float(total)

    accumulator = backend.zeros_like(parameter)
    backend.accumulate_gradient(accumulator, gradient)
    dense_gradient = backend.copy_to_host(accumulator)
    normals = rng.sample_normal((DIRECTION_COUNT, initial_values.size), 1)
    directions = list(normals.reshape(-1, *initial_values.shape))
    analytic = np.array(
        [np.sum(dense_gradient * direction, dtype=float) for direction in directions]
    )
    return _compute_relative_error(compute_weighted_energy, directions, analytic)


def _compute_relative_error(
    function: Callable[[Float32Array], Float32Array | float],
    directions: list[Float32Array],
    analytic: Float32Array | Float64Array,
) -> float:
    """Return the smallest relative error of `analytic` over `STEP_SIZES`.

    `analytic` holds the derivative of ``function(offset)`` at 0 along each of `directions`.
    """

    def estimate_derivatives(step_size: float) -> Float64Array:
        differences = [
            np.subtract(function(step_size * direction), function(-step_size * direction))
            for direction in directions
        ]
        return np.array(differences, float) / (2 * step_size)

    with np.errstate(all="ignore"):  # a large step may leave the function's domain
        estimates = [estimate_derivatives(step_size) for step_size in STEP_SIZES.tolist()]
        # Tiny steps round to a difference of zero, which would confirm a wrong gradient of zero.
        if any(estimate.any() for estimate in estimates):
            estimates = [estimate for estimate in estimates if estimate.any()]
        norms = [np.linalg.norm(estimate) for estimate in estimates]
        distances = [np.linalg.norm(estimate - analytic) for estimate in estimates]
        errors = np.divide(distances, np.maximum(norms, np.linalg.norm(analytic) + 1e-30))
    return float(np.fmin.reduce(errors))
