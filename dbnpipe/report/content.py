"""The building blocks of the report."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

lazy from matplotlib.axes import Axes

from dbnpipe.errors import InputError
from dbnpipe.report import plot_utils
from dbnpipe.report.charts import Chart
from dbnpipe.report.svg_charts import render_svg

SQUARE_FIGURE = (4.6, 3.8)  # width and height, in inches
TABLE_ROW_COUNT = 8  # of example rows


class Headline(NamedTuple):
    """A metric for the top of the page. It is shown if the run has it."""

    metric: str
    description: str
    number_format: str = "{:.3g}"


RECONSTRUCTION_HEADLINE = Headline(
    "reconstruction_error", "autoencoder's squared error per scaled test row"
)


class Figure(NamedTuple):
    """A rendered plot."""

    caption: str
    data_url: str
    width_inches: float


@dataclass
class Section:
    """A titled part of the page, with figures and at most one table."""

    title: str
    note: str
    figures: list[Figure] = field(default_factory=list)
    table: dict[str, list[object]] = field(default_factory=dict)  # the cells of each named row
    header: list[str] = field(default_factory=list)  # the titles of those cells, if any

    def add_figure(
        self, draw: Callable[[Axes], None], size: tuple[float, float], caption: str = ""
    ) -> bool:
        """Render a Matplotlib plot, and return whether that succeeded.

        Parameters
        ----------
        draw : callable
            Draws on an axis. If it raises `InputError`, the message replaces the section's note.
        size : (float, float)
            Width and height in inches.
        caption : str
        """
        return self._add_image(lambda: plot_utils.render_png(draw, *size), size[0], caption)

    def add_chart(
        self, create_chart: Callable[[], Chart], size: tuple[float, float], caption: str = ""
    ) -> bool:
        """Like `add_figure`, but render the result of `create_chart` as SVG, which is faster."""
        return self._add_image(lambda: render_svg(create_chart(), *size), size[0], caption)

    def _add_image(self, render: Callable[[], str], width_inches: float, caption: str) -> bool:
        try:
            data_url = render()
        except InputError as error:
            self.note = f"Not available: {error}."
            return False
        self.figures.append(Figure(caption, data_url, width_inches))
        return True


@dataclass
class ReportContent:
    """One contribution to the report, such as that of a model family."""

    headlines: list[Headline] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    tables: dict[str, dict[str, str]] = field(default_factory=dict)  # name-value pairs by title
