"""Loading the model and checking the input of an inference command."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from dbnpipe.backend import IndexArray
from dbnpipe.datasets.discovery import find_files
from dbnpipe.datasets.formats import StructuredTask
from dbnpipe.datasets.readers import open_inference_source
from dbnpipe.datasets.stream import Block, Stream
from dbnpipe.errors import InputError, logger
from dbnpipe.estimators import DBN
from dbnpipe.estimators.bundle import ModelBundle
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.protocols import FittedModel
from dbnpipe.settings import DataSettings

MAX_LISTED_COLUMNS = 20


def load_bundle(directory: Path, device: str) -> ModelBundle:
    """Load the models in `directory`, which must not be the output of the Preprocess stage."""
    bundle = ModelBundle.load(directory, device)
    if not hasattr(bundle.primary, "n_features_in_"):
        raise InputError(f"{directory} contains only a part of a model, not an estimator")
    return bundle


def check_generator_quality(bundle: ModelBundle) -> None:
    """Raise `InputError` if `bundle.generator` only served to pretrain a network on a table.

    Such RBMs miss much of the dependence between the columns.
    """
    # Only a run on a table saves either of these. Version 0.1.0 did not, so its models pass.
    is_table_run = bundle.anomaly_detector or getattr(bundle.primary, "embedding_encoder_", None)
    model = bundle.generator
    if is_table_run and model is not bundle.primary and is_feature_stack(model):
        raise InputError(
            f"the RBMs of this {type(bundle.primary).__name__} were trained only to initialize a "
            "network, and do not model the table's distribution; train with the recipe `rbm`: "
            "dbnpipe run rbm --dataset DATASET"
        )


def is_feature_stack(model: FittedModel) -> bool:
    """Return whether `model` is a DBN whose first RBM was trained by contrastive divergence."""
    return isinstance(model, DBN) and getattr(model.rbms_[0], "method", "") == "cd"


def check_output_is_not_input(
    location: str, output_path: Path | None, structured_task: StructuredTask | None = None
) -> None:
    """Raise `InputError` if writing `output_path` would overwrite a file at `location`."""
    if output_path is None or not output_path.exists():
        return
    if any(map(output_path.samefile, find_files(location, structured_task).paths)):
        raise InputError(f"{output_path} is one of the input files; write to another file")


def open_model_input(
    location: str, output_path: Path | None, preprocessor: Preprocessor, settings: DataSettings
) -> AbstractContextManager[Stream]:
    """Open the rows at `location` in the encoding of `preprocessor`, unless they are the output."""
    check_output_is_not_input(location, output_path)
    return open_inference_source(
        location, preprocessor.column_count, preprocessor.schema, preprocessor.image_shape, settings
    )


def iterate_checked_blocks(
    stream: Stream, preprocessor: Preprocessor, location: str, *, expect_missing: bool = False
) -> Iterator[Block]:
    """Yield the non-empty blocks of `stream`, and then log the values that training never saw.

    Parameters
    ----------
    stream : Stream
    preprocessor : Preprocessor
        The model's. The blocks must have its number of columns.
    location : str
        The input's name in messages.
    expect_missing : bool
        If True, missing values are not logged.
    """
    column_count = preprocessor.column_count
    counts = np.zeros((2, column_count), np.intp)
    clipped_counts = np.zeros(column_count, np.intp)
    is_empty = True
    for block in stream.blocks:
        row_count, width = block.rows.shape
        if width != column_count:
            raise InputError(f"{location} has {width} columns, but the model takes {column_count}")
        if row_count == 0:
            continue
        is_empty = False
        if preprocessor.column_encoder and isinstance(block.rows, np.ndarray):
            counts += preprocessor.column_encoder.count_unseen_and_missing(block.rows)
        if preprocessor.input_bounds:
            clipped_counts += preprocessor.input_bounds.count_exceeded(block.rows)
        yield block
    if is_empty:
        raise InputError(f"{location} has no rows")
    unseen_counts, missing_counts = counts
    description = "Rows with a category that is rare or unseen in training"
    _log_column_counts(description, unseen_counts, preprocessor)
    description = "Values far outside the training range, which were clipped for the model"
    _log_column_counts(description, np.where(unseen_counts, 0, clipped_counts), preprocessor)
    if not expect_missing:
        _log_column_counts("Missing values, where training had none", missing_counts, preprocessor)


def _log_column_counts(description: str, counts: IndexArray, preprocessor: Preprocessor) -> None:
    indices = np.flatnonzero(counts).tolist()
    entries = [f"{counts[index]} in {preprocessor.get_column_name(index)!r}" for index in indices]
    if len(entries) > MAX_LISTED_COLUMNS:
        entries[MAX_LISTED_COLUMNS:] = ["..."]
    if entries:
        logger.warning("%s: %s.", description, ", ".join(entries))
