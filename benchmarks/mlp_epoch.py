"""One epoch of an `MLPWorkload` in each library. The quality is the held-out cross-entropy."""

from collections.abc import Callable
from itertools import chain, pairwise

import numpy as np
from scipy.special import expit, log_softmax, softmax
lazy import jax
lazy import jax.numpy as jnp
lazy import torch
lazy from scipy.linalg.blas import sgemm  # unlike NumPy's matmul, it can accumulate in place
lazy from sklearn.neural_network import MLPClassifier

from benchmarks.datasets import CLASS_COUNT
from benchmarks.harness import Case
lazy from dbnpipe import DBNClassifier

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8  # of AdamW


def create_initial_layers(workload):
    """Return the (weights, bias) of each layer, from the distribution that dbnpipe uses."""
    rng = np.random.default_rng(0)
    matrices = []
    for fan_in, fan_out in pairwise([workload.column_count, *workload.hidden_sizes]):
        std = np.sqrt(2 / fan_in) if workload.uses_defaults else 4 * np.sqrt(2 / (fan_in + fan_out))
        matrices.append(rng.normal(0, std, (fan_in, fan_out)).astype(np.float32))
    matrices.append(np.zeros((workload.hidden_sizes[-1], CLASS_COUNT), np.float32))
    return [(weights, np.zeros(weights.shape[1], np.float32)) for weights in matrices]


def evaluate_layers(layers, data, is_rectified=False):
    """Compute the mean cross-entropy on `data`, which is `LabeledRows`."""
    activations = data.rows
    for weights, bias in layers:
        logits = activations @ np.asarray(weights) + np.asarray(bias)
        activations = np.maximum(logits, 0) if is_rectified else expit(logits)
    return -log_softmax(logits, axis=1)[np.arange(len(logits)), data.labels].mean()


def create_estimator_case(model, train, held_out):
    """Time `model.fit` on `train`, and evaluate the mean cross-entropy on `held_out`."""

    def evaluate_model():
        probabilities = model.predict_proba(held_out.rows)
        return -np.log(probabilities[np.arange(len(probabilities)), held_out.labels]).mean()

    return Case(lambda: model.fit(train.rows, train.labels), evaluate_model)


def create_estimator(workload, precision="float32"):
    model = DBNClassifier(
        workload.hidden_sizes,
        init="random",
        batch_size=workload.batch_size,
        learning_rate=workload.learning_rate,
        n_iter=workload.epoch_count,
        random_state=0,
    )
    if workload.uses_defaults:
        return model
    return model.set_params(
        activation="sigmoid",
        optimizer="sgd",
        schedule="constant",
        precision=precision,
        preprocess={"scale": "none"},
    )


def prepare_dbnpipe(workload, precision="float32"):
    case = create_estimator_case(create_estimator(workload, precision), *workload.load_data())
    return case._replace(repetition_count=workload.epoch_count)


def prepare_sklearn(workload):
    model = MLPClassifier(
        workload.hidden_sizes,
        activation="relu" if workload.uses_defaults else "logistic",
        solver="adam" if workload.uses_defaults else "sgd",
        batch_size=workload.batch_size,
        learning_rate_init=workload.learning_rate,
        momentum=0,
        alpha=0,
        max_iter=1,
    )
    return create_estimator_case(model, *workload.load_data())


