"""The GPU workloads in JAX and PyTorch. Each function returns a `Case`."""

import numpy as np
from scipy.special import logsumexp

from benchmarks import mlp_epoch, rbm_epoch
from benchmarks.datasets import CLASS_COUNT
from benchmarks.harness import Case


def create_sweep(ops):
    """Return a Gibbs sweep on the chains (hidden samples, visible samples, hidden means)."""

    def run_sweep(chains, parameters, keys):
        weights, visible_bias, hidden_bias = parameters
        logits = ops.compute_affine(visible_bias, chains[0], weights.T)
        visible = ops.sample_bernoulli(keys[0], ops.sigmoid(logits))
        means = ops.sigmoid(ops.compute_affine(hidden_bias, visible, weights))
        return ops.sample_bernoulli(keys[1], means), visible, ops.to_operand(means)

    return run_sweep


def split_batches(ops, rows, batch_size):
    return ops.to_operand(ops.from_numpy(rows.reshape(-1, batch_size, rows.shape[1])))


def prepare_rbm(workload, ops):
    train, held_out = workload.load_data()
    step_size = workload.learning_rate / workload.batch_size
    run_sweep = create_sweep(ops)

    def run_positive_phase(state, batch):
        weights = ops.to_operand(state[0])
        return weights, ops.sigmoid(ops.compute_affine(state[2], batch, weights))

    def update_parameters(state, batch, positive_means, chains):
        weights, visible_bias, hidden_bias, persistent_samples = state
        hidden_samples, visible_samples, negative_means = chains
        hidden = ops.vstack([ops.to_operand(positive_means), -negative_means])
        return [
            ops.add_product(weights, ops.vstack([batch, visible_samples]).T, hidden, step_size),
            ops.add_scaled(visible_bias, ops.sum_rows(batch - visible_samples), step_size),
            ops.add_scaled(hidden_bias, ops.sum_rows(hidden), step_size),
            hidden_samples if workload.is_persistent else persistent_samples,
        ]

    has_inner_loop = workload.k > 1
    if has_inner_loop:
        run_positive_phase = ops.compile_function(run_positive_phase)
        update_parameters = ops.compile_function(update_parameters)

    def take_step(state, item, keys):
        (batch,) = item
        weights, means = run_positive_phase(state, batch)
        start = state[3] if workload.is_persistent else ops.sample_bernoulli(keys[0], means)
        chains = (start, batch, start)
        parameters = (weights, state[1], state[2])
        if has_inner_loop:
            chains = ops.repeat_sweep(run_sweep, chains, parameters, keys[1], workload.k)
        else:
            chains = run_sweep(chains, parameters, ops.split_key(keys[1], 2))
        return update_parameters(state, batch, means, chains)

    state = list(map(ops.from_numpy, rbm_epoch.create_initial_state(workload, train.rows)))
    state[3] = ops.to_operand(state[3])
    batches = split_batches(ops, train.rows, workload.batch_size)
    run_epoch = ops.create_gpu_loop(take_step, state, [batches], has_inner_loop)
    return Case(
        run_epoch, lambda: rbm_epoch.evaluate_state(map(ops.to_numpy, run_epoch()), held_out.rows)
    )


