"""Predict churn from a CSV file through the cached pipeline. A second run takes no training."""

from pathlib import Path

import luigi
from dbnpipe.tasks import Report

sales_path = Path(__file__).parents[2] / "data" / "sales.csv"
task = Report(dataset=str(sales_path), label="churned")
assert luigi.build([task], local_scheduler=True, log_level="WARNING")
print("report:", task.product())
