"""The stored form of a dataset: .npy files that are memory-mapped, and `dataset.json`.

========================  ============================================================
rows                      dense rows, of shape (row_count, column_count)
data, indices, indptr     a CSR matrix, instead of `rows`
official_test             whether each row is in the test set that the source defines
official_validation       likewise for a validation set (only for sequences and rasters)
labels                    numbers or category codes, NaN if unlabeled (optional)
weights                   sample weights (optional)
identifiers, groups       hashes of a table's identifier and group columns (optional)
times                     the column that `split.time` names (optional)
========================  ============================================================

Instead of `rows`, sequences have the files of `sequence_files`, and rasters those of `rasters`.
"""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
lazy import scipy.sparse

from dbnpipe import limits
from dbnpipe.datasets.hashes import Hashes, hash_texts
from dbnpipe.datasets.rasters import RasterMetadata, Rasters, load_rasters
from dbnpipe.datasets.sequence_files import SequenceEncoder, load_sequences
from dbnpipe.datasets.sequences import Sequences
from dbnpipe.datasets.stream import Stream
from dbnpipe.errors import InputError, logger
from dbnpipe.settings import DataSettings, validate_value
from dbnpipe.tables.missing_values import MissingCounts
from dbnpipe.tables.schema import Column, Schema
from dbnpipe.utils.blockwise import NpyWriter, Rows, load_memmap

type SplitName = Literal["all", "train", "validation", "test"]

METADATA_FILE = "dataset.json"
MAX_INTEGER_CLASSES = 20  # with more distinct integers, data.target=auto means regression


class DatasetMetadata(msgspec.Struct):
    """The content of `dataset.json`. Its JSON keys are fixed by store format 1."""

    row_count: int = msgspec.field(name="rows")
    column_count: int = msgspec.field(name="columns")
    is_sparse: bool = msgspec.field(name="sparse")
    schema: Schema | None
    image_shape: list[int] | None = msgspec.field(name="image")
    label: Column | None
    has_classes: bool = False
    missing_counts: MissingCounts = {}
    has_sequences: bool = False
    has_rasters: bool = False


def write_dataset(stream: Stream, directory: Path, settings: DataSettings) -> None:
    """Consume `stream`, and write it to the existing `directory` for `MemmapDataset`."""
    row_count = 0
    column_count = 0
    nonzero_count = 0
    writers: dict[str, NpyWriter] = {}
    sequence_encoder = SequenceEncoder()
    raster_metadata = RasterMetadata()
    with ExitStack() as open_files:

        def append_values(name: str, values: NDArray[Any]) -> None:
            if name not in writers:
                file = open_files.enter_context((directory / f"{name}.npy").open("wb"))
                writers[name] = NpyWriter(file)
            writers[name].append(values)

        for block in stream.blocks:
            block_row_count, column_count = block.rows.shape
            if isinstance(block.rows, np.ndarray):
                append_values("rows", block.rows)
            elif isinstance(block.rows, Sequences | Rasters):
                if isinstance(block.rows, Rasters):
                    arrays = raster_metadata.append_block(block.rows)
                else:
                    arrays = sequence_encoder.encode_block(block.rows)
                for name, values in arrays:
                    append_values(name, values)
                append_values("official_validation", np.full(block_row_count, block.is_validation))
            else:
                matrix = block.rows.copy()
                matrix.sum_duplicates()
                # A later block's first offset equals the previous block's last one.
                indptr = matrix.indptr[1:] if row_count else matrix.indptr
                append_values("data", matrix.data)
                # SciPy uses the mapped index arrays without a copy if their dtypes are equal.
                append_values("indices", matrix.indices.astype(np.int64))
                append_values("indptr", indptr.astype(np.int64) + nonzero_count)
                nonzero_count += matrix.nnz
            if block.labels is not None:
                append_values("labels", block.labels)
            if block.weights is not None:
                append_values("weights", block.weights)
            if block.identifiers is not None and (stream.schema or "lengths" in writers):
                append_values("identifiers", hash_texts(block.identifiers))
            if block.groups is not None:
                append_values("groups", hash_texts(block.groups))
            if block.times is not None:
                append_values("times", block.times)
            append_values("official_test", np.broadcast_to(block.is_test, block_row_count))
            row_count += block_row_count
        for writer in writers.values():
            writer.finalize_file()
    if row_count < 2:
        raise InputError(f"the dataset must have at least 2 rows, got {row_count}")

    metadata = DatasetMetadata(
        row_count=row_count,
        column_count=column_count,
        is_sparse="data" in writers,
        schema=stream.schema,
        image_shape=stream.image_shape,
        label=stream.label,
        missing_counts=stream.encoder.missing_counts if stream.encoder else {},
        has_sequences="lengths" in writers,
        has_rasters="pixels" in writers,
    )
    if metadata.has_rasters:
        raster_metadata.write_metadata(directory)
    if metadata.has_sequences:
        sequence_encoder.write_metadata(directory)
    if stream.label:
        labels = load_memmap(directory / "labels.npy")
        metadata.has_classes = _check_labels(stream.label, labels, settings)
        if unlabeled_count := np.count_nonzero(np.isnan(labels)):
            use = "omitted" if metadata.has_sequences else "used for pretraining only"
            logger.warning("Unlabeled rows, which are %s: %d.", use, unlabeled_count)
    (directory / METADATA_FILE).write_bytes(msgspec.json.encode(metadata))


