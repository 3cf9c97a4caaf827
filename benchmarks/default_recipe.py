"""The default recipe's models on MNIST: training time against JAX, and quality by precision."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logit
lazy import jax
lazy import jax.numpy as jnp

from benchmarks.datasets import CLASS_COUNT, SEEDS, load_images
from benchmarks.harness import Case, Implementation, measure_without_warmup
from benchmarks.recipes import load_parameters
from benchmarks.results import ResultTable
lazy from dbnpipe import DBN, DBNClassifier, DeepAutoencoder
lazy from dbnpipe.estimators.auto_defaults import resolve_auto_settings
lazy from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
lazy from dbnpipe.recipes import Recipe

TRAINING_ROW_COUNT = 54_000  # the other 6,000 rows are held out
ROUND_COUNT = 2  # a round takes minutes
SECTIONS = ("pretrain", "autoencoder", "classifier")
# By row name: the precision, and the divisor of the epoch counts
VARIANTS = {
    "bfloat16": ("bfloat16", 1),
    "float32": ("float32", 1),
    "float32, a tenth of the epochs": ("float32", 10),
}

SMALL_ROW_COUNT = 10_000  # of training rows, and of held-out rows
SMALL_OVERRIDES = (
    "pretrain.layers=[500, 250, 30]",
    "pretrain.n_iter=10",
    "autoencoder.n_iter=30",
    "classifier.n_iter=25",
)


class HeldOutErrors(NamedTuple):
    """The autoencoder's squared error per row, and the classifier's error rate."""

    squared_error: float
    error_rate: float


def load_data():
    """Return the training rows and the held-out rows, each as `LabeledRows`."""
    mnist = load_images("mnist")
    train = mnist.select_rows(slice(TRAINING_ROW_COUNT))
    held_out = mnist.select_rows(slice(TRAINING_ROW_COUNT, None))
    return train, held_out


def load_settings(rows, epoch_divisor):
    """Return the recipe's sections for `rows`, with their epochs divided by `epoch_divisor`."""
    data = PreprocessedData(Preprocessor(rows.shape[1]), rows, rows)
    sections = Recipe.load("default").sections
    for settings in sections.values():
        resolve_auto_settings(settings, data)
        settings.n_iter = math.ceil(settings.n_iter / epoch_divisor)
    return sections


def create_training_case(train, held_out, overrides, precision, seed):
    """Return a `Case` that trains the models with the recipe `overrides`, and evaluates them."""

    def get_parameters(section):
        changes = {"random_state": seed, "precision": precision}
        return load_parameters("default", section, *overrides) | changes

    stack = DBN(**get_parameters("pretrain"))
    autoencoder = DeepAutoencoder(**get_parameters("autoencoder"))
    classifier = DBNClassifier(**get_parameters("classifier"))

    def train_models():
        stack.fit(train.rows)
        autoencoder.fit(train.rows, start=stack)
        classifier.fit(train.rows, train.labels, start=stack)
        residuals = autoencoder.reconstruct(held_out.rows) - held_out.rows
        return HeldOutErrors(
            squared_error=np.square(residuals).sum(axis=1).mean(),
            error_rate=1 - classifier.score(held_out.rows, held_out.labels),
        )

    return Case(train_models)


def prepare_dbnpipe(precision, epoch_divisor):
    train, held_out = load_data()
    sections = load_settings(train.rows, epoch_divisor)
    overrides = [f"{section}.n_iter={sections[section].n_iter}" for section in SECTIONS]
    return create_training_case(train, held_out, overrides, precision, Recipe.load("default").seed)


