"""File locks and leases of a store. The operating system releases a lock when its holder dies."""

import atexit
import errno
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from dbnpipe.datasets.discovery import STORE_MARKER

LOCK_DIRECTORY_NAME = ".locks"
STORE_LOCK_NAME = "store"  # guards the store marker, the lease files and garbage collection
MAX_LOCK_ATTEMPTS = 1000
_RETRIED_ERRORS = (errno.ENOENT, errno.EEXIST, errno.ESTALE)


@contextmanager
def acquire_lock(root: Path, name: str, *, blocking: bool = True) -> Iterator[None]:
    """Hold the lock `name` of the store at `root`.

    The lock file is deleted on release. So are the directories created for it, unless the store
    has a marker by then: a run that fails before its first artifact leaves nothing on disk.

    Raises
    ------
    filelock.Timeout
        If `blocking` is false and another process holds the lock.
    """
    lock_path = root / LOCK_DIRECTORY_NAME / name
    created_directories = [directory for directory in lock_path.parents if not directory.exists()]
    owner_pid = os.getpid()
    try:
        lock = _lock_current_file(lock_path, blocking=blocking)
        try:
            yield
        finally:
            if os.getpid() == owner_pid:  # a forked child does not own its parent's lock
                with suppress(OSError):  # a leftover lock file is harmless
                    lock_path.unlink()
                lock.release()
    finally:
        if not (root / STORE_MARKER).exists():
            with suppress(OSError):
                for directory in created_directories:
                    directory.rmdir()


def _lock_current_file(path: Path, *, blocking: bool) -> FileLock:
    """Lock the file that is at `path` now, although its holders delete it and its directory."""

    def check_file_identity(descriptor: int) -> None:
        # NFS renames a deleted file that is still open, so its link count stays 1.
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            raise FileNotFoundError(errno.ENOENT, "the lock file was replaced", path)

    for attempt in count(1):
        lock = FileLock(path, blocking=blocking, on_acquired=check_file_identity)
        try:
            lock.acquire()
        except OSError as error:
            if error.errno not in _RETRIED_ERRORS or attempt == MAX_LOCK_ATTEMPTS:
                raise
        else:
            break
    return lock


def is_locked(root: Path, name: str) -> bool:
    """Return whether a running process holds the lock `name`."""
    lock_path = root / LOCK_DIRECTORY_NAME / name
    if not lock_path.exists():
        return False
    try:
        with FileLock(lock_path, blocking=False):
            return False
    except Timeout:
        return True
    except OSError:  # the store is read-only
        return False


def create_job_name() -> str:
    """Return a unique lock name, whose files garbage collection recognizes."""
    return f"job-{uuid.uuid4().hex}"


class _Lease(NamedTuple):
    path: Path  # lists the keys, one per line
    keys: set[str]


class LeaseManager:
    """The cache keys that this process needs, which garbage collection skips while it runs.

    In each store, the process holds a lock `job-ID` and lists the keys in `job-ID.keys`.
    """

    def __init__(self) -> None:
        self._lease_by_root: dict[Path, _Lease] = {}
        self._exit_stack = ExitStack()

    def acquire_keys(self, root: Path, keys: Iterable[str]) -> None:
        """Add `keys` to this process's lease in the store at `root`."""
        with suppress(OSError):  # a read-only store may still hold every required artifact
            if root not in self._lease_by_root:
                self._lease_by_root[root] = self._create_lease(root)
            lease = self._lease_by_root[root]
            new_keys = set(keys) - lease.keys
            if new_keys:
                with acquire_lock(root, STORE_LOCK_NAME), lease.path.open("a") as file:
                    file.writelines(f"{key}\n" for key in new_keys)
                lease.keys.update(new_keys)

    def release_all(self) -> None:
        """Release this process's leases in every store."""
        self._lease_by_root.clear()
        with suppress(OSError):
            self._exit_stack.close()

    def _create_lease(self, root: Path) -> _Lease:
        lock_name = create_job_name()
        self._exit_stack.enter_context(acquire_lock(root, lock_name))
        path = root / LOCK_DIRECTORY_NAME / f"{lock_name}.keys"
        self._exit_stack.callback(path.unlink, missing_ok=True)
        return _Lease(path, set())


process_leases = LeaseManager()
atexit.register(process_leases.release_all)


def read_leased_keys(root: Path) -> set[str]:
    """Return the keys leased by running processes. The caller holds `STORE_LOCK_NAME`."""
    keys: set[str] = set()
    for path in (root / LOCK_DIRECTORY_NAME).glob("job-*.keys"):
        if is_locked(root, path.stem):
            keys.update(path.read_text().split())
    return keys
