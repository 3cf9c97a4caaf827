"""Comparing the values of a column with its profile.

A change counts only if it is both large and far beyond sampling error.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import BoolArray, Float64Array
from dbnpipe.evaluation.data_profile import (
    ColumnProfile,
    DataProfile,
    index_by_name,
    select_profiled_columns,
)
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.tables.schema import Column, normalize_category, normalize_column_name
from dbnpipe.utils.blockwise import Rows, iterate_blocks, to_dense

MIN_STANDARD_ERRORS = 5  # high, because each column has many rates
MIN_RATE_RATIO = 3
MIN_EXPECTED_VARYING_COUNT = 15  # for a constant column to count as drift


class Thresholds(NamedTuple):
    """The smallest changes of a rate that count."""

    difference: float
    difference_of_rare: float  # if the rate also changes by a factor of `MIN_RATE_RATIO`


INPUT_THRESHOLDS = Thresholds(0.2, 0.05)
CLASS_THRESHOLDS = Thresholds(0.1, 0.005)
MISSING_THRESHOLDS = Thresholds(0.1, 0.05)


class Drift(NamedTuple):
    """How one column differs from its profile."""

    distance: float  # the largest change of any rate
    description: str  # empty unless the change counts


class DriftCounter:
    """Accumulates the values of `column`, block by block, and compares them with `profile`."""

    def __init__(self, profile: ColumnProfile, column: Column) -> None:
        self.profile = profile
        self.column = column
        self.row_count = 0
        self.value_count = 0
        self.minimum = np.inf
        self.maximum = -np.inf
        self._counts = np.zeros(len(profile.rates))
        code_by_key = {
            normalize_category(name): code for code, name in enumerate(column.categories)
        }
        keys = map(normalize_category, profile.categories)
        self._codes = np.array([code_by_key.get(key, np.inf) for key in keys])

    def add_values(self, values: NDArray[Any]) -> None:
        observed = np.sort(values[~np.isnan(values)].astype(float))
        self.row_count += len(values)
        self.value_count += len(observed)
        self.minimum = observed[:1].min(initial=self.minimum)
        self.maximum = observed[-1:].max(initial=self.maximum)
        if self.column.is_categorical:
            codes = self._codes
            self._counts += observed.searchsorted(codes, "right") - observed.searchsorted(codes)
        else:
            self._counts += len(observed) - observed.searchsorted(self.profile.thresholds, "right")

    def measure_drift(self, thresholds: Thresholds = INPUT_THRESHOLDS) -> Drift:
        missing = self._compare_missing_rates()
        if not (self.value_count and self.profile.rates):
            return missing
        # Dates increase with every export, so their distribution is not compared.
        values = Drift(0, "") if self.column.kind == "date" else self._compare_rates(thresholds)
        description = missing.description or self._describe_constant() or values.description
        return Drift(max(missing.distance, values.distance), description)

    def _compare_missing_rates(self) -> Drift:
        old_rate = self.profile.missing_rate
        new_rate = 1 - self.value_count / self.row_count
        sizes = (self.profile.row_count, self.row_count)
        has_changed = _find_changes(
            np.array(old_rate), np.array(new_rate), sizes, MISSING_THRESHOLDS
        )
        description = f"is missing in {new_rate:.1%} of the rows, against {old_rate:.1%}"
        return Drift(abs(new_rate - old_rate), description if has_changed else "")

    def _compare_rates(self, thresholds: Thresholds) -> Drift:
        profile = self.profile
        old_rates = np.array(profile.rates)
        new_rates = self._counts / self.value_count
        if profile.categories:  # the last entry stands for all other categories
            old_rates = np.append(old_rates, 1 - old_rates.sum()).clip(0)
            new_rates = np.append(new_rates, 1 - new_rates.sum()).clip(0)
        sizes = (profile.row_count * (1 - profile.missing_rate), self.value_count)
        differences = np.abs(new_rates - old_rates)
        has_changed = _find_changes(old_rates, new_rates, sizes, thresholds)
        if not has_changed.any():
            return Drift(float(differences.max()), "")
        index = int((differences * has_changed).argmax())
        if profile.thresholds:
            condition = f"above {profile.thresholds[index]:.6g}"
            if index == 0:
                condition = f"at least {profile.thresholds[1]:.6g}"
        else:
            condition = [*map(repr, profile.categories), "a rare or new category"][index]
        rates = f"{new_rates[index]:.1%} of the rows, against {old_rates[index]:.1%}"
        return Drift(float(differences.max()), f"is {condition} in {rates}")

    def _describe_constant(self) -> str:
        varying_rate = 1 - self.profile.mode_rate
        is_significant = varying_rate * self.value_count >= MIN_EXPECTED_VARYING_COUNT
        if self.minimum < self.maximum or not is_significant or self.column.kind == "date":
            return ""
        value = f"{self.minimum:.6g}"
        if self.column.categories:
            is_known = self.minimum >= 0
            value = repr(self.column.categories[int(self.minimum)]) if is_known else "unseen"
        return (
            f"is always {value}, but its most frequent value had {1 - varying_rate:.1%} of the rows"
        )


def _find_changes(
    old_rates: Float64Array,
    new_rates: Float64Array,
    sizes: tuple[float, float],
    thresholds: Thresholds,
) -> BoolArray:
    """Return which rates differ between two samples of `sizes`."""
    # After the arcsine transformation, the standard error does not depend on the rate.
    angles = np.arcsin(np.sqrt(np.clip([old_rates, new_rates], 0, 1)))
    standard_error = math.sqrt(sum(1 / (4 * size) for size in sizes))
    is_significant = np.abs(angles[1] - angles[0]) > MIN_STANDARD_ERRORS * standard_error
    differences = np.abs(new_rates - old_rates)
    smallest_rates = np.minimum(
        np.minimum(old_rates, new_rates), 1 - np.maximum(old_rates, new_rates)
    )
    is_multiple = differences > (MIN_RATE_RATIO - 1) * smallest_rates
    is_large = differences > np.where(
        is_multiple, thresholds.difference_of_rare, thresholds.difference
    )
    return is_significant & is_large


class InputMonitor:
    """Compares the rows that a published model receives with the profile of its data."""

    def __init__(self, profile: DataProfile, preprocessor: Preprocessor) -> None:
        profiles = index_by_name(profile.columns)
        columns = select_profiled_columns(preprocessor.schema, preprocessor.column_count)
        self._counters = {
            index: DriftCounter(profiles[key], column)
            for index, column in columns.items()
            if (key := normalize_column_name(column.name)) in profiles
            and bool(profiles[key].thresholds) != column.is_categorical
        }

    def add_rows(self, rows: Rows) -> None:
        for block in iterate_blocks(*rows.shape):
            columns = to_dense(rows[block][:, list(self._counters)]).T
            for counter, values in zip(self._counters.values(), columns, strict=True):
                counter.add_values(values)

    def describe_drift(self, max_column_count: int) -> str:
        """Return a message on the inputs that have drifted, or "" if none has."""
        descriptions = [
            f"{counter.column.name!r} {description}"
            for counter in self._counters.values()
            if (description := counter.measure_drift().description)
        ]
        if not descriptions:
            return ""
        return (
            f"Inputs that have drifted from the training data: {len(descriptions)} of "
            f"{len(self._counters)}. {'; '.join(descriptions[:max_column_count])}."
        )
