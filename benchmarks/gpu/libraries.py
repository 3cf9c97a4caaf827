"""JAX and PyTorch on a GPU, each in its fastest known form, behind one interface.

Parameters are float32. `precision` is that of the operands of multiplications: "float32", which
both libraries are set to compute as TF32, or "bfloat16".
"""

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy import torch

from benchmarks.tensor_libraries import JaxOps, TorchOps

JAX_UNROLL_COUNT = 8
SWEEPS_PER_COMPILED_CALL = 5


class JaxGpuOps(JaxOps):
    """A whole loop is one compiled program."""

    def __init__(self, precision):
        super().__init__()
        jax.devices("gpu")  # raises instead of timing a fallback to the CPU
        self.dtype = jnp.dtype(precision)

    def to_operand(self, tensor):
        return tensor.astype(self.dtype)

    def to_numpy(self, tensor):
        return np.asarray(tensor)

    def compute_affine(self, bias, left, right):
        return jnp.dot(left, right, preferred_element_type=jnp.float32) + bias

    def add_product(self, accumulator, left, right, scale):
        return accumulator + scale * jnp.dot(left, right, preferred_element_type=jnp.float32)

    def add_scaled(self, accumulator, values, scale):
        return accumulator + scale * values

    def sum_rows(self, tensor):
        return tensor.sum(0, dtype=jnp.float32)

    def backpropagate_sigmoid(self, deltas, means):
        return deltas * means * (1 - means)

    def sample_bernoulli(self, key, probabilities):
        return self.to_operand(jax.random.uniform(key, probabilities.shape) < probabilities)

    def split_key(self, key, count):
        return jax.random.split(key, count)

    def compile_function(self, function):
        return function

    def repeat_sweep(self, run_sweep, chains, parameters, key, sweep_count):
        def scan_sweep(chains, keys):
            return run_sweep(chains, parameters, keys), None

        keys = jax.random.split(key, (sweep_count, 2))
        return jax.lax.scan(scan_sweep, chains, keys, unroll=SWEEPS_PER_COMPILED_CALL)[0]

    def create_gpu_loop(self, take_step, initial_state, items, has_inner_loop=False):
        """Return a function that applies `take_step` to the rows of the tensors `items`."""
        keys = jax.random.split(jax.random.key(0), (len(items[0]), 2))

        def scan_step(state, item_and_keys):
            return take_step(state, *item_and_keys), None

        @jax.jit
        def run_steps(state, items_and_keys):
            unroll = 1 if has_inner_loop else JAX_UNROLL_COUNT
            return jax.lax.scan(scan_step, state, items_and_keys, unroll=unroll)[0]

        return lambda: jax.block_until_ready(run_steps(initial_state, (items, keys)))


class TorchGpuOps(TorchOps):
    """A whole loop is one CUDA graph, of eager operations or of those of `torch.compile`."""

    def __init__(self, precision, is_compiled):
        super().__init__()
        torch.set_float32_matmul_precision("high")
        torch.compiler.reset()
        self.dtype = getattr(torch, precision)
        self.is_compiled = is_compiled
        self._run_sweeps = self.compile_function(_run_sweeps)

    def from_numpy(self, array):
        return super().from_numpy(array).cuda()

    def to_operand(self, tensor):
        return tensor.to(self.dtype)

    def to_numpy(self, tensor):
        return tensor.float().cpu().numpy()

    def compute_affine(self, bias, left, right):
        if self.is_compiled:  # the addition is fused with what follows
            return (left @ right).float() + bias
        return torch.addmm(bias.to(self.dtype), left, right)

    def add_product(self, accumulator, left, right, scale):
        if self.dtype == torch.float32:
            return accumulator.addmm_(left, right, alpha=scale)
        return accumulator.add_(left @ right, alpha=scale)

    def add_scaled(self, accumulator, values, scale):
        return accumulator.add_(values, alpha=scale)

    def sum_rows(self, tensor):
        return tensor.sum(0, dtype=torch.float32)

    def backpropagate_sigmoid(self, deltas, means):
        return torch.ops.aten.sigmoid_backward(deltas, means)

    def sample_bernoulli(self, _key, probabilities):
        if self.is_compiled:
            return self.to_operand(torch.rand_like(probabilities) < probabilities)
        return torch.bernoulli(probabilities)

    def split_key(self, _key, count):
        return (None,) * count

    def compile_function(self, function):
        return torch.compile(function, dynamic=False) if self.is_compiled else function

    def repeat_sweep(self, run_sweep, chains, parameters, _key, sweep_count):
        for start in range(0, sweep_count, SWEEPS_PER_COMPILED_CALL):
            count = min(SWEEPS_PER_COMPILED_CALL, sweep_count - start)
            chains = self._run_sweeps(run_sweep, chains, parameters, count)
        return chains

    def create_gpu_loop(self, take_step, initial_state, items, has_inner_loop=False):
        """Return a function that applies `take_step` to the rows of the tensors `items`."""
        if not has_inner_loop:
            take_step = self.compile_function(take_step)

        def run_steps(step_count):
            state = [tensor.clone() for tensor in initial_state]
            for index in range(step_count):
                state = take_step(state, [tensor[index] for tensor in items], (None, None))
            return state

        run_steps(min(3, len(items[0])))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            final_state = run_steps(len(items[0]))

        def replay_graph():
            graph.replay()
            torch.cuda.synchronize()
            return final_state

        replay_graph.inputs = (
            take_step,
            initial_state,
            items,
        )  # the graph does not keep them alive
        return replay_graph


def _run_sweeps(run_sweep, chains, parameters, sweep_count):
    for _ in range(sweep_count):
        chains = run_sweep(chains, parameters, (None, None))
    return chains


def create_gpu_ops(library, precision):
    """`library` is "jax", "torch graph" or "torch compile"."""
    if library == "jax":
        return JaxGpuOps(precision)
    return TorchGpuOps(precision, is_compiled=library == "torch compile")
