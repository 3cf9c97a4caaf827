"""Plots of the representations that models compute."""

from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes
lazy from sklearn.manifold import TSNE

from dbnpipe.backend import BoolArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import EncodedRows, LabelsLike, MatrixLike
from dbnpipe.estimators import ContrastiveEncoder, SpikingRBM
from dbnpipe.evaluation.metrics import compute_column_errors, compute_reconstructions
from dbnpipe.preprocessing.whitener import Whitener
from dbnpipe.protocols import Reconstructor
from dbnpipe.report.axis_charts import draw_chart
from dbnpipe.report.charts import (
    COLORS,
    BarChart,
    Series,
    XYChart,
    create_column_chart,
    truncate_labels,
)
from dbnpipe.report.plot_utils import draw_image_comparison, style_axis
from dbnpipe.report.plots.subsampling import (
    IMAGES_PER_LINE,
    MAX_POINT_COUNT,
    get_image_shape,
    subsample_labels,
    subsample_rows,
)
from dbnpipe.utils.blockwise import subsample_evenly

ERROR_ROW_COUNT = 2000
MAX_SPECTRUM_VALUES = 2**21  # rows times columns
MAX_CLASS_COUNT = len(COLORS)
QUANTILE_COLORS = ("#440154", "#3b528b", "#21918c", "#5ec962", "#e8c81c")  # after "viridis"
BACKGROUND_COLOR = "#d3d3d3"

RASTER_ROW_COUNT = 6
MAX_HIDDEN_NEURONS = 150
MAX_LABEL_NEURONS = 25
# In units of one hidden neuron's height
POPULATION_GAP = 8
LABEL_NEURON_SPACING = 6


def spectrum(model: Any, axis: Axes, X: MatrixLike = None) -> None:
    """Plot the explained variance of each principal component, and its cumulative sum.

    Parameters
    ----------
    model : fitted estimator
        A `Whitener` shows its own components. Any other model supplies the scaling for `X`.
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features), optional
        Not needed for a `Whitener`.
    """
    draw_chart(axis, create_spectrum_chart(model, X))


