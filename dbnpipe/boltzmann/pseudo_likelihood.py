"""The pseudo-likelihood of an RBM (Besag, 1975), computed on the host.

It is ``sum_i log p(v_i | the other variables)``, and needs no partition function: each conditional
compares the free energy of ``v`` with those of its neighbors, the rows that differ from ``v`` in
variable ``i`` only.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dbnpipe.backend import (
    CPU,
    IDENTITY,
    Conditioning,
    Float32Array,
    Float64Array,
    Gradient,
    GradientFactors,
)
from dbnpipe.backend.rng import hash_rows
from dbnpipe.boltzmann.machine import LayerState, Machine, MachineState
from dbnpipe.boltzmann.mean_field import compute_free_energy
from dbnpipe.boltzmann.units import Categorical, Spin, count_unbounded_units, get_unit_mask
from dbnpipe.errors import InputError

MAX_BLOCK_VALUES = 2**18  # hidden pre-activations, unless one row needs more


class NeighborBlock(NamedTuple):
    """The neighbors of a block of rows: one for each row and visible unit.

    Attributes
    ----------
    rows : slice
    changes : ndarray of shape (row_count, visible_count)
        What the neighbor adds to that unit: always 1 for a categorical unit.
    preactivations : ndarray of shape (row_count, visible_count, hidden_count)
        The neighbor's hidden pre-activations. The next block reuses this buffer.
    probabilities : ndarray of shape (row_count, visible_count)
        The conditional probability of the neighbor's value, given the other variables.
    log_conditionals : ndarray of shape (row_count, variable_count)
        The log conditional probability of the row's own value.
    log_ratios : ndarray of shape (row_count, visible_count)
        ``log(p(neighbor) / p(row))``.
    """

    rows: slice
    changes: Float32Array
    preactivations: Float32Array
    probabilities: Float64Array
    log_conditionals: Float64Array
    log_ratios: Float64Array


class Neighborhood:
    """Evaluates the neighbors of rows under an RBM with dense weights.

    The neighbor for a binary unit has that unit flipped. The neighbor for a categorical unit has
    that unit on, in place of the active unit of its group.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.visible, self.hidden = machine.layers
        if unbounded_count := count_unbounded_units(self.visible):
            raise InputError(
                "pseudo-likelihood needs discrete visible units, "
                f"but {unbounded_count} of {len(self.visible)} are Gaussian or rectified"
            )
        if self.visible.keeps_total:
            raise InputError("pseudo-likelihood is not defined for replicated softmax units")
        self.weights = machine.couplings[0].to_numpy()
        self.variable_sizes = np.diff(self.visible.variable_ends, prepend=0)
        self.variable_starts = self.visible.variable_ends - self.variable_sizes
        self.is_categorical = get_unit_mask(self.visible, Categorical)
        self.is_spin = get_unit_mask(self.visible, Spin)

    def iterate_blocks(self, states: Float32Array) -> Iterator[NeighborBlock]:
        """Yield the neighbors of the visible `states`, in blocks that fit in the cache."""
        visible_count, hidden_count = self.weights.shape
        row_preactivations = self.machine.compute_preactivations(1, [LayerState(states)])
        row_log_partitions = self.hidden.log_partition(row_preactivations)
        visible_biases = np.broadcast_to(self.visible.bias, states.shape)
        block_size = max(1, MAX_BLOCK_VALUES // self.weights.size)
        buffer = np.empty((min(block_size, len(states)), visible_count, hidden_count), np.float32)

        for start in range(0, len(states), block_size):
            block = slice(start, start + block_size)
            rows = states[block]
            flips = ~self.is_spin - 2 * rows  # 1 - 2v for a Bernoulli unit, -2v for a spin
            changes = np.where(self.is_categorical, 1, flips).astype(np.float32)
            bias_changes = changes * visible_biases[block]
            preactivations = buffer[: len(rows)]
            for index, row in enumerate(rows):
                self._apply_changes(
                    row,
                    row_preactivations[start + index],
                    changes[index],
                    out=preactivations[index],
                    bias_changes=bias_changes[index],
                )

            log_ratios = self.hidden.log_partition(preactivations.reshape(-1, hidden_count))
            log_ratios = log_ratios.reshape(rows.shape)
            log_ratios += bias_changes - row_log_partitions[block, None]
            log_normalizers = np.logaddexp.reduceat(log_ratios, self.variable_starts, axis=1)
            # The neighbors of a categorical variable include the row; a binary variable adds it.
            log_normalizers = np.where(
                self.is_categorical[self.variable_starts],
                log_normalizers,
                np.logaddexp(log_normalizers, 0),
            )
            probabilities = np.exp(log_ratios - log_normalizers.repeat(self.variable_sizes, axis=1))
            yield NeighborBlock(
                block, changes, preactivations, probabilities, -log_normalizers, log_ratios
            )

    def _apply_changes(
        self,
        row: Float32Array,
        preactivations: Float32Array,
        changes: Float32Array,
        *,
        out: Float32Array,
        bias_changes: Float32Array,
    ) -> None:
        """Write the pre-activations of one row's neighbors to `out`, and update `bias_changes`."""
        # With the changes as betas, tempering computes preactivations + changes * weights.
        scaling = Conditioning(betas=changes, base_bias=preactivations)
        CPU.apply_epilogue(
            self.weights, IDENTITY, bias=preactivations, mean=out, conditioning=scaling
        )
        if self.is_categorical.any():  # the active unit of each group turns off
            group_sizes = self.variable_sizes[self.is_categorical[self.variable_starts]]
            active_units = np.flatnonzero(row * self.is_categorical).repeat(group_sizes)
            out[self.is_categorical] -= self.weights[active_units]
            bias_changes[self.is_categorical] -= self.visible.bias[active_units]


def compute_pseudo_likelihood(machine: Machine, visible: Float32Array) -> Float64Array:
    """Compute the log pseudo-likelihood of each row of `visible`."""
    blocks = Neighborhood(machine).iterate_blocks(visible)
    return np.hstack([block.log_conditionals.sum(axis=1) for block in blocks])


def estimate_pseudo_likelihood(machine: Machine, visible: Float32Array, seed: int) -> Float64Array:
    """Estimate the log pseudo-likelihood of binary rows from one flipped unit per row.

    A hash of the row selects the unit, so the result does not depend on the other rows.
    """
    row_count, unit_count = visible.shape
    row_indices = np.arange(row_count)
    unit_indices = (hash_rows(visible, seed) >> 32) % unit_count
    value_sum = sum(machine.layers[0].binary_values)
    flipped = visible.copy()
    flipped[row_indices, unit_indices] = value_sum - flipped[row_indices, unit_indices]
    log_ratios = compute_free_energy(machine, visible) - compute_free_energy(machine, flipped)
    return -unit_count * np.logaddexp(0, log_ratios)


def compute_pseudo_likelihood_gradients(
    machine: Machine, data: MachineState, scale: float
) -> list[Gradient]:
    """Differentiate `scale` times the summed negative log pseudo-likelihood of a batch.

    The gradient is the difference between each neighbor's statistics and its row's, weighted by
    the neighbor's conditional probability.

    Returns
    -------
    gradients : list of Gradient
        For the weights, the visible bias and the hidden bias.
    """
    neighborhood = Neighborhood(machine)
    is_categorical = neighborhood.is_categorical
    visible, hidden = machine.layers
    states = data[0].value
    weight_sums = np.zeros_like(neighborhood.weights)
    visible_deltas = np.empty_like(states)
    hidden_deltas = CPU.allocate_aligned(len(states), len(hidden))

    for block in neighborhood.iterate_blocks(states):
        rows = block.rows
        hidden_means = block.preactivations  # converted in place
        flat_means = hidden_means.reshape(-1, len(hidden))
        hidden.draw(flat_means, flat_means)
        probabilities = block.probabilities.astype(np.float32)

        visible_deltas[rows] = probabilities * block.changes
        weight_sums += np.einsum("ri,rij->ij", visible_deltas[rows], hidden_means)
        hidden_deltas[rows] = np.einsum("ri,rij->rj", probabilities, hidden_means)
        probability_sums = probabilities.sum(axis=1, keepdims=True)
        hidden_deltas[rows] -= probability_sums * data[1].mean_or_sample[rows]

        if is_categorical.any():  # the active unit of each group turns off
            group_means = np.add.reduceat(
                probabilities[..., None] * hidden_means, neighborhood.variable_starts, axis=1
            )
            active_states = states[rows] * is_categorical
            row_indices, unit_indices = np.nonzero(active_states)
            variable_indices = visible.variable_ends.searchsorted(unit_indices, side="right")
            np.subtract.at(weight_sums, unit_indices, group_means[row_indices, variable_indices])
            visible_deltas[rows] -= active_states

    weight_gradient = CPU.pack_matrix(weight_sums * scale)
    CPU.accumulate_gradient(weight_gradient, [GradientFactors(states, hidden_deltas, scale)])
    return [
        weight_gradient,
        [GradientFactors(None, visible_deltas, scale)],
        [GradientFactors(None, hidden_deltas, scale)],
    ]
