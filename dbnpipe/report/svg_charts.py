"""Rendering charts as SVG images.

For the dozen charts of a table's report, Matplotlib needs as much CPU time as a third of the
training. SVG also lets the browser choose a font for any script in a column name.
"""

import base64
import math
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dbnpipe.report.charts import (
    BAR_GROUP_THICKNESS,
    COLORS,
    BarChart,
    Chart,
    ConfusionChart,
    Limits,
    TickStyle,
    XYChart,
)

PIXELS_PER_INCH = 94
# In pixels
FONT_SIZE = 12
CHARACTER_WIDTH = 7  # an estimate, as only the browser knows the font
LINE_HEIGHT = 18
GAP = 6
RIGHT_MARGIN = 24
BOTTOM_MARGIN = 2 * LINE_HEIGHT + GAP
MIN_TICK_DISTANCE = 36
LEGEND_MARKER_SIZE = 10

DATA_MARGIN = 0.04  # of the data's range
TEXT_COLOR = "#1c2330"
GRID_COLOR = "#e3e7ee"
CELL_COLOR = "#08519c"


class Scale(NamedTuple):
    """A linear map from the values `low` and `high` to the pixel coordinates `start` and `stop`."""

    low: float
    high: float
    start: float
    stop: float

    def to_pixels(self, values: ArrayLike) -> NDArray[Any]:
        fractions = (np.asarray(values, float) - self.low) / (self.high - self.low)
        return self.start + fractions * (self.stop - self.start)


class Canvas:
    """An SVG document. `ElementTree` escapes its text."""

    def __init__(self) -> None:
        self.root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")

    def add_element(self, tag: str, **attributes: object) -> ElementTree.Element:
        """Append an element. An underscore in an attribute's name stands for a hyphen."""
        values = {
            name.replace("_", "-"): f"{value:.2f}" if isinstance(value, float) else str(value)
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self.root, tag, values)

    def add_text(
        self, text: str, x: float, y: float, anchor: str = "middle", angle: int = 0, **style: object
    ) -> None:
        """Add one line of text, vertically centered on `y`."""
        transform = f"translate({x:.1f} {y:.1f}) rotate({angle})"
        element = self.add_element(
            "text", transform=transform, dy="0.35em", text_anchor=anchor, **style
        )
        # XML cannot represent control characters.
        element.text = "".join(item if item.isprintable() else " " for item in text)

    def add_path(self, commands: str, color: str, width: float = 1, **style: object) -> None:
        self.add_element("path", d=commands, fill="none", stroke=color, stroke_width=width, **style)

    def to_data_url(self, width: float, height: float) -> str:
        self.root.attrib |= {
            "width": f"{width:.0f}",
            "height": f"{height:.0f}",
            "viewBox": f"0 0 {width:.0f} {height:.0f}",
            "font-family": "system-ui, sans-serif",
            "font-size": str(FONT_SIZE),
            "fill": TEXT_COLOR,
        }
        content = ElementTree.tostring(self.root)
        return "data:image/svg+xml;base64," + base64.b64encode(content).decode()


def render_svg(chart: Chart, width_inches: float, height_inches: float) -> str:
    """Return `chart` as an SVG data URL. A legend or long labels add to the height."""
    canvas = Canvas()
    width = width_inches * PIXELS_PER_INCH
    height = height_inches * PIXELS_PER_INCH
    match chart:
        case XYChart():
            height = _draw_series(canvas, chart, width, height)
        case BarChart():
            height = _draw_bars(canvas, chart, width, height)
        case ConfusionChart():
            height = _draw_confusion_matrix(canvas, chart, width)
    return canvas.to_data_url(width, height)


def compute_ticks(low: float, high: float, max_count: int, style: TickStyle) -> dict[float, str]:
    """Return the labels of the multiples of a round step that lie in [`low`, `high`]."""
    if style == "none":
        return {}
    min_step = (high - low) / max(max_count, 3)
    exponent = math.floor(math.log10(min_step))
    steps = (factor * 10.0**exponent for factor in (1, 2, 5, 10, 20))
    step = max(next(step for step in steps if step >= min_step), style == "integer")
    multiples = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    values = [multiple * step for multiple in multiples]
    if style == "percent":
        return {value: f"{100 * value:g}%" for value in values}
    magnitude = max(abs(low), abs(high))
    digit_count = max(math.floor(math.log10(magnitude)) - exponent + 1, 1)
    if 1 <= magnitude < 1e7:
        digit_count += 7  # trailing zeros, not an exponent
    return {value: f"{value:,.{min(digit_count, 12)}g}" for value in values}