class JaxTrainer:
    """Adam for one model. An epoch is one compiled program that updates the state in place.

    Parameters
    ----------
    compute_gradients : callable
        Takes the parameters, a batch of each data array, and a random key.
    settings : TrainingSettings
        The epoch count, the batch size and the learning rate schedule.
    learning_rate : float
    row_count : int
        The number of training rows.
    rng : numpy.random.Generator
        For shuffling, and for seeding each epoch.
    """

    def __init__(self, compute_gradients, settings, learning_rate, row_count, rng):
        self.compute_gradients = compute_gradients
        self.settings = settings
        self.learning_rate = learning_rate
        self.row_count = row_count
        self.rng = rng
        self.batch_size = settings.get_batch_size(row_count)
        self.run_compiled_epoch = jax.jit(self.run_epoch, donate_argnums=0)

    def compute_learning_rate(self, step):
        if self.settings.schedule != "cosine":
            return self.learning_rate
        step_count = self.settings.n_iter * (self.row_count // self.batch_size)
        warmup_step_count = int(self.settings.warmup * step_count)
        angle = jnp.pi * (step - warmup_step_count) / (step_count - warmup_step_count)
        warmup_factor = (step + 1) / warmup_step_count
        cosine_factor = (1 + jnp.cos(angle)) / 2
        factor = jnp.where(step < warmup_step_count, warmup_factor, cosine_factor)
        return self.learning_rate * factor

    def take_step(self, data, state, indices_and_key):
        parameters, first_moments, second_moments, step = state
        row_indices, key = indices_and_key
        gradients = self.compute_gradients(parameters, *(array[row_indices] for array in data), key)
        learning_rate = self.compute_learning_rate(step)
        step += 1
        step_size = learning_rate / (1 - 0.9**step)
        bias_correction = 1 / (1 - 0.999**step)
        first_moments = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moments, gradients)
        second_moments = jax.tree.map(
            lambda v, g: 0.999 * v + 0.001 * g * g, second_moments, gradients
        )

        def update_parameter(parameter, first_moment, second_moment):
            denominator = jnp.sqrt(second_moment * bias_correction) + 1e-8
            return parameter - step_size * first_moment / denominator

        parameters = jax.tree.map(update_parameter, parameters, first_moments, second_moments)
        return (parameters, first_moments, second_moments, step), None

    def run_epoch(self, state, data, batch_indices, key):
        keys = jax.random.split(key, len(batch_indices))
        final_state, _ = jax.lax.scan(partial(self.take_step, data), state, (batch_indices, keys))
        return final_state

    def fit(self, initial_parameters, data, epoch_count=None):
        """Return trained copies of the parameters. `epoch_count` overrides `settings.n_iter`."""
        parameters = jax.tree.map(jnp.array, initial_parameters)
        first_moments = jax.tree.map(jnp.zeros_like, parameters)
        second_moments = jax.tree.map(jnp.zeros_like, parameters)
        state = (parameters, first_moments, second_moments, jnp.float32(0))
        data = jax.device_put(data)
        for _ in range(epoch_count or self.settings.n_iter):
            batch_indices = self.rng.permutation(self.row_count).reshape(-1, self.batch_size)
            key = jax.random.key(self.rng.integers(2**31))
            state = self.run_compiled_epoch(state, data, batch_indices, key)
        parameters, *_ = state
        return parameters


