"""Applying a saved model to a newer dataset: its columns, and the rows that it has seen."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from dbnpipe.backend import IndexArray
from dbnpipe.datasets.hashes import Hashes
from dbnpipe.datasets.memmap_dataset import MemmapDataset
from dbnpipe.datasets.splits import compute_content_keys
from dbnpipe.estimators.structured_base import StructuredModel
from dbnpipe.protocols import FittedModel, is_predictor
from dbnpipe.tables.conversion import can_convert_schema, convert_to_schema
from dbnpipe.tables.schema import Schema, normalize_column_name
from dbnpipe.utils.blockwise import Rows, RowSubset


def is_schema_compatible(model: FittedModel, dataset: MemmapDataset) -> bool:
    """Return whether `dataset` has every column that `model` needs, with a suitable type."""
    preprocessor = model.preprocessor_
    metadata = dataset.metadata
    if isinstance(model, StructuredModel):
        return not model.find_input_mismatch(dataset.rows)
    if preprocessor.schema and metadata.schema:
        return can_convert_schema(metadata.schema, preprocessor.schema)
    if preprocessor.schema or metadata.schema:
        return False
    if preprocessor.column_count != metadata.column_count:
        return False
    return metadata.image_shape in (None, preprocessor.image_shape)


def get_warm_start_blocker(
    model: FittedModel, dataset: MemmapDataset, train_indices: IndexArray
) -> str | None:
    """Return the reason why `model` cannot be fine-tuned on `dataset`, or None if it can."""
    preprocessor = model.preprocessor_
    metadata = dataset.metadata
    if isinstance(model, StructuredModel):
        if blocker := model.find_incompatibility(dataset.rows[train_indices]):
            return blocker
        return _find_new_classes(model, dataset, train_indices)
    has_same_width = preprocessor.column_count == metadata.column_count
    if not (has_same_width and is_schema_compatible(model, dataset)):
        return "the columns have changed"
    if names := preprocessor.find_clipped_columns(select_model_rows(model, dataset, train_indices)):
        return f"the range of the column {names[0]!r} has changed"
    if not is_predictor(model):
        return None
    if not metadata.label or metadata.has_classes != is_classifier(model):
        return "the label type has changed"
    return _find_new_classes(model, dataset, train_indices)


def _find_new_classes(model: Any, dataset: MemmapDataset, train_indices: IndexArray) -> str | None:
    if is_classifier(model):
        _, labels = dataset.get_labels(train_indices)
        if not set(labels.tolist()) <= set(model.classes_.tolist()):
            return "the label has new classes"
    return None


def hash_dataset_rows(
    dataset: MemmapDataset, schema: Schema | None, *, by_identifier: bool
) -> Hashes:
    """Hash each row's content under `schema` or, if `by_identifier`, any identifier that it has."""
    identifiers = dataset.identifiers if by_identifier else None
    if identifiers is not None and identifiers.all():
        return identifiers
    rows = convert_to_schema(dataset.rows, dataset.metadata.schema, schema)
    content_hashes = compute_content_keys(rows, schema)
    if identifiers is None:
        return content_hashes
    return np.where(identifiers, identifiers, content_hashes)


def hash_training_rows(
    dataset: MemmapDataset, schema: Schema | None, train_indices: IndexArray
) -> Hashes:
    """Hash the training rows by content and by identifier: later data may lack the identifier."""
    content_hashes = hash_dataset_rows(dataset, schema, by_identifier=False)
    identifier_hashes = hash_dataset_rows(dataset, schema, by_identifier=True)
    return np.union1d(content_hashes[train_indices], identifier_hashes[train_indices])


def select_unseen_rows(
    model: FittedModel, training_hashes: Hashes, dataset: MemmapDataset, indices: IndexArray
) -> IndexArray:
    """Return the `indices` of rows that `model` was not trained on, even under another split.

    `training_hashes` is the result of `hash_training_rows` for the model's own dataset.
    """
    schema = model.preprocessor_.schema
    by_identifier = _has_same_identifier(schema, dataset.metadata.schema)
    hashes = hash_dataset_rows(dataset, schema, by_identifier=by_identifier)
    return indices[~np.isin(hashes[indices], training_hashes)]


def select_model_rows(model: FittedModel, dataset: MemmapDataset, indices: IndexArray) -> Rows:
    """Return a view of the rows `indices`, in the columns and category codes of `model`."""
    rows = RowSubset(dataset.rows, indices)
    return convert_to_schema(rows, dataset.metadata.schema, model.preprocessor_.schema)


def _has_same_identifier(first: Schema | None, second: Schema | None) -> bool:
    if not (first and second):
        return False
    first_name = normalize_column_name(first.identifier or "")
    return first_name == normalize_column_name(second.identifier or "")
