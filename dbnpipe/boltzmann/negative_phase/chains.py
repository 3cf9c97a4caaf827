"""Negative phases that run Gibbs chains: CD, PCD and fast-weight PCD."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Self, cast

from dbnpipe.backend import Float32Array, Gradient, OptimizerStep, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.learning_rate import compute_auto_learning_rate
from dbnpipe.boltzmann.machine import LayerConditionings, LayerState, Machine, MachineState
from dbnpipe.boltzmann.negative_phase.base import NegativePhase
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import BoltzmannSettings

FAST_WEIGHT_DECAY = 0.95  # the factor per step, from Tieleman and Hinton (2009)


@dataclass(eq=False)
class ContrastiveDivergence(NegativePhase, method="cd", is_recordable=True):
    """CD-k (Hinton, 2002): each step starts one chain at each row of the batch.

    Parameters
    ----------
    k : int
        The number of Gibbs sweeps per step.
    uses_visible_means : bool
        Reconstruct the visible layer as means instead of samples.
    """

    k: int
    uses_visible_means: bool = False
    _state_by_batch_size: dict[int, list[LayerState]] = field(default_factory=dict, init=False)

    @classmethod
    def from_settings(cls, machine: Machine, settings: BoltzmannSettings, chain_count: int) -> Self:
        return cls(settings.k, uses_visible_means=settings.reconstruct == "means")

    def draw(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        rng: CounterRNG,
    ) -> MachineState:
        batch_size = len(data[0].value)
        state = self._state_by_batch_size.get(batch_size)
        if state is None:
            state = machine.create_state(batch_size)
            if self.uses_visible_means:
                state[0] = LayerState(state[0].value, mean=state[0].value)
            self._state_by_batch_size[batch_size] = state
        run_gibbs_sweeps(machine, data, state, rng, self.k, conditionings)
        return state


@serializable("Persistent", ["k", "state"])
@dataclass(eq=False)
class Persistent(NegativePhase, method="pcd", is_recordable=True):
    """PCD-k (Tieleman, 2008): the chains continue from one step to the next.

    Subclasses are saved with the model, including any dataclass fields that they add.

    Parameters
    ----------
    k : int
        The number of Gibbs sweeps per step.
    state : list of LayerState
        The chains, updated in place.
    """

    k: int
    state: list[LayerState]

    def __init_subclass__(cls, method: str = "", is_recordable: bool = False) -> None:
        super().__init_subclass__(method, is_recordable)
        serializable(cls.__name__, fields=None)(cls)

    @classmethod
    def from_settings(cls, machine: Machine, settings: BoltzmannSettings, chain_count: int) -> Self:
        return cls(settings.k, machine.create_state(chain_count))

    @property
    def persistent_arrays(self) -> Iterable[Parameter]:
        return self.state_arrays

    @property
    def state_arrays(self) -> list[Float32Array]:
        return [array for layer in self.state for array in layer if array is not None]

    @property
    def model_state(self) -> MachineState:
        """The chains at beta 1."""
        return self.state

    @property
    def hidden_samples(self) -> Float32Array:
        """The first hidden layer of `model_state`, of shape (chain_count, unit_count)."""
        return self.model_state[1].value

    def draw(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        rng: CounterRNG,
    ) -> MachineState:
        dropout_mask = machine.sample_dropout_mask(len(self.state[0].value), rng)
        run_gibbs_sweeps(machine, self.state, self.state, rng, self.k, dropout_mask)
        return self.state


@serializable("FastPCD", ["k", "state", "fast_machine", "fast_rate"])
@dataclass(eq=False)
class FastPCD(Persistent, method="fpcd", is_recordable=True):
    """Fast-weight PCD (Tieleman and Hinton, 2009).

    The chains run under the sum of the regular and the fast parameters. The fast parameters raise
    the energy of the chains' current states, which improves mixing, and then decay::

        fast = FAST_WEIGHT_DECAY * fast - fast_rate * gradient

    Parameters
    ----------
    k, state
        As in `Persistent`.
    fast_machine : Machine
        Holds the fast parameters.
    fast_rate : float
        Their learning rate.
    """

    fast_machine: Machine
    fast_rate: float

    @classmethod
    def from_settings(cls, machine: Machine, settings: BoltzmannSettings, chain_count: int) -> Self:
        fast_rate = settings.fast_rate
        if fast_rate == "auto":
            fast_rate = compute_auto_learning_rate(machine, settings.schedule) / 10
        fast_machine = replace(deepcopy(machine), log_stds=None)
        _add_parameters(fast_machine, machine, scale=-1)  # leaves zeros
        return cls(settings.k, machine.create_state(chain_count), fast_machine, fast_rate)

    @property
    def persistent_arrays(self) -> list[Parameter]:
        return [*super().persistent_arrays, *self.fast_machine.parameters]

    def compute_gradients(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        scale: float,
        rng: CounterRNG,
    ) -> list[Gradient]:
        fast_machine = self.fast_machine
        _add_parameters(fast_machine, machine, scale=1)
        gradients = super().compute_gradients(fast_machine, data, conditionings, scale, rng)
        _add_parameters(fast_machine, machine, scale=-1)

        for vector in fast_machine.parameters[len(machine.edges) :]:  # weight decay skips them
            cast(Float32Array, vector)[:] *= FAST_WEIGHT_DECAY
        step = OptimizerStep(self.fast_rate, weight_decay=(1 - FAST_WEIGHT_DECAY) / self.fast_rate)
        fast_gradients = fast_machine.convert_gradients(gradients)
        for parameter, gradient in zip(fast_machine.parameters, fast_gradients, strict=True):
            machine.backend.apply_optimizer_step(step, parameter, gradient)
        fast_machine.symmetrize_lateral_weights()
        return gradients


def _add_parameters(target: Machine, source: Machine, scale: float) -> None:
    """Compute ``target += scale * source``. Only `source` may have `log_stds`, which is skipped."""
    for target_values, source_values in zip(target.parameters, source.parameters, strict=False):
        target.backend.axpy(scale, source_values, target_values)
