"""The suites that time epochs of RBMs and MLPs."""

import os
import statistics
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np

from benchmarks import mlp_epoch, rbm_epoch
from benchmarks.comparison import (
    LIBRARY_NAMES,
    TENSOR_LIBRARIES,
    create_comparison_row,
)
from benchmarks.harness import Implementation, measure_implementations
from benchmarks.results import ResultTable, log_detail
from benchmarks.workloads import (
    LARGE_WORKLOADS,
    OTHER_INPUT_WORKLOADS,
    SMALL_WORKLOADS,
    STANDARD_WORKLOADS,
    MLPWorkload,
    RBMWorkload,
)

BFLOAT16_NAME = "mlp-batch128 in bfloat16"
TRAINING_WORKLOADS = (
    STANDARD_WORKLOADS | {BFLOAT16_NAME: STANDARD_WORKLOADS["mlp-batch128"]} | OTHER_INPUT_WORKLOADS
)
CONTENTION_WORKLOADS = STANDARD_WORKLOADS | SMALL_WORKLOADS
SCALING_WORKLOADS = {
    name: STANDARD_WORKLOADS[name]
    for name in ("dbn-layer1", "rbm-batch100", "rbm-chains500", "mlp-batch128")
} | LARGE_WORKLOADS
THREAD_COUNTS = (1, 4, 8, 16)  # up to the number of cores, which is always measured

RANDOM_SHAPE_COUNT = 30  # of each model
DENSE_SHAPE_INTERVAL = 3  # every third shape has no zeros
MIN_RANDOM_SHAPE = (10, 8, 1, 0.001)  # columns, hidden units, batch size, density
MAX_RANDOM_SHAPE = (20_000, 4000, 1000, 1)
MAX_RANDOM_MULTIPLY_ADDS = 5e8  # of one product


def create_implementations(workload):
    """Return each library's `Implementation` of `workload`, by name."""
    module = rbm_epoch if isinstance(workload, RBMWorkload) else mlp_epoch
    return {
        library: Implementation(partial(prepare, workload))
        for library, prepare in module.PREPARE_BY_LIBRARY.items()
    }


def create_bfloat16_implementations(workload):
    """Return dbnpipe in bfloat16, and the baselines in float32 and, if they have it, bfloat16."""
    implementations = create_implementations(workload)
    for library in ("dbnpipe", *TENSOR_LIBRARIES):
        name = library if library == "dbnpipe" else f"{LIBRARY_NAMES[library]} in bfloat16"
        prepare = partial(implementations[library].prepare, precision="bfloat16")
        implementations[name] = Implementation(prepare)
    return implementations


def select_workloads(workloads, names):
    return {name: value for name, value in workloads.items() if not names or name in names}


def compare_training(names):
    """Yield a row for each workload, and then the mean speedup on the standard RBMs."""
    speedups = {}
    for name, workload in select_workloads(TRAINING_WORKLOADS, names).items():
        if name == BFLOAT16_NAME:
            implementations = create_bfloat16_implementations(workload)
        else:
            implementations = create_implementations(workload)
        row = create_comparison_row(name, measure_implementations(implementations))
        speedups[name] = row["Speedup"]
        yield {"Workload": name, "Shape": workload.describe_shape()} | row
    rbm_names = {
        name for name, value in STANDARD_WORKLOADS.items() if isinstance(value, RBMWorkload)
    }
    if rbm_names <= speedups.keys():
        mean_speedup = statistics.geometric_mean([speedups[name] for name in rbm_names])
        yield {"Workload": "geometric mean of the first six", "Speedup": mean_speedup}


def draw_shape(rng):
    """Return a column count, a hidden size, a batch size and a density, each log-uniform."""
    while True:
        *sizes, density = np.exp(rng.uniform(np.log(MIN_RANDOM_SHAPE), np.log(MAX_RANDOM_SHAPE)))
        if np.prod(sizes) <= MAX_RANDOM_MULTIPLY_ADDS:
            return *map(round, sizes), density


