"""The graph of an `EmbeddingEncoder`."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from dbnpipe.export.graph import Tensor, make_unsupported_error, merge_columns
from dbnpipe.export.preprocessing import limit_values
from dbnpipe.preprocessing.calendar_fields import EPOCH_WEEKDAY, HOUR_TOLERANCE, MAX_DAYS
from dbnpipe.preprocessing.embedding_encoder import (
    RESERVED_CODE_COUNT,
    SOFT_CLIP_LIMIT,
    CategoryFeature,
    EmbeddingEncoder,
    NumberFeature,
)
from dbnpipe.preprocessing.scaler import Scaler

DAYS_PER_ERA = 146_097  # 400 Gregorian years
EPOCH_DAY_OF_ERA = 719_468  # from 0000-03-01 to 1970-01-01


def encode_embedding_inputs(raw: Tensor, encoder: EmbeddingEncoder, scaler: Scaler) -> Tensor:
    """Add `EmbeddingEncoder.transform`, with one set of nodes for all inputs of a kind."""
    input_indices = count()
    numbers: dict[str, dict[int, NumberFeature]] = {}  # by kind, and then by input index
    categories: dict[str, dict[int, CategoryFeature]] = {}
    for feature in encoder.features:
        if isinstance(feature, CategoryFeature):
            categories.setdefault(feature.field, {})[next(input_indices)] = feature
            continue
        has_input = {
            "linear": feature.scale,
            "spline": feature.knot_count,
            "indicator": feature.has_indicator,
        }
        for kind in filter(has_input.get, has_input):
            numbers.setdefault(kind, {})[next(input_indices)] = feature

    parts = [
        (list(features), _encode_numbers(limit_values(raw, scaler), kind, [*features.values()]))
        for kind, features in numbers.items()
    ]
    parts += [
        (list(features), _encode_codes(raw, field, [*features.values()]))
        for field, features in categories.items()
    ]
    return merge_columns([(indices, values.cast(np.float32)) for indices, values in parts])


def _encode_numbers(limited: Tensor, kind: str, features: Sequence[NumberFeature]) -> Tensor:
    values = limited.take([feature.column for feature in features])
    if kind == "indicator":
        return values.is_nan()
    medians = [feature.median for feature in features]
    values = values.replace_where(values.is_nan(), medians)
    if kind == "spline":
        return _interpolate_positions(values, features)
    values = (values - medians) / [feature.scale for feature in features]
    return values / (values * values / SOFT_CLIP_LIMIT**2 + 1).apply("Sqrt")


def _interpolate_positions(values: Tensor, features: Sequence[NumberFeature]) -> Tensor:
    """Add `np.interp` for each column, by binary search in its padded breakpoints."""
    step_count = max((len(feature.breakpoints) - 1).bit_length() for feature in features)
    shape = (len(features), 2**step_count)
    breakpoints, positions, slopes = np.full(shape, np.inf), np.zeros(shape), np.zeros(shape)
    for row, feature in enumerate(features):
        size = len(feature.breakpoints)
        breakpoints[row, :size] = feature.breakpoints
        positions[row, :size] = feature.positions
        slopes[row, : size - 1] = np.diff(feature.positions) / np.diff(feature.breakpoints)

    graph = values.graph
    breakpoint_table, position_table, slope_table = (
        graph.to_tensor(table.ravel(), np.float64) for table in (breakpoints, positions, slopes)
    )
    values = values.clip(breakpoints[:, 0], [feature.breakpoints[-1] for feature in features])
    indices = graph.to_tensor(np.arange(len(features))[None] * shape[1], np.int64)
    for exponent in reversed(range(step_count)):
        candidates = indices + 2**exponent
        is_below = values < breakpoint_table.take(candidates, axis=0)
        indices = candidates.replace_where(is_below, indices)
    distances = values - breakpoint_table.take(indices, axis=0)
    return position_table.take(indices, axis=0) + distances * slope_table.take(indices, axis=0)


def _encode_codes(raw: Tensor, field: str, features: Sequence[CategoryFeature]) -> Tensor:
    values = raw.take([feature.column for feature in features])
    if field == "category":
        return (values + RESERVED_CODE_COUNT).replace_where(values.is_nan(), 0)
    return _compute_calendar_field(values, field).replace_where(values.is_nan(), -1)


def _compute_calendar_field(days: Tensor, field: str) -> Tensor:
    hours = (days.clip(-MAX_DAYS, MAX_DAYS) * 24 + HOUR_TOLERANCE).apply("Floor")
    if field == "hour":
        return hours % 24
    if field == "weekday":
        return (hours // 24 + EPOCH_WEEKDAY) % 7
    if field != "month":
        raise make_unsupported_error(f"the calendar field {field!r}")
    # Howard Hinnant's `civil_from_days`, in which a year starts in March.
    day = (hours // 24 + EPOCH_DAY_OF_ERA) % DAYS_PER_ERA
    year = (day - day // 1460 + day // 36_524 - day // (DAYS_PER_ERA - 1)) // 365
    day_of_year = day - (year * 365 + year // 4 - year // 100)
    return ((day_of_year * 5 + 2) // 153 + 2) % 12
