"""The library and the column types of a training data frame, in which samples are returned."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray
lazy import pyarrow as pa

from dbnpipe.serialization.registry import serializable
from dbnpipe.tables.schema import Schema
from dbnpipe.utils.frames import is_pandas_frame
lazy from dbnpipe.tables.arrow_reader import TabularInput, to_arrow_table
lazy from dbnpipe.tables.codecs import decode_column

lazy import polars  # isort: skip


@serializable("FrameFormat", ["library", "types", "labels"])
@dataclass
class FrameFormat:
    """How to turn encoded rows into a data frame like the training one.

    Attributes
    ----------
    library : {"pandas", "polars", "pyarrow", "records"}
        The last is a list of dicts. A frame of any other library becomes an Arrow table.
    types : list of str
        For each column of the source, its pandas dtype or else its Arrow type.
    labels : list of str or int
        Their labels, of which those of pandas may be integers.
    """

    library: str
    types: list[str]
    labels: list[str | int]

    @classmethod
    def from_frame(cls, frame: TabularInput) -> Self:
        """Describe a data frame or a list of dicts."""
        if is_pandas_frame(frame):
            labels = [label if type(label) is int else str(label) for label in frame.columns]
            return cls("pandas", list(map(str, frame.dtypes)), labels)
        if isinstance(frame, list):
            return cls("records", [], [])
        schema = to_arrow_table(frame).schema
        library = "polars" if type(frame).__module__.startswith("polars.") else "pyarrow"
        return cls(library, list(map(str, schema.types)), schema.names)

    def create_frame(self, rows: NDArray[Any], schema: Schema) -> TabularInput:
        """Decode `rows`. A column keeps its decoded type where the source's cannot hold it."""
        columns = {
            column.name: decode_column(column, values)
            for column, values in zip(schema.columns, rows.T, strict=True)
        }
        if self.library == "records":
            return pa.table(columns).to_pylist()
        types = dict(zip(schema.header, self.types, strict=False))
        if self.library == "pandas":
            frame = pa.table(columns).to_pandas()
            for name in columns:
                # Converting a missing value to bool would make it true.
                if types[name] != "bool" or not columns[name].null_count:
                    with suppress(TypeError, ValueError):
                        frame[name] = frame[name].astype(types[name])
            return frame.rename(columns=dict(zip(schema.header, self.labels, strict=False)))
        for name, cells in columns.items():
            with suppress(ValueError, pa.ArrowException):
                is_dictionary = types[name].startswith("dictionary")
                columns[name] = (
                    cells.dictionary_encode() if is_dictionary else cells.cast(types[name])
                )
        table = pa.table(columns)
        return polars.from_arrow(table) if self.library == "polars" else table
