"""The error on later rows, for a table whose label depends on time.

A random split lets a model interpolate between neighboring dates, which it cannot do for future
rows. Small boosted trees detect this cheaply. Only then is the model fine-tuned a second time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_regressor
from threadpoolctl import threadpool_limits
lazy from sklearn.ensemble import HistGradientBoostingRegressor

from dbnpipe.backend import BoolArray, Float64Array, IndexArray
from dbnpipe.datasets.splits import select_latest_rows
from dbnpipe.evaluation.metrics import compute_prediction_metrics
from dbnpipe.evaluation.run_result import Evaluation, RunResult, Split
from dbnpipe.protocols import Predictor
from dbnpipe.utils.blockwise import RowSubset, iterate_blocks, subsample_evenly

LATER_FRACTION = 0.2
MIN_LATER_ROWS = 40
MAX_PROBE_ROWS = 5000
MAX_PROBE_COLUMNS = 100
MAX_PROBED_DATES = 3
MAX_PROBED_CLASSES = 3
MIN_LOSS_RATIO = 1.1
MIN_STANDARD_ERRORS = 3


def evaluate_later_rows(run: RunResult, fit_model: Callable[[IndexArray], Predictor]) -> Evaluation:
    """Return `later_error` or `later_rmse` with a warning, or nothing if time does not matter.

    Parameters
    ----------
    run : RunResult
        Its final model is a predictor. Only its training rows are used.
    fit_model : callable
        Trains a model like the final one on the given indices into the training labels.
    """
    train = run.splits["train"]
    schema = run.final_model.preprocessor_.schema
    columns = schema.columns if schema else []
    date_indices = [index for index, column in enumerate(columns) if column.kind == "date"]
    has_classes = not is_regressor(run.final_model)
    for index in date_indices[:MAX_PROBED_DATES]:
        rows = train.labeled_rows
        times = np.concatenate([rows[block][:, index] for block in iterate_blocks(*rows.shape)])
        is_later = select_latest_rows(times, LATER_FRACTION)
        if not _is_time_dependent(train, index, is_later, has_classes=has_classes):
            continue
        model = fit_model(np.flatnonzero(~is_later))
        later_rows = RowSubset(rows, np.flatnonzero(is_later))
        metrics = compute_prediction_metrics(model, later_rows, train.labels[is_later])
        name, value = next(iter(metrics.items()))
        warning = (
            f"The label depends on the time in {columns[index].name!r}, so the test error is "
            f"optimistic for future rows. Without the labels of the latest {is_later.mean():.0%} "
            f"of the training rows, the {'error rate' if has_classes else 'RMSE'} on them is "
            f"{value:.4g}. Set split.time to test on the latest rows."
        )
        return Evaluation({f"later_{name}": value}, [warning])
    return Evaluation({})


def _is_time_dependent(
    train: Split, date_index: int, is_later: BoolArray, *, has_classes: bool
) -> bool:
    """Return whether later rows are predicted better by a model that has seen their period."""
    sample = subsample_evenly(train.labeled_rows, MAX_PROBE_ROWS)
    column_indices = np.union1d(np.arange(min(sample.shape[1], MAX_PROBE_COLUMNS)), date_index)
    X = np.concatenate(
        [sample[block][:, column_indices] for block in iterate_blocks(*sample.shape)]
    )
    is_later = is_later[sample.indices]
    if min(is_later.sum(), (~is_later).sum()) < MIN_LATER_ROWS:
        return False
    targets = _create_probe_targets(train.labels[sample.indices], has_classes=has_classes)

    rng = np.random.default_rng(0)
    is_test = is_later & (rng.random(len(X)) < 0.5)
    earlier_indices = np.flatnonzero(~is_later)
    mixed_indices = rng.choice(np.flatnonzero(~is_test), len(earlier_indices), replace=False)

    def compute_losses(indices: IndexArray) -> Float64Array:
        has_values = ~np.isnan(X[indices]).all(axis=0)
        losses = np.zeros(is_test.sum())
        for y in targets:
            trees = HistGradientBoostingRegressor(learning_rate=0.3, max_iter=25, max_leaf_nodes=15)
            trees.fit(X[indices][:, has_values], y[indices])
            losses += np.square(trees.predict(X[is_test][:, has_values]) - y[is_test])
        return losses

    with threadpool_limits(1):  # on so few rows, further threads mostly busy-wait
        mixed_losses = compute_losses(mixed_indices)
        differences = compute_losses(earlier_indices) - mixed_losses
    standard_error = differences.std() / np.sqrt(len(differences))
    min_difference = max(
        (MIN_LOSS_RATIO - 1) * mixed_losses.mean(), MIN_STANDARD_ERRORS * standard_error
    )
    return bool(differences.mean() > min_difference)


def _create_probe_targets(labels: NDArray[Any], *, has_classes: bool) -> list[Float64Array]:
    """Return numbers without their outliers, or one indicator for each frequent class."""
    if not has_classes:
        return [labels.clip(*np.quantile(labels, [0.01, 0.99]))]
    classes, counts = np.unique(labels, return_counts=True)
    frequent_indices = np.argsort(-counts)[: min(len(classes) - 1, MAX_PROBED_CLASSES)]
    return [(labels == classes[index]).astype(float) for index in frequent_indices]
