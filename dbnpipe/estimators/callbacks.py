"""The estimators' side of scikit-learn's callback protocol, and a callback for plain functions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.callback import CallbackContext, FitCallback, with_callbacks

from dbnpipe.errors import InputError
from dbnpipe.training.callbacks import FitCallbacks, StageCallbacks
from dbnpipe.training.context import FitContext
from dbnpipe.training.state import History

# Returns the fitted attributes that `fit` sets only after training, from the current parameters.
type AttributeGetter = Callable[[], Mapping[str, Any]]


class Epoch(NamedTuple):
    """A finished epoch, as `EpochCallback` reports it.

    Attributes
    ----------
    stage : str
        The name of the training loop, such as "layer 1: RBM 64-100" or
        "classifier 64-100-10".
    number : int
        Counts from 1 in each stage.
    metrics : dict of str to float
        The epoch's entry in `history_`.
    estimator : estimator
        A fitted copy of the model that the stage trains, with the weights after this epoch. For a
        layer of a `DBN`, it is the DBN up to that layer. Its methods take raw rows.
    """

    stage: str
    number: int
    metrics: dict[str, float]
    estimator: Any


class EpochCallback(FitCallback):
    """Call a function after each epoch. Pass it to an estimator's `set_callbacks`.

    Parameters
    ----------
    function : callable
        Takes an `Epoch`. If it returns True, the current stage ends, and any later one starts.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import RBM, EpochCallback
    >>> stop_after_two = EpochCallback(lambda epoch: epoch.number == 2)
    >>> rbm = RBM(16, n_iter=50).set_callbacks(stop_after_two).fit(load_digits().data)
    >>> len(rbm.history_)
    2
    """

    def __init__(self, function: Callable[[Epoch], object]) -> None:
        if not callable(function):
            raise InputError(f"function must be callable, got {type(function).__name__}")
        self.function = function

    def on_fit_task_end(self, estimator: object, context: CallbackContext) -> bool:
        """Call `function` if `context` is that of an epoch, and return whether to stop."""
        if not hasattr(context, "get_snapshot"):
            return False
        metrics = context.metrics
        stage = context.parent.task_name
        result = self.function(Epoch(stage, metrics["epoch"], metrics, context.get_snapshot()))
        # Other true values, such as the result of a file's `write`, do not stop training.
        return result is True or result is np.True_

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as in `sklearn.clone`; `function` may hold an open file


@contextmanager
def report_fit(estimator: Any, X: object, y: object, context: FitContext) -> Iterator[FitContext]:
    """Report the block as the root task of `estimator`, and yield `context` with its callbacks."""
    if not hasattr(estimator, "_skl_callbacks"):
        yield context
        return
    try:
        root = estimator._init_callback_context(max_subtasks=None)
        callbacks = FitCallbacks(root, estimator, X, y)
        callbacks.begin_task(root)
        yield replace(context, callbacks=callbacks)
        callbacks.end_task(root, dict)
    finally:
        with_callbacks(lambda _: None)(estimator)  # the public way to run the `teardown` hooks


def create_stage_callbacks(
    estimator: Any, context: FitContext, get_attributes: AttributeGetter
) -> StageCallbacks | None:
    """Return the callbacks of a training loop of `estimator`, or None if `context` has none."""

    def create_current_snapshot(history: History) -> object:
        estimator.history_ = history  # `get_attributes` may read it
        return create_snapshot(estimator, get_attributes())

    callbacks = context.callbacks
    return StageCallbacks(callbacks, create_current_snapshot) if callbacks else None


def create_snapshot[T](estimator: T, attributes: Mapping[str, Any]) -> T:
    """Copy `estimator`, with `attributes` and without callbacks. They share no fitted state."""
    state = {name: value for name, value in vars(estimator).items() if "callback" not in name}
    fitted_state = {name: value for name, value in state.items() if name.endswith("_")}
    snapshot = copy(estimator)
    snapshot.__dict__ = state | deepcopy(fitted_state | dict(attributes))
    return snapshot
