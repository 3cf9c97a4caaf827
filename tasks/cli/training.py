"""The commands that train: `run`, `retrain` and `sweep`."""

import json
from datetime import date, datetime, timedelta
from typing import NamedTuple

import click
import luigi
import msgspec
from luigi.configuration import get_config

from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.errors import InputError
from dbnpipe.evaluation.ranking import RANKING_CSV_NAME
from dbnpipe.recipes import SHIPPED_RECIPES
from dbnpipe.retraining.options import DEFAULT_TOLERANCE, METRICS

from ..evaluation import IMPORTANCE_FILENAME, Report
from ..retrain import Retrain
from ..stage import Stage
from ..sweep import Sweep
from .options import add_task_options, echo_table, json_option, name_option, workers_option

FAILURE_EXIT_CODE = 1
REFUSED_EXIT_CODE = 3
MAX_BACKFILL_DAYS = 3660
DATE_TYPE = click.DateTime(["%Y-%m-%d"])


class StageTiming(NamedTuple):
    """How one stage of `dbnpipe run` was obtained."""

    stage: Stage
    was_cached: bool

    @property
    def seconds(self) -> float:
        """The build time in this run."""
        return 0.0 if self.was_cached else round(self.stage.output().seconds, 3)

    def to_dict(self) -> dict[str, object]:
        """Return the stage's item in the output of `--json`."""
        return {
            "name": self.stage.stable_name,
            "key": self.stage.output().key,
            "cached": self.was_cached,
            "seconds": self.seconds,
        }

    def to_row(self) -> tuple[str, str]:
        """Return the stage's row in the printed table."""
        return self.stage.title, "cached" if self.was_cached else f"{self.seconds:.1f} s"


def build_task(task: luigi.Task, worker_count: int) -> bool:
    """Run `task` with the local scheduler, and return whether it succeeded. Luigi logs errors."""
    # In the configuration, not as an argument: each stage reads it to choose its thread count.
    get_config().set("core", "workers", str(worker_count))
    return bool(luigi.build([task], local_scheduler=True, log_level="WARNING") and task.complete())


@click.command(
    "run", epilog=f"Shipped recipes: {', '.join(SHIPPED_RECIPES)}. Datasets: {', '.join(CATALOG)}."
)
@add_task_options()
@workers_option
@json_option
def run_recipe(worker_count: int, as_json: bool, **task_parameters: object) -> None:
    """Run RECIPE, a shipped recipe's name or a TOML file. Cached stages are reused.

    \b
    dbnpipe run --dataset sales.csv --label churned
    dbnpipe run --dataset 'logs/*.parquet' --set data.drop=comment
    dbnpipe run --dataset mnist --set classifier.dropout=0.3 --set seed=1
    dbnpipe run custom.toml --dataset photos/ --json
    """
    report = Report(**task_parameters)
    timings = [StageTiming(stage, was_cached=stage.output().exists()) for stage in report.lineage]
    if not build_task(report, worker_count):
        raise SystemExit(FAILURE_EXIT_CODE)
    paths = {"model": report.evaluation.product("model"), "report": report.product()}
    importance_path = report.product(IMPORTANCE_FILENAME)
    metrics = report.evaluation.load_metrics()
    if as_json:
        if importance_path.exists():
            paths["importance"] = importance_path
        output = {
            **{name: str(path) for name, path in paths.items()},
            "metrics": metrics,
            "stages": [timing.to_dict() for timing in timings],
        }
        click.echo(json.dumps(output))
        return
    echo_table([*(timing.to_row() for timing in timings), ("", ""), *metrics.items()])
    click.echo(f"\nmodel   {paths['model']}\nreport  {paths['report']}")


