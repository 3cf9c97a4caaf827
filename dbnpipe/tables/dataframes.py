"""Encoding the in-memory tables that are passed to estimators, and completing them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.errors import InputError, logger, make_unknown_name_error
from dbnpipe.settings import COLUMN_SETTING_KEYS, DataSettings, SettingsDict, parse_settings
from dbnpipe.tables.arrow_reader import TabularInput, open_frame
from dbnpipe.tables.encoding import TableEncoder
from dbnpipe.tables.imputed_cells import ImputedCells, fill_source_table, iterate_imputed_cells
from dbnpipe.tables.schema import NUMERIC_KINDS, Column, Schema, make_positional_name
from dbnpipe.tables.schema_inference import infer_schema
from dbnpipe.utils.frames import is_data_frame, is_pandas_frame

MAX_LISTED_FEATURES = 20


def infer_and_encode_tables(
    inputs: list[TabularInput], overrides: SettingsDict | None
) -> tuple[Schema, Float64Array]:
    """Infer one schema for some data frames or arrays, and encode their concatenation.

    Parameters
    ----------
    inputs : list of data frames or of 2-D arrays
    overrides : dict or None
        An estimator's `data` parameter.

    Returns
    -------
    schema : Schema
    rows : ndarray of shape (total_row_count, len(schema.columns))
    """
    for key in overrides or {}:
        if key not in COLUMN_SETTING_KEYS:
            raise make_unknown_name_error("key of data", key, COLUMN_SETTING_KEYS)
    settings = parse_settings(DataSettings, overrides, "data.")
    tables = []
    for X in inputs:
        if is_data_frame(X):
            tables.append(open_frame(X, settings=settings))
        else:
            values = to_object_matrix(X)
            names = list(map(make_positional_name, range(values.shape[1])))
            tables.append(open_frame(values, names, settings))
    schema = infer_schema(tables, label=None, settings=settings).schema
    encoder = TableEncoder(schema, tables, is_training=True)
    rows = _concatenate_batches(encoder)
    for message in encoder.describe_reading():
        logger.warning(message)
    return schema, rows


def to_object_matrix(X: TabularInput) -> NDArray[Any]:
    """Convert an array-like or a sparse matrix to a 2-D array, keeping the types of its cells."""
    values = X.toarray() if hasattr(X, "toarray") else np.asarray(X, getattr(X, "dtype", object))
    if values.ndim != 2:
        raise InputError(f"X must have 2 dimensions, but has shape {values.shape}")
    return values


def encode_frame(frame: TabularInput, schema: Schema) -> Float64Array:
    """Encode a data frame or a list of dicts, matching its columns to `schema` by name."""
    return _concatenate_batches(TableEncoder(schema, [open_frame(frame)]))


def encode_groups(frame: TabularInput, schema: Schema) -> NDArray[np.uint64] | None:
    """Number each row's group from 1, with 0 for a missing one. None if there is no such column."""
    table = open_frame(frame)
    if not (schema.group and table.has_column(schema.group)):
        return None
    group_schema = Schema([Column(schema.group, "code")], schema.header)
    codes = _concatenate_batches(TableEncoder(group_schema, [table], is_training=True))
    return np.nan_to_num(codes[:, 0] + 1).astype(np.uint64)


def encode_matrix(values: NDArray[Any], schema: Schema) -> Float64Array:
    """Encode a 2-D array, matching its columns by position. See `infer_column_names`.

    `values` itself is returned if it needs no encoding.
    """
    if (
        all(column.kind in NUMERIC_KINDS for column in schema.columns)
        and not schema.extra_missing_tokens
        and values.dtype.kind in "biuf"
        and values.shape[1:] == (len(schema.columns),)
    ):
        return values
    table = open_frame(values, infer_column_names(values, schema))
    return _concatenate_batches(TableEncoder(schema, [table]))


