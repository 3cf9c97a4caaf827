"""The decisions that are fixed before the first step of a fit."""

import math
from dataclasses import dataclass

import numpy as np

from dbnpipe.backend import IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.errors import InputError
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import SampleWeights, TrainingData
from dbnpipe.training.device_data import load_on_device
from dbnpipe.training.objective import Objective
from dbnpipe.training.sparse_input import attach_update_intervals, get_csr_rows

# Training metrics are computed on one row in 50, which costs about 1% of an epoch.
MONITOR_ROW_DIVISOR = 50
MIN_MONITOR_ROWS = 100
MAX_MONITOR_ROWS = 10_000


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """The rows, the step counts and the peak learning rate of a fit.

    A resumed fit derives the same plan again, so checkpoints do not store it.
    """

    data: TrainingData
    is_sparse: bool  # whether its inputs are read as `CsrBatch` blocks
    sample_weight: SampleWeights
    train_indices: IndexArray  # the rows of `data` to train on
    monitor_indices: IndexArray  # the fixed subset of them that gives the training metrics
    validation: TrainingData | None  # `data` itself, if early stopping holds out some of its rows
    validation_indices: IndexArray
    batch_size: int
    epoch_count: int
    steps_per_epoch: int
    step_count: int  # of all epochs
    learning_rate: float

    @property
    def loss_scale(self) -> float:
        """The factor of a batch's summed loss. A short last batch has it too: rows weigh alike."""
        return 1 / self.batch_size


def plan_training(
    objective: Objective,
    data: TrainingData,
    validation: TrainingData | None,
    settings: TrainingSettings,
    rng: CounterRNG,
    sample_weight: SampleWeights,
) -> TrainingPlan:
    """Split the rows, and resolve the batch size and the learning rate. See `fit`."""
    row_count = data[0].shape[0]
    train_indices = np.arange(row_count) if sample_weight is None else np.flatnonzero(sample_weight)
    validation_indices = np.arange(validation[0].shape[0] if validation else 0)
    data = load_on_device(data, objective.batch_backend)
    if len(validation_indices):
        assert validation is not None
        validation = load_on_device(validation, objective.batch_backend)
    elif settings.patience:
        validation = data
        train_indices, validation_indices = split_indices(
            train_indices, settings.validation_fraction, rng
        )

    batch_size = settings.get_batch_size(len(train_indices))
    is_autoencoder = any(rows is data[0] for rows in data[1:])  # its targets must be dense
    accepts_csr = objective.accepts_csr and settings.optimizer != "cg" and not is_autoencoder
    if csr_rows := accepts_csr and get_csr_rows(data[0]):
        column_count = data[0].shape[1]
        data = [
            attach_update_intervals(csr_rows, column_count, train_indices, batch_size),
            *data[1:],
        ]
        if validation:
            validation = [get_csr_rows(validation[0]) or validation[0], *validation[1:]]
    epoch_count = int(settings.n_iter)
    steps_per_epoch = math.ceil(len(train_indices) / batch_size)
    return TrainingPlan(
        data=data,
        is_sparse=bool(csr_rows),
        sample_weight=sample_weight,
        train_indices=train_indices,
        monitor_indices=_sample_monitor_indices(train_indices, objective, rng),
        validation=validation,
        validation_indices=validation_indices,
        batch_size=batch_size,
        epoch_count=epoch_count,
        steps_per_epoch=steps_per_epoch,
        step_count=epoch_count * steps_per_epoch,
        learning_rate=objective.get_learning_rate(settings),
    )


def split_indices(
    indices: IndexArray, validation_fraction: float, rng: CounterRNG
) -> tuple[IndexArray, IndexArray]:
    """Shuffle `indices` in place, and return the training part and the validation part."""
    rng.spawn_generator().shuffle(indices)
    validation_count = math.ceil(validation_fraction * len(indices))
    if validation_count == len(indices):
        raise InputError(
            f"early stopping needs more rows: validation_fraction={validation_fraction} of "
            f"{len(indices)} leaves none for training"
        )
    return indices[validation_count:], indices[:validation_count]


def _sample_monitor_indices(
    train_indices: IndexArray, objective: Objective, rng: CounterRNG
) -> IndexArray:
    train_count = len(train_indices)
    monitor_count = min(max(MIN_MONITOR_ROWS, train_count // MONITOR_ROW_DIVISOR), MAX_MONITOR_ROWS)
    return train_indices[
        rng.sample_indices(train_count, objective.monitor_row_count or monitor_count)
    ]
