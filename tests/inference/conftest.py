import pytest

from tests.support.cli import enter_working_directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    enter_working_directory(tmp_path, monkeypatch)
