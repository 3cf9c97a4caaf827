"""The mutable state of a fit, and its conversion to and from a checkpoint's snapshot."""

import math
from dataclasses import dataclass, field
from itertools import chain

from dbnpipe.backend import Float32Array, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.training.checkpoint_file import LoopState, Snapshot
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import Optimizer

type History = list[dict[str, float]]  # the metrics of each epoch


@dataclass
class TrainingState:
    """Everything that changes during a fit.

    Attributes
    ----------
    objective : Objective
        Holds the parameters and the persistent arrays.
    rng : CounterRNG
    optimizer : Optimizer
    history : History
        One entry per finished epoch.
    shuffle_key : int or None
        The seed of the current epoch's row order. None between epochs.
    best_parameters : list of ndarray
        Under early stopping, host copies of the parameters after the best epoch so far.
    best_scores : list of float
        The lowest validation metrics so far.
    epochs_without_improvement : int
        The number of epochs since then.
    """

    objective: Objective
    rng: CounterRNG
    optimizer: Optimizer = field(default_factory=Optimizer)
    history: History = field(default_factory=list)
    shuffle_key: int | None = None
    best_parameters: list[Float32Array] = field(default_factory=list)
    best_scores: list[float] = field(default_factory=lambda: [math.inf])
    epochs_without_improvement: int = 0

    def record_validation_scores(self, scores: list[float]) -> None:
        """Copy the parameters if `scores` are the lowest so far, in lexicographic order.

        See also `Objective.score_tolerance`.
        """
        best_score = self.best_scores[0]
        is_close = scores[0] - best_score < self.objective.score_tolerance * abs(best_score)
        if scores < self.best_scores or is_close:
            copy_to_host = self.objective.backend.copy_to_host
            self.best_parameters = list(map(copy_to_host, self.objective.parameters))
            self.best_scores = min(scores, self.best_scores)
            self.epochs_without_improvement = 0
        else:
            self.epochs_without_improvement += 1

    def restore_best_parameters(self) -> None:
        """Reset the parameters to those of the best epoch, if any scores were recorded."""
        for parameter, values in zip(self.objective.parameters, self.best_parameters, strict=False):
            self.objective.backend.assign(parameter, values)

    def create_snapshot(self) -> Snapshot:
        """Copy the state to the host."""
        objective = self.objective
        moments = self.optimizer.moments
        loop_state = LoopState(
            history=self.history,
            shuffle_key=self.shuffle_key,
            best_scores=self.best_scores,
            epochs_without_improvement=self.epochs_without_improvement,
            rng_counter=self.rng.counter,
            step_count=self.optimizer.step_count,
            moment_counts=list(map(len, moments)),
        )
        device_arrays = chain(objective.parameters, objective.persistent_arrays, *moments)
        host_arrays = [objective.backend.copy_to_host(array) for array in device_arrays]
        return Snapshot(loop_state, host_arrays + self.best_parameters)

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Overwrite the state, including the objective's arrays, with `snapshot`."""
        loop_state = snapshot.loop_state
        self.history = loop_state.history
        self.shuffle_key = loop_state.shuffle_key
        self.best_scores = loop_state.best_scores
        self.epochs_without_improvement = loop_state.epochs_without_improvement
        self.rng.counter = loop_state.rng_counter
        self.optimizer.step_count = loop_state.step_count

        host_arrays = iter(snapshot.arrays)
        for array in chain(self.objective.parameters, self.objective.persistent_arrays):
            self.objective.backend.assign(array, next(host_arrays))
        self.optimizer.moments = [
            [self._create_moment(next(host_arrays)) for _ in range(moment_count)]
            for moment_count in loop_state.moment_counts
        ]
        self.best_parameters = list(host_arrays)

    def _create_moment(self, values: Float32Array) -> Parameter:
        backend = self.objective.backend
        return backend.pack_matrix(values) if values.ndim == 2 else backend.to_device(values.copy())
