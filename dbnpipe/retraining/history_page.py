"""The history of a series as one self-contained HTML page."""

from collections.abc import Container
from datetime import date
from functools import partial

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from dbnpipe.families.registry import PREDICTION_METRICS
from dbnpipe.report.plot_utils import render_png, style_axis
from dbnpipe.retraining.prediction_losses import convert_loss
from dbnpipe.store.model_registry import History

MAX_DRIFT_DATES = 31
MAX_DRIFT_COLUMNS = 50
FIGURE_SIZE = (5, 2.6)  # in inches


def render_history(name: str, history: History) -> str:
    """Return the HTML of the series `name`: metrics over time, drift by column, and outcomes."""
    values_by_title: dict[str, dict[str, float]] = {}
    drift_by_date = {}
    for day, entry in history.entries.items():
        values = dict(entry.metrics)
        if checks := entry.checks:
            if checks.comparison:
                metric = checks.comparison.metric
                values[f"compared {metric}"] = convert_loss(
                    checks.comparison.candidate_loss, metric
                )
            if checks.reference_loss is not None:
                values["loss on the reference set"] = checks.reference_loss
            if checks.row_count:
                values["rows"] = checks.row_count
            if checks.drift:
                drift_by_date[day] = checks.drift
        for title, value in values.items():
            values_by_title.setdefault(title, {})[day] = value

    drift_by_date = dict(list(drift_by_date.items())[-MAX_DRIFT_DATES:])
    max_distances: dict[str, float] = {}
    for drift in drift_by_date.values():
        max_distances |= {
            column: max(value, max_distances.get(column, 0)) for column, value in drift.items()
        }
    loaders = [PackageLoader(package, ".") for package in ("dbnpipe.retraining", "dbnpipe.report")]
    environment = Environment(
        loader=ChoiceLoader(loaders), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template("history.html").render(
        name=name,
        history=history,
        figures={
            title: render_png(partial(_plot_values, history=history, values=values), *FIGURE_SIZE)
            for title, values in values_by_title.items()
            if _is_plotted(title, values_by_title)
        },
        drift_by_date=drift_by_date,
        drift_columns=sorted(max_distances, key=max_distances.__getitem__, reverse=True)[
            :MAX_DRIFT_COLUMNS
        ],
    )


def _is_plotted(title: str, all_titles: Container[str]) -> bool:
    """Omit PCA's metrics, and each secondary validation metric that is also on the test set."""
    is_secondary = "validation" in title and title not in PREDICTION_METRICS
    is_repeated = is_secondary and title.replace("validation", "test") in all_titles
    return not (is_repeated or "pca" in title)


def _plot_values(axis: Axes, history: History, values: dict[str, float]) -> None:
    for outcome, style in (("published", "o-C0"), ("refused", "xC3"), ("rolled back", "sC7")):
        days = [day for day in values if history.entries[day].outcome == outcome]
        if days:
            dates = list(map(date.fromisoformat, days))
            axis.plot(dates, [values[day] for day in days], style, markersize=4, label=outcome)  # type: ignore[arg-type]
    locator = AutoDateLocator(minticks=2, maxticks=8)
    axis.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
    style_axis(axis)
    axis.legend(frameon=False, fontsize="small")
