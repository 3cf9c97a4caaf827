"""The embedding kernels, against a product with an explicit design matrix."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dbnpipe.backend import EmbeddingFactors, EmbeddingKind, EmbeddingLayout, OptimizerStep
from tests.support.embedding_reference import check_embedding_kernels, create_random_problem


@settings(max_examples=20)
@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 16))
@example(600, 5, 8)
def test_embedding_kernels_match_numpy(core, row_count, input_count, size):
    check_embedding_kernels(core, np.random.default_rng(row_count), row_count, input_count, size)


def test_embedding_does_not_depend_on_the_thread_count(core, rng):
    layout, x = create_random_problem(rng, 500, 30)
    values = rng.standard_normal((layout.inputs[:, 3].sum(), 5), np.float32)
    results = []
    previous_count = core.get_thread_count()
    for thread_count in (1, 3, previous_count):
        core.set_thread_count(thread_count)
        table = core.pack_matrix(values)
        out = core.allocate_aligned(500, 5 * (layout.inputs[:, 1].max() + 1))
        core.embed_rows(table, layout, x, out)
        core.apply_optimizer_step(OptimizerStep(0.1), table, EmbeddingFactors(layout, x, out, 1.0))
        results.append(table.to_numpy())
    assert_array_equal(results[0], results[1])


@pytest.mark.parametrize("kind", [EmbeddingKind.SPLINE, EmbeddingKind.LOOKUP])
def test_nonfinite_input_selects_no_row_out_of_bounds(core, kind):
    x = np.float32([[np.nan], [np.inf], [-np.inf], [3e38]])
    out = np.empty((4, 1), np.float32)
    layout = EmbeddingLayout(np.array([[kind, 0, 0, 2]]), 1.0, 0.5)
    core.embed_rows(core.pack_matrix([[1], [2]]), layout, x, out)
    assert_array_equal(out[:, 0], [1, 2, 1, 2] if kind == EmbeddingKind.SPLINE else [0] * 4)


@pytest.mark.parametrize(
    "row", [[3, 0, 0, 1], [0, 1, 0, 1], [0, 0, 0, 2], [1, 0, 0, 4], [2, 0, 3, 3], [2, 0, -1, 1]]
)
def test_invalid_layout_is_rejected(core, row):
    x, out = np.zeros((1, 1), np.float32), np.zeros((1, 2), np.float32)
    with pytest.raises(ValueError, match=r"layout.inputs\[0\]"):
        core.embed_rows(core.create_matrix(5, 2), EmbeddingLayout(np.array([row]), 1, 1), x, out)
