"""The tutorial's three recurrent models in JAX, with each step compiled."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

KEY_COUNT = 88
ADADELTA_DECAY = 0.95
ADADELTA_EPSILON = 1e-6


def run_elman(parameters, inputs, activation):
    def take_step(state, projection):
        state = activation(projection + state @ parameters["recurrence"])
        return state, state

    projections = inputs @ parameters["inputs"] + parameters["bias"]
    return jax.lax.scan(take_step, jnp.zeros_like(projections[0]), projections)[1]


def run_lstm(parameters, inputs):
    def take_step(state, projection):
        outputs, cells = state
        gates = jnp.split(projection + outputs @ parameters["recurrence"], 4, axis=-1)
        cells = jax.nn.sigmoid(gates[1]) * cells + jax.nn.sigmoid(gates[0]) * jnp.tanh(gates[2])
        outputs = jax.nn.sigmoid(gates[3]) * jnp.tanh(cells)
        return (outputs, cells), outputs

    zeros = jnp.zeros((inputs.shape[1], len(parameters["recurrence"])))
    projections = inputs @ parameters["inputs"] + parameters["bias"]
    return jax.lax.scan(take_step, (zeros, zeros), projections)[1]


def read_out(parameters, outputs):
    return outputs @ parameters["readout"] + parameters["readout_bias"]


def run_chains(weights, frames, biases, key, sweep_count):
    def run_sweep(frames, uniforms):
        hidden = uniforms[:, KEY_COUNT:] < jax.nn.sigmoid(frames @ weights + biases[:, KEY_COUNT:])
        means = jax.nn.sigmoid(jnp.float32(hidden) @ weights.T + biases[:, :KEY_COUNT])
        return jnp.float32(uniforms[:, :KEY_COUNT] < means), None

    return jax.lax.scan(run_sweep, frames, jax.random.uniform(key, (sweep_count, *biases.shape)))[0]


def compute_free_energies(weights, frames, biases):
    hidden_terms = jax.nn.softplus(frames @ weights + biases[:, KEY_COUNT:])
    return -(frames * biases[:, :KEY_COUNT]).sum(1) - hidden_terms.sum(1)


class Trainer:
    """The same interface as PyTorch's trainer."""

    def __init__(self, task, settings, row_count, class_count):
        self.task = task
        self.settings = settings
        size = settings.layers[0]
        gate_width = 4 * size if settings.cell == "lstm" else size
        if task == "frames":
            input_count = KEY_COUNT
            class_count = KEY_COUNT + settings.n_components
            shapes = {"weights": (KEY_COUNT, settings.n_components)}
        else:
            input_count = settings.window * settings.embedding_size
            shapes = {"embeddings": (row_count, settings.embedding_size)}
        shapes |= {"inputs": (input_count, gate_width), "recurrence": (size, gate_width)}
        shapes |= {"bias": gate_width, "readout": (size, class_count), "readout_bias": class_count}
        generator = np.random.default_rng(0)
        parameters = {
            name: jnp.float32(generator.normal(0, 0.05, shape)) for name, shape in shapes.items()
        }
        moment_count = 2 if settings.optimizer == "adadelta" else 0
        moments = [jax.tree.map(jnp.zeros_like, parameters) for _ in range(moment_count)]
        self.state = (parameters, moments, jax.random.key(0))

    def compute_logits(self, parameters, inputs, mask, key=None):
        embeddings = parameters["embeddings"][inputs].reshape(*mask.shape, -1)
        if self.task == "tags":
            return read_out(parameters, run_elman(parameters, embeddings, jax.nn.sigmoid))
        means = (run_lstm(parameters, embeddings) * mask[..., None]).sum(0) / mask.sum(0)[:, None]
        if key is not None:
            means *= 2 * jax.random.bernoulli(key, 0.5, means.shape)
        return read_out(parameters, means)

    def compute_loss(self, parameters, batch, key):
        inputs, targets, mask = batch
        if self.task != "frames":
            log_probabilities = jax.nn.log_softmax(
                self.compute_logits(parameters, inputs, mask, key)
            )
            losses = -jnp.take_along_axis(log_probabilities, targets[..., None], -1)[..., 0]
            return losses.mean() if self.task == "classes" else (losses * mask).sum() / mask.sum()
        contexts = jnp.pad(run_elman(parameters, inputs, jnp.tanh)[:-1], [(1, 0), (0, 0), (0, 0)])
        biases = read_out(parameters, contexts).reshape(mask.size, -1)
        frames = inputs.reshape(mask.size, -1)
        weights = parameters["weights"]
        constants = jax.lax.stop_gradient((weights, frames, biases))
        chains = run_chains(*constants, key, self.settings.k)
        gaps = compute_free_energies(weights, frames, biases)
        gaps -= compute_free_energies(weights, chains, biases)
        return gaps @ mask.ravel() / mask.sum()

    @partial(jax.jit, static_argnums=0, donate_argnums=1)
    def take_step(self, state, batch):
        parameters, moments, key = state
        key, step_key = jax.random.split(key)
        directions = jax.grad(self.compute_loss)(parameters, batch, step_key)
        learning_rate = 1 if moments else self.settings.learning_rate
        for name in parameters:
            if moments:
                squares, steps = moments
                squares[name] += (1 - ADADELTA_DECAY) * (directions[name] ** 2 - squares[name])
                ratios = (steps[name] + ADADELTA_EPSILON) / (squares[name] + ADADELTA_EPSILON)
                directions[name] *= jnp.sqrt(ratios)
                steps[name] += (1 - ADADELTA_DECAY) * (directions[name] ** 2 - steps[name])
            parameters[name] -= learning_rate * directions[name]
        if self.task == "tags":
            norms = jnp.linalg.norm(parameters["embeddings"], axis=1, keepdims=True)
            parameters["embeddings"] /= norms
        return parameters, moments, key

    def run_epoch(self, batches):
        for batch in batches:
            self.state = self.take_step(self.state, batch)
        jax.block_until_ready(self.state)

    @partial(jax.jit, static_argnums=0)
    def predict_batch(self, parameters, inputs, mask):
        return self.compute_logits(parameters, inputs, mask).argmax(-1)

    def predict_batches(self, batches):
        results = [self.predict_batch(self.state[0], inputs, mask) for inputs, _, mask in batches]
        return jax.block_until_ready(results)

    @partial(jax.jit, static_argnums=(0, 2, 3, 4))
    def generate_frames(self, parameters, piece_count, frame_count, sweep_count):
        def sample_frame(state, key):
            silence = jnp.zeros((piece_count, KEY_COUNT))
            biases = read_out(parameters, state)
            frames = run_chains(parameters["weights"], silence, biases, key, sweep_count)
            projections = frames @ parameters["inputs"] + parameters["bias"]
            return jnp.tanh(projections + state @ parameters["recurrence"]), frames

        state = jnp.zeros((piece_count, len(parameters["recurrence"])))
        return jax.lax.scan(sample_frame, state, jax.random.split(jax.random.key(0), frame_count))[
            1
        ]

    def sample_pieces(self, *arguments):
        return self.generate_frames(self.state[0], *arguments).block_until_ready()
