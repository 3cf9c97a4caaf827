"""Every estimator resumes from a checkpoint with bitwise identical results."""

import math
from contextlib import suppress

import pytest
from sklearn.base import clone

from dbnpipe import (
    DBM,
    DBN,
    RBM,
    ContrastiveEncoder,
    ConvolutionalRBM,
    DBNClassifier,
    DeepAutoencoder,
    EnergyModel,
    SpikingRBM,
)
from dbnpipe.training.checkpoints import CheckpointManager, Interrupted
from dbnpipe.training.context import FitContext


class InterruptingCheckpointManager(CheckpointManager):
    """Requests a stop after `step_count` steps, and saves no earlier checkpoint."""

    def __init__(self, path, step_count):
        super().__init__(path, interval_seconds=math.inf)
        self.remaining_step_count = step_count

    def maybe_checkpoint(self, create_snapshot, fraction, status):
        if self.remaining_step_count == 0:
            self.request_stop()
        self.remaining_step_count -= 1
        super().maybe_checkpoint(create_snapshot, fraction, status)
        self.next_check_time = 0  # be called again after the next step


@pytest.mark.parametrize(
    "estimator",
    [
        RBM(9, n_iter=3, optimizer="momentum", n_chains=7, k=2, precision="bfloat16"),
        RBM(9, n_iter=3, method="particle", n_chains=7, hidden="drelu"),
        RBM(3, n_iter=5, method="trajectory", n_chains=7, learning_rate=3),
        DBM((9, 5), init="random", data_phase="adiabatic", n_iter=4, k=1),
        DeepAutoencoder((9, 3), init="random", n_iter=40, patience=2, learning_rate=0.3),
        # Pretraining, trials and a fit, and then a restart from PCA
        DeepAutoencoder((9, 3), n_iter="auto", learning_rate=1e-5, pretrain={"n_iter": 1}),
        DBNClassifier((9,), init="random", dropout=0.2, distortion=0.3, batch_size=50),
        DBM((9, 5), init="random", links=[1], n_iter=4, k=1),
        ConvolutionalRBM(3, filter_size=3, n_iter=8),
        EnergyModel(layers=[4], method="pcd", n_iter=8, batch_size=20),
        ContrastiveEncoder([9], head=[4], negatives="bank", n_iter=8, batch_size=20),
        SpikingRBM(9, n_iter=3),
        # These run several training loops in one fit. The DBN's last two have equal shapes.
        DBN((9, 9, 9), n_iter=3),
        DBM((9, 5), n_iter=4, k=1, pretrain={"n_iter": 1}),
        DBNClassifier((9,), n_iter=6, pretrain={"n_iter": 1}),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.usefixtures("single_step_chunks")
def test_repeatedly_interrupted_fit_is_bitwise_identical(estimator, digits, tmp_path, monkeypatch):
    monkeypatch.setattr("dbnpipe.boltzmann.negative_phase.trajectory.FILL_SWEEPS_PER_CHECKPOINT", 2)
    estimator = clone(estimator).set_params(random_state=0)
    x = digits[0][:95]
    y = digits[1][:95]
    estimator.fit(x, y).save(tmp_path / "uninterrupted")

    for interruption_count in range(100):
        step_count = 1 + interruption_count**2
        context = FitContext(InterruptingCheckpointManager(tmp_path / "checkpoint", step_count))
        with suppress(Interrupted):
            estimator.fit(x, y, context=context).save(tmp_path / "resumed")
            break
    assert interruption_count > 3
    # model.json contains the hash of the weights.
    expected = (tmp_path / "uninterrupted/model.json").read_text()
    assert (tmp_path / "resumed/model.json").read_text() == expected


def test_corrupt_checkpoint_is_ignored_with_warning(tmp_path, caplog):
    path = tmp_path / "checkpoint"
    path.write_bytes(b"x" * 99)
    assert CheckpointManager(path, interval_seconds=1).pop_snapshot() is None
    assert "damaged" in caplog.text
