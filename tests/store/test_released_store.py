"""A store written by version 0.1.0 stays usable. tests/saved/store-1/README.md describes it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import dbnpipe.tasks
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from click.testing import CliRunner
from dbnpipe.tasks.cli import main

import dbnpipe
from dbnpipe.store.garbage_collection import collect_garbage
from dbnpipe.store.model_registry import ModelRegistry

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "saved" / "store-1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
RUN_ARGUMENTS = ("recipe.toml", "--dataset", "orders.csv", "--label", "returned")
REFUSED_EXIT_CODE = 3
MARKER_LOSS = -1000.0  # training cannot produce it, so it can only come from a checkpoint
# The stages whose version has been raised since. Their released versions give the released keys.
RELEASED_VERSIONS = {"Download": 3, "Evaluate": 5, "Report": 4}
BUILD_SCRIPT = """
import json, sys
import luigi
import dbnpipe.tasks

for name, version in json.loads(sys.argv[2]).items():
    getattr(dbnpipe.tasks, name).version = version
tasks = [
    getattr(dbnpipe.tasks, name)(
        recipe="recipe.toml", dataset="orders.csv", label="returned", store=store, set=overrides
    )
    for name, store, overrides in json.loads(sys.argv[1])
]
sys.exit(not luigi.build(tasks, local_scheduler=True, log_level="WARNING"))
"""


def write_table(directory, row_count):
    lines = (FIXTURE_DIRECTORY / "orders.csv").read_text().splitlines(keepends=True)
    (directory / "orders.csv").write_text("".join(lines[: row_count + 1]))


def extract_fixture(directory):
    with tarfile.open(FIXTURE_DIRECTORY / "store.tar.xz") as archive:
        archive.extractall(directory, filter="tar")
    shutil.copy(FIXTURE_DIRECTORY / "recipe.toml", directory)
    write_table(directory, row_count=120)


def read_input_rows():
    return pd.read_csv(FIXTURE_DIRECTORY / "orders.csv", nrows=5)


def run_command(*arguments, exit_code=0):
    result = CliRunner().invoke(main, [*arguments, "--store", "store", "--json"])
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def run_retrain(*options, exit_code=0):
    arguments = [*RUN_ARGUMENTS, "--name", "orders", "--date", "2027-01-06", *options]
    return run_command("retrain", *arguments, exit_code=exit_code)


def get_checkpoint_path(store, name):
    return store / ".locks" / f"{EXPECTED['checkpoints'][name]['key']}.checkpoint"


def edit_checkpoint(path, edit_metadata):
    """Rewrite a format 1 checkpoint: a SHA-256, then safetensors with a tensor of JSON bytes."""
    tensors = safetensors.numpy.load(path.read_bytes()[32:])
    metadata = json.loads(tensors["json"].tobytes())
    edit_metadata(metadata)
    tensors["json"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    content = safetensors.numpy.save(tensors)
    path.write_bytes(hashlib.sha256(content).digest() + content)


def mark_first_epoch(metadata):
    metadata["facts"]["history"][0]["marker"] = MARKER_LOSS


def mark_longer_trial(metadata):
    """Results 0 to 4 are the folds of the shortest candidate, which wins without the marker."""
    metadata["results"][5] = MARKER_LOSS


def load_stage_model(store, name):
    checkpoint = EXPECTED["checkpoints"][name]
    return dbnpipe.load(store / checkpoint["task"] / checkpoint["key"] / "model")


def get_history(model):
    return model.rbms_[0].history_ if isinstance(model, dbnpipe.DBN) else model.history_


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    extract_fixture(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def _use_released_versions(monkeypatch):
    for name, version in RELEASED_VERSIONS.items():
        monkeypatch.setattr(getattr(dbnpipe.tasks, name), "version", version)


@pytest.fixture(scope="module")
def resumed_directory(tmp_path_factory):
    """Finish the interrupted stages in `store`, and in a copy, `marked`, with marked checkpoints.

    A restart gives the same model as a resumption, so only a marker can distinguish the two.
    """
    directory = tmp_path_factory.mktemp("resumed")
    extract_fixture(directory)
    marked_store = shutil.copytree(directory / "store", directory / "marked", symlinks=True)
    edit_checkpoint(get_checkpoint_path(marked_store, "pcd"), mark_first_epoch)
    edit_checkpoint(get_checkpoint_path(marked_store, "early_stopping"), mark_first_epoch)
    edit_checkpoint(get_checkpoint_path(marked_store, "epoch_search"), mark_longer_trial)
    tasks = [
        (checkpoint["task"], store, checkpoint["set"])
        for store in ("store", "marked")
        for checkpoint in EXPECTED["checkpoints"].values()
    ]
    subprocess.run(
        [sys.executable, "-c", BUILD_SCRIPT, json.dumps(tasks), json.dumps(RELEASED_VERSIONS)],
        cwd=directory,
        env=os.environ | {"DBNPIPE_ISA": "baseline"},  # the build that wrote the checkpoints
        check=True,
        timeout=300,
    )
    return directory


@pytest.mark.usefixtures("_use_released_versions")
def test_released_run_is_fully_cached(working_directory):
    run = run_command("run", *RUN_ARGUMENTS)
    assert [[stage["name"], stage["key"]] for stage in run["stages"]] == EXPECTED["run"]["stages"]
    assert all(stage["cached"] for stage in run["stages"])
    assert run["metrics"] == EXPECTED["run"]["metrics"]


def test_rows_of_released_readers_are_not_reused(working_directory):
    stage = dbnpipe.tasks.Download(
        recipe="recipe.toml", dataset="orders.csv", label="returned", store="store"
    )
    assert not stage.output().exists()


def test_built_in_dataset_keeps_released_version(working_directory):
    stage = dbnpipe.tasks.Download(dataset="digits", store="store")
    assert stage.output().identity["version"] == RELEASED_VERSIONS["Download"]


def test_rollback_works_after_collecting_released_artifacts(working_directory):
    store = working_directory / "store"
    collect_garbage(store, include_results=True, keep_days=-1e4, dry_run=False)
    assert not list(store.glob("[A-Z]*/*"))
    assert ModelRegistry(store, "orders").roll_back() == "2027-01-01"
    probabilities = dbnpipe.load(store / "published/orders/latest").predict_proba(read_input_rows())
    np.testing.assert_allclose(probabilities, EXPECTED["probabilities"]["2027-01-01"], atol=1e-5)


def test_status_and_history_list_released_series(working_directory):
    assert run_command("status")["published"] == {"orders": EXPECTED["history"]["latest"]}
    history = run_command("history")
    assert history["latest"] == EXPECTED["history"]["latest"]
    assert history["dates"] == EXPECTED["history"]["dates"]


@pytest.mark.parametrize("version", ["latest", *EXPECTED["probabilities"]])
def test_published_version_predicts_recorded_probabilities(working_directory, version):
    is_latest = version == "latest"
    date = EXPECTED["history"]["latest"] if is_latest else version
    path = Path("store/published/orders", "latest" if is_latest else f"versions/{date}")
    probabilities = dbnpipe.load(path).predict_proba(read_input_rows())
    np.testing.assert_allclose(probabilities, EXPECTED["probabilities"][date], atol=1e-5)


def test_released_classifier_samples_from_its_pretraining_rbms(working_directory):
    model = "store/published/orders/versions/2027-01-01"
    assert CliRunner().invoke(main, ["sample", model, "-n", "3"]).stdout.count("\n") == 4


def test_retrain_detects_unchanged_inputs_of_released_version(working_directory):
    write_table(working_directory, row_count=140)
    assert run_retrain()["outcome"] == "unchanged"


def test_retrain_refuses_rolled_back_released_version(working_directory):
    write_table(working_directory, row_count=160)
    entry = run_retrain("--warm", "--tolerance", "1", exit_code=REFUSED_EXIT_CODE)
    assert entry["outcome"] == "refused"
    history = run_command("history")
    assert history["latest"] == EXPECTED["history"]["latest"]
    assert history["dates"]["2027-01-05"]["outcome"] == "rolled back"


def test_retrain_warm_starts_from_released_version(working_directory):
    write_table(working_directory, row_count=180)
    Path("orders.csv").chmod(0o600)
    entry = run_retrain("--warm", "--tolerance", "1")
    assert entry["outcome"] == "published"
    assert entry["started_from"] == EXPECTED["history"]["latest"]
    version_path = Path("store/published/orders/versions/2027-01-06")
    assert not any(path.stat().st_mode & 0o007 for path in (version_path, *version_path.iterdir()))
    history = run_command("history")
    assert history["latest"] == "2027-01-06"
    del history["dates"]["2027-01-06"]
    assert history["dates"] == EXPECTED["history"]["dates"]


@pytest.mark.parametrize("name", EXPECTED["checkpoints"])
def test_resumed_checkpoint_matches_uninterrupted_run(resumed_directory, name):
    expected = EXPECTED["checkpoints"][name]
    model = load_stage_model(resumed_directory / "store", name)
    history = get_history(model)
    assert len(history) == expected["epoch_count"]
    assert history[-1] == pytest.approx(expected["last_epoch"], rel=1e-6)
    compute_outputs = model.transform if isinstance(model, dbnpipe.DBN) else model.predict_proba
    # The tolerance covers inference in this process, which may use another instruction set.
    np.testing.assert_allclose(compute_outputs(read_input_rows()), expected["outputs"], atol=1e-5)
    assert not get_checkpoint_path(resumed_directory / "store", name).exists()


@pytest.mark.parametrize("name", ["pcd", "early_stopping"])
def test_finished_epochs_are_restored_from_checkpoint(resumed_directory, name):
    model = load_stage_model(resumed_directory / "marked", name)
    assert get_history(model)[0]["marker"] == MARKER_LOSS


def test_finished_trials_are_restored_from_checkpoint(resumed_directory):
    """The marked loss makes the second candidate win the search for `n_iter`."""
    model = load_stage_model(resumed_directory / "marked", "epoch_search")
    assert model.chosen_["n_iter"] > EXPECTED["checkpoints"]["epoch_search"]["epoch_count"]
