"""Reference implementations of the kernels and models, in plain float64 NumPy."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, logsumexp
from scipy.stats import chisquare

ACTIVATIONS = {
    "identity": lambda z: z,
    "sigmoid": expit,
    "tanh": np.tanh,
    "relu": lambda z: np.maximum(z, 0),
}
# The derivative of each activation, as a function of its output.
SLOPES = {
    "identity": np.ones_like,
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
    "relu": lambda y: (y > 0) * 1.0,
}
FINITE_DIFFERENCE_STEP = 1e-5


def to_float32(rng, *shape, density=1.0):
    """Draw standard normal float32 values, each of which is nonzero with probability `density`."""
    return (rng.normal(size=shape) * (rng.random(shape) < density)).astype(np.float32)


def run_optimizer(
    optimizer, values, gradients, learning_rate, weight_decay, momentum=0.9, beta2=0.999
):
    """Return `values` after one step of "sgd", "momentum" or "adamw" per gradient."""
    values = values.astype(float)
    first_moment = np.zeros_like(values)
    second_moment = np.zeros_like(values)
    for step_count, gradient in enumerate(gradients, start=1):
        if optimizer == "adamw":
            first_moment = momentum * first_moment + (1 - momentum) * gradient
            second_moment = beta2 * second_moment + (1 - beta2) * gradient**2
            mean = first_moment / (1 - momentum**step_count)
            mean_square = second_moment / (1 - beta2**step_count)
            update = mean / np.sqrt(mean_square + 1e-16) + weight_decay * values
        elif optimizer == "momentum":
            first_moment = momentum * first_moment + gradient + weight_decay * values
            update = first_moment
        else:
            update = gradient + weight_decay * values
        values = values - learning_rate * update
    return values


def enumerate_binary_states(unit_count):
    """Return all binary vectors in counting order, of shape (2**unit_count, unit_count)."""
    return np.array(list(itertools.product((0.0, 1.0), repeat=unit_count)))


def joint_distribution(weights, visible_bias, hidden_bias):
    """Return p[v, h] of a binary RBM, with both axes ordered as `enumerate_binary_states`."""
    visible, hidden = map(enumerate_binary_states, weights.shape)
    logits = visible @ weights @ hidden.T + (visible @ visible_bias)[:, None] + hidden @ hidden_bias
    return np.exp(logits - logsumexp(logits))


def fit_to_distribution(samples, probabilities):
    """Return the chi-squared p-value of binary rows, for `enumerate_binary_states` order."""
    state_indices = (samples @ 2.0 ** np.arange(samples.shape[1])[::-1]).astype(int)
    counts = np.bincount(state_indices, minlength=len(probabilities))
    return chisquare(counts, probabilities * len(samples)).pvalue


def to_numpy(parameter):
    """Return a float64 copy of an array, or of a packed matrix of any build of the kernels."""
    values = parameter.to_numpy() if hasattr(parameter, "to_numpy") else parameter
    return values.astype(float)


def materialize_gradient(gradient):
    """Convert a gradient, which may be a list of `GradientFactors`, to a float64 array."""
    if not isinstance(gradient, list):
        return to_numpy(gradient)
    total = 0
    for inputs, deltas, scale in gradient:
        scaled_deltas = deltas * np.reshape(scale, (-1, 1)).astype(float)
        total += scaled_deltas.sum(axis=0) if inputs is None else inputs.T @ scaled_deltas
    return total


def collect_gradients(objective, batch):
    """Return the gradients of the batch's mean loss, in the order of `objective.parameters`."""
    gradients = {
        id(parameter): materialize_gradient(gradient)
        for parameter, gradient in objective.compute_gradients(batch, 1 / len(batch[0]))
    }
    return [gradients[id(parameter)] for parameter in objective.parameters]


def compute_finite_differences(function, arrays):
    """Differentiate ``function(*arrays)`` with respect to each array, by central differences."""
    gradients = [np.empty_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            array[index] += FINITE_DIFFERENCE_STEP
            upper_value = function(*arrays)
            array[index] -= 2 * FINITE_DIFFERENCE_STEP
            lower_value = function(*arrays)
            array[index] += FINITE_DIFFERENCE_STEP
            gradient[index] = (upper_value - lower_value) / (2 * FINITE_DIFFERENCE_STEP)
    return gradients


def convolve(x, filters, image_shape, filter_size, pool_size=1, unpooled=False):
    """Return the pre-activations of a `Convolution` for the flattened images `x`."""
    images = np.asarray(x, float).reshape(-1, *image_shape)
    patches = sliding_window_view(images, (filter_size, filter_size), axis=(1, 2))
    filters = filters.reshape(len(filters), filter_size, filter_size, -1)
    feature_maps = np.einsum("nyxcij,fijc->nyxf", patches, filters)
    windows = sliding_window_view(feature_maps, (pool_size, pool_size), axis=(1, 2))
    pools = windows[:, ::pool_size, ::pool_size]
    outputs = np.moveaxis(pools, 3, -1) if unpooled else pools.max(axis=(4, 5))
    return outputs.reshape(len(images), -1)


def warp_image(image, y_coordinates, x_coordinates):
    """Resample `image` bicubically, clipped to the range of the four nearest pixels."""
    row_indices, row_weights = _compute_cubic_taps(y_coordinates, image.shape[0])
    column_indices, column_weights = _compute_cubic_taps(x_coordinates, image.shape[1])
    patches = image[row_indices[:, :, None], column_indices[:, None]]
    nearest = patches[:, 1:3, 1:3]
    values = np.einsum("pi,pj,pijc->pc", row_weights, column_weights, patches)
    return values.clip(nearest.min(axis=(1, 2)), nearest.max(axis=(1, 2)))


def _compute_cubic_taps(coordinates, size):
    """Return four indices and weights per coordinate, for Keys's kernel with a = -1/2."""
    coordinates = coordinates.clip(0, size - 1)[:, None]
    indices = np.floor(coordinates) + np.arange(-1, 3)
    distances = np.abs(indices - coordinates)
    inner_weights = 1.5 * distances**3 - 2.5 * distances**2 + 1
    outer_weights = -0.5 * distances**3 + 2.5 * distances**2 - 4 * distances + 2
    weights = np.where(distances < 1, inner_weights, outer_weights)
    return indices.clip(0, size - 1).astype(int), weights
