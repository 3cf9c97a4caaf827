"""The parts of the report for a segmenter."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes

from dbnpipe.backend import IndexArray
from dbnpipe.datasets.rasters import Rasters, format_label
from dbnpipe.estimators import Segmenter
from dbnpipe.evaluation.run_result import RunResult
from dbnpipe.preprocessing.raster_encoder import IGNORED_CLASS
from dbnpipe.report.content import Headline, ReportContent, Section
from dbnpipe.report.plot_utils import style_axis

EXAMPLE_COUNT = 4
MAX_SHOWN_SIDE = 512
MAX_SHOWN_SAMPLES = 5000
FIGURE_WIDTH = 10  # in inches
SIGNAL_FIGURE = (FIGURE_WIDTH, 2.4)
OVERLAY_OPACITY = 0.45


def describe_segmenter(
    run: RunResult, model: Segmenter, metrics: Mapping[str, float]
) -> ReportContent:
    """Return the scores of each class, and the masks of some test inputs drawn over them."""
    content = ReportContent(
        [
            Headline("test_jaccard", "mean Jaccard index of the classes", "{:.3f}"),
            Headline("test_dice", "mean Dice score", "{:.3f}"),
            Headline("test_accuracy", "of the test pixels are correct", "{:.2%}"),
        ]
    )
    if "test" not in run.splits:
        return content
    scores = Section("Classes", "On all test pixels together.", header=["Jaccard", "Dice"])
    for label in map(format_label, model.classes_.tolist()):
        if (jaccard := metrics.get(f"test_jaccard_{label}")) is not None:
            scores.table[label] = [f"{jaccard:.3f}", f"{2 * jaccard / (1 + jaccard):.3f}"]

    note = "Test inputs with their true and predicted classes. Ignored pixels are not colored."
    examples = Section("Masks", note)
    rasters = run.splits["test"].rows[:]
    indices = np.unique(np.linspace(0, len(rasters) - 1, EXAMPLE_COUNT).astype(int))
    for index in indices.tolist():
        draw, size = _create_overlay_figure(model, rasters[[index]])
        examples.add_figure(draw, size, rasters.names[index])
    content.sections += [scores, examples]
    return content


def _create_overlay_figure(model: Segmenter, rasters: Rasters) -> tuple[Any, tuple[float, float]]:
    """Return a function that draws the first of `rasters` on an axis, and the figure's size."""
    image = rasters.get_image(0)
    masks = np.stack([rasters.get_mask(0), model.predict(rasters)[0].reshape(image.shape[:2])])
    labels = list(map(format_label, model.classes_.tolist()))
    if model.network_.is_1d:
        classes = model.encoder_.encode_labels(masks[:, 0, :MAX_SHOWN_SAMPLES])
        return partial(_draw_signal, image[0, :MAX_SHOWN_SAMPLES], classes, labels), SIGNAL_FIGURE
    spacing = math.ceil(max(image.shape[:2]) / MAX_SHOWN_SIDE)
    classes = model.encoder_.encode_labels(masks[:, ::spacing, ::spacing])
    height = min(FIGURE_WIDTH / 3 * image.shape[0] / image.shape[1], FIGURE_WIDTH) + 0.5
    draw = partial(_draw_image, image[::spacing, ::spacing], classes, labels)
    return draw, (FIGURE_WIDTH, height)


def _draw_image(image: NDArray[Any], classes: IndexArray, labels: list[str], axis: Axes) -> None:
    pixels = image.astype(float) if image.shape[2] == 3 else image[..., [0, 0, 0]].astype(float)
    pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    overlays = [
        pixels + colors[..., 3:] * (colors[..., :3] - pixels)
        for colors in _get_class_colors(classes)
    ]
    axis.imshow(np.hstack([pixels, *overlays]).clip(0, 1), interpolation="antialiased")
    axis.set_xticks(image.shape[1] * np.arange(0.5, 3), ["input", "true", "predicted"])
    axis.set_yticks([])
    axis.tick_params(length=0)
    _add_legend(classes, labels, axis)


def _draw_signal(signal: NDArray[Any], classes: IndexArray, labels: list[str], axis: Axes) -> None:
    values = signal[:, 0].astype(float)
    values = (values - values.min()) / (np.ptp(values) or 1)
    axis.plot(values, color="black", linewidth=0.7)
    extent = (-0.5, len(values) - 0.5, -0.05, 1.05)
    axis.imshow(_get_class_colors(classes), aspect="auto", interpolation="nearest", extent=extent)
    style_axis(axis, xlabel="sample", ylabel="")
    axis.set_yticks([0.75, 0.25], ["true", "predicted"])
    _add_legend(classes, labels, axis)


def _get_class_colors(classes: IndexArray) -> NDArray[np.float64]:
    """Return RGBA colors."""
    colors = colormaps["tab10"](classes % 10)
    colors[..., 3] = OVERLAY_OPACITY * (classes != IGNORED_CLASS)
    return colors


def _add_legend(classes: IndexArray, labels: list[str], axis: Axes) -> None:
    shown_classes = np.unique(classes[classes != IGNORED_CLASS])[:10]
    for index, color in zip(shown_classes, _get_class_colors(shown_classes), strict=True):
        axis.plot([], [], "s", color=color, label=labels[index])
    axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
