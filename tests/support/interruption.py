"""Interrupting a fit, and resuming it from its checkpoint."""

import pytest
from sklearn.base import clone

from dbnpipe import EpochCallback
from dbnpipe.training.checkpoints import CheckpointManager
from dbnpipe.training.context import FitContext


def fit_with_interruption(model, directory, *data):
    """Return a fitted clone of `model`, whose first `fit` was interrupted in the second epoch."""

    def interrupt_fit(epoch):
        if epoch.number == 2:
            raise KeyboardInterrupt

    def fit_clone(callback):
        context = FitContext(CheckpointManager(directory / "checkpoint", 1e-9))
        return clone(model).set_callbacks(EpochCallback(callback)).fit(*data, context=context)

    with pytest.raises(KeyboardInterrupt):
        fit_clone(interrupt_fit)
    epochs = []
    resumed = fit_clone(lambda epoch: epochs.append(epoch.number))
    assert epochs == list(range(2, model.n_iter + 1))
    return resumed
