"""A one-parameter objective for tests of the training loop."""

import numpy as np

from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.loop import fit
from dbnpipe.training.objective import Objective


class CentroidObjective(Objective):
    """Half the squared distance of the rows from `point`. It records what the loop passes to it."""

    name = "centroid"
    backend = CPU

    def __init__(self):
        self.point = np.zeros(1, np.float32)
        self.parameters = [self.point]
        self.batches = []
        self.scales = []
        self.points_after_step = []

    def get_learning_rate(self, settings):
        return settings.learning_rate

    def compute_gradients(self, batch, scale):
        self.batches.append(batch[0].ravel().tolist())
        self.scales.append(scale)
        yield self.point, scale * (self.point - batch[0]).sum(axis=0)

    def after_step(self):
        self.points_after_step.append(self.point.item())

    def compute_metrics(self, batch):
        return {"loss": ((batch[0] - self.point) ** 2).sum(axis=1) / 2}


def make_data(values):
    """Return `values` as training data of one column."""
    return [np.float32(values)[:, None]]


def fit_centroid(values, *, validation=None, sample_weight=None, checkpoints=None, **settings):
    """Fit a new `CentroidObjective`, and return it with its history."""
    objective = CentroidObjective()
    history = fit(
        objective,
        make_data(values),
        make_data(validation) if validation else None,
        TrainingSettings(**{"learning_rate": 0.1} | settings),
        CounterRNG(0),
        sample_weight=sample_weight,
        checkpoints=checkpoints,
    )
    return objective, history
