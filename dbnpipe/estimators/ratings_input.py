"""The forms in which `RatingsRBM` accepts ratings."""

from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from dbnpipe.backend import BoolArray, Float64Array, IndexArray
from dbnpipe.base import LabelsLike, MatrixLike
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
from dbnpipe.settings import SettingsDict
from dbnpipe.tables.schema import make_positional_name
from dbnpipe.utils.blockwise import to_dense
from dbnpipe.utils.frames import is_data_frame
lazy from dbnpipe.tables import dataframes
lazy from dbnpipe.tables.arrow_reader import to_arrow_table


class Ratings(NamedTuple):
    """Known ratings, sorted by user and then by item, with each pair at most once."""

    users: IndexArray
    items: IndexArray
    values: Float64Array
    shape: tuple[int, int]  # the numbers of users and of items

    def select_entries(self, mask: BoolArray) -> Self:
        return self._replace(
            users=self.users[mask], items=self.items[mask], values=self.values[mask]
        )


def read_ratings(
    X: MatrixLike, y: LabelsLike, overrides: SettingsDict | None
) -> tuple[Preprocessor, Ratings]:
    """Convert the arguments of `RatingsRBM.fit`. The preprocessor holds the keys."""
    if scipy.sparse.issparse(X):
        if y is not None:
            raise InputError("y must be None, because the sparse matrix X holds the ratings")
        entries = X.tocoo()
        return Preprocessor(2), collect_ratings(entries.row, entries.col, entries.data, X.shape)
    if isinstance(X, PreprocessedData):
        preprocessor = X.preprocessor
        keys = to_dense(X.raw_rows[:])
    else:
        preprocessor, keys, y = _encode_table(X, y, overrides)
    assert preprocessor.schema
    user_count, item_count = (len(column.categories) for column in preprocessor.schema.columns)
    if np.shape(y) != (len(keys),):
        raise InputError(f"X has {len(keys)} rows, but y has the shape {np.shape(y)}")
    if missing_count := np.isnan(keys).any(axis=1).sum():
        raise InputError(f"ratings without a user or an item: {missing_count:,}; remove them")
    return preprocessor, collect_ratings(keys[:, 0], keys[:, 1], y, (user_count, item_count))


def _encode_table(
    X: MatrixLike, y: LabelsLike, overrides: SettingsDict | None
) -> tuple[Preprocessor, Float64Array, LabelsLike]:
    if is_data_frame(X):
        table = to_arrow_table(X)
    else:
        cells = dataframes.to_object_matrix(X)
        table = to_arrow_table(cells, list(map(make_positional_name, range(cells.shape[1]))))
    expected = "a user and an item" if y is not None else "a user, an item and a rating"
    if table.num_columns != 2 + (y is None):
        raise InputError(
            f"X must be a sparse matrix, or have the columns of {expected}, but has "
            f"{table.num_columns} columns"
        )
    if y is None:
        y = table.column(2).to_numpy()
    types = dict.fromkeys(table.column_names[:2], "code")
    overrides = (overrides or {}) | {"types": types}
    schema, keys = dataframes.infer_and_encode_tables([table.select([0, 1])], overrides)
    if len(schema.columns) < 2:
        raise InputError(
            f"X needs a user and an item: {' '.join(schema.describe_dropped_columns())}"
        )
    return Preprocessor(2, schema=schema), keys, y


def collect_ratings(
    users: NDArray[Any], items: NDArray[Any], values: LabelsLike, shape: tuple[int, int]
) -> Ratings:
    """Sort the known `values` by their indices, and average those of repeated pairs."""
    try:
        numbers = np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"the ratings must be numbers: {error}") from None
    is_known = ~np.isnan(numbers)
    if not is_known.any() or (np.abs(numbers) > np.finfo(np.float32).max).any():
        raise InputError("the ratings must be finite, and at least one must be known")
    pairs = users[is_known].astype(np.intp) * shape[1] + items[is_known].astype(np.intp)
    distinct_pairs, indices, counts = np.unique(pairs, return_inverse=True, return_counts=True)
    means = np.bincount(indices, numbers[is_known]) / counts
    return Ratings(distinct_pairs // shape[1], distinct_pairs % shape[1], means, shape)