def infer_column_names(values: NDArray[Any], schema: Schema) -> list[str]:
    """Name the columns of a 2-D array, based on their count.

    They are the features, or else the training table's columns without or with the label.
    """
    label_name = schema.label.name if schema.label else None
    header_without_label = [name for name in schema.header if name != label_name]
    for names in (schema.names, header_without_label, schema.header):
        if values.ndim == 2 and values.shape[1] == len(names):
            return names
    raise InputError(
        f"X has shape {values.shape}, but the model expects {len(schema.names)} features: "
        + ", ".join(schema.names[:MAX_LISTED_FEATURES])
    )


def complete_table(
    X: TabularInput, schema: Schema, impute: Callable[[Float64Array], NDArray[Any]]
) -> TabularInput:
    """Return a copy of `X` in which only the missing features have changed.

    Parameters
    ----------
    X : data frame, list of dicts, or array-like of shape (row_count, column_count)
        The result has the same type, except that an array-like becomes an ndarray.
    schema : Schema
    impute : callable
        Replaces NaN in encoded rows.
    """
    column_names = None
    if not is_data_frame(X):
        X = to_object_matrix(X)
        column_names = infer_column_names(X, schema)
    encoder = TableEncoder(schema, [open_frame(X, column_names)], keep_source=True)
    batches = list(encoder)
    if not batches:
        raise InputError("the input has no rows")
    if column_names is None and not (is_pandas_frame(X) or isinstance(X, list)):
        tables = [fill_source_table(batch, encoder.codecs, impute(batch.rows)) for batch in batches]
        table = pa.concat_tables(tables, promote_options="permissive")
        return table if type(X) is pa.Table else type(X)(table)

    # These hold Python objects that Arrow cannot restore, so the cells are set in a copy.
    if isinstance(X, list):
        result = list(map(dict, X))
    else:
        result = X.astype(object) if column_names and X.dtype.kind in "SU" else X.copy()
    first_index = 0
    for batch in batches:
        assert batch.source.source_table is not None
        cell_types = batch.source.source_table.schema.types
        for imputed in iterate_imputed_cells(batch, encoder.codecs, impute(batch.rows)):
            row_indices = first_index + imputed.row_indices
            _set_cells(result, row_indices, imputed, cell_types[imputed.column_index])
        first_index += batch.source.row_count
    return result


def _set_cells(
    X: TabularInput, row_indices: IndexArray, imputed: ImputedCells, cell_type: pa.DataType
) -> None:
    """Write `imputed` into a pandas frame, a list of dicts or an array, in place."""
    index = imputed.column_index
    if isinstance(X, list):
        key = list(dict.fromkeys(key for row in X for key in row))[index]
        cells = [row.get(key) for row in X]
    else:
        cells = X.iloc[:, index] if is_pandas_frame(X) else X[:, index]
    if cell_type == pa.string() and any(
        type(cell) in (int, float) and cell == cell for cell in cells
    ):
        cell_type = pa.null()  # numbers among tokens such as "?" stay numbers
    values = imputed.decode_as(cell_type).to_pylist()
    if isinstance(X, list):
        for row_index, value in zip(row_indices, values, strict=True):
            X[row_index][key] = value
    elif is_pandas_frame(X):
        X.isetitem(index, _set_series_values(cells.copy(), row_indices, values))
    else:
        X[row_indices, index] = values


def _set_series_values(series: Any, row_indices: IndexArray, values: list[object]) -> Any:
    if series.dtype == "category":
        levels = set(series.cat.categories)
        series = series.cat.add_categories(
            [value for value in dict.fromkeys(values) if value not in levels]
        )
    try:
        series.iloc[row_indices] = values
    except TypeError:  # pandas reads a column without values as float64
        series = series.astype(object)
        series.iloc[row_indices] = values
    return series


def _concatenate_batches(encoder: TableEncoder) -> Float64Array:
    blocks = [batch.rows for batch in encoder]
    if not blocks:
        raise InputError("the input has no rows")
    # The blocks are column-major, and `out` makes the result row-major.
    out = np.empty((sum(map(len, blocks)), len(encoder.schema.columns)))
    return np.concatenate(blocks, out=out)
