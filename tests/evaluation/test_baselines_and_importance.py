"""Baselines and permutation importance, against scikit-learn and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LinearRegression, LogisticRegression

from dbnpipe.evaluation import baselines, importance
from dbnpipe.evaluation.baselines import evaluate_baselines
from dbnpipe.evaluation.importance import compute_permutation_importance
from dbnpipe.evaluation.predictions import compute_metrics
from dbnpipe.evaluation.stratified_sampling import sample_strata
from dbnpipe.tables.schema import Column, Schema
from tests.support.prediction_runs import create_run, sample_rare_class


@pytest.mark.parametrize("seed", range(20))
def test_stratified_sample_keeps_small_strata_and_total_weights(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 10 ** rng.integers(1, 4, 5)) + np.eye(5, dtype=int)[4]
    strata = rng.permutation(np.repeat(np.arange(5), sizes))
    max_row_count = int(rng.integers(5, 400))
    indices, weights = sample_strata(strata, max_row_count)

    limit = max(size for size in range(1, 1001) if sizes.clip(max=size).sum() <= max_row_count)
    assert_array_equal(np.bincount(strata[indices]), sizes.clip(max=limit))
    assert_allclose(np.bincount(strata[indices], weights), sizes)
    assert (np.diff(indices) > 0).all()


def test_baselines_train_on_weighted_training_and_validation_rows(rng):
    x = rng.normal(size=(300, 2))
    y = 3 * x[:, 0] + 10
    weights = rng.random(300) * (np.arange(300) >= 20)
    training_labels = np.where(weights > 0, y, 1e6)
    training_labels[20] = -999
    run = create_run(
        DummyRegressor(),
        (x[:200], training_labels[:200], weights[:200]),
        validation=(x[200:], y[200:], weights[200:]),
        test=(x[:50], y[:50]),
    )
    run.final_model.target_limits_ = np.array([-100, 1e7])
    result = evaluate_baselines(run)

    assert result.training_row_count == result.available_row_count == 279
    expected_mean = np.average(y[21:], weights=weights[21:])
    assert_allclose(result.predictions["mean of the label"].predicted, expected_mean)
    assert_allclose(result.predictions["ridge regression"].predicted, y[:50], atol=0.1)
    assert compute_metrics(result.predictions["boosted trees"])["r2"] > 0.9


def test_subsampled_baselines_keep_class_frequencies_and_share_test_rows(rng, monkeypatch):
    monkeypatch.setattr(baselines, "MAX_TRAINING_ROWS", 200)
    monkeypatch.setattr(baselines, "MAX_TEST_ROWS", 100)
    x, y = sample_rare_class(rng, 2000)
    run = create_run(LogisticRegression(), (x, y), test=(x, y))
    result = evaluate_baselines(run)

    assert (result.training_row_count, result.available_row_count) == (200, 2000)
    frequencies = result.predictions["class frequencies"].probabilities[:, 0]
    assert_allclose(frequencies, np.mean(y == "fraud"))
    expected = run.final_model.estimator.predict_proba(x[::20])
    assert_allclose(result.model_predictions.probabilities, expected)
    assert_allclose(result.predictions["logistic regression"].probabilities, expected, atol=0.06)


def test_boosted_trees_accept_many_categories_and_empty_columns(rng):
    codes = np.r_[np.arange(300).repeat(10), rng.integers(290, 300, 500)]
    x = np.c_[codes, np.full(len(codes), np.nan)]
    names = list(map(str, range(300)))
    columns = [Column("city", "category", names), Column("empty", "number")]
    schema = Schema(columns, ["city", "empty"])
    test_rows = np.array([[298, 1], [299, np.nan], [-1, 0], [np.nan, 0]])
    run = create_run(DummyClassifier(), (x, codes % 2), schema, test=(test_rows, [0, 1, 0, 7]))
    assert_array_equal(evaluate_baselines(run).predictions["boosted trees"].predicted[:2], [0, 1])


def test_images_and_wide_arrays_have_no_baselines_or_importance(rng):
    for column_count, image_shape in ((4, [2, 2]), (301, None)):
        data = rng.random((20, column_count)), np.arange(20) % 2
        run = create_run(DummyClassifier(), data, test=data)
        run.final_model.preprocessor_.image_shape = image_shape
        assert evaluate_baselines(run) is None
        assert compute_permutation_importance(run) is None


def test_importance_of_linear_regression_matches_closed_form(rng):
    x = rng.normal(size=(2000, 3))
    coefficients = np.array([1, 0, 3])
    data = x, x @ coefficients + rng.normal(size=2000)
    result = compute_permutation_importance(create_run(LinearRegression(), data, test=data))
    names, values, _ = zip(*result.columns, strict=True)
    assert (result.metric, result.row_count) == ("rmse", 2000)
    assert names == ("column 3", "column 1", "column 2")
    assert_allclose(values, np.sqrt(1 + 2 * np.array([9, 1, 0])) - 1, atol=0.1)


def test_subsampled_importance_of_rare_class_matches_scikit_learn(rng, monkeypatch):
    monkeypatch.setattr(importance, "MAX_PREDICTED_ROWS", 3000)
    x, y = data = sample_rare_class(rng, 20_000, frequency=0.01)
    run = create_run(LogisticRegression(), data, test=data)
    run.predict_split("test")
    run.final_model.predicted_row_count = 0
    result = compute_permutation_importance(run)
    assert run.final_model.predicted_row_count == 3000

    estimator = run.final_model.estimator
    expected = permutation_importance(
        estimator, x, y, scoring="neg_log_loss", n_repeats=1, random_state=0
    ).importances_mean[0]
    name, value, standard_error = result.columns[0]
    assert name == "column 1"
    assert abs(value - expected) < 3 * standard_error < expected
