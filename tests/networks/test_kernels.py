"""The convolution, image warping and column norm kernels, on each instruction set."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dbnpipe.backend import ConvolutionGeometry, Epilogue
from tests.support import numpy_reference
from tests.support.numpy_reference import to_float32


@given(
    row_count=st.integers(1, 20),
    margin=st.integers(0, 12),
    channel_count=st.integers(1, 24),
    filter_count=st.integers(1, 40),
    filter_size=st.integers(1, 3),
    pool_size=st.integers(1, 3),
    unpooled=st.booleans(),
)
@example(
    row_count=3,
    margin=2,
    channel_count=2,
    filter_count=230,
    filter_size=3,
    pool_size=2,
    unpooled=False,
)
@example(
    row_count=2,
    margin=24,
    channel_count=1,
    filter_count=20,
    filter_size=3,
    pool_size=1,
    unpooled=False,
)
def test_convolution_and_its_gradients_match_reference(
    core, row_count, margin, channel_count, filter_count, filter_size, pool_size, unpooled
):
    rng = np.random.default_rng(row_count)
    min_side = filter_size + pool_size - 1
    image_shape = (min_side + margin, min_side + margin // 2, channel_count)
    x = to_float32(rng, row_count, np.prod(image_shape))
    filters = to_float32(rng, filter_count, filter_size**2 * channel_count) / 4
    packed_filters = core.pack_matrix(filters)
    plan = core.plan_convolution(
        ConvolutionGeometry(
            image_shape, (filter_size, filter_size), pool_size=pool_size, unpooled=unpooled
        )
    )
    bias = np.tile(to_float32(rng, filter_count), plan.position_count)
    mean, argmax_indices, deltas = to_float32(rng, 3, row_count, len(bias))

    def convolve_reference(x, filters):
        return numpy_reference.convolve(x, filters, image_shape, filter_size, pool_size, unpooled)

    plan.convolve(packed_filters, argmax_indices, x, Epilogue("tanh"), bias=bias, mean=mean)
    preactivations = convolve_reference(x, filters)
    assert_allclose(mean, np.tanh(preactivations + bias), atol=2e-5)

    input_gradient = np.empty_like(x)
    plan.convolve_transposed(packed_filters, argmax_indices, deltas, mean=input_gradient)
    half_filter_gradient = core.create_matrix(*filters.shape)
    plan.accumulate_filter_gradient(half_filter_gradient, argmax_indices, x, deltas, 0.5)

    # While the maxima stay in place, the output is linear in the images and in the filters.
    x_step = rng.normal(size=x.shape) * 1e-8
    filter_step = rng.normal(size=filters.shape) * 1e-8
    cases = [
        (x + x_step, filters, input_gradient * x_step),
        (x, filters + filter_step, 2 * half_filter_gradient.to_numpy() * filter_step),
    ]
    for perturbed_x, perturbed_filters, expected_terms in cases:
        differences = convolve_reference(perturbed_x, perturbed_filters) - preactivations
        tolerance = 1e-4 * np.abs(expected_terms).sum() + 1e-13
        assert (deltas * differences).sum() == pytest.approx(expected_terms.sum(), abs=tolerance)


@given(height=st.integers(1, 9), width=st.integers(1, 9), channel_count=st.integers(1, 3))
def test_warp_images_interpolates_bicubically(core, height, width, channel_count):
    rng = np.random.default_rng(height)
    images = to_float32(rng, 3, height, width, channel_count)
    y_coordinates, x_coordinates = 4 + 3 * to_float32(rng, 2, 3, height * width)
    warped = np.empty((3, images[0].size), np.float32)

    core.warp_images(images.reshape(3, -1), images.shape[1:], y_coordinates, x_coordinates, warped)

    for index, image in enumerate(images):
        expected = numpy_reference.warp_image(image, y_coordinates[index], x_coordinates[index])
        assert_allclose(warped[index], expected.ravel(), atol=1e-5)


def test_column_norms_scaling_and_clipping_match_numpy(core, rng):
    weights = to_float32(rng, 70, 150) * rng.random(150, np.float32)
    norms = np.linalg.norm(weights, axis=0)
    matrix = core.pack_matrix(weights)
    assert_allclose(matrix.compute_squared_column_norms(), norms**2, rtol=1e-5)

    factors = to_float32(rng, 150)
    scaled = core.create_matrix(70, 150)
    matrix.scale_columns(factors, scaled)
    assert_allclose(scaled.to_numpy(), weights * factors, rtol=1e-6)

    matrix.clip_column_norms(4)
    assert_allclose(matrix.to_numpy(), weights * np.minimum(1, 4 / norms), rtol=1e-5)
