"""Weights that calibrate Gibbs chains to the training data.

Persistent chains cover the modes, but hold their proportions only to within several percent, and
drift further once training has stopped. An exponential tilt along the chains' principal axes, on
which modes separate, removes that error.
"""

import numpy as np
from scipy.special import softmax

from dbnpipe.backend import Float32Array, Float64Array

AXIS_COUNT = 8
RIDGE = 0.05  # bounds the tilt if no weights can reach the data's means
NEWTON_STEP_COUNT = 12
MAX_STEP_LENGTH = 0.5


class ChainCalibrator:
    """Weights chains so that their mean approaches `data_means` along the axes of `visible`.

    Units whose `data_means` are NaN are ignored.
    """

    def __init__(self, visible: Float32Array, data_means: Float32Array) -> None:
        centered = (visible - visible.mean(axis=0)) * ~np.isnan(data_means)
        _, singular_values, axes = np.linalg.svd(centered, full_matrices=False)
        stds = singular_values[:AXIS_COUNT] / np.sqrt(len(visible))
        is_used = stds > 1e-4 * (stds[0] + 1)
        self.projection = axes[:AXIS_COUNT][is_used] / stds[is_used, None]
        self.target = self.projection @ np.nan_to_num(data_means)

    def compute_log_weights(self, visible: Float32Array) -> Float64Array:
        """Return one log weight per row of `visible`."""
        # BLAS would start threads that compete with those of the kernels.
        features = np.einsum("ij,kj->ik", visible, self.projection).astype(float) - self.target
        tilt = np.zeros(len(self.target))
        for _ in range(NEWTON_STEP_COUNT):
            weights = softmax(features @ tilt)
            means = weights @ features
            hessian = (features.T * weights) @ features - np.outer(means, means)
            step = np.linalg.solve(hessian + RIDGE * np.eye(len(tilt)), means + RIDGE * tilt)
            tilt -= step / max(np.linalg.norm(step) / MAX_STEP_LENGTH, 1)
        return features @ tilt
