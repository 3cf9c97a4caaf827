"""The decimal mark and the date order that apply to the cells of one table."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.tables.cells import raise_on_first_invalid
from dbnpipe.tables.numbers import match_numbers_containing
from dbnpipe.tables.table_reader import TableReader


class Conventions:
    """Resolves ambiguous cells from the rest of `table`, and then from `all_tables`.

    Attributes
    ----------
    table : TableReader
    day_first : bool or None
        The training data's date order until `resolve_day_first` finds one.
    """

    def __init__(
        self, table: TableReader, all_tables: Sequence[TableReader], day_first: bool | None
    ) -> None:
        self.table = table
        self.day_first = day_first
        self._candidates = (table, *all_tables)

    def resolve_decimal_mark(self, text: pa.Array) -> str:
        """Return the mark with which to parse `text`, or raise InvalidCellError if it matters."""
        if not pc.match_substring_regex(text, "[.,\N{FULLWIDTH FULL STOP}]").true_count:
            return "."  # irrelevant for integers, so skip the scan that detects it
        for candidate in self._candidates:
            if candidate.decimal_mark:
                return candidate.decimal_mark
        raise_on_first_invalid(
            match_numbers_containing(text, self.table.ambiguous_marks),
            "is ambiguous: it may contain a decimal mark or a thousands separator",
            hint="set data.decimal to point or comma",
        )
        return "."

    def resolve_day_first(self) -> bool | None:
        """Return whether 01/02/2024 starts with the day, or None if that is unknown."""
        orders = (candidate.day_first for candidate in self._candidates)
        self.day_first = next((order for order in orders if order is not None), self.day_first)
        return self.day_first
