"""Permutation importance: how much the test loss grows when one raw column is shuffled."""

import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array
from dbnpipe.base import EncodedRows
from dbnpipe.evaluation.columns import get_display_column
from dbnpipe.evaluation.predictions import Predictions, compute_log_losses
from dbnpipe.evaluation.run_result import RunResult
from dbnpipe.evaluation.stratified_sampling import sample_strata
from dbnpipe.protocols import Predictor
from dbnpipe.utils.blockwise import to_dense

MAX_PREDICTED_ROWS = 30_000  # over all columns and repeats, unless MIN_ROWS_PER_COLUMN needs more
MIN_ROWS_PER_COLUMN = 200
MAX_REPEAT_COUNT = 5


class ColumnImportance(NamedTuple):
    """The increase of the metric when one column is shuffled."""

    column: str
    importance: float
    standard_error: float  # from the sampling of the test rows


class PermutationImportance(NamedTuple):
    """The result of `compute_permutation_importance`."""

    metric: str  # "log_loss", "rmse", or "error" for a classifier without probabilities
    row_count: int  # of the test rows that were used
    repeat_count: int
    columns: list[ColumnImportance]  # the most important first

    def to_json(self) -> str:
        """Return the content of `importance.json`."""
        columns = [column._asdict() for column in self.columns]
        return json.dumps(self._asdict() | {"columns": columns}, indent=1)


def compute_permutation_importance(run: RunResult) -> PermutationImportance | None:
    """Measure each raw column's importance to the final model, if `run.has_tabular_predictions`.

    Unlike scikit-learn's function, this samples rare classes more densely, so that a small sample
    still measures what identifies them.
    """
    if not run.has_tabular_predictions:
        return None
    model = run.predictor
    predictions = run.predict_split("test")
    test = run.splits["test"]
    assert model and predictions
    column_count = test.rows.shape[1]
    rows_per_column = max(MAX_PREDICTED_ROWS // column_count, MIN_ROWS_PER_COLUMN)

    usable_indices = np.flatnonzero(~run.find_label_outliers(test.labels))
    if not len(usable_indices):
        return None
    strata = np.zeros(len(usable_indices), np.intp)
    if predictions.classes is not None:
        strata = predictions.targets[usable_indices]
    sample_indices, weights = sample_strata(strata, rows_per_column)
    indices = usable_indices[sample_indices]
    repeat_count = int(np.clip(rows_per_column // len(indices), 1, MAX_REPEAT_COUNT))

    # Replacement values come from all test rows, not from the sample, whose classes are balanced.
    rng = np.random.default_rng(0)
    donor_indices = [rng.permutation(usable_indices)[: len(indices)] for _ in range(repeat_count)]
    donor_rows = to_dense(test.labeled_rows[np.concatenate(donor_indices)])
    repeated_indices = np.tile(indices, repeat_count)
    rows = to_dense(test.labeled_rows[repeated_indices])
    original = predictions.select_rows(repeated_indices)
    original_losses = _compute_row_losses(original)

    metric = _get_metric_name(predictions)
    original_loss = np.average(original_losses[: len(indices)], weights=weights)
    columns = []
    for column_index in range(column_count):
        shuffled_rows = rows.copy()
        shuffled_rows[:, column_index] = donor_rows[:, column_index]
        shuffled = _predict_shuffled_rows(
            model, shuffled_rows, original, test.labels[repeated_indices]
        )
        increases = (_compute_row_losses(shuffled) - original_losses).reshape(repeat_count, -1)
        increase, standard_error = _estimate_mean(increases.mean(axis=0), weights)
        if metric == "rmse":  # sqrt(a) - sqrt(b) = (a - b) / (sqrt(a) + sqrt(b))
            divisor = float(np.sqrt([max(original_loss + increase, 0), original_loss]).sum()) or 1
            increase /= divisor
            standard_error /= divisor
        name = get_display_column(model.preprocessor_, column_index).name
        columns.append(ColumnImportance(name, increase, standard_error))
    columns.sort(key=lambda column: -column.importance)
    return PermutationImportance(metric, len(indices), repeat_count, columns)


def _get_metric_name(predictions: Predictions) -> str:
    if predictions.classes is None:
        return "rmse"
    return "error" if predictions.probabilities is None else "log_loss"


def _compute_row_losses(predictions: Predictions) -> Float64Array:
    if predictions.classes is None:
        return np.square(predictions.predicted - predictions.targets)
    if predictions.probabilities is None:
        return (predictions.predicted != predictions.targets).astype(float)
    return compute_log_losses(predictions.targets, predictions.probabilities)


def _predict_shuffled_rows(
    model: Predictor, rows: NDArray[Any], original: Predictions, labels: NDArray[Any]
) -> Predictions:
    """Compute only the outputs that `_compute_row_losses` reads, in one pass over `rows`."""
    if original.probabilities is None:
        return Predictions.compute(model, rows, labels)
    probabilities = model.predict_proba(EncodedRows(rows))  # type: ignore[attr-defined]
    return Predictions(original.targets, original.predicted, original.classes, probabilities)


def _estimate_mean(values: Float64Array, weights: Float64Array) -> tuple[float, float]:
    """Return the weighted mean of `values`, and its standard error."""
    mean = np.average(values, weights=weights)
    return float(mean), float(np.linalg.norm(weights * (values - mean)) / weights.sum())
