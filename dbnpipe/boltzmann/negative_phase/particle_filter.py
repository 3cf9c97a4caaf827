"""Particle-filtered maximum likelihood as a negative phase."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from dbnpipe.backend import Float32Array, Gradient, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.gibbs import run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerConditionings, Machine, MachineState
from dbnpipe.boltzmann.mean_field import compute_free_energy
from dbnpipe.boltzmann.negative_phase.base import subtract_statistics
from dbnpipe.boltzmann.negative_phase.chains import Persistent
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import BoltzmannSettings
from dbnpipe.training.batches import shuffle_epoch

MIN_EFFECTIVE_FRACTION = 0.9  # of the particles
MAX_STEPS_WITHOUT_SWEEP = 10  # weights cannot reveal a mode that no particle has reached


@serializable("ParticleFilter", ["k", "state", "free_energies", "counters"])
@dataclass(eq=False)
class ParticleFilter(Persistent, method="particle"):
    """Importance-weighted particles of an RBM (Asuncion, Liu, Ihler and Smyth, 2010).

    The particles stay where they are while the parameters change, and are weighted by the change
    of their probabilities. Once their effective number falls, they are resampled and swept.

    Parameters
    ----------
    k, state
        As in `Persistent`.
    free_energies : ndarray of shape (chain_count,)
        Those of the particles after their last sweep.
    counters : ndarray of shape (1,)
        The number of steps until a sweep is due regardless of the weights.
    """

    free_energies: Float32Array
    counters: Float32Array

    @classmethod
    def from_settings(cls, machine: Machine, settings: BoltzmannSettings, chain_count: int) -> Self:
        free_energies = np.zeros(chain_count, np.float32)
        state = machine.create_state(chain_count)
        return cls(settings.k, state, free_energies, counters=np.zeros(1, np.float32))

    @property
    def persistent_arrays(self) -> list[Parameter]:
        return [*super().persistent_arrays, self.free_energies, self.counters]

    def compute_gradients(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        scale: float,
        rng: CounterRNG,
    ) -> list[Gradient]:
        visible, hidden = self.state
        particle_count = len(visible.value)
        weights = softmax(self.free_energies - compute_free_energy(machine, visible.value))
        effective_fraction = 1 / (particle_count * weights @ weights)
        self.counters[0] -= 1
        if self.counters[0] < 0 or effective_fraction < MIN_EFFECTIVE_FRACTION:
            indices = shuffle_epoch(np.arange(particle_count), weights, rng.spawn_generator())
            visible.value[:] = visible.value[indices]
            machine.sample_layer(1, self.state, sample=hidden.value, key=rng.next_key())
            run_gibbs_sweeps(machine, self.state, self.state, rng, self.k)
            self.free_energies[:] = compute_free_energy(machine, visible.value)
            self.counters[0] = MAX_STEPS_WITHOUT_SWEEP - 1
            weights[:] = 1 / particle_count
        else:
            machine.sample_layer(1, self.state, mean=hidden.mean)
        negative_scales = (weights * (scale * len(data[0].value))).astype(np.float32)
        model_values = [visible.value, hidden.mean_or_sample]
        return subtract_statistics(machine, data, scale, model_values, negative_scales)
