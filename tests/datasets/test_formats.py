"""Files of other programs: those that are repaired, and those that are rejected by name."""

import gzip
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from dbnpipe.datasets.formats import check_supported_content
from dbnpipe.errors import InputError
from tests.support.sample_table import read_columns

ARFF_TEXT = "% Title\r\n\r\n@RELATION iris\r\n@ATTRIBUTE a REAL\r\n@DATA\r\n1.5\r\n2.5\r\n"
LIBSVM_TEXT = "# comment\n+1 3:1 11:0.5 14:-1e-3 \n-1\n0 7:1\n2 qid:4 1:1 2:0.25\n"


def test_workbook_with_inconsistent_zip_times_is_read():
    pd.DataFrame({"a": [1.5, 2.5]}).to_excel("table.xlsx", index=False, engine="xlsxwriter")
    content = bytearray(Path("table.xlsx").read_bytes())
    with zipfile.ZipFile("table.xlsx") as archive:
        for member in archive.infolist():
            content[member.header_offset + 10] ^= 1
            content[member.header_offset + 12] ^= 2
    Path("table.xlsx").write_bytes(content)
    assert read_columns("table.xlsx") == {"a": [1.5, 2.5]}
    assert Path("table.xlsx").read_bytes() == content


@pytest.mark.parametrize("name", ["./data", "data.txt", "data.csv", "data.other", "data.gz"])
@pytest.mark.parametrize(("text", "expected"), [(ARFF_TEXT, "ARFF"), (LIBSVM_TEXT, "libsvm")])
def test_unsupported_text_format_is_named(name, text, expected):
    content = text.encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(InputError, match=f"{expected} file, which is not supported; convert"):
        read_columns(name)


@pytest.mark.parametrize("name", ["./data", "data.db"])
def test_sqlite_database_is_named(name):
    with closing(sqlite3.connect(name)) as connection:
        connection.execute("create table sales (a)")
    with pytest.raises(InputError, match="SQLite database, which is not supported; export"):
        read_columns(name)


@pytest.mark.parametrize(
    "text",
    [
        "1 09:30 17:00\n2 10:30 18:00\n",
        "1\t10:30\t17:00\n2\t11:30\t18:00\n",
        "1\n2\n3\n",
        "1 1:23.4\n2 1:24.9\n",
        "1\t2:1\n2\t0:3\n",
    ],
)
def test_headerless_table_is_not_taken_for_libsvm(text):
    Path("table.txt").write_text(text)
    assert check_supported_content(Path("table.txt"), "table.txt") is None
