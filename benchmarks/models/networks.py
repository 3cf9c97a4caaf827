"""The MLP and the training loop of the energy-based, contrastive and spiking baselines."""

import math
from itertools import pairwise

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

ONE_EPOCH_SETTINGS = {"n_iter": 1, "schedule": "constant", "warmup": 0, "random_state": 0}
LEARNING_RATE = 0.002


def create_random_layers(sizes):
    """Return the (weights, bias) of each layer of an MLP, as NumPy arrays."""
    rng = np.random.default_rng(0)
    layers = []
    for fan_in, fan_out in pairwise(sizes):
        weights = rng.normal(0, 1 / math.sqrt(fan_in), (fan_in, fan_out)).astype(np.float32)
        layers.append((weights, np.zeros(fan_out, np.float32)))
    return layers


def forward(layers, x, activation):
    """Apply an MLP with a linear output layer to a JAX or PyTorch tensor."""
    for weights, bias in layers[:-1]:
        x = activation(x @ weights + bias)
    weights, bias = layers[-1]
    return x @ weights + bias


def create_jax_adam_epoch(compute_loss, initial_parameters, batches, initial_chains=None):
    """Return a function that runs an epoch of Adam as one compiled loop.

    `compute_loss(parameters, batch, key, chains)` returns the loss and the next persistent chains.
    """

    def take_step(state, batch_and_key):
        parameters, first_moments, second_moments, step, chains = state
        compute_gradients = jax.grad(compute_loss, has_aux=True)
        gradients, chains = compute_gradients(parameters, *batch_and_key, chains)
        first_moments = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moments, gradients)
        second_moments = jax.tree.map(
            lambda v, g: 0.999 * v + 0.001 * g * g, second_moments, gradients
        )
        step_size = LEARNING_RATE * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)

        def update_parameter(parameter, first_moment, second_moment):
            return parameter - step_size * first_moment / (jnp.sqrt(second_moment) + 1e-8)

        parameters = jax.tree.map(update_parameter, parameters, first_moments, second_moments)
        return (parameters, first_moments, second_moments, step + 1, chains), None

    zeros = jax.tree.map(jnp.zeros_like, initial_parameters)

    @jax.jit
    def run_steps(parameters, batches_and_keys):
        initial_state = (parameters, zeros, zeros, 1.0, initial_chains)
        final_state, _ = jax.lax.scan(take_step, initial_state, batches_and_keys)
        return final_state

    batches_and_keys = (jax.device_put(batches), jax.random.split(jax.random.key(0), len(batches)))
    return lambda: jax.block_until_ready(run_steps(initial_parameters, batches_and_keys))
