"""Fit an RBM to a table, generate new rows, and impute a missing cell."""

from pathlib import Path

import pyarrow.csv

from dbnpipe import RBM

table = pyarrow.csv.read_csv(Path(__file__).parents[2] / "data" / "sales.csv")
model = RBM(random_state=0).fit(table)
print(*model.sample(3).to_pylist(), sep="\n")
print(model.complete([table.to_pylist()[0] | {"monthly_spend": None}]))
