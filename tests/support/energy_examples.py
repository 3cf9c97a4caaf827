"""Energies with known densities."""

import numpy as np

from dbnpipe.energies import Custom

MEAN = np.array([1.0, -0.5, 0.3])
COVARIANCE = np.array([[1.5, 0.6, -0.3], [0.6, 0.8, 0.1], [-0.3, 0.1, 0.6]])


def create_quadratic_energy(**overrides):
    """Return a 3-D unit Gaussian with a trainable center. `overrides` replace its functions."""
    functions = {
        "energy": lambda x, center: np.square(x - center).sum(axis=1) / 2,
        "by_rows": lambda x, center: x - center,
        "by_values": lambda x, weights, center: [-weights @ (x - center)],
    }
    return Custom(**functions | overrides, values=[np.zeros(3)])
