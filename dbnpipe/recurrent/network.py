"""A recurrent network: embeddings and features, recurrent layers, and a linear readout."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from dbnpipe.backend import (
    CsrBatch,
    Epilogue,
    Float32Array,
    GradientFactors,
    IndexArray,
    PackedMatrix,
    Parameter,
)
from dbnpipe.backend.cpu import core
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.datasets.sequences import split_by_total
from dbnpipe.layers.base import ParameterGradients, get_epilogue
from dbnpipe.layers.recurrent import (
    Recurrent,
    RecurrentTape,
    StepInputs,
    Workspace,
    select_row_sums,
    sort_by_length,
)
from dbnpipe.preprocessing.step_encoder import PADDING_TYPE, EncodedSequences
from dbnpipe.preprocessing.vocabulary import UNKNOWN_WORD_CODE
from dbnpipe.serialization.registry import serializable

VALUES_PER_INFERENCE_BLOCK = 2**22  # outputs of the widest layer


@serializable("RecurrentNetwork", ["embeddings", "window", "layers", "readout", "weights", "bias"])
@dataclass(eq=False)
class RecurrentNetwork:
    """The parameters of a recurrent model.

    Attributes
    ----------
    embeddings : PackedMatrix of shape (row_count, embedding_size) or None
    window : int
    layers : list of list of Recurrent
        The one or two directions of each layer, whose outputs are concatenated.
    readout : str
        What `weights` reads from the last layer: its outputs at each step ("current") or at the
        step before ("previous"), or their "mean" or "max" over each sequence.
    weights : PackedMatrix of shape (last_layer_width, output_count)
    bias : ndarray of shape (output_count,)
    """

    embeddings: PackedMatrix | None
    window: int
    layers: list[list[Recurrent]]
    readout: str
    weights: PackedMatrix
    bias: Float32Array

    @property
    def parameters(self) -> list[Parameter]:
        parameters: list[Parameter] = [] if self.embeddings is None else [self.embeddings]
        for directions in self.layers:
            for direction in directions:
                parameters += direction.parameters
        return [*parameters, self.weights, self.bias]

    @cached_property
    def update_intervals(self) -> Float32Array:
        """See `CsrBatch`. An embedding takes one ordinary step whenever it is read."""
        assert self.embeddings is not None
        return np.ones(self.embeddings.shape[0], np.float32)

    def iterate_outputs(self, data: EncodedSequences) -> Iterator[tuple[IndexArray, Float32Array]]:
        """Yield the indices of some sequences and their outputs, on the host.

        A block has sequences of similar lengths, and bounded memory unless one alone exceeds it.
        The next one may overwrite its outputs.
        """
        width = max(len(directions) * directions[0].unit_count for directions in self.layers)
        order = np.argsort(-data.lengths, stable=True)
        workspace = Workspace(self.weights.backend)
        step_count = VALUES_PER_INFERENCE_BLOCK // max(width, len(self.bias))
        for block in split_by_total(data.lengths[order], max(step_count, 1)):
            outputs = NetworkPass(self, data[order[block]], workspace).forward()
            yield order[block], workspace.backend.to_host(outputs)


class Regularization(NamedTuple):
    """The dropout probabilities of a training pass, as in the settings."""

    rng: CounterRNG
    dropout: float = 0
    input_dropout: float = 0
    word_dropout: float = 0


class NetworkPass:
    """The forward pass of one batch and, if it has a `regularization`, its backward pass.

    Parameters
    ----------
    network : RecurrentNetwork
    batch : EncodedSequences
    workspace : Workspace
        It is released, so the results of the previous pass become invalid.
    regularization : Regularization, optional
    """

    def __init__(
        self,
        network: RecurrentNetwork,
        batch: EncodedSequences,
        workspace: Workspace,
        regularization: Regularization | None = None,
    ) -> None:
        self.network = network
        self.batch = batch
        self.workspace = workspace
        self.backend = workspace.backend
        self.regularization = regularization
        self.steps = batch.sequences.list_steps()
        self.lengths = batch.lengths
        self.starts = self.lengths.cumsum() - self.lengths
        self.features: Float32Array | None = None
        self.selection: CsrBatch | None = None  # the embeddings of each distinct type
        self._window_indices: IndexArray | None = None
        self._tapes: list[list[RecurrentTape | None]] = []
        self._masks: list[tuple[Epilogue, int] | None] = []
        workspace.release_buffers()

    def forward(self, states: list[Float32Array] | None = None) -> Float32Array:
        """Return one row of outputs per step or, with pooling, per sequence.

        `states` has one array per layer and direction, with the longest sequence first. It
        replaces the initial states, and is advanced in place.
        """
        network = self.network
        layout = sort_by_length(self.starts, self.lengths)
        inputs = self._read_inputs()
        remaining_states = iter(states or ())
        is_training = self.regularization is not None
        for directions in network.layers:
            unit_count = directions[0].unit_count
            outputs = self.workspace.get_buffer(len(self.steps), len(directions) * unit_count)
            tapes = []
            for index, direction in enumerate(directions):
                state = (
                    next(remaining_states) if states else direction.create_states(len(self.batch))
                )
                part = outputs[:, index * unit_count : (index + 1) * unit_count]
                tapes.append(
                    direction.forward(
                        inputs, layout, state, part, self.workspace, is_training=is_training
                    )
                )
            self._tapes.append(tapes)
            if directions is network.layers[-1]:
                outputs = self._reduce_steps(outputs)
            self._apply_dropout(outputs, self.regularization.dropout if self.regularization else 0)
            inputs = StepInputs(outputs)
        self._readout_inputs = inputs.rows
        result = self.workspace.get_buffer(len(inputs.rows), len(network.bias))
        network.weights.matmul(inputs.rows, bias=network.bias, mean=result)
        return result

    def backward(self, deltas: Float32Array, scale: float) -> ParameterGradients:
        """Return the gradients of ``scale * sum(deltas * outputs)``, in factored form."""
        network = self.network
        workspace = self.workspace
        factors = [GradientFactors(self._readout_inputs, deltas, scale)]
        gradients: ParameterGradients = [(network.weights, factors), (network.bias, factors)]
        output_deltas = workspace.get_buffer(*self._readout_inputs.shape)
        network.weights.matmul_transposed(deltas, mean=output_deltas)
        for directions, tapes in zip(network.layers[::-1], self._tapes[::-1], strict=True):
            self._repeat_dropout(output_deltas)
            if directions is network.layers[-1]:
                output_deltas = self._expand_steps(output_deltas)
            needs_deltas = directions is not network.layers[0] or self.selection is not None
            input_deltas = None
            for index, (direction, tape) in enumerate(zip(directions, tapes, strict=True)):
                assert tape
                part = output_deltas[:, index * direction.unit_count :][:, : direction.unit_count]
                row_deltas, layer_gradients = direction.backward(tape, part, scale, workspace)
                gradients += layer_gradients
                if needs_deltas:
                    total = input_deltas if index else workspace.get_buffer(*tape.inputs.rows.shape)
                    direction.input_weights.matmul_transposed(
                        row_deltas, bias=input_deltas, mean=total
                    )
                    input_deltas = total
            if input_deltas is None:
                return gradients
            output_deltas = input_deltas
        assert network.embeddings is not None
        embedding_factors = self._backpropagate_inputs(output_deltas, scale)
        return [*gradients, (network.embeddings, [embedding_factors])]

    def _read_inputs(self) -> StepInputs:
        network = self.network
        xp = self.backend.xp
        step_count = len(self.steps)
        if not step_count:
            return StepInputs(
                xp.empty((0, network.layers[0][0].input_weights.shape[0]), np.float32)
            )
        if self.batch.convert_features:
            self.features = self.backend.to_device(self.batch.convert_features(self.steps))
        if network.embeddings is None:
            assert self.features is not None
            if not (self.regularization and self.regularization.input_dropout):
                return StepInputs(self.features)
            rows = xp.asarray(self.features, copy=True)
            self._apply_dropout(rows, self.regularization.input_dropout)
            return StepInputs(rows)

        assert self.batch.type_codes is not None
        types, indices = core.index_windows(
            self.batch.read_types(self.steps),
            self.lengths,
            network.window // 2,
            len(self.batch.type_codes),
        )
        embeddings = self._embed_types(types)
        if network.window == 1 and self.features is None:
            return StepInputs(embeddings, indices)
        if self.regularization is None and self.features is None:
            return StepInputs(embeddings, indices.reshape(step_count, -1))
        self._window_indices = indices
        rows = self.workspace.get_buffer(len(indices), embeddings.shape[1])
        self.backend.gather_rows(embeddings, indices, rows)
        rows = rows.reshape(step_count, -1)
        return StepInputs(rows if self.features is None else xp.hstack([rows, self.features]))

    def _backpropagate_inputs(self, deltas: Float32Array, scale: float) -> GradientFactors:
        assert self.network.embeddings is not None and self.selection is not None
        if self._window_indices is not None:
            size = self.network.embeddings.shape[1]
            window_deltas = deltas[:, : self.network.window * size].reshape(-1, size)
            deltas = self.workspace.get_buffer(len(self.selection), size)
            self.backend.sum_rows_by_index(window_deltas, self._window_indices, deltas)
        self._repeat_dropout(deltas)
        return GradientFactors(cast(Any, self.selection), deltas, scale)

    def _embed_types(self, types: IndexArray) -> Float32Array:
        network = self.network
        regularization = self.regularization
        assert network.embeddings is not None and self.batch.type_codes is not None
        codes = self.batch.type_codes[types]
        if regularization and regularization.word_dropout:
            draws = regularization.rng.sample_uniform((len(types),))
            is_dropped = (draws < regularization.word_dropout) & (types != PADDING_TYPE)
            codes[is_dropped, 0] = UNKNOWN_WORD_CODE
        self.selection = select_row_sums(codes, network.update_intervals)
        embeddings = self.workspace.get_buffer(len(types), network.embeddings.shape[1])
        network.embeddings.matmul(self.selection, mean=embeddings)
        self._apply_dropout(embeddings, regularization.input_dropout if regularization else 0)
        return embeddings

    def _reduce_steps(self, outputs: Float32Array) -> Float32Array:
        readout = self.network.readout
        if readout == "current":
            return outputs
        if readout == "previous":
            shifted = self.workspace.get_buffer(*outputs.shape)
            shifted[1:] = outputs[:-1]
            shifted[self.backend.to_device(self.starts[self.lengths > 0])] = 0
            return shifted
        pooled = self.workspace.get_buffer(len(self.lengths), outputs.shape[1])
        self._argmax_times = self.workspace.get_buffer(*pooled.shape) if readout == "max" else None
        self.backend.pool_sequences(
            outputs, self.starts, self.lengths, pooled=pooled, argmax_times=self._argmax_times
        )
        return pooled

    def _expand_steps(self, deltas: Float32Array) -> Float32Array:
        """The backward pass of `_reduce_steps`."""
        readout = self.network.readout
        if readout == "current":
            return deltas
        step_deltas = self.workspace.get_buffer(len(self.steps), deltas.shape[1])
        if readout == "previous":
            step_deltas[:-1] = deltas[1:]
            last_steps = (self.starts + self.lengths - 1)[self.lengths > 0]
            step_deltas[self.backend.to_device(last_steps)] = 0
        else:
            self.backend.unpool_sequences(
                deltas,
                self.starts,
                self.lengths,
                steps=step_deltas,
                argmax_times=self._argmax_times,
            )
        return step_deltas

    def _apply_dropout(self, values: Float32Array, probability: float) -> None:
        mask = None
        if self.regularization and probability:
            epilogue = get_epilogue("identity", probability)
            mask = epilogue, self.regularization.rng.next_key()
            self.backend.apply_epilogue(values, epilogue, sample=values, key=mask[1])
        self._masks.append(mask)

    def _repeat_dropout(self, deltas: Float32Array) -> None:
        """Apply the latest mask that the backward pass has not used yet."""
        if mask := self._masks.pop():
            self.backend.apply_epilogue(deltas, mask[0], sample=deltas, key=mask[1])
