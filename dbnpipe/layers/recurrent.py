"""Elman and LSTM layers over sequences that are concatenated without padding.

With inputs ``x`` and the previous outputs ``h``, a step computes ``z = x @ U + h @ W + b``, then ::

    Elman:  h = activation(z)
    LSTM:   i, f, g, o = split(z)
            c = sigmoid(f) * c + sigmoid(i) * tanh(g)
            h = sigmoid(o) * tanh(c)
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dbnpipe.backend import (
    CPU,
    Backend,
    CsrBatch,
    Float32Array,
    GradientFactors,
    IndexArray,
    PackedMatrix,
    Parameter,
)
from dbnpipe.layers.base import ParameterGradients
from dbnpipe.serialization.registry import serializable

LSTM_GATE_COUNT = 4
LSTM_STATE_COUNT = 2
LSTM_FACTOR_COUNT = 6  # see kernels/recurrent/cells.pxd


class Workspace:
    """Buffers that each pass requests in the same order. Fresh memory would cost page faults."""

    def __init__(self, backend: Backend = CPU) -> None:
        self.backend = backend
        self._buffers: list[Float32Array] = []
        self._next_index = 0

    def release_buffers(self) -> None:
        """Let the next pass overwrite all buffers."""
        self._next_index = 0

    def get_buffer(self, row_count: int, column_count: int) -> Float32Array:
        """Return an uninitialized, contiguous matrix."""
        index = self._next_index
        self._next_index += 1
        size = row_count * column_count
        if index == len(self._buffers) or len(self._buffers[index]) < size:
            self._buffers[index : index + 1] = self.backend.allocate_aligned(1, size + size // 4)
        return self._buffers[index][:size].reshape(row_count, column_count)


class StepInputs(NamedTuple):
    """The inputs ``rows[indices]``. Equal steps share a row, and so its multiplications.

    In inference, `indices` may be 2-D. A step's input then concatenates several rows.
    """

    rows: Float32Array
    indices: IndexArray | None = None  # None gives each step its own row


class StepLayout(NamedTuple):
    """The first step and the length of each sequence of a batch, from the longest one."""

    starts: IndexArray
    lengths: IndexArray


class RecurrentTape(NamedTuple):
    """What the backward pass of a layer needs from its forward pass."""

    inputs: StepInputs
    layout: StepLayout
    previous_outputs: Float32Array
    factors: Float32Array


@serializable(
    "Recurrent", ["cell", "is_reversed", "input_weights", "weights", "bias", "initial_state"]
)
@dataclass(eq=False)
class Recurrent:
    """One direction of a recurrent layer.

    Attributes
    ----------
    cell : str
        "lstm", or the activation of an Elman layer.
    is_reversed : bool
    input_weights : PackedMatrix of shape (input_count, gate_count * unit_count)
    weights : PackedMatrix of shape (unit_count, gate_count * unit_count)
    bias : ndarray of shape (gate_count * unit_count,)
    initial_state : ndarray of shape (state_width,) or None
        The outputs, followed by the cells of an LSTM. None is zero, and is not trained.
    """

    cell: str
    is_reversed: bool
    input_weights: PackedMatrix
    weights: PackedMatrix
    bias: Float32Array
    initial_state: Float32Array | None = None

    @property
    def unit_count(self) -> int:
        return self.weights.shape[0]

    @property
    def state_width(self) -> int:
        return self.unit_count * (LSTM_STATE_COUNT if self.cell == "lstm" else 1)

    @property
    def parameters(self) -> list[Parameter]:
        parameters: list[Parameter] = [self.input_weights, self.weights, self.bias]
        return parameters if self.initial_state is None else [*parameters, self.initial_state]

    def create_states(self, sequence_count: int) -> Float32Array:
        """Return the initial state of each sequence."""
        states = self.weights.backend.allocate_aligned(sequence_count, self.state_width)
        if self.initial_state is not None:
            states[:] = self.initial_state
        return states

    def forward(
        self,
        inputs: StepInputs,
        layout: StepLayout,
        states: Float32Array,
        outputs: Float32Array,
        workspace: Workspace,
        *,
        is_training: bool,
    ) -> RecurrentTape | None:
        """Write `outputs`, of shape (step_count, unit_count), and advance `states` to the end."""
        step_count, unit_count = outputs.shape
        projections, indices = self._project_inputs(inputs, workspace)
        previous_outputs = None
        factors = None
        if is_training:
            factor_count = LSTM_FACTOR_COUNT if self.cell == "lstm" else 1
            previous_outputs = workspace.get_buffer(step_count, unit_count)
            factors = workspace.get_buffer(step_count, factor_count * unit_count)
        workspace.backend.recurrence_forward(
            self.weights,
            self.cell,
            layout.starts,
            layout.lengths,
            self.is_reversed,
            projections,
            indices,
            states=states,
            outputs=outputs,
            previous_outputs=previous_outputs,
            factors=factors,
        )
        if previous_outputs is None or factors is None:
            return None
        return RecurrentTape(inputs, layout, previous_outputs, factors)

    def _project_inputs(self, inputs: StepInputs, workspace: Workspace) -> StepInputs:
        """Compute ``x @ U + b`` for each step, with the indices of any shared rows."""
        rows, indices = inputs
        if indices is None or indices.ndim == 1:
            projections = workspace.get_buffer(len(rows), len(self.bias))
            self.input_weights.matmul(rows, bias=self.bias, mean=projections)
            return StepInputs(projections, indices)

        # Each row is projected once per position in the window. The kernel skips the zeros.
        step_count, window = indices.shape
        terms = workspace.get_buffer(window * len(rows), len(self.bias))
        backend = workspace.backend
        padded = backend.xp.zeros((len(rows), window, rows.shape[1]), np.float32)
        for position, part in enumerate(terms.reshape(window, len(rows), -1)):
            padded[:, position] = rows
            self.input_weights.matmul(padded.reshape(len(rows), -1), mean=part)
            padded[:, position] = 0
        projections = workspace.get_buffer(step_count, len(self.bias))
        selection = select_row_sums(indices + len(rows) * np.arange(window))
        backend.pack_matrix(terms).matmul(selection, bias=self.bias, mean=projections)
        return StepInputs(projections)

    def backward(
        self, tape: RecurrentTape, output_deltas: Float32Array, scale: float, workspace: Workspace
    ) -> tuple[Float32Array, ParameterGradients]:
        """Return the deltas of ``inputs.rows @ input_weights``, and the gradients times `scale`."""
        inputs, layout, previous_outputs, factors = tape
        backend = workspace.backend
        state_deltas = backend.allocate_aligned(len(layout.lengths), self.state_width)
        backend.recurrence_backward(
            self.weights,
            self.cell,
            layout.starts,
            layout.lengths,
            self.is_reversed,
            output_deltas,
            state_deltas=state_deltas,
            factors=factors,
        )
        step_deltas = factors[:, : len(self.bias)]
        row_deltas = step_deltas
        if inputs.indices is not None:
            row_deltas = workspace.get_buffer(len(inputs.rows), len(self.bias))
            backend.sum_rows_by_index(step_deltas, inputs.indices, row_deltas)
        row_factors = [GradientFactors(inputs.rows, row_deltas, scale)]
        gradients: ParameterGradients = [
            (self.weights, [GradientFactors(previous_outputs, step_deltas, scale)]),
            (self.input_weights, row_factors),
            (self.bias, row_factors),
        ]
        if self.initial_state is not None:
            gradients.append((self.initial_state, [GradientFactors(None, state_deltas, scale)]))
        return row_deltas, gradients


def select_row_sums(indices: IndexArray, update_intervals: Float32Array | None = None) -> CsrBatch:
    """Return the matrix whose product with `table` is ``table[indices].sum(axis=1)``."""
    offsets = np.arange(0, indices.size + 1, indices.shape[1])
    return CsrBatch(offsets, indices.ravel(), np.ones(indices.size, np.float32), update_intervals)


def sort_by_length(starts: IndexArray, lengths: IndexArray) -> StepLayout:
    """Return the layout of sequences that are given in any order. Equal lengths keep theirs."""
    if len(lengths) == 1:
        return StepLayout(starts, lengths)
    order = np.argsort(-lengths, stable=True)
    return StepLayout(starts[order], lengths[order])
