"""Plots of generative models."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import EncodedRows, MatrixLike
from dbnpipe.errors import InputError
from dbnpipe.estimators import EnergyModel
from dbnpipe.evaluation.metrics import compute_imputation_errors
from dbnpipe.preprocessing.whitener import Whitener
from dbnpipe.protocols import Generator, Imputer, is_imputer
from dbnpipe.report.axis_charts import draw_chart
from dbnpipe.report.charts import (
    COLORS,
    BarChart,
    Series,
    XYChart,
    create_ranked_chart,
    get_column_labels,
)
from dbnpipe.report.plot_utils import draw_image_comparison, draw_image_grid, style_axis
from dbnpipe.report.plots.subsampling import (
    IMAGES_PER_LINE,
    MAX_POINT_COUNT,
    get_image_shape,
    subsample_rows,
)

GIBBS_SWEEP_COUNT = 500
SCATTER_ROW_COUNT = 300
IMPUTATION_ROW_COUNT = 200
GRID_SIZE = 150
ENERGY_RANGE = 12  # nats above the minimum


def generate_rows(model: Generator, row_count: int) -> NDArray[Any]:
    """Return encoded samples for a fixed seed."""
    # Stacks that only initialize a network anneal, for which half of the default is enough.
    is_pretrained = is_imputer(model) and getattr(model, "method", "") == "cd"
    sweep_count = GIBBS_SWEEP_COUNT if is_pretrained else None
    blocks = model.iterate_samples(row_count, sweep_count=sweep_count, random_state=0)
    return np.vstack([block.rows for block in blocks])


def samples(model: Generator, axis: Axes, X: MatrixLike = None) -> None:
    """Plot samples as images or, for a table, with real rows on their two principal components.

    Parameters
    ----------
    model : fitted generative model
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features), optional
        Real rows. Without them, the samples are drawn as images.
    """
    if model.preprocessor_.image_shape or X is None:
        rows = generate_rows(model, 3 * IMAGES_PER_LINE)
        draw_image_grid(axis, rows, get_image_shape(model), IMAGES_PER_LINE)
    else:
        draw_chart(axis, create_samples_chart(model, X))


def create_samples_chart(model: Generator, X: MatrixLike) -> XYChart:
    """Return the chart of `samples` for a table."""
    preprocessor = model.preprocessor_
    real_rows = preprocessor.scale_rows(subsample_rows(model, X, SCATTER_ROW_COUNT))
    if min(real_rows.shape) < 2:
        raise InputError(f"a scatter plot needs two rows and two columns, got {real_rows.shape}")
    pca = Whitener(2, whiten="none").fit(real_rows)
    generated_rows = preprocessor.scale_rows(generate_rows(model, len(real_rows)))
    series = []
    for index, (label, rows) in enumerate({"real": real_rows, "generated": generated_rows}.items()):
        points = pca.transform(rows)
        series.append(Series(points[:, 0], points[:, 1], "points", label, COLORS[index]))
    return XYChart(series, x_ticks="none", y_ticks="none")


def completions(model: Imputer, axis: Axes, X: MatrixLike) -> None:
    """Plot images with imputed lower halves or, for a table, each column's imputation error.

    Parameters
    ----------
    model : fitted RBM, DBN or DBM
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features)
        For a table, a fifth of the cells are masked at random.
    """
    image_shape = model.preprocessor_.image_shape
    if not image_shape:
        draw_chart(axis, create_imputation_chart(model, X))
        return
    originals = subsample_rows(model, X, IMAGES_PER_LINE).astype(np.float32)
    masked = originals.copy()
    height = image_shape[0]
    masked.reshape(len(masked), height, -1)[:, height // 2 :] = np.nan
    lines = {
        "original": originals,
        "masked": masked,
        "mean": model.impute_block(masked, CounterRNG(0)),
        "sample": model.impute_block(masked, CounterRNG(0), draw=True),
    }
    draw_image_comparison(axis, lines, image_shape)


def create_imputation_chart(model: Imputer, X: MatrixLike) -> BarChart:
    """Return the chart of `completions` for a table."""
    errors = compute_imputation_errors(model, subsample_rows(model, X, IMPUTATION_ROW_COUNT))
    return create_ranked_chart(
        errors, model.preprocessor_, "error rate, or squared error / variance"
    )


def landscape(model: EnergyModel, axis: Axes, X: MatrixLike) -> None:
    """Plot the contours of an energy function of two numeric columns, under the rows `X`.

    Parameters
    ----------
    model : fitted EnergyModel
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, 2)
    """
    rows = subsample_rows(model, X, MAX_POINT_COUNT)
    preprocessor = model.preprocessor_
    if preprocessor.column_count != 2 or preprocessor.adds_columns:
        raise InputError("an energy landscape needs two numeric columns without missing values")
    low = rows.min(axis=0)
    high = rows.max(axis=0)
    margin = 0.15 * np.where(low < high, high - low, 1)
    grid_x, grid_y = np.meshgrid(*np.linspace(low - margin, high + margin, GRID_SIZE).T)
    grid_rows = EncodedRows(np.column_stack([grid_x.ravel(), grid_y.ravel()]))
    energies = model.energy(grid_rows).reshape(grid_x.shape)

    levels = np.linspace(0, ENERGY_RANGE, 2 * ENERGY_RANGE + 1)
    contours = axis.contourf(
        grid_x, grid_y, energies - energies.min(), levels, cmap="viridis_r", extend="max"
    )
    axis.figure.colorbar(contours, label="energy above the minimum", ticks=levels[::4])
    axis.scatter(rows[:, 0], rows[:, 1], s=2, c="black", linewidths=0)
    x_label, y_label = get_column_labels(preprocessor, (0, 1))
    style_axis(axis, xlabel=x_label, ylabel=y_label)
