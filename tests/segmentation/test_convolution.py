"""Padded and strided convolution, directly and by the fast algorithms, on each instruction set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe.backend import ConvolutionGeometry, Epilogue
from tests.support import graph_reference as reference
from tests.support.numpy_reference import to_float32

# The geometry, and the number of filters
CASES = {
    "winograd": (ConvolutionGeometry((13, 22, 16), (3, 3), padding=(1, 1)), 48),
    "winograd, unpadded": (ConvolutionGeometry((3, 9, 32), (3, 3)), 16),
    "winograd, wide padding": (ConvolutionGeometry((5, 4, 16), (3, 3), padding=(9, 9)), 16),
    "winograd, gradient groups": (ConvolutionGeometry((50, 60, 16), (3, 3), padding=(1, 1)), 16),
    "winograd, channel slices": (ConvolutionGeometry((6, 6, 272), (3, 3), padding=(1, 1)), 144),
    "fourier": (ConvolutionGeometry((2, 150, 16), (1, 25), padding=(0, 12)), 32),
    "fourier, even filter": (ConvolutionGeometry((1, 10, 16), (1, 10)), 16),
    "direct, bands": (ConvolutionGeometry((90, 64, 9), (4, 4), (2, 2), (1, 1)), 3),
    "direct, filter slices": (ConvolutionGeometry((8, 8, 40), (7, 7)), 150),
}


def run_kernels(core, geometry, filter_count, precision=None):
    """Return the results of the three kernels, and the expected ones."""
    rng = np.random.default_rng(filter_count)
    images = to_float32(rng, 3, *geometry.image_shape)
    deltas = to_float32(rng, 3, *geometry.grid_shape, filter_count)
    filters = to_float32(rng, filter_count, np.prod(geometry.filter_shape) * images.shape[3])
    packed = core.pack_matrix(filters)
    packed.set_training_precision(precision)
    plan = core.plan_convolution(geometry)
    x, delta_rows = images.reshape(3, -1), deltas.reshape(3, -1)
    outputs, input_deltas = np.empty_like(delta_rows), np.empty_like(x)
    gradient = core.zeros_like(packed)
    plan.convolve(packed, None, x, mean=outputs)
    plan.convolve_transposed(packed, None, delta_rows, mean=input_deltas)
    plan.accumulate_filter_gradient(gradient, None, x, delta_rows, 0.5)
    patches = reference.convolve(images, np.eye(filters.shape[1]), geometry)
    expected = [
        (patches @ filters.T).reshape(3, -1),
        reference.convolve_transposed(deltas, filters, geometry).reshape(3, -1),
        0.5 * np.tensordot(deltas, patches, ([0, 1, 2], [0, 1, 2])),
    ]
    return [outputs, input_deltas, gradient.to_numpy()], expected


def assert_close_results(results, expected, tolerance):
    for result, values in zip(results, expected, strict=True):
        assert_allclose(result, values, atol=tolerance * np.abs(values).max())


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_reference_at_any_thread_count(core, name):
    thread_count = core.get_thread_count()
    try:
        core.set_thread_count(1)
        results, expected = run_kernels(core, *CASES[name])
        core.set_thread_count(3)
        parallel_results, _ = run_kernels(core, *CASES[name])
    finally:
        core.set_thread_count(thread_count)
    assert_close_results(results, expected, 1e-5)
    for result, parallel_result in zip(results, parallel_results, strict=True):
        assert_array_equal(result, parallel_result)


@given(
    image_shape=st.tuples(st.integers(9, 20), st.integers(9, 20), st.sampled_from([1, 5, 16])),
    filter_shape=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    strides=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.tuples(st.integers(-2, 6), st.integers(-2, 6)),
    filter_count=st.sampled_from([1, 7, 16]),
)
def test_any_geometry_matches_reference(
    core, image_shape, filter_shape, strides, padding, filter_count
):
    geometry = ConvolutionGeometry(image_shape, filter_shape, strides, padding)
    assert_close_results(*run_kernels(core, geometry, filter_count), 1e-5)


def test_winograd_in_16_bits_is_close_to_reference(core):
    geometry = ConvolutionGeometry((16, 16, 96), (3, 3), padding=(1, 1))
    results, expected = run_kernels(core, geometry, 112, core.REDUCED_PRECISION)
    tolerances = {"float32": 1e-5, "int16": 0.005, "bfloat16": 0.05}
    assert_close_results(results, expected, tolerances[core.REDUCED_PRECISION])


def test_winograd_applies_epilogue(core):
    geometry, filter_count = CASES["winograd"]
    rng = np.random.default_rng(0)
    images = to_float32(rng, 2, *geometry.image_shape)
    filters = to_float32(rng, filter_count, 9 * 16)
    preactivations = reference.convolve(images, filters, geometry).reshape(2, -1)
    bias = to_float32(rng, preactivations.shape[1])
    sample = np.empty(preactivations.shape, np.float32)
    core.plan_convolution(geometry).convolve(
        core.pack_matrix(filters),
        None,
        images.reshape(2, -1),
        Epilogue("relu"),
        bias=bias,
        sample=sample,
    )
    assert_allclose(sample, np.maximum(preactivations + bias, 0), atol=1e-3)
