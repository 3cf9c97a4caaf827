"""The STDP update against a count of individual spike pairs."""

import itertools

import numpy as np
from numpy.testing import assert_allclose

from dbnpipe import SpikingRBM
from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.spiking.stdp import MNIST_ROW_SUM, STDPObjective
from tests.support.spiking_reference import simulate_lif

INPUT_COUNT = 7
WINDOW = 3
BIAS = 0.2


def count_spike_pairs(visible_spikes, hidden_spikes):
    counts = np.zeros((visible_spikes.shape[1], hidden_spikes.shape[1]))
    pairs = itertools.product(np.argwhere(visible_spikes), np.argwhere(hidden_spikes))
    for (visible_step, visible_neuron), (hidden_step, hidden_neuron) in pairs:
        if 0 <= hidden_step - visible_step < WINDOW:
            counts[visible_neuron, hidden_neuron] += 1
    return counts


def propagate_spikes(spikes, weights):
    """Simulate the next population, with the default dynamics of SpikingRBM."""
    currents = spikes @ weights + BIAS
    return simulate_lif(currents, decay=np.exp(-1 / 20), threshold=0.5, refractory_steps=1)


def test_weight_update_counts_spike_pairs_within_window(rng):
    x = rng.random((3, INPUT_COUNT), np.float32)
    labels = np.array([1, -1, 0])
    model = SpikingRBM(5, window=WINDOW, sparsity=None, n_iter=0, random_state=3).fit(x, [0, 1, 1])
    # With this row sum, the hidden neurons always receive the labels.
    objective = STDPObjective(model.neurons_, model.get_settings(), MNIST_ROW_SUM, CounterRNG(0))
    network = objective.network
    network.bias += BIAS
    for synapses in network.synapses:
        synapses.bias += BIAS
    weights = np.vstack([synapses.weights.to_numpy() for synapses in network.synapses])

    phase_rng = CounterRNG(0)  # repeats the objective's draws
    populations = [x, np.float32(labels[:, None] == [0, 1])]
    visible_spikes = np.hstack(
        [network.encode(values, phase_rng.sample_uniform(values.shape)) for values in populations]
    )
    expected_update = np.zeros(weights.shape)
    for data_visible, label in zip(np.split(visible_spikes, len(x)), labels, strict=True):
        data_hidden = propagate_spikes(data_visible, weights)
        model_visible = propagate_spikes(data_hidden, weights.T)
        if label < 0:
            model_visible[:, INPUT_COUNT:] = 0
        model_hidden = propagate_spikes(model_visible, weights)
        expected_update += count_spike_pairs(data_visible, data_hidden)
        expected_update -= count_spike_pairs(model_visible, model_hidden)
    assert expected_update.any()

    weight_updates = []
    for parameter, gradient in objective.compute_gradients([x, labels], 1):
        if isinstance(parameter, CPU.matrix_type):
            update = CPU.zeros_like(parameter)
            CPU.accumulate_gradient(update, gradient, -1)
            weight_updates.append(update.to_numpy())
    assert_allclose(np.vstack(weight_updates), expected_update)
