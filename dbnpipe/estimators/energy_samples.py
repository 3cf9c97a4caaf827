"""The initial states of an `EnergyModel`'s chains, and the conversion of states to raw rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float32Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.energies import Energy, Gaussian
from dbnpipe.energies.noise_distribution import NoiseDistribution
from dbnpipe.energies.tilted_mixture import TiltedMixture
from dbnpipe.preprocessing.preprocessor import Preprocessor

START_CANDIDATE_COUNT = 50  # per chain
MAX_RELATIVE_ROUNDING_ERROR = 2**-21  # of scaling a value in float32, and inverting that


def sample_chain_starts(
    energy: Energy, gaussian: Gaussian, chain_count: int, rng: CounterRNG
) -> Float32Array:
    """Draw one state per chain by importance resampling, from its mixture or else `gaussian`.

    A chain rarely leaves its mode, so the initial states must already weight the modes correctly.
    """
    factors = TiltedMixture.from_energy(energy)
    noise = NoiseDistribution(gaussian)
    proposal = factors.mixture if factors else noise
    states = proposal.sample(chain_count, rng)
    best_scores = np.full(chain_count, -np.inf)
    for _ in range(START_CANDIDATE_COUNT):
        candidates = proposal.sample(chain_count, rng)
        with np.errstate(all="ignore"):
            if factors:
                log_weights = -factors.correction(candidates)
            else:
                log_weights = -energy(candidates) - noise.compute_log_densities(candidates)
        scores = log_weights + rng.spawn_generator().gumbel(size=chain_count)  # Gumbel-max trick
        is_better = scores > best_scores
        states[is_better] = candidates[is_better]
        best_scores = np.fmax(scores, best_scores)
    return states


def remove_noise(
    states: Float32Array, energy: Energy, noise_std: float, point_masses: Float32Array
) -> Float32Array:
    """Convert samples of the noisy training rows to samples of the rows themselves.

    Tweedie's formula gives the expected row behind each state. Values within `noise_std` of one of
    `point_masses`, of shape (point_count, column_count), then become equal to it.
    """
    rows = states - np.float32(noise_std**2) * energy.gradient(states)
    for values in point_masses:
        rows = np.where(np.abs(rows - values) < noise_std, values, rows)
    return rows


def decode_with_missing_values(rows: Float32Array, preprocessor: Preprocessor) -> NDArray[Any]:
    """Convert generated `rows` to raw ones, with NaN where an indicator is set."""
    values = preprocessor.postprocess_samples(rows)
    if preprocessor.whitener:
        return values
    _restore_zeros(values, preprocessor)
    if encoder := preprocessor.column_encoder:
        encoder.mark_missing_values(values, rows)
    return values


def _restore_zeros(values: NDArray[Any], preprocessor: Preprocessor) -> None:
    """Replace each of the raw `values` that differs from 0 only by a rounding error, in place."""
    encoder = preprocessor.column_encoder
    columns = encoder.numeric_columns if encoder else np.arange(values.shape[1])
    offsets = np.broadcast_to(preprocessor.offset, preprocessor.width)[: len(columns)]
    numbers = values[:, columns]
    is_zero = np.abs(numbers) < MAX_RELATIVE_ROUNDING_ERROR * np.abs(offsets)
    values[:, columns] = np.where(is_zero, 0, numbers)
