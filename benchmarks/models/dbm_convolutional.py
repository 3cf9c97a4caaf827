"""Training and inference of the DBM and the convolutional RBM, against JAX and PyTorch."""

import math
from functools import cache, partial

import numpy as np
lazy import jax
lazy import torch
lazy from torch.nn import functional

from benchmarks.comparison import Comparison
from benchmarks.datasets import load_binarized_mnist
from benchmarks.harness import Case
from benchmarks.tensor_libraries import create_ops, sample_units
lazy from dbnpipe import DBM, ConvolutionalRBM

LEARNING_RATE = 0.001
SGD_EPOCH_SETTINGS = {
    "optimizer": "sgd",
    "schedule": "constant",
    "learning_rate": LEARNING_RATE,
    "warmup": 0,
    "n_iter": 1,
    "random_state": 0,
}

DBM_BATCH_SIZE = 100
DBM_STEP_COUNT = 50
# The baselines use the sweep counts of `DBM`'s defaults.
TRAINING_MEAN_FIELD_SWEEP_COUNT = 10
INFERENCE_MEAN_FIELD_SWEEP_COUNT = 30
GIBBS_SWEEP_COUNT = 5

IMAGE_COUNT = 2000


@cache
def train_dbm():
    """Train a 784-500-1000 DBM briefly, so that its activations are realistic."""
    model = DBM(
        (500, 1000),
        n_iter=1,
        batch_size=DBM_BATCH_SIZE,
        pretrain={"n_iter": 2, "batch_size": DBM_BATCH_SIZE},
        random_state=0,
    )
    return model.fit(load_binarized_mnist()[:30_000])


def load_dbm_rows():
    return load_binarized_mnist()[: DBM_BATCH_SIZE * DBM_STEP_COUNT]


def run_mean_field(ops, rows, parameters, sweep_count):
    """Return the means of both hidden layers. As in dbnpipe, `rows` is multiplied only once."""
    weights1, weights2, _, bias1, bias2 = parameters
    bottom_up_logits = rows @ weights1 + bias1
    means1 = ops.sigmoid(bottom_up_logits)
    means2 = ops.sigmoid(means1 @ weights2 + bias2)
    for _ in range(sweep_count - 1):
        means1 = ops.sigmoid(bottom_up_logits + means2 @ weights2.T)
        means2 = ops.sigmoid(means1 @ weights2 + bias2)
    return means1, means2


def export_dbm_parameters(ops, model):
    """Copy the two weight matrices and the three biases of a fitted `DBM` for a baseline."""
    return [ops.from_numpy(array) for array in (*model.weights_, *model.biases_)]


def prepare_dbm_training(library, precision="float32"):
    """Prepare joint training steps by PCD. `precision` applies to dbnpipe only."""
    trained_model = train_dbm()
    rows = load_dbm_rows()
    if library == "dbnpipe":
        model = DBM(
            batch_size=DBM_BATCH_SIZE,
            centering=False,
            precision=precision,
            preprocess={"scale": "none"},
            **SGD_EPOCH_SETTINGS,
        )
        return Case(lambda: model.fit(rows, start=trained_model))

    ops = create_ops(library)
    key_count = 3 * GIBBS_SWEEP_COUNT  # one for each layer in each sweep

    def take_step(state, batch, keys):
        *parameters, visible, hidden1, hidden2 = state
        weights1, weights2, visible_bias, bias1, bias2 = parameters
        means1, means2 = run_mean_field(ops, batch, parameters, TRAINING_MEAN_FIELD_SWEEP_COUNT)
        for key_index in range(0, key_count, 3):
            logits = hidden1 @ weights1.T + visible_bias
            _, visible = sample_units(ops, "bernoulli", logits, keys[key_index])
            logits = hidden1 @ weights2 + bias2
            _, hidden2 = sample_units(ops, "bernoulli", logits, keys[key_index + 1])
            logits = visible @ weights1 + hidden2 @ weights2.T + bias1
            negative_means1, hidden1 = sample_units(ops, "bernoulli", logits, keys[key_index + 2])
        # Stacking both phases makes each weight update a single matmul.
        scaled_means1 = ops.vstack([means1, -negative_means1]) * (LEARNING_RATE / DBM_BATCH_SIZE)
        parameters = [
            ops.add_matmul(weights1, ops.vstack([batch, visible]).T, scaled_means1),
            ops.add_matmul(weights2, scaled_means1.T, ops.vstack([means2, hidden2])),
            visible_bias + LEARNING_RATE * (batch - visible).mean(0),
            bias1 + scaled_means1.sum(0),
            bias2 + LEARNING_RATE * (means2 - hidden2).mean(0),
        ]
        return [*parameters, visible, hidden1, hidden2]

    chains = [
        ops.from_numpy(np.zeros((DBM_BATCH_SIZE, len(bias)), np.float32))
        for bias in trained_model.biases_
    ]
    initial_state = [*export_dbm_parameters(ops, trained_model), *chains]
    batches = ops.from_numpy(rows.reshape(DBM_STEP_COUNT, DBM_BATCH_SIZE, -1))
    return Case(ops.create_loop(take_step, initial_state, batches, key_count))