def generate_random_workloads(seed):
    """Yield "RBM" and "MLP" alternately, each with a workload of a random shape."""
    rng = np.random.default_rng(seed)
    for index in range(2 * RANDOM_SHAPE_COUNT):
        column_count, hidden_size, batch_size, density = draw_shape(rng)
        if index // 2 % DENSE_SHAPE_INTERVAL == 0:
            density = 1
        # Limit the estimated run time and the size of the data.
        step_cost = column_count * (hidden_size + 50) * (batch_size + 20) + 2e5
        max_step_count = min(2e9 / step_cost, 2e7 / column_count / batch_size)
        step_count = int(np.clip(max_step_count, 20, 4000))
        settings = {
            "source": "random",
            "random_column_count": column_count,
            "random_density": density,
            "batch_size": batch_size,
            "row_count": step_count * batch_size,
            "learning_rate": 0.001,
            "uses_defaults": True,
        }
        if index % 2 == 0:
            yield "RBM", RBMWorkload(hidden_size=hidden_size, is_persistent=True, **settings)
        else:
            yield "MLP", MLPWorkload(hidden_sizes=(hidden_size,), **settings)


def compare_random_shapes(model_names, seeds):
    """Log the speedup of each shape, and yield a summary for each model."""
    speedups = {name: [] for name in model_names}
    for name, workload in chain.from_iterable(map(generate_random_workloads, seeds)):
        if name in speedups:
            measurements = measure_implementations(create_implementations(workload), round_count=2)
            speedup = create_comparison_row(name, measurements)["Speedup"]
            speedups[name].append(speedup)
            shape = f"{workload.describe_shape()}, density {workload.random_density:.1%}"
            log_detail(f"{name} {shape}: speedup {speedup:.2f}")
    for name, values in speedups.items():
        yield {
            "Model": name,
            "Minimum speedup": min(values),
            "Geometric mean": statistics.geometric_mean(values),
            "Maximum": max(values),
        }


@contextmanager
def occupy_core():
    """Run a busy loop in another process."""
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def create_threaded_implementation(workload, thread_count):
    prepare = create_implementations(workload)["dbnpipe"].prepare
    return Implementation(prepare, {"OMP_NUM_THREADS": str(thread_count)})


def measure_contention(names):
    """Measure dbnpipe's speedup over one thread, on an idle machine and under CPU contention."""
    for name, workload in select_workloads(CONTENTION_WORKLOADS, names).items():
        all_threads = create_implementations(workload)["dbnpipe"]
        one_thread = create_threaded_implementation(workload, 1)
        idle = measure_implementations({"all": all_threads, "one": one_thread}, round_count=5)
        with occupy_core():
            contended = measure_implementations({"all": all_threads}, statistic=statistics.mean)
        yield {
            "Workload": name,
            "Idle machine": idle["one"].seconds / idle["all"].seconds,
            "With a busy process": idle["one"].seconds / contended["all"].seconds,
        }


def measure_scaling(names):
    """Measure the milliseconds of an epoch by thread count, and the baselines' on all cores."""
    core_count = os.process_cpu_count()
    thread_counts = [*(count for count in THREAD_COUNTS if count < core_count), core_count]
    for name, workload in select_workloads(SCALING_WORKLOADS, names).items():
        implementations = {
            str(count): create_threaded_implementation(workload, count) for count in thread_counts
        }
        baselines = create_implementations(workload)
        measurements = measure_implementations(
            implementations | {library: baselines[library] for library in TENSOR_LIBRARIES}
        )
        cells = {key: f"{1000 * value.seconds:,.0f}" for key, value in measurements.items()}
        speedup = measurements["1"].seconds / measurements[str(core_count)].seconds
        yield {
            "Workload": name,
            **{key: cells[key] for key in implementations},
            "Speedup": f"{speedup:.1f}",
            f"JAX and PyTorch, on {core_count}": f"{cells['jax']} and {cells['torch']}",
        }


TRAINING_TABLES = [
    ResultTable("epochs", TRAINING_WORKLOADS, compare_training),
    ResultTable("random-shapes", ["RBM", "MLP"], compare_random_shapes, default_seeds=(12,)),
]
THREAD_TABLES = [
    ResultTable("contention", CONTENTION_WORKLOADS, measure_contention),
    ResultTable("scaling", SCALING_WORKLOADS, measure_scaling),
]
