"""Collapsed Gibbs sampling of an RBM's discrete visible variables: the hidden layer is summed out.

A trained RBM's hidden state nearly determines the visible one, so block Gibbs sampling changes a
variable only rarely. Drawing it directly given the other variables mixes within a few sweeps.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dbnpipe.backend import CPU, Conditioning, Float32Array, IndexArray, RowSeeds
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.machine import LayerState, Machine
from dbnpipe.boltzmann.units import Bernoulli, Categorical, Units, get_unit_mask
from dbnpipe.layers.dense import Dense
from dbnpipe.utils.blockwise import iterate_blocks

VALUES_PER_BLOCK = 2**16  # hidden pre-activations, which stay in the cache


class Variable(NamedTuple):
    """A visible variable. A Bernoulli unit has the two states 0 and 1.

    Attributes
    ----------
    units : slice
    weights : ndarray of shape (state_count, hidden_count)
    biases : ndarray of shape (state_count,)
    """

    units: slice
    weights: Float32Array
    biases: Float32Array


def supports_collapsed_sampling(machine: Machine) -> bool:
    """Return whether `machine` is a dense RBM on the host, with categorical or Bernoulli inputs."""
    return (
        machine.backend is CPU
        and machine.is_restricted
        and type(machine.couplings[0]) is Dense
        and not (machine.lateral_weights or machine.get_energy_blocker())
        and bool(get_unit_mask(machine.layers[0], Categorical, Bernoulli).all())
    )


def list_variables(machine: Machine) -> list[Variable]:
    """Return the visible variables of a machine that `supports_collapsed_sampling`."""
    visible = machine.layers[0]
    weights = machine.couplings[0].to_numpy()
    is_binary = get_unit_mask(visible, Bernoulli)
    variables = []
    for start, stop in pairwise([0, *visible.variable_ends]):
        off_count = int(is_binary[start])
        variables.append(
            Variable(
                slice(start, stop),
                np.pad(weights[start:stop], [(off_count, 0), (0, 0)]),
                np.pad(visible.bias[start:stop], (off_count, 0)),
            )
        )
    return variables


def compute_state_logits(
    variable: Variable, hidden: Units, other_inputs: Float32Array
) -> Float32Array:
    """Return the unnormalized log probability of each state, of shape (row_count, state_count).

    `other_inputs` are the hidden pre-activations without the input from `variable`.
    """
    logits = np.empty((len(other_inputs), len(variable.biases)), np.float32)
    for block in iterate_blocks(len(logits), variable.weights.size, VALUES_PER_BLOCK):
        alternatives = other_inputs[block, None] + variable.weights
        log_weights = hidden.log_partition(alternatives.reshape(-1, len(hidden)))
        log_weights = log_weights.reshape(-1, len(variable.biases)) + variable.biases
        logits[block] = log_weights - log_weights.max(axis=1, keepdims=True)
    return logits


class CollapsedSampler:
    """Resamples the states of `visible` that are NaN in `clamp`, one variable at a time."""

    def __init__(self, machine: Machine, clamp: Float32Array, row_seeds: RowSeeds) -> None:
        self.machine = machine
        self.row_seeds = row_seeds
        self.free_rows: list[tuple[Variable, IndexArray]] = []
        for variable in list_variables(machine):
            rows = np.flatnonzero(np.isnan(clamp[:, variable.units.start]))
            if len(rows):
                self.free_rows.append((variable, rows))

    def run_sweep(self, visible: Float32Array, means: Float32Array, rng: CounterRNG) -> None:
        """Update `visible`, and write the conditional means of its free states to `means`."""
        preactivations = self.machine.compute_preactivations(1, [LayerState(visible)])
        key = rng.next_key()
        for variable, rows in self.free_rows:
            unit_count = variable.units.stop - variable.units.start
            weights = variable.weights[-unit_count:]
            other_inputs = preactivations[rows] - _select_rows(
                weights, visible[rows, variable.units]
            )
            probabilities = compute_state_logits(variable, self.machine.layers[1], other_inputs)
            sample = np.empty_like(probabilities)
            CPU.sample_categorical(
                probabilities,
                np.array([len(variable.biases)]),
                mean=probabilities,
                sample=sample,
                key=key ^ int(variable.units.start),  # independent of the other rows' variables
                conditioning=Conditioning(row_seeds=self.row_seeds[rows]),
            )
            visible[rows, variable.units] = sample[:, -unit_count:]
            means[rows, variable.units] = probabilities[:, -unit_count:]
            preactivations[rows] = other_inputs + variable.weights[sample.argmax(axis=1)]


def _select_rows(weights: Float32Array, states: Float32Array) -> Float32Array:
    """Return ``states @ weights`` for at most one active unit per row, without rounding."""
    return weights[states.argmax(axis=1)] * states.max(axis=1, keepdims=True)
