"""A small recipe on the sales table, for tests of retraining, sweeps and the store."""

import json
import shutil
from pathlib import Path

import pandas as pd

from tests.support.cli import SALES_PATH, STORE_PATH, enter_working_directory, invoke_cli

SALES_RECIPE = """
[pretrain]
layers = [16, 3]
n_iter = 2
[autoencoder]
n_iter = 3
[classifier]
layers = [16]
n_iter = 30
[split]
validation = 0.4
"""
SALES_ARGUMENTS = ["sales.toml", "--dataset", "sales.csv", "--label", "churned"]
SALES_PARAMETERS = {"recipe": "sales.toml", "dataset": "sales.csv", "label": "churned"}
LATEST_PATH = STORE_PATH / "published/sales-churned/latest"
REFUSED_EXIT_CODE = 3


def enter_sales_directory(directory, monkeypatch):
    """Change to `directory`, write `sales.toml` and `sales.csv` there, and return the table."""
    enter_working_directory(directory, monkeypatch)
    Path("sales.toml").write_text(SALES_RECIPE)
    shutil.copy(SALES_PATH, "sales.csv")
    return pd.read_csv(SALES_PATH)


def run_retrain(*options, day, table=None, arguments=SALES_ARGUMENTS):
    """Run `dbnpipe retrain` for a `day` of January 2027, and return the parsed JSON output.

    If `table` is given, it first replaces `sales.csv`.
    """
    if table is not None:
        table.to_csv("sales.csv", index=False)
    result = invoke_cli("retrain", *arguments, f"--date=2027-01-{day:02}", "--json", *options)
    entry = json.loads(result.stdout)
    assert result.exit_code == (REFUSED_EXIT_CODE if entry["outcome"] == "refused" else 0)
    return entry


def list_artifacts(stage_pattern="[A-Z]*"):
    """Return the artifact directories of the stages that match a glob pattern."""
    return set(STORE_PATH.glob(f"{stage_pattern}/*"))
