"""Nonlinear conjugate gradients on one batch, by SciPy on the host."""

from collections.abc import Iterable

import numpy as np
lazy from scipy.optimize import minimize

from dbnpipe.backend import Backend, Float64Array, Parameter
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import Batch
from dbnpipe.training.objective import Objective
from dbnpipe.utils.thread_limits import limit_blas_threads

DEFAULT_LINE_SEARCH_COUNT = 3


def take_conjugate_gradient_step(
    objective: Objective, batch: Batch, settings: TrainingSettings
) -> None:
    """Update the parameters by a few line searches on the mean loss of `batch`.

    The loss is the last of the objective's metrics, plus L2 decay of the weight matrices.
    """
    backend = objective.backend
    parameters = objective.parameters
    initial_values = [backend.copy_to_host(parameter) for parameter in parameters]
    split_indices = np.cumsum([values.size for values in initial_values])[:-1]
    decay_rates = np.hstack(
        [
            np.full(values.size, settings.weight_decay if values.ndim == 2 else 0.0)
            for values in initial_values
        ]
    )

    def assign_parameters(point: Float64Array) -> None:
        for parameter, values in zip(parameters, np.split(point, split_indices), strict=True):
            backend.assign(parameter, values.astype(np.float32).reshape(parameter.shape))

    def compute_loss_and_gradient(point: Float64Array) -> tuple[float, Float64Array]:
        assign_parameters(point)
        gradients = {id(parameter): backend.zeros_like(parameter) for parameter in parameters}
        for parameter, gradient in objective.compute_gradients(batch, 1 / len(batch[0])):
            backend.accumulate_gradient(gradients[id(parameter)], gradient)
        *_, losses = objective.compute_metrics(batch).values()
        loss = float(losses.mean(dtype=float)) + decay_rates @ point**2 / 2
        return loss, _flatten_parameters(gradients.values(), backend) + decay_rates * point

    initial_point = np.hstack([values.ravel() for values in initial_values], dtype=float)
    options = {"maxiter": getattr(settings, "line_searches", DEFAULT_LINE_SEARCH_COUNT), "gtol": 0}
    with limit_blas_threads():
        result = minimize(
            compute_loss_and_gradient, initial_point, jac=True, method="CG", options=options
        )
    assign_parameters(result.x)


def _flatten_parameters(parameters: Iterable[Parameter], backend: Backend) -> Float64Array:
    arrays = [backend.copy_to_host(parameter).ravel() for parameter in parameters]
    return np.hstack(arrays, dtype=float)
