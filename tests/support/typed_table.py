"""Random tables with every column type, and writers that do not use dbnpipe."""

import csv
from datetime import date, datetime, time, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineWorkbook
from xlsxwriter import Workbook

EPOCH = datetime(1970, 1, 1)
DAY = timedelta(days=1)
INPUT_KINDS = {
    "weight": "number",
    "visits": "integer",
    "active": "boolean",
    "allergy": "category",
    "region": "category",
    "postcode": "code",
    "joined": "date",
    "seen": "date",
    "clock": "time",
    "elapsed": "duration",
}
OTHER_COLUMNS = ["record_id", "patient_id", "comment"]
NUMBER_FORMATS = {
    date: "yyyy-mm-dd",
    datetime: "yyyy-mm-dd hh:mm:ss",
    time: "hh:mm:ss",
    timedelta: "[h]:mm:ss",
}


def generate_columns(seed, row_count=90):
    """Return lists of Python values by name, in a random order. Inputs have some None."""
    rng = np.random.default_rng(seed)

    def draw_integers(low, high):
        return rng.integers(low, high, row_count).tolist()

    def draw_choices(choices):
        return [choices[index] for index in draw_integers(0, len(choices))]

    columns = {
        "weight": (rng.normal(size=row_count) * 10.0 ** rng.integers(3)).round(4).tolist(),
        "visits": draw_integers(-5, 5000),
        "active": draw_choices([True, False]),
        "allergy": draw_choices(["None", "-", "penicillin", 'nuts, "raw"', "Süßholz\nWurzel"]),
        "region": draw_choices(["NA", "EU", "APAC"]),
        "postcode": draw_choices(["00501", "02116", "94105"]),
        "joined": [date(1950, 1, 1) + days * DAY for days in draw_integers(0, 40_000)],
        "seen": [EPOCH + timedelta(seconds=seconds) for seconds in draw_integers(0, 2 * 10**9)],
        "clock": [time(minutes // 60, minutes % 60) for minutes in draw_integers(1, 1440)],
        "elapsed": [timedelta(seconds=seconds) for seconds in draw_integers(1, 300_000)],
    }
    for values in columns.values():
        for index in np.flatnonzero(rng.random(row_count) < 0.1):
            values[index] = None
    columns |= {
        "record_id": [str(9007199254741001 + 2 * index) for index in range(row_count)],
        "patient_id": [f"P{index // 3:03}" for index in range(row_count)],
        "comment": [f"@desk called about order {number} again" for number in range(row_count)],
    }
    return {str(name): columns[name] for name in rng.permutation(list(columns))}


def to_number(value):
    """Return the encoding of a value that is not a category."""
    match value:
        case None:
            return np.nan
        case datetime():
            return (value - EPOCH) / DAY
        case date():
            return (value - EPOCH.date()).days
        case time():
            return (datetime.combine(EPOCH, value) - EPOCH) / DAY
        case timedelta():
            return value / DAY
    return float(value)


def format_value(value):
    if isinstance(value, timedelta):
        minutes, seconds = divmod(int(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return "" if value is None else str(value)


def write_table(columns, path):
    """Write `columns` in the format of the suffix of `path`, and return `path`."""
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path, row_group_size=40)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *(map(format_value, row) for row in rows)])
    else:
        with Workbook(path) as workbook:
            sheet = workbook.add_worksheet()
            sheet.write_row(0, 0, columns)
            for row_index, row in enumerate(rows, 1):
                for column_index, value in enumerate(row):
                    style = workbook.add_format({"num_format": NUMBER_FORMATS.get(type(value), 0)})
                    sheet.write(row_index, column_index, value, style)
    return path


def read_table(path):
    """Return the cells of a file by column name, with None for an empty one."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pydict()
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file)
    else:
        sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
        header, *rows = sheet.to_python()
    return {
        name: [None if cell == "" else cell for cell in cells]
        for name, cells in zip(header, zip(*rows, strict=True), strict=True)
    }
