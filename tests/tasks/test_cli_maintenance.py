"""`dbnpipe status` and `dbnpipe gc`."""

import json
import subprocess

import pytest

from tests.support.cli import STORE_PATH, invoke_cli, snapshot_directory
from tests.support.sales_pipeline import (
    SALES_ARGUMENTS,
    SALES_PARAMETERS,
    list_artifacts,
    run_retrain,
)

pytestmark = pytest.mark.usefixtures("sales", "skip_figures")

# Leases the first three stages, and runs until it is killed.
LEASING_SCRIPT = f"""
from dbnpipe.tasks import PretrainLayer

PretrainLayer(**{SALES_PARAMETERS}).complete()
print("leased", flush=True)
input()
"""


def get_stage_states(*options):
    result = invoke_cli("status", *SALES_ARGUMENTS, "--json", *options)
    return [stage["state"] for stage in json.loads(result.stdout)["stages"]]


def test_status_does_not_create_store():
    assert set(get_stage_states()) == {"to do"}
    assert not STORE_PATH.exists()


def test_status_reports_cached_and_damaged_stages():
    invoke_cli("run", *SALES_ARGUMENTS)
    assert get_stage_states("--set=classifier.dropout=0.1") == ["cached"] * 6 + ["to do"] * 3

    (rows_path,) = STORE_PATH.glob("Preprocess/*/train_scaled.npy")
    content = rows_path.read_bytes()
    rows_path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert get_stage_states() == ["cached", "damaged"] + ["cached"] * 7
    assert invoke_cli("run", *SALES_ARGUMENTS, "--set=seed=1").exit_code == 0
    assert rows_path.read_bytes() == content
    summary = json.loads(invoke_cli("status", "--json").stdout)
    assert summary["held"]["PretrainLayer"]["count"] == 4


def test_gc_dry_run_and_keep_days_preserve_artifacts():
    run_retrain(day=1)
    leftover_path = STORE_PATH / f".locks/{'0' * 64}.draft"
    leftover_path.mkdir()
    snapshot = snapshot_directory(STORE_PATH)
    assert "Would free" in invoke_cli("gc", "--results", "--dry-run").stdout
    assert snapshot_directory(STORE_PATH) == snapshot
    invoke_cli("gc", "--keep-days", "1")
    assert set(snapshot) - set(snapshot_directory(STORE_PATH)) == {leftover_path}


def test_gc_keeps_leased_artifacts_user_files_and_published_versions(start_process):
    run_retrain(day=1)
    (download_directory,) = list_artifacts("Download")
    user_paths = {
        download_directory / "notes.txt",
        STORE_PATH / "Report/notes/notes.txt",
        STORE_PATH / ".locks/notes",
        STORE_PATH / "notes.txt",
    }
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("written by the user")
    published = snapshot_directory(STORE_PATH / "published")

    with start_process("python", "-c", LEASING_SCRIPT, stdin=subprocess.PIPE) as job:
        job.wait_while_running(lambda: "leased" in job.read_log())
        invoke_cli("gc")
        assert get_stage_states() == ["cached"] * 3 + ["to do"] * 4 + ["cached"] * 2
        job.kill()

    invoke_cli("gc", "--results")
    remaining = {path for path, content in snapshot_directory(STORE_PATH).items() if content}
    assert remaining - set(published) == {*user_paths, STORE_PATH / "dbnpipe-store.json"}
    assert snapshot_directory(STORE_PATH / "published") == published
    assert run_retrain(day=2)["outcome"] == "unchanged"


def test_gc_rejects_directory_that_is_not_store():
    assert "not a dbnpipe store" in invoke_cli("gc", "--store", ".").stderr
