"""Drawing arrays on a Matplotlib axis, and rendering an axis as an image."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from dbnpipe.utils.image_grid import make_image_grid


def draw_image_grid(
    axis: Axes, rows: NDArray[Any], image_shape: Sequence[int], column_count: int = 0
) -> None:
    """Draw each row as an image, in a grid of `column_count` columns, or a square one."""
    draw_image(axis, make_image_grid(rows, image_shape, column_count), rows.min(), rows.max())


def draw_image_comparison(
    axis: Axes, rows_by_label: Mapping[str, NDArray[Any]], image_shape: Sequence[int]
) -> None:
    """Draw one labeled line of images per entry. The first sets the gray scale; NaN is mid-gray."""
    reference = next(iter(rows_by_label.values()))
    low = np.nanmin(reference)
    high = np.nanmax(reference)
    rows = np.nan_to_num(np.vstack(list(rows_by_label.values())), nan=(low + high) / 2)
    draw_image(axis, make_image_grid(rows, image_shape, len(reference)), low, high)
    positions = get_tile_centers(len(rows_by_label), image_shape[0])
    axis.set_yticks(positions, list(rows_by_label))


def get_tile_centers(tile_count: int, tile_size: int) -> NDArray[np.floating]:
    """Return the pixel coordinates of the tiles' centers along one side of an image grid."""
    return (np.arange(tile_count) + 0.5) * (tile_size + 1) - 1


def draw_image(axis: Axes, image: NDArray[Any], low: float, high: float) -> None:
    """Draw a grayscale or RGB image, with `low` as black, and `high` and NaN as white."""
    colormap = colormaps["gray"].with_extremes(bad="white")
    intensities = ((image - low) / (high - low or 1)).clip(0, 1)
    if image.ndim == 3:
        intensities = np.nan_to_num(intensities, nan=1)
    axis.imshow(intensities, cmap=colormap, vmin=0, vmax=1, interpolation="nearest")
    axis.set(xticks=[], yticks=[], frame_on=False)
    axis.tick_params(length=0)


def style_axis(axis: Axes, **properties: Any) -> None:
    """Set `properties`, hide the top and right spines, and keep the axis labels literal."""
    axis.set(**properties)
    axis.spines[["top", "right"]].set_visible(False)
    for label in (axis.xaxis.label, axis.yaxis.label):
        label.set_parse_math(False)


def render_png(draw: Callable[[Axes], None], width_inches: float, height_inches: float) -> str:
    """Call `draw` on a new axis, and return the figure as a PNG data URL."""
    figure = Figure((width_inches, height_inches), dpi=150, layout="tight")
    draw(figure.subplots())
    buffer = io.BytesIO()
    # The font may lack the glyphs of a column name. The page's table shows the name correctly.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Tight layout")
        figure.savefig(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
