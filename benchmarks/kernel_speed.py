"""The functions of `dbnpipe.kernels`: Gibbs sampling, a training loop, sigmoid and softplus."""

from functools import partial

import numpy as np
import scipy.special
lazy import jax
lazy import torch

from benchmarks import rbm_epoch
from benchmarks.comparison import Comparison, format_count
from benchmarks.datasets import load_images
from benchmarks.harness import Case
from benchmarks.workloads import RBMWorkload
lazy from dbnpipe import RBM, kernels

GIBBS_SWEEP_COUNT = 15
GIBBS_CHAIN_COUNTS = (1, 100, 10_000)
CD_WORKLOAD = RBMWorkload(hidden_size=500, batch_size=20, row_count=10_000)
ELEMENTWISE_SIZES = (10**2, 10**4, 10**6, 10**8)


def create_dbnpipe_sampler(initial_visible, weights, visible_bias, hidden_bias):
    return lambda: kernels.gibbs(
        initial_visible, weights, visible_bias, hidden_bias, steps=GIBBS_SWEEP_COUNT, seed=0
    )


def create_numpy_sampler(initial_visible, weights, visible_bias, hidden_bias):
    rng = np.random.default_rng(0)

    def sample_bernoulli(logits):  # u < sigmoid(z) is equivalent to 2u - 1 < tanh(z / 2)
        return np.float32(rng.random(logits.shape, np.float32) * 2 - 1 < np.tanh(logits / 2))

    def run_chains():
        visible = initial_visible
        for _ in range(GIBBS_SWEEP_COUNT):
            hidden = sample_bernoulli(visible @ weights + hidden_bias)
            visible = sample_bernoulli(hidden @ weights.T + visible_bias)
        return visible

    return run_chains


def create_torch_sampler(*arrays):
    initial_visible, weights, visible_bias, hidden_bias = map(torch.from_numpy, arrays)

    def sample_bernoulli(logits):
        return torch.rand_like(logits).lt_(logits.sigmoid_())

    def run_chains():
        visible = initial_visible
        for _ in range(GIBBS_SWEEP_COUNT):
            hidden = sample_bernoulli(torch.addmm(hidden_bias, visible, weights))
            visible = sample_bernoulli(torch.addmm(visible_bias, hidden, weights.T))
        return visible

    return run_chains


def create_jax_sampler(*arrays):
    def sample_bernoulli(key, logits):
        return jax.random.bernoulli(key, jax.nn.sigmoid(logits)).astype("float32")

    @jax.jit
    def run_chains(initial_visible, weights, visible_bias, hidden_bias, key):
        def run_sweep(visible, keys):
            hidden = sample_bernoulli(keys[0], visible @ weights + hidden_bias)
            return sample_bernoulli(keys[1], hidden @ weights.T + visible_bias), None

        keys = jax.random.split(key, (GIBBS_SWEEP_COUNT, 2))
        final_visible, _ = jax.lax.scan(run_sweep, initial_visible, keys)
        return final_visible

    arguments = (*jax.device_put(arrays), jax.random.key(0))
    return lambda: run_chains(*arguments).block_until_ready()


def prepare_gibbs(library, chain_count):
    """Prepare Gibbs sweeps of a 784-500 RBM. The quality is the mean of the visible samples.

    The RBM is trained on MNIST, so that the sparsity of its samples is realistic.
    """
    rows = load_images("mnist").rows[:10_000]
    rbm = RBM(500, batch_size=20, n_iter=2, random_state=0).fit(rows)
    initial_visible = (rows[:chain_count] > 0.5).astype(np.float32)
    weights = np.ascontiguousarray(rbm.components_.T)
    arrays = (initial_visible, weights, rbm.intercept_visible_, rbm.intercept_hidden_)
    match library:
        case "dbnpipe":
            run_chains = create_dbnpipe_sampler(*arrays)
        case "numpy":
            run_chains = create_numpy_sampler(*arrays)
        case "torch":
            run_chains = create_torch_sampler(*arrays)
        case "jax":
            run_chains = create_jax_sampler(*arrays)
    return Case(run_chains, lambda: np.asarray(run_chains()).mean())


