"""Markov chain Monte Carlo on many chains at once.

The three samplers share one transition: draw standard normal momenta ``p``, propose a new position
``x``, and accept it with probability ``min(1, exp(-change in H))``. Hamiltonian Monte Carlo (HMC)
proposes by several leapfrog steps on ``H = E(x) + |p|**2 / 2``, and the Metropolis-adjusted
Langevin algorithm by one. Random-walk Metropolis takes none: it proposes ``x + step_size * p``,
with ``H = E(x)``.
"""

from typing import Self

import numpy as np

from dbnpipe.backend import Float32Array, MarkovState
from dbnpipe.backend.rng import STANDARD_NORMAL, CounterRNG
from dbnpipe.energies.base import Energy, GradientCalls

DEFAULT_TARGET_ACCEPTANCES = {"metropolis": 0.3, "langevin": 0.6, "hmc": 0.9}
INITIAL_STEP_SIZE = 0.1
# Each transition varies the step size by up to this fraction. With a fixed one, trajectories can
# be periodic and always return to their start.
STEP_SIZE_JITTER = 0.4


class Sampler:
    """A transition kernel with an adaptive step size.

    Parameters
    ----------
    leapfrog_step_count : int
        0 for random-walk Metropolis, 1 for Langevin, and more for HMC.
    target_acceptance : float
        The mean acceptance probability that the adaptation aims for.

    Attributes
    ----------
    adaptation_state : ndarray of shape (3,)
        The step size, the last mean acceptance probability, and the number of times that this has
        crossed the target. It is an array so that checkpoints can store and restore it.
    """

    def __init__(self, leapfrog_step_count: int, target_acceptance: float) -> None:
        self.leapfrog_step_count = leapfrog_step_count
        self.target_acceptance = target_acceptance
        self.adaptation_state = np.array([INITIAL_STEP_SIZE, 1, 0], np.float32)

    @classmethod
    def from_kind(cls, kind: str, hmc_step_count: int, target_acceptance: float | None) -> Self:
        """Create a "metropolis", "langevin" or "hmc" sampler. None selects its default target."""
        step_counts = {"metropolis": 0, "langevin": 1, "hmc": hmc_step_count}
        return cls(step_counts[kind], target_acceptance or DEFAULT_TARGET_ACCEPTANCES[kind])

    @property
    def step_size(self) -> float:
        return self.adaptation_state.item(0)

    @property
    def last_acceptance(self) -> float:
        """The mean acceptance probability of the last transition."""
        return self.adaptation_state.item(1)

    def take_transition(
        self, buffers: ProposalBuffers, current: MarkovState, rng: CounterRNG, *, adapts: bool
    ) -> None:
        """Advance the chains by one transition.

        Parameters
        ----------
        buffers : ProposalBuffers
        current : MarkovState
            Updated. From ``buffers.initialize_state``, after the last change of the energy.
        rng : CounterRNG
        adapts : bool
            Whether to adapt the step size.
        """
        backend = buffers.backend
        step_size = rng.sample_uniform((1,), backend)
        step_size *= 2 * STEP_SIZE_JITTER
        step_size += 1 - STEP_SIZE_JITTER
        step_size *= self.adaptation_state[:1]
        proposed = buffers.propose_state(current, step_size, self.leapfrog_step_count, rng)
        backend.accept_proposals(
            current,
            proposed,
            buffers.kinetic_changes,
            rng.next_key(),
            self.adaptation_state,
            self.target_acceptance if adapts else None,
        )


class ProposalBuffers:
    """The reusable arrays in which proposals are computed.

    Parameters
    ----------
    energy : Energy
    shape : (chain_count, column_count)

    Attributes
    ----------
    kinetic_changes : ndarray of shape (chain_count,)
        The change in kinetic energy along the last proposal. Zero for random-walk Metropolis.
    """

    def __init__(self, energy: Energy, shape: tuple[int, int]) -> None:
        chain_count, column_count = shape
        backend = energy.backend
        xp = backend.xp
        self.backend = backend
        self.positions = backend.allocate_aligned(chain_count, column_count)
        self.momenta = backend.allocate_aligned(chain_count, column_count)
        self.gradients = backend.allocate_aligned(chain_count, column_count)
        self.momentum_means = xp.broadcast_to(xp.zeros(column_count, np.float32), shape)
        self.kinetic_changes: Float32Array = xp.zeros(chain_count, np.float32)
        self.bound_energy = energy.bind_input(self.positions)
        self.gradient_calls: GradientCalls | None = None

    def initialize_state(self, positions: Float32Array, leapfrog_step_count: int) -> MarkovState:
        """Return the state at `positions`, uncopied. Call it again when the energy has changed."""
        self.positions[...] = positions
        self.bound_energy.forward()
        if leapfrog_step_count > 1:
            self.gradient_calls = self.bound_energy.list_gradient_calls(
                self.gradients, accumulate=False
            )
        energies = self.bound_energy.compute_energies().copy()
        if not leapfrog_step_count:
            return MarkovState(positions, energies, None)
        return MarkovState(positions, energies, self.bound_energy.compute_input_gradient().copy())

    def propose_state(
        self,
        current: MarkovState,
        step_size: Float32Array,
        leapfrog_step_count: int,
        rng: CounterRNG,
    ) -> MarkovState:
        """Return a proposal, which is valid until the next call, and set `kinetic_changes`."""
        backend = self.backend
        bound_energy = self.bound_energy
        positions = self.positions
        momenta = self.momenta
        positions[...] = current.positions
        backend.apply_epilogue(
            self.momentum_means, STANDARD_NORMAL, sample=momenta, key=rng.next_key()
        )
        if current.gradients is None:  # random-walk Metropolis
            backend.run_leapfrog(
                positions, momenta, None, step_size, momentum_factor=0, position_factor=1
            )
            bound_energy.forward()
            return MarkovState(positions, bound_energy.compute_energies(), None)

        kinetic_energies = backend.compute_half_squared_norms(momenta)
        gradients = current.gradients
        for index in range(leapfrog_step_count):
            # The momenta take half a step first and last, and full steps in between.
            factor = 1 if index else 0.5
            backend.run_leapfrog(
                positions, momenta, gradients, step_size, momentum_factor=factor, position_factor=1
            )
            gradients = self._compute_gradients()
        if self.gradient_calls is not None:
            bound_energy.forward()
        backend.run_leapfrog(
            positions,
            momenta,
            gradients,
            step_size,
            momentum_factor=0.5,
            position_factor=0,
            kinetic_energies=kinetic_energies,  # replaced by their change
        )
        self.kinetic_changes = kinetic_energies
        return MarkovState(positions, bound_energy.compute_energies(), gradients)

    def _compute_gradients(self) -> Float32Array:
        if self.gradient_calls is None:
            self.bound_energy.forward()
            return self.bound_energy.compute_input_gradient()
        for call in self.gradient_calls:
            call()
        return self.gradients
