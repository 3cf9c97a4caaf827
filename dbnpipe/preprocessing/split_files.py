"""The files of a split dataset: each split's row indices, and its preprocessed rows.

A split is "train", "validation" or "test". Its files are `SPLIT_index.npy`, `SPLIT_scaled.npy` and
`SPLIT_whitened.npy`; store format 1 fixes these names.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from dbnpipe.backend import Float32Array, IndexArray
from dbnpipe.datasets.memmap_dataset import MemmapDataset
from dbnpipe.datasets.splits import split_rows
from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
from dbnpipe.settings import PreprocessSettings, SplitSettings
from dbnpipe.settings.fields import VisibleUnitKinds
from dbnpipe.utils.blockwise import Rows, RowSubset, load_memmap, write_npy


def write_split_indices(
    directory: Path, dataset: MemmapDataset, settings: SplitSettings
) -> Mapping[str, IndexArray]:
    """Split `dataset`, save each split's row indices, and return them by split."""
    indices_by_split = split_rows(
        dataset.rows,
        dataset.load_array("official_test"),
        settings,
        dataset.metadata.schema,
        dataset.identifiers,
        dataset.load_optional_array("groups"),
        dataset.load_optional_array("times"),
        dataset.load_optional_array("official_validation"),
    )
    for split, indices in indices_by_split.items():
        np.save(directory / f"{split}_index.npy", indices)
    return indices_by_split


def load_split_indices(directory: Path, split: str) -> IndexArray:
    """Memory-map the row indices of `split`."""
    return load_memmap(directory / f"{split}_index.npy")


def fit_preprocessor(
    dataset: MemmapDataset,
    train_indices: IndexArray,
    settings: PreprocessSettings,
    *,
    embeds_categories: bool,
    visible: VisibleUnitKinds,
) -> Preprocessor:
    """Fit a preprocessor to the training rows, without those of sample weight 0."""
    sample_weight = dataset.get_sample_weights(train_indices)
    if sample_weight is not None:
        train_indices = train_indices[sample_weight > 0]
    metadata = dataset.metadata
    rows = RowSubset(dataset.rows, train_indices)
    return Preprocessor.fit(
        rows,
        settings,
        metadata.schema,
        metadata.image_shape,
        embeds_categories=embeds_categories,
        visible=visible,
    )


def write_preprocessed_rows(
    directory: Path,
    preprocessor: Preprocessor,
    rows: Rows,
    indices_by_split: Mapping[str, IndexArray],
    *,
    is_sparse: bool,
) -> None:
    """Save the preprocessed training and validation rows, so that later stages can share them.

    Parameters
    ----------
    directory : Path
    preprocessor : Preprocessor
    rows : Rows of shape (row_count, column_count)
        All raw rows, in the schema of `preprocessor`.
    indices_by_split : mapping of str to ndarray
        The result of `write_split_indices`.
    is_sparse : bool
        If true, no scaled rows are saved: they are scaled when read, so that they stay sparse.
        The same holds for a table with many categories.
    """
    transforms: dict[str, Callable[[Rows], Float32Array]] = {}
    if not (is_sparse or preprocessor.expands_widely):
        transforms["scaled"] = preprocessor.scale_rows
    if preprocessor.whitener:
        transforms["whitened"] = preprocessor.transform
    for split in ("train", "validation"):
        indices = indices_by_split[split]
        if len(indices) == 0:
            continue
        for suffix, transform in transforms.items():
            with (directory / f"{split}_{suffix}.npy").open("wb") as file:
                write_npy(file, RowSubset(rows, indices), preprocessor.scaled_width, transform)


def load_preprocessed_split(
    directory: Path, split: str, preprocessor: Preprocessor, dataset: MemmapDataset, rows: Rows
) -> PreprocessedData:
    """Memory-map the rows that `write_preprocessed_rows` saved for `split`.

    `rows` is all of `dataset`'s raw rows, in the schema of `preprocessor`. Only the training
    split has sample weights.
    """
    indices = load_split_indices(directory, split)
    scaled_rows: Rows
    raw_rows = RowSubset(rows, indices)
    if dataset.metadata.is_sparse:
        scaled_rows = preprocessor.scale_sparse_rows(raw_rows)
    elif preprocessor.expands_widely:
        scaled_rows = preprocessor.scale_dense_rows(raw_rows)
    else:
        scaled_rows = load_memmap(directory / f"{split}_scaled.npy")
    input_rows = scaled_rows
    if preprocessor.whitener:
        input_rows = load_memmap(directory / f"{split}_whitened.npy")
    sample_weight = dataset.get_sample_weights(indices) if split == "train" else None
    return PreprocessedData(preprocessor, input_rows, scaled_rows, sample_weight, raw_rows=raw_rows)
