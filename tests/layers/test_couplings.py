"""Each type of coupling against an equivalent dense matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe.backend import CPU, Epilogue, GradientFactors
from dbnpipe.errors import InputError
from dbnpipe.layers.convolution import Convolution
from dbnpipe.layers.dense import Dense, LateralWeights
from dbnpipe.layers.factory import create_zeroed_coupling
from dbnpipe.layers.tiled import TiledWeights
from tests.support.numpy_reference import convolve, materialize_gradient, to_float32

ROW_COUNT = 5
COUPLING_FACTORIES = {
    "dense": lambda: Dense.create_zeroed(7, 4),
    "transposed": lambda: Dense(CPU.create_matrix(4, 7), transposed=True),
    "tiled": lambda: TiledWeights.create_zeroed([4, 5, 2], 1, 8),
    "convolution": lambda: Convolution.create_zeroed([5, 5, 2], 3, 2, 2, unpooled=True),
}


@pytest.fixture(params=COUPLING_FACTORIES)
def coupling(request, rng):
    coupling = COUPLING_FACTORIES[request.param]()
    coupling.weights.assign(to_float32(rng, *coupling.weights.shape))
    return coupling


def compute_dense_equivalent(coupling):
    if not isinstance(coupling, Convolution):
        return coupling.to_numpy().astype(float)
    identity = np.eye(coupling.shape[0])
    geometry = (coupling.image_shape, coupling.filter_size, coupling.pool_size)
    return convolve(identity, coupling.get_filters(), *geometry, unpooled=True)


@pytest.mark.parametrize("is_incremental", [None, (False, False), (True, False), (False, True)])
def test_propagation_matches_dense_equivalent(coupling, rng, is_incremental):
    matmuls = coupling
    if is_incremental is not None:
        matmuls = coupling.prepare_matmuls(ROW_COUNT, 10, is_incremental)
    weights = compute_dense_equivalent(coupling)
    for matmul, matrix in [(matmuls.propagate_up, weights), (matmuls.propagate_down, weights.T)]:
        x = to_float32(rng, ROW_COUNT, matrix.shape[0])
        bias = to_float32(rng, matrix.shape[1])
        mean = CPU.allocate_aligned(ROW_COUNT, matrix.shape[1])
        matmul(x, Epilogue("tanh"), bias=bias, mean=mean)
        assert_allclose(mean, np.tanh(x @ matrix + bias), atol=2e-5)


@pytest.mark.parametrize("scale", [0.5, np.linspace(-1, 1, ROW_COUNT, dtype=np.float32)])
def test_weight_gradient_is_mean_over_positions(coupling, rng, scale):
    inputs = to_float32(rng, ROW_COUNT, coupling.shape[0])
    deltas = to_float32(rng, ROW_COUNT, coupling.shape[1])
    gradient = coupling.compute_weight_gradient([GradientFactors(inputs, deltas, scale)])
    # The function is linear in the weights, so its value is its gradient times the weights.
    value = np.sum(scale * np.sum(inputs @ compute_dense_equivalent(coupling) * deltas, axis=1))
    actual = np.sum(materialize_gradient(gradient) * coupling.weights.to_numpy())
    assert actual == pytest.approx(value / coupling.position_count, abs=1e-4)


def test_only_untransposed_dense_accepts_csr():
    names = [name for name, create in COUPLING_FACTORIES.items() if create().accepts_csr]
    assert names == ["dense"]


def test_symmetrize_averages_triangles_and_clears_diagonal():
    lateral = LateralWeights.create_zeroed(2)
    lateral.weights.assign(np.float32([[1, 2], [4, 8]]))
    lateral.symmetrize()
    assert_array_equal(lateral.to_numpy(), [[0, 3], [3, 0]])


@pytest.mark.parametrize(
    ("overlap", "filter_shape"),
    [(0, [4, 5, 1]), (0.5, [6, 8, 1]), (2, [5, 6, 1]), (99, [8, 10, 1])],
)
def test_overlap_determines_tile_shape(overlap, filter_shape):
    coupling = create_zeroed_coupling(80, 12, [8, 10, 1], overlap)
    assert coupling.filter_shape == filter_shape
    assert coupling.shape == (80, 12)


def test_convolution_rejects_small_image():
    with pytest.raises(InputError, match="3 x 9 pixels is too small for filter_size 3 and pool 2"):
        Convolution.create_zeroed([3, 9, 1], 1, 3, 2)
