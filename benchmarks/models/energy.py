"""Hamiltonian Monte Carlo and the training of energy-based models, against JAX."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from benchmarks.comparison import Comparison
from benchmarks.harness import Case
from benchmarks.models.networks import (
    ONE_EPOCH_SETTINGS,
    create_jax_adam_epoch,
    create_random_layers,
    forward,
)
lazy from dbnpipe import EnergyModel, energies

HIDDEN_SIZES = (128, 128)
LEAPFROG_STEP_SIZE = 0.1
SAMPLING_LEAPFROG_STEP_COUNT = 20
TRAINING_LEAPFROG_STEP_COUNT = 10
ROW_COUNT = 20_000
BATCH_SIZE = 100
NCE_NOISE_RATIO = 4  # noise rows per data row
DENOISING_STD = 0.1


class EnergyParameters(NamedTuple):
    """The energy ``|x @ whitening_matrix + bias|^2 / 2 + mlp(x)``, and the log Z of NCE."""

    whitening_matrix: Any
    bias: Any
    layers: list
    log_z: Any = None


class HMCState(NamedTuple):
    """The chains' positions, with the energy and its gradient at each."""

    positions: Any
    energies: Any
    gradients: Any


def compute_energies(parameters, x):
    gaussian_energies = jnp.square(x @ parameters.whitening_matrix + parameters.bias).sum(1) / 2
    return gaussian_energies + forward(parameters.layers, x, jnp.tanh)[:, 0]


def compute_state(parameters, x):
    """Evaluate the energy and its gradient at `x`. XLA eliminates whichever is unused."""
    row_energies, pullback = jax.vjp(partial(compute_energies, parameters), x)
    (gradients,) = pullback(jnp.ones_like(row_energies))
    return HMCState(x, row_energies, gradients)


def compute_gaussian_state(precision_matrix, x):
    """Evaluate a zero-mean Gaussian energy and its gradient with a single matmul."""
    gradients = x @ precision_matrix
    return HMCState(x, (gradients * x).sum(1) / 2, gradients)


def take_hmc_step(evaluate_state, state, key, leapfrog_step_count):
    """Return the next `HMCState`. `evaluate_state(positions)` returns the state at `positions`."""
    momentum_key, acceptance_key = jax.random.split(key)
    initial_momenta = jax.random.normal(momentum_key, state.positions.shape)

    def take_leapfrog_step(_index, positions_and_momenta):
        positions, momenta = positions_and_momenta
        momenta = momenta - LEAPFROG_STEP_SIZE * evaluate_state(positions).gradients
        return positions + LEAPFROG_STEP_SIZE * momenta, momenta

    momenta = initial_momenta - LEAPFROG_STEP_SIZE / 2 * state.gradients
    positions = state.positions + LEAPFROG_STEP_SIZE * momenta
    positions, momenta = jax.lax.fori_loop(
        0, leapfrog_step_count - 1, take_leapfrog_step, (positions, momenta)
    )
    proposal = evaluate_state(positions)
    momenta = momenta - LEAPFROG_STEP_SIZE / 2 * proposal.gradients

    kinetic_change = (jnp.square(momenta) - jnp.square(initial_momenta)).sum(1) / 2
    uniforms = jax.random.uniform(acceptance_key, kinetic_change.shape)
    is_accepted = uniforms < jnp.exp(state.energies - proposal.energies - kinetic_change)
    return HMCState(
        jnp.where(is_accepted[:, None], proposal.positions, state.positions),
        jnp.where(is_accepted, proposal.energies, state.energies),
        jnp.where(is_accepted[:, None], proposal.gradients, state.gradients),
    )


def prepare_hmc(library, column_count, chain_count, draw_count, has_network=False):
    """Prepare HMC on a Gaussian energy, with an MLP's output added if `has_network`."""
    rng = np.random.default_rng(0)
    initial_positions = rng.standard_normal((chain_count, column_count), np.float32)
    covariance = np.cov(rng.standard_normal((column_count, 10 * column_count)))
    gaussian = energies.Gaussian.of(np.zeros(column_count), covariance)
    layers = create_random_layers([column_count, *HIDDEN_SIZES, 1])

    if library == "dbnpipe":
        energy: energies.Energy = gaussian
        if has_network:
            neural = energies.Neural.create_random(column_count, HIDDEN_SIZES)
            output_weights, _ = layers[-1]  # `create_random` leaves the output layer at zero
            neural.network.layers[-1].coupling.weights.assign(output_weights.T.copy())
            energy = energies.Product([gaussian, neural])
        sample = partial(energies.sample, warmup=0, n_leaps=SAMPLING_LEAPFROG_STEP_COUNT)
        return Case(lambda: sample(energy, initial_positions, draw_count))

    if has_network:
        parameters = EnergyParameters(gaussian.weights.to_numpy(), gaussian.bias, layers)
        evaluate_state = partial(compute_state, parameters)
    else:
        precision_matrix = np.linalg.inv(covariance).astype(np.float32)
        evaluate_state = partial(compute_gaussian_state, precision_matrix)
    keys = jax.random.split(jax.random.key(0), draw_count)

    def take_step(state, key):
        state = take_hmc_step(evaluate_state, state, key, SAMPLING_LEAPFROG_STEP_COUNT)
        return state, state.positions

    @jax.jit
    def run_chains(positions):
        _, draws = jax.lax.scan(take_step, evaluate_state(positions), keys)
        return draws

    return Case(lambda: jax.block_until_ready(run_chains(initial_positions)))


