"""A small distribution with known probabilities, and RBM settings that learn it quickly."""

import numpy as np
from scipy.special import softmax

from tests.support.numpy_reference import enumerate_binary_states, joint_distribution

GENERATIVE_SETTINGS = {
    "optimizer": "adamw",
    "learning_rate": 0.01,
    "batch_size": 50,
    "centering": True,
    "k": 3,
}

# Six bits, of which the last three mostly repeat the first three
PAIRED_STATES = enumerate_binary_states(6)
PAIRED_PROBABILITIES = softmax(
    2.0 * (PAIRED_STATES[:, :3] == PAIRED_STATES[:, 3:]).sum(1) + PAIRED_STATES[:, 0]
)


def sample_paired_bits(rng, row_count):
    """Draw rows of `PAIRED_STATES` with `PAIRED_PROBABILITIES`."""
    return rng.choice(PAIRED_STATES, row_count, p=PAIRED_PROBABILITIES)


def compute_joint_distribution(rbm):
    """Return p[v, h] of a fitted binary `RBM`, in float64."""
    parameters = (rbm.components_.T, rbm.intercept_visible_, rbm.intercept_hidden_)
    return joint_distribution(*(parameter.astype(float) for parameter in parameters))


def sample_clusters(rng, row_count):
    """Return 40 noisy bits from three clusters of 20, 30 and 50%, and the centers as -1 and 1."""
    centers = rng.random((3, 40)) < 0.5
    labels = rng.choice(3, row_count, p=[0.2, 0.3, 0.5])
    rows = centers[labels] ^ (rng.random((row_count, 40)) < 0.08)
    return rows.astype(np.float32), 2.0 * centers - 1
