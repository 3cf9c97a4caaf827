"""Populations of leaky integrate-and-fire (LIF) neurons.

The spike trains of a population are an array of shape (row_count * step_count, neuron_count), with
`step_count` adjacent time steps per input row, and 1 where a neuron fires. Currents have the same
shape.

No population feeds back into an earlier one, so one matrix multiplication gives the currents of
all time steps. It skips zeros, so its cost is proportional to the number of spikes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dbnpipe.backend import Backend, Float32Array, PackedMatrix
from dbnpipe.serialization.registry import serializable


@serializable("Synapses", ["weights", "bias"])
@dataclass(eq=False)
class Synapses:
    """The connections between the hidden neurons and one visible population: inputs or labels.

    Attributes
    ----------
    weights : PackedMatrix of shape (visible_count, hidden_count)
        Used in both directions.
    bias : ndarray of shape (visible_count,)
        A constant current into the visible neurons.
    """

    weights: PackedMatrix
    bias: Float32Array

    def compute_currents(self, hidden_spikes: Float32Array) -> Float32Array:
        """Return the currents into the visible neurons at each time step."""
        xp = self.weights.backend.xp
        currents = xp.empty((len(hidden_spikes), len(self.bias)), np.float32)
        self.weights.matmul_transposed(hidden_spikes, bias=self.bias, mean=currents)
        return currents


@serializable(
    "SpikingNetwork",
    ["synapses", "bias", "step_count", "max_spikes", "leak", "threshold", "refractory"],
)
@dataclass(eq=False)
class SpikingNetwork:
    """The weights and neuron dynamics of a spiking RBM.

    At each time step, a membrane potential becomes ``v = exp(-1 / leak) * v + current``. If it
    exceeds `threshold`, the neuron fires and ``v`` is reset to 0.

    Attributes
    ----------
    synapses : list of Synapses
        For the input neurons and, if there are any, for the label neurons.
    bias : ndarray of shape (hidden_count,)
        A constant current into the hidden neurons.
    step_count : int
        The number of time steps for which each row is presented.
    max_spikes : int
        The maximum number of spikes that encode one row.
    leak : float
        The membrane time constant, in steps.
    threshold : float
    refractory : int
        The number of steps after a spike during which a neuron ignores its input.
    """

    synapses: list[Synapses]
    bias: Float32Array
    step_count: int
    max_spikes: int
    leak: float
    threshold: float
    refractory: int

    @cached_property
    def backend(self) -> Backend:
        """The back end that owns the weights."""
        return self.synapses[0].weights.backend

    def encode(self, values: Float32Array, phases: Float32Array) -> Float32Array:
        """Return regular spike trains whose rates are proportional to `values`.

        The value 1 gets the highest rate of an LIF neuron, so that the model can reproduce it.

        Parameters
        ----------
        values : ndarray of shape (row_count, neuron_count)
            In [0, 1].
        phases : ndarray of shape (row_count, neuron_count)
            The initial phases, in [0, 1).
        """
        row_count, neuron_count = values.shape
        spikes = self.backend.xp.empty((row_count * self.step_count, neuron_count), np.float32)
        self.backend.encode_spikes(
            values,
            phases,
            step_count=self.step_count,
            rate=1 / (1 + self.refractory),
            max_spikes=self.max_spikes,
            out=spikes,
        )
        return spikes

    def simulate_neurons(self, currents: Float32Array) -> Float32Array:
        """Overwrite `currents` with the spike trains that they cause, and return that array."""
        self.backend.simulate_lif(
            currents,
            step_count=self.step_count,
            decay=math.exp(-1 / self.leak),
            threshold=self.threshold,
            refractory_steps=self.refractory,
        )
        return currents

    def compute_hidden_spikes(self, visible_spikes: Sequence[Float32Array]) -> Float32Array:
        """Return the hidden spike trains, given those of the inputs and optionally the labels."""
        currents = self.backend.xp.empty((len(visible_spikes[0]), len(self.bias)), np.float32)
        bias = self.bias
        for spikes, synapses in zip(visible_spikes, self.synapses, strict=False):
            synapses.weights.matmul(spikes, bias=bias, mean=currents)
            bias = currents  # the next population adds to these currents
        return self.simulate_neurons(currents)

    def infer_hidden_spikes(self, values: Float32Array) -> Float32Array:
        """Return deterministic hidden spike trains for inputs of shape (row_count, input_count)."""
        xp = self.backend.xp
        # Multiples of the golden ratio spread the phases evenly over [0, 1).
        phases = (xp.arange(values.shape[1]) * (math.sqrt(5) - 1) / 2 % 1).astype(np.float32)
        input_spikes = self.encode(values, xp.broadcast_to(phases, values.shape))
        return self.compute_hidden_spikes([input_spikes])

    def compute_firing_rates(self, spikes: Float32Array) -> Float32Array:
        """Return rates of shape (row_count, neuron_count), as fractions of the highest possible."""
        trains = spikes.reshape(-1, self.step_count, spikes.shape[1])
        spike_counts = self.backend.xp.einsum("itj->ij", trains)
        max_spike_count = math.ceil(self.step_count / (1 + self.refractory))
        return spike_counts / np.float32(max_spike_count)

    def compute_reconstruction_errors(
        self, x: Float32Array, hidden_spikes: Float32Array
    ) -> Float32Array:
        """Return each row's squared error in the input rates that `hidden_spikes` evoke."""
        input_spikes = self.simulate_neurons(self.synapses[0].compute_currents(hidden_spikes))
        return ((self.compute_firing_rates(input_spikes) - x) ** 2).sum(axis=1)

    def compute_class_scores(self, hidden_spikes: Float32Array) -> Float32Array:
        """Return the label neurons' spike counts, of shape (row_count, class_count).

        To break ties, each count gains a term in (-1/2, 1/2) that grows with the summed current.
        """
        currents = self.synapses[1].compute_currents(hidden_spikes)
        charges = self.compute_firing_rates(currents)
        tie_breakers = charges / (1 + self.backend.xp.abs(charges)) / 2
        label_spikes = self.simulate_neurons(currents).reshape(len(charges), self.step_count, -1)
        return label_spikes.sum(axis=1) + tie_breakers
