"""A small table with known values, and helpers that write and read it in many formats."""

import csv
import io
import math
import zipfile
from datetime import date
from pathlib import Path

import numpy as np

from dbnpipe.datasets.readers import open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.settings import DataSettings

EPOCH = date(1970, 1, 1)
HEADER = ["id", "city", "income", "joined", "visits", "churned"]
ROWS = [
    [1001, "Köln", 52340.5, date(2021, 3, 14), 3, "no"],
    [1002, "Paris, 5e", 1200.25, date(2020, 11, 2), None, "yes"],
    [1003, "Köln", None, date(2019, 1, 30), 12000, "no"],
    [1004, "São Paulo", 1234567.8, None, 0, None],
    [1005, None, -3100.125, date(2018, 12, 9), 7, "yes"],
    [1006, "Paris, 5e", 0.5, date(2018, 2, 1), 1, "no"],
]


def to_columns(rows):
    return dict(zip(HEADER, map(list, zip(*rows, strict=True)), strict=True))


# The result of `read_columns`: without the identifier, and with dates as days
EXPECTED_COLUMNS = {
    name: [(value - EPOCH).days if isinstance(value, date) else value for value in values]
    for name, values in to_columns(ROWS).items()
    if name != "id"
}


def format_csv(header=HEADER, rows=ROWS, format_number=str, format_date=str, missing="", **dialect):
    """Return the table as delimited text. `dialect` is passed to `csv.writer`."""
    formatters = {"income": format_number, "visits": format_number, "joined": format_date}
    file = io.StringIO()
    writer = csv.writer(file, **{"lineterminator": "\n"} | dialect)
    writer.writerow(header)
    for row in rows:
        writer.writerow(
            missing if value is None else formatters.get(name, str)(value)
            for name, value in zip(HEADER, row, strict=True)
        )
    return file.getvalue()


def format_german_number(number):
    """Format 1234.5 as "1.234,5"."""
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def compress_zip(content, member_name="inner.csv"):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member_name, content)
    return file.getvalue()


def write_file(content, path="table.csv"):
    """Write text as UTF-8 or bytes unchanged, and return `path`."""
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_columns(location, label="", **settings):
    """Return the features and the label by lowercase name, with None for a missing value."""
    source = Source.from_location(location, label)
    with open_training_source(source, DataSettings(**settings)) as stream:
        blocks = list(stream.blocks)
    columns = list(stream.schema.columns)
    encoded_columns = list(np.vstack([block.rows for block in blocks]).T)
    if label:
        columns.append(stream.label)
        encoded_columns.append(np.concatenate([block.labels for block in blocks]))
    return {
        column.name.lower(): [_decode_value(column, value) for value in values.tolist()]
        for column, values in zip(columns, encoded_columns, strict=True)
    }


def _decode_value(column, value):
    if math.isnan(value):
        return None
    return column.categories[int(value)] if column.categories else value
