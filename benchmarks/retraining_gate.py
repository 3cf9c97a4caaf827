"""Simulated days of `dbnpipe retrain`, with corrupt exports among valid ones."""

import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import pandas as pd

from benchmarks.commands import PROGRAM_DIRECTORY
from benchmarks.results import ResultTable, log_detail
from benchmarks.tables.catalog import load_table

DAY_COUNT = 30
FIRST_DATE = date(2027, 1, 1)
REFUSED_EXIT_CODE = 3


class Series(NamedTuple):
    """A table whose rows arrive in file order, or in a random order if that has no meaning."""

    label: str
    key_column: str  # a numeric input that matters
    first_row_count: int
    rows_per_day: int
    is_chronological: bool = False
    is_sliding: bool = False  # whether as many old rows leave as new ones arrive


SERIES = {
    "bank": Series("y", "duration", 12_000, 300, is_chronological=True),
    "telco": Series("Churn", "tenure", 4000, 100),
    "bike": Series("cnt", "hr", 9000, 120, is_chronological=True, is_sliding=True),
}


def invert_labels(labels):
    """Swap two classes, or mirror numbers within their range."""
    if labels.nunique() == 2:
        first, second = labels.unique()
        return labels.map({first: second, second: first})
    return labels.max() + labels.min() - labels


def change_column(attribute, change):
    """Return a damage that applies ``change(values, rng)`` to the column that `attribute` names."""

    def apply_damage(table, series, rng):
        name = getattr(series, attribute)
        return table.assign(**{name: change(table[name], rng)})

    return apply_damage


DAMAGES = {
    "truncated": lambda table, series, rng: table[: int(len(table) * rng.uniform(0.1, 0.7))],
    "column lost": lambda table, series, rng: table.drop(columns=series.key_column),
    "column zeroed": change_column("key_column", lambda values, rng: 0),
    "labels shuffled": change_column("label", lambda values, rng: rng.permutation(values)),
    "labels inverted": change_column("label", lambda values, rng: invert_labels(values)),
    "rows duplicated": lambda table, series, rng: pd.concat([table, table]),
    # The gate's thresholds were chosen without the following kinds.
    "unit changed": change_column("key_column", lambda values, rng: 60 * values),
    "cells blanked": change_column(
        "key_column", lambda values, rng: values.mask(rng.random(len(values)) < 0.3)
    ),
    "column misaligned": change_column(
        "key_column", lambda values, rng: np.roll(values, len(values) // 3 + 7)
    ),
    "labels defaulted": change_column(
        "label", lambda values, rng: values.mask(rng.random(len(values)) < 0.5, values.mode()[0])
    ),
}


def run_day(directory, export, series, day):
    """Retrain on `export`, and return the entry of the history."""
    export.to_csv(directory / "export.csv", index=False)
    options = ["--dataset", "export.csv", "--label", series.label, "--store", "store", "--json"]
    options += ["--date", str(FIRST_DATE + timedelta(days=day)), "--set", "autoencoder=null"]
    result = subprocess.run(
        [PROGRAM_DIRECTORY / "dbnpipe", "retrain", *options],
        cwd=directory,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode in (0, REFUSED_EXIT_CODE), result.stderr
    return json.loads(result.stdout)


def simulate_series(name, table, seed):
    """Run all days of one table. Each damage occurs once, but never on the first day."""
    series = SERIES[name]
    rng = np.random.default_rng([seed, list(SERIES).index(name)])
    if not series.is_chronological:
        table = table.sample(frac=1, random_state=rng)
    days = rng.choice(np.arange(1, DAY_COUNT), len(DAMAGES), replace=False)
    damage_by_day = dict(zip(days.tolist(), DAMAGES, strict=True))
    published_count = 0
    refused_count = 0
    with tempfile.TemporaryDirectory() as directory:
        for day in range(DAY_COUNT):
            start = day * series.rows_per_day
            export = table[start if series.is_sliding else 0 : start + series.first_row_count]
            damage = damage_by_day.get(day)
            if damage:
                export = DAMAGES[damage](export, series, rng)
            entry = run_day(Path(directory), export, series, day)
            outcome = entry["outcome"]
            log_detail(f"{name} {day} {damage or 'valid'}: {outcome}, {entry['reason']}")
            published_count += bool(damage) and outcome != "refused"
            refused_count += not damage and outcome == "refused"
    return {
        "Table": name,
        "Corrupt exports published": f"{published_count} of {len(DAMAGES)}",
        "Valid exports refused": f"{refused_count} of {DAY_COUNT - len(DAMAGES)}",
    }


def simulate_tables(table_names, seeds):
    """Yield a row for each seed and table. The tables run in parallel, on one thread each."""
    tables = [load_table(name) for name in table_names]
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for seed in seeds:
            yield from pool.map(partial(simulate_series, seed=seed), table_names, tables)


RESULT_TABLES = [ResultTable("retraining-gate", SERIES, simulate_tables, default_seeds=(1,))]
