"""`fit` and `fit_batch`: batching, optimizers, schedules, hooks and early stopping."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dbnpipe.errors import InputError
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.loop import fit_batch
from dbnpipe.training.optimizer import Optimizer, compute_schedule_factor
from tests.support import numpy_reference
from tests.support.centroid_objective import CentroidObjective, fit_centroid, make_data


def test_each_epoch_uses_every_row_once_with_equal_scale():
    objective, _ = fit_centroid(range(13), n_iter=2, batch_size=10)
    assert list(map(len, objective.batches)) == [10, 3, 10, 3]
    first_epoch, second_epoch = np.concatenate(objective.batches).reshape(2, 13).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(13))
    assert first_epoch != second_epoch
    assert set(objective.scales) == {0.1}


def test_sample_weight_sets_row_frequencies():
    sample_weight = np.array([0, 2, 1, 0.5, 0.5])
    objective, _ = fit_centroid(range(5), sample_weight=sample_weight, n_iter=1)
    counts = np.bincount(np.int64(objective.batches[0]), minlength=5)
    assert counts[:3].tolist() == [0, 2, 1]
    assert counts[3:].sum() == 1


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adamw"])
def test_optimizer_matches_reference(optimizer):
    objective, _ = fit_centroid([3, 5], n_iter=6, optimizer=optimizer, momentum=0.7)
    gradients = []
    expected = np.zeros(1)
    for _ in range(6):
        gradients.append(expected - 4)
        expected = numpy_reference.run_optimizer(
            optimizer, np.zeros(1), gradients, 0.1, 0, momentum=0.7
        )
    assert_allclose(objective.point, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected_factors"),
    [
        ({}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup": 0.5}, [0.5, 1, 1, 0.5]),
    ],
)
def test_schedule_scales_learning_rate(settings, expected_factors):
    factors = [compute_schedule_factor(TrainingSettings(**settings), step, 4) for step in range(4)]
    assert_allclose(factors, expected_factors)
    objective, _ = fit_centroid([1], n_iter=4, **settings)
    assert objective.point == pytest.approx(1 - np.prod(1 - 0.1 * np.array(expected_factors)))


@pytest.mark.parametrize(("optimizer", "expected"), [("sgd", [0.4, 0.76]), ("cg", [4, 4])])
def test_after_step_runs_once_after_each_update(optimizer, expected):
    objective, _ = fit_centroid([3, 5], n_iter=2, optimizer=optimizer)
    assert objective.points_after_step == pytest.approx(expected, rel=1e-3)


def test_fit_batch_takes_one_step_on_mean_loss_without_warmup():
    objective = CentroidObjective()
    optimizer = Optimizer()
    settings = TrainingSettings(learning_rate=0.1, warmup=0.5, batch_size=1)
    fit_batch(objective, make_data([3, 5]), settings, optimizer)
    assert objective.points_after_step == pytest.approx([0.4])
    assert optimizer.step_count == 1


def test_early_stopping_restores_best_epoch():
    objective, history = fit_centroid([10], validation=[2.71], n_iter=50, patience=2)
    assert len(history) == 5  # the point reaches 2.71 in epoch 3
    assert objective.point == pytest.approx(2.71)


def test_early_stopping_holds_out_rows_without_validation_data():
    objective, history = fit_centroid(range(20), n_iter=2, batch_size=99, patience=5)
    first_epoch, second_epoch = map(set, objective.batches)
    assert first_epoch == second_epoch
    assert len(first_epoch) == 18
    assert "validation_loss" in history[0]


def test_early_stopping_rejects_single_row():
    with pytest.raises(InputError, match=r"validation_fraction=0\.1 of 1 leaves none"):
        fit_centroid([1], patience=1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fit_raises_on_divergence():
    with pytest.raises(InputError, match="centroid diverged; lower its learning_rate"):
        fit_centroid([1], learning_rate=1e6, n_iter=50)


def test_fit_batch_raises_on_divergence():
    settings = TrainingSettings(learning_rate=1e6)
    with pytest.raises(InputError, match=r"lower its learning_rate from 1e\+06"):
        fit_batch(CentroidObjective(), make_data([1e38]), settings, Optimizer())
