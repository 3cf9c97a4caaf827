"""Finding the invalid targets of a regression, which would dominate the squared error.

Every other target is used as it is, since a nonlinear transform would bias the predicted mean.
"""

from collections.abc import Iterator

import numpy as np
lazy from sklearn.model_selection import StratifiedKFold, cross_val_predict
lazy from sklearn.tree import DecisionTreeRegressor

from dbnpipe.backend import BoolArray, Float64Array
from dbnpipe.preprocessing.tails import MIN_ROW_COUNT, compute_robust_scale
from dbnpipe.utils.blockwise import Rows, RowSubset, to_dense

MIN_GAP_RATIO = 10  # of an outlier's distance from the center to that of any ordinary value
MAX_OUTLIER_FRACTION = 0.05  # of the nonzero targets
MAX_REPEATED_VALUE_COUNT = 3  # of distinct values
MAX_REPEATED_FRACTION = 0.2
MIN_ORDINARY_VALUE_COUNT = 5  # of distinct values, for a repeated one to be an outlier

NINES = 10.0 ** np.arange(2, 16) - 1  # 99, 999, ...
MIN_NINES_GAP_RATIO = 2
MIN_POSITIVE_SENTINEL = 999_999  # fewer nines may be a price or a cap
MIN_DOMINANT_STD = 3  # in spreads; the tail then has about 90% of the variance

MIN_EXPLAINED_VARIANCE = 0.2  # of the indicator of a group of extreme targets
FOLD_COUNT = 5
MAX_LEAF_COUNT = 8
MIN_GROUP_ROW_COUNT = 3
MIN_REPETITION_COUNT = 5  # fewer equal rows may be copies of one record
MAX_SAMPLE_ROWS = 4000
MAX_SAMPLE_VALUES = 2**21
MIN_SAMPLE_ROWS_PER_CLASS = 50


def find_target_limits(targets: Float64Array, inputs: Rows) -> Float64Array | None:
    """Return the interval outside which a target is an outlier, or None if it is undefined.

    An outlier is a sentinel, or is far from all other values and not predictable from `inputs`,
    whose first rows belong to `targets`. Zero is never one. The interval also applies to held-out
    targets, so it is finite even if `targets` has no outliers.
    """
    if len(targets) < MIN_ROW_COUNT:
        return None
    (center,), (spread,) = compute_robust_scale(targets[:, None])
    offsets = targets - center
    is_outlier = find_sentinels(targets)
    is_extreme = _find_separated_values(np.where(is_outlier, 0, targets), center, spread)
    if targets[~is_outlier].std() > MIN_DOMINANT_STD * spread:
        is_extreme |= _find_separated_nines(targets, ~is_outlier & ~is_extreme)
    for is_member in _iterate_groups(offsets, is_extreme):
        if not _is_predictable(is_member, inputs):
            is_outlier |= is_member

    radius = MIN_GAP_RATIO * np.abs(offsets[~is_outlier]).max()
    if not radius:
        return None
    lower = -_find_upper_limit(-offsets, is_outlier, radius)
    return center + np.array([lower, _find_upper_limit(offsets, is_outlier, radius)])


def find_outliers(targets: Float64Array, limits: Float64Array | None) -> BoolArray:
    """Return a mask of the `targets` outside the result of `find_target_limits`."""
    lower, upper = (-np.inf, np.inf) if limits is None else limits
    return ((targets < lower) | (targets > upper)) & (targets != 0)


def find_sentinels(targets: Float64Array) -> BoolArray:
    """Return a mask of the codes for a missing value, such as -999 and 999999."""
    is_code = (targets < 0) | (targets >= MIN_POSITIVE_SENTINEL)
    return is_code & _find_separated_nines(targets, np.ones(len(targets), bool))


