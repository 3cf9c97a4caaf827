"""Plots of training progress and of learned weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from dbnpipe.backend import Float32Array
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.protocols import FittedModel, InputWeights
from dbnpipe.report.axis_charts import draw_chart
from dbnpipe.report.charts import COLORS, BarChart, Series, XYChart, create_column_chart
from dbnpipe.report.diagnostics import get_primary_metric
from dbnpipe.report.plot_utils import draw_image
from dbnpipe.utils.image_grid import make_image_grid


def learning_curve(model: FittedModel, axis: Axes) -> None:
    """Plot the main metric after each epoch, on a training sample and on any validation rows.

    Parameters
    ----------
    model : fitted estimator
        For a DBN, the first layer is shown.
    axis : matplotlib.axes.Axes
    """
    model = next(iter(model.get_submodels().values()), model)
    if model.history_:
        draw_chart(axis, create_learning_curve_chart(model))
    else:
        axis.set_axis_off()
        axis.text(0.5, 0.5, "no training epochs", ha="center")


def create_learning_curve_chart(model: FittedModel) -> XYChart:
    """Return the chart of `learning_curve`, for a model whose `history_` is not empty."""
    history = model.history_
    metric = get_primary_metric(history)
    if metric == "error" and "loss" in history[0] and model.preprocessor_.schema:
        metric = "loss"  # tables often have a rare class, whose error rate hides all progress
    epochs = [record["epoch"] for record in history]
    labels = {metric: "training sample", f"validation_{metric}": "validation"}
    series = [
        Series(epochs, [record[key] for record in history], "marked_line", label, color)
        for (key, label), color in zip(labels.items(), COLORS, strict=False)
        if key in history[0]
    ]
    chart = XYChart(series, "epoch", metric.replace("_", " "), x_ticks="integer")
    if "error" in metric:
        chart.y_limits = (min(0, *(min(curve.y) for curve in series)), None)
    return chart


def filters(
    model: FittedModel, axis: Axes, image: Sequence[int] | None = None, count: int = 64
) -> None:
    """Plot the first layer's weights as images or, for a table, their magnitude by column.

    Each image is scaled separately, with zero as mid-gray.

    Parameters
    ----------
    model : fitted estimator
    axis : matplotlib.axes.Axes
    image : sequence of int, optional
        The height, width and any channel count of the input, if the model has not recorded them.
    count : int
        The maximum number of hidden units to show.
    """
    weights, filter_shape = _require_input_weights(model)
    preprocessor = model.preprocessor_
    if filter_shape:
        image_shape = filter_shape if filter_shape[2] > 1 else filter_shape[:2]
    else:
        weights = _map_to_scaled_columns(weights, preprocessor)
        image_shape = image or preprocessor.image_shape or ()
    if not image_shape:
        draw_chart(axis, create_weights_chart(model))
        return
    weights = weights[:count, : math.prod(image_shape)]
    peaks = np.abs(weights).max(axis=1, keepdims=True)
    draw_image(axis, make_image_grid(weights / np.where(peaks > 0, peaks, 1), image_shape), -1, 1)


def create_weights_chart(model: FittedModel) -> BarChart:
    """Return the chart of `filters` for a table."""
    weights = _require_input_weights(model).weights
    squares = np.square(_map_to_scaled_columns(weights, model.preprocessor_))
    fractions = {"weights": squares.sum(axis=0) / (squares.sum() or 1)}
    return create_column_chart(fractions, model.preprocessor_, "fraction of the squared weights")


def _require_input_weights(model: FittedModel) -> InputWeights:
    input_weights = model.get_input_weights()
    if input_weights is None:
        raise InputError(f"this {type(model).__name__} has no weights on the input columns")
    return input_weights


def _map_to_scaled_columns(weights: Float32Array, preprocessor: Preprocessor) -> NDArray[Any]:
    weights = weights[:, : preprocessor.width]  # a classifier on a DBM has further inputs
    if whitener := preprocessor.whitener:
        weights = np.ascontiguousarray(weights)
        return whitener.restore_block(weights) - whitener.restore_block(np.zeros_like(weights[:1]))
    return weights
