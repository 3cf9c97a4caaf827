"""Tiled and convolutional couplings, against their equivalent dense matrices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe.backend import GradientFactors
from dbnpipe.layers.convolution import Convolution
from dbnpipe.layers.tiled import TiledWeights
from tests.support.exact_reference import expand_to_dense
from tests.support.numpy_reference import materialize_gradient, to_float32


@given(
    height=st.integers(3, 12),
    width=st.integers(3, 12),
    channel_count=st.integers(1, 3),
    filter_count=st.integers(1, 20),
    size=st.integers(1, 3),  # the overlap of tiles, or the side of a filter
    is_tiled=st.booleans(),
)
def test_shared_weights_match_dense_expansion(
    height, width, channel_count, filter_count, size, is_tiled
):
    rng = np.random.default_rng(height)
    image_shape = [height, width, channel_count]
    if is_tiled:
        coupling = TiledWeights.create_zeroed(image_shape, size, 4 * filter_count)
    else:
        pool_size = 2 if min(height, width) > size else 1
        coupling = Convolution.create_zeroed(
            image_shape, filter_count, size, pool_size, unpooled=True
        )
    weights = to_float32(rng, *coupling.weights.shape)
    coupling.weights.assign(weights)
    dense = expand_to_dense(coupling, weights)
    lower, lower_output = to_float32(rng, 2, 5, dense.shape[0])
    upper, upper_output = to_float32(rng, 2, 5, dense.shape[1])

    coupling.propagate_up(lower, bias=upper, mean=upper_output)
    assert_allclose(upper_output, lower @ dense + upper, atol=1e-4)
    coupling.propagate_down(upper, bias=lower[0], mean=lower_output)
    assert_allclose(lower_output, upper @ dense.T + lower[0], atol=1e-4)

    factors = [GradientFactors(lower, upper, 2)]
    gradient = materialize_gradient(coupling.compute_weight_gradient(factors))
    direction = to_float32(rng, *weights.shape)
    derivative = 2 * (lower @ expand_to_dense(coupling, direction) * upper).sum()
    expected = derivative / coupling.position_count
    assert (gradient * direction).sum() == pytest.approx(expected, abs=2e-3)

    if is_tiled:
        assert_array_equal(coupling.to_numpy(), dense)
        assert np.abs(dense).sum(1).all(), "a pixel is not covered by any tile"