class JaxDefaultRecipe:
    """The default recipe in JAX: a stack of RBMs, an unrolled autoencoder and a classifier."""

    def __init__(self, precision, epoch_divisor):
        self.precision = precision
        self.train, self.held_out = load_data()
        self.rng = np.random.default_rng(0)
        row_count, column_count = self.train.rows.shape

        sections = load_settings(self.train.rows, epoch_divisor)
        pretrain = sections["pretrain"]
        autoencoder = sections["autoencoder"]
        classifier = sections["classifier"]
        self.sizes = [column_count, *pretrain.layers]
        self.top_level = len(pretrain.layers) - 1  # its hidden units are linear
        self.dropout_rates = [classifier.input_dropout]
        self.dropout_rates += [classifier.dropout] * len(pretrain.layers)

        create_trainer = partial(JaxTrainer, row_count=row_count, rng=self.rng)
        self.rbm_trainers = []
        for level in range(len(pretrain.layers)):
            compute_gradients = partial(self.compute_cd_gradients, is_top=level == self.top_level)
            trainer = create_trainer(compute_gradients, pretrain, pretrain.learning_rate)
            self.rbm_trainers.append(trainer)
        self.autoencoder_trainer = create_trainer(
            jax.grad(self.compute_reconstruction_loss), autoencoder, autoencoder.learning_rate
        )
        classifier_learning_rate = 0.1 / math.sqrt(max(self.sizes))
        self.classifier_trainer = create_trainer(
            jax.grad(self.compute_classification_loss), classifier, classifier_learning_rate
        )

    def matmul(self, left, right):
        operands = (left.astype(self.precision), right.astype(self.precision))
        return jnp.dot(*operands, preferred_element_type="float32")

    def compute_cd_gradients(self, parameters, batch, key, is_top):
        """Compute CD-1 gradients. The top RBM has Gaussian hidden units."""
        weights, visible_bias, hidden_bias = parameters

        def compute_hidden_means(visible):
            logits = self.matmul(visible, weights) + hidden_bias
            return logits if is_top else jax.nn.sigmoid(logits)

        positive_means = compute_hidden_means(batch)
        if is_top:
            hidden_samples = positive_means + jax.random.normal(key, positive_means.shape)
        else:
            hidden_samples = jax.random.bernoulli(key, positive_means)
        reconstructions = jax.nn.sigmoid(self.matmul(hidden_samples, weights.T) + visible_bias)
        hidden = jnp.vstack([-positive_means, compute_hidden_means(reconstructions)]) / len(batch)
        weight_gradient = self.matmul(jnp.vstack([batch, reconstructions]).T, hidden)
        return weight_gradient, (reconstructions - batch).mean(0), hidden.sum(0)

    def forward(self, layers, activations, dropout_key=None):
        """Return the logits of the last layer, with dropout if there is a `dropout_key`."""
        for level, (weights, bias) in enumerate(layers):
            if dropout_key is not None:
                keep_probability = 1 - self.dropout_rates[level]
                key = jax.random.fold_in(dropout_key, level)
                mask = jax.random.bernoulli(key, keep_probability, activations.shape)
                activations = activations * mask / keep_probability
            logits = self.matmul(activations, weights) + bias
            activations = logits if level == self.top_level else jax.nn.sigmoid(logits)
        return logits

    def compute_reconstruction_loss(self, layers, batch, _key):
        logits = self.forward(layers, batch)
        return (jax.nn.softplus(logits) - logits * batch).sum(1).mean()

    def compute_classification_loss(self, layers, batch, labels, key):
        log_probabilities = jax.nn.log_softmax(self.forward(layers, batch, dropout_key=key))
        return -log_probabilities[jnp.arange(len(batch)), labels].mean()

    def initialize_rbm(self, rows, visible_size, hidden_size, is_top):
        """Return the weights and both biases, initialized as dbnpipe does."""
        means = np.asarray(rows[:500]).mean(axis=0)
        gain = 0.2 if is_top else 0.4
        std = gain / (visible_size**0.5 + hidden_size**0.5)
        weights = self.rng.normal(0, std, (visible_size, hidden_size))
        visible_bias = logit(means.clip(0.001, 0.999))
        if not is_top:
            visible_bias = visible_bias - weights.sum(axis=1) / 2
        hidden_bias = -means @ weights
        return tuple(array.astype(np.float32) for array in (weights, visible_bias, hidden_bias))

    def pretrain_stack(self, epoch_count):
        """Train the RBMs greedily, and return the layers of the unrolled encoder and decoder."""
        rows = self.train.rows
        encoder = []
        decoder: list[tuple] = []
        for level, (visible_size, hidden_size) in enumerate(itertools.pairwise(self.sizes)):
            is_top = level == self.top_level
            parameters = self.initialize_rbm(rows, visible_size, hidden_size, is_top)
            trainer = self.rbm_trainers[level]
            weights, visible_bias, hidden_bias = trainer.fit(parameters, (rows,), epoch_count)
            encoder.append((weights, hidden_bias))
            decoder.insert(0, (weights.T, visible_bias))
            rows = jax.nn.sigmoid(rows @ weights + hidden_bias)
        return encoder, decoder

    def train_models(self, epoch_count=None):
        """Train and evaluate all models. `epoch_count` overrides the recipe's epoch counts."""
        rows, labels = self.train
        encoder, decoder = self.pretrain_stack(epoch_count)
        autoencoder = self.autoencoder_trainer.fit(encoder + decoder, (rows,), epoch_count)
        softmax_weights = np.zeros((self.sizes[-1], CLASS_COUNT), np.float32)
        layers = [*encoder, (softmax_weights, np.zeros(CLASS_COUNT, np.float32))]
        classifier = self.classifier_trainer.fit(layers, (rows, labels), epoch_count)

        reconstructions = jax.nn.sigmoid(self.forward(autoencoder, self.held_out.rows))
        predictions = self.forward(classifier, self.held_out.rows).argmax(1)
        return HeldOutErrors(
            squared_error=float(jnp.square(reconstructions - self.held_out.rows).sum(1).mean()),
            error_rate=float((predictions != self.held_out.labels).mean()),
        )


def prepare_jax(precision, epoch_divisor):
    recipe = JaxDefaultRecipe(precision, epoch_divisor)
    recipe.train_models(epoch_count=1)  # compiles every program before the timing starts
    return Case(recipe.train_models)


def compare_with_jax(variant_names):
    for name in variant_names:
        implementations = {
            "dbnpipe": Implementation(partial(prepare_dbnpipe, *VARIANTS[name])),
            "JAX": Implementation(partial(prepare_jax, *VARIANTS[name])),
        }
        measurements = measure_without_warmup(implementations, ROUND_COUNT)
        speedup = measurements["JAX"].seconds / measurements["dbnpipe"].seconds
        row = {"Precision": name, "Speedup": speedup}
        for library, (seconds, errors) in measurements.items():
            row[library] = (
                f"{seconds:.0f} s, squared error {errors.squared_error:.2f}, "
                f"error {errors.error_rate:.2%}"
            )
        yield row


def compare_precisions(precisions):
    """Train smaller models in each of `precisions`, for each of `SEEDS`."""
    mnist = load_images("mnist")
    train = mnist.select_rows(slice(SMALL_ROW_COUNT))
    held_out = mnist.select_rows(slice(-SMALL_ROW_COUNT, None))
    for precision in precisions:
        results = [
            create_training_case(train, held_out, SMALL_OVERRIDES, precision, seed).run()
            for seed in SEEDS
        ]
        yield {
            "Precision": precision,
            "Squared error": ", ".join(f"{errors.squared_error:.3f}" for errors in results),
            "Error rate": ", ".join(f"{errors.error_rate:.2%}" for errors in results),
        }


RESULT_TABLES = [
    ResultTable("speed", VARIANTS, compare_with_jax),
    ResultTable("quality", ["float32", "int16", "bfloat16"], compare_precisions),
]
