"""Killing the pipeline at random times, and comparing its output with an uninterrupted run's."""

import hashlib
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.commands import PROGRAM_DIRECTORY, format_overrides
from benchmarks.results import ResultTable

SALES_PATH = Path(__file__).parents[1] / "data/sales.csv"
STORE_NAME = "store"
# These cover every kind of checkpointed state: persistent chains, optimizer moments, dropout,
# early stopping and the trials of the epoch search.
OVERRIDES = ("pretrain.method=pcd", "autoencoder.patience=200", "pretrain.n_iter=600")
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
KILL_COUNT = 200
MAX_KILL_DELAY_SECONDS = 1.0
WORKER_EXIT_TIMEOUT_SECONDS = 10


def start_pipeline(directory, worker_count):
    """Start `dbnpipe retrain` in `directory`, as the leader of a new process group."""
    (directory / "luigi.cfg").write_text("[dbnpipe]\ncheckpoint_seconds = 0.03\n")
    options = ["--dataset", str(SALES_PATH), "--label", "churned", "--date", "2027-01-02"]
    options += ["--store", STORE_NAME, f"--workers={worker_count}", *format_overrides(OVERRIDES)]
    return subprocess.Popen(
        [PROGRAM_DIRECTORY / "dbnpipe", "retrain", *options],
        cwd=directory,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def hash_file(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def verify_and_hash_outputs(store):
    """Check each artifact against its manifest, and return the digest of each file by name.

    Reports are omitted from the result, because they contain timings.
    """
    digests = {}
    for artifact_directory in store.glob("[A-Z]*/*"):
        manifest = json.loads((artifact_directory / "manifest.json").read_text())
        for name, entry in manifest["files"].items():
            path = artifact_directory / name
            assert hash_file(path) == entry["sha256"], f"{path} does not match its manifest"
            digests[f"{artifact_directory.name}/{name}"] = entry["sha256"]
    for path in store.glob("published/*/latest/*"):
        digests[f"latest/{path.name}"] = hash_file(path)
    return {name: digest for name, digest in digests.items() if "report" not in name}


def is_process_group_alive(group_id):
    """Return whether the process group has a member that is not a zombie."""
    listing = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True)
    processes = map(str.split, listing.stdout.splitlines())
    return any(int(pgid) == group_id and not state.startswith("Z") for pgid, state in processes)


def wait_for_process_group(group_id):
    """Wait until the workers of a killed pipeline have exited."""
    deadline = time.monotonic() + WORKER_EXIT_TIMEOUT_SECONDS
    while is_process_group_alive(group_id):
        if time.monotonic() > deadline:
            os.killpg(group_id, signal.SIGKILL)
            raise AssertionError(f"a worker outlived its parent by {WORKER_EXIT_TIMEOUT_SECONDS} s")
        time.sleep(0.02)


def wait_for_running_stage(process, store):
    """Wait until a stage writes its temporary directory. A kill during startup tests nothing."""
    start_time = time.time()
    while process.poll() is None:
        try:
            if any(path.stat().st_mtime > start_time for path in store.glob(".locks/*.draft")):
                return
        except FileNotFoundError:  # a stage has just finished
            return
        time.sleep(0.003)


def compute_expected_digests():
    """Run the pipeline without interruption, and return the digests of its output."""
    with tempfile.TemporaryDirectory() as directory:
        exit_code = start_pipeline(Path(directory), worker_count=1).wait()
        assert exit_code == 0, f"the uninterrupted run exited with code {exit_code}"
        return verify_and_hash_outputs(Path(directory, STORE_NAME))


def run_until_complete(directory, expected_digests, max_kill_count, rng):
    """Restart the pipeline after each kill until it succeeds, verifying the store each time.

    Returns a list that has, for each kill, whether it left a checkpoint.
    """
    store = directory / STORE_NAME
    has_checkpoint_by_kill: list[bool] = []
    while True:
        process = start_pipeline(directory, worker_count=rng.choice((1, 2)))
        should_kill = len(has_checkpoint_by_kill) < max_kill_count
        if should_kill:
            wait_for_running_stage(process, store)
            time.sleep(rng.uniform(0, MAX_KILL_DELAY_SECONDS))
            process.send_signal(rng.choice(SIGNALS))
        exit_code = process.wait()
        if exit_code == 0:
            break
        assert should_kill, f"an uninterrupted run exited with code {exit_code}"
        wait_for_process_group(process.pid)
        unexpected_files = verify_and_hash_outputs(store).items() - expected_digests.items()
        assert not unexpected_files, f"files differ from the uninterrupted run: {unexpected_files}"
        has_checkpoint_by_kill.append(any(store.glob(".locks/*.checkpoint")))
    assert verify_and_hash_outputs(store) == expected_digests, "the final output differs"
    return has_checkpoint_by_kill


def inject_faults(_names):
    """Complete runs until `KILL_COUNT` kills have been sent."""
    rng = random.Random(0)
    expected_digests = compute_expected_digests()
    has_checkpoint_by_kill: list[bool] = []
    run_count = 0
    while len(has_checkpoint_by_kill) < KILL_COUNT:
        remaining_kill_count = KILL_COUNT - len(has_checkpoint_by_kill)
        with tempfile.TemporaryDirectory() as directory:
            has_checkpoint_by_kill += run_until_complete(
                Path(directory), expected_digests, remaining_kill_count, rng
            )
        run_count += 1
    yield {
        "Kills": KILL_COUNT,
        "Kills that left a checkpoint": sum(has_checkpoint_by_kill),
        "Runs, all bitwise identical": run_count,
    }


RESULT_TABLES = [ResultTable("fault-injection", ["kills"], inject_faults)]
