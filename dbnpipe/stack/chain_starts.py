"""The initial states of the top machine's Gibbs chains."""

from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from dbnpipe.backend import BoolArray, Conditioning, Float32Array, Float64Array, IndexArray
from dbnpipe.backend.rng import CounterRNG, hash_rows
from dbnpipe.boltzmann.annealing import sample_by_annealing
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerConditionings, LayerState, Machine, MachineState
from dbnpipe.preprocessing.constraints import GOLDEN_RATIO
from dbnpipe.stack.chain_weights import ChainCalibrator
from dbnpipe.stack.levels import StoredChains
from dbnpipe.training.batches import shuffle_epoch

SWEEPS_PER_CALIBRATION = 30
FINAL_SWEEP_COUNT = 10  # separate the copies that resampling has made
POSTERIOR_SWEEP_COUNT = 50  # to infer a given row's missing states, or those of a deep machine


class ChainSelector:
    """Chooses which of the stored `chains` each sample continues."""

    def __init__(self, chains: StoredChains) -> None:
        self.state = chains.state
        visible = chains.state[0].value
        self.log_weights = np.zeros(len(visible))
        self.calibrator = None
        if chains.target_means is not None:
            self.calibrator = ChainCalibrator(visible, chains.target_means)
            self.log_weights = self.calibrator.compute_log_weights(visible)

    def select_chains(
        self,
        machine: Machine,
        sample_indices: IndexArray,
        clamp: Float32Array | None,
        rng: CounterRNG,
    ) -> list[LayerState]:
        """Return one copy of a chain per sample, on the back end of `machine`.

        With `clamp`, a chain's weight includes the probability that it gives the clamped states.
        That is Bayes' rule over the modes, between which the chains may be unable to move.
        """
        backend = machine.backend
        # A low-discrepancy sequence keeps the chains' proportions for any number of samples.
        offset = CounterRNG(rng.seed).spawn_generator().random()
        quantiles = (offset + sample_indices * GOLDEN_RATIO) % 1
        indices = np.empty(len(sample_indices), np.intp)
        for rows, log_likelihoods in self._iterate_conditions(machine, clamp):
            cdf = np.cumsum(softmax(self.log_weights + log_likelihoods))
            indices[rows] = cdf[:-1].searchsorted(quantiles[rows], "right")
        return [LayerState(backend.to_device(layer.value[indices])) for layer in self.state]

    def _iterate_conditions(
        self, machine: Machine, clamp: Float32Array | None
    ) -> Iterator[tuple[slice | BoolArray, Float64Array | float]]:
        """Yield the rows of each distinct clamp, and its log probability under each chain."""
        if clamp is None:
            yield slice(None), 0
            return
        backend = machine.backend
        state = [LayerState(backend.to_device(layer.value)) for layer in self.state]
        preactivations = machine.compute_preactivations(0, state)
        units = machine.layers[0]
        log_normalizers = units.log_partition(preactivations)
        clamp = backend.to_host(clamp)
        hashes = hash_rows(clamp, seed=0)
        for first_index in np.unique(hashes, return_index=True)[1]:
            pattern = backend.to_device(np.tile(clamp[first_index], (len(preactivations), 1)))
            log_weights = units.log_partition(preactivations, Conditioning(pattern))
            yield hashes == hashes[first_index], backend.to_host(log_weights - log_normalizers)


def run_calibrated_sweeps(
    machine: Machine,
    state: MachineState,
    sweep_count: int,
    calibrator: ChainCalibrator,
    rng: CounterRNG,
    conditionings: LayerConditionings,
) -> MachineState:
    """Advance the chains, resampling them at intervals so that they cannot drift between modes."""
    backend = machine.backend
    while sweep_count > FINAL_SWEEP_COUNT:
        round_count = min(sweep_count - FINAL_SWEEP_COUNT, SWEEPS_PER_CALIBRATION)
        run_gibbs_sweeps(machine, state, state, rng, round_count, conditionings)
        sweep_count -= round_count
        weights = softmax(calibrator.compute_log_weights(backend.to_host(state[0].value)))
        indices = shuffle_epoch(np.arange(len(weights)), weights, rng.spawn_generator())
        state = [LayerState(layer.value[backend.to_device(indices)]) for layer in state]
    run_gibbs_sweeps(machine, state, state, rng, sweep_count, conditionings)
    return state


def start_from_visible(machine: Machine, visible: Float32Array, rng: CounterRNG) -> MachineState:
    """Sample the hidden layers, and any visible state that is NaN, given the rows `visible`."""
    xp = machine.backend.xp
    if not machine.is_restricted or xp.isnan(visible).any():
        conditionings = machine.clamp_visible(Conditioning(clamp=visible))
        return sample_by_annealing(machine, len(visible), POSTERIOR_SWEEP_COUNT, rng, conditionings)
    hidden = machine.backend.allocate_aligned(len(visible), len(machine.layers[1]))
    state = [LayerState(xp.asarray(visible, copy=True)), LayerState(hidden)]
    machine.sample_layer(1, state, sample=hidden, key=rng.next_key())
    return state
