"""The base class of the readers for CSV, Excel, Parquet and data frames."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe import limits
from dbnpipe.backend import IndexArray
from dbnpipe.errors import InputError, logger, make_unknown_name_error
from dbnpipe.settings import DataSettings
from dbnpipe.tables.cells import is_text
from dbnpipe.tables.dates import detect_day_first
from dbnpipe.tables.numbers import detect_decimal_mark
from dbnpipe.tables.schema import make_positional_name, normalize_column_name, normalize_text

CELLS_PER_BATCH = 2**20
MIN_ROWS_PER_BATCH = 256
ROWS_PER_SAMPLE_RUN = 64  # consecutive rows reveal counters and groups


class ColumnBatch(NamedTuple):
    """Consecutive rows of a table, as numeric, temporal or string columns.

    A column's Arrow type may differ between batches.

    Attributes
    ----------
    columns : list of pyarrow.Array
    locate_row : callable
        Maps a row index to text such as "sales.csv, line 7".
    source_table : pyarrow.Table or None
        The same rows with their names and types as in the source, from `iterate_source_batches`.
        It starts with the columns of `columns`.
    """

    columns: list[pa.Array]
    locate_row: Callable[[int], str]
    source_table: pa.Table | None = None

    @property
    def row_count(self) -> int:
        return len(self.columns[0])

    def select_rows(self, indices: IndexArray) -> ColumnBatch:
        return ColumnBatch(
            [cells.take(indices) for cells in self.columns],
            lambda row_index: self.locate_row(int(indices[row_index])),
            None if self.source_table is None else self.source_table.take(indices),
        )


class TableReader(ABC):
    """A table that can be read repeatedly, in batches.

    Parameters
    ----------
    name : str
        The name of the table in messages.
    header : sequence of str
        The column names as in the source, with "" for an unnamed column.
    settings : DataSettings

    Attributes
    ----------
    header : list of str
        The normalized column names. Unnamed columns are "column1", "column2" and so on, and
        two columns named "a" are "a_1" and "a_2".
    source_header : list of str
        The names as in the source, or `header` if the source has none.
    unnamed_columns : set of str
        The generated names in `header`.
    duplicate_names : dict of str to list of str
        The suffixed names in `header` for each name that the source repeats.
    ambiguous_marks : str
        The characters that may be a decimal mark or a thousands separator. By default 1,234 is
        ambiguous, but 1.234 is not, because most programs write fractions that way.
    has_types : bool
        False if every cell of the source is text.
    null_spelling : str
        The text of the source that a null cell stands for.
    is_na_literal : bool
        Whether the string "NA" is a value, because the source writes a missing one differently.
    index_name : str or None
        The column that the format marks as the row index, such as a restored pandas index.
    """

    ambiguous_marks = ","
    has_types = True
    null_spelling = ""
    is_na_literal = False
    index_name: str | None = None

    def __init__(self, name: str, header: Sequence[str], settings: DataSettings) -> None:
        limits.check_limit(limits.MAX_TABLE_COLUMNS, len(header), "columns", name)
        self.name = name
        self.settings = settings
        self._logged_warnings: set[str] = set()
        self.set_header(header)

    def set_header(self, header: Sequence[str]) -> None:
        """Name the columns. `header` has one name per column, or "" for an unnamed one."""
        source_names = list(map(normalize_text, header))
        names = [name or make_positional_name(index) for index, name in enumerate(source_names)]
        self.header, self.duplicate_names = _suffix_duplicates(names)
        self.source_header = list(header) if any(source_names) else self.header
        self.unnamed_columns = {
            name
            for name, source_name in zip(self.header, source_names, strict=True)
            if not source_name
        }
        keys = list(map(normalize_column_name, self.header))
        self._key_counts = Counter(keys)
        self._index_by_key = {key: index for index, key in enumerate(keys)}
        self._index_by_name = {name: index for index, name in enumerate(self.header)}
        self._duplicates_by_key = {
            normalize_column_name(name): copies for name, copies in self.duplicate_names.items()
        }

    @abstractmethod
    def iterate_batches(self, text_columns: Collection[int] = ()) -> Iterator[ColumnBatch]:
        """Yield all rows in order.

        In a format without types, the columns at the indices `text_columns` remain strings.
        """

    @abstractmethod
    def iterate_source_batches(self) -> Iterator[ColumnBatch]:
        """Yield all rows with their `source_table`, whose schema is the same in all batches."""

    @abstractmethod
    def iterate_sample_batches(self, step: int) -> Iterator[ColumnBatch]:
        """Yield about 1 / `step` of the rows, in runs from all parts of the table.

        In a format without types, all cells are strings.
        """

    @abstractmethod
    def estimate_row_count(self) -> int: ...

    def get_declared_type(self, index: int) -> pa.DataType | None:
        """Return the type that the source gives the column at `index`, if it gives any."""
        return None

    def get_declared_levels(self, index: int) -> tuple[str, ...]:
        """Return the categories that the source lists for the column at `index`."""
        return ()

    def warn_once(self, message: str) -> None:
        """Log `message`, unless an earlier pass over the rows has logged it."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning(message)

    def _find_key(self, name: str) -> str:
        """Return the key under which to look up `name`: "unit price" also finds "unit_price"."""
        key = normalize_column_name(name)
        if key in self._index_by_key:
            return key
        candidates = (key.replace(" ", "_"), key.replace("_", " "))
        return next(filter(self._index_by_key.__contains__, candidates), key)

    def has_column(self, name: str) -> bool:
        key = self._find_key(name)
        return key in self._index_by_key or key in self._duplicates_by_key

    def get_duplicates(self, name: str) -> list[str]:
        """Return the suffixed names of the columns `name`, or [] unless the source repeats it."""
        if name in self._index_by_name:
            return []
        return self._duplicates_by_key.get(normalize_column_name(name), [])

    def get_column_index(self, name: str) -> int:
        """Look up a column. Letter case matters only if it distinguishes two columns."""
        if duplicates := self.get_duplicates(name):
            raise InputError(
                f"{self.name} has more than one column named {name!r}; "
                f"they are read as {duplicates[0]!r}, {duplicates[1]!r} and so on"
            )
        key = self._find_key(name)
        if key not in self._index_by_key:
            raise InputError(f"{self.name}: {make_unknown_name_error('column', name, self.header)}")
        if self._key_counts[key] == 1:
            return self._index_by_key[key]
        if name not in self._index_by_name:
            raise InputError(f"{self.name} has more than one column named {name!r}")
        return self._index_by_name[name]

    def get_column_name(self, name: str) -> str:
        """Return `name` as it is spelled in `header`. See `get_column_index`."""
        return self.header[self.get_column_index(name)]

    @property
    def rows_per_batch(self) -> int:
        return max(MIN_ROWS_PER_BATCH, CELLS_PER_BATCH // len(self.header))

    @cached_property
    def decimal_mark(self) -> str | None:
        """The configured or detected decimal mark, or None if no cell determines it."""
        configured_mark = {"point": ".", "comma": ","}.get(self.settings.decimal)
        return configured_mark or self._scan_until_detected(detect_decimal_mark)

    @property
    def known_decimal_mark(self) -> str | None:
        """The `decimal_mark` if it has been detected already. This never scans the table."""
        return vars(self).get("decimal_mark")

    @cached_property
    def day_first(self) -> bool | None:
        """Whether 01/02/2024 starts with the day, or None if no cell determines it."""
        if self.settings.dates != "auto":
            return self.settings.dates == "day-first"
        return self._scan_until_detected(detect_day_first)

    def _scan_until_detected[T](self, detect: Callable[[pa.Array], T | None]) -> T | None:
        """Apply `detect` to the strings of each batch, and return its first result but None."""
        for batch in self.iterate_batches():
            if text_columns := list(filter(is_text, batch.columns)):
                result = detect(pc.utf8_trim_whitespace(pa.concat_arrays(text_columns)))
                if result is not None:
                    return result
        return None


def select_sample_indices(first_index: int, row_count: int, step: int) -> IndexArray:
    """Return the indices in a batch, which starts at `first_index`, of every `step`-th run."""
    run_indices = np.arange(first_index, first_index + row_count) // ROWS_PER_SAMPLE_RUN
    return np.flatnonzero(run_indices % step == 0)


def _suffix_duplicates(names: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return unique names, and the suffixed names for each name that is repeated.

    The first copy gets a suffix too, so that a model with one column "a" matches neither copy.
    """
    name_counts = Counter(names)
    used_names = set(names)
    duplicates: dict[str, list[str]] = {}
    unique_names = list(names)
    for index, name in enumerate(names):
        if name_counts[name] > 1:
            copies = duplicates.setdefault(name, [])
            suffix = f"_{len(copies) + 1}"
            while name + suffix in used_names:
                suffix = "_" + suffix
            unique_names[index] = name + suffix
            used_names.add(name + suffix)
            copies.append(name + suffix)
    return unique_names, duplicates
