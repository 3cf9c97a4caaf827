"""The profile of a dataset: the column statistics that a published version stores."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array
from dbnpipe.datasets.hashes import hash_row_contents
from dbnpipe.datasets.memmap_dataset import MemmapDataset
from dbnpipe.errors import logger
from dbnpipe.tables.schema import Column, Schema, make_positional_name, normalize_column_name
from dbnpipe.utils.blockwise import iterate_blocks, subsample_evenly, to_dense

PROFILE_NAME = "profile.json"
MAX_SAMPLE_CELLS = 5_000_000
MIN_SAMPLE_ROWS = 2000
MAX_PROFILED_RASTERS = 2000
MAX_ARRAY_COLUMNS = 256  # a wider array is profiled on evenly spaced columns
QUANTILES = np.linspace(0, 1, 11)
MAX_CATEGORIES = 50
MIN_CATEGORY_ROWS = 20  # the profile does not disclose the names of rarer ones

# Values of one column, with the column that defines their encoding
type ColumnValues = tuple[Column, Float64Array]


class ColumnProfile(msgspec.Struct):
    """The distribution of one column.

    Attributes
    ----------
    name, kind : str
    row_count : int
        The size of the sample.
    missing_rate : float
    mode_rate : float
        The fraction of the non-missing values that equal the most frequent one.
    thresholds : list of float
        Quantiles of a column that is not categorical. The first is just below its minimum.
    categories : list of str
        The frequent categories of a categorical column.
    rates : list of float
        The fraction of the non-missing values that exceed each threshold, or equal each category.
    """

    name: str
    kind: str
    row_count: int
    missing_rate: float
    mode_rate: float
    thresholds: list[float]
    categories: list[str]
    rates: list[float]


class DataProfile(msgspec.Struct):
    """The content of `profile.json`.

    Attributes
    ----------
    columns : list of ColumnProfile
        The inputs.
    label : ColumnProfile or None
    column_count : int
        The number of inputs, including any that are not profiled.
    duplicate_rate : float
        The fraction of the rows that repeat an earlier one.
    settings_hash : str
        The hash of the settings with which the data were read.
    """

    columns: list[ColumnProfile]
    label: ColumnProfile | None
    column_count: int
    duplicate_rate: float
    settings_hash: str


def compute_profile(dataset: MemmapDataset, settings_hash: str) -> DataProfile:
    """Summarize an evenly spaced sample of the rows of `dataset`."""
    label = load_label_values(dataset)
    return DataProfile(
        columns=[
            _profile_column(*item, MIN_CATEGORY_ROWS) for item in sample_input_values(dataset)
        ],
        label=_profile_column(*label, min_category_rows=1) if label else None,
        column_count=dataset.metadata.column_count,
        duplicate_rate=compute_duplicate_rate(dataset),
        settings_hash=settings_hash,
    )


def read_profile(model_directory: Path) -> DataProfile | None:
    """Return the profile of a published version, or None if it has no readable one."""
    path = model_directory / PROFILE_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=DataProfile)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        logger.warning("Drift is not measured, because %s is damaged: %s", path, error)
        return None


def select_profiled_columns(schema: Schema | None, column_count: int) -> dict[int, Column]:
    """Return the columns that a profile covers, by index."""
    if schema:
        return dict(enumerate(schema.columns))
    indices = np.unique(np.linspace(0, column_count - 1, MAX_ARRAY_COLUMNS).astype(int)).tolist()
    return {index: Column(make_positional_name(index), "number") for index in indices}


def sample_input_values(dataset: MemmapDataset) -> list[ColumnValues]:
    """Return a sample of each profiled input. Sequences and rasters have one or two summaries."""
    if dataset.metadata.has_rasters:
        rasters = subsample_evenly(dataset.rows, MAX_PROFILED_RASTERS)[:]
        means = [rasters.get_image(index).mean(dtype=float) for index in range(len(rasters))]
        areas = rasters.sizes.prod(axis=1, dtype=float)
        summaries = [Column(name, "number") for name in ("pixel count", "mean pixel value")]
        return list(zip(summaries, [areas, np.array(means)], strict=True))
    if dataset.metadata.has_sequences:
        return [(Column("sequence length", "number"), dataset.rows.lengths.astype(float))]
    columns = select_profiled_columns(dataset.metadata.schema, dataset.metadata.column_count)
    rows = subsample_evenly(dataset.rows, max(MIN_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(columns)))
    blocks = [to_dense(rows[block][:, list(columns)]) for block in iterate_blocks(*rows.shape)]
    return list(zip(columns.values(), np.concatenate(blocks, dtype=float).T, strict=True))


def load_label_values(dataset: MemmapDataset) -> ColumnValues | None:
    """Return all labels. Classes are categories, even if they are numbers."""
    column = dataset.metadata.label
    if column is None:
        return None
    labels = dataset.load_array("labels")
    if column.categories or not dataset.metadata.has_classes:
        return column, labels
    classes = np.unique(labels[~np.isnan(labels)])
    codes = np.where(np.isnan(labels), np.nan, classes.searchsorted(labels))
    return Column(column.name, "category", [f"{value:.15g}" for value in classes]), codes


def compute_duplicate_rate(dataset: MemmapDataset) -> float:
    hashes = hash_row_contents(dataset.rows, dataset.metadata.schema)
    return 1 - len(np.unique(hashes)) / len(hashes)


def index_by_name(columns: list[ColumnProfile]) -> dict[str, ColumnProfile]:
    """Return `columns` under the keys of `normalize_column_name`."""
    return {normalize_column_name(column.name): column for column in columns}


def _profile_column(column: Column, values: NDArray[Any], min_category_rows: int) -> ColumnProfile:
    observed = np.sort(values[~np.isnan(values)])
    distinct, counts = np.unique(observed, return_counts=True)
    value_count = max(len(observed), 1)
    profile = ColumnProfile(
        column.name,
        column.kind,
        row_count=len(values),
        missing_rate=1 - len(observed) / len(values),
        mode_rate=float(counts.max(initial=0) / value_count),
        thresholds=[],
        categories=[],
        rates=[],
    )
    if column.is_categorical:
        order = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
        order = order[counts[order] >= min_category_rows]
        profile.categories = [column.categories[int(code)] for code in distinct[order]]
        profile.rates = (counts[order] / value_count).tolist()
    elif len(observed):
        # The quantiles of the distinct values resolve the rest of a column that is mostly zero.
        quantiles = [np.quantile(part, QUANTILES, method="lower") for part in (observed, distinct)]
        thresholds = np.unique([np.nextafter(observed[0], -np.inf), *np.concatenate(quantiles)])
        profile.thresholds = thresholds.tolist()
        profile.rates = (1 - observed.searchsorted(thresholds, "right") / value_count).tolist()
    return profile
