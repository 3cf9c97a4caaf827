"""Parsing dates, times and durations as days. Dates count from 1970-01-01 UTC."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.backend import BoolArray, Float64Array
from dbnpipe.tables.cells import raise_on_first_invalid

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTH_NUMBERS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, 9)  # sep, sept, september
}

# Regular expressions for lowercase text
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<meridiem>[ap]m)?"
    r" ?(?:z|utc|gmt|(?P<zone_sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
_AMBIGUOUS_DATE = rf"(?P<day>\d\d?)(?P<separator>[-/.])(?P<month>\d\d?)[-/.]{_YEAR}"
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",  # 2024-01-31
    _AMBIGUOUS_DATE,  # 31/01/2024 or 01/31/2024
    rf"{_DAY}\.?[- /]?{_MONTH}[-,/ ]*{_YEAR}",  # 31 jan 2024
    rf"{_MONTH}[- /]{_DAY}[-,/ ]+{_YEAR}",  # jan 31, 2024
    rf"{_MONTH}[- ](?P<year>\d{{4}})",  # jan 2024
    r"(?P<year>[12]\d{3})[-/](?P<month>0[1-9]|1[0-2])",  # 2024-01
)
_PATTERNS = [*(rf"^{_WEEKDAY}{date}(?:(?:t|,? +){_TIME})?$" for date in _DATES), f"^{_TIME}$"]
_COMPACT_DATE = r"^(?P<year>(?:19|20)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>[0-2]\d|3[01])$"
_COMPACT_PATTERN = f"{_COMPACT_DATE.removesuffix('$')}(?:t{_TIME})?$"
# As Python, pandas and spreadsheets write them. Two fields are minutes and seconds.
_DURATION = (
    r"^(?:(?P<days>-?\d{1,9}) days?,? ?\+?)?(?:(?P<sign>-?)(?:(?P<hours>\d{1,9}):)?"
    r"(?P<minutes>\d{1,9}):(?P<seconds>[0-5]\d(?:\.\d+)?))?$"
)
_VERSION_NUMBER = r"^(\d\.\d+|\d+\.\d)\.\d\d$"  # 1.2.10

_SERIAL_NUMBER = r"^[1-7]\d{4}(\.\d+)?$"  # 1927 to 2119
SERIAL_NUMBER_OF_EPOCH = 25569

SECONDS_PER_DAY = 86400
_TICKS_PER_DAY = {"s": 86400, "ms": 86400e3, "us": 86400e6, "ns": 86400e9}


def parse_dates(text: pa.Array, get_day_first: Callable[[], bool | None]) -> Float64Array:
    """Parse strings as days since 1970-01-01 UTC. Null becomes NaN.

    Parameters
    ----------
    text : pyarrow.StringArray
        Dates, times or both. The format may differ between cells.
    get_day_first : callable
        Returns whether 01/02/2024 starts with the day, or None if that is unknown. It may scan
        the whole file, so it is called only if such a date occurs.

    Raises
    ------
    InvalidCellError
        If a string is not a date, or the order of its day and month is unknown.
    """
    days = np.full(len(text), np.nan)
    lowercase_text = pc.utf8_lower(text)
    for pattern in (*_PATTERNS, _COMPACT_PATTERN):
        if np.isnan(days).sum() == text.null_count:
            break
        matches = pc.extract_regex(lowercase_text, pattern)
        groups = dict(zip(matches.type.names, matches.flatten(), strict=True))
        if "separator" in groups and matches.null_count < len(matches):
            groups = _resolve_day_and_month(groups, get_day_first())
        is_match = matches.is_valid().to_numpy(zero_copy_only=False)
        days[is_match] = _compute_days({name: group.drop_null() for name, group in groups.items()})
    raise_on_first_invalid(pc.and_(text.is_valid(), pa.array(np.isnan(days))), "is not a date")
    return days


def parse_durations(text: pa.Array) -> Float64Array:
    """Parse strings such as "26:30:00" and "1 day, 2:30:00" as days. Null becomes NaN.

    Raises
    ------
    InvalidCellError
        If a string is not a duration.
    """
    matches = pc.extract_regex(text, _DURATION)
    raise_on_first_invalid(pc.and_not(text.is_valid(), matches.is_valid()), "is not a duration")
    days, sign, hours, minutes, seconds = matches.flatten()
    second_count = 60 * (60 * _parse_group(hours) + _parse_group(minutes)) + _parse_group(seconds)
    second_count *= np.where(_is_equal(sign.fill_null(""), "-"), -1, 1)
    return (SECONDS_PER_DAY * _parse_group(days) + second_count) / SECONDS_PER_DAY


def parse_serial_numbers(text: pa.Array) -> Float64Array:
    """Parse a spreadsheet's day numbers, such as 45322, as days since 1970. Other text is NaN."""
    serial_numbers = pc.if_else(match_serial_numbers(text), text, None)
    return _parse_group(serial_numbers) - SERIAL_NUMBER_OF_EPOCH


