"""Conversion of class labels to class indices. None and NaN mark an unlabeled row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.multiclass import check_classification_targets

from dbnpipe.backend import BoolArray, IndexArray
from dbnpipe.base import LabelsLike
from dbnpipe.errors import InputError, make_unknown_name_error

NO_CLASS = -1


def find_classes(y: LabelsLike) -> NDArray[Any]:
    """Return the sorted distinct labels in `y`, which must have at least two classes."""
    if y is None:
        raise InputError("with labels=True, fit requires y to be passed, but the target y is None")
    values = _to_array(y).ravel()
    labels = _infer_dtype(values[_get_labeled_mask(values)])
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise InputError("labels=True requires class labels, but y has continuous values")
    check_classification_targets(labels)
    classes = np.unique(labels)
    if len(classes) < 2:
        content = f"one class, {classes.tolist()[0]!r}" if len(classes) else "no labels"
        raise InputError(f"y has {content}; at least two classes are required")
    return classes


def encode_labels(
    y: LabelsLike, classes: NDArray[Any], row_count: int, *, ignore_unknown: bool = False
) -> IndexArray:
    """Convert labels to indices into `classes`.

    Parameters
    ----------
    y : scalar or array-like of shape (row_count,)
        One label for all rows, or one per row. A label matches the class that it equals, or else
        the class with the same string form, so the command-line argument "7" selects class 7.
    classes : ndarray of shape (class_count,)
        Sorted, as `find_classes` returns them.
    row_count : int
    ignore_unknown : bool
        If True, a label that matches no class is encoded as -1. If False, it raises `InputError`.

    Returns
    -------
    class_indices : ndarray of shape (row_count,)
        -1 where the label is None or NaN.
    """
    values = _to_array(y)
    is_scalar = values.ndim == 0
    values = values.ravel()
    if not is_scalar and len(values) != row_count:
        raise InputError(f"there are {row_count} rows, but y has {len(values)} labels")

    is_labeled = _get_labeled_mask(values)
    labels = values[is_labeled]
    if labels.dtype == object:
        labels = _infer_dtype(labels)
    indices = _match_by_value(labels, _infer_dtype(classes))
    is_unmatched = indices == NO_CLASS
    indices[is_unmatched] = _match_by_lookup(labels[is_unmatched], classes)
    unknown_labels = labels[indices == NO_CLASS]
    if len(unknown_labels) and not ignore_unknown:
        raise make_unknown_name_error("class", str(unknown_labels[0]), map(str, classes))

    class_indices = np.full(len(values), NO_CLASS, np.intp)
    class_indices[is_labeled] = indices
    return class_indices.repeat(row_count) if is_scalar else class_indices


def find_missing_labels(y: LabelsLike) -> IndexArray:
    """Return the indices at which `y` is None or NaN."""
    return np.flatnonzero(~_get_labeled_mask(_to_array(y)))


def _match_by_value(labels: NDArray[Any], classes: NDArray[Any]) -> IndexArray:
    """The fast path: a binary search, if both arrays hold numbers or both hold strings."""
    kinds = {labels.dtype.kind, classes.dtype.kind}
    if not (kinds <= set("biuf") or kinds == {"U"}):
        return np.full(len(labels), NO_CLASS, np.intp)
    indices = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
    return np.where(classes[indices] == labels, indices, NO_CLASS)


def _match_by_lookup(labels: NDArray[Any], classes: NDArray[Any]) -> IndexArray:
    """Look up each distinct label in Python, first by value and then by its string form."""
    index_by_value = {value: index for index, value in enumerate(classes.tolist())}
    index_by_string = {str(value): index for value, index in index_by_value.items()}
    distinct_labels, inverse = np.unique(labels, return_inverse=True)
    indices = [
        index_by_value.get(label, index_by_string.get(str(label), NO_CLASS))
        for label in distinct_labels.tolist()
    ]
    return np.array(indices, np.intp)[inverse]


def _to_array(y: LabelsLike) -> NDArray[Any]:
    if hasattr(y, "iloc"):  # pandas.NA cannot be compared
        return y.to_numpy(object, na_value=None)
    values = np.asarray(y)
    if values.dtype.kind == "U" and isinstance(y, list | tuple):
        return np.array(y, object)  # among strings, NumPy would convert NaN to "nan"
    return values


def _get_labeled_mask(values: NDArray[Any]) -> BoolArray:
    is_labeled = values == values  # false for NaN
    if values.dtype == object:
        is_labeled &= np.not_equal(values, None)
    return is_labeled


def _infer_dtype(labels: NDArray[Any]) -> NDArray[Any]:
    """Convert `labels` to NumPy's default dtype for their Python values."""
    return np.array(labels.tolist())
