"""Dense, transposed, sparse and incremental matrix multiplication, against NumPy."""

import threading
import time

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from dbnpipe.backend import CPU, CsrBatch, Epilogue, OptimizerStep
from tests.backend.helpers import (
    DENSITIES,
    ROW_COUNTS,
    UNIT_COUNTS,
    allocate_guarded,
    assert_guard_intact,
    round_operand,
)
from tests.support.numpy_reference import ACTIVATIONS, SLOPES, to_float32


@pytest.mark.parametrize("method", ["matmul", "matmul_transposed", "get_transposed"])
@given(ROW_COUNTS, UNIT_COUNTS, UNIT_COUNTS, DENSITIES, st.sampled_from(list(ACTIVATIONS)))
@example(7, 1700, 37, 0.5, "identity")
@example(33, 40, 3300, 1.0, "tanh")
def test_matmul_matches_numpy_forward_and_backward(
    core, method, row_count, input_count, output_count, density, activation
):
    rng = np.random.default_rng(row_count)
    x = to_float32(rng, row_count, input_count + 3, density=density)[:, 2:-1]
    weights = to_float32(rng, input_count, output_count) / 8
    bias = to_float32(rng, output_count)
    matmul = {
        "matmul": core.pack_matrix(weights).matmul,
        "matmul_transposed": core.pack_matrix(weights.T).matmul_transposed,
        "get_transposed": core.pack_matrix(weights.T).get_transposed().matmul,
    }[method]
    product = x.astype(float) @ weights
    mean = allocate_guarded(row_count, output_count)

    matmul(x, Epilogue(activation), bias=bias, mean=mean)
    assert_allclose(mean, ACTIVATIONS[activation](product + bias), atol=2e-5)

    forward_output = to_float32(rng, row_count, output_count)
    row_bias = to_float32(rng, row_count, output_count)
    matmul(x, Epilogue(activation), bias=row_bias, mean=mean, forward_output=forward_output)
    assert_allclose(mean, (product + row_bias) * SLOPES[activation](forward_output), atol=1e-4)
    assert_guard_intact(mean)


@given(ROW_COUNTS, UNIT_COUNTS, UNIT_COUNTS, DENSITIES)
def test_bfloat16_rounds_only_operands(core, row_count, input_count, output_count, density):
    rng = np.random.default_rng(row_count)
    x = to_float32(rng, row_count, input_count, density=density)
    weights = to_float32(rng, input_count, output_count) / 8
    rounded_weights = round_operand(core, weights)
    matrix = core.pack_matrix(weights)
    matrix.set_training_precision("bfloat16")

    outputs = core.allocate_aligned(row_count, output_count)
    matrix.matmul(x, mean=outputs)
    assert_allclose(outputs, round_operand(core, x) @ rounded_weights, atol=2e-5)

    reconstruction = core.allocate_aligned(row_count, input_count)
    expected = round_operand(core, outputs) @ rounded_weights.T
    matrix.get_transposed().matmul(outputs, mean=reconstruction)
    assert_allclose(reconstruction, expected, atol=1e-4)
    if row_count >= 32:  # fewer rows use float32 dot products
        matrix.matmul_transposed(outputs, mean=reconstruction)
        assert_allclose(reconstruction, expected, atol=1e-4)

    core.apply_optimizer_step(OptimizerStep(2**-6), matrix, [(x, outputs, 1)])
    gradient = round_operand(core, x).T @ round_operand(core, outputs)
    assert_allclose(matrix.to_numpy(), weights - gradient / 64, atol=2e-5)


@given(ROW_COUNTS, UNIT_COUNTS, UNIT_COUNTS, st.booleans(), st.sampled_from([1, 2, 5]))
def test_incremental_matmul_tracks_changing_inputs(
    core, row_count, input_count, output_count, use_bfloat16, thread_count
):
    rng = np.random.default_rng(row_count)
    weights = to_float32(rng, input_count, output_count) / 8
    bias = to_float32(rng, output_count)
    matrix = core.pack_matrix(weights)
    matrix.set_training_precision("bfloat16" if use_bfloat16 else None)
    incremental = core.create_incremental_matmul(matrix, row_count)
    effective_weights = round_operand(core, weights) if use_bfloat16 else weights.astype(float)
    x = core.allocate_aligned(row_count, input_count)
    mean = allocate_guarded(row_count, output_count)
    for flip_probability in (0.5, 0.1, 0, 1):
        x[:] = np.where(rng.random(x.shape) < flip_probability, 1 - x, x)
        with threadpool_limits(thread_count if flip_probability < 0.5 else 1):
            incremental.matmul(x, bias=bias, mean=mean)
        assert_allclose(mean, x @ effective_weights + bias, atol=2e-5)
    assert_guard_intact(mean)


def test_incremental_matmul_recomputes_fully_after_64_calls(core, rng):
    matrix = core.pack_matrix(to_float32(rng, 300, 20))
    incremental = core.create_incremental_matmul(matrix, 2)
    x = np.ones((2, 300), np.float32)
    mean = core.allocate_aligned(2, 20)
    incremental.matmul(x * 1e9, mean=mean)  # leaves a large rounding error in the cache
    for _ in range(64):
        incremental.matmul(x, mean=mean)
    assert_allclose(mean, x @ matrix.to_numpy(), atol=1e-4)


@given(ROW_COUNTS, UNIT_COUNTS, UNIT_COUNTS, DENSITIES, st.sampled_from([1, 3]))
def test_csr_matmul_is_bitwise_identical_to_dense(
    core, row_count, input_count, output_count, density, thread_count
):
    rng = np.random.default_rng(row_count)
    x = to_float32(rng, row_count, input_count, density=density)
    bias = to_float32(rng, output_count)
    matrix = core.pack_matrix(to_float32(rng, input_count, output_count))
    sparse = csr_array(x)
    batch = CsrBatch(sparse.indptr.astype(np.intp), sparse.indices.astype(np.intp), sparse.data)
    mean = allocate_guarded(row_count, output_count)
    with threadpool_limits(thread_count):
        matrix.matmul(batch, Epilogue("tanh"), bias=bias, mean=mean)
    expected = core.allocate_aligned(row_count, output_count)
    matrix.matmul(x, Epilogue("tanh"), bias=bias, mean=expected)
    assert_array_equal(mean, expected)
    assert_guard_intact(mean)


@pytest.mark.parametrize(
    ("indptr", "indices"), [([0, 3], [0, 1]), ([0, 2], [0, 5]), ([-1, 2], [0, 1])]
)
def test_csr_matmul_rejects_out_of_range_indices(core, indptr, indices):
    batch = CsrBatch(np.array(indptr), np.array(indices), np.ones(2, np.float32))
    with pytest.raises(IndexError, match="outside"):
        core.create_matrix(5, 3).matmul(batch, mean=core.allocate_aligned(1, 3))


def test_matmul_releases_gil():
    matrix = CPU.create_matrix(2000, 2000)
    thread = threading.Thread(target=matrix.matmul, args=(np.ones((3000, 2000), np.float32),))
    iteration_count = 0
    thread.start()
    while thread.is_alive():
        iteration_count += 1
        time.sleep(1e-4)
    assert iteration_count > 5
