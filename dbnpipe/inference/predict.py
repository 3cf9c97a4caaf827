"""The commands `predict`, `transform` and `score`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.base import is_regressor

from dbnpipe.backend.devices import explain_out_of_memory
from dbnpipe.base import EncodedRows
from dbnpipe.datasets.writers import OutputBlock, write_output
from dbnpipe.errors import InputError, logger
from dbnpipe.estimators import RNNRBM, Segmenter, SequenceTagger
from dbnpipe.estimators.anomaly_detector import AnomalyDetector
from dbnpipe.estimators.bundle import ModelBundle
from dbnpipe.estimators.sequence_base import SequenceModel
from dbnpipe.evaluation.data_profile import read_profile
from dbnpipe.evaluation.drift import InputMonitor
from dbnpipe.inference.inputs import iterate_checked_blocks, load_bundle, open_model_input
from dbnpipe.inference.sequences import (
    SequenceFunction,
    predict_tags,
    score_pieces,
    write_sequence_results,
)
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.protocols import AnomalyExplainer, AnomalyScorer, Encoder, FittedModel, is_predictor
from dbnpipe.settings import DataSettings
lazy from dbnpipe.inference.masks import write_masks

MAX_DESCRIBED_COLUMNS = 5
TOP_COLUMN_COUNT = 3  # named beside each anomaly score


class BlockResult(NamedTuple):
    """A command's result for one block of rows."""

    columns: dict[str, Any]  # NumPy or Arrow arrays, for a table
    array: NDArray[Any]  # for a format without column names


type BlockFunction = Callable[[EncodedRows], BlockResult]


@explain_out_of_memory()
def write_predictions(
    command: str,
    model_directory: Path,
    location: str,
    output_path: Path | None,
    settings: DataSettings,
    device: str = "cpu",
) -> None:
    """Apply a saved model to each input row, and write the results in the input's order.

    Parameters
    ----------
    command : {"predict", "transform", "score"}
    model_directory : Path
    location : str
        A file, a directory or a glob pattern.
    output_path : Path or None
        None writes CSV to standard output.
    settings : DataSettings
        How to read the input.
    device : {"cpu", "cuda"}
    """
    bundle = load_bundle(model_directory, device)
    if isinstance(bundle.primary, Segmenter):
        if command != "predict":
            raise InputError(f"this Segmenter cannot {command}; use predict")
        write_masks(bundle.primary, location, output_path)
        return
    if isinstance(bundle.primary, SequenceModel):
        compute_sequences = _create_sequence_function(command, bundle)
        write_sequence_results(bundle.primary, compute_sequences, location, output_path, settings)
        return
    compute_block = FUNCTION_FACTORIES[command](bundle)
    preprocessor = _get_preprocessor(bundle.primary)
    profile = read_profile(model_directory)
    monitor = InputMonitor(profile, preprocessor) if profile else None
    with open_model_input(location, output_path, preprocessor, settings) as stream:

        def iterate_outputs() -> Iterator[OutputBlock]:
            for block in iterate_checked_blocks(stream, preprocessor, location):
                if monitor:
                    monitor.add_rows(block.rows)
                columns, array = compute_block(EncodedRows(block.rows))
                if name := stream.identifier:
                    unique_name = f"{name}_" if name in columns else name
                    columns = {unique_name: block.identifiers, **columns}
                yield pa.table(columns), array

        write_output(iterate_outputs(), output_path)
    if monitor and (message := monitor.describe_drift(MAX_DESCRIBED_COLUMNS)):
        logger.warning(message)


def _get_preprocessor(model: Any) -> Preprocessor:
    """Return the model's preprocessor, or an identity for a model that has none."""
    if hasattr(model, "preprocessor_"):
        return model.preprocessor_
    if isinstance(model, AnomalyDetector):
        return Preprocessor(len(model.column_names_), schema=model.schema_)
    return Preprocessor(model.n_features_in_, scaling="none", min_value=0, max_value=1)


