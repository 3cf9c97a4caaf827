"""Garbage collection. It deletes only files listed in a manifest or left by an unfinished stage."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from dbnpipe.datasets.discovery import STORE_MARKER
from dbnpipe.errors import InputError
from dbnpipe.store.artifacts import MANIFEST_NAME, check_store_format, read_manifest
from dbnpipe.store.locks import (
    LOCK_DIRECTORY_NAME,
    STORE_LOCK_NAME,
    acquire_lock,
    is_locked,
    read_leased_keys,
)

RESULT_KINDS = ("Evaluate", "Report", "Sweep", "checkpoint")  # users may still depend on these
SECONDS_PER_DAY = 86400
_LOCK_ENTRY_PATTERN = re.compile(
    r"(?P<lock>[0-9a-f]{64}|job-[0-9a-f]{32})(?:\.(?P<suffix>draft|checkpoint|checkpoint~|keys))?"
)


@dataclass(frozen=True)
class StoreItem:
    """An artifact, or an entry of the lock directory that no process has locked."""

    kind: str  # a stage's name, "checkpoint" or "leftover"
    key: str  # the cache key, or the name of a lease's lock
    path: Path
    files: list[Path]
    byte_count: int


def iterate_store_items(root: Path) -> Iterator[StoreItem]:
    """Yield everything that garbage collection could delete from the store at `root`."""
    check_store_format(root)
    if not (root / STORE_MARKER).exists():
        raise InputError(f"{root} is not a dbnpipe store: it has no {STORE_MARKER}")
    yield from _iterate_artifacts(root)
    yield from _iterate_unlocked_entries(root)


def collect_garbage(
    root: Path, *, include_results: bool, keep_days: float, dry_run: bool
) -> list[StoreItem]:
    """Delete the items that no running process has leased. Published versions are never deleted.

    Parameters
    ----------
    root : Path
        The store's directory.
    include_results : bool
        Whether to delete the items of `RESULT_KINDS` too.
    keep_days : float
        Keep artifacts and checkpoints modified within this many days.
    dry_run : bool
        Only select the items.

    Returns
    -------
    items : list of StoreItem
        The deleted items, or with `dry_run` those that would be deleted.
    """
    cutoff_time = time.time() - keep_days * SECONDS_PER_DAY
    selected_items = []
    with ExitStack() as exit_stack:
        if root.is_dir() and not dry_run:
            # No process can lease an item between its selection and its deletion.
            exit_stack.enter_context(acquire_lock(root, STORE_LOCK_NAME))
        leased_keys = read_leased_keys(root)
        for item in list(iterate_store_items(root)):
            if item.key in leased_keys or (item.kind in RESULT_KINDS and not include_results):
                continue
            if item.kind != "leftover" and item.path.stat().st_mtime > cutoff_time:
                continue
            selected_items.append(item)
            if not dry_run:
                _delete_item(root, item)
    return selected_items


def _iterate_artifacts(root: Path) -> Iterator[StoreItem]:
    for directory in sorted(root.glob("[A-Z]*/*")):
        stage_name = directory.parent.name
        try:
            manifest = None if directory.is_symlink() else read_manifest(directory)
        except PermissionError:  # it is private to another user
            continue
        if manifest is None or manifest.identity.get("stage") != stage_name:
            continue
        # The manifest is deleted last, so that an interrupted deletion can be repeated.
        listed_paths = [directory / name for name in (*manifest.files, MANIFEST_NAME)]
        files = [
            path
            for path in listed_paths
            if path.is_file() and path.resolve().is_relative_to(directory.resolve())
        ]
        yield StoreItem(stage_name, directory.name, directory, files, _sum_file_sizes(files))


def _iterate_unlocked_entries(root: Path) -> Iterator[StoreItem]:
    for path in sorted((root / LOCK_DIRECTORY_NAME).glob("*")):
        match = _LOCK_ENTRY_PATTERN.fullmatch(path.name)
        if match is None or is_locked(root, match["lock"]):
            continue
        kind = "checkpoint" if match["suffix"] == "checkpoint" else "leftover"
        files = [file for file in (path, *path.rglob("*")) if file.is_file()]
        yield StoreItem(kind, match["lock"], path, files, _sum_file_sizes(files))


def _sum_file_sizes(files: list[Path]) -> int:
    byte_count = 0
    for file in files:
        with suppress(FileNotFoundError):  # its job has just finished
            byte_count += file.lstat().st_size
    return byte_count


def _delete_item(root: Path, item: StoreItem) -> None:
    if item.path.parent.name == LOCK_DIRECTORY_NAME:
        _delete_lock_entry(root, item)
    else:
        _delete_artifact(item)


def _delete_lock_entry(root: Path, item: StoreItem) -> None:
    # Only its holder may delete a lock file (no suffix); `acquire_lock` does so on release.
    with suppress(Timeout), acquire_lock(root, item.key, blocking=False):
        if item.path.is_dir():
            shutil.rmtree(item.path)
        elif item.path.suffix:
            item.path.unlink(missing_ok=True)


def _delete_artifact(item: StoreItem) -> None:
    for file in item.files:
        file.unlink(missing_ok=True)
    for file in item.files:
        depth = len(file.relative_to(item.path).parts)
        with suppress(OSError):  # a directory that holds a user's file stays
            for directory in file.parents[:depth]:
                directory.rmdir()
