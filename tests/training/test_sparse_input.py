"""Training on CSR batches, against the same steps on dense ones."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from dbnpipe import DBNClassifier
from dbnpipe.backend import CPU, CsrBatch, GradientFactors, OptimizerStep
from dbnpipe.preprocessing.column_statistics import ColumnStatistics
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.utils.blockwise import RowSubset


def create_batch(rows, interval):
    intervals = np.full(rows.shape[1], interval, np.float32)
    return CsrBatch(rows.indptr.astype(np.intp), rows.indices.astype(np.intp), rows.data, intervals)


@pytest.mark.parametrize("moment_count", [0, 1, 2])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_update_equals_the_dense_one_on_present_columns(moment_count, thread_count):
    rng = np.random.default_rng(0)
    rows = scipy.sparse.random_array((40, 900), density=0.03, format="csr", dtype="f", rng=rng)
    deltas = rng.standard_normal((40, 77), np.float32)
    initial = rng.random((1 + moment_count, 900, 77), np.float32)
    step = OptimizerStep(0.1, 0.2, 0.9, 0.99, step_count=3, l1_threshold=0.01)

    def take_step(inputs):
        weights, *moments = map(CPU.pack_matrix, initial)
        CPU.apply_optimizer_step(step, weights, [GradientFactors(inputs, deltas, 0.5)], *moments)
        return np.array([matrix.to_numpy() for matrix in (weights, *moments)])

    is_present = rows.toarray().any(axis=0)[:, None]
    expected = np.where(is_present, take_step(rows.toarray()), initial)
    with threadpool_limits(thread_count):
        assert_allclose(take_step(create_batch(rows, 1)), expected, atol=1e-5)


@pytest.mark.parametrize("moment_count", [0, 1, 2])
def test_rare_column_moves_as_far_as_with_dense_steps(moment_count):
    interval = 20
    present = scipy.sparse.csr_array(np.ones((1, 1), np.float32))
    deltas = np.float32([[1, -3]])
    dense, sparse = ([CPU.create_matrix(1, 2) for _ in range(1 + moment_count)] for _ in range(2))
    for index in range(30 * interval):
        corrections = 1 / (1 - np.float32([0.9, 0.999]) ** (index + 1))
        step = OptimizerStep(0, 0.05, 0.9, 0.999, variables=np.float32([0.01, 0, *corrections]))
        is_present = index % interval == 0
        factors = GradientFactors(present.toarray() * is_present, deltas, 1)
        CPU.apply_optimizer_step(step, dense[0], [factors], *dense[1:])
        if is_present:
            factors = GradientFactors(create_batch(present, interval), deltas, 1)
            CPU.apply_optimizer_step(step, sparse[0], [factors], *sparse[1:])
    assert_allclose(sparse[0].to_numpy(), dense[0].to_numpy(), rtol=0.03)


def test_classifier_learns_without_making_rows_dense(monkeypatch):
    rng = np.random.default_rng(0)
    rows = scipy.sparse.random_array((3000, 500), density=0.02, format="csr", rng=rng)
    labels = rows @ rng.normal(size=500) > 0
    model = DBNClassifier((16,), init="random", input_dropout=0.1, n_iter=10, random_state=0)
    dense_accuracy = model.fit(rows[:2500].toarray(), labels[:2500]).score(
        rows[2500:], labels[2500:]
    )

    scaled_counts = []
    scale_rows = Preprocessor.scale_rows

    def count_scaled_rows(self, block):
        scaled_counts.append(block.shape[0])
        return scale_rows(self, block)

    monkeypatch.setattr(Preprocessor, "scale_rows", count_scaled_rows)
    model.fit(rows[:2500], labels[:2500])
    assert sum(scaled_counts) <= 2500
    assert model.score(rows[2500:], labels[2500:]) > max(dense_accuracy - 0.02, 0.8)


def test_batch_slice_selects_rows():
    rows = scipy.sparse.random_array((9, 7), density=0.3, format="csr", dtype="f", rng=0)
    part = create_batch(rows, 1)[3:12]
    actual = scipy.sparse.csr_array((part.data, part.indices, part.indptr), (6, 7))
    assert_array_equal(actual.toarray(), rows[3:].toarray())


def test_sparse_column_statistics_match_numpy():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(50, 6)) * (rng.random((50, 6)) < 0.3)
    values[:, 0] = 0
    values[:, 1] = rng.uniform(1, 2, 50)
    values[::7, 2] = np.nan
    statistics = ColumnStatistics(RowSubset(scipy.sparse.csr_array(values), np.arange(5, 50)))
    values = values[5:]
    assert_allclose(statistics.minimums, np.nanmin(values, axis=0))
    assert_allclose(statistics.maximums, np.nanmax(values, axis=0))
    assert_allclose(statistics.means, np.nanmean(values, axis=0))
    assert_allclose(statistics.stds, np.nanstd(values, axis=0))
    assert_array_equal(statistics.observed_counts, np.isfinite(values).sum(axis=0))
    assert statistics.density == np.mean(values != 0)
