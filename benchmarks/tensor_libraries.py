"""One interface to JAX and PyTorch, so that a baseline can be written once for both.

A step function has the signature `take_step(state, item, keys)` and returns the next state, a list
of tensors. `keys` holds one JAX random key for each random draw of the step. PyTorch ignores them.
"""

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy import torch

CATEGORY_COUNT = 4  # of each categorical variable


class JaxOps:
    """JAX's operations. Loops are compiled as a whole."""

    def __init__(self):
        self.exp = jnp.exp
        self.sqrt = jnp.sqrt
        self.tanh = jnp.tanh
        self.vstack = jnp.vstack
        self.relu = jax.nn.relu
        self.sigmoid = jax.nn.sigmoid
        self.softmax = jax.nn.softmax
        self.softplus = jax.nn.softplus

    def from_numpy(self, array):
        return jax.device_put(np.ascontiguousarray(array))

    def to_float32(self, tensor):
        return tensor.astype(jnp.float32)

    def sample_uniform(self, key, shape):
        return jax.random.uniform(key, shape)

    def sample_normal(self, key, shape):
        return jax.random.normal(key, shape)

    def add_matmul(self, accumulator, left, right):
        return accumulator + left @ right

    def create_loop(self, take_step, initial_state, items, key_count=3):
        """Return a function that applies `take_step` to all `items` and returns the final state."""
        keys = jax.random.split(jax.random.key(0), (len(items), key_count))

        def scan_step(state, item_and_keys):
            return take_step(state, *item_and_keys), None

        @jax.jit
        def run_steps(state, items_and_keys):
            final_state, _ = jax.lax.scan(scan_step, state, items_and_keys)
            return final_state

        return lambda: jax.block_until_ready(run_steps(initial_state, (items, keys)))


class TorchOps:
    """PyTorch's operations. Loops run eagerly, and `add_matmul` works in place."""

    def __init__(self):
        self.exp = torch.exp
        self.sqrt = torch.sqrt
        self.tanh = torch.tanh
        self.vstack = torch.vstack
        self.relu = torch.relu
        self.sigmoid = torch.sigmoid
        self.softmax = torch.softmax
        self.softplus = torch.nn.functional.softplus

    def from_numpy(self, array):
        return torch.from_numpy(np.array(array, order="C"))

    def to_float32(self, tensor):
        return tensor.float()

    def sample_uniform(self, _key, shape):
        return torch.rand(shape)

    def sample_normal(self, _key, shape):
        return torch.randn(shape)

    def add_matmul(self, accumulator, left, right):
        return accumulator.addmm_(left, right)

    def create_loop(self, take_step, initial_state, items, key_count=3):
        """Return a function that applies `take_step` to all `items` and returns the final state."""
        keys = (None,) * key_count

        @torch.inference_mode()
        def run_steps():
            state = [tensor.clone() for tensor in initial_state]
            for item in items:
                state = take_step(state, item, keys)
            return state

        return run_steps


def create_ops(library):
    return {"jax": JaxOps, "torch": TorchOps}[library]()


def compute_means(ops, kind, logits):
    """Compute the conditional means of units of the given `kind`.

    Categorical units are ordered by category and then by variable, so that sums over the
    categories vectorize.
    """
    match kind:
        case "bernoulli":
            return ops.sigmoid(logits)
        case "spin":
            return ops.tanh(logits)
        case "gaussian":
            return logits
        case "rectified":
            return ops.relu(logits)
        case "categorical":
            grouped_logits = logits.reshape(len(logits), CATEGORY_COUNT, -1)
            return ops.softmax(grouped_logits, 1).reshape(logits.shape)
    raise ValueError(f"unknown unit kind {kind!r}")


def sample_units(ops, kind, logits, key):
    """Return the conditional means of units of the given `kind`, and a sample."""
    means = compute_means(ops, kind, logits)
    match kind:
        case "bernoulli":
            samples = ops.to_float32(ops.sample_uniform(key, logits.shape) < means)
        case "spin":
            samples = 2 * ops.to_float32(2 * ops.sample_uniform(key, logits.shape) - 1 < means) - 1
        case "gaussian":
            samples = logits + ops.sample_normal(key, logits.shape)
        case "rectified":
            noise = ops.sample_normal(key, logits.shape) * ops.sqrt(ops.sigmoid(logits))
            samples = ops.relu(logits + noise)
        case "categorical":
            probabilities = means.reshape(len(logits), CATEGORY_COUNT, -1)
            cdf = probabilities.cumsum(1)
            uniforms = ops.sample_uniform(key, (len(logits), 1, probabilities.shape[2]))
            is_selected = (cdf - probabilities <= uniforms) & (uniforms < cdf)
            samples = ops.to_float32(is_selected).reshape(logits.shape)
    return means, samples
