"""Exact log Z and model statistics of small machines, computed on the host.

The states of one set of layers are enumerated, and the other layers are marginalized in closed
form. A machine of two Gaussian layers is a multivariate normal, and needs no enumeration.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.boltzmann.machine import LayerSplit, LayerState, Machine
from dbnpipe.boltzmann.units import Gaussian, Mixed, Units
from dbnpipe.errors import InputError
from dbnpipe.utils.blockwise import iterate_blocks

MAX_LOG_Z_COST = 2**35  # processed in blocks
MAX_EXACT_PHASE_COST = 2**27  # held in memory at once


class GaussianMarginal(NamedTuple):
    """The marginal distribution of the smaller of two Gaussian layers."""

    layer_index: int
    mean: Float64Array
    covariance_root: Float64Array  # R, with covariance R @ R.T
    log_z: float  # of the whole machine


def compute_enumeration_cost(machine: Machine) -> float:
    """Return the number of values that an exact sum processes, which may be infinite."""
    if _is_jointly_gaussian(machine):
        return min(map(len, machine.layers)) ** 2
    return _count_enumerated_states(machine) * machine.max_layer_size


def check_enumeration_cost(machine: Machine, max_cost: int, description: str) -> None:
    """Raise InputError, naming the computation by `description`, if `max_cost` is exceeded."""
    if compute_enumeration_cost(machine) > max_cost:
        bit_count = int(math.log2(max_cost / machine.max_layer_size))
        layer_sizes = [len(units) for units in machine.layers]
        raise InputError(
            f"{description} needs a discrete layer of at most 2**{bit_count} states, "
            f"but the layer sizes are {layer_sizes}"
        )


def compute_exact_log_z(machine: Machine) -> float:
    """Compute ``log(sum_x exp(-E(x)))``."""
    check_enumeration_cost(machine, MAX_LOG_Z_COST, "an exact log Z")
    if _is_jointly_gaussian(machine):
        return _compute_gaussian_marginal(machine).log_z
    block_log_sums = []
    for block in iterate_blocks(int(_count_enumerated_states(machine)), machine.max_layer_size):
        _, log_weights = _evaluate_states(machine, np.arange(block.start, block.stop))
        block_log_sums.append(logsumexp(log_weights))
    return float(logsumexp(block_log_sums))


def compute_exact_phase(machine: Machine) -> tuple[list[Float32Array], Float32Array]:
    """Return weighted states whose statistics equal the model's expectations.

    Returns
    -------
    values : list of ndarray of shape (state_count, unit_count)
        The states of enumerated layers, and the conditional means of marginalized layers.
    probabilities : ndarray of shape (state_count,)
    """
    if _is_jointly_gaussian(machine):
        return _compute_sigma_points(machine)
    state_indices = np.arange(int(_count_enumerated_states(machine)))
    values, log_weights = _evaluate_states(machine, state_indices)
    for index in _find_cheapest_split(machine).marginalized:
        machine.layers[index].draw(values[index], values[index])
    return values, softmax(log_weights).astype(np.float32)


def _concatenate_layers(machine: Machine, layer_indices: list[int]) -> Units:
    return Mixed.from_segments([machine.layers[index] for index in layer_indices])


def _find_cheapest_split(machine: Machine) -> LayerSplit:
    """Choose between marginalizing the odd and the even layers."""
    splits = [machine.split_marginalized_layers(parity) for parity in (1, 0)]
    return min(splits, key=lambda split: _concatenate_layers(machine, split.sampled).state_count)


def _count_enumerated_states(machine: Machine) -> float:
    return _concatenate_layers(machine, _find_cheapest_split(machine).sampled).state_count


def _evaluate_states(
    machine: Machine, state_indices: IndexArray
) -> tuple[list[Float32Array], Float64Array]:
    """Return each layer's values, and the unnormalized log probabilities, of enumerated states.

    The values of a marginalized layer are its pre-activations.
    """
    enumerated_layers, marginalized_layers = _find_cheapest_split(machine)
    enumerated_units = _concatenate_layers(machine, enumerated_layers)
    states = enumerated_units.enumerate_states(state_indices)

    values = [states] * len(machine.layers)  # placeholders, which marginalized layers never read
    layer_ends = np.cumsum([len(machine.layers[index]) for index in enumerated_layers])
    for index, columns in zip(enumerated_layers, np.hsplit(states, layer_ends[:-1]), strict=True):
        values[index] = columns
    state = [LayerState(value) for value in values]

    log_weights = np.einsum("ij,j->i", states, enumerated_units.bias, dtype=float)
    log_weights -= machine.compute_interaction_energy(state, enumerated_layers)
    for index in marginalized_layers:
        values[index] = machine.compute_preactivations(index, state)
        log_weights += machine.layers[index].log_partition(values[index])
    return values, log_weights


def _is_jointly_gaussian(machine: Machine) -> bool:
    return [type(units) for units in machine.layers] == [Gaussian, Gaussian]


def _compute_gaussian_marginal(machine: Machine) -> GaussianMarginal:
    """Integrate out the larger layer, which leaves the precision ``I - W @ W.T``."""
    layer_index = min((0, 1), key=lambda index: len(machine.layers[index]))
    weights = machine.couplings[0].to_numpy().astype(float)
    if layer_index == 1:
        weights = weights.T
    other_bias = machine.layers[1 - layer_index].bias.astype(float)

    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(len(weights)) - weights @ weights.T)
    if eigenvalues[0] <= 0:
        raise InputError(
            "Z is infinite: the weights between two Gaussian layers must have a spectral norm "
            f"below 1, got {math.sqrt(1 - eigenvalues[0]):.3g}"
        )
    covariance_root = eigenvectors / np.sqrt(eigenvalues)
    linear_term = machine.layers[layer_index].bias + weights @ other_bias
    mean = covariance_root @ (linear_term @ covariance_root)
    twice_log_z = (
        sum(weights.shape) * math.log(2 * math.pi)
        - np.log(eigenvalues).sum()
        + other_bias @ other_bias
        + mean @ linear_term
    )
    return GaussianMarginal(layer_index, mean, covariance_root, float(twice_log_z / 2))


def _compute_sigma_points(machine: Machine) -> tuple[list[Float32Array], Float32Array]:
    """Return points with the exact mean and covariance, which suffice for quadratic statistics."""
    layer_index, mean, covariance_root, _ = _compute_gaussian_marginal(machine)
    directions = np.vstack([covariance_root.T, -covariance_root.T])
    points = np.array(mean + math.sqrt(len(mean)) * directions, np.float32, order="C")
    other_index = 1 - layer_index
    values = [points, points]
    values[other_index] = machine.compute_preactivations(other_index, [LayerState(points)] * 2)
    return values, np.full(len(points), 1 / len(points), np.float32)
