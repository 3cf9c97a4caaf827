"""`Artifact`: atomic writes, states and the manifest's format."""

import json
import subprocess
import sys

import pytest

from dbnpipe.store.artifacts import Artifact, read_manifest
from dbnpipe.store.locks import acquire_lock

IMPORT_SCRIPT = """
import sys
from dbnpipe.store import artifacts, garbage_collection, locks, model_registry
from dbnpipe.retraining import promotion, warm_starts

print(sorted(sys.modules.keys() & {"luigi", "pyarrow", "scipy", "sklearn"}))
"""


@pytest.fixture
def artifact(tmp_path):
    return Artifact(tmp_path / "store", {"stage": "Test"})


def write_product(directory):
    (directory / "product.txt").write_text("content")


def test_artifact_is_invisible_during_build_and_built_once(artifact):
    visibility_by_call = []

    def build(directory):
        write_product(directory)
        visibility_by_call.append(artifact.path.exists())

    artifact.write(build, ["product.txt"])
    artifact.write(build, ["product.txt"])
    assert visibility_by_call == [False]
    assert list(read_manifest(artifact.path).files) == ["product.txt"]


def test_missing_product_raises_and_leaves_no_store(artifact):
    with pytest.raises(RuntimeError, match="Test did not write model"):
        artifact.write(write_product, ["model"])
    assert not artifact.root.exists()


def test_temporary_directory_of_killed_run_is_discarded(artifact):
    leftover_directory = artifact.root / ".locks" / f"{artifact.key}.draft"
    leftover_directory.mkdir(parents=True)
    (leftover_directory / "partial.txt").touch()
    artifact.write(write_product, ["product.txt"])
    assert list(read_manifest(artifact.path).files) == ["product.txt"]
    assert not leftover_directory.exists()


def test_state_follows_lock_checkpoint_and_content(artifact):
    assert artifact.get_state() == "to do"
    with acquire_lock(artifact.root, artifact.key):
        assert artifact.get_state() == "running"
        artifact.checkpoint_path.touch()
    assert artifact.get_state() == "to resume"
    artifact.write(write_product, ["product.txt"])
    assert artifact.get_state() == "cached"
    (artifact.path / "product.txt").write_text("other content")
    assert artifact.get_state() == "damaged"


def test_manifest_has_format_1_keys(artifact):
    artifact.write(write_product, ["product.txt"])
    manifest = json.loads((artifact.path / "manifest.json").read_text())
    assert list(manifest) == ["format", "identity", "files", "seconds", "versions"]
    assert list(manifest["files"]["product.txt"]) == ["size", "sha256"]


def test_store_imports_neither_luigi_nor_slow_libraries():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], text=True) == "[]\n"
