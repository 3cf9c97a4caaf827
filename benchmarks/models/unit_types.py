"""Training, sampling and AIS of RBMs with each type of unit, against JAX and PyTorch."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from benchmarks.comparison import Comparison, format_count
from benchmarks.datasets import load_binarized_mnist, load_images
from benchmarks.harness import Case
from benchmarks.tensor_libraries import CATEGORY_COUNT, compute_means, create_ops, sample_units
lazy from dbnpipe import RBM
lazy from dbnpipe.backend.rng import CounterRNG
lazy from dbnpipe.boltzmann.annealing import make_beta_schedule, run_forward_ais

HIDDEN_SIZE = 500
ROW_COUNT = 10_000
BATCH_SIZE = 100
LEARNING_RATE = 0.001
SWEEP_COUNT = 200  # for sampling and for AIS


class UnitKinds(NamedTuple):
    """The `visible` and `hidden` settings of an RBM."""

    visible: str
    hidden: str


class RBMParameters(NamedTuple):
    """An RBM's parameters, as JAX or PyTorch tensors."""

    weights: Any  # (visible_size, hidden_size)
    visible_bias: Any
    hidden_bias: Any
    base_bias: Any  # the visible bias at inverse temperature 0


BERNOULLI = UnitKinds("bernoulli", "bernoulli")
LEARNED_VARIANCE = UnitKinds("gaussian", "bernoulli")
UNIT_KINDS = {
    "Bernoulli": BERNOULLI,
    "spin": UnitKinds("spin", "spin"),
    "Gaussian, learned variance": LEARNED_VARIANCE,
    "rectified": UnitKinds("gaussian", "rectified"),
    "categorical": UnitKinds("categorical", "categorical"),
}


def load_rows(visible_kind):
    """Load data that suits `visible_kind`, in the form that the estimator accepts."""
    if visible_kind == "gaussian":
        rows = load_images("mnist").rows[:ROW_COUNT]
        return (rows - rows.mean(axis=0)) / np.maximum(rows.std(axis=0), 0.1)
    rows = load_binarized_mnist()[:ROW_COUNT]
    if visible_kind == "spin":
        return 2 * rows - 1
    if visible_kind == "categorical":  # 196 variables, each the clipped sum of 4 adjacent pixels
        categories = rows.reshape(ROW_COUNT, -1, 4).sum(axis=2).clip(max=CATEGORY_COUNT - 1)
        categories[:CATEGORY_COUNT] = np.arange(CATEGORY_COUNT)[:, None]  # every category occurs
        return categories
    return rows


def encode_one_hot(categories):
    """Encode categorical variables in the unit order of `compute_means`."""
    indicators = [categories == category for category in range(CATEGORY_COUNT)]
    return np.hstack(indicators).astype(np.float32)


def create_rbm(kinds, **settings):
    return RBM(
        HIDDEN_SIZE,
        visible=kinds.visible,
        hidden=kinds.hidden,
        method="cd",
        centering=False,
        batch_size=BATCH_SIZE,
        preprocess={"scale": "none"},
        random_state=0,
        **settings,
    )


@cache
def train_rbm(kinds):
    return create_rbm(kinds, n_iter=5).fit(load_rows(kinds.visible))


def get_baseline_unit_order(kind, unit_count):
    """Return the indices that put dbnpipe's units in the order of `compute_means`."""
    indices = np.arange(unit_count)
    if kind == "categorical":
        return indices.reshape(-1, CATEGORY_COUNT).T.ravel()
    return indices


def export_parameters(ops, model):
    """Copy the parameters of a fitted `RBM` for a baseline."""
    machine = model.machine_
    visible_units, hidden_units = machine.layers
    visible_order = get_baseline_unit_order(model.visible, len(visible_units))
    hidden_order = get_baseline_unit_order(model.hidden, len(hidden_units))
    weights = machine.couplings[0].to_numpy()
    base_bias = visible_units.invert_activation(machine.visible_means)
    return RBMParameters(
        weights=ops.from_numpy(weights[visible_order][:, hidden_order]),
        visible_bias=ops.from_numpy(visible_units.bias[visible_order]),
        hidden_bias=ops.from_numpy(hidden_units.bias[hidden_order]),
        base_bias=ops.from_numpy(base_bias[visible_order]),
    )


def prepare_epoch(library, kinds, precision="float32"):
    """Prepare an epoch of CD-1. `precision` applies to dbnpipe only."""
    rows = load_rows(kinds.visible)
    if library == "dbnpipe":
        model = create_rbm(
            kinds, n_iter=1, learning_rate=LEARNING_RATE, schedule="constant", precision=precision
        )
        return Case(lambda: model.fit(rows))

    ops = create_ops(library)
    learns_variance = kinds == LEARNED_VARIANCE

    def take_step(state, batch, keys):
        weights, visible_bias, hidden_bias, log_stds = state
        if learns_variance:
            batch = batch * ops.exp(-log_stds)
        logits = batch @ weights + hidden_bias
        positive_means, hidden_samples = sample_units(ops, kinds.hidden, logits, keys[0])
        logits = hidden_samples @ weights.T + visible_bias
        _, visible_samples = sample_units(ops, kinds.visible, logits, keys[1])
        negative_means = compute_means(ops, kinds.hidden, visible_samples @ weights + hidden_bias)
        if learns_variance:
            residuals = positive_means @ weights.T + visible_bias - batch
            log_stds = log_stds - LEARNING_RATE * (1 + batch * residuals).mean(0)
        hidden = ops.vstack([positive_means, -negative_means]) * (LEARNING_RATE / BATCH_SIZE)
        weights = ops.add_matmul(weights, ops.vstack([batch, visible_samples]).T, hidden)
        visible_bias = visible_bias + LEARNING_RATE * (batch - visible_samples).mean(0)
        return [weights, visible_bias, hidden_bias + hidden.sum(0), log_stds]

    untrained_model = create_rbm(kinds, n_iter=0).fit(rows)
    weights, visible_bias, hidden_bias, _ = export_parameters(ops, untrained_model)
    log_stds = ops.from_numpy(np.zeros(len(visible_bias), np.float32))
    states = encode_one_hot(rows) if kinds.visible == "categorical" else rows
    batches = ops.from_numpy(states.reshape(-1, BATCH_SIZE, len(visible_bias)))
    return Case(ops.create_loop(take_step, [weights, visible_bias, hidden_bias, log_stds], batches))


