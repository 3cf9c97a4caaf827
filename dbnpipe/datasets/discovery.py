"""Listing the files of a source, and recording why any other entry is skipped."""

import glob
import os
import re
import zipfile
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dbnpipe.datasets.formats import (
    COMPRESSION_SUFFIXES,
    GENERIC_TEXT_FORMATS,
    KIND_BY_FORMAT,
    RECIPE_BY_STRUCTURED_TASK,
    STRUCTURED_KINDS,
    SourceKind,
    StructuredTask,
    check_supported_content,
    detect_format,
    escape_file_name,
    is_hidden,
    list_zip_members,
)
from dbnpipe.errors import InputError

STORE_MARKER = "dbnpipe-store.json"  # a directory with this file is a store, not input data
MAX_LISTED_PATHS = 10  # per reason

_DOCUMENTATION_NAMES = ("readme", "license")
_HIDDEN_REASON = "the name is hidden or starts with '_'"
_ALIAS_REASON = "a symbolic link makes it a second path to a file that is read"


class SourceFiles(NamedTuple):
    """The files of one source, in reading order."""

    kind: SourceKind
    root: Path  # their common directory
    paths: list[Path]
    skip_reasons: dict[Path, str]  # of the files and directories that are not read

    def get_relative_name(self, path: Path) -> str:
        return os.path.relpath(path, self.root)

    def get_display_name(self, path: Path) -> str:
        """Return the relative name as valid UTF-8, for identifiers and messages."""
        return escape_file_name(self.get_relative_name(path))

    def get_partition_prefix(self, path: Path) -> str:
        """Return the Hive partition directories above `path`, such as "year=2024/", or ""."""
        directories = Path(self.get_relative_name(path)).parts[:-1]
        return "".join(f"{name}/" for name in directories if "=" in name)


def find_files(location: str, structured_task: StructuredTask | None = None) -> SourceFiles:
    """List a file, the files under a directory, or the matches of a glob pattern.

    If tables, arrays and images are mixed, all but the most frequent kind are skipped. A
    `structured_task` selects its own formats instead.
    """
    path = Path(location).expanduser().absolute()
    if path.is_file():
        return SourceFiles(_detect_file_kind(path, structured_task), path.parent, [path], {})
    skip_reasons: dict[Path, str] = {}
    if path.is_dir():
        root = path
        candidates = _list_files_recursively(path, skip_reasons)
    elif glob.has_magic(location):
        root = next(
            parent for parent in path.parents if not glob.has_magic(str(parent)) or parent.is_dir()
        )
        candidates = _list_glob_matches(path, root, skip_reasons)
    elif path.exists():
        raise InputError(f"{location} is not a regular file; save its content to a file first")
    else:
        raise InputError(f"no such file or directory: {location}")

    kind_by_format = STRUCTURED_KINDS[structured_task] if structured_task else KIND_BY_FORMAT
    is_text_glob = root != path and path.suffix.lower() in GENERIC_TEXT_FORMATS
    is_text_glob = is_text_glob and path.suffix.lower() not in kind_by_format
    kinds: dict[Path, SourceKind] = {}
    # The sort is stable, so the inner one orders "01" and "1".
    for file in sorted(sorted(set(candidates), key=str), key=_make_natural_sort_key):
        if reason := _find_archive_skip_reason(file):
            skip_reasons[file] = reason
        elif kind := "tables" if is_text_glob else kind_by_format.get(detect_format(file)):
            if structured_task and file.stem.lower() in _DOCUMENTATION_NAMES:
                skip_reasons[file] = "it is documentation"
            else:
                kinds[file] = kind
        elif structured_task:
            skip_reasons[file] = f"the suffix is not one of {', '.join(kind_by_format)}"
        else:
            skip_reasons[file] = "the suffix is not that of a table, an array or an image"
    if not kinds:
        details = "".join(f". {text}" for text in describe_skipped_paths(skip_reasons, root))
        content = "sequences" if structured_task else "tables, arrays or images"
        content = "images or arrays" if structured_task == "masks" else content
        raise InputError(f"{location} contains no {content}{details}")
    [(main_kind, _)] = Counter(kinds.values()).most_common(1)
    for file, kind in kinds.items():
        if kind != main_kind:
            skip_reasons[file] = f"most of the files are {main_kind}"
    paths = [file for file in kinds if file not in skip_reasons]
    for file in _find_aliases(paths, root, main_kind):
        skip_reasons[file] = _ALIAS_REASON
    paths = [file for file in paths if file not in skip_reasons]
    return SourceFiles(main_kind, root, paths, skip_reasons)


def describe_skipped_paths(skip_reasons: dict[Path, str], root: Path) -> list[str]:
    """Return one message per reason, with the paths relative to `root`."""
    paths_by_reason = defaultdict(list)
    for path, reason in sorted(skip_reasons.items()):
        paths_by_reason[reason].append(path)
    messages = []
    for reason, paths in paths_by_reason.items():
        names = ", ".join(repr(os.path.relpath(path, root)) for path in paths[:MAX_LISTED_PATHS])
        if len(paths) > MAX_LISTED_PATHS:
            names += f" and {len(paths) - MAX_LISTED_PATHS:,} more"
        messages.append(f"Skipped {names}: {reason}")
    return messages


