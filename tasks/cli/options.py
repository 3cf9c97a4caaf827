"""The options and the table output that several commands share."""

from collections.abc import Callable, Sequence

import click

from dbnpipe.plugins import import_user_modules

type Callback = Callable[..., None]
type CallbackDecorator = Callable[[Callback], Callback]

DEVICE_CHOICE = click.Choice(["cpu", "cuda"], case_sensitive=False)

store_option = click.option(
    "--store",
    default="",
    metavar="DIR",
    help="Directory of cached artifacts [default: $DBNPIPE_STORE or ./data/store].",
)
import_option = click.option(
    "--import",
    multiple=True,
    metavar="MODULE",
    envvar="DBNPIPE_IMPORT",
    expose_value=False,
    callback=lambda context, parameter, names: import_user_modules(names),
    help="Import a module that adds units, model families or event handlers. Repeatable.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON object."
)
name_option = click.option("--name", default="", help="Name of the series of published models.")
workers_option = click.option(
    "--workers",
    "worker_count",
    type=click.IntRange(1, 1024),
    default=1,
    help="Number of stages to run concurrently.",
)


def add_task_options(*, require_dataset: bool = True) -> CallbackDecorator:
    """Return a decorator that adds the tasks' shared parameters, under the same names."""
    decorators = (
        click.argument("recipe", default="default"),
        click.option(
            "--dataset",
            required=require_dataset,
            metavar="PATH",
            help="File, directory, glob pattern or built-in dataset name.",
        ),
        click.option(
            "--label",
            default="",
            metavar="COLUMN",
            help="Target column. Omit it for unsupervised training.",
        ),
        store_option,
        click.option(
            "--set", multiple=True, metavar="KEY=VALUE", help="Override a setting. Repeatable."
        ),
        click.option(
            "--device",
            type=DEVICE_CHOICE,
            callback=lambda context, parameter, value: value or "",
            help="Where to train [default: the recipe's device, or cpu].",
        ),
    )

    def add_options(callback: Callback) -> Callback:
        for decorator in reversed(decorators):
            callback = decorator(callback)
        return callback

    return add_options


def echo_table(rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` in left-aligned columns."""
    text_rows = [[_format_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        click.echo("  ".join(cells).rstrip())


def _format_cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
