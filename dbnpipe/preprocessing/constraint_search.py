"""The search for the constraints of a discretized table.

A constraint that holds in n training rows by chance excludes about 1/n of the true distribution.
The tests of significance therefore only keep the list short.
"""

from collections.abc import Iterator

import numpy as np

from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.preprocessing.bins import Bins
from dbnpipe.preprocessing.calendar_fields import compute_calendar_field
from dbnpipe.preprocessing.constraints import DAYS_BY_FIELD, Constraint
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.utils.blockwise import subsample_evenly, to_dense

MAX_ROW_COUNT = 10_000
MIN_ROW_COUNT = 20
MAX_COLUMN_COUNT = 100  # the search takes quadratic time
MIN_EXPECTED_VIOLATIONS = 5  # among the training rows, if their columns were independent
PROBE_COUNT = 10_000
MAX_RELATIVE_RESIDUAL = 0.01  # of a relation, in standard deviations of its dependent column
MIN_RELATIVE_RESIDUAL = 1e-9  # anything less is a rounding error
MIN_T_STATISTIC = 5
MIN_RELATIVE_PRECISION = 1e-6  # of a column's values, which may have been float32


def find_constraints(data: PreprocessedData) -> list[Constraint]:
    """Return the calendar constraints, then the ordered pairs, then the linear relations."""
    encoder = data.preprocessor.column_encoder
    if not (encoder and encoder.is_discretized):
        return []
    bins_by_column = {item.column: item for item in encoder.levels if isinstance(item, Bins)}
    if not bins_by_column:
        return []
    rows = to_dense(subsample_evenly(data.raw_rows, MAX_ROW_COUNT)[:]).astype(float)
    columns = np.array([*bins_by_column, *encoder.numeric_columns])
    cells = rows[:, columns]
    is_usable = (~np.isnan(cells)).sum(axis=0) >= MIN_ROW_COUNT
    is_usable &= np.fmin.reduce(cells) < np.fmax.reduce(cells)
    columns = columns[is_usable][:MAX_COLUMN_COUNT]

    constraints: list[Constraint] = []
    schema = data.preprocessor.schema
    binned_columns = columns[np.isin(columns, list(bins_by_column))]
    for column in binned_columns.tolist():
        if schema and schema.columns[column].kind == "date":
            constraints += _find_calendar_constraints(rows, bins_by_column[column])
    constraints += _find_ordered_pairs(rows, binned_columns)
    assert encoder.decimals is not None
    constraints += _find_linear_relations(rows, columns, 10.0**-encoder.decimals)
    return constraints


def _find_calendar_constraints(rows: Float64Array, bins: Bins) -> Iterator[Constraint]:
    """Yield the fields of which evenly spread dates would take many unseen values."""
    days = rows[~np.isnan(rows[:, bins.column])][:, [bins.column]]
    generator = np.random.default_rng(0)
    probes = generator.uniform(days.min(), days.max(), (PROBE_COUNT, 1))
    if bins.step:
        probes = np.round(probes / bins.step) * bins.step
    indices = generator.choice(len(bins.frequencies), PROBE_COUNT, p=bins.frequencies)
    draws = bins.draw_values(indices, generator.random(PROBE_COUNT))
    for field in DAYS_BY_FIELD:
        constraint = Constraint.fit(rows, np.array([bins.column]), np.ones(1), field)
        counts = (constraint.compute_statistics(days) == constraint.values[:, None]).sum(axis=1)
        expected_count = constraint.find_violations(probes).mean() * len(days)
        # By the Good-Turing estimate, real rows have unseen values as often as unique ones.
        if expected_count >= 2 * np.sum(counts == 1) + MIN_EXPECTED_VIOLATIONS:
            # Replacements supply what the draws from the bins lack of each value's frequency.
            is_drawn = compute_calendar_field(draws, field) == constraint.values[:, None]
            frequencies = counts / len(days)
            deficits = np.maximum(frequencies - is_drawn.mean(axis=1), frequencies / 100)
            constraint.cdf = deficits.cumsum() / deficits.sum()
            yield constraint


