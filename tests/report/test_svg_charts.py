"""The geometry and the text of SVG charts."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dbnpipe.report.charts import COLORS, BarChart, ConfusionChart, Series, XYChart
from dbnpipe.report.svg_charts import compute_ticks, render_svg


def parse_chart(chart):
    return ElementTree.fromstring(base64.b64decode(render_svg(chart, 5, 3).partition(",")[2]))


def parse_numbers(text):
    return np.array(re.findall(r"-?[\d.]+", text), float)


def read_values(root, pixels, axis_index):
    """Convert pixel coordinates to values by the tick labels, as a reader does."""
    anchor = ("middle", "end")[axis_index]
    ticks = [
        (parse_numbers(text.get("transform"))[axis_index], float(text.text.replace(",", "")))
        for text in root.iterfind(f"{{*}}text[@text-anchor='{anchor}']")
        if text.text
    ]
    return np.polyval(np.polyfit(*zip(*ticks, strict=True), 1), pixels)


def find_coordinates(root):
    return parse_numbers(root.find(f"{{*}}path[@stroke='{COLORS[0]}']").get("d"))


@pytest.mark.parametrize("seed", range(12))
def test_points_agree_with_tick_labels_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-9, 12)
    x, y = scale * (rng.normal(size=(2, 10)) + rng.choice([0, -50, 1e4]))
    root = parse_chart(XYChart([Series(x, y, "line")]))
    pixels = find_coordinates(root).reshape(-1, 2)
    assert_allclose(read_values(root, pixels[:, 0], 0), x, atol=scale / 100, rtol=0)
    assert_allclose(read_values(root, pixels[:, 1], 1), y, atol=scale / 100, rtol=0)


def test_bars_run_from_zero_to_their_values():
    root = parse_chart(BarChart(["a", "b"], {"values": np.array([3, -1])}, ""))
    ends = find_coordinates(root).reshape(2, 3)[:, [0, 2]]
    assert_allclose(read_values(root, ends, 0), [[0, 3], [0, -1]], atol=0.01)


@pytest.mark.parametrize("values", [[0, 0], [7, 7], [np.nan, np.inf], [-1e300, 1e300]])
def test_degenerate_values_give_finite_coordinates(values):
    values = np.array(values)
    for chart in (XYChart([Series(values, values, "points")]), BarChart("ab", {"": values}, "")):
        assert not re.search(rb"nan|inf", ElementTree.tostring(parse_chart(chart)))


def test_tick_labels():
    assert list(compute_ticks(0.9, 2.1, 8, "integer").values()) == ["1", "2"]
    assert list(compute_ticks(0, 1.02, 3, "percent").values()) == ["0%", "50%", "100%"]
    assert list(compute_ticks(0, 3e5, 3, "number").values())[1] == "100,000"


def test_labels_stay_text():
    label = "</text><script>&$日本\x00"
    for chart in (
        XYChart([Series([1], [1], "points", label)]),
        BarChart([label], {"values": np.ones(1)}, ""),
        ConfusionChart([label], np.ones((1, 1), int), np.ones((1, 1))),
    ):
        root = parse_chart(chart)
        assert label.replace("\x00", " ") in root.itertext()
        assert root.find(".//{*}script") is None
