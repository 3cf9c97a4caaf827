import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.cli import (
    SALES_PATH,
    STORE_PATH,
    TINY_RECIPE,
    enter_working_directory,
    run_program,
)
from tests.support.processes import BackgroundProcess
from tests.support.sales_pipeline import enter_sales_directory


class FinishedRun(NamedTuple):
    output: dict  # of `dbnpipe run --json`
    log: str
    store: Path


def run_in_new_store(directory, *arguments, **variables):
    result = run_program("dbnpipe", "run", *arguments, "--json", cwd=directory, **variables)
    assert result.returncode == 0, result.stderr
    return FinishedRun(json.loads(result.stdout), result.stderr, directory / STORE_PATH)


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """`tiny.toml` on the digits, with one worker and one thread."""
    directory = tmp_path_factory.mktemp("digits")
    (directory / "tiny.toml").write_text(TINY_RECIPE)
    return run_in_new_store(directory, "tiny.toml", "--dataset", "digits", OMP_NUM_THREADS="1")


@pytest.fixture(scope="session")
def sales_run(tmp_path_factory):
    """The default recipe on the sales table."""
    directory = tmp_path_factory.mktemp("sales")
    return run_in_new_store(directory, "--dataset", SALES_PATH, "--label", "churned")


@pytest.fixture
def empty_store(tmp_path, monkeypatch):
    """Enter a directory that has `tiny.toml`, and return the path of its nonexistent store."""
    enter_working_directory(tmp_path, monkeypatch)
    return tmp_path / STORE_PATH


@pytest.fixture
def digits_store(empty_store, digits_run):
    """As `empty_store`, with a copy of the store of `digits_run`."""
    return shutil.copytree(digits_run.store, empty_store)


@pytest.fixture
def sales(tmp_path, monkeypatch):
    """Enter a directory that has `tiny.toml`, `sales.toml` and `sales.csv`; return the table."""
    return enter_sales_directory(tmp_path, monkeypatch)


@pytest.fixture
def start_process(tmp_path):
    """A function that starts a `BackgroundProcess`, which is killed after the test."""
    processes = []

    def start_program(program, *arguments, **popen_options):
        log_path = tmp_path / f"process-{len(processes)}.log"
        processes.append(BackgroundProcess(program, arguments, log_path, **popen_options))
        return processes[-1]

    yield start_program
    for process in processes:
        process.kill_group()
