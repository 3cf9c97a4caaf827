"""One epoch of the tutorial's LeNet and denoising autoencoder, against JAX and PyTorch."""

import numpy as np
from scipy.special import expit
lazy import jax
lazy import jax.numpy as jnp
lazy import torch
lazy from torch.nn import functional

from benchmarks.comparison import Comparison
from benchmarks.datasets import IMAGE_SHAPE, PIXEL_COUNT, load_images
from benchmarks.harness import Case
from benchmarks.mlp_epoch import create_estimator_case
from benchmarks.recipes import load_parameters
from benchmarks.tensor_libraries import create_ops
lazy from dbnpipe import Autoencoder, DBNClassifier

ROW_COUNT = 10_000
HELD_OUT_ROW_COUNT = 1000
LEARNING_RATE = 0.1

LENET_BATCH_SIZE = 500
AUTOENCODER_BATCH_SIZE = 20
AUTOENCODER_HIDDEN_SIZE = 500
MASKING_PROBABILITY = 0.3


def load_data():
    """Return the training rows and the held-out rows, each as `LabeledRows`."""
    mnist = load_images("mnist")
    return mnist.select_rows(slice(ROW_COUNT)), mnist.select_rows(slice(-HELD_OUT_ROW_COUNT, None))


def create_lenet_layers():
    """Return the (weights, bias) of two convolutional layers, in OIHW order, and two dense ones."""
    rng = np.random.default_rng(0)

    def create_layer(shape, fan_in, fan_out, bias_size):
        std = (2 / (fan_in + fan_out)) ** 0.5
        return rng.normal(0, std, shape).astype(np.float32), np.zeros(bias_size, np.float32)

    return [
        create_layer((20, 1, 5, 5), fan_in=25, fan_out=125, bias_size=20),
        create_layer((50, 20, 5, 5), fan_in=500, fan_out=312.5, bias_size=50),
        create_layer((800, 500), fan_in=800, fan_out=500, bias_size=500),
        (np.zeros((500, 10), np.float32), np.zeros(10, np.float32)),
    ]


def prepare_lenet(library):
    """Prepare an epoch of LeNet. The quality is the held-out cross-entropy."""
    train, held_out = load_data()
    if library == "jax":
        return prepare_jax_lenet(train, held_out)
    if library == "torch":
        return prepare_torch_lenet(train, held_out)
    settings = load_parameters("tutorial-lenet", "classifier") | {"n_iter": 1, "patience": None}
    model = DBNClassifier(**settings, preprocess={"scale": "none"}, random_state=0)
    return create_estimator_case(model, train, held_out)


def prepare_torch_lenet(train, held_out):
    initial_layers = create_lenet_layers()
    row_batches = torch.from_numpy(train.rows).split(LENET_BATCH_SIZE)
    label_batches = torch.from_numpy(train.labels).split(LENET_BATCH_SIZE)

    def create_parameter(array):
        tensor = torch.tensor(array)
        if tensor.ndim == 4:
            tensor = tensor.to(memory_format=torch.channels_last)
        return tensor.requires_grad_()

    def compute_loss(layers, rows, labels):
        *convolutional_layers, (hidden_weights, hidden_bias), (output_weights, output_bias) = layers
        images = rows.reshape(-1, 1, *IMAGE_SHAPE).contiguous(memory_format=torch.channels_last)
        for filters, bias in convolutional_layers:
            images = functional.max_pool2d(functional.conv2d(images, filters, bias), 2).tanh()
        hidden = torch.addmm(hidden_bias, images.flatten(1), hidden_weights).tanh()
        return functional.cross_entropy(torch.addmm(output_bias, hidden, output_weights), labels)

    def run_epoch():
        layers = [[create_parameter(array) for array in layer] for layer in initial_layers]
        parameters = [parameter for layer in layers for parameter in layer]
        for rows, labels in zip(row_batches, label_batches, strict=True):
            gradients = torch.autograd.grad(compute_loss(layers, rows, labels), parameters)
            with torch.no_grad():
                torch._foreach_add_(parameters, gradients, alpha=-LEARNING_RATE)
        return layers

    def evaluate_loss():
        rows, labels = map(torch.from_numpy, held_out)
        return compute_loss(run_epoch(), rows, labels).item()

    return Case(run_epoch, evaluate_loss)


