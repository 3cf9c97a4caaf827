"""The low-rank start of trajectory tempering: an RBM small enough to train and sample exactly.

It holds the data's main clusters in their proportions. Training thereby skips the abrupt phase
transitions in which they would separate, across which chains do not mix.
"""

from copy import deepcopy

import numpy as np
lazy from scipy.optimize import minimize

from dbnpipe.backend import CPU, Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.enumeration import compute_exact_log_z
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.mean_field import compute_free_energy, run_mean_field
from dbnpipe.boltzmann.negative_phase import ExactGradient
from dbnpipe.boltzmann.units import Bernoulli, create_units
from dbnpipe.layers.dense import Dense

MAX_RANK = 8
MAX_STEP_COUNT = 300
WEIGHT_PRECISION = 1.0  # of a normal prior


def pretrain_low_rank(
    machine: Machine, states: Float32Array, step_count: int, rng: CounterRNG
) -> Machine | None:
    """Train a small RBM on the visible `states`, and copy it into the first units of `machine`.

    It trains for at most `step_count` steps. Return it, or None if the hidden units of `machine`
    are not Bernoulli units.
    """
    visible, hidden = machine.layers
    if type(hidden) is not Bernoulli:
        return None
    rank = min(MAX_RANK, len(hidden))
    low_rank_rbm = Machine(
        [deepcopy(visible), create_units("bernoulli", [rank])],
        [Dense.create_zeroed(len(visible), rank)],
        machine.visible_means,
    )
    low_rank_rbm.initialize_weights(1, rng)
    _maximize_likelihood(
        low_rank_rbm, machine.impute_means(states), min(step_count, MAX_STEP_COUNT)
    )

    weights = np.array(machine.couplings[0].to_numpy())
    weights[:, :rank] = low_rank_rbm.couplings[0].to_numpy()
    machine.couplings[0].weights.assign(weights)
    hidden.bias[:rank] = low_rank_rbm.layers[1].bias
    # The other units' random weights would otherwise shift the visible means.
    visible.bias[:] = low_rank_rbm.layers[0].bias - weights[:, rank:].sum(axis=1) / 2
    return low_rank_rbm


def _maximize_likelihood(machine: Machine, states: Float32Array, step_count: int) -> None:
    """Run L-BFGS on the exact likelihood, in the centered parameterization.

    The proportions of the modes are a stiff direction, in which stochastic gradients leave an
    error of several percent.
    """
    visible, hidden = machine.layers
    coupling = machine.couplings[0]
    means = states.mean(axis=0)
    sizes = np.cumsum([len(visible) * len(hidden), len(visible)])

    def assign_parameters(vector: Float64Array) -> Float32Array:
        weights, visible_bias, hidden_bias = np.split(vector.astype(np.float32), sizes)
        weights = weights.reshape(coupling.shape)
        coupling.weights.assign(weights)
        visible.bias[:] = visible_bias - weights.sum(axis=1) / 2
        hidden.bias[:] = hidden_bias - means @ weights
        return weights

    def compute_loss_and_gradient(vector: Float64Array) -> tuple[float, Float64Array]:
        weights = assign_parameters(vector)
        decay = WEIGHT_PRECISION / len(states)
        loss = compute_free_energy(machine, states).mean() + compute_exact_log_z(machine)
        data = run_mean_field(machine, states)
        factors = ExactGradient().compute_gradients(
            machine, data, (), 1 / len(states), CounterRNG(0)
        )
        gradients = [CPU.zeros_like(parameter) for parameter in machine.parameters]
        for gradient, terms in zip(gradients, factors, strict=True):
            CPU.accumulate_gradient(gradient, terms)
        weight_gradient, visible_gradient, hidden_gradient = map(CPU.copy_to_host, gradients)
        weight_gradient += (
            decay * weights - visible_gradient[:, None] / 2 - np.outer(means, hidden_gradient)
        )
        gradient_parts = [weight_gradient.ravel(), visible_gradient, hidden_gradient]
        penalty = decay / 2 * np.square(weights, dtype=float).sum()
        return loss + penalty, np.concatenate(gradient_parts, dtype=float)

    weights = coupling.to_numpy()
    start = np.concatenate(
        [weights.ravel(), visible.invert_activation(means), np.zeros(len(hidden))]
    )
    options = {"maxfun": step_count, "ftol": 0}
    assign_parameters(
        minimize(compute_loss_and_gradient, start, method="L-BFGS-B", jac=True, options=options).x
    )
