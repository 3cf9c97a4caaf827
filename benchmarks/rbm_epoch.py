"""One epoch of an `RBMWorkload` in each library. The quality is the held-out squared error."""

import numpy as np
from scipy.special import expit, logit
lazy import jax
lazy import jax.numpy as jnp
lazy import torch
lazy from scipy.linalg.blas import sgemm  # unlike NumPy's matmul, it can accumulate in place
lazy from sklearn.neural_network import BernoulliRBM

from benchmarks.harness import Case
lazy from dbnpipe import RBM


def create_initial_state(workload, rows):
    """Return the weights, both biases and the hidden chains, initialized as dbnpipe does."""
    shape = (workload.column_count, workload.hidden_size)
    gain = 2 if workload.is_gaussian else 4
    std = 0.1 * gain / (shape[0] ** 0.5 + shape[1] ** 0.5)
    weights = np.random.default_rng(0).normal(0, std, shape)
    means = rows.mean(axis=0)
    base_bias = means if workload.is_gaussian else logit(means.clip(0.001, 0.999))
    visible_bias = base_bias - weights.sum(axis=1) / 2
    hidden_bias = -(means * weights.T).sum(axis=1)
    hidden_samples = np.zeros((workload.batch_size, workload.hidden_size))
    state = (weights, visible_bias, hidden_bias, hidden_samples)
    return [array.astype(np.float32) for array in state]


def compute_reconstruction_error(rows, weights, visible_bias, hidden_bias):
    """Compute the mean squared error per row of the mean-field reconstruction."""
    weights = np.asarray(weights)
    hidden_means = expit(rows @ weights + np.asarray(hidden_bias))
    reconstructions = hidden_means @ weights.T + np.asarray(visible_bias)
    if rows.min() >= 0:  # Bernoulli visible units
        reconstructions = expit(reconstructions)
    return np.square(reconstructions - rows).sum(axis=1).mean()


def evaluate_state(state, rows):
    weights, visible_bias, hidden_bias, _ = state
    return compute_reconstruction_error(rows, weights, visible_bias, hidden_bias)


def create_estimator_case(model, workload):
    train, held_out = workload.load_data()

    def evaluate_model():
        return compute_reconstruction_error(
            held_out.rows, model.components_.T, model.intercept_visible_, model.intercept_hidden_
        )

    return Case(lambda: model.fit(train.rows), evaluate_model)


def create_estimator(workload):
    model = RBM(
        workload.hidden_size,
        method="pcd" if workload.is_persistent else "cd",
        k=workload.k,
        n_chains=None,  # as many as the baselines advance
        batch_size=workload.batch_size,
        learning_rate=workload.learning_rate,
        n_iter=workload.epoch_count,
        random_state=0,
    )
    if workload.uses_defaults:
        return model
    return model.set_params(
        schedule="constant",
        variance="fixed",
        centering=False,
        precision="float32",
        preprocess={"scale": "none"},
    )


def prepare_dbnpipe(workload):
    case = create_estimator_case(create_estimator(workload), workload)
    return case._replace(repetition_count=workload.epoch_count)


def prepare_sklearn(workload):
    # BernoulliRBM has only PCD-1. It also stands in for CD-1, which has the same cost.
    if workload.k > 1 or workload.is_gaussian:
        return None
    model = BernoulliRBM(
        workload.hidden_size,
        batch_size=workload.batch_size,
        learning_rate=workload.learning_rate,
        n_iter=1,
        random_state=0,
    )
    return create_estimator_case(model, workload)


def apply_sigmoid_in_place(logits):
    """Use tanh, which NumPy vectorizes."""
    logits *= 0.5
    np.tanh(logits, out=logits)
    logits *= 0.5
    logits += 0.5
    return logits


def prepare_numpy(workload):
    """BLAS is column-major, so `sgemm` gets transposed views, which avoids copies."""
    train, held_out = workload.load_data()
    rng = np.random.default_rng(0)
    initial_state = create_initial_state(workload, train.rows)
    state = [array.copy() for array in initial_state]
    step_size = np.float32(workload.learning_rate / workload.batch_size)

    def sample_bernoulli(probabilities):
        uniforms = rng.random(probabilities.shape, np.float32)
        return np.less(uniforms, probabilities, out=np.empty_like(probabilities))

    def run_epoch():
        for array, initial_array in zip(state, initial_state, strict=True):
            array[:] = initial_array
        weights, visible_bias, hidden_bias, hidden_samples = state
        for batch in train.rows.reshape(-1, workload.batch_size, workload.column_count):
            positive_means = apply_sigmoid_in_place(sgemm(1, weights.T, batch.T).T + hidden_bias)
            if not workload.is_persistent:
                hidden_samples = sample_bernoulli(positive_means)
            for sweep in range(1, workload.k + 1):
                logits = sgemm(1, weights.T, hidden_samples.T, trans_a=True).T + visible_bias
                if workload.is_gaussian:
                    visible_samples = logits + rng.standard_normal(batch.shape, np.float32)
                else:
                    visible_samples = sample_bernoulli(apply_sigmoid_in_place(logits))
                logits = sgemm(1, weights.T, visible_samples.T).T + hidden_bias
                negative_means = apply_sigmoid_in_place(logits)
                if workload.is_persistent or sweep < workload.k:
                    hidden_samples = sample_bernoulli(negative_means)
            # Stacking both phases makes the weight update a single matmul.
            visible = np.vstack([batch, visible_samples])
            hidden = np.vstack([positive_means, -negative_means])
            sgemm(step_size, hidden.T, visible.T, 1, weights.T, trans_b=True, overwrite_c=True)
            visible_bias += step_size * (batch - visible_samples).sum(0)
            hidden_bias += step_size * hidden.sum(0)

    return Case(run_epoch, lambda: evaluate_state(state, held_out.rows))


