"""The files of a published version: writing them, detecting damage, and restoring the model."""

import shutil
from pathlib import Path

import msgspec
lazy import numpy as np

from dbnpipe.errors import InputError
from dbnpipe.store.artifacts import read_manifest
from dbnpipe.store.model_registry import History, ModelRegistry
from dbnpipe.store.permissions import apply_mask, get_directory_mask
from dbnpipe.utils.atomic_io import replace_atomically
from dbnpipe.utils.file_hash import hash_file
lazy from dbnpipe.estimators import load
lazy from dbnpipe.evaluation.data_profile import PROFILE_NAME, compute_profile
lazy from dbnpipe.retraining import compatibility
lazy from dbnpipe.retraining.candidate import Candidate

TRAINING_HASHES_NAME = "trained.npy"  # hashes of the rows that a version was trained on
ALL_HASHES_NAME = "rows.npy"  # hashes of all rows of its dataset
MODEL_STAGE_NAME = "Evaluate"


def write_version(registry: ModelRegistry, date: str, candidate: Candidate) -> dict[str, str]:
    """Add `candidate` to `registry`, and return the digests of the files that the gate needs."""

    def write_files(directory: Path) -> None:
        mask = get_directory_mask(candidate.model_path)
        apply_mask(directory, mask)
        # Copies, so that the version outlives garbage collection.
        for path in (*candidate.model_path.iterdir(), candidate.report_path):
            shutil.copyfile(path, directory / path.name)
        dataset = candidate.export.dataset
        schema = candidate.model.preprocessor_.schema
        hashes = compatibility.hash_training_rows(dataset, schema, candidate.train_indices)
        if candidate.start.version:
            start_path = registry.get_version_path(candidate.start.version)
            hashes = np.union1d(hashes, np.load(start_path / TRAINING_HASHES_NAME))
        np.save(directory / TRAINING_HASHES_NAME, hashes)
        all_hashes = compatibility.hash_dataset_rows(dataset, schema, by_identifier=True)
        np.save(directory / ALL_HASHES_NAME, all_hashes)
        profile = compute_profile(dataset, candidate.export.settings_hash)
        (directory / PROFILE_NAME).write_bytes(msgspec.json.encode(profile))
        apply_mask(directory, mask)

    registry.add_version(date, write_files)
    paths = sorted(registry.get_version_path(date).iterdir())
    return {path.name: hash_file(path) for path in paths if path.name != candidate.report_path.name}


def is_version_intact(registry: ModelRegistry, history: History, version: str) -> bool:
    """Return whether the files of `version` are as they were published."""
    directory = registry.get_version_path(version)
    checks = history.entries[version].checks
    if checks:
        return all(_has_digest(directory / name, digest) for name, digest in checks.files.items())
    try:  # version 0.1.0 recorded no digests
        load(directory)
        np.load(directory / TRAINING_HASHES_NAME, mmap_mode="r")
    except InputError, OSError, ValueError, EOFError:
        return False
    return True


def restore_latest_version(registry: ModelRegistry) -> bool:
    """Copy the files of the latest model from the store where they differ. Return if any did."""
    with registry.open_transaction() as history:
        source = registry.root / MODEL_STAGE_NAME / history.entries[history.latest].model_key
        manifest = read_manifest(source)
        directory = registry.get_version_path(history.latest)
        is_restored = False
        for name, record in manifest.files.items() if manifest else ():
            path = directory / Path(name).name
            is_needed = name.startswith("model/") and not _has_digest(path, record.sha256)
            if is_needed and _has_digest(source / name, record.sha256):
                directory.mkdir(parents=True, exist_ok=True)
                apply_mask(directory, get_directory_mask(source))
                with replace_atomically(path) as temporary_path:
                    shutil.copy(source / name, temporary_path)
                is_restored = True
    return is_restored


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return hash_file(path) == digest
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        return False
