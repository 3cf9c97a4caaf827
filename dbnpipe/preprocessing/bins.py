"""The discretization of a numeric column into bins, and the distribution within each bin.

A model learns only the bins. Within one, the training values are summarized by *pieces*: a value
that several rows share is a point mass, and the other values form intervals of several rows each.
No rare training value is therefore copied into a sample.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import BoolArray, Float64Array, IndexArray
from dbnpipe.serialization.registry import serializable

MIN_AUTO_BIN_COUNT = 4
MAX_AUTO_BIN_COUNT = 48
SMALL_TABLE_BIN_COUNT = 20  # from 320 to 1,600 rows
MIN_BIN_FRACTION = 1 / 3  # of the bins remain for the other values, however large a point mass is
TAIL_REFINEMENT = 0.5  # 0 gives bins of equal frequency, and 1 the arcsine spacing
MIN_ROWS_PER_PIECE = 5
MAX_PIECE_COUNT = 1000  # approximately

GRID_FACTORS = (*(10**power for power in range(10)), 86_400_000)  # decimals, or milliseconds a day
VALUES_PER_GRID_VOTE = 16
MAX_EXACT_INTEGER = 2**46  # far enough below 2**53 that a rounding error cannot pass as a grid
MAX_GRID_ERROR = 0.1  # in steps

OUTLIER_DISTANCE = 20  # in multiples of the central 90% range
UNSEEN_PROBABILITY = 0.01  # of a value outside a bin's pieces


@serializable("Bins", ["column", "frequencies", "edges", "centers", "pieces", "step"])
@dataclass(eq=False)
class Bins:
    """The `Levels` of a discretized numeric column.

    Attributes
    ----------
    column : int
    frequencies : ndarray of shape (bin_count,)
    edges : ndarray of shape (bin_count - 1,)
        The inclusive upper bound of each bin but the last.
    centers : ndarray of shape (bin_count,)
        The winsorized mean of each bin.
    pieces : ndarray of shape (4, piece_count)
        In the order of their bins: the lower bound, the upper bound and the mean of each piece,
        and its cumulative probability within its bin, plus that bin's index.
    step : float
        The spacing of the grid on which the values lie, or 0.
    """

    column: int
    frequencies: Float64Array
    edges: Float64Array
    centers: Float64Array
    pieces: Float64Array
    step: float

    has_other = False

    @classmethod
    def fit(cls, column: int, values: Float64Array, bin_count: int | None) -> Self:
        """Fit about `bin_count` bins to observed `values`. None derives it from their number."""
        values = np.sort(values)
        distinct_values, counts = np.unique(values, return_counts=True)
        auto_count = max(math.sqrt(len(values)) / 2, min(len(values) / 16, SMALL_TABLE_BIN_COUNT))
        auto_count = np.clip(auto_count, MIN_AUTO_BIN_COUNT, MAX_AUTO_BIN_COUNT)
        edges = _find_edges(distinct_values, counts, bin_count or int(auto_count))
        groups = np.split(values, values.searchsorted(edges, "right"))
        rows_per_piece = max(MIN_ROWS_PER_PIECE, len(values) // MAX_PIECE_COUNT)
        bounds = np.concatenate([values[:1], edges, values[-1:]])
        pieces = []
        for index, group in enumerate(groups):
            pieces.append(_fit_pieces(group, bounds[index : index + 2], rows_per_piece))
            pieces[-1][3] += index
        return cls(
            column,
            frequencies=np.array([len(group) / len(values) for group in groups]),
            edges=edges,
            centers=np.array(list(map(_compute_winsorized_mean, groups))),
            pieces=np.hstack(pieces),
            step=find_grid_step(distinct_values),
        )

    @property
    def intervals(self) -> Float64Array:
        return np.array([np.append(-np.inf, self.edges), np.append(self.edges, np.inf)])

    def find_indices(self, values: NDArray[Any]) -> IndexArray:
        return self.edges.searchsorted(values)

    def estimate_values(self, probabilities: NDArray[Any]) -> Float64Array:
        """Return the mean over the ordinary bins or, if they are more probable, the outliers."""
        expects_outlier = probabilities[:, self._is_outlier].sum(axis=1) > 0.5
        weights = probabilities * (self._is_outlier == expects_outlier[:, None])
        return weights @ self.centers / weights.sum(axis=1, dtype=float).clip(min=1e-30)

    @cached_property
    def _is_outlier(self) -> BoolArray:
        """The bins that would dominate a mean, such as that of a sentinel."""
        lower, upper = np.quantile(self.centers, [0.1, 0.9], method="nearest")
        margin = OUTLIER_DISTANCE * (upper - lower) or np.inf
        return (self.centers < lower - margin) | (self.centers > upper + margin)

    def draw_values(self, indices: IndexArray, uniforms: NDArray[Any]) -> Float64Array:
        positions = indices + uniforms.astype(float)
        cdf = np.append(0, self.pieces[3])
        piece_indices = cdf[1:-1].searchsorted(positions, "right")
        lower, upper, mean, _ = self.pieces[:, piece_indices]
        fractions = (positions - cdf[piece_indices]) / np.diff(cdf)[piece_indices]
        # The power keeps the piece's mean, and so the skew of a tail.
        relative_mean = ((mean - lower) / np.where(lower < upper, upper - lower, 1)).clip(
            0.01, 0.99
        )
        is_low = relative_mean < 0.5
        offsets = fractions ** (1 / np.where(is_low, relative_mean, 1 - relative_mean) - 1)
        values = lower + (upper - lower) * np.where(is_low, offsets, 1 - offsets)
        if self.step:
            values = np.where(lower < upper, np.round(values / self.step) * self.step, values)
        return values

    def compute_log_densities(self, values: NDArray[Any]) -> Float64Array:
        """Return the log probability of each of `values` given its bin, or 0 for NaN.

        It is a density for a value that is neither a point mass nor on a grid. Apart from its
        point masses, a bin counts as uniform, and the outer bins have heavy tails.
        """
        lower, upper, _, cdf = self.pieces
        is_point = lower == upper
        point_values = np.append(lower[is_point], np.inf)
        point_masses = np.append(np.diff(cdf, prepend=0)[is_point], 0)
        point_indices = point_values[:-1].searchsorted(values)
        masses = np.where(point_values[point_indices] == values, point_masses[point_indices], 0)

        bin_count = len(self.frequencies)
        point_totals = np.bincount(self.find_indices(lower[is_point]), point_masses[:-1], bin_count)
        bounds = np.hstack([lower.min() - self.step / 2, self.edges, upper.max() + self.step / 2])
        indices = self.find_indices(values)
        widths = np.diff(bounds).clip(min=self.step or np.finfo(np.float32).tiny)[indices]
        distances = np.abs(values - values.clip(bounds[0], bounds[-1])) / widths
        bin_masses = 1 - (1 - UNSEEN_PROBABILITY) * point_totals[indices]
        bin_masses = np.where(distances > 0, UNSEEN_PROBABILITY / (1 + distances) ** 2, bin_masses)
        densities = bin_masses * (self.step or 1) / widths
        if not self.step:  # a point has no mass under a density
            densities[masses > 0] = 0
        return np.where(np.isnan(values), 0, np.log((1 - UNSEEN_PROBABILITY) * masses + densities))


def _find_edges(distinct_values: Float64Array, counts: IndexArray, bin_count: int) -> Float64Array:
    """Put edges midway between values. Frequent values get their own bins, and tails finer ones."""
    max_weight = counts.sum() / bin_count
    weights = np.minimum(counts, max_weight)
    cdf = (np.cumsum(weights) - weights / 2) / weights.sum()
    cdf += TAIL_REFINEMENT * (np.arccos(1 - 2 * cdf) / np.pi - cdf)
    bin_indices = (cdf * bin_count * max(weights.sum() / counts.sum(), MIN_BIN_FRACTION)) // 1
    is_frequent = counts >= max(max_weight, MIN_ROWS_PER_PIECE)
    has_edge = (np.diff(bin_indices) > 0) | is_frequent[:-1] | is_frequent[1:]
    midpoints = (distinct_values[:-1] + distinct_values[1:]) / 2
    return midpoints[has_edge & (midpoints < distinct_values[1:])]


def _fit_pieces(values: Float64Array, bounds: Float64Array, rows_per_piece: int) -> Float64Array:
    """Return `Bins.pieces` for the sorted `values` of one bin, which lies within `bounds`."""
    distinct_values, counts = np.unique(values, return_counts=True)
    is_point = counts >= rows_per_piece
    points = distinct_values[is_point]
    pieces = [np.array([points, points, points, counts[is_point]])]
    others = values[~is_point.repeat(counts)]
    if len(others):
        piece_count = max(len(others) // rows_per_piece, 1)
        starts = np.arange(piece_count) * len(others) // piece_count
        sizes = np.diff(starts, append=len(others))
        # A gap at the bin's edge, such as that beside a point mass, stays empty.
        spacing = np.median(np.diff(others)) if len(others) > 1 else np.ptp(bounds)
        first, last = np.clip([others[0] - spacing, others[-1] + spacing], *bounds)
        knots = np.hstack([first, (others[starts[1:] - 1] + others[starts[1:]]) / 2, last])
        upper_knots = np.maximum(knots[1:], np.nextafter(knots[:-1], np.inf))  # never a point
        means = np.add.reduceat(others, starts) / sizes
        pieces.append(np.array([knots[:-1], upper_knots, means, sizes]))
    result = np.hstack(pieces)
    result[3] = result[3].cumsum() / len(values)
    return result


def _compute_winsorized_mean(sorted_values: Float64Array) -> float:
    margin = math.ceil(len(sorted_values) / 50) if len(sorted_values) > 2 else 0
    return float(sorted_values.clip(sorted_values[margin], sorted_values[-1 - margin]).mean())


def find_grid_step(distinct_values: Float64Array, tolerance: float = 0) -> float:
    """Return the step of which most values are multiples, such as 0.01 or 100, or else 0.

    `tolerance` is the absolute error of the values.
    """
    for factor in GRID_FACTORS:
        scaled = distinct_values * factor
        integers = scaled.round()
        magnitudes = np.abs(integers)
        is_resolved = magnitudes.max() < MAX_EXACT_INTEGER and tolerance * factor < MAX_GRID_ERROR
        if is_resolved and np.allclose(scaled, integers, 1e-15, tolerance * factor):
            # A vote among groups tolerates exceptions, such as a cap of 500,001.
            group_count = max(len(integers) // VALUES_PER_GRID_VOTE, 1)
            groups = np.resize(magnitudes, (math.ceil(len(integers) / group_count), group_count))
            divisors = np.gcd.reduce(groups.astype(np.int64))
            return float(np.quantile(divisors, 0.25, method="lower")) / factor
    return 0.0
