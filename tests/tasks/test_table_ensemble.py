"""The default recipe on a labeled table, whose final model is an embedding ensemble."""

import numpy as np
import pandas as pd
import pytest
from dbnpipe.tasks import Evaluate

import dbnpipe
from tests.support.cli import run_recipe

SHORT_TRAINING = ["pretrain.n_iter=1", "autoencoder.n_iter=0"]

pytestmark = pytest.mark.usefixtures("skip_figures")


def run_default_recipe(*overrides):
    overrides = [*SHORT_TRAINING, *overrides]
    options = [f"--set={override}" for override in overrides]
    output = run_recipe("table.csv", "--label=y", *options, recipe="default")
    return output, Evaluate(dataset="table.csv", label="y", set=overrides)


def test_validation_rows_train_all_members_but_the_first(empty_store, rng):
    frame = pd.DataFrame({"x": rng.normal(size=400)}).assign(y=lambda rows: rows.x)
    frame.to_csv("table.csv", index=False)
    settings = ["classifier.ensemble_size=2", "classifier.n_iter=1", "classifier.init=random"]
    output, task = run_default_recipe(*settings)
    model = dbnpipe.load(output["model"])
    validation = frame.iloc[task.data.load_indices("validation")]
    errors = model.get_validation_model().predict(validation[["x"]]) - validation.y
    assert output["metrics"]["validation_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))

    frame.loc[validation.index, "y"] *= -1
    frame.to_csv("table.csv", index=False)
    changed_model = dbnpipe.load(run_default_recipe(*settings)[0]["model"])
    is_equal = [
        np.array_equal(*(network.layers[1].coupling.to_numpy() for network in pair))
        for pair in zip(model.networks_, changed_model.networks_, strict=True)
    ]
    assert is_equal == [True, False]


def test_rows_without_a_label_shape_the_encoding(empty_store):
    x = np.linspace(0.5, 99.5, 400)
    pd.DataFrame({"x": x, "y": np.where(x < 20, x, np.nan)}).to_csv("table.csv", index=False)
    output, _ = run_default_recipe("classifier.ensemble_size=1", "classifier.n_iter=1")
    (feature,) = dbnpipe.load(output["model"]).embedding_encoder_.features
    assert feature.median == pytest.approx(50, abs=5)
