"""Products of block-scaled int16 operands, against float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dbnpipe.backend import GradientFactors

SIZES = st.integers(96, 300) | st.sampled_from([127, 128, 129, 256, 417])


@pytest.fixture(scope="module")
def int16_core(core):
    if core.REDUCED_PRECISION != "int16":
        pytest.skip("this build has no int16 kernels")
    return core


def compute_products(core, x, weights, deltas):
    """Return ``x @ weights``, ``deltas @ weights.T`` and ``x.T @ deltas``, all in int16."""
    matrix = core.pack_matrix(weights)
    gradient = core.create_matrix(*weights.shape)
    matrix.set_training_precision("int16")
    gradient.set_training_precision("int16")
    outputs, inputs = np.empty_like(deltas), np.empty_like(x)
    matrix.matmul(x, mean=outputs)
    matrix.matmul_transposed(deltas, mean=inputs)
    core.accumulate_gradient(gradient, [GradientFactors(x, deltas, 1)])
    return outputs, inputs, gradient.to_numpy()


@given(SIZES, SIZES, SIZES)
def test_error_is_relative_to_each_row_and_column(int16_core, row_count, input_count, output_count):
    rng = np.random.default_rng(row_count)
    x, weights, deltas = (
        rng.standard_normal(shape, np.float32)
        for shape in [
            (row_count, input_count),
            (input_count, output_count),
            (row_count, output_count),
        ]
    )
    x[::3] *= rng.random(x[::3].shape) < 0.2  # such rows are multiplied in float32
    weights *= 10 ** rng.uniform(-8, 8, output_count)
    x *= 10 ** rng.uniform(-8, 8, (row_count, 1))

    operands = [(x, weights), (deltas, weights.T), (x.T, deltas)]
    products = compute_products(int16_core, x, weights, deltas)
    for actual, (left, right) in zip(products, operands, strict=True):
        left, right = left.astype(float), right.astype(float)
        norms = np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=0))
        errors = np.abs(actual - left @ right) / norms
        assert 1e-6 < errors.max() < 1e-3


def test_largest_operands_do_not_overflow(int16_core):
    ones = np.ones((256, 256), np.float32)
    for product in compute_products(int16_core, ones, -ones, ones)[:2]:
        assert_allclose(product, -256, rtol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_input_reaches_only_its_row(int16_core, value):
    x, weights, deltas = np.ones((3, 128, 128), np.float32)
    x[5, 7] = value
    outputs, _, _ = compute_products(int16_core, x, weights, deltas)
    assert np.flatnonzero(~np.isfinite(outputs).all(axis=1)).tolist() == [5]
