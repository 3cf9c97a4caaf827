"""Imputation of pixels and of table cells by an RBM, against scikit-learn's imputers."""

import warnings
from functools import partial

import numpy as np
lazy import pandas as pd
lazy from sklearn.ensemble import ExtraTreesRegressor
lazy from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer

from benchmarks.datasets import IMAGE_SHAPE, PIXEL_COUNT, load_images
from benchmarks.figures import save_figure
from benchmarks.harness import time_call
from benchmarks.recipes import create_dbn_from_recipe
from benchmarks.results import ResultTable
from benchmarks.tables.catalog import load_table
lazy from dbnpipe.report.plot_utils import draw_image_comparison

# No default was chosen on these.
TABLE_NAMES = ("credit_data", "hpc_data", "Computers", "telco", "diamonds")
ROW_COUNT = 4000
MASKED_FRACTION = 0.2
# The numbers of trees and of rounds: scikit-learn's defaults, and an eighth of that work
BASELINES = {"Extra trees": (100, 10), "Fewer extra trees": (30, 4)}
SEED = 0
FIGURE_IMAGE_COUNT = 16


def save_completion_figure(model, original_rows, masked_rows, completions):
    count = FIGURE_IMAGE_COUNT
    rows_by_label = {
        "original": original_rows[:count],
        "input": masked_rows[:count],
        "KNNImputer": completions["`KNNImputer`"][:count],
        "complete": completions["dbnpipe"][:count],
        "draw=True": model.complete(masked_rows[:count], draw=True),
        "sample": model.sample(count),
    }
    draw = partial(draw_image_comparison, rows_by_label=rows_by_label, image_shape=IMAGE_SHAPE)
    save_figure("completions.png", draw, (9, 3.2))


def compare_on_digits(_names):
    """Impute the lower half of MNIST test digits. Writes completions.png."""
    training_rows = load_images("mnist").rows
    test_rows = load_images("mnist", "test").rows[::10]  # KNNImputer is slow
    masked_rows = test_rows.copy()
    masked_rows[:, PIXEL_COUNT // 2 :] = np.nan

    model, training_seconds = time_call(create_dbn_from_recipe("rbm-images").fit, training_rows)
    methods = {
        "dbnpipe": model.complete,
        "`KNNImputer`": KNNImputer().fit(training_rows).transform,
        "column mean": SimpleImputer().fit(training_rows).transform,
    }
    completions = {}
    for name, impute_rows in methods.items():
        completions[name], seconds = time_call(impute_rows, masked_rows)
        yield {
            "Method": name,
            "Squared error": f"{np.square(completions[name] - test_rows).sum(axis=1).mean():.2f}",
            "Seconds to train": round(training_seconds) if name == "dbnpipe" else "",
            "Seconds to impute": round(seconds),
        }
    save_completion_figure(model, test_rows, masked_rows, completions)


def load_masked_table(name, seed):
    """Return a table, and a copy of it without a random `MASKED_FRACTION` of the cells."""
    frame = load_table(name).drop(columns="customerID", errors="ignore")
    frame = frame.replace([" ", "?"], np.nan).sample(frac=1, random_state=seed)[:ROW_COUNT]
    if "TotalCharges" in frame:
        frame["TotalCharges"] = frame["TotalCharges"].astype(float)
    frame = frame.reset_index(drop=True)
    return frame, frame.mask(np.random.default_rng(seed).random(frame.shape) < MASKED_FRACTION)


def impute_with_rbm(masked):
    return create_dbn_from_recipe("rbm").fit(masked).complete(masked)


def impute_with_trees(masked, tree_count, round_count):
    """Regress on one-hot categories, and take each category's largest column."""
    names = list(masked.select_dtypes(exclude="number"))
    one_hots = {}
    for name in names:
        columns = pd.get_dummies(masked[name], dtype=float)
        # The second column of a binary variable would let the trees copy its own imputation.
        one_hots[name] = columns.where(masked[name].notna(), axis=0).iloc[:, 1:]
    numbers = masked.drop(columns=names)
    trees = ExtraTreesRegressor(tree_count, min_samples_leaf=3, n_jobs=-1, random_state=0)
    imputer = IterativeImputer(trees, max_iter=round_count, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        values = imputer.fit_transform(np.hstack([numbers, *one_hots.values()]))
    widths = np.cumsum([part.shape[1] for part in (numbers, *one_hots.values())])
    number_values, *groups = np.hsplit(values, widths[:-1])
    result = pd.DataFrame(number_values, columns=numbers.columns)
    for name, group in zip(names, groups, strict=True):
        probabilities = np.column_stack([1 - group.sum(axis=1), group])
        result[name] = np.sort(masked[name].dropna().unique())[probabilities.argmax(axis=1)]
    return result


def compute_errors(frame, masked, imputed):
    """Return the mean over columns of RMSE / standard deviation, and of the error rate."""
    numeric_errors, error_rates = [], []
    for name, column in frame.items():
        is_scored = masked[name].isna() & column.notna()
        actual, expected = imputed[name][is_scored], column[is_scored]
        if pd.api.types.is_numeric_dtype(column):
            numeric_errors.append(np.sqrt(np.square(actual - expected).mean()) / column.std())
        else:
            error_rates.append((actual != expected).mean())
    return np.mean(numeric_errors), np.mean(error_rates)


def compare_on_tables(table_names):
    """Each method trains on the masked table, and then completes it."""
    results = []
    for name in table_names:
        frame, masked = load_masked_table(name, SEED)
        results.append([])
        baselines = [partial(impute_with_trees, masked, *counts) for counts in BASELINES.values()]
        for impute in partial(impute_with_rbm, masked), *baselines:
            imputed, seconds = time_call(impute)
            results[-1].append([*compute_errors(frame, masked, imputed), seconds])
        yield format_row(name, np.array(results[-1]))
    yield format_row("mean", np.mean(results, axis=0))


def format_row(name, results):
    cells = ["{:.3f}, {:.1%}, {:.0f}".format(*values) for values in results]
    return {"Table": name} | dict(zip(("dbnpipe", *BASELINES), cells, strict=True))


RESULT_TABLES = [
    ResultTable("digits", ["MNIST"], compare_on_digits),
    ResultTable("tables", TABLE_NAMES, compare_on_tables),
]