def prepare_torch(workload, precision="float32"):
    """A manual backward pass with in-place updates is faster than autograd and an optimizer."""
    if workload.uses_defaults:
        return prepare_torch_adamw(workload)
    train, held_out = workload.load_data()
    initial_layers = [
        (torch.from_numpy(weights), torch.from_numpy(bias))
        for weights, bias in create_initial_layers(workload)
    ]
    layers = [(weights.clone(), bias.clone()) for weights, bias in initial_layers]
    dtype = getattr(torch, precision)  # of the matmuls; the parameters stay in float32
    rows = torch.from_numpy(train.rows).to(dtype)
    targets = torch.eye(CLASS_COUNT)[train.labels]
    batch_size = workload.batch_size
    step_size = -workload.learning_rate / batch_size

    def take_step(batch, batch_targets):
        cast_layers = [(weights.to(dtype), bias.to(dtype)) for weights, bias in layers]
        activations = [batch]
        for weights, bias in cast_layers[:-1]:
            activations.append(torch.addmm(bias, activations[-1], weights).sigmoid_())
        weights, bias = cast_layers[-1]
        deltas = torch.addmm(bias, activations[-1], weights).softmax(1).sub_(batch_targets)
        for level in reversed(range(len(layers))):
            weights, bias = layers[level]
            inputs = activations[level]
            output_deltas = deltas
            if level > 0:
                cast_weights, _ = cast_layers[level]
                deltas = torch.ops.aten.sigmoid_backward(output_deltas @ cast_weights.T, inputs)
            if dtype == torch.float32:
                weights.addmm_(inputs.T, output_deltas, alpha=step_size)
            else:
                weights.add_(inputs.T @ output_deltas, alpha=step_size)
            bias.add_(output_deltas.sum(0), alpha=step_size)

    @torch.inference_mode()
    def run_epoch():
        for layer, initial_layer in zip(layers, initial_layers, strict=True):
            for tensor, initial_tensor in zip(layer, initial_layer, strict=True):
                tensor.copy_(initial_tensor)
        batches = zip(rows.split(batch_size), targets.split(batch_size), strict=True)
        for batch, batch_targets in batches:
            take_step(batch, batch_targets)

    return Case(run_epoch, lambda: evaluate_layers(layers, held_out))


def prepare_torch_adamw(workload):
    """A manual backward pass writes into the gradients of the fused optimizer."""
    train, held_out = workload.load_data()
    initial_layers = create_initial_layers(workload)
    layers = [tuple(map(torch.tensor, layer)) for layer in initial_layers]
    parameters = [tensor for layer in layers for tensor in layer]
    gradients, *moments = ([torch.zeros_like(tensor) for tensor in parameters] for _ in range(3))
    step_count = torch.zeros(())
    batches = torch.from_numpy(train.rows).split(workload.batch_size)
    target_batches = torch.eye(CLASS_COUNT)[train.labels].split(workload.batch_size)
    options = {"lr": workload.learning_rate, "beta1": BETA1, "beta2": BETA2, "eps": EPSILON}
    options |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}

    def take_step(batch, batch_targets):
        activations = [batch]
        for weights, bias in layers[:-1]:
            activations.append(torch.addmm(bias, activations[-1], weights).relu_())
        weights, bias = layers[-1]
        # AdamW does not depend on the scale of the gradients, so they are not averaged.
        deltas = torch.addmm(bias, activations[-1], weights).softmax(1).sub_(batch_targets)
        for level in reversed(range(len(layers))):
            inputs = activations[level]
            torch.mm(inputs.T, deltas, out=gradients[2 * level])
            torch.sum(deltas, 0, out=gradients[2 * level + 1])
            if level > 0:
                deltas = torch.ops.aten.threshold_backward(deltas @ layers[level][0].T, inputs, 0)
        step_counts = [step_count.add_(1)] * len(parameters)
        torch._fused_adamw_(parameters, gradients, *moments, [], step_counts, **options)

    @torch.inference_mode()
    def run_epoch():
        for tensor, array in zip(parameters, chain(*initial_layers), strict=True):
            tensor.copy_(torch.from_numpy(array))
        for tensor in chain([step_count], *moments):
            tensor.zero_()
        for batch, batch_targets in zip(batches, target_batches, strict=True):
            take_step(batch, batch_targets)

    return Case(run_epoch, lambda: evaluate_layers(layers, held_out, is_rectified=True))