def _draw_series(canvas: Canvas, chart: XYChart, width: float, height: float) -> float:
    """Draw `chart`, and return the height that it takes. So do the other `_draw` functions."""
    x_range = _find_range([series.x for series in chart.series], chart.x_limits)
    y_range = _find_range([series.y for series in chart.series], chart.y_limits)
    plot_height = height - BOTTOM_MARGIN - GAP
    y_ticks = compute_ticks(*y_range, int(plot_height / MIN_TICK_DISTANCE), chart.y_ticks)
    left = _measure_text(list(y_ticks.values())) + GAP + (LINE_HEIGHT + GAP) * bool(chart.y_label)
    legend = [(series.label, series.color) for series in chart.series if series.label]
    top = _draw_legend(canvas, legend, left, width) + GAP
    bottom = top + plot_height
    x_scale = Scale(*x_range, left, width - RIGHT_MARGIN)
    y_scale = Scale(*y_range, bottom, top)

    for value, label in y_ticks.items():
        y = float(y_scale.to_pixels(value))
        canvas.add_path(f"M{left:.1f} {y:.1f}H{x_scale.stop:.1f}", GRID_COLOR)
        canvas.add_text(label, left - GAP, y, "end")
    canvas.add_text(chart.y_label, LINE_HEIGHT / 2, (top + bottom) / 2, angle=-90)
    _draw_x_axis(canvas, x_scale, top, bottom, chart.x_label, chart.x_ticks)
    for series in chart.series:
        pixels = np.column_stack([x_scale.to_pixels(series.x), y_scale.to_pixels(series.y)])
        points = [f"{x:.1f} {y:.1f}" for x, y in pixels[np.isfinite(pixels).all(axis=1)].tolist()]
        if series.style != "points" and points:
            dashes = "4" if series.style == "dashed_line" else "none"
            canvas.add_path("M" + "L".join(points), series.color, 1.5, stroke_dasharray=dashes)
        if series.style in ("points", "marked_line"):
            dots = "".join(f"M{point}h0" for point in points)  # round caps of empty segments
            canvas.add_path(dots, series.color, 4, stroke_linecap="round", opacity=0.8)
    return bottom + BOTTOM_MARGIN


def _draw_bars(canvas: Canvas, chart: BarChart, width: float, height: float) -> float:
    series = [np.nan_to_num(values, posinf=0, neginf=0) for values in chart.series.values()]
    errors = 0 if chart.errors is None else chart.errors
    extents = [*series, series[0] - errors, series[0] + errors, np.zeros(1)]
    is_nonnegative = all(np.min(values) >= 0 for values in extents)
    value_range = _find_range(extents, (0 if is_nonnegative else None, None))
    scale = Scale(*value_range, _measure_text(chart.labels) + 2 * GAP, width - RIGHT_MARGIN)
    legend = list(zip(chart.series, COLORS, strict=False)) if len(chart.series) > 1 else []
    top = _draw_legend(canvas, legend, scale.start, width) + GAP
    bottom = top + height - BOTTOM_MARGIN - GAP
    _draw_x_axis(canvas, scale, top, bottom, chart.value_label, "number")

    spacing = (bottom - top) / len(chart.labels)
    centers = top + spacing * (np.arange(len(chart.labels)) + 0.5)
    thickness = BAR_GROUP_THICKNESS * spacing / len(chart.series)
    for label, center in zip(chart.labels, centers, strict=True):
        canvas.add_text(label, scale.start - GAP, center, "end")

    def format_segments(starts: ArrayLike, stops: ArrayLike, ys: NDArray[Any]) -> str:
        segments = np.broadcast(scale.to_pixels(starts), ys, scale.to_pixels(stops))
        return "".join("M{:.1f} {:.1f}H{:.1f}".format(*item) for item in segments)

    for index, values in enumerate(series):
        ys = centers + (index - (len(chart.series) - 1) / 2) * thickness
        canvas.add_path(format_segments(0, values, ys), COLORS[index], thickness)
        if index == 0 and chart.errors is not None:
            canvas.add_path(format_segments(values - errors, values + errors, ys), TEXT_COLOR)
    return bottom + BOTTOM_MARGIN


