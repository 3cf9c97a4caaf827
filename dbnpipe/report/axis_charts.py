"""Drawing charts on a Matplotlib axis, for the public plot functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.ticker import MaxNLocator, PercentFormatter

from dbnpipe.report.charts import (
    BAR_GROUP_THICKNESS,
    COLORS,
    BarChart,
    Chart,
    ConfusionChart,
    XYChart,
)
from dbnpipe.report.plot_utils import style_axis

LINE_FORMATS = {"line": "-", "marked_line": ".-", "dashed_line": "--"}


def draw_chart(axis: Axes, chart: Chart) -> None:
    """Draw `chart`. Its labels stay literal text."""
    match chart:
        case XYChart():
            _draw_series(axis, chart)
        case BarChart():
            _draw_bars(axis, chart)
        case ConfusionChart():
            _draw_confusion_matrix(axis, chart)


def _draw_series(axis: Axes, chart: XYChart) -> None:
    legend_entries: list[tuple[Artist, str]] = []
    for x, y, style, label, color in chart.series:
        artist: Artist
        if style == "points":
            artist = axis.scatter(x, y, s=9, color=color, alpha=0.8, linewidths=0)
        else:
            (artist,) = axis.plot(x, y, LINE_FORMATS[style], color=color, markersize=3)
        if label:
            legend_entries.append((artist, label))
    style_axis(axis, xlabel=chart.x_label, ylabel=chart.y_label)
    axis.set_xlim(*chart.x_limits)
    axis.set_ylim(*chart.y_limits)
    for scale, tick_style in ((axis.xaxis, chart.x_ticks), (axis.yaxis, chart.y_ticks)):
        if tick_style == "none":
            scale.set_ticks([])
        elif tick_style == "integer":
            scale.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        elif tick_style == "percent":
            scale.set_major_formatter(PercentFormatter(1))
    _add_legend(axis, legend_entries)


def _draw_bars(axis: Axes, chart: BarChart) -> None:
    positions = np.arange(len(chart.labels))
    thickness = BAR_GROUP_THICKNESS / len(chart.series)
    legend_entries = []
    for index, (name, values) in enumerate(chart.series.items()):
        centers = positions - BAR_GROUP_THICKNESS / 2 + (index + 0.5) * thickness
        errors = None if index else chart.errors
        bars = axis.barh(centers, values, thickness, xerr=errors, color=COLORS[index])
        legend_entries.append((bars[0], name))
    axis.set_yticks(positions, chart.labels, parse_math=False)
    style_axis(axis, xlabel=chart.value_label, ylim=(len(positions) - 0.5, -0.5))
    if len(legend_entries) > 1:
        _add_legend(axis, legend_entries)


def _draw_confusion_matrix(axis: Axes, chart: ConfusionChart) -> None:
    labels = chart.labels
    axis.imshow(chart.intensities, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(chart.counts).tolist():
        axis.text(
            column,
            row,
            str(chart.counts[row, column]),
            color="white" if chart.intensities[row, column] > 0.6 else "black",
            ha="center",
            va="center",
            size=9 if len(labels) <= 6 else 6,
        )
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right"} if len("".join(labels)) > 30 else {}
    axis.set_xticks(range(len(labels)), labels, parse_math=False, **rotation)
    axis.set_yticks(range(len(labels)), labels, parse_math=False)
    axis.set(xlabel="predicted", ylabel="true")


def _add_legend(axis: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    """Add a legend whose labels stay text, although Matplotlib interprets "$" and a leading "_"."""
    if not entries:
        return
    options: dict[str, Any] = {"ncols": 2, "loc": "lower left", "bbox_to_anchor": (0, 1)}
    if len(entries) > 2:
        options = {"fontsize": "small", "loc": "center left", "bbox_to_anchor": (1, 0.5)}
    handles, labels = zip(*entries, strict=True)
    legend = axis.legend(handles, ["placeholder"] * len(handles), frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