def _create_sequence_function(command: str, bundle: ModelBundle) -> SequenceFunction:
    model = bundle.primary
    supported_command = "score" if isinstance(model, RNNRBM) else "predict"
    if command != supported_command:
        raise InputError(f"this {type(model).__name__} cannot {command}; use {supported_command}")
    if isinstance(model, RNNRBM):
        return partial(score_pieces, model)
    if isinstance(model, SequenceTagger):
        return partial(predict_tags, model)
    predict_block = _create_predict_function(bundle)
    return lambda sequences: predict_block(EncodedRows(sequences))


def _create_predict_function(bundle: ModelBundle) -> BlockFunction:
    model = bundle.primary
    if not is_predictor(model):
        raise InputError(
            f"this {type(model).__name__} was trained without labels, so it cannot predict"
        )

    def predict_block(rows: EncodedRows) -> BlockResult:
        if not hasattr(model, "predict_proba"):
            predictions = model.predict(rows)
            if not is_regressor(model):
                predictions = np.array(predictions.tolist())  # Arrow needs a concrete dtype
            return BlockResult({"prediction": predictions}, predictions)
        probabilities = model.predict_proba(rows)
        classes = np.array(model.classes_.tolist())
        if hasattr(model, "select_classes"):  # it may apply a decision threshold
            predictions = np.array(model.select_classes(probabilities).tolist(), classes.dtype)
        else:
            predictions = classes[probabilities.argmax(axis=1)]
        columns = {"prediction": predictions}
        for name, column in zip(classes, probabilities.T, strict=True):
            columns[f"probability_{name}"] = column
        return BlockResult(columns, predictions)

    return predict_block


def _create_transform_function(bundle: ModelBundle) -> BlockFunction:
    model = _get_unsupervised_model(bundle)
    if not isinstance(model, Encoder):
        raise InputError(f"this {type(model).__name__} has no latent vectors; use score or sample")

    def transform_block(rows: EncodedRows) -> BlockResult:
        codes = model.transform(rows)
        columns = {f"code_{number}": column for number, column in enumerate(codes.T, 1)}
        return BlockResult(columns, codes)

    return transform_block


def _create_score_function(bundle: ModelBundle) -> BlockFunction:
    model = bundle.anomaly_detector or _get_unsupervised_model(bundle)
    if isinstance(model, AnomalyExplainer):
        return partial(_explain_block, model)
    if not isinstance(model, AnomalyScorer):
        raise InputError(f"this {type(model).__name__} has no anomaly scores; use transform")

    def score_block(rows: EncodedRows) -> BlockResult:
        scores = model.compute_anomaly_scores(rows)
        return BlockResult({"anomaly_score": scores}, scores)

    return score_block


def _explain_block(model: AnomalyExplainer, rows: EncodedRows) -> BlockResult:
    """Return the anomaly scores, with the columns that contribute most to each."""
    contributions = model.compute_contributions(rows)
    scores = contributions.sum(axis=1)
    names = pa.array(model.column_names_, pa.string())
    top_indices = np.argsort(-contributions, axis=1, kind="stable")[:, :TOP_COLUMN_COUNT]
    columns: dict[str, Any] = {"anomaly_score": scores}
    for rank, indices in enumerate(top_indices.T, 1):
        values = contributions[np.arange(len(indices)), indices]
        columns[f"top_column_{rank}"] = names.take(pa.array(indices, mask=values == 0))
        columns[f"top_contribution_{rank}"] = values
    return BlockResult(columns, scores)


def _get_unsupervised_model(bundle: ModelBundle) -> FittedModel:
    if bundle.unsupervised_model is None:
        raise InputError("this model only predicts; transform and score need [autoencoder]")
    return bundle.unsupervised_model


FUNCTION_FACTORIES = {
    "predict": _create_predict_function,
    "transform": _create_transform_function,
    "score": _create_score_function,
}
