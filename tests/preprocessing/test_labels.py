import numpy as np
import pandas as pd
import pytest

from dbnpipe.errors import InputError
from dbnpipe.preprocessing.labels import encode_labels, find_classes

NUMBERS = np.array([3, 7, 10])
NAMES = np.array(["cat", "dog"])


@pytest.mark.parametrize(
    ("y", "classes", "expected"),
    [
        (np.array([10, 3, 7]), NUMBERS, [2, 0, 1]),
        (np.array([[10], [3], [7]], np.uint8), NUMBERS, [2, 0, 1]),
        ([7.0, np.nan, 3.0], NUMBERS, [1, -1, 0]),
        (["10", "3", None], NUMBERS, [2, 0, -1]),
        (pd.Series([7, pd.NA, 3], dtype="Int64"), NUMBERS, [1, -1, 0]),
        (["dog", np.nan, "cat"], NAMES, [1, -1, 0]),
        (pd.Series(["dog", None, "cat"], dtype="category"), NAMES.astype(object), [1, -1, 0]),
        ([True, False, True], np.array([False, True]), [1, 0, 1]),
        ([None, None, None], NAMES, [-1, -1, -1]),
    ],
)
def test_labels_become_class_indices_and_missing_ones_minus_one(y, classes, expected):
    class_indices = encode_labels(y, classes, 3)
    assert class_indices.tolist() == expected
    assert class_indices.dtype == np.intp


@pytest.mark.parametrize(("y", "expected"), [(7, 1), ("7", 1), (None, -1), (np.nan, -1)])
def test_scalar_label_is_broadcast(y, expected):
    assert encode_labels(y, NUMBERS, 2).tolist() == [expected, expected]


def test_unknown_class_error_suggests_nearest_name():
    with pytest.raises(InputError, match="unknown class 'dogs'; did you mean 'dog'"):
        encode_labels(["cat", "dogs"], NAMES, 2)


def test_ignore_unknown_encodes_unknown_classes_as_minus_one():
    class_indices = encode_labels([1, 7, 7.5, 99], NUMBERS, 4, ignore_unknown=True)
    assert class_indices.tolist() == [-1, 1, -1, -1]


@pytest.mark.parametrize("label_count", [1, 2])
def test_label_count_must_equal_row_count(label_count):
    with pytest.raises(InputError, match=f"3 rows, but y has {label_count} labels"):
        encode_labels([7] * label_count, NUMBERS, 3)


def test_find_classes_sorts_and_skips_missing_labels():
    assert find_classes(["dog", None, "cat", np.nan, "dog"]).tolist() == ["cat", "dog"]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "the target y is None"),
        ([0.5, 1.0], "continuous values"),
        (["cat", None], "one class, 'cat'"),
        ([None, None], "no labels"),
    ],
)
def test_find_classes_rejects_labels_without_two_classes(y, message):
    with pytest.raises(InputError, match=message):
        find_classes(y)
