"""Parallel tempering as a negative phase."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dbnpipe.backend import Float32Array, IndexArray, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.annealing import TemperedSweep
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerConditionings, LayerState, Machine, MachineState
from dbnpipe.boltzmann.negative_phase.chains import Persistent
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import BoltzmannSettings

SWAP_COUNT_DECAY = 0.99


@serializable("ParallelTempering", ["k", "state", "betas", "chain_indices", "swap_counts"])
@dataclass(eq=False)
class ParallelTempering(Persistent, method="tempering", is_recordable=True):
    """Persistent chains at several temperatures (Desjardins et al., 2010).

    At each step, chains ``x`` and ``y`` at adjacent inverse temperatures ``a`` and ``b`` swap them
    with probability ``min(1, p_a(y) * p_b(x) / (p_a(x) * p_b(y)))``. The states stay in their rows.

    Parameters
    ----------
    k : int
        The number of Gibbs sweeps per step.
    state : list of LayerState
        With ``temperature_count * chain_count`` rows.
    betas : ndarray of shape (temperature_count,)
        The inverse temperatures, from 1 down to 0.
    chain_indices : ndarray of shape (temperature_count, chain_count)
        The rows of `state` at each temperature, as float32 like every array of a checkpoint.
    swap_counts : ndarray of shape (2, temperature_count - 1)
        Exponentially decayed counts of accepted (row 0) and proposed (row 1) swaps.
    """

    betas: Float32Array
    chain_indices: Float32Array
    swap_counts: Float32Array

    @classmethod
    def from_settings(cls, machine: Machine, settings: BoltzmannSettings, chain_count: int) -> Self:
        to_device = machine.backend.to_device
        temperature_count = settings.n_temperatures
        row_count = temperature_count * chain_count
        return cls(
            settings.k,
            machine.create_state(row_count),
            betas=to_device(np.linspace(1, 0, temperature_count, dtype=np.float32)),
            chain_indices=to_device(
                np.arange(row_count, dtype=np.float32).reshape(-1, chain_count)
            ),
            swap_counts=machine.backend.allocate_aligned(2, temperature_count - 1),
        )

    @property
    def persistent_arrays(self) -> list[Parameter]:
        return [*super().persistent_arrays, self.chain_indices, self.swap_counts]

    @property
    def model_state(self) -> MachineState:
        indices = self.chain_indices[0].astype(np.intp)
        return [LayerState(layer.value[indices]) for layer in self.state]

    @property
    def swap_rates(self) -> Float32Array:
        """The recent acceptance rate between each temperature and the next, from beta 1 down."""
        accepted_counts, proposed_counts = self.swap_counts
        return accepted_counts / proposed_counts.clip(min=1)

    def get_diagnostics(self) -> dict[str, float]:
        return {"lowest_swap_rate": float(self.swap_rates.min())}

    def draw(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        rng: CounterRNG,
    ) -> MachineState:
        backend = machine.backend
        chain_indices = backend.xp.astype(self.chain_indices, np.intp)
        row_betas = backend.xp.empty(len(self.state[0].value), np.float32)
        row_betas[chain_indices] = self.betas[:, None]

        # The swaps take place in the middle of the last sweep.
        sweep = TemperedSweep(machine, self.state, row_betas, self.k)
        run_gibbs_sweeps(
            machine, self.state, self.state, rng, self.k - 1, sweep.conditionings, sweep.matmuls
        )
        sweep.update_sampled_layers(rng)
        sweep.cache_energy_terms()
        self._swap_temperatures(sweep, chain_indices, row_betas, rng)
        sweep.update_marginalized_layers(rng)

        model_rows = chain_indices[0]  # at beta 1
        samples = []
        for layer in self.state:
            values = backend.allocate_aligned(len(model_rows), layer.value.shape[1])
            backend.gather_rows(layer.mean_or_sample, model_rows, values)
            samples.append(LayerState(values))
        return samples

    def _swap_temperatures(
        self,
        sweep: TemperedSweep,
        chain_indices: IndexArray,
        row_betas: Float32Array,
        rng: CounterRNG,
    ) -> None:
        """Propose swaps for the even pairs of temperatures and then the odd pairs, in place."""
        backend = sweep.machine.backend
        xp = backend.xp
        for parity in (0, 1):
            colder = chain_indices[parity:-1:2]
            warmer = chain_indices[parity + 1 :: 2]
            proposed_betas = xp.asarray(row_betas, copy=True)
            proposed_betas[colder] = row_betas[warmer]
            proposed_betas[warmer] = row_betas[colder]
            log_ratios = sweep.compute_log_ratios(row_betas, proposed_betas)
            probabilities = xp.exp(xp.minimum(log_ratios[colder] + log_ratios[warmer], 0))
            is_accepted = rng.sample_uniform(colder.shape, backend) < probabilities

            new_colder = xp.where(is_accepted, warmer, colder)
            warmer[:] = xp.where(is_accepted, colder, warmer)
            colder[:] = new_colder
            row_betas[chain_indices] = self.betas[:, None]
            self.swap_counts[0, parity::2] += xp.astype(is_accepted, float).mean(axis=1)
        self.swap_counts[1] += 1
        self.swap_counts *= SWAP_COUNT_DECAY
        self.chain_indices[:] = chain_indices
