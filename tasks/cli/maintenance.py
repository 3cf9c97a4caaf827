"""The commands that inspect and maintain a store: `status`, `gc`, `history` and `rollback`."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import click
import msgspec

from dbnpipe.families import find_selection_metric
from dbnpipe.store.garbage_collection import StoreItem, collect_garbage, iterate_store_items
from dbnpipe.store.model_registry import HISTORY_NAME, HistoryEntry, ModelRegistry
from dbnpipe.utils.atomic_io import write_atomically
lazy from dbnpipe.retraining.history_page import render_history

from ..configuration import resolve_store_path
from ..evaluation import Report
from .options import add_task_options, echo_table, json_option, name_option, store_option
from .outputs import restrict_output

HISTORY_HEADER = ("", "date", "outcome", "validation", "test", "started from", "reason")

type UsageByKind = dict[str, Counter[str]]  # each counter has the keys "count" and "bytes"


@click.command("status")
@add_task_options(require_dataset=False)
@json_option
def show_status(dataset: str | None, store: str, as_json: bool, **task_parameters: object) -> None:
    """Summarize the store or, with --dataset, show the state of each stage of `run`.

    \b
    dbnpipe status
    dbnpipe status --dataset sales.csv --label churned --set classifier.dropout=0.3
    """
    if dataset:
        _echo_stage_states(Report(dataset=dataset, store=store, **task_parameters), as_json=as_json)
    else:
        _echo_store_summary(resolve_store_path(store), as_json=as_json)


def _echo_stage_states(report: Report, *, as_json: bool) -> None:
    stages = [
        {"name": stage.title, "key": stage.output().key, "state": stage.output().get_state()}
        for stage in report.lineage
    ]
    if as_json:
        click.echo(json.dumps({"stages": stages}))
    else:
        echo_table([(stage["name"], stage["key"][:12], stage["state"]) for stage in stages])


def _echo_store_summary(root: Path, *, as_json: bool) -> None:
    usage = _sum_usage(iterate_store_items(root))
    latest_versions = {
        registry.name: registry.read_history().latest for registry in ModelRegistry.find_all(root)
    }
    if as_json:
        click.echo(json.dumps({"store": str(root), "held": usage, "published": latest_versions}))
        return
    click.echo(root)
    _echo_usage(usage)
    echo_table([(name, f"published {version}") for name, version in latest_versions.items()])


@click.command("gc")
@store_option
@click.option(
    "--keep-days",
    type=click.FloatRange(0),
    default=0,
    help="Keep artifacts written within this many days.",
)
@click.option(
    "--results",
    "include_results",
    is_flag=True,
    help="Also delete final models, reports, sweep tables and checkpoints.",
)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
def clean_store(store: str, keep_days: float, include_results: bool, dry_run: bool) -> None:
    """Delete cached artifacts, except published versions and those that running jobs need.

    \b
    dbnpipe gc --dry-run
    dbnpipe gc --keep-days 30 --results
    """
    items = collect_garbage(
        resolve_store_path(store),
        include_results=include_results,
        keep_days=keep_days,
        dry_run=dry_run,
    )
    _echo_usage(_sum_usage(items))
    verb = "Would free" if dry_run else "Freed"
    click.echo(f"{verb} {_format_size(sum(item.byte_count for item in items))}.")


def _sum_usage(items: Iterable[StoreItem]) -> UsageByKind:
    usage: UsageByKind = {}
    for item in items:
        usage.setdefault(item.kind, Counter()).update(count=1, bytes=item.byte_count)
    return usage


def _echo_usage(usage: UsageByKind) -> None:
    echo_table(
        [(kind, total["count"], _format_size(total["bytes"])) for kind, total in usage.items()]
    )


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB"


@click.command("history")
@store_option
@name_option
@json_option
@click.option(
    "--html",
    "-o",
    "html_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a page with the metrics over time, the drift by column, and the refusals.",
)
def show_history(store: str, name: str, as_json: bool, html_path: Path | None) -> None:
    """List the outcome and the metrics of each `retrain` date. `*` marks the latest version.

    \b
    dbnpipe history
    dbnpipe history --html history.html
    dbnpipe history --store /srv/store --name sales-churned --json
    """
    registry = ModelRegistry.find_by_name(resolve_store_path(store), name)
    history = registry.read_history()
    if html_path:
        with restrict_output(html_path, registry.directory / HISTORY_NAME):
            write_atomically(html_path, render_history(registry.name, history).encode())
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(history) | {"model": str(registry.latest_path)}))
        return
    rows = [
        _make_history_row(date, entry, is_latest=date == history.latest)
        for date, entry in history.entries.items()
    ]
    echo_table([HISTORY_HEADER, *rows])
    click.echo(f"\nmodel  {registry.latest_path}")


def _make_history_row(date: str, entry: HistoryEntry, *, is_latest: bool) -> list[object]:
    validation_metric = find_selection_metric(entry.metrics)
    if validation_metric == "validation_reconstruction_error":
        test_metric = "reconstruction_error"  # the one test metric without a prefix
    else:
        test_metric = validation_metric.replace("validation", "test")
    return [
        "*" if is_latest else "",
        date,
        entry.outcome,
        entry.metrics.get(validation_metric, ""),
        entry.metrics.get(test_metric, ""),
        entry.started_from,
        entry.reason,
    ]


@click.command("rollback")
@click.argument("version", default="")
@store_option
@name_option
def roll_back_model(version: str, store: str, name: str) -> None:
    """Point `latest` to VERSION, a date. The default is the previous published version.

    \b
    dbnpipe rollback
    dbnpipe rollback 2027-01-02 --name sales-churned
    """
    registry = ModelRegistry.find_by_name(resolve_store_path(store), name)
    restored_version = registry.roll_back(version)
    click.echo(f"{registry.latest_path} now points to version {restored_version}.")


COMMANDS = [show_status, clean_store, show_history, roll_back_model]
