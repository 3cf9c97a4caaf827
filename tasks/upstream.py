"""A Luigi task or target as the `dataset` of a stage."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

import luigi
from luigi.task import flatten
from luigi.task_register import load_task

from dbnpipe.datasets.decompression import OPENER_BY_SUFFIX
from dbnpipe.errors import InputError
from dbnpipe.store.artifacts import Artifact
from dbnpipe.store.locks import LOCK_DIRECTORY_NAME, acquire_lock, create_job_name, process_leases
from dbnpipe.store.permissions import apply_mask, compute_artifact_mask
from dbnpipe.utils.file_hash import hash_file

SNAPSHOT_STAGE_NAME = "Snapshot"
DEFAULT_SUFFIX = ".csv"
COPY_BLOCK_SIZE = 2**20
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")


class DbnpipeDataset(luigi.ExternalTask):
    """A target that something outside the workflow writes."""

    location = luigi.Parameter()
    target_key = luigi.Parameter(default="", description="empty for a local path")

    # A target has no string form. Luigi's instance cache finds this task again by its parameters.
    target: luigi.Target | None = None

    @classmethod
    def from_target(cls, target: luigi.Target) -> Self:
        if isinstance(target, luigi.LocalTarget):
            return cls(location=str(Path(target.path).absolute()))
        location = str(getattr(target, "path", type(target).__name__))
        task = cls(location=location, target_key=f"{id(target):x}")
        task.target = target
        return task

    def output(self) -> luigi.Target:
        if not self.target_key:
            return luigi.LocalTarget(self.location)
        if self.target is None:
            raise InputError(
                f"the target {self.location} was created in another process; pass an "
                "ExternalTask with that output as the dataset"
            )
        return self.target


@dataclass(frozen=True)
class UpstreamDataset:
    """The output of `task`, whose content is known only once the task is complete."""

    task: luigi.Task

    @classmethod
    def from_value(cls, value: luigi.Task | luigi.Target) -> Self:
        return cls(value if isinstance(value, luigi.Task) else DbnpipeDataset.from_target(value))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(load_task(fields["module"], fields["task"], fields["parameters"]))

    def to_json(self) -> str:
        task = self.task
        fields = {"task": task.task_family, "module": task.task_module}
        return json.dumps(fields | {"parameters": task.to_str_params()})

    def __str__(self) -> str:
        """The target's path, or the task's name without its parameters, which change by date."""
        task = self.task
        return task.location if isinstance(task, DbnpipeDataset) else task.task_family

    def fetch_location(self, store: Path) -> str:
        """Return a local path with the output. All but a single local target go to `store`."""
        if not self.task.complete():
            raise InputError(
                f"the dataset {self} does not exist yet; use the stage's output only in `run`"
            )
        if hasattr(self.task, "product"):  # a user's own stage
            return str(self.task.product())
        targets = flatten(self.task.output())
        if len(targets) == 1 and isinstance(targets[0], luigi.LocalTarget):
            return targets[0].path
        if not targets or not all(hasattr(target, "open") for target in targets):
            raise InputError(f"the dataset {self} needs an output with an `open` method")
        directory = _write_snapshot(targets, store) / "files"
        return str(next(directory.iterdir()) if len(targets) == 1 else directory)


def _write_snapshot(targets: list[luigi.Target], store: Path) -> Path:
    """Copy `targets` to an artifact whose key is derived from their content. Return its path."""
    lock_name = create_job_name()
    # Garbage collection deletes this temporary directory once its lock is free.
    download_directory = store / LOCK_DIRECTORY_NAME / f"{lock_name}.draft"

    def move_files(directory: Path) -> None:
        apply_mask(directory, mask)
        download_directory.move(directory / "files")

    with acquire_lock(store, lock_name):
        paths = [Path(target.path) for target in targets if isinstance(target, luigi.LocalTarget)]
        mask = compute_artifact_mask(paths if len(paths) == len(targets) else None, store)
        download_directory.mkdir(0o777 & ~mask)
        try:
            for index, target in enumerate(targets):
                prefix = f"{index:06}-" if len(targets) > 1 else ""
                _copy_target(target, download_directory, prefix)
            digests = {path.name: hash_file(path) for path in download_directory.iterdir()}
            artifact = Artifact(store, {"stage": SNAPSHOT_STAGE_NAME, "files": digests})
            process_leases.acquire_keys(store, [artifact.key])
            artifact.write(move_files, ["files"])
        finally:
            shutil.rmtree(download_directory, ignore_errors=True)
    return artifact.path


def _copy_target(target: luigi.Target, directory: Path, prefix: str) -> None:
    """Copy the content of `target` to a file whose suffix shows its format."""
    name = PurePosixPath(str(getattr(target, "path", "")).partition("?")[0]).name.lstrip("._")
    path = directory / f"{prefix}{name or 'dataset'}"
    try:
        with target.open("r") as source, path.open("wb") as file:
            while block := source.read(COPY_BLOCK_SIZE):
                file.write(block.encode() if isinstance(block, str) else block)
    except UnicodeDecodeError as error:
        raise InputError(
            f"cannot read the target {path.name} as text: {error}; for a binary file, give the "
            "target format=luigi.format.Nop"
        ) from None
    with path.open("rb") as file:
        is_compressed = file.read(8).startswith(_COMPRESSION_SIGNATURES)
    if path.suffix.lower() in OPENER_BY_SUFFIX and not is_compressed:  # by the target's format
        path = path.rename(path.with_suffix(""))
    if not path.suffix:
        path.rename(path.with_suffix(DEFAULT_SUFFIX))
