"""Plots of predictions against the true labels."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from dbnpipe.base import EncodedRows, LabelsLike, MatrixLike
from dbnpipe.evaluation.predictions import Predictions
from dbnpipe.protocols import Predictor
from dbnpipe.report.axis_charts import draw_chart
from dbnpipe.report.charts import REFERENCE_COLOR, ConfusionChart, Series, XYChart, truncate_labels
from dbnpipe.report.plot_utils import draw_image_grid, get_tile_centers
from dbnpipe.report.plots.subsampling import (
    IMAGES_PER_LINE,
    MAX_POINT_COUNT,
    get_image_shape,
    subsample_labels,
    subsample_rows,
)
from dbnpipe.utils.blockwise import Rows, subsample_evenly, to_dense

MAX_CLASS_COUNT = 20


class WorstPredictions(NamedTuple):
    """The result of `find_worst_predictions`, worst first."""

    rows: NDArray[Any]  # encoded
    labels: NDArray[Any]
    predictions: NDArray[Any]
    severities: NDArray[Any]  # absolute residuals, or the scores of the predicted classes


def find_worst_predictions(
    model: Predictor, rows: Rows, predictions: Predictions, max_count: int
) -> WorstPredictions:
    """Return the largest residuals of a regressor, or a classifier's most confident errors."""
    indices = np.flatnonzero(predictions.predicted != predictions.targets)
    errors = predictions.select_rows(indices)
    labels = errors.targets
    predicted = errors.predicted
    if errors.classes is None:
        severities = np.abs(predicted - labels)
    else:
        scores = errors.probabilities
        if scores is None:
            scores = model.decision_function(EncodedRows(rows))[indices]  # type: ignore[attr-defined]
        severities = scores[np.arange(len(indices)), predicted]
        labels = errors.classes[labels]
        predicted = errors.classes[predicted]
    order = np.argsort(-severities, kind="stable")[:max_count]
    worst_rows = to_dense(rows[indices[order]])
    return WorstPredictions(worst_rows, labels[order], predicted[order], severities[order])


def mistakes(model: Predictor, axis: Axes, X: MatrixLike, y: LabelsLike) -> None:
    """Plot the worst-predicted images, with the true label above and the prediction below.

    Parameters
    ----------
    model : fitted classifier or regressor
    axis : matplotlib.axes.Axes
    X : array-like of shape (n_samples, n_pixels)
    y : array-like of shape (n_samples,)
    """
    rows = model.check_input(X)
    draw_mistakes(model, axis, rows, Predictions.compute(model, rows, np.ravel(y)))


def draw_mistakes(model: Predictor, axis: Axes, rows: Rows, predictions: Predictions) -> None:
    """Draw the plot of `mistakes`, given the `predictions` for the encoded `rows`."""
    image_shape = get_image_shape(model)
    worst = find_worst_predictions(model, rows, predictions, IMAGES_PER_LINE)
    if not len(worst.rows):
        axis.set_axis_off()
        axis.text(0.5, 0.5, "no mistakes", ha="center")
        return
    draw_image_grid(axis, worst.rows, image_shape, IMAGES_PER_LINE)
    positions = get_tile_centers(len(worst.rows), image_shape[1])
    _label_images(axis, "top", positions, worst.labels, color="black")
    _label_images(axis, "bottom", positions, worst.predictions, color="C3")


def _label_images(
    axis: Axes,
    side: Literal["top", "bottom"],
    positions: NDArray[Any],
    values: NDArray[Any],
    color: str,
) -> None:
    texts = [f"{item:.3g}" if isinstance(item, np.floating) else str(item)[:8] for item in values]
    label_axis = axis.secondary_xaxis(side)
    label_axis.set_xticks(positions, texts, parse_math=False, color=color)
    label_axis.tick_params(length=0)
    label_axis.spines[:].set_visible(False)


def confusion(model: Predictor, axis: Axes, X: MatrixLike, y: LabelsLike) -> None:
    """Plot the confusion matrix, limited to the 20 classes with the most errors.

    Parameters
    ----------
    model : fitted classifier
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    """
    predictions = Predictions.compute(model, model.check_input(X), np.ravel(y))
    draw_chart(axis, create_confusion_chart(predictions))


def create_confusion_chart(predictions: Predictions) -> ConfusionChart:
    """Return the chart of `confusion`."""
    assert predictions.classes is not None
    pairs = np.stack([predictions.targets, predictions.predicted])
    class_count = len(predictions.classes)
    error_counts = np.bincount(pairs[:, pairs[0] != pairs[1]].ravel(), minlength=class_count)
    present = np.unique(pairs)
    shown = np.sort(present[np.argsort(-error_counts[present], kind="stable")[:MAX_CLASS_COUNT]])
    positions = np.full(class_count, len(shown))  # one further row and column for all others
    positions[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown) + 1, len(shown) + 1), int)
    np.add.at(counts, tuple(positions[pairs]), 1)
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    labels = truncate_labels(predictions.classes[shown])
    # The root makes rare errors visible.
    return ConfusionChart(labels, counts[:-1, :-1], np.sqrt(fractions[:-1, :-1]))


def predictions(model: Predictor, axis: Axes, X: MatrixLike, y: LabelsLike) -> None:
    """Plot predicted against true values, for up to 1,000 rows.

    Parameters
    ----------
    model : fitted regressor
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    """
    rows = subsample_rows(model, X, MAX_POINT_COUNT)
    outputs = Predictions.compute(model, rows, subsample_labels(y, MAX_POINT_COUNT))
    draw_chart(axis, create_regression_chart(outputs))


def create_regression_chart(predictions: Predictions) -> XYChart:
    """Return the chart of `predictions`."""
    targets = subsample_evenly(predictions.targets, MAX_POINT_COUNT)[:]
    predicted = subsample_evenly(predictions.predicted, MAX_POINT_COUNT)[:]
    extremes = (targets.min(), targets.max())
    diagonal = Series(extremes, extremes, "dashed_line", color=REFERENCE_COLOR)
    return XYChart([Series(targets, predicted, "points"), diagonal], "true", "predicted")