def prepare_jax_lenet(train, held_out):
    def compute_loss(layers, rows, labels):
        *convolutional_layers, (hidden_weights, hidden_bias), (output_weights, output_bias) = layers
        images = rows.reshape(-1, *IMAGE_SHAPE, 1)
        for filters, bias in convolutional_layers:
            images = jax.lax.conv_general_dilated(
                images, filters, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            pooled_side = images.shape[1] // 2
            pools = images.reshape(len(rows), pooled_side, 2, pooled_side, 2, -1)
            images = jnp.tanh(pools.max((2, 4)) + bias)
        hidden = jnp.tanh(images.reshape(len(rows), -1) @ hidden_weights + hidden_bias)
        log_probabilities = jax.nn.log_softmax(hidden @ output_weights + output_bias)
        return -log_probabilities[jnp.arange(len(rows)), labels].mean()

    def apply_sgd(parameter, gradient):
        return parameter - LEARNING_RATE * gradient

    # XLA's convolutions are slower inside `scan`, so only the step is compiled.
    @jax.jit
    def take_step(layers, rows, labels):
        return jax.tree.map(apply_sgd, layers, jax.grad(compute_loss)(layers, rows, labels))

    def convert_parameter(array):
        if array.ndim == 4:
            array = array.transpose(2, 3, 1, 0)  # from OIHW to HWIO
        return jax.device_put(array)

    initial_layers = jax.tree.map(convert_parameter, create_lenet_layers())
    row_batches = train.rows.reshape(-1, LENET_BATCH_SIZE, PIXEL_COUNT)
    label_batches = train.labels.reshape(-1, LENET_BATCH_SIZE)
    batches = jax.device_put(list(zip(row_batches, label_batches, strict=True)))

    def run_epoch():
        layers = initial_layers
        for rows, labels in batches:
            layers = take_step(layers, rows, labels)
        return jax.block_until_ready(layers)

    return Case(run_epoch, lambda: compute_loss(run_epoch(), held_out.rows, held_out.labels))


def prepare_denoising_autoencoder(library):
    """Prepare an epoch with tied weights. The quality is the held-out squared error."""
    train, held_out = load_data()
    if library == "dbnpipe":
        model = Autoencoder(
            AUTOENCODER_HIDDEN_SIZE,
            noise=MASKING_PROBABILITY,
            n_iter=1,
            learning_rate=LEARNING_RATE,
            batch_size=AUTOENCODER_BATCH_SIZE,
            preprocess={"scale": "none"},
            random_state=0,
        )
        return Case(
            lambda: model.fit(train.rows), lambda: -model.score_samples(held_out.rows).mean()
        )

    ops = create_ops(library)
    step_size = LEARNING_RATE / AUTOENCODER_BATCH_SIZE

    def take_step(state, batch, keys):
        weights, visible_bias, hidden_bias = state
        corrupted = batch * (ops.sample_uniform(keys[0], batch.shape) >= MASKING_PROBABILITY)
        hidden = ops.sigmoid(corrupted @ weights + hidden_bias)
        output_deltas = (batch - ops.sigmoid(hidden @ weights.T + visible_bias)) * step_size
        hidden_deltas = output_deltas @ weights * hidden * (1 - hidden)
        # One matmul adds the encoder's and the decoder's updates to the tied weights.
        weights = ops.add_matmul(
            weights, ops.vstack([corrupted, output_deltas]).T, ops.vstack([hidden_deltas, hidden])
        )
        return [weights, visible_bias + output_deltas.sum(0), hidden_bias + hidden_deltas.sum(0)]

    shape = (PIXEL_COUNT, AUTOENCODER_HIDDEN_SIZE)
    initial_weights = np.random.default_rng(0).normal(0, 4 * (2 / sum(shape)) ** 0.5, shape)
    initial_arrays = (initial_weights, np.zeros(PIXEL_COUNT), np.zeros(AUTOENCODER_HIDDEN_SIZE))
    initial_state = [ops.from_numpy(array.astype(np.float32)) for array in initial_arrays]
    batches = ops.from_numpy(train.rows.reshape(-1, AUTOENCODER_BATCH_SIZE, PIXEL_COUNT))
    run_epoch = ops.create_loop(take_step, initial_state, batches)

    def evaluate_error():
        weights, visible_bias, hidden_bias = map(np.asarray, run_epoch())
        hidden = expit(held_out.rows @ weights + hidden_bias)
        reconstructions = expit(hidden @ weights.T + visible_bias)
        return np.square(reconstructions - held_out.rows).sum(axis=1).mean()

    return Case(run_epoch, evaluate_error)


TRAINING_COMPARISONS = {
    "LeNet": Comparison(prepare_lenet),
    "denoising autoencoder": Comparison(prepare_denoising_autoencoder),
}
