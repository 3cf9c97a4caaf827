"""Writing the figures that the manual shows."""

from pathlib import Path

lazy from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def save_figure(relative_path, draw, size_inches):
    """Call `draw` on the axis of a new figure, and save that under `DOCS_DIRECTORY`."""
    figure = Figure(size_inches, dpi=110, layout="tight")
    draw(figure.subplots())
    figure.savefig(DOCS_DIRECTORY / relative_path)
