"""Constraints that hold in every training row of a discretized table, and their enforcement.

A machine resolves values only to their bins. It cannot learn that one column is the sum of two
others, that one date follows another by a few days, or that timestamps avoid weekends. A sample
that violates such a constraint has a cell replaced. `constraint_search` finds the constraints.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import BoolArray, Float64Array, IndexArray
from dbnpipe.preprocessing.bins import MIN_ROWS_PER_PIECE, find_grid_step
from dbnpipe.preprocessing.calendar_fields import compute_calendar_field
from dbnpipe.preprocessing.column_encoder import ColumnEncoder
from dbnpipe.serialization.registry import serializable

DAYS_BY_FIELD = {"day": 1, "weekday": 1, "half_hour": 1 / 48}  # the length of one unit
RELATIVE_TOLERANCE = 1e-14  # the rounding error of a short sum of float64 terms
QUANTILE_COUNT = 65
CANDIDATE_COUNT = 32
MAX_PASS_COUNT = 8
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples modulo 1 are a low-discrepancy sequence


@serializable(
    "Constraint", ["columns", "coefficients", "field", "values", "cdf", "step", "tolerance"]
)
@dataclass(eq=False)
class Constraint:
    """The training distribution of one statistic of a row. A sample must lie in its support.

    Attributes
    ----------
    columns : ndarray of shape (term_count,)
        Raw columns, in the order of preference for replacing a cell.
    coefficients : ndarray of shape (term_count,)
        The statistic is this linear combination of `columns`.
    field : str or None
        If set, the statistic is that calendar field of the only column.
    values : ndarray
        Ascending: every allowed value if there is a `cdf`, or else evenly spaced quantiles.
    cdf : ndarray of the shape of `values`, or None
        The distribution from which a replacement is drawn.
    step : float
        The spacing of the grid on which the statistic lies, or 0.
    tolerance : float
        The rounding error of the statistic.
    """

    columns: IndexArray
    coefficients: Float64Array
    field: str | None
    values: Float64Array
    cdf: Float64Array | None = None
    step: float = 0
    tolerance: float = 0

    @classmethod
    def fit(
        cls,
        rows: Float64Array,
        columns: IndexArray,
        coefficients: Float64Array,
        field: str | None = None,
    ) -> Self:
        """Fit to raw `rows`, of which at least one is complete in `columns`."""
        constraint = cls(columns, coefficients, field, np.empty(0))
        cells = rows[:, columns]
        cells = cells[~np.isnan(cells).any(axis=1)]
        statistics = np.sort(constraint.compute_statistics(cells))
        if not field:
            constraint.tolerance = RELATIVE_TOLERANCE * float(
                abs(cells * coefficients).sum(axis=1).max()
            )
        starts = np.flatnonzero(np.diff(statistics, prepend=-np.inf) > constraint.tolerance)
        counts = np.diff(starts, append=len(statistics))
        is_exact = np.ptp(statistics) <= constraint.tolerance
        if field or is_exact or (counts.min() >= MIN_ROWS_PER_PIECE and len(counts) > 1):
            constraint.values = statistics[starts + counts // 2]
            constraint.cdf = counts.cumsum() / len(statistics)
        else:
            constraint.values = np.quantile(statistics, np.linspace(0, 1, QUANTILE_COUNT))
            constraint.step = find_grid_step(statistics[starts], constraint.tolerance)
            if constraint.find_violations(cells).any():
                constraint.step = 0
        return constraint

    def compute_statistics(self, cells: Float64Array) -> Float64Array:
        """Reduce the last axis of `cells`, which follows `columns`. NaN propagates."""
        totals = (cells * self.coefficients).sum(axis=-1)
        if self.field:
            return np.where(np.isnan(totals), np.nan, compute_calendar_field(totals, self.field))
        return totals

    def find_violations(self, cells: Float64Array) -> BoolArray:
        """Return where the statistic is outside the support. A missing cell violates nothing."""
        statistics = self.compute_statistics(cells)
        return abs(statistics - self._find_nearest(statistics)) > self.tolerance

    def compute_shifts(self, cells: Float64Array, quantiles: Float64Array) -> Float64Array:
        """Return changes of the linear combination that move the statistic into the support.

        `cells` has shape (row_count, 1, term_count), and the result that of `quantiles`.
        """
        if self.cdf is None:
            levels = np.linspace(0, 1, len(self.values))
            targets = self._round_to_grid(np.interp(quantiles, levels, self.values))
        else:
            targets = self.values[self.cdf[:-1].searchsorted(quantiles, "right")]
        statistics = self.compute_statistics(cells)
        if self.field:
            return (targets - statistics) * DAYS_BY_FIELD[self.field]
        is_in_range = (self.values[0] < statistics) & (statistics < self.values[-1])
        targets[:, :1] = np.where(is_in_range, self._find_nearest(statistics), targets[:, :1])
        return targets - statistics

    def _find_nearest(self, statistics: Float64Array) -> Float64Array:
        if self.cdf is None:
            return self._round_to_grid(statistics.clip(self.values[0], self.values[-1]))
        midpoints = (self.values[:-1] + self.values[1:]) / 2
        return self.values[midpoints.searchsorted(statistics)]

    def _round_to_grid(self, values: Float64Array) -> Float64Array:
        return np.round(values / self.step) * self.step if self.step else values


def enforce_constraints(
    constraints: Sequence[Constraint],
    encoder: ColumnEncoder,
    rows: Float64Array,
    is_free: BoolArray,
    uniforms: NDArray[Any],
) -> None:
    """Replace free cells of raw `rows` in place, until the rows satisfy `constraints`.

    Given cells can make that impossible. A later constraint then overrides an earlier one.

    Parameters
    ----------
    constraints : sequence of Constraint
    encoder : ColumnEncoder
    rows : ndarray of shape (row_count, column_count)
    is_free : ndarray of shape (row_count, column_count)
    uniforms : ndarray of shape (row_count, len(constraints))
        The quantile of each statistic that is tried first.
    """
    for pass_index in range(MAX_PASS_COUNT):
        has_violations = False
        offsets = (pass_index * CANDIDATE_COUNT + np.arange(CANDIDATE_COUNT)) * GOLDEN_RATIO
        for constraint, first_quantiles in zip(constraints, uniforms.T, strict=True):
            is_violated = constraint.find_violations(rows[:, constraint.columns])
            indices = np.flatnonzero(is_violated & is_free[:, constraint.columns].any(axis=1))
            if len(indices):
                has_violations = True
                rows[indices] = _replace_one_cell(
                    constraint,
                    constraints,
                    encoder,
                    rows[indices],
                    is_free[indices],
                    quantiles=(first_quantiles[indices, None] + offsets) % 1,
                    # Only a given value outside the training range needs the last passes.
                    is_bounded=pass_index < MAX_PASS_COUNT - 2,
                )
        if not has_violations:
            return


def _replace_one_cell(
    target: Constraint,
    constraints: Sequence[Constraint],
    encoder: ColumnEncoder,
    rows: Float64Array,
    is_free: BoolArray,
    *,
    quantiles: Float64Array,
    is_bounded: bool,
) -> Float64Array:
    """Return `rows` with the best of the candidates for `target`, one per quantile and column.

    The criteria are, in order: to satisfy `target`, to violate no further one of `constraints`,
    to be in a preferred column, and to be few bins from the old value.
    """
    assert encoder.bounds is not None
    shifts = target.compute_shifts(rows[:, None, target.columns], quantiles)
    levels_by_column = {levels.column: levels for levels in encoder.levels}
    row_indices = np.arange(len(rows))
    result = rows.copy()
    best_costs = np.full(len(rows), np.inf)
    for column, coefficient in zip(target.columns.tolist(), target.coefficients, strict=True):
        old_values = rows[:, column, None]
        candidates = encoder.round_values(old_values + shifts / coefficient, column)
        if is_bounded:
            candidates = candidates.clip(*encoder.bounds[:, column])
        costs = np.where(is_free[:, column, None] & (candidates != old_values), 0, np.inf)
        for constraint in constraints:
            if column in constraint.columns:
                cells = rows[:, None, constraint.columns]
                new_cells = np.where(constraint.columns == column, candidates[..., None], cells)
                weight = (
                    len(constraints) if constraint is target else ~constraint.find_violations(cells)
                )
                costs += weight * constraint.find_violations(new_cells)
        distances = np.zeros(costs.shape, np.intp)
        if levels := levels_by_column.get(column):
            distances = abs(levels.find_indices(candidates) - levels.find_indices(old_values))
        best = row_indices, np.lexsort([distances, costs])[:, 0]
        is_better = costs[best] < best_costs
        best_costs[is_better] = costs[best][is_better]
        result[is_better] = rows[is_better]
        result[is_better, column] = candidates[best][is_better]
    return result
