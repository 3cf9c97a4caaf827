"""The reader for .npy, .npz (dense or SciPy sparse) and IDX files."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
from numpy.typing import NDArray

from dbnpipe import limits
from dbnpipe.datasets.decompression import decompress_file
from dbnpipe.datasets.discovery import SourceFiles
from dbnpipe.datasets.formats import (
    detect_format,
    is_label_name,
    is_test_set_name,
    list_zip_members,
)
from dbnpipe.datasets.stream import Block, Stream
from dbnpipe.errors import InputError, logger, make_unknown_name_error
from dbnpipe.tables.cells import to_category_text
from dbnpipe.tables.codecs.categorical import CategoryCodec
from dbnpipe.tables.encoding import MAX_FLOAT32
from dbnpipe.tables.missing_values import find_literal_tokens
from dbnpipe.tables.schema import Column
from dbnpipe.utils.blockwise import Rows, iterate_blocks

IDX_DTYPE_BY_CODE = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

QMNIST_LABEL_WIDTH = 8

_QMNIST_LABEL_NAME = re.compile(r"idx2-int(\.\w+)?$")
_FEATURE_ARRAY_NAME = re.compile(r"(?i)(^|[\W_])(x|data|images|features)($|[\W_])")


def read_arrays(files: SourceFiles, label: str | None, scratch_directory: Path) -> Stream:
    """Stream the concatenation of the feature arrays, with each sample flattened to a row.

    Parameters
    ----------
    files : SourceFiles
    label : str or None
        An absolute path, or the name of an array. "" selects the arrays with names such as "y"
        or "labels". None reads no labels.
    scratch_directory : Path
        The directory for decompressed files. It must exist until the stream is consumed.
    """
    label_path = Path(label) if label and Path(label).is_absolute() else None
    arrays: dict[str, Rows] = {}
    for path in files.paths:
        if label_path and len(files.paths) > 1 and path.samefile(label_path):
            continue
        prefix = f"{files.get_relative_name(path)}/" if len(files.paths) > 1 else ""
        for name, array in load_arrays(path, scratch_directory).items():
            arrays[prefix + name] = array
    if label_path:
        label_arrays = _load_label_file(label_path, scratch_directory)
    else:
        label_arrays = _select_label_arrays(arrays, label)
    feature_arrays = _select_feature_arrays(arrays, label_arrays)
    image_shape = _infer_image_shape(_check_sample_shape(feature_arrays, files.paths[0]))
    if skipped_names := sorted(arrays.keys() - feature_arrays.keys() - label_arrays.keys()):
        logger.warning(
            "Skipped the arrays that are neither features nor labels: %s.",
            ", ".join(map(repr, skipped_names)),
        )
    if label is None or not label_arrays:
        return Stream(_iterate_array_blocks(feature_arrays, None), image_shape=image_shape)

    if any(scipy.sparse.issparse(array) or not array.ndim for array in label_arrays.values()):
        raise InputError(f"{', '.join(label_arrays)} must be dense, with one label per row")
    label_names = _pair_labels_with_features(feature_arrays, label_arrays, files.paths[0])
    dtype_kinds = {array.dtype.kind for array in label_arrays.values()}
    is_categorical = dtype_kinds == {"b"} or not dtype_kinds.isdisjoint("SU")
    column = Column("label", "category" if is_categorical else "number")
    labels = {
        name: _encode_labels(label_arrays[label_names[name]], label_names[name], column)
        for name in feature_arrays
    }
    return Stream(_iterate_array_blocks(feature_arrays, labels), column, image_shape=image_shape)


def read_idx(content: NDArray[np.uint8], name: str) -> NDArray[Any]:
    """Return a view of the array in the bytes of an IDX file. `name` is for messages.

    The header is two zero bytes, a dtype code, the dimension count, and one big-endian uint32
    per dimension.
    """
    if (
        len(content) < 8
        or content[:2].any()
        or int(content[2]) not in IDX_DTYPE_BY_CODE
        or not content[3]
    ):
        raise InputError(f"{name} is not an IDX file")
    dtype = np.dtype(IDX_DTYPE_BY_CODE[int(content[2])])
    header_size = 4 + 4 * int(content[3])
    shape = content[4:header_size].view(">u4").tolist() if len(content) >= header_size else [1]
    expected_size = header_size + math.prod(shape) * dtype.itemsize
    if len(content) != expected_size:
        raise InputError(
            f"{name} is truncated or corrupt: it has {len(content):,} bytes, "
            f"expected {expected_size:,}"
        )
    return content[header_size:].view(dtype).reshape(shape)


def load_arrays(path: Path, scratch_directory: Path) -> dict[str, Rows]:
    """Memory-map the arrays of one file, by name."""
    file_format = detect_format(path)
    decompressed_path = decompress_file(path, scratch_directory)
    if file_format == ".idx":
        content = np.asarray(np.memmap(decompressed_path, np.uint8, "r"))
        return {path.name: read_idx(content, str(path))}
    if file_format != ".npz":
        return {path.name: _map_npy(decompressed_path, str(path))}
    arrays = {}
    for member in list_zip_members(decompressed_path):
        member_path = decompress_file(decompressed_path, scratch_directory, zip_member=member)
        arrays[member.removesuffix(".npy")] = _map_npy(member_path, f"{member} in {path}")
    if {"format", "shape"} < set(arrays):  # written by scipy.sparse.save_npz
        return {path.name: _load_sparse_matrix(arrays, decompressed_path, str(path))}
    return arrays


def _load_label_file(path: Path, scratch_directory: Path) -> dict[str, Rows]:
    """Return the arrays with a label's name, or else all. Their keys start with `path`."""
    arrays = load_arrays(path, scratch_directory)
    label_arrays = _select_label_arrays(arrays, label=None) or arrays
    return {
        str(path) if len(arrays) == 1 else f"{path}/{name}": array
        for name, array in label_arrays.items()
    }


