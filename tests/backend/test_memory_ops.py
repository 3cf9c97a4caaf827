"""Row gathering and min/max reduction, against NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.backend.helpers import ROW_COUNTS, UNIT_COUNTS
from tests.support.numpy_reference import to_float32


@given(ROW_COUNTS, UNIT_COUNTS)
def test_gather_rows_matches_indexing(core, row_count, column_count):
    rng = np.random.default_rng(row_count)
    values = to_float32(rng, row_count, column_count)
    indices = rng.integers(row_count, size=5)
    gathered = np.empty((5, column_count), np.float32)
    core.gather_rows(values, indices, gathered)
    assert_array_equal(gathered, values[indices])


@given(ROW_COUNTS, UNIT_COUNTS, st.sampled_from([np.nan, np.inf, -np.inf]))
def test_value_range_sums_columns_and_detects_nonfinite(core, row_count, column_count, nonfinite):
    rng = np.random.default_rng(row_count)
    values = to_float32(rng, row_count, column_count) + 9  # zero padding would change the range
    assert core.compute_value_range(values) == (values.min(), values.max())

    column_sums = np.zeros((3, column_count), np.float32)
    assert core.compute_value_range(-values, column_sums) == (-values.max(), -values.min())
    assert_allclose(column_sums.sum(0), -values.sum(0, dtype=float), rtol=1e-5)

    values[rng.integers(row_count), rng.integers(column_count)] = nonfinite
    assert np.isnan(core.compute_value_range(values)).all()
