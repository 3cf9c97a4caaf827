"""The default recipe on MNIST through Luigi: one whole run, and a parallel sweep."""

import resource
import tempfile

from benchmarks.commands import run_command, run_recipe
from benchmarks.datasets import SEEDS
from benchmarks.harness import override_environment
from benchmarks.results import ResultTable

SWEEP_GRID = ("--vary=classifier.dropout=0,0.1,0.3", "--vary=classifier.warmup=0,0.03,0.1,0.2")

# Runs the `luigi` command, and prints the seconds spent in the library: on importing the
# estimators, and in each stage's `build`.
INSTRUMENTED_LUIGI_SCRIPT = """
import atexit, importlib, time
import luigi.cmdline
from dbnpipe import tasks
from dbnpipe.tasks.stage import Stage

durations = []

def record_duration(function):
    def call_and_record(*arguments):
        start_time = time.perf_counter()
        function(*arguments)
        durations.append(time.perf_counter() - start_time)
    return call_and_record

record_duration(importlib.import_module)("dbnpipe.estimators")
for name in tasks.__all__:
    exported = getattr(tasks, name)
    if isinstance(exported, type) and issubclass(exported, Stage):
        exported.build = record_duration(exported.build)
atexit.register(lambda: print(sum(durations)))
luigi.cmdline.luigi_run()
"""


def measure_pipeline(_names, seeds):
    """Yield a row for each of `seeds`, and then a second table of the maxima over the seeds."""
    overhead_seconds, cached_seconds, pca_errors = [], [], []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as store:
            options = ["--dataset", "mnist", "--store", store, f"--set=seed={seed}"]
            luigi_arguments = ["--module", "dbnpipe.tasks", "Report", "--local-scheduler", *options]
            first_run = run_command("python", "-c", INSTRUMENTED_LUIGI_SCRIPT, *luigi_arguments)
            summary, cached_run = run_recipe(*options)
        assert all(stage["cached"] for stage in summary["stages"]), "a stage was computed twice"
        metrics = summary["metrics"]
        overhead_seconds.append(first_run.seconds - float(first_run.stdout))
        cached_seconds.append(cached_run.seconds)
        pca_errors.append(metrics["pca_reconstruction_error"])
        yield {
            "Seed": seed,
            "Seconds": round(first_run.seconds),
            "Validation error": f"{metrics['validation_error']:.2%}",
            "Validation squared error": metrics["validation_reconstruction_error"],
            "Test error": f"{metrics['test_error']:.2%}",
            "Test squared error": metrics["reconstruction_error"],
        }
    yield {
        "Peak memory, MB": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024,
        "Luigi and the store, seconds": f"{max(overhead_seconds):.1f}",
        "Fully cached run, seconds": f"{max(cached_seconds):.1f}",
        "Test squared error of PCA": max(pca_errors),
    }


def measure_sweep(_names):
    """Time a 12-point sweep with one worker and with two."""
    seconds = {}
    for worker_count in (1, 2):
        with tempfile.TemporaryDirectory() as store, override_environment({"OMP_NUM_THREADS": "1"}):
            options = ["--dataset", "mnist", "--store", store, f"--workers={worker_count}"]
            seconds[worker_count] = run_command("dbnpipe", "sweep", *options, *SWEEP_GRID).seconds
        yield {
            "Workers": worker_count,
            "Seconds": round(seconds[worker_count]),
            "Speedup": seconds[1] / seconds[worker_count] if worker_count > 1 else "",
        }


RESULT_TABLES = [
    ResultTable("end-to-end", ["one run"], measure_pipeline, SEEDS),
    ResultTable("sweep", ["parallel sweep"], measure_sweep),
]
