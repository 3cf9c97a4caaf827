"""The commands that apply a saved model to rows, generate rows from it, or export it."""

from collections.abc import Sequence
from pathlib import Path

import click

from dbnpipe.errors import make_unknown_name_error
from dbnpipe.recipes import apply_override
from dbnpipe.settings import DataSettings, SettingsDict, parse_settings, validate_value
lazy from dbnpipe.export.onnx_files import export_bundle
lazy from dbnpipe.inference import generate
lazy from dbnpipe.inference.inputs import load_bundle
lazy from dbnpipe.inference.predict import write_predictions
lazy from dbnpipe.inference.recommend import write_recommendations

from .options import DEVICE_CHOICE, CallbackDecorator
from .outputs import restrict_output

TABLE_SUFFIXES = ".csv, .tsv, .parquet, .xlsx, .npy, .npz or .idx"

model_argument = click.argument("model", type=click.Path(path_type=Path))
input_argument = click.argument("source", metavar="INPUT")
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True, help="Random seed."
)
sweeps_option = click.option(
    "--sweeps",
    "sweep_count",
    type=click.IntRange(1, 10**9),
    help="MCMC sweeps per chain. More sweeps are slower and mix better.",
)
device_option = click.option(
    "--device", type=DEVICE_CHOICE, default="cpu", show_default=True, help="Where to run the model."
)
set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="data.KEY=VALUE",
    help="Override a [data] setting for reading INPUT. Repeatable.",
)


def add_output_option(
    suffixes: str = TABLE_SUFFIXES, *, allows_masks: bool = False
) -> CallbackDecorator:
    """Return a decorator that adds `--output`, whose help lists `suffixes`."""
    suffixes += "; for masks, a directory" if allows_masks else ""
    return click.option(
        "-o",
        "--output",
        type=click.Path(dir_okay=allows_masks, path_type=Path),
        help=f"Output file: {suffixes} [default: CSV on stdout].",
    )


def parse_data_settings(overrides: Sequence[str]) -> DataSettings:
    """Parse `data.KEY=VALUE` overrides. Any other section is an error."""
    sections: SettingsDict = {}
    for override in overrides:
        apply_override(sections, override)
    unknown_sections = sections.keys() - {"data"}
    if unknown_sections:
        raise make_unknown_name_error("section", min(unknown_sections), ["data"])
    values = validate_value(sections.get("data", {}), SettingsDict, "data")
    return parse_settings(DataSettings, values, "data.")


def create_prediction_command(name: str, summary: str) -> click.Command:
    """Create the command `name`, which writes one output row per input row."""
    help_text = f"""{summary} MODEL is the directory that `run` or `retrain` prints.

    \b
    dbnpipe {name} MODEL new.csv -o output.xlsx
    dbnpipe {name} MODEL 'new/*.csv' -o output.parquet --set data.dates=day-first"""

    @click.command(name, help=help_text)
    @model_argument
    @input_argument
    @add_output_option(allows_masks=name == "predict")
    @set_option
    @device_option
    def apply_model(
        model: Path, source: str, output: Path | None, overrides: Sequence[str], device: str
    ) -> None:
        with restrict_output(output, model, source):
            write_predictions(name, model, source, output, parse_data_settings(overrides), device)

    return apply_model


