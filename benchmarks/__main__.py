"""The command line: run suites, and print their results as Markdown tables."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import click

from benchmarks.results import match_rows, print_rows, select_rows
from benchmarks.suites import GPU_SUITES, SUITES

LIBRARIES = ("JAX", "PyTorch", "NumPy", "SciPy", "scikit-learn")


def read_processor_name():
    path = Path("/proc/cpuinfo")
    match = path.exists() and re.search(r"model name\s*: (.*)", path.read_text())
    return match[1] if match else platform.processor()


def describe_machine(machine_name):
    """Return this machine's row of the table in docs/benchmarks.md."""
    row = {
        "Machine": machine_name,
        "Processor": read_processor_name(),
        "Cores": os.process_cpu_count(),
        "Python": platform.python_version(),
    }
    for library in LIBRARIES:
        try:
            row[library] = metadata.version("torch" if library == "PyTorch" else library)
        except metadata.PackageNotFoundError:
            row[library] = ""
    return row


def validate_arguments(suite, tables, keywords, seeds):
    for keyword in keywords:
        if not any(match_rows(table, keyword) for table in tables):
            raise click.UsageError(
                f"keyword {keyword!r} matches no table or row of {suite!r}; --list prints them"
            )
    if seeds and not any(table.default_seeds and select_rows(table, keywords) for table in tables):
        raise click.UsageError(f"the selected tables of {suite!r} take no seeds, got {seeds}")


@click.command()
@click.argument(
    "suite", type=click.Choice([*SUITES, *GPU_SUITES]), metavar="[SUITE]", required=False
)
@click.argument("arguments", nargs=-1)
@click.option("--list", "is_dry_run", is_flag=True, help="Print the selected rows' names only.")
@click.option("--machine", default=read_processor_name, help="The name to print above each table.")
def main(suite, arguments, is_dry_run, machine):
    """Run SUITE, or every CPU suite, and print the results as Markdown tables.

    Integer ARGUMENTS are seeds. The others are keywords: each selects the table or the row of that
    name, or else the rows whose names contain it. docs/benchmarks.md lists the suites.
    """
    seeds = [int(argument) for argument in arguments if argument.isdecimal()]
    keywords = [argument for argument in arguments if not argument.isdecimal()]
    suites = {suite: (SUITES | GPU_SUITES)[suite]} if suite else SUITES
    if suite:
        validate_arguments(suite, suites[suite], keywords, seeds)
    if not is_dry_run:
        print_rows([describe_machine(machine)])
    for suite_name, tables in suites.items():
        for table in tables:
            row_names = select_rows(table, keywords)
            if not row_names:
                continue
            click.echo(f"\n## {suite_name}: {table.name}\n")
            if is_dry_run:
                click.echo("\n".join(row_names))
                continue
            click.echo(f"Machine: {machine}.")
            options = {"seeds": seeds or table.default_seeds} if table.default_seeds else {}
            print_rows(table.measure_rows(row_names, **options))


if __name__ == "__main__":
    main()
