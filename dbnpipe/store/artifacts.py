"""Content-addressed artifacts: one directory per cache key, written atomically."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import msgspec

from dbnpipe.datasets.discovery import STORE_MARKER
from dbnpipe.errors import InputError
from dbnpipe.store.locks import LOCK_DIRECTORY_NAME, STORE_LOCK_NAME, acquire_lock, is_locked
from dbnpipe.store.permissions import apply_mask, get_directory_mask
from dbnpipe.utils.atomic_io import fsync_path, replace_atomically, write_atomically
from dbnpipe.utils.file_hash import hash_file

STORE_FORMAT = 1
MANIFEST_NAME = "manifest.json"
RECORDED_PACKAGES = ("dbnpipe", "numpy", "scikit-learn")
IO_THREAD_COUNT = 4

type ArtifactState = Literal["cached", "running", "to resume", "damaged", "to do"]


class StoreMarker(msgspec.Struct):
    """The content of the file that marks a directory as a store."""

    format: int


class FileRecord(msgspec.Struct):
    """The size in bytes and the SHA-256 of one file of an artifact."""

    size: int
    sha256: str


class Manifest(msgspec.Struct):
    """The content of an artifact's `manifest.json`. Its JSON keys are fixed by store format 1."""

    format: int
    identity: dict[str, Any]  # the cache key is its hash
    files: dict[str, FileRecord]  # by path relative to the artifact's directory
    build_seconds: float = msgspec.field(name="seconds")
    package_versions: dict[str, str] = msgspec.field(name="versions")


def compute_cache_key(identity: Mapping[str, object]) -> str:
    """Return the SHA-256 of `identity` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def check_store_format(root: Path) -> None:
    """Raise `InputError` if `root` cannot be a store or has a newer format. It need not exist."""
    try:
        marker = msgspec.json.decode((root / STORE_MARKER).read_bytes(), type=StoreMarker)
    except FileNotFoundError:
        return
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"cannot use {root} as a store: {error}") from None
    if marker.format > STORE_FORMAT:
        raise InputError(
            f"the store {root} has format {marker.format}, but this version supports up to "
            f"format {STORE_FORMAT}; upgrade dbnpipe to use it"
        )


def write_json(path: Path, content: msgspec.Struct, permission_mask: int = 0) -> None:
    """Write `content` atomically as indented JSON. The caller holds a lock that covers `path`."""
    encoded = msgspec.json.format(msgspec.json.encode(content))
    temporary_path = path.with_name(f".{path.name}.draft")
    write_atomically(path, encoded, temporary_path=temporary_path, permission_mask=permission_mask)


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in `directory`, or None if it is missing, corrupt or of another key."""
    try:
        manifest = msgspec.json.decode((directory / MANIFEST_NAME).read_bytes(), type=Manifest)
    except FileNotFoundError, NotADirectoryError, UnicodeError, msgspec.DecodeError:
        return None
    if compute_cache_key(manifest.identity) != directory.name or not manifest.files:
        return None
    return manifest


@dataclass
class Artifact:
    """The output directory of one stage, at `root/STAGE/KEY`.

    Parameters
    ----------
    root : Path
        The store's directory.
    identity : dict
        Everything that determines the content, as JSON values. `identity["stage"]` is STAGE.

    Attributes
    ----------
    key : str
        The cache key, a hash of `identity`.
    path : Path
        The artifact's directory, which exists only once it is complete.
    checkpoint_path : Path
        The training checkpoint of an unfinished build.
    """

    root: Path
    identity: dict[str, Any]

    def __post_init__(self) -> None:
        self.key = compute_cache_key(self.identity)
        self.path: Path = self.root / self.identity["stage"] / self.key
        self.checkpoint_path = self.root / LOCK_DIRECTORY_NAME / f"{self.key}.checkpoint"

    @property
    def seconds(self) -> float:
        """The recorded build time, or 0 if the artifact has not been built."""
        manifest = read_manifest(self.path)
        return manifest.build_seconds if manifest else 0.0

    def exists(self) -> bool:
        """Return whether every file in the manifest is present and has its recorded hash."""
        manifest = read_manifest(self.path)
        if manifest is None:
            return False
        try:
            return all(
                hash_file(self.path / name) == record.sha256
                for name, record in manifest.files.items()
            )
        except FileNotFoundError, NotADirectoryError:
            return False

    def get_state(self) -> ArtifactState:
        """Return the state that `dbnpipe status` prints."""
        if self.exists():
            return "cached"
        if is_locked(self.root, self.key):
            return "running"
        if self.checkpoint_path.exists():
            return "to resume"
        return "damaged" if self.path.exists() else "to do"

    def write(self, build: Callable[[Path], object], required_files: Sequence[str]) -> None:
        """Build the artifact under its lock, unless another process already has.

        Parameters
        ----------
        build : callable
            Writes the files into the empty temporary directory that it is given. Users who
            cannot enter it afterwards, or cannot enter an upstream artifact, get no permissions.
        required_files : sequence of str
            The files or directories that `build` must create.
        """
        with acquire_lock(self.root, self.key):
            if self.exists():
                return
            # The lock reserves this fixed name, so the leftover of a killed run is overwritten.
            temporary_path = self.root / LOCK_DIRECTORY_NAME / f"{self.key}.draft"
            with replace_atomically(self.path, temporary_path=temporary_path) as directory:
                directory.mkdir()
                self._inherit_permissions(directory)
                start_time = time.perf_counter()
                build(directory)
                for name in required_files:
                    if not (directory / name).exists():
                        raise RuntimeError(f"{self.identity['stage']} did not write {name}")
                self._write_manifest(directory, start_time)
                apply_mask(directory, get_directory_mask(directory))
                self._write_store_marker()
                self.path.parent.mkdir(exist_ok=True)
            self.checkpoint_path.unlink(missing_ok=True)

    def _inherit_permissions(self, directory: Path) -> None:
        for key in self.identity.get("upstream", {}).values():
            for upstream_directory in self.root.glob(f"*/{key}/"):
                apply_mask(directory, get_directory_mask(upstream_directory))

    def _write_manifest(self, directory: Path, start_time: float) -> None:
        paths = sorted(directory.rglob("*"))
        file_paths = [path for path in paths if path.is_file()]
        with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:  # overlap fsync with hashing
            fsync_results = pool.map(fsync_path, paths)
            digests = pool.map(hash_file, file_paths)
            files = {
                path.relative_to(directory).as_posix(): FileRecord(path.stat().st_size, digest)
                for path, digest in zip(file_paths, digests, strict=True)
            }
            list(fsync_results)  # propagates any fsync error
        manifest = Manifest(
            format=STORE_FORMAT,
            identity=self.identity,
            files=files,
            package_versions={name: version(name) for name in RECORDED_PACKAGES},
            build_seconds=time.perf_counter() - start_time,
        )
        write_json(directory / MANIFEST_NAME, manifest)

    def _write_store_marker(self) -> None:
        if not (self.root / STORE_MARKER).exists():
            with acquire_lock(self.root, STORE_LOCK_NAME):
                write_json(self.root / STORE_MARKER, StoreMarker(STORE_FORMAT))
