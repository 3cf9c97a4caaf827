"""The steps of an epoch: replayed by the back end, or run from Python one at a time."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float32Array, IndexArray
from dbnpipe.backend.cpu import ThreadAutotuner
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import VALUES_PER_CHUNK, create_chunk_loader, iterate_batches
from dbnpipe.training.conjugate_gradient import take_conjugate_gradient_step
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import Optimizer, compute_schedule_factors, compute_step_variables
from dbnpipe.training.plan import TrainingPlan
from dbnpipe.training.state import TrainingState

# On a GPU, a chunk is long enough to hide the host's work between replays, but quick to capture.
MAX_STEPS_PER_DEVICE_CHUNK = 32
MAX_SWEEPS_PER_DEVICE_CHUNK = 100
MAX_VALUES_PER_DEVICE_CHUNK = 2**22
# On the CPU, it is short enough for prompt checkpoints and progress lines.
MAX_MULTIPLY_ADDS_PER_HOST_CHUNK = 2**29


def take_step(
    objective: Objective,
    optimizer: Optimizer,
    settings: TrainingSettings,
    scale: float,
    variables: Float32Array,
    *batch: NDArray[Any],
) -> None:
    """Update the parameters once, on `scale` times the batch's summed loss, and apply constraints.

    `variables` are from `compute_step_variables`. Conjugate gradients search for their own step
    size, and ignore them and `scale`.
    """
    if settings.optimizer == "cg":
        take_conjugate_gradient_step(objective, batch, settings)
    else:
        if objective.learning_rate_factor != 1:
            factor = objective.learning_rate_factor
            variables = variables * np.array([factor, factor, 1, 1], np.float32)
        gradients = objective.compute_gradients(batch, scale)
        optimizer.apply_step(variables, gradients, settings, objective.backend)
    objective.after_step()


class StepRunner:
    """Runs the steps of a fit: in chunks that the back end replays, if the objective allows it."""

    def __init__(
        self,
        plan: TrainingPlan,
        state: TrainingState,
        settings: TrainingSettings,
        autotuner: ThreadAutotuner,
    ) -> None:
        self.plan = plan
        self.optimizer = state.optimizer
        self.settings = settings
        self.autotuner = autotuner
        objective = state.objective
        self.backend = objective.backend
        self.batch_backend = objective.batch_backend
        self.take_step = partial(take_step, objective, state.optimizer, settings, plan.loss_scale)
        self.is_recorded = (
            objective.is_recordable and not plan.is_sparse and settings.optimizer != "cg"
        )
        if self.is_recorded:
            steps_per_chunk = _choose_steps_per_chunk(plan, objective)
            self.iterate_chunks = create_chunk_loader(
                plan.data, steps_per_chunk * plan.batch_size, self.backend
            )
            self.full_batch_loop, self.last_batch_loop = (
                self.backend.create_loop(self.take_step, state.rng, group_size, autotuner)
                for group_size in (steps_per_chunk, 1)
            )

    def __call__(self, order: IndexArray) -> Iterator[None]:
        """Train on the rows `order`, and yield whenever the state can be saved."""
        plan = self.plan
        step_count = math.ceil(len(order) / plan.batch_size)
        step_indices = self.optimizer.step_count + np.arange(step_count)
        factors = compute_schedule_factors(self.settings, step_indices, plan.step_count)
        variables = self.backend.to_device(
            compute_step_variables(self.settings, plan.learning_rate * factors, step_indices)
        )
        run_steps = self._run_recorded_steps if self.is_recorded else self._run_direct_steps
        return run_steps(order, variables)

    def _run_direct_steps(self, order: IndexArray, variables: Float32Array) -> Iterator[None]:
        batches = iterate_batches(self.plan.data, order, self.plan.batch_size, self.batch_backend)
        for step_variables, batch in zip(variables, batches, strict=True):
            self.autotuner.record_step()
            self.take_step(step_variables, *batch)
            self.optimizer.step_count += 1
            yield

    def _run_recorded_steps(self, order: IndexArray, variables: Float32Array) -> Iterator[None]:
        batch_size = self.plan.batch_size
        for chunk in self.iterate_chunks(order):
            full_count, remainder = divmod(len(chunk[0]), batch_size)
            full_row_count = full_count * batch_size
            if full_count:
                batches = [_split_rows(array[:full_row_count], full_count) for array in chunk]
                self.full_batch_loop(full_count, variables, *batches)
            if remainder:
                batches = [array[None, full_row_count:] for array in chunk]
                self.last_batch_loop(1, variables[full_count:], *batches)
            variables = variables[full_count:]
            self.optimizer.step_count += full_count + bool(remainder)
            yield


def _split_rows(array: NDArray[Any], step_count: int) -> NDArray[Any]:
    return array.reshape(step_count, -1, *array.shape[1:])


def _choose_steps_per_chunk(plan: TrainingPlan, objective: Objective) -> int:
    values_per_step = plan.batch_size * plan.data[0].shape[1]
    if not objective.backend.is_host:
        max_by_work = MAX_SWEEPS_PER_DEVICE_CHUNK // objective.sweeps_per_step
        max_by_size = MAX_VALUES_PER_DEVICE_CHUNK // values_per_step
        return max(min(max_by_work, max_by_size, MAX_STEPS_PER_DEVICE_CHUNK), 1)
    weight_count = sum(math.prod(parameter.shape) for parameter in objective.parameters)
    multiply_adds = weight_count * plan.batch_size * objective.sweeps_per_step
    max_by_work = MAX_MULTIPLY_ADDS_PER_HOST_CHUNK // max(multiply_adds, 1)
    return max(min(max_by_work, VALUES_PER_CHUNK // values_per_step), 1)
