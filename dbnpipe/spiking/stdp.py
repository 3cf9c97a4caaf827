"""Event-driven contrastive divergence (Neftci et al., 2014), by spike-timing-dependent plasticity.

As in CD-1, spikes pass through four populations: data visible, data hidden, model visible and
model hidden. With ``pairs(v, h)[i, j] = sum_t sum_{0 <= lag < window} v[t, i] * h[t + lag, j]``,
the weights change in proportion to::

    pairs(data_visible, data_hidden) - pairs(model_visible, model_hidden)
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dbnpipe.backend import BoolArray, Float32Array, Gradient, GradientFactors, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.settings import SpikingSettings, TrainingSettings
from dbnpipe.spiking.neurons import SpikingNetwork
from dbnpipe.training.batches import Batch
from dbnpipe.training.objective import Objective
from dbnpipe.training.optimizer import resolve_learning_rate

MNIST_ROW_SUM = 100  # the typical sum of a digit's pixels


class STDPObjective(Objective):
    """Train a spiking RBM on batches ``[x]`` or ``[x, labels]``, where the label -1 is unknown.

    Parameters
    ----------
    network : SpikingNetwork
        Trained in place.
    settings : SpikingSettings
    mean_row_sum : float
        The sum of a typical row's values, which determines the number of input spikes.
    rng : CounterRNG
    """

    def __init__(
        self,
        network: SpikingNetwork,
        settings: SpikingSettings,
        mean_row_sum: float,
        rng: CounterRNG,
    ) -> None:
        input_count, hidden_count = network.synapses[0].weights.shape
        self.name = f"spiking RBM {input_count}-{hidden_count}"
        self.backend = network.backend
        parameters: list[Parameter] = [network.bias]
        for synapses in network.synapses:
            parameters += [synapses.weights, synapses.bias]
        self.parameters = parameters
        self.is_recordable = True
        # Training uses shorter spike trains than inference. The copy shares the weights.
        self.network = replace(network, step_count=settings.n_steps, max_spikes=settings.max_spikes)
        self.settings = settings
        self.mean_row_sum = mean_row_sum
        self.rng = rng
        self.class_indices = self.backend.xp.arange(len(network.synapses[-1].bias))

        # If input spikes are few, the label spikes dominate the hidden currents, and the model
        # only learns to copy the label. So the hidden neurons then receive it less often.
        uncapped_spike_count = mean_row_sum * settings.n_steps / (1 + settings.refractory)
        rate_factor = settings.max_spikes / max(uncapped_spike_count, settings.max_spikes)
        self.label_keep_probability = min(mean_row_sum / MNIST_ROW_SUM, 1) * rate_factor**2

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        # An update changes each current in proportion to the number of active neurons that it
        # sums over, times the number of spike pairs per synapse.
        spiking = self.settings
        active_input_count = max(self.mean_row_sum, MNIST_ROW_SUM)
        active_count = active_input_count + spiking.n_components * (spiking.sparsity or 0.5)
        window = min(spiking.window, spiking.n_steps)
        pair_count = spiking.n_steps * window * (2 / (1 + spiking.refractory)) ** 2
        return resolve_learning_rate(settings, sgd=24 / active_count / pair_count, adamw=0.001)

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        network = self.network
        x = batch[0]
        labels = batch[1] if len(batch) > 1 else None

        # Positive phase
        data_visible = [self._sample_spikes(x)]
        if labels is not None:
            one_hot_labels = (labels[:, None] == self.class_indices).astype(np.float32)
            data_visible.append(self._sample_spikes(one_hot_labels))
        keeps_label = (
            self.rng.sample_uniform((len(x), 1), self.backend) < self.label_keep_probability
        )
        label_mask = keeps_label.repeat(network.step_count, axis=0)
        data_hidden = self._compute_hidden_spikes(data_visible, label_mask)

        # Negative phase
        model_visible = [
            network.simulate_neurons(synapses.compute_currents(data_hidden))
            for synapses in network.synapses
        ]
        if labels is not None:  # an unlabeled row has no label spikes in either phase
            model_visible[1] *= (labels >= 0).repeat(network.step_count)[:, None]
        model_hidden = self._compute_hidden_spikes(model_visible, label_mask)

        hidden_bias_gradient = [
            GradientFactors(None, data_hidden, -scale),
            GradientFactors(None, model_hidden, scale),
        ]
        if self.settings.sparsity:  # homeostasis: without it, most neurons would always fire
            target_rate = np.float32(self.settings.sparsity)
            excess_rates = network.compute_firing_rates(data_hidden) - target_rate
            sparsity_scale = scale * self.settings.sparsity_cost * network.step_count
            hidden_bias_gradient.append(GradientFactors(None, excess_rates, sparsity_scale))
        yield network.bias, hidden_bias_gradient

        data_counts = self._count_spikes_in_window(data_hidden)
        model_counts = self._count_spikes_in_window(model_hidden)
        for synapses, data_spikes, model_spikes in zip(
            network.synapses, data_visible, model_visible, strict=True
        ):
            weight_gradient = [
                GradientFactors(data_spikes, data_counts, -scale),
                GradientFactors(model_spikes, model_counts, scale),
            ]
            bias_gradient = [
                GradientFactors(None, data_spikes, -scale),
                GradientFactors(None, model_spikes, scale),
            ]
            yield synapses.weights, weight_gradient
            yield synapses.bias, bias_gradient

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        network = self.network
        x = batch[0]
        hidden_spikes = network.infer_hidden_spikes(x)
        metrics = {}
        if len(batch) > 1:
            labels = batch[1]
            is_labeled = labels >= 0
            predictions = network.compute_class_scores(hidden_spikes).argmax(axis=1)
            is_misclassified = (predictions != labels) & is_labeled
            # Scaled so that the mean over all rows is the error rate of the labeled rows.
            metrics["error"] = (is_misclassified / (is_labeled.mean() or 1)).astype(np.float32)
        metrics["reconstruction_error"] = network.compute_reconstruction_errors(x, hidden_spikes)
        return metrics

    def _sample_spikes(self, values: Float32Array) -> Float32Array:
        """Encode `values` as spike trains with random phases."""
        return self.network.encode(values, self.rng.sample_uniform(values.shape, self.backend))

    def _compute_hidden_spikes(
        self, visible_spikes: list[Float32Array], label_mask: BoolArray
    ) -> Float32Array:
        """Return the hidden spike trains, with label input only where `label_mask` is True."""
        if len(visible_spikes) > 1:
            input_spikes, label_spikes = visible_spikes
            visible_spikes = [input_spikes, label_spikes * label_mask]
        return self.network.compute_hidden_spikes(visible_spikes)

    def _count_spikes_in_window(self, spikes: Float32Array) -> Float32Array:
        """Return, for each step ``t``, the number of spikes in ``[t, t + settings.window)``."""
        step_count = self.network.step_count
        trains = spikes.reshape(-1, step_count, spikes.shape[1])
        counts = trains.copy()
        for lag in range(1, min(self.settings.window, step_count)):
            counts[:, :-lag] += trains[:, lag:]
        return counts.reshape(spikes.shape)
