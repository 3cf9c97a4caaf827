"""The command `inspect`, which shows how a dataset would be read."""

from collections.abc import Sequence

import click
import msgspec

from dbnpipe.datasets.sources import Source
from dbnpipe.recipes import Recipe
lazy from dbnpipe.inference.inspection import ColumnSummary, inspect_dataset
lazy from dbnpipe.inference.structured_inspection import inspect_structured_dataset
lazy from dbnpipe.tables.missing_values import format_missing_counts

from .options import echo_table, json_option

MAX_TEXT_LENGTH = 30


@click.command("inspect")
@click.argument("dataset")
@click.option("--label", default="", metavar="COLUMN", help="Target column.")
@click.option(
    "--recipe",
    default="default",
    help="Shipped recipe or TOML file whose [data] and [split] settings apply.",
)
@click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a setting. Repeatable."
)
@json_option
def print_columns(
    dataset: str, label: str, recipe: str, overrides: Sequence[str], as_json: bool
) -> None:
    """Show how each column of DATASET would be read, without training.

    \b
    dbnpipe inspect sales.csv --label churned
    dbnpipe inspect 'logs/*.parquet' --set data.categories=shop --json
    dbnpipe inspect cells/ --recipe unet
    """
    settings = Recipe.load(recipe, overrides)
    source = Source.from_location(dataset, label, settings.structured_task)
    inspect_source = inspect_structured_dataset if source.structured_task else inspect_dataset
    summary = inspect_source(source, settings.data, settings.split)
    if as_json:
        click.echo(msgspec.json.encode(summary))
        return
    header = ("column", "type", "missing", "values", "role")
    echo_table([header, *map(_format_column, summary.columns)])
    click.echo(f"\n{summary.row_count:,} rows, for {summary.task or 'unsupervised training'}")


def _format_column(column: ColumnSummary) -> tuple[str, ...]:
    values = " to ".join(column.range or ())
    if column.top_categories:
        counts = [
            f"{_shorten_text(name)} ({count:,})" for name, count in column.top_categories.items()
        ]
        other_count = (column.category_count or 0) - len(counts)
        values = ", ".join(counts) + (f" and {other_count:,} more" if other_count else "")
    missing = format_missing_counts(column.missing) or "0"
    return _shorten_text(column.name), column.type or "", missing, values, column.role


def _shorten_text(text: str) -> str:
    """Limit the length of a user's text, and escape what a terminal would interpret."""
    text = text if text.isprintable() else repr(text)
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[: MAX_TEXT_LENGTH - 3]}..."


COMMANDS = [print_columns]