def convert_temporal_to_days(cells: pa.Array) -> Float64Array:
    """Convert an Arrow date, time, timestamp or duration column to days."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    ticks = cells.view(pa.int32() if cells.type.bit_width == 32 else pa.int64())
    return ticks.to_numpy(zero_copy_only=False) / _TICKS_PER_DAY[cells.type.unit]


def match_dates(text: pa.Array) -> pa.Array:
    """Return a mask of the strings that have a date format and are not version numbers."""
    any_pattern = re.sub(r"\?P<\w+>", "", "|".join(_PATTERNS))  # group names must be unique
    is_version = pc.match_substring_regex(text, _VERSION_NUMBER)
    return pc.and_not(pc.match_substring_regex(pc.utf8_lower(text), any_pattern), is_version)


def match_times(text: pa.Array) -> pa.Array:
    """Return a mask of the strings that are a time of day."""
    is_time = pc.match_substring_regex(pc.utf8_lower(text), f"^{_TIME}$")
    return pc.and_(is_time, pc.match_substring_regex(text, r"^(([01]?\d|2[0-3]):|24:00)"))


def match_durations(text: pa.Array) -> pa.Array:
    """Return a mask of the non-empty strings that `parse_durations` accepts."""
    return pc.match_substring_regex(text, _DURATION)


def match_compact_dates(text: pa.Array) -> pa.Array:
    """Return a mask of the strings such as 20240131."""
    return pc.match_substring_regex(text, _COMPACT_DATE)


def match_serial_numbers(text: pa.Array) -> pa.Array:
    """Return a mask of the strings that `parse_serial_numbers` accepts."""
    return pc.match_substring_regex(text, _SERIAL_NUMBER)


def detect_day_first(text: pa.Array) -> bool | None:
    """Return whether dates like 31/01/2024 start with the day, or None without evidence."""
    matches = pc.extract_regex(text, rf"^{_AMBIGUOUS_DATE}\b").drop_null()
    first_field, separator, second_field, _ = matches.flatten()
    day_first_count = int((_parse_group(first_field) > 12).sum())
    month_first_count = int((_parse_group(second_field) > 12).sum())
    if day_first_count != month_first_count:
        return day_first_count > month_first_count
    return True if pc.equal(separator, ".").true_count else None  # 01.02.2024 is European


def _resolve_day_and_month(
    groups: dict[str, pa.Array], day_first: bool | None
) -> dict[str, pa.Array]:
    """Return the groups of `_AMBIGUOUS_DATE`, with day and month swapped unless `day_first`."""
    if day_first is None:
        difference = np.abs(_parse_group(groups["day"]) - _parse_group(groups["month"]))
        raise_on_first_invalid(
            pa.array(difference > 0),
            "is ambiguous: it may start with the day or the month",
            hint="set data.dates to day-first or month-first",
        )
    if day_first:
        return groups
    return groups | {"day": groups["month"], "month": groups["day"]}


def _parse_group(group: pa.Array) -> Float64Array:
    """Parse a numeric regex group. An optional group that did not match is 0."""
    digits = pc.if_else(pc.equal(group, ""), "0", group)
    return digits.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _is_equal(group: pa.Array, value: str) -> BoolArray:
    return pc.equal(group, value).to_numpy(zero_copy_only=False)


def _compute_days(groups: dict[str, pa.Array]) -> Float64Array:
    """Combine regex groups into days, with NaN for a date or time that does not exist."""
    hour = _parse_group(groups["hour"])
    minute = _parse_group(groups["minute"])
    second = _parse_group(groups["second"])
    is_valid = (hour <= 24) & (minute < 60) & (second < 61)

    is_24_hour_clock = _is_equal(groups["meridiem"], "")
    hour = np.where(is_24_hour_clock, hour, hour % 12 + 12 * _is_equal(groups["meridiem"], "pm"))
    zone_minutes = 60 * _parse_group(groups["zone_hour"]) + _parse_group(groups["zone_minute"])
    zone_minutes *= np.where(_is_equal(groups["zone_sign"], "-"), -1, 1)
    seconds = 60 * (60 * hour + minute - zone_minutes) + second

    if "year" in groups:
        year = _parse_group(groups["year"])
        year = year + (year < 69) * 100 + (year < 100) * 1900  # POSIX: 69 is 1969, 68 is 2068
        month = _parse_month(groups["month"])
        day = _parse_group(groups["day"]) if "day" in groups else 1
        epoch_months = (12 * (year - 1970) + month - 1).astype(int)
        month_bounds = np.array([epoch_months, epoch_months + 1], "M8[M]")
        month_start, month_end = month_bounds.astype("M8[D]").astype(int)
        is_valid &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= month_end - month_start)
        seconds += SECONDS_PER_DAY * (month_start + day - 1)
    return np.where(is_valid, seconds / SECONDS_PER_DAY, np.nan)


def _parse_month(group: pa.Array) -> Float64Array:
    """Parse month names or numbers."""
    name_indices = pc.index_in(group, pa.array(_MONTH_NUMBERS))
    numbers_from_names = pa.array(map(str, _MONTH_NUMBERS.values())).take(name_indices)
    return _parse_group(pc.coalesce(numbers_from_names, group))