def prepare_dbm_transform(library):
    """Prepare mean-field inference of the top layer. The baselines never stop early."""
    model = train_dbm()
    rows = load_dbm_rows()
    if library == "dbnpipe":
        return Case(lambda: model.transform(rows))

    ops = create_ops(library)
    parameters = export_dbm_parameters(ops, model)

    def transform_batch(_state, batch, _keys):
        _, top_means = run_mean_field(ops, batch, parameters, INFERENCE_MEAN_FIELD_SWEEP_COUNT)
        return [top_means]

    output = ops.from_numpy(np.zeros((len(rows), model.sizes[-1]), np.float32))
    return Case(ops.create_loop(transform_batch, [output], ops.from_numpy(rows[None])))


class JaxConvolution:
    """A valid convolution and its two adjoints, for NHWC images and OHWI filters."""

    def propagate_up(self, visible, filters):
        return jax.lax.conv_general_dilated(
            visible, filters, (1, 1), "VALID", dimension_numbers=("NHWC", "OHWI", "NHWC")
        )

    def propagate_down(self, hidden, filters, example_visible):
        convolve = partial(self.propagate_up, filters=filters)
        (visible,) = jax.linear_transpose(convolve, example_visible)(hidden)
        return visible

    def compute_filter_gradient(self, visible, hidden, filters):
        (gradient,) = jax.linear_transpose(partial(self.propagate_up, visible), filters)(hidden)
        return gradient


def to_channels_first(tensor):
    return tensor.permute(0, 3, 1, 2)


def to_channels_last(tensor):
    return tensor.permute(0, 2, 3, 1)


class TorchConvolution:
    """The interface of `JaxConvolution`. The permuted tensors are channels-last views."""

    def propagate_up(self, visible, filters):
        return to_channels_last(
            functional.conv2d(to_channels_first(visible), to_channels_first(filters))
        )

    def propagate_down(self, hidden, filters, _example_visible):
        return to_channels_last(
            functional.conv_transpose2d(to_channels_first(hidden), to_channels_first(filters))
        )

    def compute_filter_gradient(self, visible, hidden, filters):
        gradient = torch.nn.grad.conv2d_weight(
            to_channels_first(visible), to_channels_first(filters).shape, to_channels_first(hidden)
        )
        return to_channels_last(gradient)


