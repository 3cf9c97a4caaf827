"""Delimited text in many dialects, compared with the values from which it was written."""

import bz2
import csv
import gzip
import lzma
from datetime import timedelta

import pytest

from dbnpipe.errors import InputError
from dbnpipe.tables import column_sampling, csv_dialect
from tests.support.sample_table import (
    EPOCH,
    EXPECTED_COLUMNS,
    HEADER,
    compress_zip,
    format_csv,
    format_german_number,
    read_columns,
    write_file,
)

CLEAN_CSV = format_csv()
DATE_FORMATS = [
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d-%m-%y",
    "%Y/%m/%d",
    "%d %b %Y",
    "%B %d, %Y",
    "%d-%b-%y",
    "%a, %d %b %Y 00:00:00 GMT",
    "%Y-%m-%dT00:00:00Z",
    "%m/%d/%Y 12:00 AM",
    "%Y-%m-%d 02:00:00.000+02:00",
]
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"]
MISSING_TOKENS = ["NA", "n/a", "NaN", "NULL", "?", "#N/A", " na "]
VARIANTS = {
    "clean": CLEAN_CSV,
    "decimal commas": format_csv(
        format_number=lambda number: str(number).replace(".", ","), delimiter=";"
    ),
    "thousands points": format_csv(format_number=format_german_number, delimiter=";"),
    "quoted decimal commas": format_csv(format_number=format_german_number),
    "thousands commas": format_csv(format_number="{:,}".format),
    "thousands spaces": format_csv(
        format_number=lambda number: format_german_number(number).replace(".", "\u202f"),
        delimiter="\t",
    ),
    "currency": format_csv(
        format_number=lambda number: f"(${-number:,})" if number < 0 else f"${number:,}"
    ),
    "tabs": format_csv(delimiter="\t"),
    "pipes": format_csv(delimiter="|"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "space after separator": format_csv(delimiter=";", quoting=csv.QUOTE_ALL).replace(";", "; "),
    "CRLF": format_csv(lineterminator="\r\n"),
    "CR": format_csv(lineterminator="\r"),
    "no final newline": CLEAN_CSV.rstrip(),
    "blank rows": "\n" + CLEAN_CSV.replace("\n1003", "\n\n  \n,,,,,\n1003") + ",,,,,\n\n",
    "title": "Churned, by city\n\n" + CLEAN_CSV,
    "padded title": "Sales,,,,,\nExported,2024-01-31,,,,\n,,,,,\n" + CLEAN_CSV,
    "column groups": "who,,money,when,,\n" + CLEAN_CSV,
    "sep line": "sep=;\n" + format_csv(delimiter=";"),
    "padded uppercase header": format_csv([f" {name.upper()} " for name in HEADER]),
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "trailing separators in rows": CLEAN_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "totals row": CLEAN_CSV + "Total,,1285008.9,,12011,\n",
    "mixed-case categories": (
        CLEAN_CSV.replace("1003,Köln", "1003, KO\u0308LN ").replace("7,yes", "7,YES")
    ),
    "full-width letters": CLEAN_CSV.replace("1003,Köln", "1003,\uff2böln"),
    "line break in a cell": CLEAN_CSV.replace("São Paulo", '"São\nPaulo"'),
    **{encoding: CLEAN_CSV.encode(encoding) for encoding in ENCODINGS},
    **{pattern: format_csv(format_date=f"{{:{pattern}}}".format) for pattern in DATE_FORMATS},
    **{token: format_csv(missing=token) for token in MISSING_TOKENS},
}


@pytest.mark.usefixtures("_vary_csv_block_size")
@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_yield_identical_values(variant):
    assert read_columns(write_file(VARIANTS[variant]), "churned") == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("file_name", "compress"),
    [
        ("table.csv.gz", gzip.compress),
        ("TABLE.CSV.BZ2", bz2.compress),
        ("table.tsv.xz", lzma.compress),
        ("table.zip", compress_zip),
        ("table [1].txt", bytes),
    ],
)
def test_compressed_files_yield_identical_values(file_name, compress):
    path = write_file(compress(CLEAN_CSV.encode()), file_name)
    assert read_columns(path, "churned") == EXPECTED_COLUMNS


