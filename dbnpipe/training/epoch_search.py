"""Selection of the epoch count by cross-validation, for data sets small enough to afford it.

Noisy data overfits early and complex data needs long training, so no fixed count suits both.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dbnpipe.backend import BoolArray
from dbnpipe.backend.cpu import derive_key
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import TrainingData
from dbnpipe.training.checkpoints import CheckpointManager, get_cached_trial
from dbnpipe.training.loop import compute_mean_metrics, fit
from dbnpipe.training.objective import Objective
from dbnpipe.utils.blockwise import RowSubset

CANDIDATE_FRACTIONS = (1 / 27, 1 / 9, 1 / 3, 1)  # of the maximum epoch count
MAX_RELATIVE_LOSS_INCREASE = 0.1  # over the best loss; beyond it, no longer candidate is tried
ERROR_RATE_WEIGHT = 4
FOLD_COUNT = 5
TARGET_VALIDATION_ROWS = 1500  # folds are added until they validate on this many rows in total
MIN_ROWS_FOR_FOLDS = 20


class Trial(NamedTuple):
    """One split of the data for a trial fit."""

    train: TrainingData
    validation: TrainingData


def create_folds(data: TrainingData, seed: int) -> list[Trial]:
    """Return up to `FOLD_COUNT` cross-validation splits, or none if `data` has too few rows."""
    row_count = data[0].shape[0]
    if row_count < MIN_ROWS_FOR_FOLDS:
        return []
    row_folds = np.random.default_rng(seed).permutation(row_count) % FOLD_COUNT
    trial_count = min(FOLD_COUNT, math.ceil(TARGET_VALIDATION_ROWS * FOLD_COUNT / row_count))
    return [
        Trial(_select_rows(data, row_folds != fold), _select_rows(data, row_folds == fold))
        for fold in range(trial_count)
    ]


def find_best_epoch_count(
    make_objective: Callable[[CounterRNG], Objective],
    trials: Sequence[Trial],
    settings: TrainingSettings,
    checkpoints: CheckpointManager | None = None,
) -> int:
    """Return the candidate epoch count with the lowest validation loss, summed over `trials`.

    Parameters
    ----------
    make_objective : callable
        Returns the objective of a new model at its initial parameters.
    trials : sequence of Trial
    settings : TrainingSettings
        `n_iter` is the largest candidate, and `random_state` must be an integer.
    checkpoints : CheckpointManager, optional
        Records the finished trials, so that a resumed search skips them.
    """

    def run_trial(epoch_count: int, trial_index: int) -> float:
        train, validation = trials[trial_index]
        rng = CounterRNG(derive_key(settings.random_state, trial_index))
        objective = make_objective(rng)
        trial_settings = replace(settings, n_iter=epoch_count, verbose=0)
        fit(objective, train, None, trial_settings, rng, checkpoints=checkpoints)
        return _compute_validation_loss(objective, validation)

    max_epoch_count = int(settings.n_iter)
    candidates = {math.ceil(fraction * max_epoch_count) for fraction in CANDIDATE_FRACTIONS}
    losses: dict[int, float] = {}
    for epoch_count in sorted(candidates):
        losses[epoch_count] = sum(
            get_cached_trial(checkpoints, partial(run_trial, epoch_count, trial_index))
            for trial_index in range(len(trials))
        )
        best_loss = min(losses.values())
        if losses[epoch_count] > best_loss + MAX_RELATIVE_LOSS_INCREASE * abs(best_loss):
            break
    return min(losses, key=losses.__getitem__)


def _select_rows(data: TrainingData, mask: BoolArray) -> TrainingData:
    return [RowSubset(rows, np.flatnonzero(mask)) for rows in data]


def _compute_validation_loss(objective: Objective, validation: TrainingData) -> float:
    metrics = compute_mean_metrics(objective, validation, np.arange(validation[0].shape[0]))
    if "error" not in metrics:
        return next(iter(metrics.values()))
    # The cross-entropy alone rises while the error rate still falls, and the latter alone is noisy.
    return ERROR_RATE_WEIGHT * metrics["error"] + metrics["loss"]
