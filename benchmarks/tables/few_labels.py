"""100 labeled and up to 5,000 unlabeled rows, against models that use only the labeled ones."""

import warnings

import numpy as np
lazy import pandas as pd
lazy from lightgbm import LGBMClassifier
lazy from sklearn.compose import make_column_selector, make_column_transformer
lazy from sklearn.impute import SimpleImputer
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.metrics import log_loss, roc_auc_score
lazy from sklearn.model_selection import train_test_split
lazy from sklearn.pipeline import make_pipeline
lazy from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.datasets import SEEDS
from benchmarks.results import ResultTable
from benchmarks.tables.catalog import TABLES, load_table
lazy from dbnpipe import DBNClassifier

TABLE_NAMES = ("credit_data", "mlc_churn", "hpc_data", "taxi", "lending_club")
LABELED_COUNT = 100
UNLABELED_COUNT = 5000
SYSTEMS = ("dbnpipe", "logistic", "LightGBM")


def create_logistic_regression():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    return make_pipeline(encoder, LogisticRegression(max_iter=1000))


def measure_split(X, y, seed):
    """Return the test log loss, ROC AUC and error rate of each system."""
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=seed)
    X_labeled, X_other, y_labeled, _ = train_test_split(
        X_train, y_train, train_size=LABELED_COUNT, stratify=y_train, random_state=seed
    )
    unlabeled = X_other[:UNLABELED_COUNT]
    models = [
        DBNClassifier(random_state=seed).fit(X_labeled, y_labeled, X_unlabelled=unlabeled),
        create_logistic_regression().fit(X_labeled, y_labeled),
        LGBMClassifier(verbose=-1).fit(X_labeled, y_labeled),
    ]
    scores = []
    for model in models:
        probabilities = model.predict_proba(X_test)
        indicators = pd.get_dummies(y_test)[model.classes_]
        error = np.mean(model.predict(X_test) != y_test)
        auc = roc_auc_score(indicators, probabilities)
        scores.append([log_loss(y_test, probabilities), auc, error])
    return scores


def create_row(title, scores):
    return {"Table": title} | {
        f"{metric}, {system}": f"{value:.3f}"
        for metric, values in zip(("Log loss", "AUC", "Error"), scores.T, strict=True)
        for system, value in zip(SYSTEMS, values, strict=True)
    }


def compare_systems(table_names):
    """Compare on the held-out classification tables, as the mean over `SEEDS`."""
    all_scores = []
    for name in table_names:
        X = load_table(name)
        y = X.pop(TABLES[name].label)
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
        with warnings.catch_warnings(action="ignore"):
            all_scores.append(np.mean([measure_split(X, y, seed) for seed in SEEDS], axis=0))
        yield create_row(name, all_scores[-1])
    yield create_row("mean", np.mean(all_scores, axis=0))


RESULT_TABLES = [ResultTable("few-labels", TABLE_NAMES, compare_systems)]
