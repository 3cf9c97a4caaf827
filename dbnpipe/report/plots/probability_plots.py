"""Plots of a classifier's probabilities, each class against the rest."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import precision_recall_curve, roc_curve
lazy from matplotlib.axes import Axes
lazy from sklearn.calibration import calibration_curve

from dbnpipe.backend import BoolArray
from dbnpipe.base import LabelsLike, MatrixLike
from dbnpipe.errors import InputError
from dbnpipe.evaluation.predictions import (
    Predictions,
    RankingScores,
    compute_ranking_scores,
    find_positive_class,
)
from dbnpipe.protocols import Predictor
from dbnpipe.report.axis_charts import draw_chart
from dbnpipe.report.charts import COLORS, REFERENCE_COLOR, Series, XYChart, truncate_labels

MAX_CURVE_COUNT = 10
MAX_CURVE_POINTS = 500
MAX_CALIBRATION_BINS = 10
MIN_ROWS_PER_BIN = 30
UNIT_LIMITS = (-0.02, 1.02)


class _ClassOutputs(NamedTuple):
    name: str
    color: str
    is_positive: BoolArray
    probabilities: NDArray[np.floating]
    scores: RankingScores


def roc(model: Predictor, axis: Axes, X: MatrixLike, y: LabelsLike) -> None:
    """Plot the ROC curve of the rarer of two classes, or of up to 10 classes against the rest.

    Parameters
    ----------
    model : fitted classifier with `predict_proba`
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    """
    draw_chart(axis, _apply_to_model(create_roc_chart, model, X, y))


def precision_recall(model: Predictor, axis: Axes, X: MatrixLike, y: LabelsLike) -> None:
    """Plot precision against recall, for the same classes as `roc`.

    Parameters
    ----------
    model : fitted classifier with `predict_proba`
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    """
    draw_chart(axis, _apply_to_model(create_precision_recall_chart, model, X, y))


def calibration(model: Predictor, axis: Axes, X: MatrixLike, y: LabelsLike) -> None:
    """Plot observed frequency against predicted probability, in up to 10 quantile bins.

    Parameters
    ----------
    model : fitted classifier with `predict_proba`
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    """
    draw_chart(axis, _apply_to_model(create_calibration_chart, model, X, y))


def create_roc_chart(predictions: Predictions, positive_class: int) -> XYChart:
    """Return the chart of `roc`."""
    series = [Series((0, 1), (0, 1), "dashed_line", color=REFERENCE_COLOR)]
    for outputs in _iterate_classes(predictions, positive_class):
        x, y, _ = roc_curve(outputs.is_positive, outputs.probabilities)
        label = f"{outputs.name}: AUC {outputs.scores.roc_auc:.3f}"
        series.append(Series(*_thin_curve(x, y), "line", label, outputs.color))
    labels = ("false positive rate", "true positive rate")
    return XYChart(series, *labels, x_limits=UNIT_LIMITS, y_limits=UNIT_LIMITS)


def create_precision_recall_chart(predictions: Predictions, positive_class: int) -> XYChart:
    """Return the chart of `precision_recall`."""
    classes = list(_iterate_classes(predictions, positive_class))
    series = []
    if len(classes) == 1:
        frequency = classes[0].is_positive.mean()
        series.append(Series((0, 1), (frequency, frequency), "dashed_line", color=REFERENCE_COLOR))
    for outputs in classes:
        precisions, recalls, _ = precision_recall_curve(
            outputs.is_positive, outputs.probabilities, drop_intermediate=True
        )
        # Steps, as in average precision: a straight line between two points would overestimate it.
        x, y = _thin_curve(recalls, precisions)
        label = f"{outputs.name}: AP {outputs.scores.average_precision:.3f}"
        series.append(Series(x.repeat(2)[1:-1], y.repeat(2)[:-2], "line", label, outputs.color))
    return XYChart(series, "recall", "precision", x_limits=UNIT_LIMITS, y_limits=UNIT_LIMITS)


def create_calibration_chart(predictions: Predictions, positive_class: int) -> XYChart:
    """Return the chart of `calibration`."""
    bin_count = int(np.clip(len(predictions.targets) // MIN_ROWS_PER_BIN, 2, MAX_CALIBRATION_BINS))
    series = []
    for outputs in _iterate_classes(predictions, positive_class):
        probabilities = outputs.probabilities.clip(0, 1)
        y, x = calibration_curve(
            outputs.is_positive, probabilities, n_bins=bin_count, strategy="quantile"
        )
        series.append(Series(x, y, "marked_line", outputs.name, outputs.color))
    maximum = max(float(np.max([curve.x, curve.y])) for curve in series)
    diagonal = Series((0, maximum), (0, maximum), "dashed_line", color=REFERENCE_COLOR)
    return XYChart([diagonal, *series], "predicted probability", "observed frequency")


def _apply_to_model(
    create_chart: Callable[[Predictions, int], XYChart],
    model: Predictor,
    X: MatrixLike,
    y: LabelsLike,
) -> XYChart:
    if not hasattr(model, "predict_proba"):
        raise InputError(f"this plot needs predict_proba, which a {type(model).__name__} lacks")
    labels = np.ravel(y)
    predictions = Predictions.compute(model, model.check_input(X), labels)
    return create_chart(predictions, find_positive_class(labels, model.classes_))


def _iterate_classes(predictions: Predictions, positive_class: int) -> Iterator[_ClassOutputs]:
    """Yield the most frequent of the classes that have a ROC AUC, in the model's order."""
    assert predictions.classes is not None
    scores = compute_ranking_scores(predictions, positive_class)
    if not scores:
        raise InputError("the curves need rows with and without the positive class")
    by_frequency = sorted(scores, key=lambda index: -scores[index].positive_count)
    indices = sorted(by_frequency[:MAX_CURVE_COUNT])
    names = truncate_labels(predictions.classes[indices])
    for index, name, color in zip(indices, names, COLORS, strict=False):
        probabilities = predictions.get_class_probabilities(index)
        yield _ClassOutputs(name, color, predictions.targets == index, probabilities, scores[index])


def _thin_curve(x: NDArray[Any], y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    indices = np.linspace(0, len(x) - 1, min(len(x), MAX_CURVE_POINTS)).round().astype(int)
    return x[indices], y[indices]
