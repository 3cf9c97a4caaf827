"""Large inputs: the speed of CSV reading, and time and memory by the number of rows."""

import json
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import pandas as pd
lazy from scipy import sparse

from benchmarks.commands import PROGRAM_DIRECTORY, format_overrides, run_command
from benchmarks.datasets import load_images
from benchmarks.results import ResultTable

CSV_BYTE_COUNT = 10**9
READING_ROUND_COUNT = 3
CSV_NAMES = ("50 numbers", "14 mixed columns", "784 pixels")
DATASET_SIZES = {
    f"{row_count:,} {layout}": (row_count, layout)
    for layout in ("dense", "sparse")
    for row_count in (60_000, 200_000, 600_000)
}
MEMORY_POLL_SECONDS = 0.02

# Each reader runs in a new process, which prints the seconds of `statement`.
READER_SCRIPT = """
import sys, tempfile, time
import numpy as np
{imports}
path = sys.argv[1]
start_time = time.perf_counter()
{statement}
print(time.perf_counter() - start_time)
"""
READER_SCRIPTS = {
    "read_csv": READER_SCRIPT.format(
        imports="from pyarrow.csv import ReadOptions, read_csv",
        statement="read_csv(path, ReadOptions(block_size=2**24))",
    ),
    "open_csv": READER_SCRIPT.format(
        imports="from pyarrow.csv import ReadOptions, open_csv",
        statement="for batch in open_csv(path, ReadOptions(block_size=2**22)): pass",
    ),
    "Reader": READER_SCRIPT.format(
        imports="""
from dbnpipe.datasets.readers import open_training_source
from dbnpipe.datasets.sources import Source
from dbnpipe.settings import DataSettings
""",
        statement="""
source = Source(path, label="label", digest="", has_labels=True)
with open_training_source(source, DataSettings()) as stream:
    for block in stream.blocks:
        np.ascontiguousarray(block.rows)
""",
    ),
    "`Download`": READER_SCRIPT.format(
        imports="""
import dbnpipe.datasets.readers
from dbnpipe.tasks import Download
""",
        statement="""
with tempfile.TemporaryDirectory() as store:
    Download(dataset=path, label="label", store=store).run()
""",
    ),
}


class MonitoredResult(NamedTuple):
    """A command's wall-clock time, peak memory without mapped files, and standard output."""

    seconds: float
    peak_megabytes: int
    stdout: bytes


def generate_csv_frames():
    """Return, by name, the frames whose rows are repeated to fill each CSV file."""
    rng = np.random.default_rng(0)
    row_count = 100_000
    numeric_frame = pd.DataFrame(rng.normal(size=(row_count, 50)).round(5)).add_prefix("x")
    labels = rng.choice(["yes", "no"], row_count)

    mixed_frame = numeric_frame.iloc[:, :8].mask(rng.random((row_count, 8)) < 0.05)
    mixed_frame.insert(0, "id", rng.integers(10**12, size=row_count))
    mixed_frame["day"] = np.datetime64("2020-01-01") + rng.integers(2000, size=row_count)
    for category_count in (3, 30, 3000):
        categories = rng.integers(category_count, size=row_count).astype(str)
        mixed_frame[f"kind{category_count}"] = np.char.add("kind ", categories)

    pixels = (load_images("mnist").rows[:20_000] * 255).astype(np.uint8)
    frames = (numeric_frame, mixed_frame, pd.DataFrame(pixels).add_prefix("pixel"))
    return {
        name: frame.assign(label=labels[: len(frame)])
        for name, frame in zip(CSV_NAMES, frames, strict=True)
    }


def time_readers(frame):
    """Repeat `frame` to `CSV_BYTE_COUNT` bytes, and return each reader's best seconds by name."""
    header, body = frame.to_csv(index=False).split("\n", 1)
    timings = defaultdict(list)
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write(f"{header}\n")
        file.writelines([body] * round(CSV_BYTE_COUNT / len(body)))
        file.flush()
        for _ in range(READING_ROUND_COUNT):
            for name, script in READER_SCRIPTS.items():
                timings[name].append(float(run_command("python", "-c", script, file.name).stdout))
    return {name: min(seconds) for name, seconds in timings.items()}


def compare_readers(names):
    """Time the CSV reader and the `Download` stage, relative to the faster of Arrow's readers."""
    frames = generate_csv_frames()
    for name in names:
        seconds = time_readers(frames[name])
        row = {"Columns": name, "Arrow": min(seconds["read_csv"], seconds["open_csv"])}
        for reader in ("Reader", "`Download`"):
            row |= {reader: seconds[reader], f"{reader} / Arrow": seconds[reader] / row["Arrow"]}
        yield row


def read_resident_kilobytes(pid):
    """Return the resident memory of a process, without mapped files. Requires Linux."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "RssShmem:")))


def monitor_dbnpipe(*arguments):
    """Run `dbnpipe` while polling its memory. Raise `CalledProcessError` if it fails."""
    command = [PROGRAM_DIRECTORY / "dbnpipe", *arguments]
    peak_kilobytes = 0
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_kilobytes = max(peak_kilobytes, read_resident_kilobytes(process.pid))
            time.sleep(MEMORY_POLL_SECONDS)
        seconds = time.perf_counter() - start_time
        stdout, _ = process.communicate()
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return MonitoredResult(seconds, peak_kilobytes // 1024, stdout)


def write_repeated_mnist(directory, row_count, layout):
    """Write "dense" or "sparse" rows and their labels, and return the two paths."""
    rows, labels = load_images("mnist")
    indices = np.arange(row_count) % len(rows)
    labels_path = Path(directory, "labels.npy")
    np.save(labels_path, labels[indices])
    if layout == "dense":
        rows_path = Path(directory, "rows.npy")
        np.save(rows_path, rows[indices])
    else:
        rows_path = Path(directory, "rows.npz")
        sparse.save_npz(rows_path, sparse.csr_array(rows)[indices], compressed=False)
    return rows_path, labels_path


def measure_sizes(names):
    """Run the default recipe with one epoch per stage, and then `dbnpipe predict`."""
    overrides = [f"{section}.n_iter=1" for section in ("pretrain", "autoencoder", "classifier")]
    for name in names:
        row_count, layout = DATASET_SIZES[name]
        with tempfile.TemporaryDirectory() as directory:
            rows_path, labels_path = write_repeated_mnist(directory, row_count, layout)
            options = ["--dataset", rows_path, "--label", labels_path, "--json"]
            options += ["--store", Path(directory, "store"), *format_overrides(overrides)]
            training = monitor_dbnpipe("run", *options)
            model_directory = json.loads(training.stdout)["model"]
            output_path = Path(directory, "predictions.csv")
            inference = monitor_dbnpipe("predict", model_directory, rows_path, "-o", output_path)
        yield {
            "Rows": name,
            "`run`, seconds": training.seconds,
            "µs per row": round(1e6 * training.seconds / row_count),
            "`run`, MB": training.peak_megabytes,
            "`predict`, seconds": inference.seconds,
            "`predict`, MB": inference.peak_megabytes,
        }


RESULT_TABLES = [
    ResultTable("csv", CSV_NAMES, compare_readers),
    ResultTable("size", DATASET_SIZES, measure_sizes),
]
