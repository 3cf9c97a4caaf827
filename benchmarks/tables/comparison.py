"""Test loss and CPU time of `dbnpipe run` and of each peer, on the same splits."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
lazy import pandas as pd
lazy from scipy.stats import gmean, rankdata
lazy from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.commands import run_command, run_recipe
from benchmarks.datasets import SEEDS
from benchmarks.results import ResultTable
from benchmarks.tables import peers
from benchmarks.tables.catalog import HELD_OUT_TABLES, TABLES, TUNING_TABLES, write_split

MIN_TIMED_ROWS = 5000


def train_and_predict(directory, entry, new_path, *options):
    """Run `dbnpipe run` on `table.csv`, and return its predictions for `new_path` and CPU time."""
    with tempfile.TemporaryDirectory() as store:
        options = ["--dataset", directory / "table.csv", "--label", entry.label, *options]
        summary, result = run_recipe(*options, "--store", store)
        output_path = Path(store, "predictions.csv")
        run_command("dbnpipe", "predict", summary["model"], new_path, "-o", output_path)
        output = pd.read_csv(output_path)
    predictions = output.filter(like="probability_") if entry.has_classes else output["prediction"]
    return {"predictions": predictions.to_numpy().tolist(), "fit_seconds": result.cpu_seconds}


def load_result(system, name, seed, directory):
    """Return the predictions and the CPU time of `system`, and run it first if it has none."""
    entry = TABLES[name]
    path = directory / f"{system}.json"
    if not path.exists() and system == "dbnpipe":
        options = [f"--set=split.seed={seed}"]
        path.write_text(
            json.dumps(train_and_predict(directory, entry, directory / "new.csv", *options))
        )
    elif not path.exists():
        python = os.environ.get(f"{system.upper()}_PYTHON", sys.executable)
        task = "classification" if entry.has_classes else "regression"
        subprocess.run([python, peers.__file__, system, directory, entry.label, task], check=True)
    return json.loads(path.read_text())


def compute_log_loss(labels, probabilities):
    """Return the log loss of float32 `probabilities`, whose sums are 1 only up to rounding."""
    return log_loss(labels, probabilities / np.sum(probabilities, axis=1, keepdims=True))


def measure_table(name, systems, root):
    """Return the row count, and each system's mean test loss and mean CPU seconds."""
    entry = TABLES[name]
    compute_loss = compute_log_loss if entry.has_classes else root_mean_squared_error
    measurements = []
    for seed in SEEDS:
        directory = root / f"{name}-{seed}"
        if not (directory / "test.csv").exists():
            directory.mkdir(parents=True, exist_ok=True)
            write_split(name, entry, seed, directory)
        labels = pd.read_csv(directory / "test.csv")[entry.label]
        results = [load_result(system, name, seed, directory) for system in systems]
        losses = [compute_loss(labels, result["predictions"]) for result in results]
        measurements.append([losses, [result["fit_seconds"] for result in results]])
    return len(pd.read_csv(directory / "table.csv")), *np.mean(measurements, axis=0)


def create_row(title, systems, losses, seconds, number_format, **cells):
    return {
        "Table": title,
        **cells,
        **{
            system: format(loss, number_format)
            for system, loss in zip(systems, losses, strict=True)
        },
        **{f"{system}, s": f"{item:.1f}" for system, item in zip(systems, seconds, strict=False)},
    }


def iterate_rows(names, systems, root):
    """Yield one row per table, and then the summaries."""
    measurements = []
    for name in names:
        row_count, losses, seconds = measure_table(name, systems, root)
        measurements.append((row_count, losses, seconds))
        gap = f"{losses[0] / losses[1:].min() - 1:+.1%}"
        yield create_row(name, systems, losses, seconds, ".5g", Rows=f"{row_count:,}", Gap=gap)
    row_counts, losses, seconds = map(np.array, zip(*measurements, strict=True))
    mean_seconds = gmean(seconds[row_counts >= MIN_TIMED_ROWS])
    yield create_row("geometric mean", systems, gmean(losses / losses[:, :1]), mean_seconds, ".3f")
    yield create_row("mean rank", systems, rankdata(losses, axis=1).mean(axis=0), [], ".2f")


def compare_systems(table_names):
    """Compare dbnpipe with the peers in TABLES_PEERS, or with all.

    TABLES_RESULT_DIRECTORY keeps the results, so that an interrupted run resumes.
    """
    systems = ["dbnpipe", *os.environ.get("TABLES_PEERS", ",".join(peers.PEERS)).split(",")]
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(os.environ.get("TABLES_RESULT_DIRECTORY", temporary_directory)).absolute()
        yield from iterate_rows(table_names, systems, root)


RESULT_TABLES = [
    ResultTable("held-out", HELD_OUT_TABLES, compare_systems),
    ResultTable("tuning", TUNING_TABLES, compare_systems),
]
