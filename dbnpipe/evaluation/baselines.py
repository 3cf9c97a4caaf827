"""Standard scikit-learn models, trained and tested on the same rows as a run's final model."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits
lazy from sklearn.dummy import DummyClassifier, DummyRegressor
lazy from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
lazy from sklearn.linear_model import LogisticRegression, Ridge
lazy from sklearn.preprocessing import StandardScaler

from dbnpipe.backend import BoolArray, Float64Array, IndexArray
from dbnpipe.evaluation.columns import get_categorical_mask
from dbnpipe.evaluation.predictions import Predictions, index_labels
from dbnpipe.evaluation.run_result import RunResult
from dbnpipe.evaluation.stratified_sampling import sample_strata
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.utils.blockwise import subsample_evenly, to_dense

MAX_TRAINING_ROWS = 50_000
MIN_TRAINING_ROWS = 1000  # the limits on values do not reduce the rows below this
MAX_TEST_ROWS = 20_000
MAX_RAW_VALUES = 2_000_000  # rows times raw columns times trees per boosting round
MAX_SCALED_VALUES = 10_000_000  # rows times one-hot expanded columns
MAX_CLASS_COUNT = 30  # boosting grows one tree per class and round
MAX_TREE_CATEGORIES = 255  # scikit-learn's limit
MIN_LEAF_COUNT = 4
MAX_LEAF_COUNT = 31  # scikit-learn's default
# Splitting a node takes the time of one histogram per column, plus that of NODE_OVERHEAD more.
NODE_OVERHEAD = 30
MAX_HISTOGRAMS_PER_ROUND = 12_000
TREE_SETTINGS = {
    # Half of the default rounds at twice the rate take half the time, for nearly the same loss.
    "max_iter": 50,
    "learning_rate": 0.2,
    "l2_regularization": 1.0,  # without it, the leaves of a rare class can diverge
    "early_stopping": False,  # it would withhold training rows
    "random_state": 0,
}


class Baselines(NamedTuple):
    """The result of `evaluate_baselines`."""

    model_predictions: Predictions  # of the final model, on the same test rows
    predictions: dict[str, Predictions]  # by display name
    training_row_count: int
    available_row_count: int  # more than `training_row_count` if the rows were subsampled


class _TrainingSet(NamedTuple):
    rows: NDArray[Any]  # raw
    targets: NDArray[Any]  # as in `Predictions`
    weights: Float64Array  # with a mean of 1
    available_row_count: int


def evaluate_baselines(run: RunResult) -> Baselines | None:
    """Train boosted trees, a linear model and a constant on the training and validation rows.

    Returns None unless `run.has_tabular_predictions`, or with more than `MAX_CLASS_COUNT` classes.
    """
    if not run.has_tabular_predictions:
        return None
    model_predictions = run.predict_split("test")
    assert model_predictions
    class_count = len(getattr(run.final_model, "classes_", ()))
    if class_count > MAX_CLASS_COUNT:
        return None
    preprocessor = run.final_model.preprocessor_
    trees_per_round = class_count if class_count > 2 else 1
    train = _collect_training_set(run, _limit_row_count(preprocessor, trees_per_round))
    if train is None:
        return None
    max_test_count = max(MAX_SCALED_VALUES // preprocessor.scaled_width, MIN_TRAINING_ROWS)
    test = subsample_evenly(run.splits["test"].labeled_rows, min(max_test_count, MAX_TEST_ROWS))
    test_rows = to_dense(test[:])
    model_predictions = model_predictions.select_rows(test.indices)

    def predict_baseline(estimator: Any, X_train: NDArray[Any], X: NDArray[Any]) -> Predictions:
        estimator.fit(X_train, train.targets, sample_weight=train.weights)
        if not class_count:
            return Predictions(model_predictions.targets, estimator.predict(X))
        probabilities = np.zeros((len(X), class_count))
        probabilities[:, estimator.classes_] = estimator.predict_proba(X)
        predicted = probabilities.argmax(axis=1)
        return Predictions(
            model_predictions.targets, predicted, model_predictions.classes, probabilities
        )

    *tree_inputs, is_categorical = _create_tree_inputs(preprocessor, train.rows, test_rows)
    tree_type = HistGradientBoostingClassifier if class_count else HistGradientBoostingRegressor
    leaf_count = _limit_leaf_count(preprocessor.column_count, trees_per_round)
    trees = tree_type(
        categorical_features=is_categorical, max_leaf_nodes=leaf_count, **TREE_SETTINGS
    )
    scaler = StandardScaler(copy=False)
    linear_inputs = (
        scaler.fit_transform(np.array(preprocessor.scale_rows(train.rows))),
        scaler.transform(np.array(preprocessor.scale_rows(test_rows))),
    )
    if class_count:
        linear = ("logistic regression", LogisticRegression(tol=1e-3))
        constant = ("class frequencies", DummyClassifier())
    else:
        linear = ("ridge regression", Ridge())
        constant = ("mean of the label", DummyRegressor())
        # In float32, the normal equations of one-hot columns are ill-conditioned.
        linear_inputs = (linear_inputs[0].astype(float), linear_inputs[1].astype(float))
    # At these sizes, further threads mostly busy-wait.
    with (
        threadpool_limits(1),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        predictions = {
            "boosted trees": predict_baseline(trees, *tree_inputs),
            linear[0]: predict_baseline(linear[1], *linear_inputs),
            constant[0]: predict_baseline(constant[1], train.rows, test_rows),
        }
    return Baselines(model_predictions, predictions, len(train.rows), train.available_row_count)


def _limit_row_count(preprocessor: Preprocessor, trees_per_round: int) -> int:
    row_count = min(
        MAX_RAW_VALUES // (preprocessor.column_count * trees_per_round),
        MAX_SCALED_VALUES // preprocessor.scaled_width,
    )
    return int(np.clip(row_count, MIN_TRAINING_ROWS, MAX_TRAINING_ROWS))


def _limit_leaf_count(column_count: int, trees_per_round: int) -> int:
    leaf_count = MAX_HISTOGRAMS_PER_ROUND // ((column_count + NODE_OVERHEAD) * trees_per_round)
    return int(np.clip(leaf_count, MIN_LEAF_COUNT, MAX_LEAF_COUNT))


def _collect_training_set(run: RunResult, max_row_count: int) -> _TrainingSet | None:
    """Sample the labeled training and validation rows that the final model can learn from."""
    splits = [run.splits[name] for name in ("train", "validation") if name in run.splits]
    splits = [split for split in splits if len(split.labels)]
    if not splits:
        return None
    targets = np.concatenate([split.labels for split in splits])
    weights = np.concatenate([split.labeled_weights for split in splits])
    is_usable = (weights > 0) & ~run.find_label_outliers(targets)
    strata = np.zeros(len(targets), np.intp)
    classes = getattr(run.final_model, "classes_", None)
    if classes is not None:
        targets = strata = index_labels(targets, classes)[0]
        is_usable &= targets < len(classes)
    usable_indices = np.flatnonzero(is_usable)
    if len(np.unique(targets[usable_indices])) < 2:
        return None
    sample_indices, sampling_weights = sample_strata(strata[usable_indices], max_row_count)
    indices: IndexArray = usable_indices[sample_indices]

    blocks = []
    start = 0
    for split in splits:
        stop = start + len(split.labels)
        split_indices = indices[(start <= indices) & (indices < stop)] - start
        blocks.append(to_dense(split.labeled_rows[split_indices]))
        start = stop
    weights = weights[indices] * sampling_weights
    return _TrainingSet(
        np.concatenate(blocks), targets[indices], weights / weights.mean(), len(usable_indices)
    )


def _create_tree_inputs(
    preprocessor: Preprocessor, train_rows: NDArray[Any], test_rows: NDArray[Any]
) -> tuple[Float64Array, Float64Array, BoolArray]:
    """Return both sets of raw rows as the trees accept them, and which columns are categories."""
    rows = np.concatenate([train_rows, test_rows], dtype=float)
    train_count = len(train_rows)
    is_categorical = get_categorical_mask(preprocessor)
    for index in np.flatnonzero(is_categorical):
        codes = rows[:, index]
        known_codes = codes[:train_count][codes[:train_count] >= 0]
        frequent_codes = np.argsort(-np.bincount(known_codes.astype(int)), kind="stable")
        codes[~np.isin(codes, frequent_codes[:MAX_TREE_CATEGORIES])] = np.nan
    rows[:, np.isnan(rows[:train_count]).all(axis=0)] = 0  # scikit-learn rejects an empty column
    return rows[:train_count], rows[train_count:], is_categorical