def prepare_torch(workload):
    train, held_out = workload.load_data()
    initial_state = [torch.from_numpy(a) for a in create_initial_state(workload, train.rows)]
    state = [tensor.clone() for tensor in initial_state]
    step_size = workload.learning_rate / workload.batch_size

    def sample_bernoulli(probabilities):
        return torch.rand_like(probabilities).lt_(probabilities)

    @torch.inference_mode()
    def run_epoch():
        for tensor, initial_tensor in zip(state, initial_state, strict=True):
            tensor.copy_(initial_tensor)
        weights, visible_bias, hidden_bias, hidden_samples = state
        for batch in torch.from_numpy(train.rows).split(workload.batch_size):
            positive_means = torch.addmm(hidden_bias, batch, weights).sigmoid_()
            if not workload.is_persistent:
                hidden_samples = sample_bernoulli(positive_means)
            for sweep in range(1, workload.k + 1):
                logits = torch.addmm(visible_bias, hidden_samples, weights.T)
                if workload.is_gaussian:
                    visible_samples = logits + torch.randn_like(batch)
                else:
                    visible_samples = sample_bernoulli(logits.sigmoid_())
                negative_means = torch.addmm(hidden_bias, visible_samples, weights).sigmoid_()
                if workload.is_persistent or sweep < workload.k:
                    hidden_samples = sample_bernoulli(negative_means)
            hidden = torch.cat([positive_means, -negative_means])
            weights.addmm_(torch.cat([batch, visible_samples]).T, hidden, alpha=step_size)
            visible_bias.add_((batch - visible_samples).sum(0), alpha=step_size)
            hidden_bias.add_(hidden.sum(0), alpha=step_size)

    return Case(run_epoch, lambda: evaluate_state(state, held_out.rows))


def prepare_jax(workload):
    train, held_out = workload.load_data()
    step_size = workload.learning_rate / workload.batch_size

    def sample_bernoulli(key, probabilities):
        return (jax.random.uniform(key, probabilities.shape) < probabilities).astype(jnp.float32)

    def take_step(state, batch_and_key):
        weights, visible_bias, hidden_bias, persistent_samples = state
        batch, key = batch_and_key
        positive_means = jax.nn.sigmoid(batch @ weights + hidden_bias)

        def run_sweep(chains, sweep_keys):
            hidden_samples, _, _ = chains
            logits = hidden_samples @ weights.T + visible_bias
            if workload.is_gaussian:
                visible_samples = logits + jax.random.normal(sweep_keys[0], batch.shape)
            else:
                visible_samples = sample_bernoulli(sweep_keys[0], jax.nn.sigmoid(logits))
            hidden_means = jax.nn.sigmoid(visible_samples @ weights + hidden_bias)
            hidden_samples = sample_bernoulli(sweep_keys[1], hidden_means)
            return (hidden_samples, visible_samples, hidden_means), None

        keys = jax.random.split(key, (workload.k + 1, 2))
        hidden_samples = persistent_samples
        if not workload.is_persistent:
            hidden_samples = sample_bernoulli(keys[0, 0], positive_means)
        chains, _ = jax.lax.scan(run_sweep, (hidden_samples, batch, positive_means), keys[1:])
        hidden_samples, visible_samples, negative_means = chains
        if workload.is_persistent:
            persistent_samples = hidden_samples
        hidden = jnp.vstack([step_size * positive_means, -step_size * negative_means])
        weights += jnp.vstack([batch, visible_samples]).T @ hidden
        visible_bias += step_size * (batch - visible_samples).sum(0)
        hidden_bias += hidden.sum(0)
        return (weights, visible_bias, hidden_bias, persistent_samples), None

    @jax.jit
    def run_steps(state, batches_and_keys):
        final_state, _ = jax.lax.scan(take_step, state, batches_and_keys)
        return final_state

    batches = jax.device_put(train.rows.reshape(-1, workload.batch_size, workload.column_count))
    step_keys = jax.random.split(jax.random.key(0), len(batches))
    initial_state = tuple(jax.device_put(create_initial_state(workload, train.rows)))

    def run_epoch():
        return jax.block_until_ready(run_steps(initial_state, (batches, step_keys)))

    return Case(run_epoch, lambda: evaluate_state(run_epoch(), held_out.rows))


PREPARE_BY_LIBRARY = {
    "dbnpipe": prepare_dbnpipe,
    "jax": prepare_jax,
    "torch": prepare_torch,
    "numpy": prepare_numpy,
    "sklearn": prepare_sklearn,
}
