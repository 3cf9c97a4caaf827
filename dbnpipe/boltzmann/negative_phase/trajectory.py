"""Parallel trajectory tempering as a negative phase."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from dbnpipe.backend import Float32Array, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.annealing import create_independent_machine
from dbnpipe.boltzmann.machine import LayerConditionings, Machine, MachineState
from dbnpipe.boltzmann.negative_phase.chains import Persistent
from dbnpipe.boltzmann.trajectory import (
    SwapResult,
    TrajectorySampler,
    swap_states,
    sweep_from_visible,
)
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import BoltzmannSettings

MIN_ACCEPTANCE_RATE = 0.3
RESERVOIR_FACTOR = 10  # samples per chain
BURN_IN_ROUNDS = 20
ROUNDS_PER_DRAW = 4
# A reservoir inherits the sampling error of the previous one. It is therefore drawn anew from the
# whole trajectory, at intervals that grow like the cost of that.
FILL_SWEEPS_PER_CHECKPOINT = 150
FILL_INTERVAL = 16  # steps, times the square of the number of checkpoints
MIN_FILL_INTERVAL = 200

# The learning rate adapts, so that a checkpoint lasts for about this many steps, plus one for each
# earlier checkpoint. Their number then grows only with the square root of the number of steps.
STEPS_PER_CHECKPOINT = 20
INITIAL_RATE_FACTOR = 0.05
RATE_GROWTH = 1.02  # per step, once a checkpoint has lasted long enough

COUNT, AGE, RATE_FACTOR, FILL_AGE = range(4)  # the indices of `counters`


@serializable("TrajectoryTempering", ["k", "state", "checkpoints", "counters"])
@dataclass(eq=False)
class TrajectoryTempering(Persistent, method="trajectory"):
    """Persistent chains of an RBM that swap states with samples of its latest checkpoint.

    When the swaps become rare, the current parameters become the next checkpoint.

    Parameters
    ----------
    k, state
        As in `Persistent`.
    checkpoints : list of Machine
        The first can be sampled exactly, and the second has the initial parameters.
    counters : ndarray of shape (4,)
        The number of checkpoints, the steps since the latest, the learning rate's factor, and the
        steps since the reservoir was drawn from the whole trajectory.
    """

    checkpoints: list[Machine]
    counters: Float32Array
    _reservoir: Float32Array = field(init=False)  # visible samples of the latest checkpoint

    def __post_init__(self) -> None:
        # A saved model omits the reservoir. NaN makes the next step fill it.
        chain_count, visible_count = self.state[0].value.shape
        self._reservoir = np.empty((RESERVOIR_FACTOR * chain_count, visible_count), np.float32)
        self._reservoir[0] = np.nan

    @classmethod
    def from_settings(cls, machine: Machine, settings: BoltzmannSettings, chain_count: int) -> Self:
        checkpoints = [create_independent_machine(machine), deepcopy(machine)]
        counters = np.array([len(checkpoints), 0, INITIAL_RATE_FACTOR, 0], np.float32)
        return cls(settings.k, machine.create_state(chain_count), checkpoints, counters)

    @property
    def persistent_arrays(self) -> Iterator[Parameter]:
        yield from (*super().persistent_arrays, self._reservoir, self.counters)
        # A resumed fit has assigned `counters` by now, and needs arrays for its checkpoints.
        while len(self.checkpoints) < self.counters[COUNT]:
            self.checkpoints.append(deepcopy(self.checkpoints[-1]))
        for checkpoint in self.checkpoints:
            yield from checkpoint.parameters

    @property
    def learning_rate_factor(self) -> float:
        return float(self.counters[RATE_FACTOR])

    def get_diagnostics(self) -> dict[str, float]:
        return {"checkpoint_count": len(self.checkpoints)}

    def draw(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        rng: CounterRNG,
    ) -> MachineState:
        if np.isnan(self._reservoir[0, 0]):
            self._fill_reservoir(rng)
            visible = self.state[0].value
            visible[:] = self._reservoir[: len(visible)]
        elif self.counters[FILL_AGE] >= max(
            FILL_INTERVAL * len(self.checkpoints) ** 2, MIN_FILL_INTERVAL
        ):
            self._fill_reservoir(rng)
        result = self._swap_and_sweep(machine, rng)
        self.counters[[AGE, FILL_AGE]] += 1
        relative_age = self.counters[AGE] / (STEPS_PER_CHECKPOINT + len(self.checkpoints))
        if result.acceptance_rate < MIN_ACCEPTANCE_RATE:
            self._add_checkpoint(machine, rng)
            self.counters[RATE_FACTOR] *= np.clip(relative_age, 0.5, 1)
        elif relative_age > 1:
            self.counters[RATE_FACTOR] = min(self.counters[RATE_FACTOR] * RATE_GROWTH, 1)
        return self.state

    def _swap_and_sweep(self, machine: Machine, rng: CounterRNG) -> SwapResult:
        visible = self.state[0].value
        indices = rng.sample_indices(len(self._reservoir), len(visible))
        partners = self._reservoir[indices]
        result = swap_states([self.checkpoints[-1], machine], [partners, visible], rng)
        self._reservoir[indices] = partners
        sweep_from_visible(machine, self.state, self.k, rng)
        return result

    def _fill_reservoir(self, rng: CounterRNG) -> None:
        sampler = TrajectorySampler(self.checkpoints, rng)
        sweep_count = FILL_SWEEPS_PER_CHECKPOINT * len(self.checkpoints)
        self._reservoir[:] = sampler.draw_visible(len(self._reservoir), sweep_count)
        self.counters[FILL_AGE] = 0

    def _add_checkpoint(self, machine: Machine, rng: CounterRNG) -> None:
        reservoir = np.empty_like(self._reservoir)
        for _ in range(BURN_IN_ROUNDS):
            self._swap_and_sweep(machine, rng)
        for rows in np.split(reservoir, RESERVOIR_FACTOR):
            for _ in range(ROUNDS_PER_DRAW):
                self._swap_and_sweep(machine, rng)
            rows[:] = self.state[0].value
        self._reservoir[:] = reservoir
        self.checkpoints.append(deepcopy(machine))
        self.counters[[COUNT, AGE]] = len(self.checkpoints), 0
