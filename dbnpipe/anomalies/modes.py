"""Finding the separate modes of a numeric column, whose training values may contain anomalies."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dbnpipe.anomalies.variables import MAX_CENTRAL_DISTANCE, RobustScale
from dbnpipe.backend import Float64Array

# The density is estimated on intervals of equal frequency.
MAX_INTERVAL_COUNT = 100
MIN_ROWS_PER_INTERVAL = 3
MIN_INTERVALS_PER_MODE = 4
PEAK_SEARCH_INTERVALS = 15  # on each side of a gap
MIN_DENSITY_RATIO = 20  # of the peaks on both sides to a gap
MAX_GAP_FRACTION = 0.15  # of the rows; more are not anomalies

MODE_TAIL_FRACTION = 0.01  # on each side; the rest is within `MAX_CENTRAL_DISTANCE` scales
MIN_SCALE_PER_DISTANCE = 0.01  # to the nearest other mode

# In a column with few distinct values, each is a mode.
MAX_POINT_MODES = 10
MIN_MEAN_ROWS_PER_POINT_MODE = 20
POINT_SCALE_PER_DISTANCE = 1 / 8


def fit_modes(values: Float64Array, scale: RobustScale) -> list[RobustScale]:
    """Return the distribution of each mode of the observed `values`, or [] if there is only one.

    `scale` is the distribution of the whole column.
    """
    values = np.sort(values)
    distinct_values = np.unique(values)
    distances = np.diff(distinct_values)
    if len(distinct_values) <= min(MAX_POINT_MODES, len(values) / MIN_MEAN_ROWS_PER_POINT_MODE):
        inner_scales = np.maximum(POINT_SCALE_PER_DISTANCE * distances, scale.min_scale).tolist()
        lower_scales = [scale.lower_scale, *inner_scales]
        upper_scales = [*inner_scales, scale.upper_scale]
        centers = distinct_values.tolist()
        return list(map(RobustScale, centers, lower_scales, upper_scales, strict=True))

    resolution = max(float(np.median(distances)), scale.min_scale)
    parts = _split_at_gaps(values, resolution)
    if len(parts) < 2 or sum(map(len, parts)) < (1 - MAX_GAP_FRACTION) * len(values):
        return []
    modes = [RobustScale.fit(part, None, is_date=False) for part in parts]
    separations = np.diff([-np.inf, *(mode.center for mode in modes), np.inf])
    for index, (mode, part) in enumerate(zip(modes, parts, strict=True)):
        min_scale = max(resolution, MIN_SCALE_PER_DISTANCE * separations[index : index + 2].min())
        tails = np.quantile(part, [MODE_TAIL_FRACTION, 1 - MODE_TAIL_FRACTION])
        lower, upper = np.abs(tails - mode.center) / MAX_CENTRAL_DISTANCE
        mode.lower_scale = float(max(mode.lower_scale, lower, min_scale))
        mode.upper_scale = float(max(mode.upper_scale, upper, min_scale))
    return modes


def _split_at_gaps(values: Float64Array, resolution: float) -> list[Float64Array]:
    """Return the runs of the sorted `values` between intervals of low density.

    Equal values are spread over `resolution`, so that rounding creates no gaps.
    """
    interval_count = min(MAX_INTERVAL_COUNT, len(values) // MIN_ROWS_PER_INTERVAL)
    if interval_count <= 2 * MIN_INTERVALS_PER_MODE:
        return [values]
    indices = np.linspace(0, len(values) - 1, interval_count + 1).round().astype(np.intp)
    starts, stops = (values.searchsorted(values[indices], side) for side in ("left", "right"))
    edges = np.sort(values[indices] + resolution * (indices + 0.5 - starts) / (stops - starts))
    widths = np.diff(edges)

    mean_widths = sliding_window_view(widths, MIN_INTERVALS_PER_MODE).mean(axis=1)
    padded_widths = np.pad(mean_widths, PEAK_SEARCH_INTERVALS, constant_values=np.inf)
    window_count = PEAK_SEARCH_INTERVALS - MIN_INTERVALS_PER_MODE + 1
    peak_widths = sliding_window_view(padded_widths, window_count).min(axis=1)
    lower_peak_widths = peak_widths[:interval_count]
    upper_peak_widths = peak_widths[-interval_count:]
    is_gap = widths > MIN_DENSITY_RATIO * np.maximum(lower_peak_widths, upper_peak_widths)

    runs = np.flatnonzero(np.diff(~is_gap, prepend=False, append=False)).reshape(-1, 2)
    return [
        values[indices[start] : indices[stop] + 1]
        for start, stop in runs
        if stop - start >= MIN_INTERVALS_PER_MODE
    ]
