"""Unnormalized log-probabilities of rows under a stack of machines.

For one RBM the result is exact. For a DBN it is the variational lower bound of Hinton, Osindero
and Teh (2006), estimated by sampling, and for a DBM it is the mean-field lower bound.
"""

import math
from itertools import pairwise

import numpy as np
from scipy.special import logsumexp

from dbnpipe.backend import Conditioning, Float32Array, Float64Array, IndexArray
from dbnpipe.backend.rng import CounterRNG, hash_rows
from dbnpipe.boltzmann.annealing import create_independent_machine
from dbnpipe.boltzmann.machine import LayerState
from dbnpipe.boltzmann.mean_field import compute_free_energy, run_mean_field
from dbnpipe.boltzmann.objective import binarize_rows
from dbnpipe.boltzmann.units import Gaussian, Pooled, get_unit_mask
from dbnpipe.errors import InputError
from dbnpipe.stack.levels import MachineLevel
from dbnpipe.stack.machine_stack import MachineStack
from dbnpipe.utils.blockwise import Rows, to_dense

BOUND_SAMPLE_COUNT = 5


def check_has_likelihood(stack: MachineStack) -> None:
    """Raise `InputError` unless every machine of `stack` has one energy function."""
    for level in stack.levels:
        if reason := level.machine.get_energy_blocker():
            raise InputError(f"this model has no likelihood: {reason}")


def compute_log_weights(
    stack: MachineStack, block: Rows, class_indices: IndexArray
) -> Float64Array:
    """Return log p(row) + log Z, or a lower bound on it, for a block of encoded rows.

    Parameters
    ----------
    stack : MachineStack
    block : ndarray or sparse matrix of shape (row_count, column_count)
    class_indices : ndarray of shape (row_count,)
        Each row's class, for the joint probability. Where it is -1, the class is summed out.
    """
    stack = stack.without_bounds
    top_level = stack.levels[-1]
    rng = CounterRNG(top_level.seed)
    rows, has_nan = stack.preprocess_block(block)
    rows = binarize_fractional_values(stack.levels[0], rows, rng)
    estimates = []
    for _ in range(BOUND_SAMPLE_COUNT if len(stack.levels) > 1 else 1):
        top_inputs, log_ratios = sample_top_inputs(stack, rows, has_nan, rng)
        class_log_weights = top_level.compute_class_log_weights(top_inputs, has_nan)
        joint = class_log_weights[np.arange(len(class_indices)), class_indices]
        marginal = logsumexp(class_log_weights, axis=1)
        estimates.append(log_ratios + np.where(class_indices < 0, marginal, joint))
    return np.mean(estimates, axis=0) + _compute_log_jacobian(stack, block, rows)


def binarize_fractional_values(
    level: MachineLevel, rows: Float32Array, rng: CounterRNG
) -> Float32Array:
    """Replace the fractional values of binary units, which have no probability, by samples."""
    encoder = level.visible_encoder
    units = level.machine.layers[0]
    backend = level.backend
    conditioning = Conditioning(row_seeds=hash_rows(rows, rng.seed, backend))
    states = backend.to_device(encoder.encode(units, rows))
    samples = binarize_rows(units, states, rng.next_key(), conditioning)
    if not np.any(encoder.is_fractional):
        return rows
    return np.where(np.isnan(rows), rows, encoder.decode(backend.to_host(samples)))


