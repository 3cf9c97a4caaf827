"""Keeping derived files as private as their source.

A mask holds the permission bits to remove, like a umask: all of the group's, of others', or both.
"""

import errno
import os
import stat
from collections.abc import Iterable
from pathlib import Path

OWNER_ONLY_MASK = stat.S_IRWXG | stat.S_IRWXO


def compute_source_mask(paths: Iterable[Path], destination: Path) -> int:
    """Return the mask for anything that is derived from some files.

    Parameters
    ----------
    paths : iterable of Path
        The files. Each directory above a file, or above a link's target, restricts access too.
    destination : Path
        The directory that receives the derived files. It need not exist.
    """
    destination = destination.resolve()
    enclosing_directories = [destination, *destination.parents]
    group_id = _get_new_file_group(next(filter(Path.exists, enclosing_directories)))
    files = {path.resolve() if path.is_symlink() else path for path in paths}
    parents = [parent.resolve() for parent in {path.parent for path in files}]
    directories = {directory for parent in parents for directory in (parent, *parent.parents)}
    directories.difference_update(enclosing_directories)  # they restrict the derived files already
    mask = 0
    for path in files | directories:
        status = path.stat()
        mode = status.st_mode if path in files else status.st_mode << 2  # x in place of r
        if not mode & stat.S_IROTH:
            mask |= stat.S_IRWXO
        if not mode & (stat.S_IRGRP if status.st_gid == group_id else stat.S_IROTH):
            mask |= stat.S_IRWXG
    return mask


def compute_artifact_mask(paths: Iterable[Path] | None, store_root: Path) -> int:
    """Return the mask for an artifact that is derived from some files.

    Parameters
    ----------
    paths : iterable of Path or None
        None stands for a source whose permissions are unknown, which counts as private.
    store_root : Path
        The store. If its group may write to it, that group shares it and keeps its access.
    """
    mask = OWNER_ONLY_MASK if paths is None else compute_source_mask(paths, store_root)
    return mask & ~stat.S_IRWXG if store_root.stat().st_mode & stat.S_IWGRP else mask


def get_directory_mask(directory: Path) -> int:
    """Return the mask of the users who cannot enter `directory`."""
    mode = directory.stat().st_mode
    return (0 if mode & stat.S_IXGRP else stat.S_IRWXG) | (
        0 if mode & stat.S_IXOTH else stat.S_IRWXO
    )


def apply_mask(directory: Path, mask: int) -> None:
    """Remove the bits of `mask` from `directory` and from everything under it."""
    for path in (directory, *directory.rglob("*")):
        mode = path.lstat().st_mode
        if mode & mask and not stat.S_ISLNK(mode):
            try:
                path.chmod(stat.S_IMODE(mode) & ~mask)
            except OSError as error:
                # On FAT and some network file systems, the mount options fix every mode.
                if error.errno not in (errno.EPERM, errno.ENOTSUP):
                    raise


def _get_new_file_group(directory: Path) -> int:
    status = directory.stat()
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
