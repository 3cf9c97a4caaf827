"""Choosing and fitting the variables of a table whose training rows may contain anomalies."""

from collections.abc import Sequence

import numpy as np

from dbnpipe.anomalies.modes import fit_modes
from dbnpipe.anomalies.variables import RobustScale, Variable, list_calendar_features
from dbnpipe.backend import Float64Array
from dbnpipe.tables.schema import CATEGORICAL_KINDS

INLIER_FRACTION = 0.8  # of the rows; they determine the centers and the scales
MAX_DISCRETE_VALUES = 2  # a numeric column with more distinct values is continuous

# The cost of training and scoring is proportional to the total number of visible units.
UNIT_BUDGET = 600
MIN_UNITS_PER_VARIABLE = 4
MIN_UNITS_PER_CATEGORICAL = 12
MAX_BINS = 10
MIN_ROWS_PER_BIN = 20


def fit_variables(rows: Float64Array, kinds: Sequence[str]) -> list[Variable]:
    """Fit one variable per column, and one per calendar feature of a date.

    Parameters
    ----------
    rows : ndarray of shape (row_count, column_count)
        Raw rows, with category codes and NaN.
    kinds : sequence of str
        The `ColumnKind` of each column.
    """
    row_count, column_count = rows.shape
    units_per_column = UNIT_BUDGET // column_count
    max_units = max(units_per_column, MIN_UNITS_PER_CATEGORICAL)
    bin_count = min(units_per_column, MAX_BINS, row_count // MIN_ROWS_PER_BIN)
    bin_count = max(bin_count, MIN_UNITS_PER_VARIABLE)
    scales = _fit_scales(rows, kinds)

    variables = []
    for column, kind in enumerate(kinds):
        if column in scales:
            values = _drop_nan(rows[:, column])
            variable = Variable.fit_continuous(rows, column, bin_count, scales[column])
            if kind != "date":  # new dates are expected outside every mode
                variable.modes = fit_modes(values, scales[column])
            variables.append(variable)
            features = list_calendar_features(values) if kind == "date" else []
        else:
            features = ["value"]
        has_codes = kind in CATEGORICAL_KINDS
        variables += [
            Variable.fit_discrete(rows, column, feature, max_units, has_codes=has_codes)
            for feature in features
        ]
    return variables


def _fit_scales(rows: Float64Array, kinds: Sequence[str]) -> dict[int, RobustScale]:
    """Fit each continuous column by quantiles, and then again to the least surprising rows.

    The second pass keeps anomalies from widening the scales by which they are measured.
    """
    observed = {}
    surprises = np.zeros(len(rows))
    for column, kind in enumerate(kinds):
        values = _drop_nan(rows[:, column])
        max_discrete_count = 0 if kind == "date" else MAX_DISCRETE_VALUES  # new dates are expected
        if kind not in CATEGORICAL_KINDS and len(np.unique(values)) > max_discrete_count:
            observed[column] = values
            scale = RobustScale.fit(values, None, is_date=kind == "date")
            surprises += scale.compute_surprises(rows[:, column])
    inliers = rows[surprises <= np.quantile(surprises, INLIER_FRACTION)]
    return {
        column: RobustScale.fit(
            values, _drop_nan(inliers[:, column]), is_date=kinds[column] == "date"
        )
        for column, values in observed.items()
    }


def _drop_nan(values: Float64Array) -> Float64Array:
    return values[~np.isnan(values)]
