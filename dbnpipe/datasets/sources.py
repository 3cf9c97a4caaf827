"""Resolving `--dataset` to a catalog entry or a list of files, and to a content digest."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.datasets.discovery import SourceFiles, find_files
from dbnpipe.datasets.formats import (
    RECIPE_BY_STRUCTURED_TASK,
    StructuredTask,
    detect_format,
    is_label_name,
    list_zip_members,
    parse_image_path,
)
from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.utils.file_hash import hash_file


@dataclass(frozen=True)
class Source:
    """A dataset and its label.

    Attributes
    ----------
    location : str
        A catalog name, or an absolute path or glob pattern.
    label : str
        A column name, an array name or an absolute path. Empty if the source has no labels, or
        if they are found by convention.
    digest : str
        The SHA-256 of the content, which does not depend on `location`.
    has_labels : bool
        Whether a row has a label. The tags of a sequence and a mask are not one.
    structured_task : str or None
        How the source is read, if its rows are sequences or have masks.
    """

    location: str
    label: str
    digest: str
    has_labels: bool
    structured_task: StructuredTask | None = None

    @classmethod
    def from_location(
        cls,
        location: str | os.PathLike[str],
        label: str = "",
        structured_task: StructuredTask | None = None,
    ) -> Self:
        """Resolve the values of `--dataset` and `--label`. This reads every file to hash it."""
        location = os.fspath(location)
        if entry := CATALOG.get(location.lower()):
            if label:
                raise InputError(
                    f"the dataset {entry.name} has built-in labels; remove --label {label}"
                )
            if entry.structured_task != structured_task:
                recipe = RECIPE_BY_STRUCTURED_TASK.get(entry.structured_task or "", "default")
                raise InputError(f"the dataset {entry.name} needs a recipe such as {recipe}")
            return cls(entry.name, "", entry.digest, not structured_task, structured_task)
        if not location or (re.fullmatch(r"[\w-]+", location) and not Path(location).exists()):
            raise make_unknown_name_error("dataset", location, CATALOG)

        files = find_files(location, structured_task)
        if structured_task == "frames" and label:
            raise InputError(f"an RNN-RBM has no labels; remove --label {label}")
        if files.kind in ("images", "texts") and label:
            raise InputError(
                f"{location} contains {files.kind}, whose classes are their directory names; "
                f"remove --label {label}"
            )
        if files.kind == "arrays":
            label = label or _find_idx_label_file(files)
            if label and Path(label).expanduser().is_file():
                label = str(Path(label).expanduser().absolute())
        has_labels = bool(label) or _has_implicit_labels(files)
        return cls(
            location=str(Path(location).expanduser().absolute()),
            label=label,
            digest=_compute_digest(files, label, structured_task),
            has_labels=structured_task == "classes" if structured_task else has_labels,
            structured_task=structured_task,
        )

    @property
    def name(self) -> str:
        return Path(self.location).name

    @property
    def is_table(self) -> bool:
        return self.location not in CATALOG and self.find_files().kind == "tables"

    def find_files(self) -> SourceFiles:
        """List the files of a source that is not in the catalog."""
        return find_files(self.location, self.structured_task)

    def check_unchanged(self) -> None:
        """Raise if the files no longer match `digest`, so that no artifact gets a wrong key."""
        if self.location in CATALOG:
            return
        if _compute_digest(self.find_files(), self.label, self.structured_task) != self.digest:
            raise InputError(f"{self.location} changed while it was being read; run again")

    def __str__(self) -> str:
        return self.name


def list_source_paths(files: SourceFiles, label: str) -> list[Path]:
    """Return the paths of `files`, and `label` if it is a label file."""
    has_label_file = files.kind == "arrays" and Path(label).is_absolute()
    return [*files.paths, Path(label)] if has_label_file else files.paths


def _find_idx_label_file(files: SourceFiles) -> str:
    """Return the path of the label file that matches a single IDX image file, or ""."""
    path = files.paths[0]
    if len(files.paths) > 1 or detect_format(path) != ".idx" or "images" not in path.name:
        return ""
    label_name = path.name.replace("images", "labels")
    for old, new in (("idx3", "idx1"), ("idx3-ubyte", "idx2-int")):  # MNIST, then QMNIST
        label_path = path.with_name(label_name.replace(old, new))
        if label_path.is_file():
            return str(label_path)
    return ""


def _has_implicit_labels(files: SourceFiles) -> bool:
    """Return whether class directories or array names provide labels without `--label`."""
    if files.kind == "images":
        names = map(files.get_relative_name, files.paths)
        return any(parse_image_path(name).class_name for name in names)
    if files.kind == "arrays":
        array_names = [name for path in files.paths for name in _list_array_names(files, path)]
        return len(array_names) > 1 and any(map(is_label_name, array_names))
    return False


def _list_array_names(files: SourceFiles, path: Path) -> list[str]:
    """Return the names under which `read_arrays` sees the arrays of `path`."""
    prefix = f"{files.get_relative_name(path)}/" if len(files.paths) > 1 else ""
    names = list_zip_members(path) if path.suffix.lower() == ".npz" else [path.name]
    return [prefix + name for name in names]


def _compute_digest(files: SourceFiles, label: str, structured_task: StructuredTask | None) -> str:
    """Hash the content of the files, and the part of their names that affects reading."""
    # The names of several arrays, images or files of sequences determine labels and splits.
    include_names = (files.kind != "tables" or bool(structured_task)) and len(files.paths) > 1
    hasher = hashlib.sha256()
    for path in list_source_paths(files, label):
        content_digest = bytes.fromhex(hash_file(path, is_external=True))
        name = files.get_relative_name(path) if include_names else detect_format(path)
        if files.kind == "tables":
            name = files.get_partition_prefix(path) + name
        hasher.update(os.fsencode(name) + b"\0" + content_digest)
    return hasher.hexdigest()
