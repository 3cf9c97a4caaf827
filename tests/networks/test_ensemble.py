"""The folds of an ensemble, and the gradient of its members."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.embedding import Embedding
from dbnpipe.layers.network import Layer, Network
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.ensemble import EnsembleObjective, assign_folds
from dbnpipe.networks.losses import SquaredError
from tests.support.embedding_reference import create_random_problem


@given(st.integers(1, 200), st.integers(2, 12), st.floats(0, 1), st.integers(1, 400))
def test_folds_keep_equal_keys_together(row_count, fold_count, first_fraction, key_count):
    rng = np.random.default_rng(row_count)
    keys = rng.integers(key_count, size=row_count).astype(np.uint64)
    is_first = keys < first_fraction * key_count
    folds = assign_folds(keys, is_first, fold_count)
    assert not folds[is_first].any()
    assert set(folds) == set(range(folds.max() + 1)) <= set(range(fold_count))
    assert len(set(zip(keys, folds, strict=True))) == len(set(keys))


def test_folds_of_distinct_keys_have_equal_sizes(rng):
    folds = assign_folds(rng.permutation(103).astype(np.uint64), np.arange(103) < 10, 5)
    assert set(np.bincount(folds)) == {20, 21}


def test_weighted_gradient_matches_finite_differences(rng):
    members = []
    batch = []
    for _ in range(2):
        layout, x = create_random_problem(rng, 12, 4)
        table = CPU.pack_matrix(0.3 * rng.normal(size=(layout.inputs[:, 3].sum(), 3)))
        embedding = Embedding(table, *layout)
        width = embedding.shape[1]
        dense = Network.create_random([width, 5, 1], ["tanh", "identity"], CounterRNG(0))
        network = Network([Layer(embedding, np.zeros(width, np.float32), "identity")]) + dense
        members.append(Backpropagation("test", network, SquaredError(), [], CounterRNG(0)))
        batch += [x, *rng.random((2, 12, 1), np.float32)]
    objective = EnsembleObjective(members, 0)

    def compute_loss(parameter, values):
        CPU.assign(parameter, values)
        return len(members) * objective.compute_metrics(batch)["squared_error"].sum(dtype=float)

    for parameter, gradient in objective.compute_gradients(batch, 1.0):
        dense_gradient = CPU.zeros_like(parameter)
        CPU.accumulate_gradient(dense_gradient, gradient)
        values = CPU.copy_to_host(parameter)
        step = 0.003 * rng.standard_normal(values.shape, np.float32)
        change = compute_loss(parameter, values + step) - compute_loss(parameter, values - step)
        CPU.assign(parameter, values)
        assert_allclose(2 * np.vdot(CPU.copy_to_host(dense_gradient), step), change, 0.02, 2e-4)