def run_step_from_primitives(batch, weights, visible_bias, hidden_bias, learning_rate, seed):
    """Take a CD-1 step as docs/kernels.md does, without reusing buffers through `out`."""
    positive_means, h = kernels.propagate_up(batch, weights, hidden_bias, sample=True, seed=seed)
    _, v = kernels.propagate_down(h, weights, visible_bias, sample=True, seed=seed)
    negative_means = kernels.propagate_up(v, weights, hidden_bias)
    kernels.update_weights(
        weights,
        batch,
        positive_means,
        learning_rate,
        negative=(v, negative_means),
        visible_bias=visible_bias,
        hidden_bias=hidden_bias,
    )


def prepare_cd_loop(library, uses_whole_step):
    """Prepare an epoch of CD-1 on MNIST. The quality is the held-out squared error."""
    if library == "numpy":
        return rbm_epoch.prepare_numpy(CD_WORKLOAD)
    run_step = kernels.run_cd_step if uses_whole_step else run_step_from_primitives
    train, held_out = CD_WORKLOAD.load_data()
    rng = np.random.default_rng(0)
    initial_weights, *initial_biases, _ = rbm_epoch.create_initial_state(CD_WORKLOAD, train.rows)
    weights = kernels.PackedWeights(initial_weights)
    biases = [bias.copy() for bias in initial_biases]

    def run_epoch():
        weights.assign(initial_weights)
        for bias, initial_bias in zip(biases, initial_biases, strict=True):
            bias[:] = initial_bias
        for batch in train.rows.reshape(-1, CD_WORKLOAD.batch_size, CD_WORKLOAD.column_count):
            run_step(batch, weights, *biases, CD_WORKLOAD.learning_rate, seed=rng)

    return Case(
        run_epoch, partial(rbm_epoch.compute_reconstruction_error, held_out.rows, weights, *biases)
    )


def compute_numpy_sigmoid(x):
    """Compute (tanh(x / 2) + 1) / 2 with one allocation."""
    out = np.multiply(x, 0.5)
    np.tanh(out, out=out)
    np.add(out, 1, out=out)
    return np.multiply(out, 0.5, out=out)


def compute_numpy_softplus(x):
    """Compute log(1 + exp(x)) with one allocation, and without a guard against overflow."""
    out = np.exp(x)
    return np.log1p(out, out=out)


def prepare_elementwise(library, function_name, size):
    x = np.random.default_rng(0).standard_normal(size, np.float32) * 4
    match library:
        case "dbnpipe":
            functions = {"sigmoid": kernels.sigmoid, "softplus": kernels.softplus}
        case "scipy":
            functions = {"sigmoid": scipy.special.expit, "softplus": scipy.special.softplus}
        case "numpy":
            functions = {"sigmoid": compute_numpy_sigmoid, "softplus": compute_numpy_softplus}
        case "torch":
            functions = {"sigmoid": torch.sigmoid, "softplus": torch.nn.functional.softplus}
            x = torch.from_numpy(x)
    function = functions[function_name]
    return Case(lambda: function(x))


COMPARISONS = {
    **{
        f"Gibbs sampling, {format_count(count, 'chain')}": Comparison(
            partial(prepare_gibbs, chain_count=count), ("jax", "torch", "numpy")
        )
        for count in GIBBS_CHAIN_COUNTS
    },
    "CD loop over the primitives": Comparison(
        partial(prepare_cd_loop, uses_whole_step=False), ("numpy",)
    ),
    "CD loop over `run_cd_step`": Comparison(
        partial(prepare_cd_loop, uses_whole_step=True), ("numpy",)
    ),
    **{
        f"{name}, {size:,} values": Comparison(
            partial(prepare_elementwise, function_name=name, size=size), ("scipy", "numpy", "torch")
        )
        for name in ("sigmoid", "softplus")
        for size in ELEMENTWISE_SIZES
    },
}
