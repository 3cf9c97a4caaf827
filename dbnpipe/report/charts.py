"""Charts as data, which `svg_charts` renders for the report and `axis_charts` for Matplotlib."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.evaluation.columns import get_display_column
from dbnpipe.preprocessing.preprocessor import Preprocessor

MAX_LABEL_LENGTH = 30
MAX_PLOTTED_COLUMNS = 25
BAR_GROUP_THICKNESS = 0.8  # of the distance between two labels
# Matplotlib's "tab10", followed by the light colors of "tab20"
COLORS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
    *("#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5"),
    *("#c49c94", "#f7b6d2", "#c7c7c7", "#dbdb8d", "#9edae5"),
)
REFERENCE_COLOR = "#a0a0a0"

type Chart = XYChart | BarChart | ConfusionChart
type Limits = tuple[float | None, float | None]  # None follows the data
type TickStyle = Literal["number", "integer", "percent", "none"]


class Series(NamedTuple):
    """Points or a line. It is in the legend if it has a `label`."""

    x: NDArray[Any] | Sequence[float]
    y: NDArray[Any] | Sequence[float]
    style: Literal["points", "line", "marked_line", "dashed_line"]
    label: str = ""
    color: str = COLORS[0]


@dataclass
class XYChart:
    """A line chart or a scatter plot."""

    series: Sequence[Series]
    x_label: str = ""
    y_label: str = ""
    x_ticks: TickStyle = "number"
    y_ticks: TickStyle = "number"
    x_limits: Limits = (None, None)
    y_limits: Limits = (None, None)


@dataclass
class BarChart:
    """Horizontal bars: for each of `labels`, one bar per series."""

    labels: Sequence[str]
    series: Mapping[str, NDArray[Any]]
    value_label: str
    errors: NDArray[Any] | None = None  # half the length of the first series' error bars


@dataclass
class ConfusionChart:
    """A confusion matrix, with one row per true class."""

    labels: Sequence[str]
    counts: NDArray[Any]
    intensities: NDArray[Any]  # in [0, 1]


def create_column_chart(
    series: Mapping[str, NDArray[Any]], preprocessor: Preprocessor, value_label: str
) -> BarChart:
    """Return bars for the raw columns on which the first series is largest.

    Parameters
    ----------
    series : mapping of str to ndarray of shape (scaled_width,)
        One value per scaled column. Those of one raw column are summed.
    preprocessor : Preprocessor
    value_label : str
    """
    column_count = preprocessor.column_count
    encoder = preprocessor.column_encoder
    source_columns = encoder.source_columns if encoder else np.arange(column_count)
    sums = {
        name: np.bincount(source_columns, values, column_count) for name, values in series.items()
    }
    return create_ranked_chart(sums, preprocessor, value_label)


def create_ranked_chart(
    series: Mapping[str, NDArray[Any]], preprocessor: Preprocessor, value_label: str
) -> BarChart:
    """Like `create_column_chart`, for one value per raw column."""
    columns = np.argsort(-next(iter(series.values())), kind="stable")[:MAX_PLOTTED_COLUMNS]
    labels = get_column_labels(preprocessor, columns)
    return BarChart(labels, {name: values[columns] for name, values in series.items()}, value_label)


def get_bar_chart_size(preprocessor: Preprocessor) -> tuple[float, float]:
    """Return the width and height, in inches, that suit a bar per raw column."""
    return 6, 1 + 0.24 * min(preprocessor.column_count, MAX_PLOTTED_COLUMNS)


def get_column_labels(preprocessor: Preprocessor, indices: Iterable[int]) -> list[str]:
    """Return the truncated names of raw columns, or their numbers if they have none."""
    return truncate_labels(get_display_column(preprocessor, index).name for index in indices)


def truncate_labels(labels: Iterable[object]) -> list[str]:
    """Convert `labels` to strings of at most `MAX_LABEL_LENGTH` characters."""
    return [
        text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"
        for text in map(str, labels)
    ]
