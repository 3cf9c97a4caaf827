"""The column types date, time and duration."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array
from dbnpipe.tables.cells import raise_on_first_invalid, to_category_text, to_trimmed_text
from dbnpipe.tables.codecs.base import Codec
from dbnpipe.tables.conventions import Conventions
from dbnpipe.tables.dates import (
    SECONDS_PER_DAY,
    SERIAL_NUMBER_OF_EPOCH,
    convert_temporal_to_days,
    match_serial_numbers,
    match_times,
    parse_dates,
    parse_durations,
    parse_serial_numbers,
)
from dbnpipe.tables.formatting import (
    DATE_FORMATS,
    TIME_FORMATS,
    format_cells,
    format_durations,
    format_like_examples,
    to_seconds,
    to_timestamps,
)


class DateCodec(Codec):
    """A date, with or without a time of day. A time with a zone is decoded in UTC."""

    formats = DATE_FORMATS

    def encode(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        if pa.types.is_temporal(cells.type):
            days = convert_temporal_to_days(cells)
        else:
            days = self._parse_text(to_category_text(cells, self.missing_tokens), conventions)
        if self.is_training and self.column.value_type == "date32":
            self.column.value_type = "timestamp[s]" if (np.floor(days) < days).any() else "date32"
        return days

    def decode(self, values: NDArray[Any]) -> pa.Array:
        if self.column.value_type == "string":  # the schema was migrated from an older format
            timestamps = (values * (1000.0 * SECONDS_PER_DAY)).round().astype("M8[ms]")
            return pa.array(np.datetime_as_string(timestamps, "auto"), mask=np.isnan(values))
        if self.column.value_type == "date32":
            return to_timestamps(values.round()).cast(pa.date32())
        return to_timestamps(values)

    def decode_to_text(
        self, values: NDArray[Any], examples: pa.Array, conventions: Conventions
    ) -> pa.Array:
        text = to_category_text(examples, [])
        if len(text) and not match_serial_numbers(text).false_count:
            return format_cells(pa.array(values + SERIAL_NUMBER_OF_EPOCH, from_pandas=True))
        example_days = self.encode(text, conventions)
        formatted = format_like_examples(values, self.formats, text.to_pylist(), example_days)
        return format_cells(self.decode(values)) if formatted is None else formatted

    def _parse_text(self, text: pa.Array, conventions: Conventions) -> Float64Array:
        serial_days = parse_serial_numbers(text)
        is_serial = ~np.isnan(serial_days)
        if is_serial.any():
            conventions.table.warn_once(
                f"{conventions.table.name}, column {self.column.name!r}: reading five-digit "
                "numbers as spreadsheet dates, where 45292 is 2024-01-01."
            )
            text = pc.if_else(is_serial, None, text)
        return np.where(is_serial, serial_days, parse_dates(text, conventions.resolve_day_first))


class TimeCodec(DateCodec):
    """A time of day."""

    formats = TIME_FORMATS

    def encode(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        if pa.types.is_time(cells.type) or pa.types.is_duration(cells.type):
            return convert_temporal_to_days(cells)
        text = to_trimmed_text(cells, self.missing_tokens)
        raise_on_first_invalid(pc.invert(match_times(text)), "is not a time of day")
        return parse_dates(text, conventions.resolve_day_first)

    def decode(self, values: NDArray[Any]) -> pa.Array:
        return to_timestamps(values).cast(pa.time32("s"))


class DurationCodec(Codec):
    """A length of time."""

    reads_text = True  # as a time of day, 12:30 would be hours and minutes

    def encode(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        if pa.types.is_duration(cells.type) or pa.types.is_time(cells.type):
            return convert_temporal_to_days(cells)
        return parse_durations(to_trimmed_text(cells, self.missing_tokens))

    def decode(self, values: NDArray[Any]) -> pa.Array:
        return to_seconds(values).cast(pa.duration("s"))

    def decode_to_text(
        self, values: NDArray[Any], examples: pa.Array, conventions: Conventions
    ) -> pa.Array:
        has_two_fields = pc.equal(pc.count_substring(format_cells(examples), ":"), 1)
        days = convert_temporal_to_days(self.decode(values))
        return format_durations(days, with_hours=not pc.all(has_two_fields).as_py())