def are_classes(
    label: Column, distinct_values: NDArray[np.float64], settings: DataSettings
) -> bool:
    """Return True if the label calls for classification, and False for regression."""
    if settings.target != "auto":
        return settings.target == "classes"
    has_few_values = len(distinct_values) <= MAX_INTEGER_CLASSES
    has_integers = label.kind != "duration" and bool((distinct_values % 1 == 0).all())
    return bool(label.categories) or (has_few_values and has_integers)


def _check_labels(column: Column, labels: NDArray[np.float64], settings: DataSettings) -> bool:
    """Validate the labels, and return True for classification and False for regression."""
    subject = f"the label {column.name!r}"
    known_labels = labels[~np.isnan(labels)]
    values = np.unique(known_labels)
    if len(values) == 0:
        raise InputError(f"{subject} has no values")
    if len(values) == 1:
        name = column.categories[int(values[0])] if column.categories else f"{values[0]:g}"
        raise InputError(f"{subject} has only one class, {name!r}, but at least 2 are required")
    if column.categories and settings.target == "numbers":
        raise InputError(f"data.target is numbers, but {subject} contains text")

    has_classes = are_classes(column, values, settings)
    if has_classes:
        limits.check_limit(limits.MAX_CLASSES, len(values), "classes", subject)
    return has_classes


class MemmapDataset:
    """A read-only view of a directory that `write_dataset` has written."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        content = (directory / METADATA_FILE).read_bytes()
        self.metadata = msgspec.json.decode(content, type=DatasetMetadata)

    def load_array(self, name: str) -> NDArray[Any]:
        """Memory-map one of the arrays that the module docstring lists."""
        return load_memmap(self.directory / f"{name}.npy")

    def load_optional_array(self, name: str) -> NDArray[Any] | None:
        return self.load_array(name) if (self.directory / f"{name}.npy").exists() else None

    @cached_property
    def rows(self) -> Rows:
        """An array, a CSR matrix, `Sequences` or `Rasters`, of shape (row_count, column_count)."""
        if self.metadata.has_rasters:
            return load_rasters(self.directory, self.load_array)
        if self.metadata.has_sequences:
            return load_sequences(self.directory, self.load_optional_array)
        if not self.metadata.is_sparse:
            return self.load_array("rows")
        arrays = tuple(map(self.load_array, ("data", "indices", "indptr")))
        return scipy.sparse.csr_array(arrays, (self.metadata.row_count, self.metadata.column_count))

    @property
    def identifiers(self) -> Hashes | None:
        """The hashed identifier of each row, or None if the source has no identifier column."""
        return self.load_optional_array("identifiers")

    def select_official_split(self, split: SplitName, source_name: str) -> NDArray[np.intp]:
        """Return the indices of the sequences or rasters that their source puts in `split`."""
        split = validate_value(split, SplitName.__value__, "split")
        is_test = self.load_array("official_test")
        is_validation = self.load_array("official_validation")
        masks = {"train": ~is_test & ~is_validation, "validation": is_validation, "test": is_test}
        indices = np.flatnonzero(masks.get(split, np.ones_like(is_test)))
        if not len(indices):
            raise InputError(f"{source_name} defines no {split} split")
        return indices

    def get_sample_weights(self, row_indices: NDArray[np.intp]) -> NDArray[np.float64] | None:
        """Return the weights of the training rows, scaled to a maximum of 1, if there are any."""
        schema = self.metadata.schema
        if not (schema and schema.weight):
            return None
        weights = self.load_array("weights")[row_indices]
        if not weights.any():
            raise InputError(
                f"the data.weight column {schema.weight!r} is 0 for every training row"
            )
        return weights / weights.max()

    def get_labels(self, row_indices: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """Return the labels of those rows that have one.

        Returns
        -------
        labeled_indices : ndarray of shape (labeled_count,)
            Indices into `row_indices`.
        labels : ndarray of shape (labeled_count,)
            Strings or integers for classification, and floats for regression.
        """
        assert self.metadata.label
        all_labels = self.load_array("labels")
        labels = all_labels[row_indices]
        labeled_indices = np.flatnonzero(~np.isnan(labels))
        labels = labels[labeled_indices]
        if categories := self.metadata.label.categories:
            return labeled_indices, np.array(categories, object)[labels.astype(int)]
        if not self.metadata.has_classes:
            return labeled_indices, labels
        # scikit-learn treats fractional labels as a regression target, so they become strings.
        has_fractions = (np.nan_to_num(all_labels) % 1).any()
        return labeled_indices, labels.astype(str if has_fractions else np.int64)
