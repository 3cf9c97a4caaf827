"""The functions of cython_api.pxd, called from a compiled user module."""

import importlib.util
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from dbnpipe import kernels
from dbnpipe.backend.cpu import core
from tests.kernels.test_propagation import ACTIVATIONS
from tests.support.numpy_reference import to_float32


@pytest.fixture(scope="module")
def user_module(tmp_path_factory):
    directory = tmp_path_factory.mktemp("user_module")
    source = Path(__file__).with_name("user_module.pyx").copy_into(directory)
    cython = [sys.executable, "-m", "cython", "-I", kernels.get_include(), source]
    subprocess.run(cython, cwd=directory, check=True)
    flags = ["-O0", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    if sys.platform == "darwin":
        flags += ["-undefined", "dynamic_lookup"]
    elif core.OPENMP:
        flags.append("-fopenmp")
    library = source.with_suffix(".so")
    compiler = shlex.split(sysconfig.get_config_var("CC"))
    subprocess.run([*compiler, *flags, source.with_suffix(".c"), "-o", library], check=True)
    spec = importlib.util.spec_from_file_location("user_module", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_in_place_matches_numpy(user_module, rng, activation):
    x = to_float32(rng, 37)
    expected = ACTIVATIONS[activation](x)
    user_module.apply_activation(x, user_module.ACTIVATIONS[activation], x, None, 0)
    assert_allclose(x, expected, atol=2e-6)


def test_samples_equal_those_of_python_functions(user_module, rng):
    x = to_float32(rng, 21, 13)
    samples = np.empty_like(x)
    user_module.apply_activation(x, user_module.ACTIVATIONS["tanh"], None, samples, 1)
    assert_array_equal(samples, kernels.sample_spin(x, 1))
    user_module.apply_activation(x, user_module.ACTIVATIONS["identity"], None, samples, 2)
    assert_array_equal(samples, kernels.sample_gaussian(x, 2))
    user_module.sample_bernoulli(expit(x), samples, 3)
    assert_array_equal(samples, kernels.sample_bernoulli(expit(x), 3))
    expected = kernels.sample_categorical(x, 4)
    user_module.sample_categorical(x, x, 4)
    assert_array_equal(x, expected)


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "identity", "relu"])
@pytest.mark.parametrize("row_count", [0, 5, 40])  # dot products or tiles, on the way down
@pytest.mark.parametrize("is_up", [True, False])
def test_propagation_matches_numpy_and_python_samples(
    user_module, rng, is_up, row_count, activation
):
    values = to_float32(rng, 45, 70) / 5
    weights = kernels.PackedWeights(values)
    matrix = values if is_up else values.T
    x = to_float32(rng, row_count, len(matrix))
    bias = to_float32(rng, matrix.shape[1])
    betas = rng.random(row_count, np.float32)
    means, samples = np.empty((2, row_count, len(bias)), np.float32)
    activation_code = user_module.ACTIVATIONS[activation]
    user_module.propagate(is_up, weights, x, bias, betas, activation_code, means, samples, 5)

    assert_allclose(means, ACTIVATIONS[activation](betas[:, None] * (x @ matrix + bias)), atol=1e-5)
    propagate = kernels.propagate_up if is_up else kernels.propagate_down
    _, expected = propagate(x, weights, bias, activation, sample=True, beta=betas, seed=5)
    assert_array_equal(samples, expected)


@pytest.mark.parametrize("row_count", [0, 7, 300])
def test_update_matches_numpy_and_is_visible_to_gibbs(user_module, rng, row_count):
    values = to_float32(rng, 45, 70)
    weights = kernels.PackedWeights(values)
    biases = (np.zeros(45), np.zeros(70))
    kernels.gibbs(np.ones(45), weights, *biases)  # caches the transposed weights
    v, h, scales = (to_float32(rng, row_count, *shape) for shape in [(45,), (70,), ()])
    user_module.update_weights(weights, v, h, scales)
    assert_allclose(weights.to_numpy(), values + v.T * scales @ h, atol=1e-4)
    assert_array_equal(
        kernels.gibbs(np.ones(45), weights, *biases, seed=0),
        kernels.gibbs(np.ones(45), weights.to_numpy(), *biases, seed=0),
    )


def test_propagation_runs_inside_prange(user_module, rng):
    values = to_float32(rng, 45, 70) / 5
    v = to_float32(rng, 600, 45)
    expected = expit(expit(v @ values) @ values.T)
    h = np.empty((600, 70), np.float32)
    sigmoid = user_module.ACTIVATIONS["sigmoid"]
    user_module.reconstruct_in_parallel(kernels.PackedWeights(values), v, h, sigmoid)
    assert_allclose(v, expected, atol=1e-5)


def test_invalid_arguments_raise_exceptions(user_module):
    x = np.zeros((3, 3), np.float32)
    with pytest.raises(ValueError, match=r"activation must be .* got 9"):
        user_module.reconstruct_in_parallel(kernels.PackedWeights(x), x, x.copy(), 9)
    with pytest.raises(TypeError, match="weights must be PackedWeights"):
        user_module.update_weights(x, x, x, x[0])
    with pytest.raises(ValueError, match="samples must be NULL"):
        user_module.apply_activation(x, user_module.ACTIVATIONS["softplus"], None, x, 0)
    with pytest.raises(ValueError, match="category_count"):
        user_module.sample_categorical(x[:, :0], x, 0)
