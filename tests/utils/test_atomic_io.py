"""Atomic replacement of files, directories and symbolic links."""

import os
import stat

import pytest

from dbnpipe.utils.atomic_io import replace_atomically, write_atomically


@pytest.fixture
def path(tmp_path):
    return tmp_path / "output"


@pytest.fixture(params=["default", "fixed"])
def temporary_path(request, tmp_path):
    return tmp_path / ".output.tmp" if request.param == "fixed" else None


def list_names(directory):
    return sorted(child.name for child in directory.iterdir())


@pytest.mark.parametrize(("old_mode", "mask"), [(None, 0o077), (0o644, 0o077), (0o600, 0)])
def test_private_content_is_never_in_a_readable_file(path, tmp_path, monkeypatch, old_mode, mask):
    if old_mode:
        path.touch()
        path.chmod(old_mode)
    temporary_path = tmp_path / ".output.tmp"
    modes = []
    monkeypatch.setattr("os.fsync", lambda descriptor: modes.append(os.fstat(descriptor).st_mode))
    write_atomically(path, b"new", temporary_path=temporary_path, permission_mask=mask)
    assert stat.S_IMODE(modes[0]) == stat.S_IMODE(path.stat().st_mode) == 0o600


def test_replaced_file_keeps_its_mode(path, temporary_path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    write_atomically(path, b"new", temporary_path=temporary_path)
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list_names(path.parent) == ["output"]


def test_failure_keeps_old_file_and_removes_temporary_file(path, temporary_path):
    path.write_bytes(b"old")
    with (
        pytest.raises(KeyboardInterrupt),
        replace_atomically(path, temporary_path=temporary_path) as new_path,
    ):
        new_path.write_bytes(b"partial")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list_names(path.parent) == ["output"]


def test_directory_replaces_directory(path, temporary_path):
    (path / "old").mkdir(parents=True)
    with replace_atomically(path, temporary_path=temporary_path) as new_path:
        (new_path / "new").mkdir(parents=True)
        assert list_names(path) == ["old"]
    assert list_names(path) == ["new"]
    assert list_names(path.parent) == ["output"]


def test_file_does_not_replace_directory(path, temporary_path):
    (path / "old").mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        write_atomically(path, b"new", temporary_path=temporary_path)
    assert list_names(path) == ["old"]
    assert list_names(path.parent) == ["output"]


def test_symlink_is_retargeted_without_changing_its_old_target(path, temporary_path, tmp_path):
    for version in ("v1", "v2"):
        (tmp_path / version / "model").mkdir(parents=True)
        with replace_atomically(path, temporary_path=temporary_path) as new_path:
            new_path.symlink_to(version)
        assert path.resolve() == (tmp_path / version).resolve()
    assert list_names(tmp_path / "v1") == ["model"]


def test_stale_temporary_directory_is_removed_first(path, tmp_path):
    temporary_path = tmp_path / ".output.tmp"
    (temporary_path / "stale").mkdir(parents=True)
    with replace_atomically(path, temporary_path=temporary_path) as new_path:
        new_path.mkdir()
    assert list_names(path) == []


def test_concurrent_writers_use_separate_temporary_files(path):
    with replace_atomically(path) as new_path:
        new_path.write_bytes(b"slow")
        write_atomically(path, b"fast")
        assert path.read_bytes() == b"fast"
    assert path.read_bytes() == b"slow"
