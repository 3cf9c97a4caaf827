"""The InfoNCE losses against a NumPy reference."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from dbnpipe.backend.rng import CounterRNG
from dbnpipe.networks.info_nce import InBatchInfoNCE, MemoryBankInfoNCE
from tests.support.numpy_reference import compute_finite_differences

TEMPERATURE = 0.3
ROW_INDICES = np.array([7, 2, 5, 0])
VIEW_COUNT = 2 * len(ROW_INDICES)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def sum_cross_entropies(logits, positive_indices):
    return -log_softmax(logits, axis=1)[np.arange(VIEW_COUNT), positive_indices].sum()


def test_in_batch_gradient_and_metric_match_reference(rng):
    embeddings = rng.normal(size=(VIEW_COUNT, 5))

    def compute_loss(embeddings):
        views = normalize_rows(embeddings)
        logits = views @ views.T / TEMPERATURE - 1e9 * np.eye(VIEW_COUNT)
        return sum_cross_entropies(logits, np.roll(np.arange(VIEW_COUNT), len(ROW_INDICES)))

    loss = InBatchInfoNCE(TEMPERATURE)
    deltas = np.float32(embeddings)
    loss.compute_deltas(deltas, ROW_INDICES)
    (expected_deltas,) = compute_finite_differences(compute_loss, [embeddings])
    assert_allclose(deltas, expected_deltas, atol=1e-4)

    (row_losses,) = loss.compute_metrics(np.float32(embeddings), None).values()
    chance_loss = np.log(VIEW_COUNT - 1)
    expected_loss = compute_loss(embeddings) / VIEW_COUNT
    assert_allclose(row_losses.mean() + chance_loss, expected_loss, atol=1e-4)


def test_memory_bank_gradient_and_update_match_reference(rng):
    embeddings = rng.normal(size=(VIEW_COUNT, 5))
    bank = normalize_rows(rng.normal(size=(9, 5)))

    def compute_loss(embeddings):
        logits = normalize_rows(embeddings) @ bank.T / TEMPERATURE
        return sum_cross_entropies(logits, np.tile(ROW_INDICES, 2))

    loss = MemoryBankInfoNCE(TEMPERATURE, np.float32(bank), len(bank), CounterRNG(0))
    deltas = np.float32(embeddings)
    loss.compute_deltas(deltas, ROW_INDICES)
    (expected_deltas,) = compute_finite_differences(compute_loss, [embeddings])
    assert_allclose(deltas, expected_deltas, atol=1e-4)

    mean_views = normalize_rows(embeddings).reshape(2, len(ROW_INDICES), -1).mean(axis=0)
    bank[ROW_INDICES] = normalize_rows(bank[ROW_INDICES] + mean_views)
    assert_allclose(loss.bank, bank, atol=1e-5)
