"""Training products of binary and spin rows, which use lookup tables, against float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from dbnpipe.backend import GradientFactors

SIZES = st.integers(24, 150) | st.sampled_from([31, 32, 33, 64, 65, 209, 300])


def draw_mixed_rows(rng, row_count, column_count):
    """Return rows that are binary, spins, sparse, real, or two-valued in only some columns."""
    shape = (row_count, column_count)
    bits = rng.random(shape) < 0.5
    reals = rng.standard_normal(shape)
    kinds = [
        bits,
        2 * bits - 1,
        rng.random(shape) < 0.1,
        reals,
        np.where(rng.random(shape) < 0.02, reals, bits),
        rng.integers(-1, 2, shape),
        np.ones(shape),
    ]
    return np.choose(rng.integers(len(kinds), size=(row_count, 1)), kinds).astype(np.float32)


def compute_products(core, precision, x, y, x_columns, weights):
    """Return ``x @ weights``, ``y @ weights.T`` and ``x_columns @ y``."""
    matrix = core.pack_matrix(weights)
    gradient = core.create_matrix(*weights.shape)
    matrix.set_training_precision(precision)
    gradient.set_training_precision(precision)
    outputs, inputs = np.empty_like(y), np.empty_like(x)
    matrix.matmul(x, mean=outputs)
    matrix.matmul_transposed(y, mean=inputs)
    core.accumulate_gradient(gradient, [GradientFactors(x_columns.T.copy(), y, 1)])
    return outputs, inputs, gradient.to_numpy()


def draw_operands(row_count, input_count, output_count):
    rng = np.random.default_rng(row_count)
    shapes = [(row_count, input_count), (row_count, output_count), (input_count, row_count)]
    weights = rng.standard_normal((input_count, output_count), np.float32)
    return *(draw_mixed_rows(rng, *shape) for shape in shapes), weights


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("int16", 0.05)])
@given(SIZES, SIZES, SIZES)
def test_products_match_numpy(core, precision, tolerance, row_count, input_count, output_count):
    x, y, x_columns, weights = operands = draw_operands(row_count, input_count, output_count)
    pairs = [(x, weights), (y, weights.T), (x_columns, y)]
    products = compute_products(core, precision, *operands)
    for actual, (left, right) in zip(products, pairs, strict=True):
        assert_allclose(actual, left.astype(float) @ right, atol=tolerance)


def test_rounding_depends_on_training_but_not_on_threads(core):
    operands = draw_operands(300, 330, 200)
    with threadpool_limits(1):
        expected = compute_products(core, "float32", *operands)
    with threadpool_limits(5):
        actual = compute_products(core, "float32", *operands)
    untrained = compute_products(core, None, *operands)
    for index in range(3):
        assert_array_equal(actual[index], expected[index])
        assert (untrained[index] != expected[index]).any()