def _find_separated_nines(targets: Float64Array, is_included: BoolArray) -> BoolArray:
    """Return a mask of the included values such as 999 or -99 that are far from the others."""
    is_nines = is_included & np.isin(np.abs(targets), NINES)
    others = targets[is_included & ~is_nines]
    if len(np.unique(others)) < 2:
        return np.zeros(len(targets), bool)
    center = np.median(others)
    lower, upper = center + MIN_NINES_GAP_RATIO * (np.array([others.min(), others.max()]) - center)
    return is_nines & np.where(targets < 0, targets < lower, targets > upper)


def _find_separated_values(targets: Float64Array, center: float, spread: float) -> BoolArray:
    """Return a mask of the nonzero values beyond a wide gap, if they are rare or repeated."""
    row_distances = np.where(targets == 0, 0, np.abs(targets - center))
    distances, counts = np.unique(row_distances[targets != 0], return_counts=True)
    outer_counts = counts.sum() - counts.cumsum()[:-1]
    inner_value_counts = np.arange(1, len(distances))
    is_rare = outer_counts <= MAX_OUTLIER_FRACTION * counts.sum()
    is_repeated = (len(distances) - inner_value_counts <= MAX_REPEATED_VALUE_COUNT) & (
        outer_counts <= MAX_REPEATED_FRACTION * len(targets)
    )
    is_repeated &= inner_value_counts >= MIN_ORDINARY_VALUE_COUNT
    inner_distances = np.where(distances > 0, distances, spread)[:-1]
    has_gap = (inner_distances > 0) & (distances[1:] > MIN_GAP_RATIO * inner_distances)
    return row_distances > distances[:-1][has_gap & (is_rare | is_repeated)].min(initial=np.inf)


def _iterate_groups(offsets: Float64Array, is_extreme: BoolArray) -> Iterator[BoolArray]:
    """Split the mask `is_extreme` by the sign of `offsets`, and at each wide gap."""
    for distances in (offsets, -offsets):
        values = np.unique(distances[is_extreme & (distances > 0)])
        gap_indices = np.flatnonzero(values[1:] > MIN_GAP_RATIO * values[:-1])
        for group in np.split(values, gap_indices + 1):
            if len(group):
                yield is_extreme & np.isin(distances, group)


def _is_predictable(is_member: BoolArray, inputs: Rows) -> bool:
    """Return whether a small decision tree predicts `is_member` for held-out rows of `inputs`."""
    sample_size = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // inputs.shape[1])
    rng = np.random.default_rng(0)
    samples = []
    for mask in (is_member, ~is_member):
        row_count = max(round(sample_size * mask.mean()), MIN_SAMPLE_ROWS_PER_CLASS)
        indices = np.sort(rng.permutation(np.flatnonzero(mask))[:row_count])
        samples.append(to_dense(RowSubset(inputs, indices)[:]))
    # A copy of a mistyped record would predict its original.
    distinct_members, counts = np.unique(samples[0], axis=0, return_counts=True)
    members = distinct_members.repeat(np.where(counts < MIN_REPETITION_COUNT, 1, counts), axis=0)
    if len(members) < MIN_GROUP_ROW_COUNT:
        return False

    rows = np.vstack([members, samples[1]])
    indicator = np.arange(len(rows)) < len(members)
    tree = DecisionTreeRegressor(
        max_leaf_nodes=MAX_LEAF_COUNT, min_samples_leaf=max(2, len(members) // 20), random_state=0
    )
    folds = StratifiedKFold(min(FOLD_COUNT, len(members)), shuffle=True, random_state=0)
    errors = cross_val_predict(tree, rows, indicator, cv=folds) - indicator
    return bool(np.square(errors).mean() < (1 - MIN_EXPLAINED_VARIANCE) * indicator.var())


def _find_upper_limit(offsets: Float64Array, is_outlier: BoolArray, radius: float) -> float:
    """Return `radius`, or the midpoint between the valid `offsets` and the next outlier if less."""
    max_valid = offsets[~is_outlier].max()
    next_outlier = offsets[offsets > max_valid].min(initial=np.inf)
    return float(min(radius, (max_valid + next_outlier) / 2))
