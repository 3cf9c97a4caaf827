"""The persistent chains of a fit: their number, their start, and their use for sampling."""

import math
from copy import deepcopy

import numpy as np

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.low_rank import pretrain_low_rank
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.negative_phase import (
    NEGATIVE_PHASES,
    Persistent,
    TrajectoryTempering,
    create_persistent_chains,
)
from dbnpipe.boltzmann.negative_phase.chain_pool import POOL_SIZE
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.settings import BoltzmannSettings
from dbnpipe.utils.blockwise import Rows, iterate_blocks

LARGE_SAMPLE_SIZE = 5000  # rows that show rare levels, and the proportions of modes
MIN_CHAINS_FOR_SAMPLING = 100
POOLED_METHODS = ("pcd", "trajectory", "particle")


def count_chains(settings: BoltzmannSettings, row_count: int) -> int:
    """Resolve the setting `n_chains`."""
    if isinstance(settings.n_chains, int):
        return settings.n_chains
    batch_size = settings.get_batch_size(row_count)
    has_pool = settings.n_chains == "auto" and settings.method in POOLED_METHODS
    return max(batch_size, POOL_SIZE) if has_pool else batch_size


def restart_chains(
    machine: Machine, old_chains: Persistent, settings: BoltzmannSettings, row_count: int
) -> Persistent:
    """Create the chains of a warm start whose `settings` do not match `old_chains`."""
    if settings.method == "trajectory":
        raise InputError(
            "method='trajectory' needs the checkpoints of all earlier training, so warm_start=True "
            "cannot change to it or change its chain settings"
        )
    chain_count = count_chains(settings, row_count)
    chains = create_persistent_chains(machine, settings, chain_count)
    if machine.layers[0].keeps_total:  # the chains keep the lengths of their documents
        visible = chains.state[0].value
        visible[:, 0] = np.resize(old_chains.state[0].value.sum(axis=1), len(visible))
    return chains


def start_trajectory(
    machine: Machine,
    chains: Persistent,
    states: Rows,
    data: PreprocessedData,
    step_count: float,
    rng: CounterRNG,
) -> None:
    """Fit a low-rank start to the visible `states` of `data`, as the first checkpoint."""
    assert isinstance(chains, TrajectoryTempering)
    indices = rng.sample_indices(states.shape[0], LARGE_SAMPLE_SIZE, data.sample_weight)
    if step_count and (
        base := pretrain_low_rank(machine, states[indices], math.ceil(step_count), rng)
    ):
        chains.checkpoints = [base, deepcopy(machine)]


def can_sample_from(chains: Persistent, settings: BoltzmannSettings) -> bool:
    """Return whether training with `settings` has advanced enough `chains` to sample from."""
    is_persistent = issubclass(NEGATIVE_PHASES[settings.method], Persistent)
    return is_persistent and len(chains.hidden_samples) >= MIN_CHAINS_FOR_SAMPLING


def compute_target_means(states: Rows, weights: Float64Array | None) -> Float32Array:
    """Average up to `LARGE_SAMPLE_SIZE` random rows. A unit with missing values gets NaN."""
    weights = np.ones(states.shape[0]) if weights is None else weights
    indices = np.flatnonzero(weights)
    indices = indices[np.sort(CounterRNG(0).sample_indices(len(indices), LARGE_SAMPLE_SIZE))]
    fractions = (weights[indices] / weights[indices].sum()).astype(np.float32)
    means = np.zeros(states.shape[1], np.float32)
    for block in iterate_blocks(len(indices), len(means)):
        means += np.einsum("i,ij->j", fractions[block], states[indices[block]])
    return means
