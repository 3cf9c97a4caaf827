"""dbnpipe against JAX and PyTorch on a GPU, and the default recipe there."""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from benchmarks.comparison import create_comparison_row, format_duration
from benchmarks.datasets import load_images
from benchmarks.gpu import baselines, workloads
from benchmarks.gpu.libraries import create_gpu_ops
from benchmarks.harness import BLAS_SPIN_SECONDS, CaseRunner, Measurement, get_worker, time_call
from benchmarks.training_speed import select_workloads
from benchmarks.workloads import RBMWorkload

BASELINES = ("jax", "torch graph", "torch compile")
PRECISIONS = ("float32", "bfloat16")
DBNPIPE = ("dbnpipe", "float32")  # it has no lower precision
ROUND_COUNT = 3
WORKER_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "2"}
TRAINING_STAGES = ("PretrainLayer", "Unroll", "FinetuneAutoencoder", "FinetuneClassifier")


def prepare_case(runner, library, precision, workload):
    """Compile and warm up one side of a comparison, in its worker process."""
    is_sampling = isinstance(workload, workloads.SamplingWorkload)
    runner.case = None
    runner.reports_seconds = library == "dbnpipe" and not is_sampling
    if is_sampling and library == "dbnpipe":
        runner.case = (workloads.prepare_ais if workload.is_ais else workloads.prepare_gibbs)(
            workload
        )
    elif library == "dbnpipe":
        runner.case = workloads.prepare_training(workload)
    else:
        if is_sampling:
            prepare = baselines.prepare_ais if workload.is_ais else baselines.prepare_gibbs
        else:
            is_rbm = isinstance(workload, RBMWorkload)
            prepare = baselines.prepare_rbm if is_rbm else baselines.prepare_mlp
        runner.case = prepare(workload, create_gpu_ops(library, precision))
    runner.case.run()
    time.sleep(BLAS_SPIN_SECONDS)


def time_case(runner):
    result, seconds = time_call(runner.case.run)
    return result if runner.reports_seconds else seconds


def measure_workload(workload):
    """Return a `Measurement` by (library, precision). Workers compile at once, but run in turn."""
    keys = [DBNPIPE, *product(BASELINES, PRECISIONS)]
    workers = {key: get_worker(key, *WORKER_ENVIRONMENT.items()) for key in keys}

    def call_workers(get_arguments):
        with ThreadPoolExecutor(len(workers)) as pool:
            return list(
                pool.map(lambda key: workers[key].call_method(*get_arguments(key)), workers)
            )

    call_workers(lambda key: (prepare_case, *key, workload))
    rounds = [
        [worker.call_method(time_case) for worker in workers.values()] for _ in range(ROUND_COUNT)
    ]
    best_seconds = map(min, zip(*rounds, strict=True))
    qualities = call_workers(lambda _: (CaseRunner.evaluate_quality,))
    return dict(zip(workers, map(Measurement, best_seconds, qualities, strict=True), strict=True))


def run_gpu_suite(workload_names):
    """Time each GPU workload, against the baselines at both precisions."""
    load_images("mnist")  # writes the cache file that the workers then read concurrently
    for name, workload in select_workloads(workloads.GPU_WORKLOADS, workload_names).items():
        measurements = measure_workload(workload)
        for precision in PRECISIONS:
            by_library = {"dbnpipe": measurements[DBNPIPE]}
            by_library |= {library: measurements[library, precision] for library in BASELINES}
            row = create_comparison_row(f"{name}, {precision}", by_library)
            row["TFLOP/s"] = workload.count_dense_flops() / by_library["dbnpipe"].seconds / 1e12
            yield row


def run_gpu_recipe_suite(arguments):
    """Run the default recipe on MNIST once per seed in `arguments`, each in an empty store.

    The first run also compiles any kernels that are not in Triton's cache.
    """
    for seed in arguments or ("0", "1", "2"):
        with tempfile.TemporaryDirectory() as store:
            command = [sys.executable, "-c", "from dbnpipe.tasks.cli import main; main()", "run"]
            command += ["--dataset", "mnist", "--device", "cuda", "--set", f"seed={seed}"]
            output, seconds = time_call(
                subprocess.check_output, [*command, "--store", store, "--json"]
            )
        result = json.loads(output)
        stages = [stage for stage in result["stages"] if stage["name"] in TRAINING_STAGES]
        yield {
            "seed": seed,
            "training": format_duration(sum(stage["seconds"] for stage in stages)),
            "whole command": format_duration(seconds),
            "stages": ", ".join(f"{stage['seconds']:.2f}" for stage in result["stages"]),
            "metrics": ", ".join(
                f"{name} {value:.4g}" for name, value in result["metrics"].items()
            ),
        }
