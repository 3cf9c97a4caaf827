"""A nightly workflow: extract, retrain, predict in a batch, and use the predictions.

    PYTHONPATH=docs/examples luigi --module nightly CallList --local-scheduler \
        --date 2027-01-08 --Database-path shop.db

The SQLite database has a table `customers` with the columns of data/sales.csv.
"""

import csv
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import luigi
from dbnpipe.tasks import Retrain

import dbnpipe

CALL_COUNT = 10

os.umask(0o077)  # the files contain customer data


class Database(luigi.Config):
    path = luigi.Parameter()


class Extract(luigi.Task):
    """Export the customers. `churned` is empty for those who have not yet decided."""

    date = luigi.DateParameter()

    def output(self):
        return luigi.LocalTarget(f"exports/{self.date}.csv")

    def run(self):
        with closing(sqlite3.connect(Database().path)) as connection:
            cursor = connection.execute("SELECT * FROM customers")
            with self.output().open("w") as file:
                writer = csv.writer(file, lineterminator="\n")
                writer.writerow(column[0] for column in cursor.description)
                writer.writerows(cursor)


@Retrain.event_handler(Retrain.REFUSED)
def send_alert(task, entry):
    with Path("alerts.log").open("a") as file:
        file.write(f"{task.date}: {entry.reason}\n")


class Predict(luigi.Task):
    """Score the undecided customers. After a refusal, this uses the previous model."""

    date = luigi.DateParameter()

    def requires(self):
        export = Extract(self.date)
        model = Retrain(self.date, dataset=export, label="churned", name="churn")
        return {"export": export, "model": model}

    def output(self):
        return luigi.LocalTarget(f"scores/{self.date}.csv")

    def run(self):
        with self.input()["export"].open() as file:
            rows = [row for row in csv.DictReader(file) if not row["churned"]]
        model = dbnpipe.load(self.input()["model"].path)
        risks = model.predict_proba(rows)[:, list(model.classes_).index("yes")]
        with self.output().open("w") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerows(zip((row["customer_id"] for row in rows), risks, strict=True))


class CallList(luigi.Task):
    """List the customers with the highest risk."""

    date = luigi.DateParameter()

    def requires(self):
        return Predict(self.date)

    def output(self):
        return luigi.LocalTarget(f"calls/{self.date}.txt")

    def run(self):
        with self.input().open() as file:
            rows = sorted(csv.reader(file), key=lambda row: float(row[1]), reverse=True)
        with self.output().open("w") as file:
            file.writelines(f"{customer_id}\n" for customer_id, _ in rows[:CALL_COUNT])
