"""Measures of how well generated rows match held-out ones. All rows are encoded."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
lazy from scipy.stats import rankdata
lazy from sklearn.ensemble import HistGradientBoostingClassifier
lazy from sklearn.metrics import roc_auc_score

from dbnpipe.backend import BoolArray, Float32Array, Float64Array
from dbnpipe.utils.blockwise import iterate_blocks

MAX_COMPARED_CATEGORIES = 30  # per column; the rarer ones are merged
MAX_CORRELATED_FEATURES = 1500
MAX_DETECTION_COLUMNS = 100  # chosen at random; the trees' time is proportional to their number
DETECTION_FOLD_COUNT = 2
MAX_BOOSTING_ROUNDS = 100
ROWS_PER_BOOSTING_ROUND = 10  # a few rows need only a few rounds


def compute_marginal_distances(
    real: NDArray[Any], generated: NDArray[Any], is_categorical: BoolArray
) -> Float64Array:
    """Return each column's Kolmogorov-Smirnov distance, or total variation if it is categorical.

    A missing value counts as the largest number, or as one more category.
    """
    distances = np.empty(real.shape[1])
    for column, values in enumerate(np.vstack([real, generated]).T):
        distinct_values, indices = np.unique(values, return_inverse=True)
        real_frequencies, generated_frequencies = (
            np.bincount(part, minlength=len(distinct_values)) / len(part)
            for part in np.split(indices, [len(real)])
        )
        differences = real_frequencies - generated_frequencies
        if is_categorical[column]:
            distances[column] = np.abs(differences).sum() / 2
        else:
            distances[column] = np.abs(differences.cumsum()).max()
    return distances


class FeatureSpace:
    """Features in [0, 1] for correlations and distances, fitted to the rows `reference`.

    A number becomes its quantile, which outliers cannot dominate, and a category one-hot columns.
    With `is_uniform`, as for pixels, all numbers are only scaled by their common range.

    Attributes
    ----------
    source_columns : ndarray of shape (feature_count,)
    """

    def __init__(
        self, reference: NDArray[Any], is_categorical: BoolArray, is_uniform: bool
    ) -> None:
        self.numeric_columns = np.flatnonzero(~is_categorical)
        self.sorted_values = np.sort(reference[:, self.numeric_columns], axis=0).T
        self.is_uniform = is_uniform
        self.categories = {}
        for column in np.flatnonzero(is_categorical):
            values, counts = np.unique(reference[:, column], return_counts=True)
            self.categories[column] = values[np.argsort(-counts)[:MAX_COMPARED_CATEGORIES]]
        one_hot_sources = [[column] * len(values) for column, values in self.categories.items()]
        self.source_columns = np.concatenate([self.numeric_columns, *one_hot_sources])

    def transform(self, rows: NDArray[Any]) -> Float32Array:
        """Return the features of `rows`. A missing number gets the middle of the range."""
        numbers = rows[:, self.numeric_columns].astype(float)
        if self.is_uniform and numbers.size:
            lower = np.nanmin(self.sorted_values)
            numbers = (numbers - lower) / (np.nanmax(self.sorted_values) - lower or 1)
        else:
            for index, sorted_values in enumerate(self.sorted_values):
                numbers[:, index] = _compute_quantiles(numbers[:, index], sorted_values)
        one_hots = [rows[:, [column]] == values for column, values in self.categories.items()]
        return np.hstack([np.nan_to_num(numbers, nan=0.5), *one_hots], dtype=np.float32)


def _compute_quantiles(values: Float64Array, sorted_values: NDArray[Any]) -> Float64Array:
    """Return mid-rank quantiles, rescaled so that a binary column has the values 0 and 1."""
    distinct_values, counts = np.unique(sorted_values[~np.isnan(sorted_values)], return_counts=True)
    if len(distinct_values) < 2:
        return np.zeros(len(values))
    ranks = np.cumsum(counts) - counts / 2
    return np.interp(values, distinct_values, (ranks - ranks[0]) / np.ptp(ranks))


def compute_pair_covariances(features: Float32Array, source_columns: NDArray[Any]) -> Float64Array:
    """Return the covariance of each pair of features from different columns."""
    indices = np.random.default_rng(0).permutation(len(source_columns))[:MAX_CORRELATED_FEATURES]
    centered = features[:, indices] - features[:, indices].mean(axis=0)
    is_pair = source_columns[indices, None] < source_columns[indices]
    return (centered.T @ centered)[is_pair].astype(float) / len(features)


def compute_nearest_distances(features: Float32Array, reference: Float32Array) -> Float64Array:
    """Return each row's Euclidean distance from the nearest row of `reference`."""
    squared_norms = np.square(reference).sum(axis=1)
    distances = np.empty(len(features))
    for block in iterate_blocks(len(features), len(reference)):
        indices = (squared_norms - 2 * features[block] @ reference.T).argmin(axis=1)
        distances[block] = np.linalg.norm(features[block] - reference[indices], axis=1)
    return distances


def compute_detection_auc(
    real: NDArray[Any], generated: NDArray[Any], is_categorical: BoolArray
) -> float:
    """Return the cross-validated ROC AUC of boosted trees that tell `generated` from `real`."""
    generator = np.random.default_rng(0)
    columns = np.sort(generator.permutation(real.shape[1])[:MAX_DETECTION_COLUMNS])
    rows = np.vstack([real[:, columns], generated[:, columns]], dtype=float)
    for index in np.flatnonzero(is_categorical[columns]):
        _, codes, counts = np.unique(rows[:, index], return_inverse=True, return_counts=True)
        ranks = rankdata(-counts, "ordinal") - 1
        rows[:, index] = ranks[codes].clip(max=MAX_COMPARED_CATEGORIES)
    # The trees reject a column without values, and treat this like a missing one.
    rows = np.nan_to_num(rows, nan=np.finfo(np.float32).max)
    is_generated = np.arange(len(rows)) >= len(real)
    # Each fold has both classes in the same proportion.
    folds = np.concatenate([generator.permutation(len(part)) for part in (real, generated)])
    folds %= DETECTION_FOLD_COUNT
    round_count = min(len(rows) // ROWS_PER_BOOSTING_ROUND + 1, MAX_BOOSTING_ROUNDS)
    aucs = []
    with threadpool_limits(1):  # at these sizes, further threads mostly busy-wait
        for fold in range(DETECTION_FOLD_COUNT):
            trees = HistGradientBoostingClassifier(
                max_iter=round_count,
                categorical_features=is_categorical[columns],
                early_stopping=False,
                random_state=0,
            )
            trees.fit(rows[folds != fold], is_generated[folds != fold])
            scores = trees.decision_function(rows[folds == fold])
            aucs.append(roc_auc_score(is_generated[folds == fold], scores))
    return float(np.mean(aucs))
