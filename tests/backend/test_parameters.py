"""Operations on whole weight matrices and biases."""

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe.backend import OptimizerStep
from tests.backend.helpers import UNIT_COUNTS
from tests.support.numpy_reference import to_float32


def test_transposed_copy_is_refreshed_after_each_write(core, rng):
    matrix = core.pack_matrix(to_float32(rng, 20, 33))
    matrix.get_transposed()
    factors = [(to_float32(rng, 2, 20), to_float32(rng, 2, 33), 1)]
    core.apply_optimizer_step(OptimizerStep(1), matrix, factors)
    assert_array_equal(matrix.get_transposed().to_numpy(), matrix.to_numpy().T)
    matrix.assign(to_float32(rng, 20, 33))
    assert_array_equal(matrix.get_transposed().to_numpy(), matrix.to_numpy().T)


@given(UNIT_COUNTS)
def test_symmetrize_averages_with_transpose_and_clears_diagonal(core, unit_count):
    weights = to_float32(np.random.default_rng(unit_count), unit_count, unit_count)
    matrix = core.pack_matrix(weights)
    matrix.symmetrize()
    expected = (weights + weights.T) / 2
    np.fill_diagonal(expected, 0)
    assert_allclose(matrix.to_numpy(), expected, atol=5e-7)
    assert not matrix.to_numpy().diagonal().any()
    assert_array_equal(matrix.get_transposed().to_numpy(), matrix.to_numpy().T)


def test_symmetrize_rejects_rectangular_matrix(core):
    with pytest.raises(ValueError, match=r"square, got shape \(2, 3\)"):
        core.create_matrix(2, 3).symmetrize()


@pytest.mark.parametrize("shape", [(37, 21), (21,)])
def test_parameter_functions_accept_matrix_and_bias(core, rng, shape):
    values = to_float32(rng, *shape)
    parameter = core.pack_matrix(values) if len(shape) == 2 else values.copy()
    zeros = core.zeros_like(parameter)
    assert type(zeros) is type(parameter)
    assert_array_equal(core.copy_to_host(zeros), np.zeros(shape, np.float32), strict=True)

    snapshot = core.copy_to_host(parameter)
    assert core.is_finite(parameter)
    core.assign(parameter, np.where(values == values.max(), np.inf, values))
    assert not core.is_finite(parameter)
    assert_array_equal(snapshot, values)
