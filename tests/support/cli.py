"""Helpers for tests that run the `dbnpipe` and `luigi` commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
from click.testing import CliRunner
from dbnpipe.tasks.cli import main

REPOSITORY_ROOT = Path(__file__).parents[2]
PROGRAM_DIRECTORY = Path(sys.executable).parent
SALES_PATH = REPOSITORY_ROOT / "data/sales.csv"
STORE_PATH = Path("data/store")  # relative to the working directory
LUIGI_COMMAND = ["luigi", "--module", "dbnpipe.tasks", "--local-scheduler", "--no-lock"]
TINY_RECIPE = """
[pretrain]
layers = [32, 8]
n_iter = 3
[pretrain.layer.2]
hidden = "gaussian"
[autoencoder]
n_iter = 3
[classifier]
n_iter = 3
"""


def enter_working_directory(directory, monkeypatch):
    """Change to `directory`, write `tiny.toml` there and select the store `STORE_PATH`."""
    monkeypatch.chdir(directory)
    monkeypatch.setenv("DBNPIPE_STORE", str(STORE_PATH))
    Path("tiny.toml").write_text(TINY_RECIPE)


def invoke_cli(*arguments):
    """Run `dbnpipe ARGUMENTS` in this process and return click's `Result`."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_program(program, *arguments, cwd=None, **variables):
    """Run an installed program in a subprocess, with a minimal environment plus `variables`."""
    environment = {"PATH": os.defpath}
    for name in ("HOME", "DBNPIPE_MIRROR", "OMP_NUM_THREADS"):
        if name in os.environ:
            environment[name] = os.environ[name]
    return subprocess.run(
        [PROGRAM_DIRECTORY / program, *arguments],
        cwd=cwd,
        env=environment | variables,
        capture_output=True,
        text=True,
    )


def run_recipe(dataset, *options, recipe="tiny.toml"):
    """Run `dbnpipe run --json`, assert that it succeeds and return the parsed output."""
    result = invoke_cli("run", recipe, "--dataset", dataset, "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_inference(command, model, source, *options):
    """Run `dbnpipe COMMAND MODEL SOURCE`, assert that it succeeds and return a DataFrame."""
    result = invoke_cli(command, model, source, "-o", "out.parquet", *options)
    assert result.exit_code == 0, result.output
    return pd.read_parquet("out.parquet")


def get_computed_stages(run):
    """Return the names of the stages that were not cached, from the output of `run_recipe`."""
    return [stage["name"] for stage in run["stages"] if not stage["cached"]]


def snapshot_directory(directory):
    """Map each path under `directory` to its content, or to None if it is not a file."""
    paths = Path(directory).rglob("*")
    return {path: path.read_bytes() if path.is_file() else None for path in paths}