def _map_npy(path: Path, name: str) -> NDArray[Any]:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (ValueError, EOFError) as error:
        if "objects" in str(error):
            raise InputError(f"{name} contains pickled objects; save a numeric array") from None
        raise InputError(f"{name} is truncated or corrupt: {error}") from None


def _load_sparse_matrix(members: dict[str, NDArray[Any]], path: Path, name: str) -> Rows:
    """Return a CSR matrix. Other sparse formats are loaded into memory and converted."""
    try:
        shape = tuple(members["shape"].tolist())
        limits.check_limit(limits.MAX_ARRAY_COLUMNS, shape[-1], "columns", name)
        limits.check_limit(limits.MAX_SPARSE_ROWS, shape[0], "rows", name)
        if members["format"].item() in (b"csr", "csr"):
            mapped_arrays = (members["data"], members["indices"], members["indptr"])
            matrix = scipy.sparse.csr_array(mapped_arrays, shape)
        else:
            matrix = scipy.sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        return matrix.tocsr()
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"{name} is a corrupt sparse matrix: {error}") from None


def _select_label_arrays(arrays: dict[str, Rows], label: str | None) -> dict[str, Rows]:
    """Return the arrays named `label`, or without `label` those with a conventional name."""
    candidates = arrays if len(arrays) > 1 else {}  # a single array is always the features
    if not label:
        return {name: array for name, array in candidates.items() if is_label_name(name)}
    matches = {name: array for name, array in candidates.items() if label in Path(name).parts}
    if not matches:
        raise make_unknown_name_error("label array or file", label, arrays)
    return matches


def _select_feature_arrays(
    arrays: dict[str, Rows], label_arrays: dict[str, Rows]
) -> dict[str, Rows]:
    """Return the other matrices, preferring those with names such as "X" or "images"."""
    candidates = {
        name: array
        for name, array in arrays.items()
        if name not in label_arrays and (array.ndim > 1 or len(arrays) == 1)
    }
    named = {name: array for name, array in candidates.items() if _FEATURE_ARRAY_NAME.search(name)}
    return named or candidates


def _pair_labels_with_features(
    feature_arrays: dict[str, Rows], label_arrays: dict[str, Rows], path: Path
) -> dict[str, str]:
    """Map feature array names to label array names, such as "x_train" to "y_train"."""
    label_names = dict(zip(sorted(feature_arrays), sorted(label_arrays), strict=False))
    if len(feature_arrays) != len(label_arrays) or any(
        feature_arrays[name].shape[0] != len(label_arrays[label_name])
        for name, label_name in label_names.items()
    ):
        row_counts = [array.shape[0] for array in feature_arrays.values()]
        label_counts = [array.shape[0] for array in label_arrays.values()]
        raise InputError(f"{path} has {row_counts} rows, but {label_counts} labels")
    return label_names


