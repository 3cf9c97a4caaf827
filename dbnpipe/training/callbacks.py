"""Reporting of stages and epochs to scikit-learn's callbacks.

The tasks of a fit form a tree. The root has one task per stage, which is one run of the training
loop, and a stage has one task per epoch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

lazy from sklearn.callback import CallbackContext

from dbnpipe.training.state import History


@dataclass(frozen=True)
class FitCallbacks:
    """The callbacks of one call of an estimator's `fit`.

    Attributes
    ----------
    root : CallbackContext
        Holds the callbacks.
    estimator : estimator
        The one on which they were set.
    X, y
        As passed to its `fit`.
    stage_format : str
        Converts the objective's name to that of the stage.
    is_pretraining : bool
        Whether the stage trains a model that only initializes `estimator` or its lower layers.
    wrap_snapshot : callable
        Converts a snapshot of one layer to a snapshot of its stack.
    """

    root: CallbackContext
    estimator: object
    X: object
    y: object
    stage_format: str = "{}"
    is_pretraining: bool = False
    wrap_snapshot: Callable[[Any], Any] = lambda snapshot: snapshot

    def begin_task(self, task: CallbackContext) -> None:
        """Call each callback's `on_fit_task_begin`."""
        task.call_on_fit_task_begin(estimator=self.estimator, X=self.X, y=self.y)

    def end_task(
        self, task: CallbackContext, get_attributes: Callable[[], dict[str, Any]] | None = None
    ) -> bool:
        """Call each callback's `on_fit_task_end`, and return whether one requests a stop.

        `get_attributes` returns the attributes of the `fitted_estimator` that a callback may take.
        """
        return task.call_on_fit_task_end(
            estimator=self.estimator, X=self.X, y=self.y, reconstruction_attributes=get_attributes
        )


@dataclass
class StageCallbacks:
    """The callbacks of one run of the training loop.

    Attributes
    ----------
    callbacks : FitCallbacks
    create_snapshot : callable
        Takes the history so far, and returns a fitted copy of the estimator that is training.
    """

    callbacks: FitCallbacks
    create_snapshot: Callable[[History], Any]

    @contextmanager
    def report_stage(self, objective_name: str, epoch_count: int) -> Iterator[None]:
        """Report the block as a stage of at most `epoch_count` epochs."""
        name = self.callbacks.stage_format.format(objective_name)
        self._stage = self.callbacks.root.subcontext(name, max_subtasks=epoch_count)
        self.callbacks.begin_task(self._stage)
        yield
        self.callbacks.end_task(self._stage)

    def begin_epoch(self) -> None:
        """Report the start of an epoch."""
        self._epoch = self._stage.subcontext("epoch")
        self.callbacks.begin_task(self._epoch)

    def end_epoch(self, history: History) -> bool:
        """Report the last epoch of `history`, and return whether a callback requests a stop."""
        callbacks = self.callbacks
        get_snapshot = cache(lambda: callbacks.wrap_snapshot(self.create_snapshot(history)))
        # scikit-learn's hooks have no parameter for metrics, or for a model of another class.
        self._epoch.metrics = dict(history[-1])
        self._epoch.get_snapshot = get_snapshot
        get_attributes = None if callbacks.is_pretraining else lambda: vars(get_snapshot())
        try:
            return callbacks.end_task(self._epoch, get_attributes)
        finally:
            del self._epoch.get_snapshot  # a later call would copy the weights of a later epoch