def create_spectrum_chart(model: Any, X: MatrixLike) -> XYChart:
    """Return the chart of `spectrum`."""
    pca = model
    if not hasattr(model, "explained_variance_ratio_"):
        preprocessor = model.preprocessor_
        row_count = min(max(MAX_SPECTRUM_VALUES // preprocessor.scaled_width, 10), MAX_POINT_COUNT)
        pca = Whitener().fit(preprocessor.scale_rows(subsample_rows(model, X, row_count)))
    ratios = pca.explained_variance_ratio_
    numbers = np.arange(1, len(ratios) + 1)
    series = [
        Series(numbers, ratios.cumsum(), "marked_line", "cumulative"),
        Series(numbers, ratios, "marked_line", "individual", COLORS[1]),
    ]
    labels = ("principal component", "explained variance")
    return XYChart(series, *labels, x_ticks="integer", y_ticks="percent", y_limits=(0, 1.02))


def reconstructions(
    model: Reconstructor, axis: Axes, X: MatrixLike, pca: Whitener | None = None
) -> None:
    """Plot images above their reconstructions or, for a table, each column's error.

    Parameters
    ----------
    model : fitted autoencoder
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features)
    pca : Whitener, optional
        A baseline, fitted to rows in the model's scaled units.
    """
    if image_shape := model.preprocessor_.image_shape:
        lines = compute_reconstructions(model, pca, subsample_rows(model, X, IMAGES_PER_LINE))
        draw_image_comparison(axis, lines, image_shape)
    else:
        draw_chart(axis, create_reconstruction_chart(model, X, pca))


def create_reconstruction_chart(
    model: Reconstructor, X: MatrixLike, pca: Whitener | None
) -> BarChart:
    """Return the chart of `reconstructions` for a table."""
    rows = subsample_evenly(model.check_input(X), ERROR_ROW_COUNT)
    errors = compute_column_errors(model, pca, rows)
    return create_column_chart(errors, model.preprocessor_, "squared error, scaled")


def codes(
    model: Any,
    axis: Axes,
    X: MatrixLike,
    y: LabelsLike = None,
    method: Literal["pca", "tsne"] = "pca",
) -> None:
    """Plot the outputs of `transform` in two dimensions, for up to 1,000 rows.

    Parameters
    ----------
    model : fitted estimator with `transform`
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features)
    y : array-like of shape (n_samples,), optional
        Classes or numbers, by which the points are colored.
    method : {"pca", "tsne"}
        The reduction of outputs with more than two dimensions.
    """
    draw_chart(axis, create_latent_chart(model, X, y, method))


def create_latent_chart(
    model: Any, X: MatrixLike, y: LabelsLike, method: Literal["pca", "tsne"] = "pca"
) -> XYChart:
    """Return the chart of `codes`."""
    points = model.transform(EncodedRows(subsample_rows(model, X, MAX_POINT_COUNT)))
    if points.shape[1] == 1:
        points = np.column_stack([points[:, 0], np.arange(len(points))])
    elif points.shape[1] > 2 and method == "tsne":
        points = TSNE(random_state=0, perplexity=min(30, len(points) - 1)).fit_transform(points)
    elif points.shape[1] > 2 and len(points) > 1:
        points = Whitener(2, whiten="none").fit_transform(points)
    xs, ys = points.T[:2]
    series = [Series(xs, ys, "points", color=COLORS[0] if y is None else BACKGROUND_COLOR)]
    if y is not None:
        for name, mask, color in _group_labels(subsample_labels(y, MAX_POINT_COUNT)):
            series.append(Series(xs[mask], ys[mask], "points", name, color))
    return XYChart(series, x_ticks="none", y_ticks="none")


def _group_labels(labels: NDArray[Any]) -> list[tuple[str, BoolArray, str]]:
    """Return the name, mask and color of each frequent class, or of each quantile of numbers."""
    classes, counts = np.unique(labels, return_counts=True)
    if len(classes) > MAX_CLASS_COUNT and labels.dtype.kind in "fiu":
        edges = np.unique(np.nanquantile(labels, np.linspace(0, 1, len(QUANTILE_COLORS) + 1)))
        names = [f"{low:,.6g} to {high:,.6g}" for low, high in pairwise(edges)]
        bins = np.digitize(labels, edges[1:-1])
        return [(name, bins == index, QUANTILE_COLORS[index]) for index, name in enumerate(names)]
    classes = classes[np.sort(np.argsort(-counts, kind="stable")[:MAX_CLASS_COUNT])]
    names = truncate_labels(classes)
    return [(names[index], labels == value, COLORS[index]) for index, value in enumerate(classes)]


def views(model: ContrastiveEncoder, axis: Axes, X: MatrixLike) -> None:
    """Plot images above two augmented views of each.

    Parameters
    ----------
    model : fitted ContrastiveEncoder
    axis : matplotlib.axes.Axes
    X : array-like of shape (n_samples, n_pixels)
    """
    rows = model.preprocessor_.transform(subsample_rows(model, X, IMAGES_PER_LINE))
    augment = model.create_augmentation()
    rng = CounterRNG(0)
    lines = {"original": rows}
    for label in ("view 1", "view 2"):
        lines[label] = augment(rows, rng).copy()  # the next call reuses the buffer
    draw_image_comparison(axis, lines, get_image_shape(model))


def spikes(model: SpikingRBM, axis: Axes, X: MatrixLike) -> None:
    """Plot a spike raster for six rows: the hidden neurons, and above them any label neurons.

    Parameters
    ----------
    model : fitted SpikingRBM
    axis : matplotlib.axes.Axes
    X : array-like or data frame of shape (n_samples, n_features)
    """
    network = model.neurons_
    rows = model.preprocessor_.transform(subsample_rows(model, X, RASTER_ROW_COUNT))
    hidden_spikes = network.infer_hidden_spikes(rows)
    hidden_count = min(hidden_spikes.shape[1], MAX_HIDDEN_NEURONS)
    steps, neurons = np.nonzero(hidden_spikes[:, :hidden_count])
    axis.scatter(steps, neurons, s=2 / 3, c="C0", marker="|", linewidths=1)

    classes = truncate_labels(getattr(model, "classes_", [])[:MAX_LABEL_NEURONS])
    class_positions = hidden_count + POPULATION_GAP + LABEL_NEURON_SPACING * np.arange(len(classes))
    if classes:
        label_spikes = network.simulate_neurons(network.synapses[1].compute_currents(hidden_spikes))
        steps, neurons = np.nonzero(label_spikes[:, : len(classes)])
        axis.scatter(steps, class_positions[neurons], s=24, c="C3", marker="|", linewidths=1)

    for first_step in range(network.step_count, len(hidden_spikes), network.step_count):
        axis.axvline(first_step - 0.5, color="lightgray", linewidth=0.8)
    style_axis(axis, xlabel="step", xlim=(-1, len(hidden_spikes)))
    positions = [hidden_count / 2, *class_positions]
    axis.set_yticks(positions, ["hidden", *classes], parse_math=False, fontsize="x-small")