@pytest.mark.usefixtures("_vary_csv_block_size")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.replace("1200.25", "high"), "line 3, column 'income': 'high' is not a number"),
        (
            "T\n\n" + CLEAN_CSV.replace("\n1", "\n\n1").replace("0.5,2018", "x,2018"),
            "line 15, column",
        ),
        (CLEAN_CSV.replace("1200.25", "-inf"), "line 3, column 'income': '-inf' is infinite"),
        ("a,churned\n$5,x\n7,y\n€6,y\n", r"line 4, column 'a': '€6' is not in \$, the currency"),
        (CLEAN_CSV.replace("1200.25", "1e39"), "too large for float32"),
        (
            CLEAN_CSV.replace("2019-01-30", "2019-02-30"),
            "line 4, column 'joined': .* is not a date",
        ),
        (CLEAN_CSV.replace(",12000", ""), "line 4 has 5 cells, but the table has 6 columns"),
        (CLEAN_CSV.replace(",12000", ",12,000"), "line 4 has 7 cells"),
        (CLEAN_CSV.replace("1,no\n", '1,"no\n1007,Bonn,1,,1,no\n'), "line 7 opens a quote"),
        (
            "a;churned\n7;x\n1.234;y\n",
            "line 3, column 'a': '1.234' is ambiguous: .* decimal mark or .*; set data.decimal",
        ),
        ("a\tchurned\n1,234\tx\n2,345\ty\n", "line 2, column 'a': '1,234' is ambiguous"),
        (
            "a,churned\n01/01/2024,x\n01/02/2024,y\n",
            "line 3, .* may start with the day or the month; set data.dates",
        ),
        ("a,churned\n13/01/2024,x\n01/13/2024,y\n14/01/2024,y", "line 3, .* is not a date"),
        (CLEAN_CSV.replace("visits", "churned"), "more than one column named 'churned'"),
        (CLEAN_CSV.replace("churned", "churn"), "unknown column 'churned'; did you mean 'churn'"),
        ("id,churned\n1,a\n2,b\n", "has no feature columns"),
        (",".join(HEADER), "has a header, but no rows"),
        (" \n\n", "is empty"),
        (bytes(range(256)) + bytes(99), "is not text"),
    ],
)
def test_invalid_csv_error_names_location_and_cause(content, message):
    with pytest.raises(InputError, match=message):
        read_columns(write_file(content), "churned")


@pytest.mark.parametrize(
    ("decimal", "dates", "expected_number", "expected_month"),
    [("comma", "day-first", 1234, 2), ("point", "month-first", 1.234, 1)],
)
def test_settings_resolve_ambiguous_cells(decimal, dates, expected_number, expected_month):
    path = write_file("a;b;c;d\n1.234;01/02/2024;1;-999\n2.345;02/03/2024;3+;4\n1;;1;gone\n")
    columns = read_columns(
        path, decimal=decimal, dates=dates, categories="c", missing=(-999, "gone")
    )
    assert columns["a"][0] == expected_number
    assert (EPOCH + timedelta(columns["b"][0])).month == expected_month
    assert columns["c"] == ["1", "3+", "1"]
    assert columns["d"] == [None, 4, None]


def test_encoding_setting_overrides_detection():
    path = write_file("к,ж\n1,2\n".encode("cp1251"))
    assert read_columns(path, encoding="cp1251") == {"к": [1], "ж": [2]}


def test_separator_setting_overrides_detection():
    assert read_columns(write_file("a  b\n1  2.5\n"), separator=" ") == {"a": [1], "b": [2.5]}


@pytest.mark.usefixtures("_vary_csv_block_size")
def test_detection_and_validation_continue_past_first_rows(monkeypatch):
    monkeypatch.setattr(column_sampling, "MAX_SAMPLE_ROWS", 5)
    monkeypatch.setattr(csv_dialect, "HEAD_BYTES", 64)
    ambiguous_rows = "1.234;01/02/2024;\n" * 30
    content = f"a;b;c\n{ambiguous_rows}2,5;13/02/2024;café\n1;;café\n"
    columns = read_columns(write_file(content.encode("cp1252")))
    assert columns["a"][0] == 1234
    assert columns["b"][0] == 19754
    assert columns["c"][-3:] == [None, "café", "café"]

    with pytest.raises(InputError, match="line 32, column 'a': 'many' is not a number"):
        read_columns(write_file("a,b\n" + "1.5,2\n" * 30 + "many,2\n" + "1.5,2\n" * 99))


def test_row_of_missing_tokens_is_kept_but_blank_row_is_dropped():
    columns = read_columns(write_file("a,churned\n1.5,01\nNA,NA\n,\n2,10\n"), "churned")
    assert columns == {"a": [1.5, None, 2], "churned": ["01", None, "10"]}


@pytest.mark.parametrize("ascii_row_count", [1, 30_000])
@pytest.mark.parametrize("word", ["Köln", "café", "£5 note", "São Paulo"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_single_non_ascii_word_is_decoded(encoding, word, ascii_row_count):
    content = "size,city\n" + "1.25,Bonn\n" * ascii_row_count + f"2.5,{word}\n"
    assert read_columns(write_file(content.encode(encoding)), "city")["city"][-1] == word


@pytest.mark.parametrize("row_count", [1, 200])
@pytest.mark.parametrize(
    ("encoding", "names"), [("cp1251", ["Москва", "Казань"]), ("shift_jis", ["東京都", "大阪府"])]
)
def test_other_encoding_requires_encoding_setting(encoding, names, row_count):
    content = "size,city\n" + f"1.25,{names[0]}\n2.5,{names[1]}\n" * row_count
    path = write_file(content.encode(encoding))
    with pytest.raises(InputError, match=r"set data\.encoding"):
        read_columns(path, "city")
    assert read_columns(path, "city", encoding=encoding)["city"][:2] == names


@pytest.mark.parametrize("label", ["", "город"])
def test_other_encoding_in_header_requires_encoding_setting(label):
    path = write_file("размер,город\n1.25,7\n2.5,3\n".encode("cp1251"))
    with pytest.raises(InputError, match=r"line 1 cannot be decoded .* set data\.encoding"):
        read_columns(path, label)
