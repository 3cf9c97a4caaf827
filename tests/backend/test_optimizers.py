"""Optimizer steps and gradient accumulation, against NumPy."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe.backend import GradientFactors, OptimizerStep
from tests.backend.helpers import DENSITIES, ROW_COUNTS, UNIT_COUNTS
from tests.support.numpy_reference import run_optimizer, to_float32

MOMENT_COUNTS = {"sgd": 0, "momentum": 1, "adamw": 2}


@pytest.mark.parametrize("optimizer", MOMENT_COUNTS)
@given(ROW_COUNTS, UNIT_COUNTS, UNIT_COUNTS, DENSITIES, st.sampled_from([0, 0.1]), st.booleans())
@example(600, 20, 33, 0.7, 0.1, True)
@example(1100, 130, 2, 0.3, 0, True)
def test_optimizer_step_matches_numpy(
    core, optimizer, row_count, input_count, output_count, density, weight_decay, is_factored
):
    rng = np.random.default_rng(row_count)
    initial_weights = to_float32(rng, input_count, output_count)
    initial_bias = to_float32(rng, output_count)
    matrix = core.pack_matrix(initial_weights)
    bias = initial_bias.copy()
    moments = [core.zeros_like(matrix) for _ in range(MOMENT_COUNTS[optimizer])]
    bias_moments = [core.zeros_like(bias) for _ in range(MOMENT_COUNTS[optimizer])]
    gradients = []
    bias_gradients = []
    for step_count in (1, 2, 3):
        # Integers add exactly, so AdamW cannot magnify a rounding error near zero.
        factors = [
            GradientFactors(
                inputs=to_float32(rng, batch_size, input_count, density=density).round(),
                deltas=to_float32(rng, batch_size, output_count).round(),
                scale=scale,
            )
            for batch_size, scale in ((row_count, 0.5), (3, -0.25))
        ]
        gradients.append(sum(scale * x.astype(float).T @ deltas for x, deltas, scale in factors))
        bias_gradients.append(sum(scale * deltas.sum(0, float) for _, deltas, scale in factors))
        step = OptimizerStep(0.01, weight_decay, momentum=0.9, beta2=0.999, step_count=step_count)
        core.apply_optimizer_step(step, matrix, factors if is_factored else gradients[-1], *moments)
        core.apply_optimizer_step(
            step, bias, factors if is_factored else bias_gradients[-1], *bias_moments
        )
    expected_weights = run_optimizer(optimizer, initial_weights, gradients, 0.01, weight_decay)
    assert_allclose(matrix.to_numpy(), expected_weights, atol=1e-5)
    assert_allclose(
        bias, run_optimizer(optimizer, initial_bias, bias_gradients, 0.01, 0), atol=1e-5
    )


def test_l1_threshold_with_per_row_scales(core, rng):
    weights = to_float32(rng, 37, 21)
    x = to_float32(rng, 9, 37)
    deltas = to_float32(rng, 9, 21)
    scales = to_float32(rng, 9)
    matrix = core.pack_matrix(weights)
    core.apply_optimizer_step(OptimizerStep(0.1, l1_threshold=0.5), matrix, [(x, deltas, scales)])
    stepped = weights - 0.1 * (x.T * scales @ deltas)
    expected = np.sign(stepped) * (np.abs(stepped) - 0.5).clip(0)
    assert_allclose(matrix.to_numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("row_count", [9, 600])  # the larger batch uses split-K
def test_accumulate_gradient_adds_scaled_factors(core, rng, row_count):
    x = to_float32(rng, row_count, 37)
    deltas = to_float32(rng, row_count, 21)
    factors = [GradientFactors(x, deltas, 0.5)]
    weights = to_float32(rng, 37, 21)

    matrix = core.pack_matrix(weights)
    core.accumulate_gradient(matrix, factors, 0.3)
    assert_allclose(matrix.to_numpy(), weights + 0.15 * x.astype(float).T @ deltas, atol=2e-5)
    stepped = core.pack_matrix(weights)
    core.apply_optimizer_step(OptimizerStep(-0.3), stepped, factors)
    assert_array_equal(matrix.to_numpy(), stepped.to_numpy())

    bias = np.ones(21, np.float32)
    core.accumulate_gradient(bias, [GradientFactors(None, deltas, 0.5)])
    assert_allclose(bias, 1 + 0.5 * deltas.sum(0, float), atol=5e-5)


@pytest.mark.parametrize("shape", [(37, 21), (21,)])
def test_axpy_updates_y_and_preserves_x(core, rng, shape):
    x_values = to_float32(rng, *shape)
    y_values = to_float32(rng, *shape)
    create_parameter = core.pack_matrix if len(shape) == 2 else np.copy
    x = create_parameter(x_values)
    y = create_parameter(y_values)
    core.axpy(-0.25, x, y)
    assert_array_equal(core.copy_to_host(y), y_values - 0.25 * x_values)
    assert_array_equal(core.copy_to_host(x), x_values)
