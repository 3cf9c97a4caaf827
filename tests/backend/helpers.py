"""Hypothesis strategies and array helpers for the tests of the compiled kernels."""

import numpy as np
from hypothesis import strategies as st

# The listed sizes are next to the boundaries of vectors, blocks and panels.
UNIT_COUNTS = st.integers(1, 300) | st.sampled_from([1, 15, 16, 17, 63, 64, 65, 127, 128, 129])
ROW_COUNTS = st.integers(1, 12) | st.integers(28, 200)
DENSITIES = st.sampled_from([0.0, 0.02, 0.3, 0.7, 1.0])

GUARD_VALUE = 7


def allocate_guarded(row_count, column_count):
    """Return an unaligned float32 array that is surrounded by guard values."""
    buffer = np.full((row_count + 2, column_count + 19), GUARD_VALUE, np.float32)
    return buffer[1:-1, 1 : column_count + 1]


def assert_guard_intact(array):
    """Assert that nothing around an array from `allocate_guarded` was written. Fills `array`."""
    array[:] = GUARD_VALUE
    assert (array.base == GUARD_VALUE).all()


def round_operand(core, values):
    """Return float64 `values`, rounded to the 8 significant bits of bfloat16 if `core` uses it."""
    if core.REDUCED_PRECISION == "bfloat16":
        values = ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    return values.astype(float)
