"""A reference simulation of spiking neurons, one neuron and time step at a time."""

import numpy as np


def simulate_lif(currents, decay, threshold, refractory_steps):
    """Return the spikes that `currents`, of shape (step_count, neuron_count), cause."""
    spikes = np.zeros(currents.shape)
    for neuron, neuron_currents in enumerate(currents.T):
        potential = 0
        last_spike_step = -np.inf
        for step, current in enumerate(neuron_currents):
            potential *= decay
            if step - last_spike_step > refractory_steps:
                potential += current
            if potential > threshold:
                spikes[step, neuron] = 1
                potential = 0
                last_spike_step = step
    return spikes
