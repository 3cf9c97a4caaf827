"""The train/validation/test split.

A row's split is a seeded hash of its group, its identifier, or else its raw values. It does not
depend on the row's label or position, so it is stable when other rows are added or removed. Copies
of a row share a split, unless they are independent observations of a common pattern. With
`split.time`, the latest rows are held out instead.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.datasets.hashes import Hashes, hash_row_contents, splitmix64
from dbnpipe.datasets.rasters import Rasters
from dbnpipe.datasets.sequences import Sequences
from dbnpipe.errors import InputError
from dbnpipe.settings import SplitSettings
from dbnpipe.tables.schema import Schema
from dbnpipe.utils.blockwise import Rows, iterate_blocks, to_dense

SPLIT_NAMES = ("train", "validation", "test")

# A pattern this frequent is a mode of the population, and must be in every split.
MIN_MODE_FRACTION = 0.01
MIN_MODE_COUNT = 20
MAX_COLUMNS_FOR_COLLISIONS = 64  # equal wider rows are independent only if they are a mode
MAX_FREQUENCY_SAMPLE_ROWS = 100_000


def split_rows(
    rows: Rows,
    official_test: NDArray[np.bool_],
    settings: SplitSettings,
    schema: Schema | None = None,
    identifiers: Hashes | None = None,
    groups: Hashes | None = None,
    times: NDArray[np.float64] | None = None,
    official_validation: NDArray[np.bool_] | None = None,
) -> dict[str, NDArray[np.intp]]:
    """Assign each row to a split.

    Parameters
    ----------
    rows : ndarray or CSR matrix of shape (row_count, column_count)
    official_test : ndarray of shape (row_count,)
        The test set that the source defines. If any entry is true, `settings.test` is ignored.
    settings : SplitSettings
    schema : Schema, optional
        The columns of a table.
    identifiers, groups : ndarray of shape (row_count,), optional
        Hashes, with 0 for a missing value. Rows with equal ones share a split.
    times : ndarray of shape (row_count,), optional
        The values of `settings.time`. A row without one is a training row.
    official_validation : ndarray of shape (row_count,), optional
        If any entry is true, `settings.validation` is ignored.

    Returns
    -------
    indices : dict of str to ndarray
        The sorted row indices for each of `SPLIT_NAMES`.
    """
    keys = compute_split_keys(rows, schema, identifiers, groups)
    random_bits = splitmix64(splitmix64(keys) + np.uint64(settings.seed + 1))
    high_bits = random_bits >> 32
    low_bits = random_bits % 2**32

    if times is not None:
        if settings.group:
            times = _find_first_times(times, keys)
        is_test = select_latest_rows(times, settings.test)
    elif official_test.any():
        is_test = official_test
    else:
        is_test = _select_by_hash(high_bits, settings.test, has_groups=groups is not None)
        if official_validation is not None:
            is_test &= ~official_validation
    is_validation = np.zeros(len(keys), bool)
    if settings.folds:
        is_validation = ~is_test & ((low_bits * settings.folds) >> 32 == settings.fold - 1)
    elif official_validation is not None and official_validation.any():
        is_validation = official_validation
    elif times is not None:
        is_validation[~is_test] = select_latest_rows(times[~is_test], settings.validation)
    else:
        is_validation[~is_test] = _select_by_hash(
            low_bits[~is_test], settings.validation, has_groups=groups is not None
        )
    if times is not None and settings.test and not is_test.any():
        raise InputError(f"split.time={settings.time!r} needs at least 2 distinct values")
    masks = (~is_test & ~is_validation, is_validation, is_test)
    indices = {name: np.flatnonzero(mask) for name, mask in zip(SPLIT_NAMES, masks, strict=True)}

    train_count = len(indices["train"])
    if train_count < 2:
        raise InputError(
            f"the split leaves {train_count} of the {len(keys)} rows for training, but at least 2 "
            f"are required (split.test={settings.test}, split.validation={settings.validation})"
        )
    return indices


def select_latest_rows(times: NDArray[np.float64], fraction: float) -> NDArray[np.bool_]:
    """Return a mask of about the latest `fraction` of `times`. Equal times are never separated."""
    distinct, counts = np.unique(times[~np.isnan(times)], return_counts=True)
    if not fraction or len(distinct) < 2:
        return np.zeros(len(times), bool)
    later_counts = counts.sum() - counts.cumsum()[:-1]
    return times > distinct[np.abs(later_counts - fraction * counts.sum()).argmin()]


def _select_by_hash(bits: Hashes, fraction: float, *, has_groups: bool) -> NDArray[np.bool_]:
    is_selected = bits < fraction * 2**32
    # With few groups, chance can leave a split empty.
    if has_groups and fraction and not is_selected.any() and len(np.unique(bits)) > 1:
        return bits == bits.min()
    return is_selected


def _find_first_times(times: NDArray[np.float64], keys: Hashes) -> NDArray[np.float64]:
    """Return the earliest time among the rows with each row's key."""
    distinct, key_indices = np.unique(keys, return_inverse=True)
    first_times = np.full(len(distinct), np.nan)
    np.fmin.at(first_times, key_indices, times)
    return first_times[key_indices]


