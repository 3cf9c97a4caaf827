"""The marginal model of each column: its discrete states, and the surprise of its values.

A surprise is a negative log-probability in nats, shifted so that the most typical value has 0.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.preprocessing.calendar_fields import compute_calendar_field
from dbnpipe.serialization.registry import serializable
from dbnpipe.tables.schema import UNSEEN_CODE

NO_UNIT = -1  # the unit index of a state that training did not contain
OTHER_STATE = -2  # a value that is none of a discrete variable's values
MISSING_STATE = -1
UNSEEN_COUNT = 0.5  # stands for the count of a state that training did not contain
MATCH_TOLERANCE = 2e-7  # relative; a value still matches after rounding to float32

# The tails of Student's t make the surprise logarithmic beyond about five scales.
DEGREES_OF_FREEDOM = 30
TAIL_FRACTION = 0.1  # on each side of the central range
CENTRAL_RANGE_IN_STDS = 2.563  # of a normal distribution
MAX_CENTRAL_DISTANCE = 3  # in scales; it widens the long side of a skewed column
MIN_SCALE = 1e-100
MIN_RELATIVE_SCALE = 1e-12  # of the center; smaller differences are rounding errors
# New rows are normally later than every training row, so only distant dates are surprising.
MIN_FUTURE_SCALE_DAYS = 3652
MIN_PAST_SCALE_DAYS = 1

# A calendar feature is modeled if the training dates span two of its periods.
PERIOD_DAYS = {"hour": 1, "weekday": 7, "month": 365}


@serializable("RobustScale", ["center", "lower_scale", "upper_scale"])
@dataclass(eq=False)
class RobustScale:
    """A Student's t distribution with one scale on each side of its center."""

    center: float
    lower_scale: float
    upper_scale: float

    @classmethod
    def fit(cls, values: Float64Array, inliers: Float64Array | None, *, is_date: bool) -> Self:
        """Fit to the observed `values` of a column.

        The center and the scale are the mean and the standard deviation of `inliers`, a subset
        of `values`. Without them, they come from the median and the central range.
        """
        quantiles = np.quantile(values, [TAIL_FRACTION, 0.5, 1 - TAIL_FRACTION])
        lower, center, upper = map(float, quantiles)
        scale = (upper - lower) / CENTRAL_RANGE_IN_STDS or float(values.std())
        if inliers is not None and len(inliers) and np.ptp(inliers):
            center = float(inliers.mean())
            scale = float(inliers.std())
        scale = max(scale, _compute_min_scale(center))
        lower_scale = max(scale, (center - lower) / MAX_CENTRAL_DISTANCE)
        upper_scale = max(scale, (upper - center) / MAX_CENTRAL_DISTANCE)
        if is_date:
            lower_scale = max(lower_scale, MIN_PAST_SCALE_DAYS)
            upper_scale = max(upper_scale, MIN_FUTURE_SCALE_DAYS)
        return cls(center, lower_scale, upper_scale)

    @property
    def min_scale(self) -> float:
        """The size of rounding errors near `center`."""
        return _compute_min_scale(self.center)

    def compute_surprises(self, values: Float64Array) -> Float64Array:
        """Return the surprise of each of `values`, or 0 for NaN."""
        offsets = np.nan_to_num(values - self.center)
        distances = offsets / np.where(offsets < 0, self.lower_scale, self.upper_scale)
        return (DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(distances**2 / DEGREES_OF_FREEDOM)


@serializable(
    "AnomalyVariable",
    ["column", "feature", "values", "surprises", "unit_indices", "scale", "modes"],
)
@dataclass(eq=False)
class Variable:
    """A column, or a calendar feature of one, as a discrete variable.

    Its states are its bins or values, followed by `OTHER_STATE` and `MISSING_STATE`.

    Attributes
    ----------
    column : int
        The index of the raw column.
    feature : str
        "value", or a key of `PERIOD_DAYS`.
    values : ndarray
        In ascending order: the edges between bins if there is a `scale`, else the known values.
    surprises : ndarray of shape (state_count,)
    unit_indices : ndarray of shape (state_count,)
        Each state's unit within the variable's one-hot group, or `NO_UNIT`.
    scale : RobustScale or None
        The distribution of a continuous variable. None for a discrete one.
    modes : list of RobustScale
        The distribution of each mode, if a continuous variable has several. They only increase
        a surprise, since a mode may be a cluster of anomalies.
    """

    column: int
    feature: str
    values: Float64Array
    surprises: Float64Array
    unit_indices: IndexArray
    scale: RobustScale | None = None
    modes: list[RobustScale] = field(default_factory=list)

    @classmethod
    def fit_discrete(
        cls, rows: Float64Array, column: int, feature: str, max_units: int, *, has_codes: bool
    ) -> Self:
        """Fit a variable whose surprises follow the frequencies of its values in `rows`.

        The rarest states share a unit, so that there are at most `max_units`. If `has_codes`, the
        column holds category codes, and `UNSEEN_CODE` stands for many rare categories.
        """
        values = extract_feature(rows[:, column], feature)
        is_known = ~np.isnan(values) & ~(has_codes & (values == UNSEEN_CODE))
        known_values = np.unique(values[is_known])
        counts = _count_states(_match_values(values, known_values), len(known_values))
        unit_indices = _assign_units(counts, max_units)
        if len(known_values):
            counts[OTHER_STATE] = min(counts[OTHER_STATE], counts[:OTHER_STATE].min())
        return cls(column, feature, known_values, _compute_state_surprises(counts), unit_indices)

    @classmethod
    def fit_continuous(
        cls, rows: Float64Array, column: int, bin_count: int, scale: RobustScale
    ) -> Self:
        """Fit a variable with at most `bin_count` bins of about equal frequency in `rows`."""
        values = rows[:, column]
        edges = _find_bin_edges(values[~np.isnan(values)], bin_count)
        counts = _count_states(_find_bins(values, edges), len(edges) + 1)
        unit_indices = _assign_units(counts, len(counts))
        counts[:OTHER_STATE] = counts[:OTHER_STATE].sum()  # `scale` distinguishes observed values
        return cls(column, "value", edges, _compute_state_surprises(counts), unit_indices, scale)

    @property
    def unit_count(self) -> int:
        return int(self.unit_indices.max()) + 1

    def evaluate_rows(self, rows: Float64Array) -> tuple[Float64Array, IndexArray]:
        """Return the surprise and the unit index of each of the raw `rows`."""
        values = extract_feature(rows[:, self.column], self.feature)
        if self.scale:
            states = _find_bins(values, self.values)
            surprises = self.scale.compute_surprises(values)
            if self.modes:
                mode_surprises = [mode.compute_surprises(values) for mode in self.modes]
                surprises = np.maximum(surprises, np.min(mode_surprises, axis=0))
            surprises += self.surprises[states]
        else:
            states = _match_values(values, self.values)
            surprises = self.surprises[states]
        if self.feature != "value":
            surprises[states == MISSING_STATE] = 0  # the column's own variable counts it
        return surprises, self.unit_indices[states]


def extract_feature(values: Float64Array, feature: str) -> Float64Array:
    """Return `values`, or the `feature` of dates that are in days since 1970. NaN stays NaN."""
    if feature == "value":
        return values
    return np.where(np.isnan(values), np.nan, compute_calendar_field(values, feature))


def list_calendar_features(days: Float64Array) -> list[str]:
    """Return the keys of `PERIOD_DAYS` that the observed training dates `days` support."""
    lower, upper = np.quantile(days, [TAIL_FRACTION, 1 - TAIL_FRACTION])
    span = (upper - lower) / (1 - 2 * TAIL_FRACTION)  # unaffected by a few wrong dates
    features = [feature for feature, period in PERIOD_DAYS.items() if span >= 2 * period]
    has_times = (days % 1).any()
    return [feature for feature in features if has_times or feature != "hour"]


def _compute_min_scale(center: float) -> float:
    return max(MIN_RELATIVE_SCALE * abs(center), MIN_SCALE)


def _find_bin_edges(values: Float64Array, bin_count: int) -> Float64Array:
    """Put each edge midway between two distinct `values`, so that rounding moves none across."""
    distinct_values = np.unique(values)
    midpoints = (distinct_values[:-1] + distinct_values[1:]) / 2
    if len(distinct_values) <= bin_count:
        return midpoints
    quantiles = np.quantile(values, np.arange(1, bin_count) / bin_count, method="inverted_cdf")
    indices = distinct_values.searchsorted(quantiles).clip(max=len(midpoints) - 1)
    return midpoints[np.unique(indices)]


def _find_bins(values: Float64Array, edges: Float64Array) -> IndexArray:
    return np.where(np.isnan(values), MISSING_STATE, edges.searchsorted(values))


def _match_values(values: Float64Array, known_values: Float64Array) -> IndexArray:
    """Return each of `values` as an index into `known_values`, or as one of the special states."""
    states = np.where(np.isnan(values), MISSING_STATE, OTHER_STATE)
    if not len(known_values):
        return states
    nearest = ((known_values[:-1] + known_values[1:]) / 2).searchsorted(values)
    is_known = np.abs(values - known_values[nearest]) <= MATCH_TOLERANCE * np.abs(values)
    return np.where(is_known, nearest, states)


def _count_states(states: IndexArray, value_count: int) -> IndexArray:
    state_count = value_count + 2
    return np.bincount(states % state_count, minlength=state_count)


def _compute_state_surprises(counts: IndexArray) -> Float64Array:
    """Convert the training count of each state to its surprise."""
    return np.log(counts.max() / np.maximum(counts, UNSEEN_COUNT))


def _assign_units(counts: IndexArray, max_units: int) -> IndexArray:
    """Number the states by descending count. Those beyond `max_units` share the last unit."""
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    return np.where(counts > 0, np.minimum(ranks, max_units - 1), NO_UNIT)
