"""The inputs of an embedding layer."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dbnpipe.preprocessing.embedding_encoder import CategoryFeature, NumberFeature

NUMBERS = st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False) | st.sampled_from(
    [0.0, 1.0, np.nan]
)


@given(st.lists(NUMBERS, max_size=300))
def test_number_inputs_are_finite_and_monotonic(numbers):
    values = np.sort([*numbers, 2.0])[:, None]
    feature = NumberFeature.fit(0, values[:, 0])
    inputs = np.array(list(feature.iterate_inputs(values, values)), float).reshape(-1, len(values))
    assert len(inputs) == len(list(feature.iterate_input_specs()))
    assert np.isfinite(inputs).all()
    assert (np.diff(inputs[:, ~np.isnan(values[:, 0])]) >= -1e-9).all()


def test_point_mass_and_tail_both_get_knots(rng):
    values = np.where(rng.random(5000) < 0.9, 0, rng.lognormal(size=5000))[:, None]
    _, positions = NumberFeature.fit(0, values[:, 0]).iterate_inputs(values, values)
    assert positions.min() == 0 and positions.max() == pytest.approx(1)
    assert positions[values[:, 0] > 0].min() > 0.3
    assert np.ptp(positions[values[:, 0] > 0]) > 0.5


@pytest.mark.parametrize("field", ["hour", "weekday", "month"])
def test_calendar_field_matches_pandas(field):
    times = pd.date_range("1931-02-01", periods=5000, freq="193h")
    expected = {"hour": times.hour, "weekday": times.day_of_week, "month": times.month - 1}[field]
    days = np.append((times - pd.Timestamp(0)) / pd.Timedelta(days=1), np.nan)[:, None]
    (codes,) = CategoryFeature(0, field, 24).iterate_inputs(days, days)
    assert_array_equal(codes, [*expected, -1])
