"""Parallel trajectory tempering (Béreux and others, arXiv 2405.15376).

A *trajectory* is a list of an RBM's checkpoints, from one that can be sampled exactly to the last.
Chains swap their states between adjacent checkpoints. Modes separate gradually during training,
so chains mix along this path where they do not along one of temperatures.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp, softmax
lazy from scipy.optimize import brentq

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerState, Machine, MachineState
from dbnpipe.boltzmann.mean_field import compute_free_energy

REPLICA_COUNT = 128  # chains at each checkpoint
INITIAL_SWEEP_COUNT = 10  # at each checkpoint, from the states at the previous one
ERROR_GROUP_COUNT = 8  # of independent replicas, whose spread gives the standard error
MAX_RECORDED_SWEEPS = 100


class SwapResult(NamedTuple):
    """The proposed swaps between chains of an earlier and a later machine.

    Attributes
    ----------
    energy_differences : ndarray of shape (2, chain_count)
        The later machine's free energy minus the earlier one's, at the earlier chains (row 0) and
        at the later chains (row 1).
    acceptance_rate : float
    """

    energy_differences: Float64Array
    acceptance_rate: float


def swap_states(
    machines: Sequence[Machine], states: Sequence[Float32Array], rng: CounterRNG
) -> SwapResult:
    """Exchange equal rows of the visible `states` of two `machines`, by the Metropolis rule."""
    earlier, later = machines
    differences = np.array(
        [compute_free_energy(later, rows) - compute_free_energy(earlier, rows) for rows in states]
    )
    probabilities = np.exp(np.minimum(differences[1] - differences[0], 0))
    indices = np.flatnonzero(rng.sample_uniform(probabilities.shape) < probabilities)
    states[0][indices], states[1][indices] = states[1][indices], states[0][indices]
    return SwapResult(differences, float(probabilities.mean()))


def sweep_from_visible(
    machine: Machine, state: MachineState, sweep_count: int, rng: CounterRNG
) -> None:
    """Advance chains whose visible states were replaced, so that their hidden ones are stale."""
    machine.sample_layer(1, state, sample=state[1].value, key=rng.next_key())
    run_gibbs_sweeps(machine, state, state, rng, sweep_count)


def estimate_log_ratio(energy_differences: Float64Array) -> float:
    """Estimate ``log(Z_later / Z_earlier)`` by Bennett's acceptance ratio. See `SwapResult`."""
    at_earlier, at_later = energy_differences

    def compute_imbalance(log_ratio: float) -> float:
        return expit(-at_earlier - log_ratio).mean() - expit(at_later + log_ratio).mean()

    return brentq(compute_imbalance, -energy_differences.max() - 1, -energy_differences.min() + 1)


class ExactSampler:
    """Independent samples of an RBM with few discrete hidden units, by enumerating their states."""

    def __init__(self, machine: Machine) -> None:
        self.visible_units, hidden_units = machine.layers
        states = hidden_units.enumerate_states(np.arange(int(hidden_units.state_count)))
        self.preactivations = machine.compute_preactivations(0, [LayerState(states)] * 2)
        log_weights = states @ hidden_units.bias + self.visible_units.log_partition(
            self.preactivations
        )
        self.log_z = float(logsumexp(log_weights))
        self.probabilities = softmax(log_weights)

    def draw_visible(self, out: Float32Array, rng: CounterRNG) -> None:
        """Overwrite each row of `out` with a sample."""
        indices = rng.sample_indices(len(self.probabilities), len(out), self.probabilities)
        self.visible_units.draw(self.preactivations[indices], None, out, rng.next_key())


class TrajectorySampler:
    """Fresh chains at every checkpoint of `trajectory`, whose first is for an `ExactSampler`."""

    def __init__(self, trajectory: Sequence[Machine], rng: CounterRNG) -> None:
        self.trajectory = trajectory
        self.rng = rng
        self.states: list[list[LayerState]] = []
        self.sweep_count = 0
        self.base = ExactSampler(trajectory[0])
        for machine in trajectory:
            state = machine.create_state(REPLICA_COUNT)
            if self.states:
                state[0].value[:] = self.states[-1][0].value
                sweep_from_visible(machine, state, INITIAL_SWEEP_COUNT, rng)
            else:
                self.base.draw_visible(state[0].value, rng)
            self.states.append(state)

    def run_sweep(self) -> dict[int, SwapResult]:
        """Swap the even or the odd pairs in turn, and advance all chains.

        Returns
        -------
        results : dict of int to SwapResult
            By the index of the pair's earlier checkpoint.
        """
        results = {}
        for index in range(self.sweep_count % 2, len(self.trajectory) - 1, 2):
            visible = [state[0].value for state in self.states[index : index + 2]]
            results[index] = swap_states(self.trajectory[index : index + 2], visible, self.rng)
        self.base.draw_visible(self.states[0][0].value, self.rng)
        for machine, state in zip(self.trajectory[1:], self.states[1:], strict=True):
            for index in (1, 0):
                machine.sample_layer(
                    index, state, sample=state[index].value, key=self.rng.next_key()
                )
        self.sweep_count += 1
        return results

    def draw_visible(self, sample_count: int, sweep_count: int) -> Float32Array:
        """Return states of the last machine, from the second half of `sweep_count` sweeps."""
        draw_count = math.ceil(sample_count / REPLICA_COUNT)
        samples = []
        for stop in np.linspace(sweep_count / 2, sweep_count, draw_count + 1)[1:]:
            self.run_sweep()
            while self.sweep_count < stop:
                self.run_sweep()
            samples.append(self.states[-1][0].value.copy())
        return np.vstack(samples)[-sample_count:]

    def estimate_log_z(self, sweep_count: int) -> tuple[float, float]:
        """Return the last machine's log Z and its standard error, from the sweeps' second half."""
        sweep_count = max(sweep_count, 4)
        while self.sweep_count < sweep_count // 2:
            self.run_sweep()
        differences: list[list[Float64Array]] = [[] for _ in pairwise(self.trajectory)]
        stride = sweep_count // (2 * MAX_RECORDED_SWEEPS) + 1
        while self.sweep_count < sweep_count:
            is_recorded = self.sweep_count // 2 % stride == 0
            for index, result in self.run_sweep().items():
                if is_recorded:
                    differences[index].append(result.energy_differences)
        estimates = np.full(ERROR_GROUP_COUNT, self.base.log_z)
        for pair_differences in differences:
            groups = np.split(np.stack(pair_differences, axis=2), ERROR_GROUP_COUNT, axis=1)
            estimates += [estimate_log_ratio(group.reshape(2, -1)) for group in groups]
        return float(estimates.mean()), float(estimates.std(ddof=1) / math.sqrt(len(estimates)))
