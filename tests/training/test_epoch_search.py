"""Selection of the epoch count by cross-validation."""

import numpy as np
import pytest

from dbnpipe.settings import TrainingSettings
from dbnpipe.training.epoch_search import Trial, create_folds, find_best_epoch_count
from tests.support.centroid_objective import CentroidObjective, make_data


@pytest.mark.parametrize(("row_count", "fold_count"), [(19, 0), (20, 5), (4000, 2), (7500, 1)])
def test_fold_count_depends_on_row_count(row_count, fold_count):
    assert len(create_folds(make_data(range(row_count)), seed=0)) == fold_count


def test_folds_partition_rows():
    folds = create_folds(make_data(range(23)), seed=0)
    for train, validation in folds:
        assert sorted(np.vstack([train[0][:], validation[0][:]]).ravel()) == list(range(23))
    validation_rows = np.vstack([fold.validation[0][:] for fold in folds])
    assert sorted(validation_rows.ravel()) == list(range(23))


@pytest.mark.parametrize("expected", [1, 3, 9, 27])
def test_search_selects_epoch_count_with_lowest_validation_loss(expected):
    point_after_expected_epochs = 1 - 0.9**expected
    trial = Trial(make_data([1]), make_data([point_after_expected_epochs]))
    settings = TrainingSettings(n_iter=27, learning_rate=0.1, random_state=0)
    assert find_best_epoch_count(lambda rng: CentroidObjective(), [trial], settings) == expected
