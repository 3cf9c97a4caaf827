"""Negative phases that need no samples."""

from typing import Self

from dbnpipe.backend import Gradient
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.enumeration import (
    MAX_EXACT_PHASE_COST,
    check_enumeration_cost,
    compute_exact_phase,
)
from dbnpipe.boltzmann.machine import LayerConditionings, Machine, MachineState
from dbnpipe.boltzmann.negative_phase.base import NegativePhase, subtract_statistics
from dbnpipe.boltzmann.pseudo_likelihood import compute_pseudo_likelihood_gradients
from dbnpipe.settings import BoltzmannSettings


class ExactGradient(NegativePhase, method="exact"):
    """The model's exact statistics, by enumerating the states of the smaller set of layers."""

    @classmethod
    def from_settings(cls, machine: Machine, settings: BoltzmannSettings, chain_count: int) -> Self:
        check_enumeration_cost(machine, MAX_EXACT_PHASE_COST, "method='exact'")
        return cls()

    def compute_gradients(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        scale: float,
        rng: CounterRNG,
    ) -> list[Gradient]:
        model_values, probabilities = compute_exact_phase(machine)
        negative_scales = probabilities * (scale * len(data[0].value))
        return subtract_statistics(machine, data, scale, model_values, negative_scales)


class PseudoLikelihood(NegativePhase, method="pseudo"):
    """Maximum pseudo-likelihood, which contrasts a row with those that differ in one variable."""

    def compute_gradients(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        scale: float,
        rng: CounterRNG,
    ) -> list[Gradient]:
        return compute_pseudo_likelihood_gradients(machine, data, scale)