def _find_ordered_pairs(rows: Float64Array, columns: IndexArray) -> Iterator[Constraint]:
    """Yield the difference of two columns whose ranges overlap, if it is never negative."""
    cells = rows[:, columns]
    is_observed = ~np.isnan(cells)
    is_ordered = np.zeros((len(columns), len(columns)), bool)  # by the lower, then the upper column
    for lower, values in enumerate(cells.T):
        sorted_values = np.sort(values[is_observed[:, lower]])
        for upper in np.flatnonzero(~(cells < values[:, None]).any(axis=0)):
            upper_values = cells[is_observed[:, lower] & is_observed[:, upper], upper]
            cdf = sorted_values.searchsorted(upper_values, "right") / len(sorted_values)
            is_significant = np.sum(1 - cdf) >= MIN_EXPECTED_VIOLATIONS
            is_ordered[lower, upper] = is_significant and len(upper_values) >= MIN_ROW_COUNT
    is_strict = is_ordered & ~is_ordered.T  # equal columns are a linear relation
    # A complete column between two others implies their order.
    is_implied = (is_strict & is_observed.all(axis=0)) @ is_strict
    for pair in np.argwhere(is_strict & ~is_implied):
        yield Constraint.fit(rows, columns[pair[::-1]], np.array([1.0, -1.0]))


def _find_linear_relations(
    rows: Float64Array, columns: IndexArray, precisions: Float64Array
) -> Iterator[Constraint]:
    """Yield each column that is an affine function of earlier ones, apart from rounding.

    `precisions` is the unit of the last decimal place of each raw column.
    """
    if len(columns) < 2:
        return
    columns = columns[np.argsort(np.isnan(rows[:, columns]).sum(axis=0), kind="stable")]
    is_complete = np.logical_and.accumulate(~np.isnan(rows[:, columns]), axis=1)
    column_count = np.sum(is_complete.sum(axis=0) >= MIN_ROW_COUNT + np.arange(len(columns)))
    columns = columns[:column_count]
    sample = rows[is_complete[:, column_count - 1]][:, columns]
    columns = columns[np.ptp(sample, axis=0) > 0]
    sample = sample[:, np.ptp(sample, axis=0) > 0]
    stds = sample.std(axis=0)
    precisions = np.maximum(precisions[columns], MIN_RELATIVE_PRECISION * abs(sample).max(axis=0))
    # The triangular factor has the inner products of the columns, and so their regressions.
    factor = np.linalg.qr((sample - sample.mean(axis=0)) / stds / np.sqrt(len(sample)), mode="r")

    independent = np.arange(0)
    for index in range(len(columns)):
        inverse = np.linalg.pinv(factor[:, independent])
        weights = inverse @ factor[:, index]
        residual = np.linalg.norm(factor[:, index] - factor[:, independent] @ weights)
        rounding_error = (precisions / stds)[[index, *independent]] @ abs(np.append(1, weights))
        if residual > min(rounding_error, MAX_RELATIVE_RESIDUAL):
            independent = np.append(independent, index)
            continue
        errors = np.linalg.norm(inverse, axis=1) * max(
            residual / np.sqrt(len(sample) - len(independent)), MIN_RELATIVE_RESIDUAL
        )
        terms = independent[abs(weights) > MIN_T_STATISTIC * errors]
        weights = np.append(1, -np.linalg.lstsq(factor[:, terms], factor[:, index])[0])
        terms = np.append(index, terms)
        # The bins of the term with the largest spread are the least precise.
        order = np.argsort(-abs(weights).round(6), kind="stable")
        coefficients = (weights / stds[terms])[order]
        coefficients /= coefficients[0]
        rounded = coefficients.round(6)
        coefficients = np.where(np.isclose(coefficients, rounded, 1e-9, 0), rounded, coefficients)
        yield Constraint.fit(rows, columns[terms[order]], coefficients)
