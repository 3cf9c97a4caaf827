"""The prior on the weights of discretized columns: small, and smooth across adjacent bins.

One-hot units do not know that their bins are ordered. The prior lets neighbors share what they
learn, which matters most for a small table.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from dbnpipe.backend import Float32Array, Float64Array

# The strengths for one epoch at the peak learning rate, with `REFERENCE_ROW_COUNT` rows
REFERENCE_ROW_COUNT = 10_000
CURVATURE_PENALTY = 0.05
DECAY = 0.0003  # more blurs the samples of a large table
MAX_DECAY = 0.03  # it grows with the inverse cube of the row count
REFERENCE_BIN_COUNT = 32


class WeightSmoother:
    """Applies the proximal operator of the prior.

    Parameters
    ----------
    binned_units : sequence of slice
        The visible units of each discretized column.
    row_count : float
        The effective number of training rows.
    strength : float
        A factor of both penalties.
    """

    def __init__(self, binned_units: Sequence[slice], row_count: float, strength: float) -> None:
        self.binned_units = binned_units
        self.curvature_penalty = strength * CURVATURE_PENALTY * REFERENCE_ROW_COUNT / row_count
        self.decay = strength * min(DECAY * (REFERENCE_ROW_COUNT / row_count) ** 3, MAX_DECAY)

    def smooth_weights(self, weights: Float32Array, rate: float) -> Float32Array:
        """Return `weights` after one epoch's shrinkage, at `rate` times the peak learning rate."""
        weights = weights / np.float32(1 + rate * self.decay)
        for units in self.binned_units:
            curvatures, basis = _decompose_curvature(units.stop - units.start)
            smoother = basis / (1 + rate * self.curvature_penalty * curvatures) @ basis.T
            weights[units] = np.einsum("ij,jk->ik", smoother, weights[units])
        return weights


@cache
def _decompose_curvature(bin_count: int) -> tuple[Float64Array, Float64Array]:
    """Return the eigensystem of the sum of squared second differences."""
    differences = np.diff(np.eye(bin_count), 2, axis=0)
    curvatures, basis = np.linalg.eigh(differences.T @ differences)
    return curvatures.clip(min=0) * (bin_count / REFERENCE_BIN_COUNT) ** 3, basis
