"""Replicated softmax units, against an enumeration of word sequences."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import chisquare

from dbnpipe import RBM
from dbnpipe.errors import InputError


def test_multinomial_kernel_keeps_totals_and_follows_probabilities(core):
    probabilities = np.tile(np.float32([0, 0.2, 0.5, 0, 0.3, 0]), (300, 1))
    totals = np.arange(300)
    counts = np.empty_like(probabilities)
    core.sample_multinomial(probabilities, totals, counts, 1)
    assert_array_equal(counts.sum(axis=1), totals)
    assert not counts[:, [0, 3, 5]].any()
    observed = counts[:, [1, 2, 4]].sum(axis=0, dtype=float)
    assert chisquare(observed, totals.sum() * np.array([0.2, 0.5, 0.3])).pvalue > 1e-3


def test_free_energy_and_samples_match_enumeration(rng):
    model = RBM(2, visible="replicated_softmax", n_iter=1, random_state=0)
    model.fit(rng.multinomial(4, [0.3, 0.3, 0.4], 50))
    model.components_ = rng.normal(0, 0.5, (2, 3))
    documents = np.eye(3)[list(itertools.product(range(3), repeat=4))].sum(axis=1)
    preactivations = documents @ model.components_.T + model.intercept_hidden_
    log_weights = documents @ model.intercept_visible_ + np.logaddexp(0, preactivations).sum(axis=1)
    assert_allclose(model.free_energy(documents), -log_weights, atol=1e-4)

    samples = model.sample(10_000, n_sweeps=30)
    keys, indices = np.unique(documents @ [25, 5, 1], return_inverse=True)
    observed = (samples @ [25, 5, 1] == keys[:, None]).sum(axis=1)
    assert chisquare(observed, 10_000 * np.bincount(indices, softmax(log_weights))).pvalue > 1e-3


@pytest.mark.parametrize("method", ["cd", "pcd"])
def test_features_separate_topics_of_documents_of_any_length(rng, method):
    topics = rng.integers(2, size=400)
    lengths = rng.integers(10, 200, 400)
    counts = rng.multinomial(lengths, rng.dirichlet(np.ones(30), 2)[topics])
    model = RBM(4, visible="replicated_softmax", method=method, random_state=0)
    features = model.fit_transform(scipy.sparse.csr_array(counts))
    assert np.abs(np.corrcoef(features.T, topics)[-1, :-1]).max() > 0.9
    assert_array_equal(model.sample(start=counts[:5]).sum(axis=1), lengths[:5])
    assert set(model.sample(20).sum(axis=1)) <= set(lengths)


@pytest.mark.parametrize(
    ("value", "message"),
    [(-1, "nonnegative integers"), (0.5, "got 0.5"), (np.nan, "missing"), (1e7, "limit")],
)
def test_invalid_counts_are_rejected(value, message):
    with pytest.raises(InputError, match=message):
        RBM(2, visible="replicated_softmax").fit([[1, 2], [value, 0]])