def compute_pcd_loss(parameters, batch, key, chains):
    evaluate_state = partial(compute_state, parameters)
    state = take_hmc_step(evaluate_state, evaluate_state(chains), key, TRAINING_LEAPFROG_STEP_COUNT)
    chains = jax.lax.stop_gradient(state.positions)
    loss = compute_energies(parameters, batch).mean() - compute_energies(parameters, chains).mean()
    return loss, chains


def compute_nce_loss(parameters, batch, key, chains):
    row_count, column_count = batch.shape
    # The noise is standard normal. The matmuls give it the cost of a general Gaussian.
    identity = np.eye(column_count, dtype=np.float32)
    noise = jax.random.normal(key, (NCE_NOISE_RATIO * row_count, column_count)) @ identity
    rows = jnp.vstack([batch, noise])
    noise_energies = jnp.square(rows @ identity).sum(1) / 2
    log_odds = noise_energies - compute_energies(parameters, rows) - parameters.log_z
    signs = jnp.where(jnp.arange(len(rows)) < row_count, -1, 1)
    return jax.nn.softplus(signs * log_odds).sum() / row_count, chains


def compute_score_matching_loss(parameters, batch, key, chains):
    """Use exact Hessian-vector products, where dbnpipe uses finite differences."""
    directions = jax.random.rademacher(key, batch.shape, jnp.float32)
    gradients, curvatures = jax.jvp(
        lambda x: compute_state(parameters, x).gradients, (batch,), (directions,)
    )
    return (gradients * gradients / 2 - curvatures * directions).sum() / len(batch), chains


def compute_denoising_loss(parameters, batch, key, chains):
    noise = DENOISING_STD * jax.random.normal(key, batch.shape)
    antithetic_noise = jnp.vstack([noise, -noise])
    noisy_rows = jnp.vstack([batch, batch]) + antithetic_noise
    gradients = compute_state(parameters, noisy_rows).gradients
    residuals = gradients - antithetic_noise / DENOISING_STD**2
    return jnp.square(residuals).sum() / len(batch) / 4, chains


LOSSES = {
    "pcd": compute_pcd_loss,
    "nce": compute_nce_loss,
    "score": compute_score_matching_loss,
    "denoising": compute_denoising_loss,
}


def prepare_epoch(library, method, column_count):
    """Prepare a training epoch of the default energy, which is a Gaussian's plus an MLP's."""
    rows = np.random.default_rng(0).standard_normal((ROW_COUNT, column_count), np.float32)
    if library == "dbnpipe":
        noise_std = DENOISING_STD if method == "denoising" else 0.0
        model = EnergyModel(method=method, noise=noise_std, n_components=None, **ONE_EPOCH_SETTINGS)
        return Case(lambda: model.fit(rows))

    parameters = EnergyParameters(
        whitening_matrix=np.eye(column_count, dtype=np.float32),
        bias=np.zeros(column_count, np.float32),
        layers=create_random_layers([column_count, *HIDDEN_SIZES, 1]),
        log_z=np.float32(0),
    )
    batches = rows.reshape(-1, BATCH_SIZE, column_count)
    run_epoch = create_jax_adam_epoch(
        LOSSES[method], parameters, batches, initial_chains=batches[0]
    )
    return Case(run_epoch)


HMC_SETTINGS = {
    "the tutorial's Gaussian": {"chain_count": 3, "column_count": 5, "draw_count": 1000},
    "Gaussian": {"chain_count": 1000, "column_count": 100, "draw_count": 20},
    "neural network": {
        "chain_count": 100,
        "column_count": 2,
        "draw_count": 50,
        "has_network": True,
    },
}
SAMPLING_COMPARISONS = {
    "HMC, {}, {chain_count:,} chains, {column_count} dimensions".format(name, **settings): (
        Comparison(partial(prepare_hmc, **settings), ("jax",))
    )
    for name, settings in HMC_SETTINGS.items()
}
TRAINING_COMPARISONS = {
    f"energy, `{method}`, {column_count} columns": Comparison(
        partial(prepare_epoch, method=method, column_count=column_count), ("jax",)
    )
    for method in LOSSES
    for column_count in (2, 50)
}