def _check_sample_shape(feature_arrays: dict[str, Rows], path: Path) -> tuple[int, ...]:
    """Validate the feature arrays, and return their common shape without the first axis."""
    sample_shapes = {array.shape[1:] for array in feature_arrays.values()}
    if len(sample_shapes) != 1:
        found = ", ".join(f"{name} {array.shape}" for name, array in feature_arrays.items())
        raise InputError(
            f"{path} must contain feature arrays with the same row shape, got {found or 'none'}"
        )
    for name, array in feature_arrays.items():
        if array.dtype.kind not in "biuf" or not array.ndim or 0 in array.shape:
            raise InputError(
                f"{name} must be a non-empty numeric array, "
                f"got shape {array.shape} and dtype {array.dtype}"
            )
    sample_shape = sample_shapes.pop()
    limits.check_limit(limits.MAX_ARRAY_COLUMNS, math.prod(sample_shape), "columns", path)
    return sample_shape


def _infer_image_shape(sample_shape: tuple[int, ...]) -> list[int] | None:
    if len(sample_shape) == 3 and sample_shape[2] == 3:
        return list(sample_shape)
    squeezed_shape = [size for size in sample_shape if size > 1]
    return squeezed_shape if len(squeezed_shape) == 2 else None


def _encode_labels(values: NDArray[Any], name: str, column: Column) -> NDArray[np.float64]:
    """Return one float per row. New classes are appended to `column.categories`."""
    if values.shape[1:] == (QMNIST_LABEL_WIDTH,) and _QMNIST_LABEL_NAME.search(name):
        values = values[:, 0]  # the other columns describe the writer and the scan
    if values.ndim == 2 and values.shape[1] > 1 and (np.count_nonzero(values, axis=1) == 1).all():
        values = values.argmax(axis=1)  # one-hot
    if values.size != len(values) or values.dtype.kind not in "biufSU":
        raise InputError(
            f"{name} must contain one label per row, "
            f"got shape {values.shape} and dtype {values.dtype}"
        )
    if column.kind == "category":
        try:
            text = to_category_text(pa.array(values.ravel().tolist()), [])
        except pa.ArrowInvalid, UnicodeError:
            raise InputError(f"{name} contains labels that are not valid UTF-8") from None
        column.literal_tokens = find_literal_tokens(text.unique().to_pylist(), is_na_literal=True)
        return CategoryCodec(column, (), is_training=True).encode_names(text, name)
    _check_float32_range(values.reshape(-1, 1), name, first_row_index=0)
    return values.ravel().astype(float)


def _iterate_array_blocks(
    feature_arrays: dict[str, Rows], labels: dict[str, NDArray[np.float64]] | None
) -> Iterator[Block]:
    """Yield blocks of one dtype, which are all CSR if any array is sparse."""
    dtype = np.result_type(*(array.dtype for array in feature_arrays.values())).newbyteorder("=")
    if dtype.kind == "f":
        dtype = np.promote_types(dtype, np.float32)
    is_any_sparse = any(map(scipy.sparse.issparse, feature_arrays.values()))
    has_training_array = not all(map(is_test_set_name, feature_arrays))
    for name, array in feature_arrays.items():
        row_count = array.shape[0]
        column_count = math.prod(array.shape[1:])
        is_sparse = scipy.sparse.issparse(array)
        values_per_row = max(1, array.nnz // row_count) if is_sparse else column_count
        for row_slice in iterate_blocks(row_count, values_per_row):
            rows = array[row_slice].reshape(-1, column_count).astype(dtype, copy=False)
            _check_float32_range(rows, name, row_slice.start)
            yield Block(
                rows=scipy.sparse.csr_array(rows) if is_any_sparse else rows,
                labels=labels[name][row_slice] if labels else None,
                is_test=has_training_array and is_test_set_name(name),
            )


def _check_float32_range(rows: Rows, name: str, first_row_index: int) -> None:
    """Reject values that overflow float32. NaN is a missing value, and is accepted."""
    values = rows if isinstance(rows, np.ndarray) else rows.data
    max_value = np.float32(MAX_FLOAT32)
    if values.dtype.kind == "f" and (np.abs(values) > max_value).any():
        row_index, column_index = (indices[0] for indices in (abs(rows) > max_value).nonzero())
        raise InputError(
            f"{name}[{first_row_index + row_index}, {column_index}] is "
            f"{rows[row_index, column_index]}, which is infinite, or too large for float32"
        )
