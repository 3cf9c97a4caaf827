"""Compile each kernel for the compute capability in `sys.argv[1]`, and print its name.

This needs no GPU. It runs in a process of its own, as Triton's interpreter cannot be turned off.
"""

import math
import sys

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from dbnpipe.backend import (
    Conditioning,
    EmbeddingFactors,
    EmbeddingLayout,
    Epilogue,
    GradientFactors,
    OptimizerStep,
)
from dbnpipe.backend.cuda import cublas, launch
from dbnpipe.backend.cuda.backend import CudaBackend
from dbnpipe.backend.cuda.half_precision import DiscreteMatmul
from dbnpipe.backend.cuda.rng import fill_key_table
from dbnpipe.backend.types import WeightingConditioning

BERNOULLI = Epilogue("sigmoid", "bernoulli")
SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # the former is that of consumer GPUs


class OfflineDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_instead_of_launching(capability, report_kernel):
    driver.set_active(OfflineDriver(capability))
    launch.supports_dependent_launch = lambda: capability >= 90
    launch.get_shared_memory_bytes = lambda: SHARED_MEMORY_BYTES[capability]
    run_kernel = JITFunction.run

    def compile_kernel(kernel, *arguments, grid, warmup, **keywords):
        report_kernel(run_kernel(kernel, *arguments, grid=grid, warmup=True, **keywords))

    JITFunction.run = compile_kernel


def call_every_kernel(backend):
    x, out = (backend.allocate_aligned(4, 36) for _ in range(2))
    vector = torch.zeros(4)
    labels = torch.zeros(4, dtype=torch.int64)
    outputs = {"mean": out, "sample": out, "conditioning": Conditioning(x, vector, x[0], labels)}
    matrix = backend.create_matrix(36, 36)
    for precision in (None, "float32"):
        matrix.set_training_precision(precision)
        matrix.matmul(x, BERNOULLI, bias=x[0], **outputs)
    matrix.matmul_transposed(x, Epilogue("tanh", "dropout", 0.5), sample=out, forward_output=x)
    wide_matrix = backend.create_matrix(1000, 1000)
    cublas.MIN_MULTIPLY_ADDS = math.inf
    wide_matrix.set_training_precision("float32")
    for row_count in (10, 200, 600, 4096):  # each has another tile shape
        states = backend.allocate_aligned(row_count, 1000)
        DiscreteMatmul(wide_matrix).matmul(states, BERNOULLI, sample=states)
        wide_matrix.matmul(states, mean=states)
    weighting = WeightingConditioning(vector, x[0], vector.double(), vector, vector)
    matrix.matmul(x, BERNOULLI, bias=x[0], sample=out, conditioning=weighting)
    matrix.sample_sequentially(x, x, Epilogue("tanh", "spin"), **outputs)

    backend.apply_epilogue(x, Epilogue("relu", "rectified"), bias=x, **outputs)
    backend.apply_elementwise(x, Epilogue("softplus", "gaussian"))
    backend.compute_log_partition(x, Epilogue(), conditioning=outputs["conditioning"])
    backend.sample_categorical(x, np.array([3, 36]), log_partitions=vector.double(), **outputs)
    backend.sample_pooled(x, 4, 3, **outputs)
    backend.compute_reconstruction_loss(x, x, BERNOULLI, squared=False, deltas=out, losses=vector)
    backend.softmax_cross_entropy(x, labels, deltas=out, losses=vector)
    backend.warp_images(x, (6, 6, 1), x, x, out)
    backend.swap_random_rows(x, 2, 0)
    fill_key_table(labels, 0, 1)

    factors = [GradientFactors(x, out, 0.5), GradientFactors(x, out, vector)]
    updates = [((matrix, factors), [matrix] * 2), ((x[0], factors), [x[1]]), ((x[0], x[1]), [])]
    backend.apply_optimizer_steps(OptimizerStep(0.1), updates)

    indices = np.ones(4, np.intp)
    layout = (backend.create_matrix(9, 36), "lstm", indices, indices, True)
    backend.recurrence_forward(
        *layout, x, None, states=x, outputs=x[:, :9], previous_outputs=x[:, :9], factors=x
    )
    backend.recurrence_backward(*layout, x[:, :9], state_deltas=x, factors=x)

    table = backend.create_matrix(5, 4)
    layout = EmbeddingLayout(np.array([[1, 0, 0, 5]]), 1.0, 0.5)
    backend.embed_rows(table, layout, x[:, :1], out[:, :4])
    factors = EmbeddingFactors(layout, x[:, :1], out[:, :4], 1.0)
    backend.apply_optimizer_step(OptimizerStep(0.1), table, factors, table, table)


def print_kernel_name(kernel):
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= launch.get_shared_memory_bytes(), kernel.metadata
    print(kernel.name)


if __name__ == "__main__":
    compile_instead_of_launching(int(sys.argv[1]), print_kernel_name)
    call_every_kernel(CudaBackend(torch.device("cpu")))