def prepare_sampling(library, kinds, chain_count):
    """Prepare annealed Gibbs sampling. The last quarter of the sweeps is at beta = 1."""
    model = train_rbm(kinds)
    if library == "dbnpipe":
        return Case(lambda: model.sample(chain_count, n_sweeps=SWEEP_COUNT))

    ops = create_ops(library)
    weights, visible_bias, hidden_bias, base_bias = export_parameters(ops, model)
    transposed_weights = ops.from_numpy(np.asarray(weights).T)

    def run_sweep(state, beta, keys):
        _, hidden = state
        logits = (beta * hidden) @ transposed_weights
        logits = logits + (base_bias + beta * (visible_bias - base_bias))
        _, visible = sample_units(ops, kinds.visible, logits, keys[0])
        logits = beta * (visible @ weights + hidden_bias)
        _, hidden = sample_units(ops, kinds.hidden, logits, keys[1])
        return [visible, hidden]

    rising_betas = 1 - np.linspace(1, 0, SWEEP_COUNT * 3 // 4) ** 2
    betas = np.pad(rising_betas, (0, SWEEP_COUNT // 4), "edge").astype(np.float32)
    initial_state = [
        ops.from_numpy(np.zeros((chain_count, size), np.float32)) for size in weights.shape
    ]
    return Case(ops.create_loop(run_sweep, initial_state, ops.from_numpy(betas)))


def prepare_ais(library, run_count):
    """Prepare forward AIS of a Bernoulli RBM. The quality is the estimate of log Z."""
    model = train_rbm(BERNOULLI)
    if library == "dbnpipe":

        def estimate_log_z():
            return run_forward_ais(model.machine_, run_count, SWEEP_COUNT, CounterRNG(0)).value

        return Case(estimate_log_z, estimate_log_z)

    ops = create_ops(library)
    weights, visible_bias, hidden_bias, base_bias = export_parameters(ops, model)
    transposed_weights = ops.from_numpy(np.asarray(weights).T)

    def run_sweep(state, beta_pair, keys):
        visible, log_weights = state
        previous_beta, beta = beta_pair
        logits = visible @ weights + hidden_bias
        hidden_terms = (ops.softplus(beta * logits) - ops.softplus(previous_beta * logits)).sum(1)
        visible_terms = (beta - previous_beta) * (visible @ (visible_bias - base_bias))
        _, hidden = sample_units(ops, "bernoulli", beta * logits, keys[0])
        logits = (beta * hidden) @ transposed_weights
        logits = logits + (base_bias + beta * (visible_bias - base_bias))
        _, visible = sample_units(ops, "bernoulli", logits, keys[1])
        return [visible, log_weights + hidden_terms + visible_terms]

    base_logits = np.asarray(base_bias)
    base_log_z = np.logaddexp(0, base_logits).sum() + HIDDEN_SIZE * math.log(2)
    uniforms = np.random.default_rng(0).random((run_count, len(base_logits)))
    initial_state = [
        ops.from_numpy((uniforms < expit(base_logits)).astype(np.float32)),
        ops.from_numpy(np.zeros(run_count, np.float32)),
    ]
    betas = make_beta_schedule(SWEEP_COUNT).astype(np.float32)
    beta_pairs = ops.from_numpy(np.column_stack([betas[:-1], betas[1:]]))
    run_ais = ops.create_loop(run_sweep, initial_state, beta_pairs)

    def evaluate_log_z():
        _, log_weights = run_ais()
        return base_log_z + logsumexp(np.asarray(log_weights), b=1 / run_count)

    return Case(run_ais, evaluate_log_z)


TRAINING_COMPARISONS = {
    name: Comparison(partial(prepare_epoch, kinds=kinds)) for name, kinds in UNIT_KINDS.items()
} | {
    f"{name}, in bfloat16": Comparison(partial(prepare_epoch, kinds=kinds, precision="bfloat16"))
    for name, kinds in UNIT_KINDS.items()
    if kinds.visible in ("gaussian", "categorical")
}
SAMPLING_COMPARISONS = {
    **{
        f"100 samples, {name}": Comparison(partial(prepare_sampling, kinds=kinds, chain_count=100))
        for name, kinds in UNIT_KINDS.items()
    },
    **{
        f"{format_count(count, 'sample')}, Bernoulli": Comparison(
            partial(prepare_sampling, kinds=BERNOULLI, chain_count=count)
        )
        for count in (1, 2000)
    },
    **{
        f"AIS, {count:,} runs": Comparison(partial(prepare_ais, run_count=count))
        for count in (10, 100, 1000)
    },
}
