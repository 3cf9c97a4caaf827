"""The commands that describe a saved RBM in terms of its columns and their states."""

from collections.abc import Sequence
from pathlib import Path

import click

lazy from dbnpipe.inference import interpret

from .inference import (
    add_output_option,
    input_argument,
    model_argument,
    parse_data_settings,
    set_option,
)
from .outputs import restrict_output


@click.command("weights")
@model_argument
@add_output_option()
def list_weights(model: Path, output: Path | None) -> None:
    """List the weights of MODEL's RBM, labeled by column and state.

    \b
    dbnpipe weights MODEL -o weights.csv
    """
    with restrict_output(output, model):
        interpret.write_weights(model, output)


@click.command("couplings")
@model_argument
@add_output_option()
def list_couplings(model: Path, output: Path | None) -> None:
    """Rank the pairs of columns by their coupling in MODEL's RBM, as for predicting contacts.

    \b
    dbnpipe couplings MODEL -o contacts.csv
    """
    with restrict_output(output, model):
        interpret.write_couplings(model, output)


@click.command("mutants")
@model_argument
@input_argument
@add_output_option()
@set_option
def score_mutants(model: Path, source: str, output: Path | None, overrides: Sequence[str]) -> None:
    """Score each single mutant of each row of INPUT by its change of the log probability.

    \b
    dbnpipe mutants MODEL wild-type.fasta -o mutants.csv
    """
    with restrict_output(output, model, source):
        interpret.write_mutants(model, source, output, parse_data_settings(overrides))


COMMANDS = [list_weights, list_couplings, score_mutants]
