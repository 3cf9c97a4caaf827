"""The automatic number of persistent chains: a pool, of which each step advances a part.

A few chains cannot hold the modes of the data in their proportions, and may all end in a spurious
one. Advancing many in every step would multiply the cost of a long fit with small batches.
"""

import math
from collections.abc import Iterable

from dbnpipe.backend import Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerConditionings, LayerState, Machine, MachineState
from dbnpipe.boltzmann.negative_phase.base import NegativePhase
from dbnpipe.boltzmann.negative_phase.chains import Persistent

POOL_SIZE = 256
MIN_UPDATES_PER_CHAIN = 250  # over the whole fit


def count_active_chains(batch_size: int, step_count: float) -> int:
    """Return the number of a pool's chains that each of `step_count` steps advances."""
    required_count = math.ceil(POOL_SIZE * min(MIN_UPDATES_PER_CHAIN / max(step_count, 1), 1))
    return max(batch_size, required_count)


class ChainPool(NegativePhase, is_recordable=True):
    """PCD in which a step advances a random block of about `active_count` of the `chains`."""

    def __init__(self, chains: Persistent, active_count: int) -> None:
        self.chains = chains
        chain_count = len(chains.hidden_samples)
        self.block_size = chain_count // max(chain_count // active_count, 2)
        self.active_state = [
            LayerState(value[: self.block_size], None if mean is None else mean[: self.block_size])
            for value, mean in chains.state
        ]

    @property
    def persistent_arrays(self) -> Iterable[Parameter]:
        return self.chains.persistent_arrays

    def draw(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        rng: CounterRNG,
    ) -> MachineState:
        key = rng.next_key()
        for array in self.chains.state_arrays:
            machine.backend.swap_random_rows(array, self.block_size, key)
        state = self.active_state
        dropout_mask = machine.sample_dropout_mask(len(state[0].value), rng)
        run_gibbs_sweeps(machine, state, state, rng, self.chains.k, dropout_mask)
        return state