def compute_pooled_means(ops, logits):
    """Apply probabilistic 2 x 2 max-pooling to NHWC `logits`.

    The result has the shape (batch_size, pools_per_side, 2, pools_per_side, 2, filter_count).
    """
    batch_size, side, _, filter_count = logits.shape
    odds = ops.exp(logits.clip(max=80))  # exp overflows float32 at 88
    odds = odds.reshape(batch_size, side // 2, 2, side // 2, 2, filter_count)
    return odds / (1 + odds.sum((2, 4))[:, :, None, :, None])


def sample_pools(ops, means, key):
    """Sample at most one unit of each pool by inverse CDF, from `compute_pooled_means`."""
    batch_size, pools_per_side, *_, filter_count = means.shape
    row_sums = means.sum(4)[:, :, :, :, None]
    cdf = means.cumsum(4) + row_sums.cumsum(2) - row_sums
    shape = (batch_size, pools_per_side, 1, pools_per_side, 1, filter_count)
    uniforms = ops.sample_uniform(key, shape)
    return ops.to_float32((cdf - means <= uniforms) & (uniforms < cdf))


def create_stepwise_jax_loop(take_step, initial_state, batches):
    """Compile only `take_step`, because XLA's convolutions are slower inside `scan`."""
    compiled_step = jax.jit(take_step)
    keys = jax.random.split(jax.random.key(0), (len(batches), 2))
    batches_and_keys = list(zip(jax.device_put(list(batches)), keys, strict=True))

    def run_steps():
        state = initial_state
        for batch, step_keys in batches_and_keys:
            state = compiled_step(state, batch, step_keys)
        return jax.block_until_ready(state)

    return run_steps


def prepare_convolutional_epoch(library, filter_count, filter_size, batch_size, channel_count=1):
    """Prepare an epoch of CD-1: on binary digits for one channel, or else on Gaussian noise."""
    if channel_count == 1:
        visible_kind = "bernoulli"
        image_shape = (28, 28, 1)
        rows = load_binarized_mnist()[:IMAGE_COUNT]
    else:
        visible_kind = "gaussian"
        image_shape = (32, 32, channel_count)
        rng = np.random.default_rng(0)
        rows = rng.standard_normal((IMAGE_COUNT, math.prod(image_shape)), np.float32)
    model = ConvolutionalRBM(
        filter_count,
        filter_size=filter_size,
        method="cd",
        batch_size=batch_size,
        variance="fixed",
        preprocess={"scale": "none", "image": image_shape},
        **SGD_EPOCH_SETTINGS,
    )
    if library == "dbnpipe":
        return Case(lambda: model.fit(rows))

    ops = create_ops(library)
    convolution = JaxConvolution() if library == "jax" else TorchConvolution()
    position_count = (image_shape[0] - filter_size + 1) ** 2
    step_size = LEARNING_RATE / batch_size / position_count

    def take_step(state, batch, keys):
        filters, visible_bias, hidden_bias = state
        logits = convolution.propagate_up(batch, filters) + hidden_bias
        hidden_shape = logits.shape
        pooled_means = compute_pooled_means(ops, logits)
        hidden_samples = sample_pools(ops, pooled_means, keys[0]).reshape(hidden_shape)
        positive_means = pooled_means.reshape(hidden_shape)

        logits = convolution.propagate_down(hidden_samples, filters, batch) + visible_bias
        _, visible_samples = sample_units(ops, visible_kind, logits, keys[1])
        logits = convolution.propagate_up(visible_samples, filters) + hidden_bias
        negative_means = compute_pooled_means(ops, logits).reshape(hidden_shape)

        positive_term = convolution.compute_filter_gradient(batch, positive_means, filters)
        negative_term = convolution.compute_filter_gradient(
            visible_samples, negative_means, filters
        )
        return [
            filters + step_size * (positive_term - negative_term),
            visible_bias + LEARNING_RATE * (batch - visible_samples).mean(0),
            hidden_bias + step_size * (positive_means - negative_means).sum((0, 1, 2)),
        ]

    visible_units, hidden_units = model.set_params(n_iter=0).fit(rows).machine_.layers
    initial_state = [
        ops.from_numpy(model.components_),
        ops.from_numpy(visible_units.bias.reshape(image_shape)),
        ops.from_numpy(hidden_units.bias[:filter_count]),
    ]
    batches = rows.reshape(-1, batch_size, *image_shape)
    if library == "jax":
        return Case(create_stepwise_jax_loop(take_step, initial_state, batches))
    return Case(ops.create_loop(take_step, initial_state, ops.from_numpy(batches)))


TRAINING_COMPARISONS = {
    "DBM": Comparison(prepare_dbm_training),
    "DBM in bfloat16": Comparison(partial(prepare_dbm_training, precision="bfloat16")),
    "convolutional RBM, 40 filters of 11 x 11, batch 20": Comparison(
        partial(prepare_convolutional_epoch, filter_count=40, filter_size=11, batch_size=20)
    ),
    "convolutional RBM, 32 filters of 5 x 5, batch 100": Comparison(
        partial(prepare_convolutional_epoch, filter_count=32, filter_size=5, batch_size=100)
    ),
    "convolutional RBM, 64 color filters of 7 x 7, batch 50": Comparison(
        partial(
            prepare_convolutional_epoch,
            filter_count=64,
            filter_size=7,
            batch_size=50,
            channel_count=3,
        )
    ),
}
