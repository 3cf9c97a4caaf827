"""Reading .npy, .npz and IDX files."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from dbnpipe.errors import InputError
from dbnpipe.utils.blockwise import to_dense
from tests.support.files import encode_idx
from tests.support.sample_arrays import (
    FLAT_IMAGES,
    IMAGES,
    LABELS,
    assign_dataset_splits,
    get_all_labels,
    store_dataset,
)

pytestmark = pytest.mark.usefixtures("_use_small_blocks")


def test_array_formats_yield_identical_rows_labels_and_splits():
    np.save("x.npy", np.asfortranarray(FLAT_IMAGES.astype(">f8")))
    np.save("y.npy", LABELS)
    Path("x.npy.gz").write_bytes(gzip.compress(Path("x.npy").read_bytes()))
    np.savez_compressed("xy.npz", X=IMAGES, y=np.eye(3)[LABELS], names=np.array(["a", "b"]))
    np.savez("unnamed.npz", IMAGES, LABELS)
    Path("a-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(IMAGES)))
    Path("a-labels-idx1-ubyte.gz").write_bytes(gzip.compress(encode_idx(LABELS)))
    for sparse_format in ("csr", "csc", "coo"):
        matrix = scipy.sparse.csr_array(FLAT_IMAGES).asformat(sparse_format)
        scipy.sparse.save_npz(f"sparse-{sparse_format}.npz", matrix)

    expected_splits = assign_dataset_splits(store_dataset("x.npy"))
    for location, label in [
        ("sparse-csr.npz", "y.npy"),
        ("sparse-csc.npz", "y.npy"),
        ("sparse-coo.npz", "y.npy"),
        ("x.npy", "y.npy"),
        ("x.npy.gz", "y.npy"),
        ("xy.npz", ""),
        ("unnamed.npz", "arr_1"),
        ("a-images-idx3-ubyte.gz", ""),
    ]:
        dataset = store_dataset(location, label)
        assert_array_equal(to_dense(dataset.rows), FLAT_IMAGES)
        assert_array_equal(get_all_labels(dataset), LABELS)
        assert_array_equal(assign_dataset_splits(dataset), expected_splits)
        assert dataset.metadata.is_sparse == location.startswith("sparse")
    assert dataset.metadata.image_shape == [4, 3]


def test_npz_array_names_define_test_split():
    names = np.array(["cat", "dog", "emu"])[LABELS]
    np.savez(
        "data.npz", x_test=IMAGES[30:], y_train=names[:30], x_train=IMAGES[:30], y_test=names[30:]
    )
    dataset = store_dataset("data.npz")
    assert_array_equal(dataset.rows[assign_dataset_splits(dataset) == "test"], FLAT_IMAGES[30:])
    assert_array_equal(get_all_labels(dataset), np.roll(names, 10))


def test_idx_file_names_define_test_split():
    Path("idx").mkdir()
    for prefix, row_slice in (("train", slice(30)), ("t10k", slice(30, 40))):
        Path(f"idx/{prefix}-images-idx3-ubyte").write_bytes(encode_idx(IMAGES[row_slice]))
        Path(f"idx/{prefix}-labels-idx1-ubyte").write_bytes(encode_idx(LABELS[row_slice]))
    dataset = store_dataset("idx")
    is_test = assign_dataset_splits(dataset) == "test"
    assert_array_equal(get_all_labels(dataset)[is_test], LABELS[30:])


def test_invalid_file_error_names_cause():
    np.save("objects.npy", np.array([{}, {}]))
    np.save("infinite.npy", np.where(np.arange(480).reshape(40, 12) == 401, np.inf, 1))
    np.save("text.npy", FLAT_IMAGES.astype(str))
    np.savez("short.npz", X=IMAGES, y=LABELS[1:])
    np.savez("mismatched.npz", a=FLAT_IMAGES, b=FLAT_IMAGES[:, 1:])
    np.savez("corrupt.npz", format="csr", shape=[2, 2], data=[1], indices=[7], indptr=[0, 1, 1])
    scipy.sparse.save_npz("wide.npz", scipy.sparse.csr_array((2, 10**9)))
    Path("partial.npy").write_bytes(Path("infinite.npy").read_bytes()[:-9])
    Path("partial.npz").write_bytes(Path("short.npz").read_bytes()[:-30])
    Path("partial.idx").write_bytes(encode_idx(IMAGES)[:-1])
    Path("partial.idx.gz").write_bytes(gzip.compress(encode_idx(IMAGES))[:-20])
    Path("partial.parquet").write_bytes(b"PAR1 and then")
    Path("legacy.xls").touch()
    expected_messages = {
        "objects.npy": "pickled objects",
        "infinite.npy": r"\[33, 5\] is inf",
        "text.npy": "must be a non-empty numeric array",
        "short.npz": r"\[40\] rows, but \[39\] labels",
        "mismatched.npz": "the same row shape",
        "corrupt.npz": "is a corrupt sparse matrix",
        "wide.npz": "1,000,000,000 columns, and the limit",
        "partial.npy": "is truncated",
        "partial.npz": "is truncated",
        "partial.idx": "is truncated",
        "partial.idx.gz": "is truncated",
        "partial.parquet": "as Parquet",
        "legacy.xls": r"the format \.xls is not supported",
        "absent.csv": "no such file or directory: absent.csv",
    }
    for location, message in expected_messages.items():
        with pytest.raises(InputError, match=message):
            store_dataset(location)


@pytest.mark.parametrize(
    ("location", "label"),
    [
        ("parts/x.npz", "parts/y.npz"),
        ("parts", "parts/y.npz"),
        ("parts", "y.npz"),
        ("parts", ""),
        ("parts/x.npz", "xy.npz"),
        ("xy.npz", "xy.npz"),
    ],
)
def test_npz_label_file_is_read(location, label):
    Path("parts").mkdir()
    np.savez("parts/x.npz", IMAGES)
    np.savez("parts/y.npz", LABELS)
    np.savez("xy.npz", X=IMAGES, y=LABELS)
    dataset = store_dataset(location, label)
    assert_array_equal(dataset.rows, FLAT_IMAGES)
    assert_array_equal(get_all_labels(dataset), LABELS)


@pytest.mark.parametrize("location", ["qmnist", "qmnist/train-images-idx3-ubyte.gz"])
def test_qmnist_label_is_first_column(location):
    records = np.column_stack([LABELS, np.full((40, 7), 326)]).astype(">i4")
    content = bytes([0, 0, 12, 2]) + np.array(records.shape, ">u4").tobytes() + records.tobytes()
    Path("qmnist").mkdir()
    Path("qmnist/train-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(IMAGES)))
    Path("qmnist/train-labels-idx2-int.gz").write_bytes(gzip.compress(content))
    assert_array_equal(get_all_labels(store_dataset(location)), LABELS)


def test_unused_array_is_logged(caplog):
    np.savez("unnamed.npz", IMAGES, LABELS)
    assert store_dataset("unnamed.npz").metadata.label is None
    assert "neither features nor labels: 'arr_1'" in caplog.text


def test_text_labels_after_numeric_labels_are_categories():
    np.savez("a.npz", x_1=np.eye(2), y_1=[0, 1], x_2=np.eye(2), y_2=["1", "a"])
    assert store_dataset("a.npz").metadata.label.categories == ["0", "1", "a"]


def test_labels_that_are_not_utf8_are_rejected():
    np.savez("a.npz", x=np.eye(2), y=[b"a", b"\xe9"])
    with pytest.raises(InputError, match="y contains labels that are not valid UTF-8"):
        store_dataset("a.npz")