def compute_content_keys(rows: Rows, schema: Schema | None) -> Hashes:
    """Hash each row's values, giving duplicate rows different keys."""
    hashes = hash_row_contents(rows, schema)
    return splitmix64(hashes) + _count_previous_duplicates(hashes)


def compute_split_keys(
    rows: Rows, schema: Schema | None, identifiers: Hashes | None, groups: Hashes | None
) -> Hashes:
    """Return keys that are equal for the rows that must share a split."""
    if groups is not None and groups.all():
        return groups
    keys = _compute_copy_keys(rows, schema)
    if identifiers is not None:
        keys = _combine_with_identifiers(keys, identifiers)
    return keys if groups is None else np.where(groups, groups, keys)


def _combine_with_identifiers(copy_keys: Hashes, identifiers: Hashes) -> Hashes:
    """Return the identifiers, except that copies with different ones all take the smallest.

    An identifier that several rows have is never replaced, so that those rows stay together.
    """
    _, identifier_indices, identifier_counts = np.unique(
        identifiers, return_inverse=True, return_counts=True
    )
    is_shared = (identifier_counts[identifier_indices] > 1) & (identifiers != 0)
    distinct, copy_indices = np.unique(copy_keys, return_inverse=True)
    no_identifier = np.iinfo(np.uint64).max
    smallest = np.full(len(distinct), no_identifier, np.uint64)
    np.minimum.at(smallest, copy_indices, np.where(identifiers, identifiers, no_identifier))
    keys = np.where(smallest == no_identifier, distinct, smallest)[copy_indices]
    return np.where(is_shared, identifiers, keys)


def _compute_copy_keys(rows: Rows, schema: Schema | None) -> Hashes:
    """Hash each row's values. Only rows that are equal by chance get different keys."""
    hashes = hash_row_contents(rows, schema)
    keys = splitmix64(hashes)
    previous_counts = _count_previous_duplicates(hashes)
    if not previous_counts.any():
        return keys
    _, first_indices, pattern_indices, copy_counts = np.unique_all(hashes)
    is_independent = copy_counts >= max(MIN_MODE_COUNT, MIN_MODE_FRACTION * len(hashes))
    if rows.shape[1] <= MAX_COLUMNS_FOR_COLLISIONS and not isinstance(rows, Sequences | Rasters):
        # Evenly spaced in the order of the hashes, so that the order of the rows has no effect.
        spacing = math.ceil(len(hashes) / MAX_FREQUENCY_SAMPLE_ROWS)
        sample = to_dense(rows[np.sort(first_indices.repeat(copy_counts)[::spacing])])
        repeated = np.flatnonzero(copy_counts > 1)
        for block in iterate_blocks(len(repeated), rows.shape[1]):
            indices = repeated[block]
            patterns = to_dense(rows[first_indices[indices]])
            expected_counts = len(hashes) * _estimate_probabilities(patterns, sample)
            is_independent[indices] |= 2 * expected_counts >= copy_counts[indices] - 1
    return keys + previous_counts * is_independent[pattern_indices]


def _estimate_probabilities(patterns: NDArray[Any], sample: NDArray[Any]) -> NDArray[np.float64]:
    """Return each pattern's probability if the columns of `sample` were independent."""
    probabilities = np.ones(len(patterns))
    for values, column in zip(patterns.T, np.sort(sample.T, axis=1), strict=True):
        equal_counts = column.searchsorted(values, "right") - column.searchsorted(values)
        probabilities *= equal_counts / len(column)
    return probabilities


def _count_previous_duplicates(hashes: Hashes) -> NDArray[np.uint64]:
    order = hashes.argsort(kind="stable")
    sorted_hashes = hashes[order]
    counts = np.empty_like(hashes)
    counts[order] = np.arange(len(hashes)) - sorted_hashes.searchsorted(sorted_hashes)
    return counts