def prepare_numpy(workload):
    """BLAS is column-major, so `sgemm` gets transposed views, which avoids copies."""
    if workload.uses_defaults:  # NumPy cannot fuse AdamW, which scikit-learn's time shows
        return None
    train, held_out = workload.load_data()
    initial_layers = create_initial_layers(workload)
    layers = [(weights.copy(), bias.copy()) for weights, bias in initial_layers]
    batches = train.rows.reshape(-1, workload.batch_size, workload.column_count)
    targets = np.eye(CLASS_COUNT, dtype=np.float32)[train.labels]
    target_batches = targets.reshape(-1, workload.batch_size, CLASS_COUNT)
    step_size = np.float32(-workload.learning_rate / workload.batch_size)

    def take_step(batch, batch_targets):
        activations = [batch]
        for weights, bias in layers[:-1]:  # sigmoid(z) = (tanh(z / 2) + 1) / 2
            half_logits = sgemm(0.5, weights.T, activations[-1].T).T
            half_logits += bias / 2
            activations.append(np.tanh(half_logits, out=half_logits) * 0.5 + 0.5)
        weights, bias = layers[-1]
        deltas = softmax(sgemm(1, weights.T, activations[-1].T).T + bias, axis=1) - batch_targets
        for level in reversed(range(len(layers))):
            weights, bias = layers[level]
            inputs = activations[level]
            output_deltas = deltas
            if level > 0:
                deltas = sgemm(1, weights.T, deltas.T, trans_a=True).T * (inputs - inputs * inputs)
            sgemm(
                step_size, output_deltas.T, inputs.T, 1, weights.T, trans_b=True, overwrite_c=True
            )
            bias += step_size * output_deltas.sum(0)

    def run_epoch():
        for layer, initial_layer in zip(layers, initial_layers, strict=True):
            for array, initial_array in zip(layer, initial_layer, strict=True):
                array[:] = initial_array
        for batch, batch_targets in zip(batches, target_batches, strict=True):
            take_step(batch, batch_targets)

    return Case(run_epoch, lambda: evaluate_layers(layers, held_out))


def prepare_jax(workload, precision="float32"):
    train, held_out = workload.load_data()

    def compute_loss(layers, batch, labels):
        activations = batch
        for weights, bias in layers:
            operands = (activations.astype(precision), weights.astype(precision))
            logits = jnp.dot(*operands, preferred_element_type=jnp.float32) + bias
            activations = jax.nn.relu(logits) if workload.uses_defaults else jax.nn.sigmoid(logits)
        return -jax.nn.log_softmax(logits)[jnp.arange(workload.batch_size), labels].mean()

    def apply_sgd(layers, gradients, _):
        return jax.tree.map(lambda x, g: x - workload.learning_rate * g, layers, gradients), ()

    def apply_adamw(layers, gradients, state):
        step_count, first, second = state
        first = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, first, gradients)
        second = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, second, gradients)
        rate = workload.learning_rate * jnp.sqrt(1 - BETA2**step_count) / (1 - BETA1**step_count)
        layers = jax.tree.map(
            lambda x, m, v: x - rate * m * jax.lax.rsqrt(v + EPSILON**2), layers, first, second
        )
        return layers, (step_count + 1, first, second)

    def take_step(carry, batch_and_labels):
        layers, state = carry
        gradients = jax.grad(compute_loss)(layers, *batch_and_labels)
        apply_update = apply_adamw if workload.uses_defaults else apply_sgd
        return apply_update(layers, gradients, state), None

    @jax.jit
    def run_steps(layers, batches_and_labels):
        zeros = jax.tree.map(jnp.zeros_like, layers)
        state = (1.0, zeros, zeros) if workload.uses_defaults else ()
        (final_layers, _), _ = jax.lax.scan(take_step, (layers, state), batches_and_labels)
        return final_layers

    initial_layers = jax.device_put(create_initial_layers(workload))
    batches = jax.device_put(train.rows.reshape(-1, workload.batch_size, workload.column_count))
    label_batches = jax.device_put(train.labels.reshape(-1, workload.batch_size))

    def run_epoch():
        return jax.block_until_ready(run_steps(initial_layers, (batches, label_batches)))

    return Case(run_epoch, lambda: evaluate_layers(run_epoch(), held_out, workload.uses_defaults))


PREPARE_BY_LIBRARY: dict[str, Callable] = {
    "dbnpipe": prepare_dbnpipe,
    "jax": prepare_jax,
    "torch": prepare_torch,
    "numpy": prepare_numpy,
    "sklearn": prepare_sklearn,
}
