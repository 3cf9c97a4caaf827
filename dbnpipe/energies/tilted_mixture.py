"""The density ``mixture(x) * exp(-network(x)) / Z``: a fixed mixture that a network corrects.

With the mixture as its noise, NCE only has to learn what the mixture lacks. A Gaussian is so far
from most data that the classification saturates, and then determines neither the density nor Z.
"""

import math
from copy import deepcopy
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies.base import Energy
from dbnpipe.energies.mixture import Mixture
from dbnpipe.energies.neural import Neural
from dbnpipe.energies.product import Product
from dbnpipe.utils.blockwise import iterate_blocks

SAMPLES_PER_ROW = 20
MIN_SAMPLE_COUNT = 2000
MAX_SAMPLE_VALUES = 2**24
MAX_IMPORTANCE_SAMPLE_COUNT = 50_000
# No training row, except for a fraction of outliers, may have an importance weight above the sum of
# the weights of all samples, divided by this.
MIN_SAMPLES_PER_WEIGHT = 20
OUTLIER_FRACTION = 0.01
TEMPERING_FACTOR = 0.9


class TiltedMixture(NamedTuple):
    """The two factors of such an energy."""

    mixture: Mixture
    correction: Neural

    @classmethod
    def from_energy(cls, energy: object) -> Self | None:
        """Return the factors of `energy`, or None if it has another form."""
        match energy:
            case Product(factors=[Mixture() as mixture, Neural() as correction]):
                return cls(mixture, correction)
        return None

    def create_normalized_energy(self, rows: Float32Array, rng: CounterRNG) -> tuple[Energy, float]:
        """Return the energy and its log Z, by importance sampling from the mixture.

        That estimate misses any region where the density ratio exceeds the sample count. If the
        training `rows` lie in such regions, the energy has a copy of the correction that is scaled
        down until they do not.
        """
        sample_count = min(choose_sample_count(*rows.shape), MAX_IMPORTANCE_SAMPLE_COUNT)
        sample_log_weights = self._compute_log_weights(self.mixture.sample(sample_count, rng))
        row_log_weight = np.quantile(self._compute_log_weights(rows), 1 - OUTLIER_FRACTION)
        max_log_ratio = math.log(sample_count / MIN_SAMPLES_PER_WEIGHT)
        scale = 1.0
        while True:
            log_z = float(logsumexp(scale * sample_log_weights, b=1 / sample_count))
            if not scale * row_log_weight - log_z > max_log_ratio:
                break
            scale *= TEMPERING_FACTOR
        correction = deepcopy(self.correction)
        output_layer = correction.network.layers[-1]
        weights = output_layer.coupling.weights
        weights.assign(weights.to_numpy() * np.float32(scale))
        output_layer.bias *= scale
        return Product([self.mixture, correction]), log_z

    def _compute_log_weights(self, rows: Float32Array) -> Float64Array:
        blocks = iterate_blocks(len(rows), max(self.correction.network.sizes))
        return -np.concatenate([self.correction(rows[block]) for block in blocks], dtype=float)


def choose_sample_count(row_count: int, column_count: int) -> int:
    """Return how many samples of a mixture represent it, given the shape of its training rows."""
    return max(
        min(SAMPLES_PER_ROW * row_count, MAX_SAMPLE_VALUES // column_count), MIN_SAMPLE_COUNT
    )