def sample_top_inputs(
    stack: MachineStack, rows: Float32Array, has_nan: bool, rng: CounterRNG
) -> tuple[Float32Array, Float64Array]:
    """Sample the hidden layers below the top machine from the recognition distribution q.

    Returns
    -------
    top_inputs : ndarray of shape (row_count, input_count)
        The last sampled layer h, or `rows` if the stack has one level.
    log_ratios : ndarray of shape (row_count,)
        The sum of log p(v | h) - log q(h | v) over the lower levels.
    """
    xp = stack.backend.xp
    conditioning = Conditioning(row_seeds=hash_rows(rows, rng.seed, stack.backend))
    log_ratios = xp.zeros(len(rows))
    for lower, upper in pairwise(stack.levels):
        machine = lower.machine
        visible_units, hidden_units = machine.layers
        visible, has_nan = lower.encode_visible(rows, has_nan)
        hidden = machine.backend.allocate_aligned(len(rows), len(hidden_units))
        state = run_mean_field(machine, visible, has_nan=has_nan)
        machine.sample_layer(1, state, sample=hidden, key=rng.next_key(), conditioning=conditioning)

        # Within one RBM the ratio equals p(v) / p(h), in which Z cancels.
        log_ratios -= compute_free_energy(machine, visible, has_nan=has_nan)
        visible_preactivations = machine.compute_preactivations(0, [LayerState(hidden)] * 2)
        log_ratios -= visible_units.log_partition(visible_preactivations)
        hidden_biases = xp.broadcast_to(hidden_units.bias, hidden.shape)
        log_ratios -= hidden_units.log_partition(hidden_biases, Conditioning(clamp=hidden))

        rows = hidden
        if isinstance(hidden_units, Pooled):  # generation picks one unit of each active pool
            rows = hidden_units.compute_pool_activations(hidden)
            log_ratios -= rows.sum(axis=1) * math.log(hidden_units.pool_size)
        if upper.machine.log_stds is not None:
            log_ratios -= upper.machine.log_stds.sum()
    return rows, stack.backend.to_host(log_ratios)


def sample_top_visible(
    stack: MachineStack, block: Rows, rng: CounterRNG
) -> tuple[Float32Array, bool]:
    """Sample the top machine's visible states for encoded rows, and return whether any is NaN."""
    inputs, has_nan = stack.preprocess_block(block)
    inputs = binarize_fractional_values(stack.levels[0], inputs, rng)
    inputs, _ = sample_top_inputs(stack, inputs, has_nan, rng)
    return stack.levels[-1].encode_visible(inputs, has_nan)


def create_independent_stack(stack: MachineStack) -> MachineStack:
    """Return the model in which the first machine's visible units keep only their means."""
    level = stack.levels[0]
    machine = create_independent_machine(level.machine)
    return stack._replace(levels=[level._replace(machine=machine, chains=None, trajectory=())])


def _compute_log_jacobian(stack: MachineStack, block: Rows, rows: Float32Array) -> Float64Array:
    """Return the term that turns a density of standardized states into one of raw values.

    `rows` is the preprocessed `block`. Under whitening, the density is that of the components.
    """
    preprocessor = stack.preprocessor
    machine = stack.levels[0].machine
    encoder = stack.levels[0].visible_encoder
    visible_units = machine.layers[0]
    columns = slice(None) if encoder.source_columns is None else encoder.source_columns
    divisors = np.broadcast_to(1 if preprocessor.whitener else preprocessor.divisor, encoder.width)
    ones = machine.backend.xp.ones_like(visible_units.bias)
    stds = machine.backend.to_host(machine.unstandardize(ones))[: encoder.unit_count]
    log_scales = np.log(divisors[columns] * encoder.scale * stds)
    is_gaussian = get_unit_mask(visible_units, Gaussian)[: encoder.unit_count]
    log_jacobian = -np.einsum("ij,j->i", ~np.isnan(rows[:, columns]), log_scales * is_gaussian)
    if preprocessor.column_encoder and preprocessor.is_discretized:
        log_jacobian = log_jacobian + preprocessor.column_encoder.compute_log_densities(
            to_dense(block)
        )
    if preprocessor.tails and preprocessor.column_encoder and not preprocessor.whitener:
        gaussian_columns = preprocessor.column_encoder.source_columns[columns][is_gaussian]
        log_derivatives = preprocessor.tails.compute_log_derivatives(to_dense(block))
        log_jacobian += log_derivatives @ np.isin(preprocessor.tails.columns, gaussian_columns)
    return log_jacobian
