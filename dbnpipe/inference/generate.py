"""The commands `sample` and `complete`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dbnpipe.backend.devices import explain_out_of_memory
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import EncodedRows
from dbnpipe.datasets.csv_writer import SourceStyle
from dbnpipe.datasets.readers import open_inference_source
from dbnpipe.datasets.stream import Stream
from dbnpipe.datasets.writers import OutputBlock, has_column_types, write_output
from dbnpipe.errors import InputError, logger
from dbnpipe.estimators import RNNRBM
from dbnpipe.estimators.bundle import ModelBundle
from dbnpipe.inference.completed_tables import CompletedTables
from dbnpipe.inference.inputs import (
    check_generator_quality,
    check_output_is_not_input,
    iterate_checked_blocks,
    load_bundle,
    open_model_input,
)
from dbnpipe.inference.sequences import write_music
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.protocols import Generator, Predictor, is_generator, is_imputer
from dbnpipe.settings import DataSettings
from dbnpipe.tables.codecs import decode_column
from dbnpipe.tables.schema import NUMERIC_KINDS, Column, make_positional_name
from dbnpipe.utils.blockwise import to_dense

PRETRAINING_WARNING = (
    "These RBMs were trained only to initialize a network. The rbm recipe models the data better."
)
ARRAY_SUFFIXES = {".npy", ".npz", ".idx"}
DEFAULT_SAMPLE_COUNT = 100


class ChainOptions(NamedTuple):
    """The options of `sample` that only Boltzmann machines have.

    Attributes
    ----------
    start : str or None
        "chains", "fresh", or the location of the rows from which the chains start.
    temperature : float or None
    conditions : sequence of str
        Of the form COLUMN=VALUE.
    settings : DataSettings
        How to read `start`.
    frame_count : int or None
        The length of a piece of music.
    """

    start: str | None = None
    temperature: float | None = None
    conditions: Sequence[str] = ()
    settings: DataSettings = DataSettings()
    frame_count: int | None = None


@explain_out_of_memory()
def write_samples(
    model_directory: Path,
    sample_count: int | None,
    output_path: Path | None,
    label: str | None,
    sweep_count: int | None,
    seed: int,
    device: str = "cpu",
    chain_options: ChainOptions | None = None,
) -> None:
    """Generate rows with a saved model, and write them.

    Parameters
    ----------
    model_directory : Path
    sample_count : int or None
        None gives one sample per row of a start, or else `DEFAULT_SAMPLE_COUNT`.
    output_path : Path or None
        None writes CSV to standard output.
    label : str or None
        The class of every row, for a model that was trained with labels.
    sweep_count : int or None
        The length of each chain. None uses the model's default.
    seed : int
    device : {"cpu", "cuda"}
    chain_options : ChainOptions, optional
    """
    bundle = load_bundle(model_directory, device)
    options = chain_options or ChainOptions()
    if isinstance(bundle.primary, RNNRBM):
        if label or options.temperature or options.conditions:
            raise InputError("an RNNRBM does not take --class, --temperature or --given")
        sampling_options = {"n_frames": options.frame_count, "n_sweeps": sweep_count}
        write_music(
            bundle.primary,
            sample_count or 1,
            output_path,
            options.start,
            options.settings,
            random_state=seed,
            **{name: value for name, value in sampling_options.items() if value},
        )
        return
    if options.frame_count:
        raise InputError("--frames needs a model of the recipe rnnrbm")
    model = _get_generator(bundle)
    arguments = _resolve_chain_options(model, options, output_path)
    if not isinstance(arguments.get("start"), EncodedRows):
        sample_count = sample_count or DEFAULT_SAMPLE_COUNT
    schema = model.preprocessor_.schema
    layout = OutputLayout(model.preprocessor_, output_path)
    label_name = schema.label.name if schema and schema.label else "label"
    header = schema.header if schema else []

    def iterate_outputs() -> Iterator[OutputBlock]:
        blocks = model.iterate_samples(
            cast(int, sample_count), label, sweep_count=sweep_count, random_state=seed, **arguments
        )
        for rows, class_indices in blocks:
            columns = layout.to_columns(rows)
            if class_indices is not None:
                labels = cast(Predictor, model).classes_[class_indices]
                columns[label_name] = pa.array(labels.tolist())
            in_source_order = {name: columns[name] for name in header if name in columns}
            yield pa.table(in_source_order | columns), layout.to_array(rows)

    write_output(iterate_outputs(), output_path)


@explain_out_of_memory()
def write_completions(
    model_directory: Path,
    location: str,
    output_path: Path | None,
    settings: DataSettings,
    draw: bool,
    sweep_count: int | None,
    seed: int,
    device: str = "cpu",
) -> None:
    """Impute the missing values of each input row with a saved model, and write the rows.

    Parameters
    ----------
    model_directory : Path
    location : str
        A file, a directory or a glob pattern.
    output_path : Path or None
        None writes CSV to standard output.
    settings : DataSettings
        How to read the input.
    draw : bool
        Whether to use one sample in place of the conditional mean.
    sweep_count : int or None
        The length of each chain. None uses the model's default.
    seed : int
    device : {"cpu", "cuda"}
    """
    model = _get_generator(load_bundle(model_directory, device))
    preprocessor = model.preprocessor_
    layout = OutputLayout(preprocessor, output_path)
    if not is_imputer(model):
        raise InputError(
            f"this {type(model).__name__} cannot complete rows; train with the recipe `rbm`"
        )
    model.check_can_impute()
    check_output_is_not_input(location, output_path)

    def iterate_outputs(stream: Stream) -> Iterator[OutputBlock]:
        tables = None
        if stream.encoder:
            tables = CompletedTables(stream.encoder, has_typed_output=has_column_types(output_path))
        has_missing = False
        for block in iterate_checked_blocks(stream, preprocessor, location, expect_missing=True):
            rows = model.impute_block(
                block.rows, CounterRNG(seed), draw=draw, sweep_count=sweep_count
            )
            has_missing |= bool(np.isnan(to_dense(block.rows)).any())
            if tables and block.batch:
                table = tables.create_table(block.batch, rows)
            else:
                table = pa.table(layout.to_columns(rows))
            yield table, layout.to_array(rows)
        if not has_missing:
            logger.warning(
                "Nothing in %s is missing: no empty cell, NaN or transparent pixel.", location
            )

    with open_inference_source(
        location,
        preprocessor.column_count,
        preprocessor.schema,
        layout.image_shape,
        settings,
        for_imputation=True,
    ) as stream:
        style = None
        if stream.encoder:
            style = SourceStyle(all(table.is_na_literal for table in stream.encoder.tables))
        write_output(iterate_outputs(stream), output_path, style)


def _resolve_chain_options(
    model: Generator, options: ChainOptions, output_path: Path | None
) -> dict[str, Any]:
    """Return the keyword arguments of `iterate_samples` for those `options` that are set."""
    arguments: dict[str, Any] = {}
    if options.temperature is not None:
        arguments["temperature"] = options.temperature
    for condition in options.conditions:
        name, separator, value = condition.partition("=")
        if not (separator and value):
            raise InputError(f"--given must have the form COLUMN=VALUE, got {condition!r}")
        arguments.setdefault("conditions", {})[name] = value
    if options.start in ("chains", "fresh"):
        arguments["start"] = options.start
    elif options.start is not None:
        preprocessor = model.preprocessor_
        with open_model_input(options.start, output_path, preprocessor, options.settings) as stream:
            blocks = iterate_checked_blocks(
                stream, preprocessor, options.start, expect_missing=True
            )
            arguments["start"] = EncodedRows(np.vstack([to_dense(block.rows) for block in blocks]))
    if arguments and not is_imputer(model):
        raise InputError(
            f"--start, --temperature and --given require a Boltzmann machine, but this model is "
            f"of the type {type(model).__name__}"
        )
    return arguments


def _get_generator(bundle: ModelBundle) -> Generator:
    model = bundle.generator
    if not (is_generator(model) and model.can_generate):
        raise InputError(
            f"this {type(bundle.primary).__name__} contains no generative model; "
            "train with the recipe `rbm`"
        )
    check_generator_quality(bundle)
    if model is not bundle.primary and model.is_for_pretraining:
        logger.warning(PRETRAINING_WARNING)
    return model


class OutputLayout:
    """The columns or the image shape in which a model's encoded rows are written.

    The constructor raises `InputError` if the format of `output_path` cannot represent them.
    """

    def __init__(self, preprocessor: Preprocessor, output_path: Path | None) -> None:
        self.preprocessor = preprocessor
        self.is_png = output_path is not None and output_path.suffix.lower() == ".png"
        self.image_shape = preprocessor.image_shape
        column_count = preprocessor.column_count
        if preprocessor.schema:
            self.columns = preprocessor.schema.columns
        else:
            self.columns = [
                Column(name, "number") for name in map(make_positional_name, range(column_count))
            ]
            side = math.isqrt(column_count)
            if not self.image_shape and side**2 == column_count:
                self.image_shape = [side, side]

        if self.is_png and not self.image_shape:
            raise InputError("the model's rows are not images; write .csv, .xlsx or .parquet")
        suffixes = {suffix.lower() for suffix in output_path.suffixes} if output_path else set()
        non_numeric = [column.name for column in self.columns if column.kind not in NUMERIC_KINDS]
        if suffixes & ARRAY_SUFFIXES and non_numeric:
            raise InputError(f"an array cannot hold the column {non_numeric[0]!r}; write a table")

    def to_columns(self, rows: NDArray[Any]) -> dict[str, pa.Array]:
        """Decode encoded rows, by column name."""
        return {
            column.name: decode_column(column, values)
            for column, values in zip(self.columns, rows.T, strict=True)
        }

    def to_array(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Convert encoded rows for a format without column names. PNG gets 8-bit images."""
        preprocessor = self.preprocessor
        if not self.is_png:
            return rows.reshape(-1, *preprocessor.image_shape) if preprocessor.image_shape else rows
        assert self.image_shape is not None
        scaled_bounds = np.array([[preprocessor.min_value], [preprocessor.max_value]], np.float32)
        bounds = preprocessor.unscale_to_codes(np.tile(scaled_bounds, preprocessor.scaled_width))
        low = bounds.min()
        high = bounds.max()
        if low >= 0 and 16 < high < 256:  # the source has 8-bit pixels already
            low = 0
            high = 255
        pixels = ((rows - low) * (255 / (high - low or 1))).round().clip(0, 255)
        return pixels.astype(np.uint8).reshape(-1, *self.image_shape)
