"""The column types number and integer."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array
from dbnpipe.tables.cells import (
    InvalidCellError,
    cast_to_numbers,
    is_numeric,
    is_text,
    to_trimmed_text,
)
from dbnpipe.tables.codecs.base import Codec
from dbnpipe.tables.conventions import Conventions
from dbnpipe.tables.dates import convert_temporal_to_days, match_dates
from dbnpipe.tables.missing_values import list_missing_numbers
from dbnpipe.tables.numbers import check_single_currency, parse_numbers

_DATE_REASON = "is a date, but the model was trained on numbers in this column"
_DATE_HINT = "if those were spreadsheet dates, train it again with the type date in data.types"


class NumberCodec(Codec):
    """A measurement."""

    _currency_symbol: str | None = None

    def encode(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        if pa.types.is_duration(cells.type):
            return convert_temporal_to_days(cells)
        if is_numeric(cells):
            values = cells.to_numpy(zero_copy_only=False)
        else:
            values = self._parse_text(cells, conventions)
        if self._missing_numbers:
            return np.where(np.isin(values, self._missing_numbers), np.nan, values)
        return values

    def decode(self, values: NDArray[Any]) -> pa.Array:
        return pa.array(values, from_pandas=True)

    def decode_to_text(
        self, values: NDArray[Any], examples: pa.Array, conventions: Conventions
    ) -> pa.Array:
        text = super().decode_to_text(values, examples, conventions)
        if pc.match_substring(text, ".").true_count and conventions.table.decimal_mark == ",":
            return pc.replace_substring(text, ".", ",")
        return text

    @cached_property
    def _missing_numbers(self) -> list[float]:
        return list_missing_numbers(self.extra_missing_tokens)

    def _parse_text(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        if is_text(cells) and conventions.table.known_decimal_mark == ".":
            # The usual case is plain numbers among tokens, which needs no trimming or patterns.
            is_missing = pc.is_in(cells, pa.array(self.missing_tokens))
            with suppress(pa.ArrowInvalid):
                numbers = cast_to_numbers(pc.if_else(is_missing, None, cells))
                return numbers.to_numpy(zero_copy_only=False)
        text = to_trimmed_text(cells, self.missing_tokens)
        try:
            values = parse_numbers(text, conventions.resolve_decimal_mark(text))
        except InvalidCellError as error:
            if not self.is_training and match_dates(text.slice(error.row_index, 1)).true_count:
                raise InvalidCellError(error.row_index, _DATE_REASON, _DATE_HINT) from None
            raise
        self._currency_symbol = check_single_currency(text, self._currency_symbol)
        return values


class IntegerCodec(NumberCodec):
    """A count. In training, a fraction anywhere in the column makes it a number."""

    def encode(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        values = super().encode(cells, conventions)
        may_have_fractions = self.is_training and not pa.types.is_integer(cells.type)
        if may_have_fractions and (np.floor(values) < values).any():
            self.column.kind = "number"
        return values

    def decode(self, values: NDArray[Any]) -> pa.Array:
        if (np.abs(values) >= 2**63).any():
            return super().decode(values)
        return super().decode(values.round()).cast(pa.int64(), safe=False)