def prepare_mlp(workload, ops):
    train, held_out = workload.load_data()
    step_size = -workload.learning_rate / workload.batch_size

    def take_step(state, item, _keys):
        batch, targets = item
        operands = [ops.to_operand(weights) for weights in state[::2]]
        activations = [batch]
        for weights, bias in zip(operands[:-1], state[1:-1:2], strict=True):
            means = ops.sigmoid(ops.compute_affine(bias, activations[-1], weights))
            activations.append(ops.to_operand(means))
        logits = ops.compute_affine(state[-1], activations[-1], operands[-1])
        deltas = ops.to_operand(ops.softmax(logits, 1) - targets)
        new_state = []
        for level in reversed(range(len(operands))):
            inputs = activations[level]
            output_deltas = deltas
            if level > 0:
                deltas = ops.backpropagate_sigmoid(output_deltas @ operands[level].T, inputs)
            weights = ops.add_product(state[2 * level], inputs.T, output_deltas, step_size)
            bias = ops.add_scaled(state[2 * level + 1], ops.sum_rows(output_deltas), step_size)
            new_state = [weights, bias, *new_state]
        return new_state

    layers = mlp_epoch.create_initial_layers(workload)
    targets = np.eye(CLASS_COUNT, dtype=np.float32)[train.labels]
    run_epoch = ops.create_gpu_loop(
        take_step,
        [ops.from_numpy(array) for layer in layers for array in layer],
        [split_batches(ops, rows, workload.batch_size) for rows in (train.rows, targets)],
    )

    def evaluate_epoch():
        arrays = list(map(ops.to_numpy, run_epoch()))
        return mlp_epoch.evaluate_layers(zip(arrays[::2], arrays[1::2], strict=True), held_out)

    return Case(run_epoch, evaluate_epoch)


def prepare_gibbs(workload, ops):
    weights, visible_bias, hidden_bias = map(ops.from_numpy, workload.create_parameters())
    parameters = (ops.to_operand(weights), visible_bias, hidden_bias)
    run_sweep = create_sweep(ops)

    def take_step(state, _item, keys):
        return list(ops.repeat_sweep(run_sweep, tuple(state), parameters, keys[0], sweep_count))

    sweep_count = workload.sweep_count
    visible, hidden = (
        ops.to_operand(ops.from_numpy(np.zeros((workload.chain_count, size), np.float32)))
        for size in weights.shape
    )
    items = [ops.from_numpy(np.zeros(1, np.float32))]
    run_chains = ops.create_gpu_loop(take_step, [hidden, visible, hidden], items, True)
    return Case(run_chains, lambda: ops.to_numpy(run_chains()[1]).mean(dtype=float))


def prepare_ais(workload, ops):
    """The base distribution has the machine's visible bias, and a hidden bias of zero."""
    host_parameters = workload.create_parameters()
    weights, visible_bias, hidden_bias = map(ops.from_numpy, host_parameters)
    weights = ops.to_operand(weights)
    zeros = 0 * visible_bias

    def take_step(state, item, keys):
        visible, log_weights = state
        beta, next_beta = item
        logits = ops.to_float32(ops.compute_affine(hidden_bias, visible, weights))
        log_ratios = ops.softplus(next_beta * logits) - ops.softplus(beta * logits)
        hidden = ops.to_operand(ops.sample_bernoulli(keys[0], ops.sigmoid(next_beta * logits)))
        logits = visible_bias + next_beta * ops.compute_affine(zeros, hidden, weights.T)
        visible = ops.to_operand(ops.sample_bernoulli(keys[1], ops.sigmoid(logits)))
        return [visible, log_weights + log_ratios.sum(1)]

    means = 1 / (1 + np.exp(-host_parameters[1]))
    visible = np.random.default_rng(0).random((workload.chain_count, len(means))) < means
    state = [
        ops.to_operand(ops.from_numpy(visible.astype(np.float32))),
        ops.from_numpy(np.zeros(workload.chain_count, np.float32)),
    ]
    betas = (1 - np.linspace(1, 0, workload.sweep_count + 1) ** 2).astype(np.float32)
    # Padded to 16 bytes, or `torch.compile` would copy each misaligned scalar.
    items = [
        ops.from_numpy(part.repeat(4).reshape(-1, 4))[:, 0] for part in (betas[:-1], betas[1:])
    ]
    run_chains = ops.create_gpu_loop(take_step, state, items)
    base_log_z = np.logaddexp(0, host_parameters[1]).sum() + len(hidden_bias) * np.log(2)

    def estimate_log_z():
        log_weights = ops.to_numpy(run_chains()[1]).astype(float)
        return base_log_z + logsumexp(log_weights, b=1 / workload.chain_count)

    return Case(run_chains, estimate_log_z)
