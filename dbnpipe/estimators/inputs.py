"""Validation of the arguments that the estimators' methods share."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_random_state

from dbnpipe.backend import Float64Array
from dbnpipe.base import MatrixLike
from dbnpipe.errors import InputError
from dbnpipe.protocols import RandomStateLike
from dbnpipe.settings import Seed, validate_value
from dbnpipe.utils.blockwise import Rows


def resolve_seed(random_state: RandomStateLike) -> int:
    """Return `random_state` if it is an integer, or else a seed drawn from it."""
    if isinstance(random_state, Integral):
        return validate_value(random_state, Seed, "random_state")
    return int(check_random_state(random_state).randint(2**32, dtype=np.uint32))


def check_sample_weight(sample_weight: ArrayLike, row_count: int) -> Float64Array:
    """Validate one weight per row, and scale the weights so that the largest is 1."""
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise InputError(f"X has {row_count} rows, but sample_weight has shape {weights.shape}")
    if weights.min() < 0:
        raise InputError(f"sample_weight must not be negative, got {weights.min():g}")
    return weights / (weights.max() or 1)


def count_rows(X: MatrixLike) -> int:
    """Return the number of rows of any supported input."""
    return X.shape[0] if hasattr(X, "shape") else len(X)


def wrap_single_row(X: MatrixLike, *, match_names: bool = False) -> tuple[MatrixLike, bool]:
    """Return `X` as a table, and whether it was one row: a dict, or any 1-D array-like.

    With `match_names`, the labels of a pandas series are column names.
    """
    if isinstance(X, Mapping):
        return [X], True
    if isinstance(X, list | tuple):
        is_row = bool(X) and not isinstance(X[0], Mapping) and np.ndim(X[0]) == 0
        return [X] if is_row else X, is_row
    if len(getattr(X, "shape", ())) != 1:
        return X, False
    if match_names and hasattr(X, "to_dict") and all(isinstance(key, str) for key in X.index):
        return [X.to_dict()], True
    return (X if scipy.sparse.issparse(X) else np.asarray(X)).reshape(1, -1), True


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    """Stack matrices vertically. The result is sparse if any of them is."""
    if len(parts) == 1:
        return parts[0]
    if any(map(scipy.sparse.issparse, parts)):
        return scipy.sparse.vstack(parts, "csr")
    return np.vstack(parts)