def _draw_confusion_matrix(canvas: Canvas, chart: ConfusionChart, width: float) -> float:
    label_width = _measure_text(chart.labels)
    left = LINE_HEIGHT + label_width + 2 * GAP
    side = width - left - RIGHT_MARGIN
    cell_size = side / len(chart.labels)
    centers = cell_size * (np.arange(len(chart.labels)) + 0.5)
    font_size = min(FONT_SIZE, 1.5 * cell_size / len(str(chart.counts.max())))
    canvas.add_path(f"M{left:.1f} 0.5h{side:.1f}v{side:.1f}H{left:.1f}z", GRID_COLOR)
    for row, column in np.argwhere(chart.counts).tolist():
        intensity = float(chart.intensities[row, column])
        x = left + centers[column]
        cell = f"M{x - cell_size / 2:.1f} {centers[row]:.1f}h{cell_size:.1f}"
        canvas.add_path(cell, CELL_COLOR, cell_size, opacity=intensity)
        color = "white" if intensity > 0.6 else TEXT_COLOR
        count = str(chart.counts[row, column])
        canvas.add_text(count, x, centers[row], fill=color, font_size=font_size)

    is_rotated = label_width > cell_size
    for label, center in zip(chart.labels, centers, strict=True):
        canvas.add_text(label, left - GAP, center, "end")
        if is_rotated:
            canvas.add_text(label, left + center, side + GAP, "end", angle=-90)
        else:
            canvas.add_text(label, left + center, side + GAP + FONT_SIZE / 2)
    bottom = side + GAP + (label_width if is_rotated else LINE_HEIGHT)
    canvas.add_text("true", LINE_HEIGHT / 2, side / 2, angle=-90)
    canvas.add_text("predicted", left + side / 2, bottom + LINE_HEIGHT / 2)
    return bottom + LINE_HEIGHT + GAP


def _draw_x_axis(
    canvas: Canvas, scale: Scale, top: float, bottom: float, label: str, style: TickStyle
) -> None:
    length = scale.stop - scale.start
    ticks = compute_ticks(scale.low, scale.high, int(length / MIN_TICK_DISTANCE), style)
    max_count = int(length / (_measure_text(list(ticks.values())) + 2 * GAP))
    if len(ticks) > max_count:
        ticks = compute_ticks(scale.low, scale.high, max_count, style)
    for value, text in ticks.items():
        x = float(scale.to_pixels(value))
        canvas.add_path(f"M{x:.1f} {top:.1f}V{bottom:.1f}", GRID_COLOR)
        canvas.add_text(text, x, bottom + GAP + FONT_SIZE / 2)
    canvas.add_path(f"M{scale.start:.1f} {top:.1f}V{bottom:.1f}H{scale.stop:.1f}", TEXT_COLOR)
    canvas.add_text(label, scale.start + length / 2, bottom + GAP + 1.5 * LINE_HEIGHT)


def _draw_legend(
    canvas: Canvas, entries: Sequence[tuple[str, str]], left: float, right: float
) -> float:
    """Draw (label, color) entries in as many lines as they need."""
    x = left
    y = LINE_HEIGHT / 2
    for label, color in entries:
        entry_width = LEGEND_MARKER_SIZE + _measure_text([label]) + 3 * GAP
        if x > left and x + entry_width > right:
            x = left
            y += LINE_HEIGHT
        canvas.add_path(f"M{x:.1f} {y:.1f}h{LEGEND_MARKER_SIZE}", color, LEGEND_MARKER_SIZE)
        canvas.add_text(label, x + LEGEND_MARKER_SIZE + GAP, y, "start")
        x += entry_width
    return y + LINE_HEIGHT / 2 if entries else 0


def _find_range(arrays: Sequence[ArrayLike], limits: Limits) -> tuple[float, float]:
    """Return `limits`, with each None replaced by the extreme of `arrays` and a margin."""
    values = np.concatenate([np.asarray(array, float) for array in arrays])
    values = values[np.isfinite(values)]
    if not len(values):
        values = np.zeros(1)
    low = float(values.min()) if limits[0] is None else limits[0]
    high = float(values.max()) if limits[1] is None else limits[1]
    margin = DATA_MARGIN * (high - low)
    if margin <= 1e-12 * abs(high):  # the values are constant
        margin = abs(high) / 2 or 1
    return low - margin * (limits[0] is None), high + margin * (limits[1] is None)


def _measure_text(texts: Sequence[str]) -> float:
    """Estimate the width of the longest of `texts`, in pixels."""

    def measure_character(character: str) -> float:
        if unicodedata.east_asian_width(character) in "WF":
            return FONT_SIZE
        return CHARACTER_WIDTH * (1.2 if character.isupper() else 1)

    return max((sum(map(measure_character, text)) for text in texts), default=0)
