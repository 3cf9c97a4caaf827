"""Numbers and dates survive a round trip through their text formats."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe.tables.dates import parse_dates
from dbnpipe.tables.numbers import parse_numbers
from tests.support.sample_table import format_german_number


@given(st.lists(st.decimals(-(10**9), 10**9, places=3), min_size=1))
def test_parse_numbers_inverts_formatting(values):
    for decimal_mark, format_number in (
        (".", "{:,}".format),
        (",", format_german_number),
        (".", "{:e}".format),
    ):
        text = pa.array([*map(format_number, values), None])
        assert_array_equal(parse_numbers(text, decimal_mark), [*map(float, values), np.nan])


@given(st.lists(st.datetimes(datetime(1700, 1, 1), datetime(2200, 1, 1)), min_size=1))
def test_parse_dates_inverts_strftime(timestamps):
    expected_days = [
        (timestamp.replace(microsecond=0) - datetime(1970, 1, 1)) / timedelta(days=1)
        for timestamp in timestamps
    ]
    for pattern in ("%Y-%m-%d %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%A, %d %B %Y, %H:%M:%S"):
        text = pa.array([timestamp.strftime(pattern) for timestamp in timestamps])
        days = parse_dates(text, get_day_first=lambda: False)
        assert_allclose(days, expected_days, rtol=0, atol=1e-8)
