"""An RBM over discrete variables, and the surprise that it finds in combinations of them.

A row is given as one unit index per variable, each within that variable's one-hot group.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from dbnpipe.anomalies.variables import NO_UNIT
from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.negative_phase import create_negative_phase, create_persistent_chains
from dbnpipe.boltzmann.objective import LikelihoodObjective
from dbnpipe.boltzmann.units import create_units
from dbnpipe.layers.dense import Dense
from dbnpipe.settings import RBMSettings
from dbnpipe.training.loop import fit
from dbnpipe.utils.blockwise import MappedRows, iterate_blocks

BATCH_SIZE = 64
LEARNING_RATE = 0.06
WEIGHT_DECAY = 0.02
INITIAL_GAIN = 1  # smaller weights need more steps than a small table provides
MAX_EPOCHS = 50  # more would memorize a small table
VALUES_PER_BLOCK = 2**18  # hidden pre-activations


def train_machine(
    unit_indices: IndexArray,
    group_sizes: Sequence[int],
    hidden_count: int,
    step_count: int,
    rng: CounterRNG,
) -> Machine:
    """Train an RBM with categorical visible units by CD-1, which fits its conditionals well.

    Parameters
    ----------
    unit_indices : ndarray of shape (row_count, variable_count)
        The training rows. Each unit must occur, and `NO_UNIT` must not.
    group_sizes : sequence of int
        The unit count of each variable.
    hidden_count : int
    step_count : int
        Rounded up to whole epochs, and limited to `MAX_EPOCHS`.
    rng : CounterRNG
    """
    row_count = len(unit_indices)
    settings = RBMSettings(
        method="cd",
        n_iter=min(math.ceil(step_count * BATCH_SIZE / row_count), MAX_EPOCHS),
        batch_size=BATCH_SIZE,
        optimizer="adamw",
        learning_rate=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
    )
    visible = create_units("categorical", group_sizes)
    active_units = unit_indices + (visible.variable_ends - group_sizes)
    frequencies = (np.bincount(active_units.ravel()) / row_count).astype(np.float32)
    visible.bias[:] = visible.invert_activation(frequencies)
    machine = Machine(
        layers=[visible, create_units("bernoulli", [hidden_count])],
        couplings=[Dense.create_zeroed(len(visible), hidden_count)],
        visible_means=frequencies,
    )
    machine.initialize_weights(INITIAL_GAIN, rng)
    chains = create_persistent_chains(machine, settings, BATCH_SIZE)
    negative_phase = create_negative_phase(machine, settings, chains)
    states = MappedRows(active_units, partial(_encode_one_hot, width=len(visible)), len(visible))
    fit(LikelihoodObjective(machine, negative_phase, rng, settings), [states], None, settings, rng)
    return machine


def compute_dependency_surprises(machine: Machine, unit_indices: IndexArray) -> Float64Array:
    """Compute how much less probable the other variables make each variable's state.

    That is ``max(0, log p(v_i) - log p(v_i | the other variables))``. Negative values are cut off
    so that a cluster of anomalies that the machine has learned cannot lower their scores.

    A variable with `NO_UNIT` gets 0, and conditions the others through its mean state.

    Returns
    -------
    surprises : ndarray of the shape of `unit_indices`, (row_count, variable_count)
    """
    visible, hidden = machine.layers
    assert machine.visible_means is not None
    boundaries = visible.variable_ends[:-1]
    biases = np.split(visible.bias, boundaries)
    frequencies = np.split(machine.visible_means, boundaries)
    weights = np.split(machine.couplings[0].to_numpy(), boundaries)
    # `NO_UNIT` selects the appended row.
    inputs = [
        np.vstack([group_weights, means @ group_weights])
        for group_weights, means in zip(weights, frequencies, strict=True)
    ]

    surprises = np.empty(unit_indices.shape)
    width = max(map(np.size, weights))
    for block in iterate_blocks(len(unit_indices), width, VALUES_PER_BLOCK):
        indices_by_variable = unit_indices[block].T
        preactivations = np.tile(hidden.bias, (block.stop - block.start, 1))
        for group_inputs, indices in zip(inputs, indices_by_variable, strict=True):
            preactivations += group_inputs[indices]
        for variable, indices in enumerate(indices_by_variable):
            # The hidden pre-activations with each of the variable's units on in turn
            alternatives = (preactivations - inputs[variable][indices])[:, None] + weights[variable]
            logits = hidden.log_partition(alternatives.reshape(-1, len(hidden)))
            logits = logits.reshape(len(indices), -1) + biases[variable]
            logits -= logits.max(axis=1, keepdims=True)
            conditional = (
                np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(indices)), indices]
            )
            surprises[block, variable] = conditional + np.log(frequencies[variable])[indices]
    surprises[unit_indices == NO_UNIT] = 0
    return np.maximum(surprises, 0)


def _encode_one_hot(active_units: IndexArray, width: int) -> Float32Array:
    states = np.zeros((len(active_units), width), np.float32)
    np.put_along_axis(states, active_units, 1, axis=1)
    return states
