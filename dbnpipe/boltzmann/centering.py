"""The centering trick (Montavon and Müller, 2012).

With offsets ``mu`` and ``nu`` near the means of two coupled layers, the centered energy is ::

    E(x, y) = -(x - mu) @ W @ (y - nu) - b' @ x - c' @ y

so the weights of a unit that is mostly on do not act as a second bias. Its gradient follows from
the uncentered gradients: ``dW' = dW - outer(mu, dc) - outer(db, nu)``.

The machine always stores the equivalent uncentered biases, ``b = b' - W @ nu`` and
``c = c' - mu @ W``, so sampling does not involve the offsets. They are corrected after each step.
Under plain SGD, that correction is linear in ``dW'``, so it can be part of the bias gradients
instead: ``db - dW' @ nu`` and ``dc - mu @ dW'``. This saves two passes over the weights.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dbnpipe.backend import Float32Array, Gradient, GradientFactors
from dbnpipe.boltzmann.machine import Edge, Machine, MachineState
from dbnpipe.boltzmann.mean_field import run_mean_field
from dbnpipe.serialization.registry import serializable

OFFSET_UPDATE_RATE = 0.01  # of the exponential moving average of the batch means


@serializable("Centering", ["offsets"])
@dataclass(eq=False)
class Centering:
    """The offsets of every layer.

    Parameters
    ----------
    offsets : list of ndarray of shape (2, unit_count)
        Row 0 has the offsets of the current step, and row 1 those of the next, so that one
        multiplication by the weights serves both. Between steps the rows are equal.
    """

    offsets: list[Float32Array]

    @classmethod
    def from_machine(cls, machine: Machine) -> Self:
        """Start from the mean field of the mean training row."""
        missing_rows = machine.backend.xp.full((2, len(machine.layers[0])), np.nan, np.float32)
        state = run_mean_field(machine, machine.impute_means(missing_rows))
        return cls([layer.value for layer in state])

    def compute_correction(
        self, machine: Machine, edge: Edge, bias_gradients: list[Gradient]
    ) -> GradientFactors:
        """Return ``-outer(mu, dc) - outer(db, nu)`` for `edge`, given all bias gradients."""
        backend = machine.backend
        lower_offsets = self.offsets[edge.lower]
        upper_offsets = self.offsets[edge.upper]

        inputs = backend.allocate_aligned(*lower_offsets.shape)
        inputs[0] = lower_offsets[0]
        backend.accumulate_gradient(inputs[1], bias_gradients[edge.lower])

        deltas = backend.allocate_aligned(*upper_offsets.shape)
        backend.accumulate_gradient(deltas[0], bias_gradients[edge.upper])
        deltas[1] = upper_offsets[0]
        return GradientFactors(inputs, deltas, -1)

    def correct_bias_gradients(
        self, machine: Machine, gradients: list[list[GradientFactors]]
    ) -> None:
        """Replace `correct_biases` for plain SGD, by adding factors to the centered `gradients`."""
        backend = machine.backend
        bias_gradients = gradients[len(machine.edges) :]
        for (lower, upper, _), weight_gradient in zip(machine.edges, gradients, strict=False):
            for inputs, deltas, scale in weight_gradient:
                assert inputs is not None
                row_indices = np.arange(len(deltas))
                entries = (row_indices, np.zeros_like(row_indices))
                for index, values, other_index, other_values in (
                    (lower, inputs, upper, deltas),
                    (upper, deltas, lower, inputs),
                ):
                    offsets = self.offsets[other_index]
                    row_scales = backend.compute_product_entries(other_values, offsets, *entries)
                    row_scales *= -scale
                    bias_gradients[index].append(GradientFactors(None, values, row_scales))

    def propagate_offsets(self, machine: Machine) -> list[Float32Array]:
        """Compute each layer's input from its neighbors' offsets, of shape (2, unit_count)."""
        inputs = [machine.backend.allocate_aligned(*offsets.shape) for offsets in self.offsets]
        for lower, upper, coupling in machine.edges:
            coupling.propagate_up(self.offsets[lower], bias=inputs[upper], mean=inputs[upper])
            if lower != upper:
                coupling.propagate_down(self.offsets[upper], bias=inputs[lower], mean=inputs[lower])
        return inputs

    def average_next_offsets(self, machine: Machine, data: MachineState) -> None:
        """Move the next offsets toward the means of `data`, the positive phase of a step."""
        for offsets, layer in zip(self.offsets, data, strict=True):
            means = layer.mean_or_sample
            next_offsets = offsets[1]
            next_offsets *= 1 - OFFSET_UPDATE_RATE
            machine.backend.accumulate_gradient(
                next_offsets, [GradientFactors(None, means, 1)], OFFSET_UPDATE_RATE / len(means)
            )

    def correct_biases(self, machine: Machine, offset_inputs: list[Float32Array]) -> None:
        """Correct the machine's biases for a change of its weights.

        `offset_inputs` is the result of `propagate_offsets` before the change, and is updated.
        """
        new_inputs = self.propagate_offsets(machine)
        for units, old, new in zip(machine.layers, offset_inputs, new_inputs, strict=True):
            units.bias += old[1] - new[0]  # the same offsets, through the old and the new weights
            old[:] = new

    def advance_offsets(self) -> None:
        """Make the next offsets the current ones."""
        for offsets in self.offsets:
            offsets[0] = offsets[1]
