"""Rank the points of a hyperparameter sweep by their validation error."""

import csv
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from dbnpipe.errors import InputError

RANKING_JSON_NAME = "comparison.json"
RANKING_CSV_NAME = "comparison.csv"

type RankingRow = dict[str, str | float]
type MetricSelector = Callable[[Mapping[str, float]], str]


class PointResult(NamedTuple):
    """The evaluation of one point of a sweep."""

    overrides: Sequence[str]  # each is KEY=VALUE
    fold_metrics: Sequence[dict[str, float]]  # one item without cross-validation
    model_path: Path  # of the first fold


def rank_points(results: Sequence[PointResult], select_metric: MetricSelector) -> list[RankingRow]:
    """Sort the points by mean validation error, lowest first. Ties keep their order.

    Test metrics are omitted, so that they cannot bias model selection.

    Parameters
    ----------
    results : sequence of PointResult
    select_metric : callable
        Returns the name of the validation metric among a fold's metrics, or "" if there is none.

    Returns
    -------
    rows : list of dict
        Each has `rank`, the overridden keys and the selection metric. With several folds it also
        has `deviation`, the metric's standard deviation; with one, `model`, the model's path.
    """
    metric_name = _find_common_metric(results, select_metric)
    rows = sorted(
        (_summarize_point(result, metric_name) for result in results), key=itemgetter(metric_name)
    )
    return [{"rank": rank, **row} for rank, row in enumerate(rows, start=1)]


def write_ranking(directory: Path, rows: Sequence[RankingRow]) -> None:
    """Write `rows` into `directory` as JSON and as CSV."""
    (directory / RANKING_JSON_NAME).write_text(json.dumps(rows, indent=1))
    with (directory / RANKING_CSV_NAME).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, fieldnames=list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _find_common_metric(results: Sequence[PointResult], select_metric: MetricSelector) -> str:
    names = {select_metric(metrics) for result in results for metrics in result.fold_metrics}
    if not all(names):
        raise InputError("a sweep needs validation rows and a validation metric at every point")
    if len(names) > 1:
        raise InputError(
            f"a sweep needs the same metric at every point, got {', '.join(sorted(names))}"
        )
    return names.pop()


def _summarize_point(result: PointResult, metric_name: str) -> RankingRow:
    row: RankingRow = {}
    for override in result.overrides:
        key, _, value = override.partition("=")
        row[key] = value
    errors = [metrics[metric_name] for metrics in result.fold_metrics]
    row[metric_name] = statistics.fmean(errors)
    if len(errors) > 1:
        row["deviation"] = statistics.stdev(errors)
    else:
        row["model"] = str(result.model_path)
    return row
