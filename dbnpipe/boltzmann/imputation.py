"""Inference of missing visible states by Gibbs sampling with the observed states clamped.

Random draws are seeded by a hash of each row, so a row's result does not depend on its batch.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from dbnpipe.backend import Conditioning, Float32Array
from dbnpipe.backend.rng import CounterRNG, hash_rows
from dbnpipe.boltzmann.annealing import sample_by_annealing
from dbnpipe.boltzmann.collapsed import CollapsedSampler
from dbnpipe.boltzmann.gibbs import prepare_matmuls, run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerState, Machine

MAX_SWEEPS_PER_CHAIN = 200

# A chain of collapsed sampling starts with a few block sweeps.
INITIAL_SWEEP_COUNT = 16
COLLAPSED_BURN_IN = 1
COLLAPSED_SWEEP_COUNT = 4
SWEEPS_PER_COLLAPSED_CHAIN = 100  # the part of a sweep count that one chain stands for


def sample_missing(
    machine: Machine,
    visible: Float32Array,
    sweep_count: int,
    rng: CounterRNG,
    seed_rows: Float32Array | None = None,
) -> list[LayerState]:
    """Sample every layer given the entries of `visible` that are not NaN, one chain per row.

    The host rows `seed_rows` determine the random draws, if `visible` has lost their differences.
    """
    conditionings = _clamp_observed_states(machine, visible, rng, seed_rows)
    return sample_by_annealing(machine, len(visible), sweep_count, rng, conditionings)


def estimate_missing_means(
    machine: Machine, visible: Float32Array, sweep_count: int, rng: CounterRNG
) -> Float32Array:
    """Return `visible` with each NaN replaced by an estimate of its conditional mean.

    The sweeps are divided among several chains per row, because one chain may stay in one mode.
    Each chain anneals for the first half of its sweeps, and is averaged over the second half.
    """
    xp = machine.backend.xp
    chain_count = max(1, sweep_count // MAX_SWEEPS_PER_CHAIN)
    sweeps_per_half = (min(sweep_count, MAX_SWEEPS_PER_CHAIN) + 1) // 2
    means = xp.empty_like(visible)
    total = xp.zeros_like(visible)

    def accumulate_means(run_sweep: Callable[[], None]) -> None:
        nonlocal total
        run_sweep()
        total += means

    for _ in range(chain_count):
        conditionings = _clamp_observed_states(machine, visible, rng)
        state = sample_by_annealing(machine, len(visible), sweeps_per_half, rng, conditionings)
        state[0] = LayerState(state[0].value, means)
        matmuls = prepare_matmuls(machine, state, sweeps_per_half, conditionings)
        sweep = partial(run_gibbs_sweeps, machine, state, state, rng, 1, conditionings, matmuls)
        machine.backend.create_loop(partial(accumulate_means, sweep), rng)(sweeps_per_half)
    return total / (chain_count * sweeps_per_half)


def estimate_means_by_collapsed_sampling(
    machine: Machine, visible: Float32Array, sweep_count: int, rng: CounterRNG
) -> Float32Array:
    """Like `estimate_missing_means`, for a machine that `supports_collapsed_sampling`."""
    chain_count = max(1, sweep_count // SWEEPS_PER_COLLAPSED_CHAIN)
    sampler = CollapsedSampler(machine, visible, hash_rows(visible, rng.seed))
    means = visible.copy()
    total = np.zeros_like(visible)
    for _ in range(chain_count):
        states = sample_missing(machine, visible, INITIAL_SWEEP_COUNT, rng)[0].value
        for sweep in range(COLLAPSED_BURN_IN + COLLAPSED_SWEEP_COUNT):
            sampler.run_sweep(states, means, rng)
            if sweep >= COLLAPSED_BURN_IN:
                total += means
    return total / (chain_count * COLLAPSED_SWEEP_COUNT)


def _clamp_observed_states(
    machine: Machine, visible: Float32Array, rng: CounterRNG, seed_rows: Float32Array | None = None
) -> list[Conditioning]:
    """Return one conditioning per layer, with row seeds and a new dropout mask."""
    if seed_rows is None:
        seed_rows = machine.backend.to_host(visible)
    row_seeds = hash_rows(seed_rows, rng.seed, machine.backend)
    conditionings = [Conditioning(row_seeds=row_seeds)] * len(machine.layers)
    conditionings[0] = Conditioning(clamp=visible, row_seeds=row_seeds)
    for index, mask in enumerate(machine.sample_dropout_mask(len(visible), rng, row_seeds)):
        if mask is not None:
            conditionings[index] = mask
    return conditionings
