import pytest


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _use_small_blocks(monkeypatch):
    """Make even the 40 sample rows span several blocks."""
    monkeypatch.setattr("dbnpipe.utils.blockwise.VALUES_PER_BLOCK", 1)
