"""Invalid arguments raise an error that names them, before any kernel runs."""

import re

import numpy as np
import pytest

from dbnpipe.backend import Epilogue, OptimizerStep
from tests.support.numpy_reference import to_float32


def assert_raises(error_type, message, function, *arguments, **keywords):
    with pytest.raises(error_type, match=re.escape(message)):
        function(*arguments, **keywords)


def test_matmul_rejects_invalid_arrays(core, rng):
    matrix = core.create_matrix(5, 3)
    matmul = matrix.matmul
    x = to_float32(rng, 2, 5)
    out = to_float32(rng, 2, 3)
    read_only = out.copy()
    read_only.flags.writeable = False
    assert_raises(ValueError, "x has shape (2, 3), expected (any, 5)", matmul, out, mean=out)
    assert_raises(ValueError, "mean has shape (2, 5), expected (2, 3)", matmul, x, mean=x)
    assert_raises(ValueError, "bias has shape (5,), expected (3,)", matmul, x, bias=x[0], mean=out)
    assert_raises(ValueError, "mean must be writable", matmul, x, mean=read_only)
    assert_raises(TypeError, "float32, got dtype float64", matmul, x.astype(float), mean=out)
    assert_raises(ValueError, "x must have contiguous rows", matmul, np.asfortranarray(x), mean=out)
    assert_raises(ValueError, "x has shape (2, 5)", matrix.matmul_transposed, x, mean=x)


def test_optimizer_step_rejects_mismatched_shapes(core, rng):
    matrix = core.create_matrix(5, 3)
    x = to_float32(rng, 2, 5)
    deltas = to_float32(rng, 2, 3)
    step = OptimizerStep(1)
    with pytest.raises(ValueError, match="inputs has shape"):
        core.apply_optimizer_step(step, matrix, [(x[:1], deltas, 1)])
    with pytest.raises(ValueError, match="first_moment has shape"):
        core.apply_optimizer_step(step, matrix, [(x, deltas, 1)], core.create_matrix(3, 5))
    with pytest.raises(ValueError, match="gradient has shape"):
        core.apply_optimizer_step(step, matrix, x)
    with pytest.raises(TypeError, match="tuple of 3 items"):
        core.apply_optimizer_step(step, matrix, [(x, deltas)])


def test_index_arguments_are_range_checked(core, rng):
    x = to_float32(rng, 2, 3)
    out = x.copy()
    with pytest.raises(IndexError, match=r"labels\[1\] is 3"):
        core.softmax_cross_entropy(x, np.array([0, 3]), deltas=out)
    with pytest.raises(IndexError, match=r"indices\[1\] is -1"):
        core.gather_rows(x, np.array([0, -1]), out)
    with pytest.raises(TypeError):
        core.gather_rows(x, None, out)


def test_create_matrix_rejects_empty_shape(core):
    assert_raises(ValueError, "got shape (0, 3)", core.create_matrix, 0, 3)


def test_epilogue_rejects_unknown_names(core):
    assert_raises(ValueError, "got 'gelu'", core.apply_elementwise, 0, Epilogue("gelu"))
    assert_raises(ValueError, "noise must be one of", core.apply_elementwise, 0, Epilogue(noise=""))
    assert_raises(TypeError, "epilogue must be a tuple", core.apply_elementwise, 0, None)
