"""The baseline of collaborative filtering: a global mean, plus one bias per user and per item."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dbnpipe.backend import Float64Array, IndexArray
from dbnpipe.serialization.registry import serializable

ITERATION_COUNT = 20
MIN_VARIANCE = 1e-12


@serializable("RatingBiases", ["mean", "user_biases", "item_biases"])
@dataclass(eq=False)
class RatingBiases:
    """Biases with a normal prior. Each array ends with a 0, which the index -1 selects."""

    mean: float
    user_biases: Float64Array
    item_biases: Float64Array

    @classmethod
    def fit(
        cls, users: IndexArray, items: IndexArray, values: Float64Array, shape: tuple[int, int]
    ) -> Self:
        """Fit to one value per pair of indices, estimating the priors' variances by EM."""
        mean = float(values.mean())
        residuals = values - mean
        keys = (users, items)
        counts = [
            np.bincount(key, minlength=size + 1) for key, size in zip(keys, shape, strict=True)
        ]
        biases = [np.zeros(size + 1) for size in shape]
        noise_variance = max(float(residuals.var()), MIN_VARIANCE)
        prior_variances = [noise_variance / 4] * 2
        for _ in range(ITERATION_COUNT):
            posterior_variance = 0.0
            for axis, key in enumerate(keys):
                residuals += biases[axis][key]
                precisions = counts[axis] + noise_variance / prior_variances[axis]
                biases[axis] = np.bincount(key, residuals, len(precisions)) / precisions
                residuals -= biases[axis][key]
                variances = noise_variance / precisions
                second_moments = (biases[axis] ** 2 + variances)[counts[axis] > 0]
                prior_variances[axis] = max(second_moments.mean(), MIN_VARIANCE)
                posterior_variance += counts[axis] @ variances / len(values)
            noise_variance = max(
                float(np.square(residuals).mean()) + posterior_variance, MIN_VARIANCE
            )
        return cls(mean, *biases)

    def predict(self, users: IndexArray, items: IndexArray) -> Float64Array:
        """Return the expected value of each pair. The index -1 is an unknown user or item."""
        return self.mean + self.user_biases[users] + self.item_biases[items]