@click.command("sample")
@model_argument
@click.option(
    "-n",
    "row_count",
    type=click.IntRange(1, 10**9),
    help="Number of rows to generate [default: 100, one per row of --start, or one piece].",
)
@add_output_option(f".png, .fasta, .mid, {TABLE_SUFFIXES}")
@click.option(
    "--given",
    "conditions",
    multiple=True,
    metavar="COLUMN=VALUE",
    help="Value that every row must have. Repeatable.",
)
@click.option(
    "--start",
    metavar="chains|fresh|INPUT",
    help="Continue the chains of training, start fresh ones, or start from the rows of INPUT.",
)
@click.option(
    "--frames",
    "frame_count",
    type=click.IntRange(1, 10**6),
    help="Number of new frames of a piece of music [default: 200].",
)
@click.option("--temperature", type=float, help="Below 1, rows are more typical [default: 1].")
@set_option
@click.option("--class", "label", help="Class to condition on, for a model trained with labels.")
@sweeps_option
@seed_option
@device_option
def sample_rows(
    model: Path,
    row_count: int | None,
    output: Path | None,
    conditions: Sequence[str],
    start: str | None,
    frame_count: int | None,
    temperature: float | None,
    overrides: Sequence[str],
    label: str | None,
    sweep_count: int | None,
    seed: int,
    device: str,
) -> None:
    """Generate rows from MODEL's distribution. The recipe `rbm` trains a suitable model.

    \b
    dbnpipe sample MODEL -n 1000 -o samples.csv
    dbnpipe sample MODEL -n 64 --class 7 -o sevens.png
    dbnpipe sample MODEL --given region=north --given age=40
    dbnpipe sample MODEL --start opening.mid --frames 100 -o continued.mid
    """
    options = generate.ChainOptions(
        start, temperature, conditions, parse_data_settings(overrides), frame_count
    )
    with restrict_output(output, model, start):
        generate.write_samples(model, row_count, output, label, sweep_count, seed, device, options)


@click.command("complete")
@model_argument
@input_argument
@add_output_option(f".png, .fasta, {TABLE_SUFFIXES}")
@click.option("--draw", is_flag=True, help="Impute one sample instead of the conditional mean.")
@sweeps_option
@seed_option
@set_option
@device_option
def impute_rows(
    model: Path,
    source: str,
    output: Path | None,
    draw: bool,
    sweep_count: int | None,
    seed: int,
    overrides: Sequence[str],
    device: str,
) -> None:
    """Impute the empty cells, NaNs or transparent pixels of INPUT. Observed values are kept.

    \b
    dbnpipe complete MODEL survey.xlsx -o imputed.xlsx
    dbnpipe complete MODEL masked/ --draw -o inpainted.png
    """
    settings = parse_data_settings(overrides)
    with restrict_output(output, model, source):
        generate.write_completions(model, source, output, settings, draw, sweep_count, seed, device)


@click.command("recommend")
@model_argument
@click.option("--user", "users", multiple=True, help="User's key. Repeatable [default: all users].")
@click.option(
    "-n",
    "item_count",
    type=click.IntRange(1, 10**6),
    default=10,
    show_default=True,
    help="Number of items per user.",
)
@add_output_option(".csv, .tsv, .parquet or .xlsx")
def recommend_items(
    model: Path, users: Sequence[str], item_count: int, output: Path | None
) -> None:
    """List the unrated items with the highest expected ratings. MODEL is of the recipe `ratings`.

    \b
    dbnpipe recommend MODEL --user 42 -n 5
    """
    with restrict_output(output, model):
        write_recommendations(model, users, item_count, output)


@click.command("export")
@model_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="Output file: .onnx.",
)
@click.option(
    "--method",
    type=click.Choice(["predict", "transform", "reconstruct", "score_samples"]),
    help="What the graph computes [default: predict if MODEL is supervised, else transform].",
)
def export_onnx(model: Path, output: Path, method: str | None) -> None:
    """Export MODEL, with its preprocessing, to ONNX. This requires the extra dbnpipe[onnx].

    \b
    dbnpipe export MODEL -o model.onnx
    dbnpipe export MODEL -o encoder.onnx --method transform
    """
    with restrict_output(output, model):
        export_bundle(load_bundle(model, "cpu"), output, method)


COMMANDS = [
    create_prediction_command("predict", "Predict the label of each row of INPUT."),
    create_prediction_command("transform", "Encode each row of INPUT as a latent vector."),
    create_prediction_command("score", "Compute an anomaly score for each row of INPUT."),
    sample_rows,
    impute_rows,
    recommend_items,
    export_onnx,
]
