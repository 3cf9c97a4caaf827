"""Synthetic tables from `dbnpipe run rbm`, measured without dbnpipe's own metrics."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
lazy import pandas as pd
lazy from scipy.stats import ks_2samp
lazy from sklearn.ensemble import HistGradientBoostingClassifier
lazy from sklearn.model_selection import StratifiedKFold, cross_val_score
lazy from sklearn.neighbors import NearestNeighbors

from benchmarks.commands import format_overrides, run_command, run_recipe
from benchmarks.datasets import SEEDS
from benchmarks.figures import save_figure
from benchmarks.results import ResultTable
from benchmarks.tables.catalog import load_table

# The defaults were chosen on the first two.
TABLE_NAMES = ("adult", "california", "bank", "diamonds", "hotel_rates")
FILE_ROW_COUNT = 12_500  # a fifth of them are the run's test rows, which leaves 10,000
MAX_HELD_OUT_ROWS = 10_000
MAX_CATEGORIES = 200


def run_and_sample(frame, sample_count, seed):
    """Return the samples, the training rows, and the seconds of the run."""
    with tempfile.TemporaryDirectory() as directory:
        table_path, samples_path = Path(directory, "table.csv"), Path(directory, "samples.csv")
        frame.to_csv(table_path, index=False)
        options = ["--dataset", table_path, "--store", directory + "/store"]
        overrides = format_overrides([f"seed={seed}", "split.validation=0"])
        summary, result = run_recipe("rbm", *options, *overrides)
        model = summary["model"]
        run_command("dbnpipe", "sample", model, "-n", str(sample_count), "-o", samples_path)
        [index_path] = Path(directory).glob("store/Preprocess/*/train_index.npy")
        train = pd.read_csv(table_path, na_values="?").iloc[np.load(index_path)]
        return pd.read_csv(samples_path, na_values="?"), train, result.seconds


def measure_samples(samples, held_out, train):
    """Return the detection AUC, the mean KS distance, and the ratio of nearest distances."""
    frame = pd.concat([samples, held_out, train])[samples.columns]
    numeric_names = list(frame.select_dtypes("number"))
    for name in frame.columns.difference(numeric_names):
        frequent = frame[name].isin(frame[name].value_counts().index[:MAX_CATEGORIES])
        frame[name] = frame[name].where(frequent).astype("category")
    count = len(samples)
    trees = HistGradientBoostingClassifier(random_state=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    is_real = np.repeat([False, True], count)
    auc = cross_val_score(trees, frame[: 2 * count], is_real, scoring="roc_auc", cv=folds).mean()
    distances = [ks_2samp(samples[n].dropna(), held_out[n].dropna())[0] for n in numeric_names]

    numbers = frame[numeric_names]
    frame[numeric_names] = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    features = pd.get_dummies(frame).to_numpy(np.float32)
    index = NearestNeighbors(n_neighbors=1, algorithm="brute").fit(features[2 * count :])
    nearest = index.kneighbors(features[: 2 * count])[0].reshape(2, count)
    return auc, np.mean(distances), np.divide(*np.median(nearest, axis=1))


def draw_locations(samples, held_out, axis):
    for title, rows, shift in ("held-out rows", held_out, 0), ("samples", samples, 11):
        rows = rows[:4000]
        axis.scatter(rows.longitude + shift, rows.latitude, 2, rows.median_house_value, lw=0)
        axis.text(-119 + shift, 41, title)
    axis.set_axis_off()


def measure_tables(table_names, seeds):
    """Yield means over `seeds`. The table "california" writes synthesis.png."""
    for name in table_names:
        results = []
        for seed in seeds:
            frame = load_table(name).sample(frac=1, random_state=seed)
            held_out = frame[FILE_ROW_COUNT:][:MAX_HELD_OUT_ROWS].replace("?", np.nan)
            samples, train, seconds = run_and_sample(frame[:FILE_ROW_COUNT], len(held_out), seed)
            results.append([*measure_samples(samples, held_out, train), seconds])
            if name == "california":
                save_figure("synthesis.png", partial(draw_locations, samples, held_out), (7, 3.6))
        auc, distance, ratio, seconds = np.mean(results, axis=0)
        yield {
            "Table": name,
            "Held-out rows": f"{len(held_out):,}",
            "Detection AUC": f"{auc:.3f}",
            "Mean KS": f"{distance:.3f}",
            "Distance ratio": f"{ratio:.2f}",
            "Seconds": f"{seconds:.0f}",
        }


RESULT_TABLES = [ResultTable("synthesis", TABLE_NAMES, measure_tables, SEEDS)]
