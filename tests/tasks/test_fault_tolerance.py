"""Killed runs, overlapping runs, full disks and other failures."""

import errno
import hashlib
import json
import resource
import signal
from collections import Counter
from pathlib import Path

import pytest

from dbnpipe.datasets import memmap_dataset
from tests.support.cli import STORE_PATH, invoke_cli
from tests.support.processes import PAUSE_PATH, PAUSING_MODULE, wait_until
from tests.support.sales_pipeline import SALES_ARGUMENTS, run_retrain

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("sales", "skip_figures")]

INTERRUPTED_EXIT_CODE = 130
RETRAIN_ARGUMENTS = ["retrain", *SALES_ARGUMENTS, "--date=2027-01-02"]
# Persistent chains, optimizer moments, early stopping, dropout and trials: every kind of state.
STATEFUL_OVERRIDES = [
    "--set=pretrain.method=pcd",
    "--set=pretrain.n_iter=5",
    "--set=autoencoder.n_iter=20",
    "--set=autoencoder.patience=10",
    "--set=classifier.dropout=0.2",
    "--set=classifier.n_iter=auto",
    "--set=classifier.init=autoencoder",  # the stages form a chain, so they pause one at a time
]
DBNPIPE_WITH_FREQUENT_LOGS = """
from dbnpipe.tasks.cli import main
from dbnpipe.training import progress

progress.SECONDS_BETWEEN_LINES = 0.1
main()
"""


def hash_content(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def hash_visible_files(store):
    """Verify and hash the artifacts and the published model, but not reports, which show times."""
    hashes = {}
    for directory in store.glob("[A-Z]*/*"):
        for name, record in json.loads((directory / "manifest.json").read_text())["files"].items():
            assert hash_content(directory / name) == record["sha256"]
            hashes[f"{directory.name}/{name}"] = record["sha256"]
    for path in store.glob("published/*/latest/*"):
        hashes[f"latest/{path.name}"] = hash_content(path)
    return {name: digest for name, digest in hashes.items() if "report" not in name}


def list_paused_keys():
    return {path.stem for path in Path().glob("*.paused")}


def kill_at_next_checkpoint(start_process, arguments, signal_number):
    """Run until another stage pauses at a checkpoint, send the signal, and return its key."""
    earlier_keys = list_paused_keys()
    process = start_process("python", "-m", PAUSING_MODULE, *arguments)
    (key,) = process.wait_while_running(lambda: list_paused_keys() - earlier_keys)
    process.send_signal(signal_number)
    assert process.wait_for_exit() != 0
    wait_until(lambda: not process.has_running_children())  # workers exit with their parent
    return key


def test_killed_runs_resume_to_bitwise_identical_store(start_process):
    arguments = [*RETRAIN_ARGUMENTS, *STATEFUL_OVERRIDES]
    assert invoke_cli(*arguments, "--store=uninterrupted").exit_code == 0
    expected_hashes = hash_visible_files(Path("uninterrupted"))

    PAUSE_PATH.touch()
    kills = [(signal.SIGKILL, 1), (signal.SIGTERM, 2), (signal.SIGKILL, 2), (signal.SIGINT, 1)]
    for signal_number, worker_count in kills:  # one for each stage that trains
        options = [*arguments, f"--workers={worker_count}"]
        key = kill_at_next_checkpoint(start_process, options, signal_number)
        assert list(STORE_PATH.glob(".locks/*.checkpoint")) == [
            STORE_PATH / f".locks/{key}.checkpoint"
        ]
        assert hash_visible_files(STORE_PATH).items() <= expected_hashes.items()

    assert invoke_cli(*arguments).exit_code == 0
    assert hash_visible_files(STORE_PATH) == expected_hashes


def test_sigterm_saves_checkpoint_immediately(start_process):
    Path("luigi.cfg").write_text("[dbnpipe]\ncheckpoint_seconds=1e9\n")
    arguments = [*SALES_ARGUMENTS, "--set=pretrain.layer.1.n_iter=1000000"]
    process = start_process("python", "-c", DBNPIPE_WITH_FREQUENT_LOGS, "run", *arguments)
    process.wait_while_running(lambda: "epoch" in process.read_log())
    process.terminate()
    assert process.wait_for_exit() == INTERRUPTED_EXIT_CODE
    assert "Stopped" in process.read_log()
    assert "Traceback" not in process.read_log()
    assert "to resume" in invoke_cli("status", *arguments).stdout


def test_overlapping_runs_compute_each_stage_once(start_process):
    PAUSE_PATH.touch()
    arguments = ["-m", PAUSING_MODULE, *RETRAIN_ARGUMENTS, "--set=autoencoder.init=stack"]
    processes = [start_process("python", *arguments) for _ in range(2)]
    # One run is training, and both have leased their stages.
    processes[0].wait_while_running(list_paused_keys)
    processes[1].wait_while_running(lambda: len(list(STORE_PATH.glob(".locks/job-*.keys"))) == 2)
    PAUSE_PATH.unlink()
    assert [process.wait_for_exit() for process in processes] == [0, 0]

    # A finished fit logs one summary line. Periodic progress lines end with a percentage.
    lines = "".join(process.read_log() for process in processes).splitlines()
    fit_counts = Counter(line.partition(" ")[0] for line in lines if not line.endswith("%)"))
    assert [fit_counts[name] for name in ("RBM", "autoencoder", "classifier")] == [2, 1, 1]


def test_failures_publish_nothing_and_leave_store_usable(start_process, sales, monkeypatch, caplog):
    run_retrain(day=1, table=sales[:400])
    sales.to_csv("sales.csv", index=False)
    original_check_labels = memmap_dataset._check_labels

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    def modify_source_and_check_labels(*arguments):
        sales[1:].to_csv("sales.csv", index=False)
        return original_check_labels(*arguments)

    def raise_read_only_error(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    def assert_retrain_fails(expected_message, *options):
        assert invoke_cli(*RETRAIN_ARGUMENTS, *options).exit_code == 1
        assert expected_message in caplog.text

    process = start_process("dbnpipe", *RETRAIN_ARGUMENTS, preexec_fn=limit_file_size)
    assert process.wait_for_exit() == 1
    assert "File too large" in process.read_log()
    assert "Traceback" not in process.read_log()
    with monkeypatch.context() as patch:
        patch.setattr(memmap_dataset, "_check_labels", modify_source_and_check_labels)
        assert_retrain_fails("changed while it was being read")
    with monkeypatch.context() as patch:
        patch.setattr("dbnpipe.store.locks.FileLock", raise_read_only_error)
        assert_retrain_fails("Read-only file system")
    assert_retrain_fails(
        "diverged", "--set=autoencoder.optimizer=sgd", "--set=autoencoder.learning_rate=1e5"
    )

    assert "2027-01-02" not in invoke_cli("history").stdout
    assert list(STORE_PATH.glob(".locks/*")) == []
    assert run_retrain("--tolerance=1", day=2)["outcome"] == "published"
