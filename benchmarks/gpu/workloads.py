"""The GPU workloads, and dbnpipe's side of each."""

import time
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
lazy import torch

from benchmarks import mlp_epoch, rbm_epoch
from benchmarks.datasets import PIXEL_COUNT
from benchmarks.harness import Case
from benchmarks.workloads import STANDARD_WORKLOADS, RBMWorkload
lazy from dbnpipe import kernels
lazy from dbnpipe.backend import CPU
lazy from dbnpipe.backend.devices import get_backend, transfer_model
lazy from dbnpipe.backend.rng import CounterRNG
lazy from dbnpipe.boltzmann.annealing import run_forward_ais
lazy from dbnpipe.boltzmann.machine import Machine
lazy from dbnpipe.boltzmann.units import Bernoulli
lazy from dbnpipe.layers.dense import Dense
lazy from dbnpipe.training import loop

MAX_ROW_COUNT = 59_000  # of MNIST, apart from the held-out rows
MAX_SWEEPS_PER_EPOCH = 2000  # limits the size of PyTorch's graph
CAPTURE_EPOCH_COUNT = 2
TIMED_EPOCH_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class SamplingWorkload:
    """Gibbs sweeps, or the temperatures of AIS, in a 784-500 RBM with random parameters."""

    chain_count: int
    sweep_count: int
    is_ais: bool = False
    hidden_size: int = 500

    def create_parameters(self):
        rng = np.random.default_rng(0)
        weights = rng.normal(0, 0.1, (PIXEL_COUNT, self.hidden_size))
        arrays = (weights, rng.normal(-2, 1, PIXEL_COUNT), rng.normal(-1, 1, self.hidden_size))
        return [array.astype(np.float32) for array in arrays]

    def count_dense_flops(self):
        return 4 * self.chain_count * self.sweep_count * PIXEL_COUNT * self.hidden_size


def extend_epoch(workload):
    """Return `workload` with as many rows as the limits allow: a GPU's epochs are short."""
    step_count = min(
        MAX_ROW_COUNT // workload.batch_size,
        MAX_SWEEPS_PER_EPOCH * 2 // (1 + getattr(workload, "k", 1)),
    )
    return replace(workload, row_count=step_count * workload.batch_size)


TRAINING_WORKLOADS = STANDARD_WORKLOADS | {
    "rbm-pcd100": RBMWorkload(
        hidden_size=200, batch_size=2000, k=100, is_persistent=True, row_count=0
    ),
    "rbm-4096": RBMWorkload(
        hidden_size=4096, batch_size=2048, k=10, is_persistent=True, row_count=0, learning_rate=0.01
    ),
}
GPU_WORKLOADS = {name: extend_epoch(value) for name, value in TRAINING_WORKLOADS.items()} | {
    "gibbs-10000": SamplingWorkload(chain_count=10_000, sweep_count=1000),
    "ais-100": SamplingWorkload(chain_count=100, sweep_count=5000, is_ais=True),
    "ais-10000": SamplingWorkload(chain_count=10_000, sweep_count=1000, is_ais=True),
}


def prepare_training(workload):
    """Return a case whose `run` returns the time of one epoch of a fit, after graph capture.

    An epoch includes its shuffle, its metrics and its divergence check, which baselines omit.
    """
    train, held_out = workload.load_data()
    if isinstance(workload, RBMWorkload):
        model = rbm_epoch.create_estimator(workload)
        case = rbm_epoch.create_estimator_case(model, workload)
    else:
        model = mlp_epoch.create_estimator(workload)
        case = mlp_epoch.create_estimator_case(model, train, held_out)
    model.set_params(device="cuda")
    evaluate_epoch = loop._evaluate_epoch

    def time_epoch():
        end_times = []

        def record_end_time(*arguments):
            scores = evaluate_epoch(*arguments)
            end_times.append(time.perf_counter())
            return scores

        model.set_params(n_iter=CAPTURE_EPOCH_COUNT + TIMED_EPOCH_COUNT)
        with patch.object(loop, "_evaluate_epoch", record_end_time):
            case.run()
        return float(np.diff(end_times)[-TIMED_EPOCH_COUNT:].min())

    def evaluate_one_epoch():
        model.set_params(n_iter=1)
        case.run()
        return case.evaluate()

    return Case(time_epoch, evaluate_one_epoch)


def prepare_gibbs(workload):
    parameters = [torch.from_numpy(array).cuda() for array in workload.create_parameters()]
    visible = torch.zeros((workload.chain_count, PIXEL_COUNT), device="cuda")

    def run_chains():
        samples = kernels.gibbs(visible, *parameters, steps=workload.sweep_count, seed=0)
        torch.cuda.synchronize()
        return samples

    return Case(run_chains, lambda: run_chains().mean())


def prepare_ais(workload):
    weights, *biases = workload.create_parameters()
    machine = Machine(list(map(Bernoulli, biases)), [Dense.from_array(weights)])
    machine = transfer_model(machine, CPU, get_backend("cuda"))

    def estimate_log_z():
        return run_forward_ais(machine, workload.chain_count, workload.sweep_count, CounterRNG(0))

    return Case(estimate_log_z, lambda: estimate_log_z().value)
