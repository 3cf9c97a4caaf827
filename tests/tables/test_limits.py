"""Oversized tables are rejected before they exhaust time or memory."""

import gzip
import time

import pytest

from dbnpipe import limits
from dbnpipe.errors import InputError
from tests.support.sample_table import compress_zip, read_columns, write_file


@pytest.mark.parametrize(
    ("file_name", "make_content", "message"),
    [
        ("wide.csv", lambda: "a," * 200_000 + "b\n" + "1," * 200_000 + "1\n", "limit is 100,000"),
        ("line.csv", lambda: "a" * (limits.MAX_LINE_BYTES + 9), "a line that exceeds the limit"),
        (
            "repetitive.csv.gz",
            lambda: gzip.compress(b"1,2\n" * 2**22) * 100,
            "compression ratio limit of 500",
        ),
        (
            "range.xlsx",
            lambda: compress_zip('<dimension ref="A1:XFD1048576"/>', "sheet.xml"),
            "17,179,869,184 cells, and the limit",
        ),
        (
            "text.csv",
            lambda: "a\n" + "x\n" * 10_000 + "\nx".join(map(str, range(10**6))),
            "limit of 100,000 categories",
        ),
    ],
)
def test_input_over_limit_is_rejected_quickly(file_name, make_content, message):
    path = write_file(make_content(), file_name)
    start_seconds = time.process_time()
    with pytest.raises(InputError, match=message):
        read_columns(path)
    assert time.process_time() - start_seconds < 4