@click.command(
    "retrain",
    epilog=f"Exit code: 0 if published or unchanged, {REFUSED_EXIT_CODE} if refused, "
    f"{FAILURE_EXIT_CODE} on failure.",
)
@add_task_options()
@click.option(
    "--date",
    "end_time",
    type=DATE_TYPE,
    help="Date of the new version; replaces {date} in --dataset [default: today].",
)
@click.option(
    "--since", "start_time", type=DATE_TYPE, help="Backfill missed dates from this date on."
)
@click.option("--warm", is_flag=True, help="Warm-start from the published model.")
@click.option(
    "--tolerance",
    default=DEFAULT_TOLERANCE,
    show_default=True,
    help="Allowed increase of the loss: absolute for error rates and auc, else relative.",
)
@click.option(
    "--metric",
    type=click.Choice(METRICS, case_sensitive=False),
    callback=lambda context, parameter, value: value or "",
    help="Metric that compares models [default: log_loss for classes, rmse for numbers].",
)
@click.option(
    "--reference",
    default="",
    metavar="PATH",
    help="Fixed labeled dataset that every candidate must pass.",
)
@click.option("--force", is_flag=True, help="Accept a change that is real. The history records it.")
@click.option(
    "--ignore-drift",
    multiple=True,
    metavar="COLUMN",
    help="Let the distribution of a column change. Repeatable.",
)
@name_option
@workers_option
@json_option
def retrain_model(
    end_time: datetime | None,
    start_time: datetime | None,
    worker_count: int,
    as_json: bool,
    **task_parameters: object,
) -> None:
    """Check the data, train a model, and publish it unless it is worse than the published one.

    \b
    dbnpipe retrain --dataset /srv/sales.csv --label churned --store /srv/store
    dbnpipe retrain --dataset 'exports/{date}.csv' --label churned --warm --since 2027-01-01
    """
    end_date = end_time.date() if end_time else date.today()
    start_date = start_time.date() if start_time else end_date
    tasks = [Retrain(date=day, **task_parameters) for day in _list_dates(start_date, end_date)]
    # A list, not a generator: a failed date must not prevent the later ones.
    successes = [task.complete() or build_task(task, worker_count) for task in tasks]
    if not all(successes):
        raise SystemExit(FAILURE_EXIT_CODE)
    registry = tasks[-1].registry
    entry = tasks[-1].load_entry()
    if as_json:
        output = {"date": str(end_date), "model": str(registry.latest_path)}
        click.echo(json.dumps(output | msgspec.to_builtins(entry)))
    else:
        click.echo(f"{end_date} {entry.outcome}: {entry.reason}\nmodel  {registry.latest_path}")
    if entry.outcome in ("refused", "rolled back"):
        raise SystemExit(REFUSED_EXIT_CODE)


def _list_dates(start_date: date, end_date: date) -> list[date]:
    backfill_day_count = (end_date - start_date).days
    if not 0 <= backfill_day_count <= MAX_BACKFILL_DAYS:
        raise InputError(
            f"--since must be 0 to {MAX_BACKFILL_DAYS} days before --date {end_date}, "
            f"got {start_date}"
        )
    return [start_date + timedelta(days=offset) for offset in range(backfill_day_count + 1)]


@click.command("sweep")
@add_task_options()
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=VALUES",
    help="Values of one setting, as A,B,C or LOW..HIGH. Repeatable.",
)
@click.option(
    "--samples",
    type=click.IntRange(0),
    default=0,
    help="Number of random points; 0 evaluates the full grid.",
)
@click.option(
    "--folds", default=1, help="Number of cross-validation folds; 1 uses the recipe's split."
)
@workers_option
@json_option
def run_sweep(worker_count: int, as_json: bool, **task_parameters: object) -> None:
    """Rank hyperparameter settings by validation error. Identical stages are computed once.

    \b
    dbnpipe sweep --dataset sales.csv --label churned --vary classifier.dropout=0,0.2,0.5 --folds 5
    dbnpipe sweep --dataset mnist --vary classifier.learning_rate=1e-4..1e-2 --samples 8
    """
    sweep = Sweep(**task_parameters)
    if not build_task(sweep, worker_count):
        raise SystemExit(FAILURE_EXIT_CODE)
    ranking = sweep.load_ranking()
    table_path = sweep.product(RANKING_CSV_NAME)
    if as_json:
        click.echo(json.dumps({"table": str(table_path), "ranking": ranking}))
        return
    best_row = ranking[0]
    columns = [column for column in best_row if column != "model"]
    echo_table([columns, *([row[column] for column in columns] for row in ranking)])
    click.echo(f"\ntable  {table_path}")
    if "model" in best_row:
        click.echo(f"best   {best_row['model']}")


COMMANDS = [run_recipe, retrain_model, run_sweep]
