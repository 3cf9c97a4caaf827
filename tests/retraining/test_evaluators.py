"""The rows on which the gate compares two regressors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dbnpipe import DBNRegressor
from dbnpipe.datasets.memmap_dataset import MemmapDataset, write_dataset
from dbnpipe.datasets.readers import open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.retraining.evaluators import PredictionEvaluator
from dbnpipe.settings import DataSettings


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    plans = rng.choice(["standard", "enterprise"], 400, p=[0.9, 0.1])
    seats = rng.integers(1, 11, 400)
    prices = np.where(plans == "enterprise", 5000, 9.95 * seats)
    prices[:4] = [1e9, -999, -999, -999]
    return pd.DataFrame({"plan": plans, "seats": seats, "price": prices})


@pytest.fixture
def dataset(table, tmp_path):
    table.to_parquet(tmp_path / "table.parquet")
    source = Source.from_location(tmp_path / "table.parquet", "price")
    with open_training_source(source, DataSettings()) as stream:
        write_dataset(stream, tmp_path, DataSettings())
    return MemmapDataset(tmp_path)


def fit_regressor(table):
    model = DBNRegressor((4,), n_iter=1, init="random", random_state=0)
    return model.fit(table.drop(columns="price"), table.price)


def test_only_invalid_labels_are_left_out(table, dataset):
    evaluator = PredictionEvaluator(dataset, "rmse", fit_regressor(table), None)
    assert_array_equal(evaluator.usable_indices, np.arange(4, 400))


def test_labels_that_only_published_model_predicts_are_compared(table, dataset):
    candidate = fit_regressor(table.assign(plan=table.plan.to_numpy()[::-1]))
    assert candidate.target_limits_[1] < 5000
    evaluator = PredictionEvaluator(dataset, "rmse", candidate, fit_regressor(table))
    assert_array_equal(evaluator.usable_indices, np.arange(4, 400))
