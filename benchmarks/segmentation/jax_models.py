"""A workload's network in JAX, with one compiled step."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

ACTIVATIONS = {"identity": lambda x: x, "relu": jax.nn.relu, "elu": jax.nn.elu}
LAYOUTS = ("NHWC", "HWIO", "NHWC")


def apply_operation(operation, arrays, inputs):
    x = inputs[0]
    padding = [(side, side) for side in operation.padding]
    if operation.kind == "Concatenation":
        return jnp.concatenate(inputs, axis=3)
    if operation.kind == "Sum":
        return x + inputs[1]
    if operation.kind == "MaxPooling":
        window = (1, *operation.strides, 1)
        return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
    if operation.kind == "BatchNormalization":
        return arrays[0] * jax.nn.standardize(x, (0, 1, 2), epsilon=1e-4) + arrays[1]
    if operation.kind == "Convolution":
        x = lax.conv_general_dilated(x, arrays[0], operation.strides, padding, None, None, LAYOUTS)
    else:
        sides = zip(arrays[0].shape, operation.padding, strict=False)
        padding = [(filter_side - 1 - side,) * 2 for filter_side, side in sides]
        x = lax.conv_transpose(x, arrays[0], operation.strides, padding, None, LAYOUTS, True)
    return x + sum(arrays[1:])


def compute_loss(operations, dice_weight, parameters, pixels, classes, key):
    levels = [pixels]
    for index, (operation, arrays) in enumerate(zip(operations, parameters, strict=True)):
        x = apply_operation(operation, arrays, [levels[source] for source in operation.sources])
        x = ACTIVATIONS[operation.activation](x)
        if operation.dropout:
            keep_probability = 1 - operation.dropout
            is_kept = jax.random.bernoulli(
                jax.random.fold_in(key, index), keep_probability, x.shape
            )
            x = x * is_kept / keep_probability
        levels.append(x)
    targets = jax.nn.one_hot(classes, x.shape[3])  # all zero for an ignored pixel
    loss = -(targets * jax.nn.log_softmax(x)).sum() / targets.sum()
    if not dice_weight:
        return loss
    probabilities = jax.nn.softmax(x) * (classes[..., None] >= 0)
    intersections = (probabilities * targets).sum(axis=(0, 1, 2))
    sizes = (probabilities + targets).sum(axis=(0, 1, 2))
    return loss + dice_weight * (1 - ((2 * intersections + 1) / (sizes + 1)).mean())


def take_adam_step(compute_batch_loss, learning_rate, state, step_count, pixels, classes):
    parameters, means, squares = state
    loss, gradients = jax.value_and_grad(compute_batch_loss)(
        parameters, pixels, classes, jax.random.key(step_count)
    )
    means = jax.tree.map(lambda mean, value: 0.9 * mean + 0.1 * value, means, gradients)
    squares = jax.tree.map(lambda mean, value: 0.999 * mean + 0.001 * value**2, squares, gradients)
    rate = learning_rate * jnp.sqrt(1 - 0.999**step_count) / (1 - 0.9**step_count)
    parameters = jax.tree.map(
        lambda value, mean, square: value - rate * mean * lax.rsqrt(square + 1e-16),
        parameters,
        means,
        squares,
    )
    return (parameters, means, squares), loss


class Trainer:
    def __init__(self, workload):
        operations = workload.list_operations()
        parameters = [
            [
                jnp.array(array.transpose(1, 2, 3, 0) if array.ndim > 1 else array)
                for array in arrays
            ]
            for arrays in (operation.arrays for operation in operations)
        ]
        self.state = (parameters, *(jax.tree.map(jnp.zeros_like, parameters) for _ in range(2)))
        self.step_count = 0
        operations = [operation._replace(arrays=()) for operation in operations]
        compute_batch_loss = partial(compute_loss, operations, workload.settings.dice_weight)
        step = partial(take_adam_step, compute_batch_loss, workload.learning_rate)
        self.step = jax.jit(step, donate_argnums=0)

    def take_step(self, pixels, classes):
        self.step_count += 1
        self.state, loss = self.step(self.state, self.step_count, pixels, classes)
        return float(loss)
