"""Tables of results: selecting their rows, and printing them as Markdown."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import click

lazy from dbnpipe.backend.cpu import core

REDUCED_PRECISIONS = ("bfloat16", "int16")


class ResultTable(NamedTuple):
    """A table of the manual.

    Attributes
    ----------
    name : str
        The keyword that selects all of its rows.
    row_names : collection of str
    measure_rows : callable
        Takes the selected `row_names`, and seeds if there are `default_seeds`. It yields each row
        as a dict from column headings to cells.
    default_seeds : tuple of int
        Empty if the command line cannot change the seeds.
    """

    name: str
    row_names: Collection[str]
    measure_rows: Callable
    default_seeds: tuple[int, ...] = ()


def match_rows(table, keyword):
    """Return the rows of `table` that `keyword` selects, ignoring case and backticks."""
    keyword = keyword.casefold()
    if keyword == table.name:
        return list(table.row_names)
    plain_names = {name: name.replace("`", "").casefold() for name in table.row_names}
    exact_matches = [name for name, plain_name in plain_names.items() if keyword == plain_name]
    return exact_matches or [name for name, plain in plain_names.items() if keyword in plain]


def is_precision_supported(row_name):
    """Return False if `row_name` has a precision that this CPU would replace with float32."""
    return all(name == core.REDUCED_PRECISION for name in REDUCED_PRECISIONS if name in row_name)


def select_rows(table, keywords):
    """Return the supported rows that one of `keywords` selects, or all if there are none."""
    matches = {name for keyword in keywords or [table.name] for name in match_rows(table, keyword)}
    return [name for name in table.row_names if name in matches and is_precision_supported(name)]


def format_cell(value):
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def print_rows(rows):
    """Print each row as soon as it is available. A row with a new column starts a new table."""
    columns: list[str] = []
    for row in rows:
        if not row.keys() <= set(columns):
            columns = list(row)
            click.echo(f"\n| {' | '.join(columns)} |")
            click.echo("|---" * len(columns) + "|")
        cells = [format_cell(row.get(column, "")) for column in columns]
        click.echo(f"| {' | '.join(cells)} |")


def log_detail(message):
    """Write a result that the manual's table omits to the standard error stream."""
    click.echo(message, err=True)
