"""Rows of which only some values are given, as the clamp of a visible layer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float32Array, IndexArray
from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.stack.machine_stack import MachineStack
from dbnpipe.tables.schema import normalize_column_name
lazy from dbnpipe.tables.dataframes import encode_frame


def check_can_clamp(preprocessor: Preprocessor, action: str) -> None:
    """Raise `InputError`, which names `action`, if the model's inputs are principal components."""
    if preprocessor.whitener:
        raise InputError(
            f"this model cannot {action}: whitening mixes its input columns, so one missing value "
            "makes all of them unknown. Train with preprocess.whiten=none and no n_components"
        )


def encode_clamp(
    stack: MachineStack, rows: NDArray[Any], class_indices: IndexArray | None = None
) -> Float32Array:
    """Convert encoded rows to states of the first machine, with NaN wherever they are free."""
    preprocessor = stack.preprocessor
    inputs, has_nan = preprocessor.transform_keeping_nan(rows)
    if preprocessor.column_encoder and preprocessor.is_discretized:
        # That a value is not given does not imply that it would be missing in the data.
        indicators = inputs[:, preprocessor.column_encoder.first_indicator :]
        indicators[indicators > 0] = np.nan
    visible, _ = stack.levels[0].encode_visible(inputs, has_nan, class_indices)
    return visible


def encode_conditions(conditions: Mapping[Any, Any], preprocessor: Preprocessor) -> NDArray[Any]:
    """Convert values by column name or index to encoded rows, with NaN in the other columns.

    A value is a scalar, or a sequence with one item per row.
    """
    schema = preprocessor.schema
    names = schema.names if schema else list(map(str, range(preprocessor.column_count)))
    index_by_name = {normalize_column_name(name): index for index, name in enumerate(names)}
    index_by_name = {str(index): index for index in range(len(names))} | index_by_name
    cells_by_index = {}
    for name, values in conditions.items():
        index = index_by_name.get(normalize_column_name(str(name)))
        if index is None:
            raise make_unknown_name_error("column of conditions", str(name), names)
        cells_by_index[index] = np.array(values, object).reshape(-1)
    row_count = max(map(len, cells_by_index.values()), default=1)
    cells = np.full((row_count, len(names)), None)
    for index, values in cells_by_index.items():
        if len(values) not in (1, row_count):
            raise InputError(
                f"the condition {names[index]!r} has {len(values)} values, but another {row_count}"
            )
        cells[:, index] = values
    if schema:
        return encode_frame([dict(zip(names, row, strict=True)) for row in cells], schema)
    try:
        return cells.astype(float)
    except ValueError as error:
        raise InputError(f"the conditions must be numbers: {error}") from None


def check_conditions(stack: MachineStack, rows: NDArray[Any]) -> None:
    """Raise `InputError` unless `stack` can sample given the values of the encoded `rows`."""
    preprocessor = stack.preprocessor
    check_can_clamp(preprocessor, "sample with conditions")
    if len(stack.levels) > 1:
        raise InputError("conditions require one machine, but this DBN has several layers")
    if preprocessor.column_encoder:
        unseen_counts, _ = preprocessor.column_encoder.count_unseen_and_missing(rows)
        for index in np.flatnonzero(unseen_counts)[:1].tolist():
            raise InputError(
                f"the condition on {preprocessor.get_column_name(index)!r} is a category that is "
                "rare or unseen in training"
            )
