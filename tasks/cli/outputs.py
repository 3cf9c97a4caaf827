"""Keeping a command's output as private as its model and its input."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dbnpipe.store.permissions import OWNER_ONLY_MASK, compute_source_mask


@contextmanager
def restrict_output(output_path: Path | None, *locations: str | Path | None) -> Iterator[None]:
    """Extend the umask, so that new files are no more readable than those at `locations`.

    Parameters
    ----------
    output_path : Path or None
        None is standard output. An existing file keeps its permissions.
    *locations : str, Path or None
        Files, directories or glob patterns. The command reports one that does not exist.
    """
    if output_path is None:
        yield
        return
    paths = [path for location in locations if location for path in _iterate_files(location)]
    mask = compute_source_mask(paths, output_path.resolve().parent)
    previous_umask = os.umask(OWNER_ONLY_MASK)  # it cannot be read without being set
    os.umask(previous_umask | mask)
    try:
        yield
    finally:
        os.umask(previous_umask)


def _iterate_files(location: str | Path) -> Iterator[Path]:
    """Yield every file that a reader may select at `location`, whatever the model's task."""
    root = Path(location).expanduser()
    matches = [root] if root.exists() else map(Path, glob.iglob(str(root), recursive=True))  # noqa: PTH207
    visited_directories = set()
    for match in matches:
        if match.is_file():
            yield match
        for directory, subdirectory_names, file_names in match.walk(follow_symlinks=True):
            if directory.resolve() in visited_directories:
                subdirectory_names.clear()
                continue
            visited_directories.add(directory.resolve())
            subdirectory_names[:] = [name for name in subdirectory_names if name[0] != "."]
            paths = (directory / name for name in file_names if name[0] != ".")
            yield from filter(Path.is_file, paths)
