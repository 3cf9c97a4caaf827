"""Locking while other processes delete the lock file and its directories."""

import shutil

import pytest
from filelock import FileLock, Timeout

from dbnpipe.store import locks


def interfere_once(monkeypatch, interfere):
    """Call `interfere` with the lock's path, just after the first lock file has been locked."""
    pending = [interfere]

    def create_lock(path, *, on_acquired, **options):
        def interfere_and_check(descriptor):
            if pending:
                pending.pop()(path)
            on_acquired(descriptor)

        return FileLock(path, on_acquired=interfere_and_check, **options)

    monkeypatch.setattr(locks, "FileLock", create_lock)


@pytest.mark.parametrize(
    "interfere",
    [
        lambda path: shutil.rmtree(path.parents[1]),
        lambda path: path.rename(path.with_name(".nfs1")),
    ],
    ids=["the new store is removed", "NFS renames the deleted file"],
)
def test_lock_is_held_on_current_file(tmp_path, monkeypatch, interfere):
    interfere_once(monkeypatch, interfere)
    root = tmp_path / "store"
    with locks.acquire_lock(root, "name"), pytest.raises(Timeout):
        FileLock(root / ".locks/name", blocking=False).acquire()
