"""Converting typed cells to text that the parsers read back."""

import re
from collections.abc import Iterable
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.backend import Float64Array
from dbnpipe.tables.dates import SECONDS_PER_DAY, convert_temporal_to_days

_DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y")
_TIME_FORMATS = (" %H:%M:%S", "T%H:%M:%S", " %H:%M", "")
DATE_FORMATS = tuple(map("".join, product(_DATE_FORMATS, _TIME_FORMATS)))
TIME_FORMATS = ("%H:%M:%S", "%H:%M")
_ZONE_SUFFIX = re.compile(r":\d\d(\.\d+)? ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$")


def format_cells(cells: pa.Array) -> pa.Array:
    """Convert a column of any Arrow type to strings. Null stays null."""
    if pa.types.is_dictionary(cells.type):
        return format_cells(cells.dictionary).take(cells.indices)
    if pa.types.is_duration(cells.type):
        return format_durations(convert_temporal_to_days(cells))
    try:
        text = cells.cast(pa.string())
    except pa.ArrowException:  # lists, structs, unions, or bytes that are not UTF-8
        return format_objects(map(convert_to_python, cells))
    if pa.types.is_temporal(cells.type):
        return pc.replace_substring_regex(text, r"\.0+([-+Z]|$)", r"\1")
    return text


def format_objects(values: Iterable[object]) -> pa.Array:
    """Apply `str` to each value but None."""
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def convert_to_python(cell: pa.Scalar) -> object:
    try:
        return cell.as_py()
    except OverflowError, ValueError:  # it contains a date outside the years 1-9999
        return pa.repeat(cell, 1).to_string(skip_new_lines=True)


def format_durations(days: Float64Array, *, with_hours: bool = True) -> pa.Array:
    """Format days as "26:30:00", or without hours as "1590:00". NaN becomes null."""

    def format_duration(seconds: float) -> str:
        minutes, remaining_seconds = divmod(round(abs(seconds), 6), 60)
        fields = "{:.0f}:{:02.0f}".format(*divmod(minutes, 60)) if with_hours else f"{minutes:.0f}"
        seconds_text = f"{remaining_seconds:09.6f}".rstrip("0").removesuffix(".")
        return f"{'-' if seconds < 0 else ''}{fields}:{seconds_text}"

    all_seconds = (days * SECONDS_PER_DAY).tolist()
    return pa.array(
        [None if np.isnan(seconds) else format_duration(seconds) for seconds in all_seconds],
        pa.string(),
    )


def format_like_examples(
    days: Float64Array, formats: tuple[str, ...], examples: list[str], example_days: Float64Array
) -> pa.Array | None:
    """Format `days` with the one of `formats` that reproduces most `examples`, if any does.

    Parameters
    ----------
    days : ndarray of shape (row_count,)
    formats : tuple of str
        Formats for `strftime`.
    examples : list of str
    example_days : ndarray of shape (len(examples),)
        The values of `examples`.
    """
    if any(map(_ZONE_SUFFIX.search, examples)):
        utc_format = "%Y-%m-%dT%H:%M:%SZ" if formats == DATE_FORMATS else "%H:%M:%SZ"
        return pc.strftime(to_timestamps(days), utc_format)
    timestamps = to_timestamps(example_days)
    match_counts = [
        pc.equal(pc.strftime(timestamps, candidate), pa.array(examples, pa.string())).true_count
        for candidate in formats
    ]
    if not any(match_counts):
        return None
    return pc.strftime(to_timestamps(days), formats[int(np.argmax(match_counts))])


def to_seconds(days: Float64Array) -> pa.Array:
    """Round days to int64 seconds. NaN becomes null."""
    return pa.array((days * SECONDS_PER_DAY).round(), from_pandas=True).cast(pa.int64(), safe=False)


def to_timestamps(days: Float64Array) -> pa.Array:
    return to_seconds(days).cast(pa.timestamp("s"))
