"""Loss functions and their gradients, against SciPy."""

import numpy as np
from hypothesis import given
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax

from dbnpipe.backend import Epilogue
from tests.backend.helpers import ROW_COUNTS, UNIT_COUNTS, allocate_guarded, assert_guard_intact
from tests.support.numpy_reference import to_float32


@given(ROW_COUNTS, UNIT_COUNTS)
def test_softmax_cross_entropy_matches_scipy(core, row_count, class_count):
    rng = np.random.default_rng(row_count)
    logits = to_float32(rng, row_count, class_count) * 30 - 200
    labels = rng.integers(class_count, size=row_count)
    deltas = allocate_guarded(row_count, class_count)
    losses = np.empty(row_count, np.float32)
    core.softmax_cross_entropy(logits, labels, deltas=deltas, losses=losses)
    log_probabilities = log_softmax(logits.astype(float), axis=1)
    assert_allclose(deltas, np.exp(log_probabilities) - np.eye(class_count)[labels], atol=1e-5)
    assert_allclose(losses, -log_probabilities[np.arange(row_count), labels], atol=1e-4)
    assert_guard_intact(deltas)


@given(ROW_COUNTS, UNIT_COUNTS)
def test_reconstruction_losses_match_scipy(core, row_count, unit_count):
    rng = np.random.default_rng(row_count)
    logits = to_float32(rng, row_count, unit_count) * 5
    targets = rng.random((row_count, unit_count), np.float32)
    deltas = np.empty_like(logits)
    losses = np.empty(row_count, np.float32)
    mean = expit(logits.astype(float))
    sigmoid = Epilogue("sigmoid")

    core.compute_reconstruction_loss(
        logits, targets, sigmoid, squared=False, deltas=deltas, losses=losses
    )
    cross_entropy = -targets * np.log(mean) - (1 - targets) * np.log1p(-mean)
    assert_allclose(losses, cross_entropy.sum(1), rtol=1e-4)
    assert_allclose(deltas, mean - targets, atol=1e-6)

    core.compute_reconstruction_loss(
        logits, targets, sigmoid, squared=True, deltas=deltas, losses=losses
    )
    assert_allclose(losses, ((mean - targets) ** 2).sum(1), rtol=1e-4, atol=1e-6)
    assert_allclose(deltas, 2 * (mean - targets) * mean * (1 - mean), atol=1e-6)