def _detect_file_kind(path: Path, structured_task: StructuredTask | None) -> SourceKind:
    file_format = detect_format(path)
    kind_by_format = STRUCTURED_KINDS[structured_task] if structured_task else KIND_BY_FORMAT
    if file_format in kind_by_format:
        return kind_by_format[file_format]
    if structured_task != "masks" and (not file_format or file_format in GENERIC_TEXT_FORMATS):
        return "conll" if structured_task == "tags" else "tables"
    recipes = [
        RECIPE_BY_STRUCTURED_TASK[task]
        for task, kinds in STRUCTURED_KINDS.items()
        if file_format in kinds
    ]
    hint = f", or the recipe {' or '.join(recipes)}" if recipes else ""
    check_supported_content(path, str(path))
    raise InputError(
        f"cannot read {path}: the format {file_format} is not supported; "
        f"use one of {', '.join(kind_by_format)}{hint}"
    )


def _find_aliases(paths: list[Path], root: Path, kind: SourceKind) -> list[Path]:
    """Return all but one of the `paths` to each real file, keeping one without links if it exists.

    Only the directory of an image is resolved: a download cache links equal images to one file.
    """
    resolve_directory = cache(os.path.realpath)
    paths_by_target = defaultdict(list)
    for path in paths:
        is_link = kind not in ("images", "rasters") and path.is_symlink()
        directory, name = os.path.split(path.resolve() if is_link else path)
        paths_by_target[resolve_directory(directory), name].append(path)
    real_root = root.resolve()

    def has_links(path: Path) -> bool:
        return path.resolve() != real_root / path.relative_to(root)

    groups = [group for group in paths_by_target.values() if len(group) > 1]
    return [path for group in groups for path in sorted(group, key=has_links)[1:]]


def _list_glob_matches(pattern: Path, root: Path, skip_reasons: dict[Path, str]) -> list[Path]:
    """List the files in and under the matches, and add the other entries to `skip_reasons`."""
    relative_pattern = pattern.relative_to(root)
    selects_ignored_names = any(map(_is_ignored_name, relative_pattern.parts))
    escaped_pattern = Path(glob.escape(str(root)), relative_pattern)  # `root` may contain brackets
    paths = []
    # Unlike Path.glob, this accepts an absolute pattern and matches no hidden directories.
    for match in map(Path, glob.glob(str(escaped_pattern), recursive=True)):  # noqa: PTH207
        if not selects_ignored_names and any(map(_is_ignored_name, match.relative_to(root).parts)):
            skip_reasons[match] = _HIDDEN_REASON
        elif match.is_dir():
            paths += _list_files_recursively(match, skip_reasons)
        else:
            paths.append(match)
    return paths


def _list_files_recursively(directory: Path, skip_reasons: dict[Path, str]) -> list[Path]:
    """List the files under `directory`, and add the other entries to `skip_reasons`.

    Arrow's own listing is not used. It takes exponential time on two symlink cycles, omits broken
    links without notice, and fails on a name that is not UTF-8.
    """
    paths = []
    for parent, subdirectories, file_names in os.walk(
        directory, followlinks=True, onerror=_raise_error
    ):
        if STORE_MARKER in file_names:
            skip_reasons[Path(parent)] = "it is a dbnpipe store"
            subdirectories.clear()
            continue
        for name in list(subdirectories):
            is_cycle = _is_cycle(Path(parent, name))
            if is_cycle or _is_ignored_name(name):
                reason = "it links to a parent directory" if is_cycle else _HIDDEN_REASON
                skip_reasons[Path(parent, name)] = reason
                subdirectories.remove(name)
        for name in file_names:
            if _is_ignored_name(name):
                skip_reasons[Path(parent, name)] = _HIDDEN_REASON
            else:
                paths.append(Path(parent, name))
    return paths


def _is_cycle(directory: Path) -> bool:
    """Return whether `directory` links to, or above, a directory on the path that leads to it."""
    if not directory.is_symlink():
        return False
    target = directory.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in directory.parents)


def _is_ignored_name(name: str) -> bool:
    """Apply the rule of Arrow's dataset reader, except that cameras write `_DSC0001.JPG`."""
    if name.startswith("_") and KIND_BY_FORMAT.get(Path(name).suffix.lower()) != "images":
        return True
    return is_hidden([name])


def _find_archive_skip_reason(path: Path) -> str | None:
    """Return why `path` is a compressed file that is not read, or None."""
    suffix = path.suffix.lower()
    if suffix not in COMPRESSION_SUFFIXES:
        return None
    if suffix == ".zip":
        members = list_zip_members(path)
        if len(members) != 1:
            return "a zip archive must contain exactly one file"
        with zipfile.ZipFile(path) as archive:
            size = archive.getinfo(members[0]).file_size
        copy_path = path.parent / Path(members[0]).name
        has_copy = copy_path.is_file() and copy_path.stat().st_size == size
    else:
        has_copy = path.with_suffix("").is_file()
    if has_copy:
        return "a decompressed copy is in the same directory"
    if KIND_BY_FORMAT.get(detect_format(path)) == "images":
        return "images must not be compressed"
    return None


def _raise_error(error: OSError) -> None:
    raise error


def _make_natural_sort_key(path: Path) -> list[str | int]:
    """Return a key that orders part2 before part10."""
    tokens = re.split(r"(\d+)", str(path), flags=re.ASCII)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]
