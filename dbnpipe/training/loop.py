"""The training loop. `fit` runs epochs, and `steps` runs the steps of each."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from time import monotonic

import numpy as np

from dbnpipe.backend import IndexArray
from dbnpipe.backend.cpu import ThreadAutotuner
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.errors import InputError
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import (
    Batch,
    SampleWeights,
    TrainingData,
    group_by_length,
    iterate_batches,
    shuffle_epoch,
    transfer_batch,
)
from dbnpipe.training.callbacks import StageCallbacks
from dbnpipe.training.checkpoints import CheckpointManager, mark_training
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import Optimizer, compute_schedule_factor, compute_step_variables
from dbnpipe.training.plan import TrainingPlan, plan_training
from dbnpipe.training.progress import ProgressCallback, display_progress, format_status
from dbnpipe.training.state import History, TrainingState
from dbnpipe.training.steps import StepRunner, take_step

EVALUATION_BATCH_SIZE = 500
DEVICE_EVALUATION_VALUES = 2**22  # per batch, on a GPU


def fit(
    objective: Objective,
    data: TrainingData,
    validation: TrainingData | None,
    settings: TrainingSettings,
    rng: CounterRNG,
    *,
    sample_weight: SampleWeights = None,
    checkpoints: CheckpointManager | None = None,
    callbacks: StageCallbacks | None = None,
) -> History:
    """Train the parameters of `objective` in place.

    Parameters
    ----------
    objective : Objective
    data : sequence of Rows
        The inputs, of shape (row_count, column_count), followed by any targets.
    validation : sequence of Rows, or None
        Evaluated after each epoch. Without it, early stopping holds out part of `data`.
    settings : TrainingSettings
        `n_iter` must be a number.
    rng : CounterRNG
        Shuffles the rows. It must be the objective's own, as checkpoints save only this one.
    sample_weight : ndarray of shape (row_count,), optional
        The relative frequency with which each row is drawn.
    checkpoints : CheckpointManager, optional
        Resumes an interrupted fit, and saves the state periodically.
    callbacks : StageCallbacks, optional
        Notified of each epoch, after which they may stop training.

    Returns
    -------
    history : list of dict
        The metrics of each epoch.

    Raises
    ------
    InputError
        If training diverges.
    Interrupted
        If `checkpoints` receives a stop request.
    """
    plan = plan_training(objective, data, validation, settings, rng, sample_weight)
    state = TrainingState(objective, rng)
    snapshot = checkpoints.pop_snapshot() if checkpoints else None
    if snapshot:
        state.restore_snapshot(snapshot)

    with (
        callbacks.report_stage(objective.name, plan.epoch_count) if callbacks else nullcontext(),
        display_progress(objective.name, plan.step_count, settings.verbose) as update_progress,
        _use_training_numerics(objective, settings),
        ThreadAutotuner() as autotuner,
        mark_training(checkpoints),
    ):
        run_steps = StepRunner(plan, state, settings, autotuner)
        shuffle_rows = lru_cache(1)(partial(_shuffle_rows, plan))
        for _ in range(len(state.history), plan.epoch_count):
            if callbacks:
                callbacks.begin_epoch()
            order = _shuffle_remaining_rows(plan, state, shuffle_rows)
            _train_epoch(plan, state, run_steps(order), update_progress, checkpoints)
            if not objective.backend.is_host:  # shuffle for the next epoch while the GPU works
                shuffle_rows(rng.derive_key(rng.seed, rng.counter + 1))
            last_index = state.optimizer.step_count - 1
            objective.after_epoch(compute_schedule_factor(settings, last_index, plan.step_count))
            validation_scores = _evaluate_epoch(plan, state)
            if update_progress:
                update_progress(state.optimizer.step_count, state.history[-1])
            if settings.patience:
                state.record_validation_scores(validation_scores)
            if callbacks and callbacks.end_epoch(state.history):
                break
            if settings.patience and state.epochs_without_improvement >= settings.patience:
                break
    state.restore_best_parameters()
    return state.history


def fit_batch(
    objective: Objective, batch: Batch, settings: TrainingSettings, optimizer: Optimizer
) -> None:
    """Take one step on the mean loss of the host arrays `batch`, at the peak learning rate."""
    learning_rate = objective.get_learning_rate(settings)
    batch = transfer_batch(batch, objective.backend)
    variables = objective.backend.to_device(
        compute_step_variables(
            settings, np.array([learning_rate]), np.array([optimizer.step_count])
        )
    )
    with _use_training_numerics(objective, settings):
        take_step(objective, optimizer, settings, 1 / len(batch[0]), variables[0], *batch)
    optimizer.step_count += 1
    _check_finite_parameters(objective, learning_rate)


def compute_mean_metrics(
    objective: Objective, data: TrainingData, indices: IndexArray
) -> dict[str, float]:
    """Average the objective's metrics over the rows `indices` of `data`."""
    batch_size = EVALUATION_BATCH_SIZE
    if not objective.batch_backend.is_host:
        batch_size = max(batch_size, DEVICE_EVALUATION_VALUES // data[0].shape[1])
    batch_size = min(batch_size, max(len(indices), 1))
    sums: Counter[str] = Counter()
    for batch in iterate_batches(data, indices, batch_size, objective.batch_backend):
        metrics = objective.compute_metrics(batch)
        sums.update({name: values.sum(dtype=float) for name, values in metrics.items()})
    return {name: float(total / len(indices)) for name, total in sums.items()}


def _train_epoch(
    plan: TrainingPlan,
    state: TrainingState,
    steps: Iterator[None],
    update_progress: ProgressCallback | None,
    checkpoints: CheckpointManager | None,
) -> None:
    """Take the steps of one epoch, or those that remained when it was interrupted."""
    objective = state.objective
    optimizer = state.optimizer
    latest_metrics = state.history[-1] if state.history else {}
    for _ in steps:
        if update_progress:
            update_progress(optimizer.step_count, latest_metrics)
        if checkpoints and monotonic() >= checkpoints.next_check_time:
            fraction = optimizer.step_count / plan.step_count
            status = format_status(objective.name, latest_metrics)
            checkpoints.maybe_checkpoint(state.create_snapshot, fraction, status)
    state.shuffle_key = None


def _shuffle_rows(plan: TrainingPlan, key: int) -> IndexArray:
    generator = np.random.default_rng(key)
    order = shuffle_epoch(plan.train_indices, plan.sample_weight, generator)
    if (lengths := getattr(plan.data[0], "lengths", None)) is not None:
        order = group_by_length(order, lengths, plan.batch_size, generator)
    return order


def _shuffle_remaining_rows(
    plan: TrainingPlan, state: TrainingState, shuffle_rows: Callable[[int], IndexArray]
) -> IndexArray:
    """Return this epoch's row order, without the rows that a resumed fit has already used."""
    if state.shuffle_key is None:
        state.shuffle_key = state.rng.next_key()
    completed_steps = state.optimizer.step_count - len(state.history) * plan.steps_per_epoch
    return shuffle_rows(state.shuffle_key)[completed_steps * plan.batch_size :]


def _evaluate_epoch(plan: TrainingPlan, state: TrainingState) -> list[float]:
    """Append the metrics of the finished epoch to the history, and return the validation ones."""
    objective = state.objective
    _check_finite_parameters(objective, plan.learning_rate)
    validation_metrics = {}
    if plan.validation:
        validation_metrics = compute_mean_metrics(
            objective, plan.validation, plan.validation_indices
        )
    metrics = {
        "epoch": len(state.history) + 1,
        **compute_mean_metrics(objective, plan.data, plan.monitor_indices),
        **objective.get_diagnostics(),
        **{f"validation_{name}": value for name, value in validation_metrics.items()},
    }
    if not all(map(math.isfinite, metrics.values())):
        raise _make_divergence_error(objective, plan.learning_rate)
    state.history.append(metrics)
    return list(validation_metrics.values())


@contextmanager
def _use_training_numerics(objective: Objective, settings: TrainingSettings) -> Iterator[None]:
    """Apply `settings.precision`, and silence overflow warnings: divergence raises an error."""
    matrix_type = objective.backend.matrix_type
    matrices = [value for value in objective.parameters if isinstance(value, matrix_type)]
    precision = "float32" if settings.precision == "auto" else settings.precision
    try:
        for matrix in matrices:
            matrix.set_training_precision(precision)
        with np.errstate(over="ignore", invalid="ignore"):
            yield
    finally:
        for matrix in matrices:
            matrix.set_training_precision(None)


def _check_finite_parameters(objective: Objective, learning_rate: float) -> None:
    if not all(map(objective.backend.is_finite, objective.parameters)):
        raise _make_divergence_error(objective, learning_rate)


def _make_divergence_error(objective: Objective, learning_rate: float) -> InputError:
    return InputError(
        f"{objective.name} diverged; lower its learning_rate from {learning_rate:.3g}"
    )
