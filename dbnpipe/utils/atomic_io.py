"""Atomic replacement of files, directories and symbolic links: write, fsync, then rename."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

NEW_FILE_MODE = 0o666  # before the umask


@contextmanager
def replace_atomically(
    path: Path, *, temporary_path: Path | None = None, permission_mask: int = 0
) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    The caller creates a file, a directory or a symbolic link there. Even after a crash, `path`
    never has partial new content. A replaced file keeps its permission bits. A directory cannot
    be renamed over another one, so an existing directory is deleted just before the rename.

    Parameters
    ----------
    path : Path
        The destination. A symbolic link there is replaced, not followed.
    temporary_path : Path, optional
        A fixed path on the same file system, for a caller that holds a lock on it. Whatever a
        killed process left there is deleted first. The default is in a new private directory
        next to `path`, which is deleted afterwards with any other files in it.
    permission_mask : int
        The permission bits that a replaced file does not keep.
    """
    with ExitStack() as cleanup:
        if temporary_path is None:
            directory = cleanup.enter_context(create_temporary_directory(path.parent))
            temporary_path = directory / path.name
        else:
            _remove_path(temporary_path)
            cleanup.callback(_remove_path, temporary_path)

        yield temporary_path

        _fsync_tree(temporary_path)
        if _is_real_directory(temporary_path) and _is_real_directory(path):
            shutil.rmtree(path)
        elif _is_real_file(temporary_path) and _is_real_file(path):
            temporary_path.chmod(_get_mode(path) & ~permission_mask)
        temporary_path.replace(path)
        _fsync_parent(path)


def write_atomically(
    path: Path, content: bytes, *, temporary_path: Path | None = None, permission_mask: int = 0
) -> None:
    """Replace the file `path` by one with `content`. See `replace_atomically`.

    Neither the new file nor the temporary one ever has a bit of `permission_mask`, or grants
    other users more than the replaced file.
    """
    with replace_atomically(
        path, temporary_path=temporary_path, permission_mask=permission_mask
    ) as new_path:
        mode = _get_mode(path) if _is_real_file(path) else NEW_FILE_MODE
        new_path.touch(mode & ~permission_mask | stat.S_IWUSR)
        new_path.write_bytes(content)


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private directory in `parent`, or in the system's temporary directory.

    It is deleted on exit. Its name is hidden, so a dataset in `parent` does not include its files.
    """
    with tempfile.TemporaryDirectory(dir=parent, prefix=".dbnpipe-") as directory:
        yield Path(directory)


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the storage device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _fsync_tree(root: Path) -> None:
    if _is_real_directory(root):
        for child in root.iterdir():
            _fsync_tree(child)
    if not root.is_symlink():
        fsync_path(root)


def _fsync_parent(path: Path) -> None:
    try:
        fsync_path(path.parent)
    except OSError as error:
        # The rename has succeeded. A write-only directory cannot be opened, and some network
        # file systems do not support fsync on directories.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise


def _remove_path(path: Path) -> None:
    """Delete `path` if possible, without masking an exception that is being handled."""
    if _is_real_directory(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _get_mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def _is_real_directory(path: Path) -> bool:
    return path.is_dir(follow_symlinks=False)


def _is_real_file(path: Path) -> bool:
    return path.is_file(follow_symlinks=False)
