"""The interface of a column type, and the type of columns that are not inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dbnpipe.backend import Float64Array
from dbnpipe.tables.cells import to_category_text
from dbnpipe.tables.conventions import Conventions
from dbnpipe.tables.formatting import format_cells
from dbnpipe.tables.missing_values import list_missing_tokens
from dbnpipe.tables.schema import Column


class Codec(ABC):
    """Converts the cells of one column to float64 values, and back.

    Parameters
    ----------
    column : Column
    extra_missing_tokens : sequence of str
        Those of `data.missing`.
    is_training : bool
        Whether `encode` may update `column`: add categories, or widen its kind.
    """

    reads_text = False  # True if a reader must not parse the cells, which turns "007" into 7

    def __init__(
        self, column: Column, extra_missing_tokens: Sequence[str], *, is_training: bool
    ) -> None:
        self.column = column
        self.extra_missing_tokens = extra_missing_tokens
        self.missing_tokens = list_missing_tokens(extra_missing_tokens, column.literal_tokens)
        self.is_training = is_training

    @abstractmethod
    def encode(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        """Convert numeric, temporal or string `cells`, or raise an `InvalidCellError`."""

    @abstractmethod
    def decode(self, values: NDArray[Any]) -> pa.Array:
        """Convert encoded `values` to cells of the column's own type. NaN becomes null."""

    def decode_to_text(
        self, values: NDArray[Any], examples: pa.Array, conventions: Conventions
    ) -> pa.Array:
        """Convert encoded `values` to strings, spelled like the known cells `examples`."""
        return format_cells(self.decode(values))


class TextCodec(Codec):
    """An identifier, a group or free text. Its encoding only shows which cells are missing."""

    reads_text = True

    def normalize_cells(self, cells: pa.Array) -> pa.Array:
        """Return strings that are equal for equal values, with null for a missing one."""
        return to_category_text(cells, self.missing_tokens)

    def encode(self, cells: pa.Array, conventions: Conventions) -> Float64Array:
        return np.where(self.normalize_cells(cells).is_valid(), 0, np.nan)

    def decode(self, values: NDArray[Any]) -> pa.Array:
        return pa.nulls(len(values), pa.string())
