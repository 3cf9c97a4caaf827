"""The RNN-RBM (Boulanger-Lewandowski, Bengio and Vincent, 2012).

A recurrent network reads the frames before frame ``t``, and outputs the visible and hidden biases
of an RBM that gives ``p(v_t | v_<t)``. The RBM's weights are the same for all frames.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import logsumexp

from dbnpipe.backend import (
    CPU,
    Float32Array,
    Float64Array,
    Gradient,
    GradientFactors,
    IndexArray,
    PackedMatrix,
    Parameter,
)
from dbnpipe.backend.devices import transfer_model
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.annealing import anneal_forward, anneal_in_reverse
from dbnpipe.boltzmann.gibbs import prepare_matmuls, run_gibbs_sweeps
from dbnpipe.boltzmann.machine import LayerState, Machine
from dbnpipe.boltzmann.mean_field import compute_free_energy
from dbnpipe.boltzmann.pseudo_likelihood import compute_pseudo_likelihood
from dbnpipe.boltzmann.units import Bernoulli
from dbnpipe.datasets.sequences import Sequences, expand_ranges
from dbnpipe.layers.base import ParameterGradients
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.recurrent import Workspace
from dbnpipe.preprocessing.step_encoder import EncodedSequences
from dbnpipe.recurrent.network import NetworkPass, RecurrentNetwork
from dbnpipe.recurrent.objectives import RecurrentObjective, get_sequences
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings.sequences import RNNRBMSettings
from dbnpipe.training.batches import Batch

MAX_MONITORED_FRAMES = 1500  # per batch of metrics
VALUES_PER_CHAIN = 327  # typical; it divides `Backend.values_per_chain_block`


@serializable("ConditionalRBM", ["network", "weights", "visible_means"])
@dataclass(eq=False)
class ConditionalRBM:
    """The parameters of an RNN-RBM.

    Attributes
    ----------
    network : RecurrentNetwork
        Its outputs are the visible biases, followed by the hidden ones.
    weights : PackedMatrix of shape (visible_count, hidden_count)
    visible_means : ndarray of shape (visible_count,)
        Over the training frames. AIS starts from them.
    """

    network: RecurrentNetwork
    weights: PackedMatrix
    visible_means: Float32Array

    def create_machine(self, biases: Float32Array) -> Machine:
        """Return the RBMs of some frames, as one machine with a row of `biases` for each chain."""
        visible_count = self.weights.shape[0]
        parts = (biases[:, :visible_count], biases[:, visible_count:])
        layers = [Bernoulli(part, backend=self.weights.backend) for part in parts]
        return Machine([*layers], [Dense(self.weights)], self.visible_means)

    def estimate_log_likelihoods(
        self,
        data: EncodedSequences,
        run_count: int,
        temperature_count: int,
        rng: CounterRNG,
        *,
        is_reverse: bool,
    ) -> Float64Array:
        """Return ``log p(v_t | v_<t)`` for all frames in turn, by AIS for each frame's log Z."""
        log_likelihoods = np.empty(data.lengths.sum())
        if data.convert_features is None:  # there are no frames
            return log_likelihoods
        starts = data.lengths.cumsum() - data.lengths
        backend = self.weights.backend
        block_size = max(1, backend.values_per_chain_block // VALUES_PER_CHAIN // run_count)
        for indices, biases in self.network.iterate_outputs(data):
            steps = data.sequences[indices].list_steps()
            positions = expand_ranges(starts[indices], data.lengths[indices])
            for start in range(0, len(steps), block_size):
                block = slice(start, start + block_size)
                frames = data.convert_features(steps[block])
                machine = self.create_machine(
                    backend.to_device(biases[block].repeat(run_count, axis=0))
                )
                if is_reverse:  # its weights estimate 1 / Z
                    chain_frames = backend.to_device(frames.repeat(run_count, axis=0))
                    values = -anneal_in_reverse(machine, chain_frames, temperature_count, rng)
                else:
                    values = anneal_forward(
                        machine, run_count * len(frames), temperature_count, rng
                    )
                log_means = logsumexp(values.reshape(-1, run_count), axis=1, b=1 / run_count)
                log_z = -log_means if is_reverse else log_means
                machine = self.create_machine(backend.to_device(biases[block]))
                free_energies = compute_free_energy(machine, backend.to_device(frames))
                log_likelihoods[positions[block]] = -backend.to_host(free_energies) - log_z
        return log_likelihoods

    def sample_frames(
        self, primers: EncodedSequences, frame_count: int, sweep_count: int, rng: CounterRNG
    ) -> Float32Array:
        """Continue `primers`, and return an array of shape (len(primers), frame_count, keys)."""
        order = np.argsort(-primers.lengths, stable=True)
        piece_count = len(primers)
        network = replace(self.network, readout="current")
        backend = self.weights.backend
        workspace = Workspace(backend)
        states = [layer.create_states(piece_count) for (layer,) in network.layers]
        outputs = NetworkPass(network, primers[order], workspace).forward(states)
        lengths = primers.lengths[order]
        biases = np.tile(backend.to_host(network.bias), (piece_count, 1))
        biases[lengths > 0] = backend.to_host(outputs)[lengths.cumsum()[lengths > 0] - 1]
        biases = backend.to_device(biases)

        rolls = np.empty((piece_count, frame_count, self.weights.shape[0]), np.float32)
        machine = self.create_machine(biases)
        chains = [LayerState(state.value) for state in machine.create_state(piece_count)]
        frames = chains[0].value
        single_steps = Sequences.from_lengths(np.ones(piece_count, np.intp))
        last_frames = EncodedSequences(single_steps, None, None, lambda _: frames)
        matmuls = prepare_matmuls(machine, chains, frame_count * sweep_count)
        run_sweeps = backend.create_loop(
            partial(run_gibbs_sweeps, machine, chains, chains, rng, matmuls=matmuls), rng
        )
        for index in range(frame_count):
            chains[1].value[:] = 0
            run_sweeps(sweep_count)
            rolls[order, index] = backend.to_host(frames)
            biases[:] = NetworkPass(network, last_frames, workspace).forward(states)
        return rolls


class ContrastiveDivergenceObjective(RecurrentObjective):
    """The difference in free energy between each frame and the end of a chain that starts there."""

    def __init__(self, model: ConditionalRBM, settings: RNNRBMSettings, rng: CounterRNG) -> None:
        super().__init__("RNN-RBM", model.network, settings, rng)
        self.model = model
        self.parameters = [*self.parameters, model.weights]
        self.sweep_count = settings.k
        self.max_shift = int(settings.transpose)
        self.shift_probability = self.backend.xp.full(1, 1, np.float32)
        self.persistent_arrays = [self.shift_probability]

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        if self.max_shift:
            batch = [cast(Any, self._transpose_pieces(get_sequences(batch)))]
        return super().compute_gradients(batch, scale)

    def after_epoch(self, schedule_factor: float) -> None:
        self.shift_probability[0] = schedule_factor

    def _transpose_pieces(self, data: EncodedSequences) -> EncodedSequences:
        """Shift each sequence along its keys. Notes that leave the range are dropped."""
        assert data.convert_features
        generator = self.rng.spawn_generator()
        shifts = generator.integers(-self.max_shift, self.max_shift + 1, len(data))
        shifts *= generator.random(len(data)) < self.backend.to_host(self.shift_probability)
        frames = data.convert_features(data.sequences.list_steps())
        padded = np.pad(frames, [(0, 0), (self.max_shift, self.max_shift)])
        windows = sliding_window_view(padded, frames.shape[1], axis=1)
        shifted = windows[np.arange(len(frames)), self.max_shift + shifts.repeat(data.lengths)]
        return replace(data, convert_features=lambda _: shifted)

    def replace_outputs_by_deltas(
        self, outputs: Float32Array, batch: Batch, scale: float
    ) -> ParameterGradients:
        frames = self.current_pass.features
        assert frames is not None
        machine = self.model.create_machine(outputs)
        visible_count, hidden_count = self.model.weights.shape
        hidden_sample, hidden_means, chain_means = (
            self.workspace.get_buffer(len(frames), hidden_count) for _ in range(3)
        )
        chain_frames = self.workspace.get_buffer(len(frames), visible_count)
        start = [LayerState(frames), LayerState(hidden_sample, hidden_means)]
        machine.sample_layer(
            1, start, mean=hidden_means, sample=hidden_sample, key=self.rng.next_key()
        )
        chains = [LayerState(chain_frames), LayerState(hidden_sample, chain_means)]
        run_gibbs_sweeps(machine, start, chains, self.rng, self.sweep_count)

        self.backend.xp.subtract(chain_frames, frames, out=outputs[:, :visible_count])
        self.backend.xp.subtract(chain_means, hidden_means, out=outputs[:, visible_count:])
        factors = [
            GradientFactors(chain_frames, chain_means, scale),
            GradientFactors(frames, hidden_means, -scale),
        ]
        return [(self.model.weights, factors)]

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        """Each sequence gets the batch's mean, over evenly spaced frames."""
        data = get_sequences(batch)
        assert data.convert_features
        spacing = math.ceil(data.lengths.sum() / MAX_MONITORED_FRAMES)
        host_model = transfer_model(self.model, self.backend, CPU)
        values = []
        for indices, biases in self.network.iterate_outputs(data):
            steps: IndexArray = data.sequences[indices].list_steps()[::spacing]
            machine = host_model.create_machine(biases[::spacing])
            values.append(compute_pseudo_likelihood(machine, data.convert_features(steps)))
        mean = -np.concatenate(values).mean()
        return {"pseudo_log_loss": np.full(len(data), mean, np.float32)}


def create_conditional_rbm(
    network: RecurrentNetwork,
    visible_means: Float32Array,
    generator: np.random.Generator,
    *,
    matches_means: bool,
) -> ConditionalRBM:
    """Add small random RBM weights to `network`, and optionally set its visible biases."""
    visible_count = len(visible_means)
    shape = (visible_count, len(network.bias) - visible_count)
    if matches_means:
        network.bias[:visible_count] = Bernoulli(visible_means).invert_activation(visible_means)
    return ConditionalRBM(network, CPU.pack_matrix(generator.normal(0, 0.01, shape)), visible_means)
