import pytest

from dbnpipe.tables import csv_reader


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["single block", "many blocks"])
def _vary_csv_block_size(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(csv_reader, "MIN_BLOCK_BYTES", 30)
        monkeypatch.setattr(csv_reader, "BLOCK_BYTES_PER_COLUMN", 1)
