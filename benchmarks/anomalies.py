"""The ROC AUC of `dbnpipe score` after training on contaminated rows, against IsolationForest.

Each dataset is split once, 60:40. The detector's settings were chosen on the 60% only, and
without `bike_timestamp` and `telco`. The seeds vary the models and the permutations.
"""

import tempfile
from pathlib import Path

import numpy as np
lazy import pandas as pd
lazy from sklearn.ensemble import IsolationForest
lazy from sklearn.metrics import roc_auc_score
lazy from sklearn.model_selection import train_test_split

from benchmarks.commands import format_overrides, run_command, run_recipe
from benchmarks.datasets import SEEDS, get_mirror_path
from benchmarks.results import ResultTable

LABELED_SETS = ("annthyroid", "cardio", "mammography", "satimage-2", "shuttle", "thyroid")
TABLES = ("adult", "california", "diamonds", "bike_timestamp", "telco")
OVERRIDES = ("pretrain.n_iter=1", "autoencoder.n_iter=1")  # these models do not affect the scores
TEST_FRACTION = 0.4
CONTAMINATION = 0.05  # the fraction of a table's training rows that is permuted


def permute_columns(frame, rng):
    """Shuffle each column separately, which keeps its distribution and removes all dependencies."""
    return pd.DataFrame(
        {name: rng.permutation(column.to_numpy()) for name, column in frame.items()}
    )


def load_split(name, rng):
    """Return the training rows, the test rows, and a mask of the labeled anomalies among those."""
    if name in LABELED_SETS:
        with np.load(get_mirror_path("anomalies", f"{name}.npz")) as arrays:
            frame = pd.DataFrame(arrays["X"]).add_prefix("x")
            labels = arrays["y"]
        train, test, _, test_labels = train_test_split(
            frame, labels, test_size=TEST_FRACTION, random_state=0, stratify=labels
        )
        return train, test, test_labels == 1
    frame = pd.read_csv(get_mirror_path("tables", f"{name}.csv.gz"), na_values=" ")
    frame = frame.drop(columns="customerID", errors="ignore")
    train, test = train_test_split(frame, test_size=TEST_FRACTION, random_state=0)
    permuted_count = round(CONTAMINATION * len(train))
    train = pd.concat([permute_columns(train[:permuted_count], rng), train[permuted_count:]])
    return train, test, np.zeros(len(test), bool)


def score_with_dbnpipe(train, test, seed):
    """Run `dbnpipe run` and `dbnpipe score` on CSV files, and return the scores of `test`."""
    with tempfile.TemporaryDirectory() as directory:
        train_path = Path(directory, "train.csv")
        test_path = Path(directory, "test.csv")
        output_path = Path(directory, "scores.npy")
        train.to_csv(train_path, index=False)
        test.to_csv(test_path, index=False)
        options = ["--dataset", train_path, "--store", Path(directory, "store")]
        summary, _ = run_recipe(*options, *format_overrides([f"seed={seed}", *OVERRIDES]))
        run_command("dbnpipe", "score", summary["model"], test_path, "-o", output_path)
        return np.load(output_path)


def score_with_forest(train, test, seed):
    """Return IsolationForest's scores, with one-hot categories and dates as numbers."""
    frame = pd.concat([train, test])
    for name in frame.select_dtypes(exclude="number"):
        dates = pd.to_datetime(frame[name], format="ISO8601", errors="coerce")
        if dates.notna().all():
            frame[name] = dates.astype("int64")
    rows = pd.get_dummies(frame).to_numpy(float)
    forest = IsolationForest(random_state=seed).fit(rows[: len(train)])
    return -forest.score_samples(rows[len(train) :])


def measure_aucs(name, seed):
    """Return each method's AUC for any labeled anomalies, and for permuted normal rows."""
    rng = np.random.default_rng(seed)
    train, test, is_anomaly = load_split(name, rng)
    rows = pd.concat([test, permute_columns(test[~is_anomaly], rng)])
    scores_by_method = {
        "dbnpipe": score_with_dbnpipe(train, rows, seed),
        "IsolationForest": score_with_forest(train, rows, seed),
    }
    aucs = {}
    for method, scores in scores_by_method.items():
        test_scores, permuted_scores = np.split(scores, [len(test)])
        if is_anomaly.any():
            aucs[f"Labeled: {method}"] = roc_auc_score(is_anomaly, test_scores)
        is_permuted = np.repeat([False, True], len(permuted_scores))
        paired_scores = np.concatenate([test_scores[~is_anomaly], permuted_scores])
        aucs[f"Permuted: {method}"] = roc_auc_score(is_permuted, paired_scores)
    return dict(sorted(aucs.items(), key=lambda item: item[0].startswith("Permuted")))


def format_row(name, aucs):
    return {"Dataset": name} | {key: f"{value:.4f}" for key, value in aucs.mean().items()}


def compare_detectors(dataset_names):
    """Yield each dataset's mean AUCs over `SEEDS`, and after each group its mean in bold."""
    for group_name, names in {"labeled sets": LABELED_SETS, "tables": TABLES}.items():
        results = []
        for name in names:
            if name in dataset_names:
                results.append(pd.DataFrame(measure_aucs(name, seed) for seed in SEEDS))
                yield format_row(name, results[-1])
        if results:
            row = format_row(f"mean of the {group_name}", pd.concat(results))
            yield {column: f"**{cell}**" for column, cell in row.items()}


RESULT_TABLES = [ResultTable("anomalies", LABELED_SETS + TABLES, compare_detectors)]
