"""The checks before training: the new export against the profile of the published version."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dbnpipe.errors import make_unknown_name_error
from dbnpipe.evaluation.data_profile import (
    ColumnProfile,
    ColumnValues,
    DataProfile,
    compute_duplicate_rate,
    index_by_name,
    load_label_values,
    sample_input_values,
)
from dbnpipe.evaluation.drift import CLASS_THRESHOLDS, INPUT_THRESHOLDS, Drift, DriftCounter
from dbnpipe.retraining.candidate import Export
from dbnpipe.tables.schema import CATEGORICAL_KINDS, NUMERIC_KINDS, normalize_column_name

RECENT_VERSION_COUNT = 14
MIN_ROW_FRACTION = 0.75  # of the smallest recent export
MIN_ROW_FRACTION_IF_GROWING = 0.95
MIN_GROWING_VERSION_COUNT = 3
MAX_DUPLICATE_RATE_INCREASE = 0.2
MAX_DATE_REGRESSION_FRACTION = 0.1  # of the range of the dates

# Kinds of one family differ only by their values, such as one fraction among integers.
_FAMILY_BY_KIND = dict.fromkeys(NUMERIC_KINDS, "numbers") | dict.fromkeys(
    CATEGORICAL_KINDS, "categories"
)


class ExportReport(NamedTuple):
    """The reasons to refuse an export, and each column's distance from its profile."""

    problems: list[str]
    drift: dict[str, float]


def check_row_count(row_count: int, earlier_counts: Sequence[int]) -> list[str]:
    """Return a problem if `row_count` is low for a series with `earlier_counts`, oldest first."""
    counts = earlier_counts[-RECENT_VERSION_COUNT:]
    if not counts:
        return []
    min_count = MIN_ROW_FRACTION * min(counts)
    if len(counts) >= MIN_GROWING_VERSION_COUNT and all(
        old <= new for old, new in pairwise(counts)
    ):
        min_count = MIN_ROW_FRACTION_IF_GROWING * counts[-1]
    if row_count >= min_count:
        return []
    return [f"the export has {row_count:,} rows, against {counts[-1]:,}"]


def compare_with_profile(
    export: Export, profile: DataProfile, ignored_columns: Sequence[str]
) -> ExportReport:
    """Compare the columns, the label and the duplicate rows of `export` with `profile`."""
    inputs = sample_input_values(export.dataset)
    has_same_settings = export.settings_hash == profile.settings_hash
    problems = list(_compare_column_sets(export, profile, has_same_settings=has_same_settings))
    profiles = index_by_name(profile.columns)
    pairs = [(profiles.get(normalize_column_name(item[0].name)), item, False) for item in inputs]
    if label := load_label_values(export.dataset):
        pairs.insert(0, (profile.label, label, True))
    ignored_keys = _resolve_ignored_columns(ignored_columns, [item[0].name for _, item, _ in pairs])

    distances = {}
    for old, (column, values), is_label in pairs:
        if old is None:
            continue
        subject = f"the {'label' if is_label else 'column'} {column.name!r}"
        old_family, family = (
            _FAMILY_BY_KIND.get(kind, f"{kind}s") for kind in (old.kind, column.kind)
        )
        if family != old_family:
            if has_same_settings:  # otherwise the [data] settings changed the type
                problems.append(f"{subject} has {family}, against {old_family}")
            continue
        drift = _measure_drift(old, (column, values), is_label=is_label)
        distances[column.name] = round(drift.distance, 3)
        if drift.description and normalize_column_name(column.name) not in ignored_keys:
            problems.append(f"{subject} {drift.description}")

    duplicate_rate = compute_duplicate_rate(export.dataset)
    if has_same_settings and duplicate_rate > profile.duplicate_rate + MAX_DUPLICATE_RATE_INCREASE:
        problems.append(
            f"{duplicate_rate:.1%} of the rows are duplicates, against {profile.duplicate_rate:.1%}"
        )
    return ExportReport(problems, distances)


def _resolve_ignored_columns(ignored_columns: Sequence[str], names: list[str]) -> set[str]:
    keys = set(map(normalize_column_name, names))
    for name in ignored_columns:
        if normalize_column_name(name) not in keys:
            raise make_unknown_name_error("column of --ignore-drift", name, names)
    return set(map(normalize_column_name, ignored_columns))


def _compare_column_sets(
    export: Export, profile: DataProfile, *, has_same_settings: bool
) -> Iterator[str]:
    metadata = export.dataset.metadata
    if profile.label and not metadata.label:
        yield f"the label {profile.label.name!r} is absent"
    schema = metadata.schema
    if schema is None:
        column_count = metadata.column_count
        if has_same_settings and column_count != profile.column_count:
            yield f"the export has {column_count:,} columns, against {profile.column_count:,}"
        return
    old_columns = index_by_name(profile.columns)
    new_names = {normalize_column_name(name): name for name in schema.names}
    reasons = {
        normalize_column_name(name): reason for name, reason in schema.dropped_columns.items()
    }
    header = set(map(normalize_column_name, schema.header))
    for key, column in old_columns.items():
        if key not in header:
            yield f"the column {column.name!r} is absent, but was an input"
        elif key not in new_names and has_same_settings:
            reason = reasons.get(key, "it is empty")
            yield f"the column {column.name!r} was an input, but now {reason}"
    for key, name in new_names.items():
        if key not in old_columns and has_same_settings:
            yield f"the column {name!r} is a new input, which every file to predict would need"


def _measure_drift(profile: ColumnProfile, item: ColumnValues, *, is_label: bool) -> Drift:
    column, values = item
    counter = DriftCounter(profile, column)
    counter.add_values(values)
    has_classes = is_label and column.is_categorical
    drift = counter.measure_drift(CLASS_THRESHOLDS if has_classes else INPUT_THRESHOLDS)
    if (
        column.kind != "date"
        or drift.description
        or not (profile.thresholds and counter.value_count)
    ):
        return drift
    # The last threshold is the maximum, which may be a sentinel such as 9999-12-31.
    first_day, *_, late_day, _ = profile.thresholds[:1] + profile.thresholds
    if counter.maximum < late_day - MAX_DATE_REGRESSION_FRACTION * (late_day - first_day):
        description = (
            f"ends on {_format_day(counter.maximum)}, but had dates from {_format_day(late_day)} on"
        )
        return drift._replace(description=description)
    return drift


def _format_day(day: float) -> str:
    return str(np.datetime64(int(day), "D"))
