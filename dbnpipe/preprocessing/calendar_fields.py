"""The half hour, the hour, the weekday, the day and the month of dates, in UTC."""

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array

CALENDAR_SIZES = {"hour": 24, "weekday": 7, "month": 12}
EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday
HOUR_TOLERANCE = 1e-6  # a whole hour, in days, may have been rounded down
MAX_DAYS = 1e9


def compute_calendar_field(days: Float64Array, field: str) -> NDArray[np.int64]:
    """Return the zero-based `field` of `days` since 1970. NaN gives an arbitrary value."""
    hours = np.nan_to_num(days).clip(-MAX_DAYS, MAX_DAYS) * 24 + HOUR_TOLERANCE
    if field == "half_hour":
        return np.floor(2 * hours).astype(np.int64) % 48
    whole_days, hour = np.divmod(np.floor(hours).astype(np.int64), 24)
    if field == "hour":
        return hour
    if field == "weekday":
        return (whole_days + EPOCH_WEEKDAY) % 7
    dates = whole_days.astype("M8[D]")
    months = dates.astype("M8[M]")
    return (dates - months).astype(np.int64) if field == "day" else months.astype(np.int64) % 12
