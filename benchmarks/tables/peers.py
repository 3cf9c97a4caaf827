"""Fit one peer with its default settings: `python peers.py PEER DIRECTORY LABEL TASK`.

This script imports nothing from dbnpipe, so it runs in any Python that has the peer.
"""

import json
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path

import pandas as pd


def create_lightgbm(has_classes, _categorical_names):
    lightgbm = import_module("lightgbm")
    return (lightgbm.LGBMClassifier if has_classes else lightgbm.LGBMRegressor)(verbose=-1)


def create_catboost(has_classes, categorical_names):
    catboost = import_module("catboost")
    model_type = catboost.CatBoostClassifier if has_classes else catboost.CatBoostRegressor
    return model_type(cat_features=categorical_names, silent=True, allow_writing_files=False)


def create_realmlp(has_classes, _categorical_names):
    # pytabkit decorates one activation with this function, which PyTorch no longer has.
    import_module("torch.jit").script = lambda function: function
    pytabkit = import_module("pytabkit")
    settings = {"random_state": 0, "n_threads": 1}  # more threads only add to its CPU time
    if not has_classes:
        return pytabkit.RealMLP_TD_Regressor(**settings)
    # Its manual recommends these two settings if the log loss is the metric.
    return pytabkit.RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **settings)


PEERS = {"LightGBM": create_lightgbm, "CatBoost": create_catboost, "RealMLP": create_realmlp}


def run_peer(peer, directory, label, has_classes):
    """Train on `train.csv`, and write the predictions for `test.csv` and the CPU time as JSON."""
    train, test = (pd.read_csv(directory / f"{split}.csv") for split in ("train", "test"))
    X = pd.concat([train, test], ignore_index=True).drop(columns=label)
    X.columns = [f"column{index}" for index in range(X.shape[1])]
    categorical_names = list(X.select_dtypes(exclude="number"))
    X[categorical_names] = X[categorical_names].fillna("missing").astype(str).astype("category")
    if peer == "RealMLP":  # it rejects missing numbers
        X = X.fillna(X[: len(train)].median(numeric_only=True))
    model = PEERS[peer](has_classes, categorical_names)
    y = train[label].to_numpy(None if has_classes else float)

    start_time = time.process_time()
    model.fit(X[: len(train)], y)
    fit_seconds = time.process_time() - start_time
    predictions = (model.predict_proba if has_classes else model.predict)(X[len(train) :])
    result = {"predictions": predictions.tolist(), "fit_seconds": fit_seconds}
    (directory / f"{peer}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_peer(sys.argv[1], Path(sys.argv[2]), sys.argv[3], sys.argv[4] == "classification")
