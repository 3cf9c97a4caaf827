"""An epoch of a spiking RBM, against NumPy.

Spike trains have the shape (step_count * batch_size, neuron_count), ordered by time step, so that
the baseline, like dbnpipe, computes a population's input currents for all steps in one matmul.
"""

import math
from functools import partial

import numpy as np

from benchmarks.comparison import Comparison
from benchmarks.datasets import CLASS_COUNT, load_images
from benchmarks.harness import Case
from benchmarks.models.networks import ONE_EPOCH_SETTINGS, create_random_layers
lazy from dbnpipe import SpikingRBM

ROW_COUNT = 5000
LEARNING_RATE = 0.005
MAX_FIRING_RATE = 0.5  # a neuron is refractory for one step after a spike


def create_numpy_epoch(model, rows, hidden_size):
    """Return a function that runs an epoch with the settings of the unfitted `model`."""
    rng = np.random.default_rng(0)
    visible_size = rows.shape[1]
    batch_size = model.batch_size
    step_count = model.n_steps
    times = np.arange(step_count + 1, dtype=np.float32)[:, None, None]
    decay_factor = np.float32(math.exp(-1 / model.leak))
    step_size = LEARNING_RATE / batch_size
    target_spike_count = batch_size * step_count * model.sparsity

    def encode_spikes(batch):
        """Return regular spike trains with random phases, at rates proportional to `batch`."""
        scales = np.minimum(MAX_FIRING_RATE, model.max_spikes / step_count / batch.sum(1))
        rates = batch * scales[:, None]
        cumulative_counts = np.floor(rng.random(batch.shape, np.float32) + times * rates)
        return np.diff(cumulative_counts, axis=0).reshape(-1, visible_size)

    def simulate_lif(input_spikes, weights, bias):
        """Return the spikes of leaky integrate-and-fire neurons, written over their currents."""
        currents = (input_spikes @ weights + bias).reshape(step_count, batch_size, -1)
        potentials = np.zeros_like(currents[0])
        is_subthreshold = True  # otherwise the neuron has just fired, and is refractory
        for step_currents in currents:
            potentials *= decay_factor
            potentials += step_currents * is_subthreshold
            is_subthreshold = potentials <= model.threshold
            potentials *= is_subthreshold
            np.logical_not(is_subthreshold, out=step_currents, casting="unsafe")
        return currents.reshape(step_count * batch_size, -1)

    def count_stdp_window(spikes):
        """Count each neuron's spikes in the current and the next time step."""
        counts = spikes.copy()
        counts[:-batch_size] += spikes[batch_size:]
        return counts

    def run_epoch():
        [(weights, hidden_bias)] = create_random_layers([visible_size, hidden_size])
        visible_bias = np.zeros(visible_size, np.float32)
        for batch in rows.reshape(-1, batch_size, visible_size):
            positive_visible = encode_spikes(batch)
            positive_hidden = simulate_lif(positive_visible, weights, hidden_bias)
            negative_visible = simulate_lif(positive_hidden, weights.T, visible_bias)
            negative_hidden = simulate_lif(negative_visible, weights, hidden_bias)
            weights *= 1 - step_size * batch_size * model.weight_decay
            hidden = step_size * np.vstack(
                [count_stdp_window(positive_hidden), -count_stdp_window(negative_hidden)]
            )
            weights += np.vstack([positive_visible, negative_visible]).T @ hidden
            hidden_bias += step_size * (
                target_spike_count - positive_hidden.sum(0) - negative_hidden.sum(0)
            )
            visible_bias += step_size * (positive_visible.sum(0) - negative_visible.sum(0))

    return run_epoch


def prepare_epoch(library, hidden_size, batch_size):
    """Prepare an epoch on MNIST, with one visible neuron for each pixel and each class."""
    rows, labels = load_images("mnist").select_rows(slice(ROW_COUNT))
    model = SpikingRBM(hidden_size, batch_size=batch_size, **ONE_EPOCH_SETTINGS)
    if library == "dbnpipe":
        return Case(lambda: model.fit(rows, labels))
    one_hot_labels = np.eye(CLASS_COUNT, dtype=np.float32)[labels]
    return Case(create_numpy_epoch(model, np.hstack([rows, one_hot_labels]), hidden_size))


TRAINING_COMPARISONS = {
    f"spiking RBM, {hidden_size} neurons, batch {batch_size}": Comparison(
        partial(prepare_epoch, hidden_size=hidden_size, batch_size=batch_size), ("numpy",)
    )
    for hidden_size, batch_size in ((110, 10), (500, 100))
}
