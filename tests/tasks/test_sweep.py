"""`dbnpipe sweep`: its points, its cross-validation folds and its ranking."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dbnpipe.tasks import Report, Sweep

from dbnpipe.errors import InputError
from dbnpipe.evaluation.ranking import PointResult, rank_points
from dbnpipe.families import find_selection_metric
from dbnpipe.recipes.search import generate_search_points
from dbnpipe.store.locks import process_leases
from tests.support.cli import invoke_cli
from tests.support.sales_pipeline import SALES_ARGUMENTS, SALES_PARAMETERS, list_artifacts


def run_command(command, *options):
    return json.loads(invoke_cli(command, *SALES_ARGUMENTS, *options, "--json").stdout)


def test_sweep_shares_stages_and_ranks_by_validation_error(sales, skip_figures):
    grid = ["--vary=classifier.n_iter=0,30", "--vary=classifier.optimizer=adamw,sgd"]
    table = pd.read_csv(run_command("sweep", *grid)["table"])
    assert len(list_artifacts("PretrainLayer")) == 2
    assert len(list_artifacts("FinetuneAutoencoder")) == 1
    assert len(table) == 4
    assert table.validation_error.is_monotonic_increasing
    assert table.filter(like="test").empty

    best_row = table.iloc[0]
    assert best_row["classifier.n_iter"] == 30
    overrides = [f"--set={key}={best_row[key]}" for key in table.filter(like="classifier.")]
    run = run_command("run", *overrides)
    assert run["model"] == best_row.model
    assert run["metrics"]["validation_error"] == pytest.approx(best_row.validation_error)


def test_folds_partition_rows_outside_test_split(sales):
    (row,) = run_command("sweep", "--folds", "3")["ranking"]
    (point,) = Sweep(**SALES_PARAMETERS, folds=3).points
    splits = [evaluation.data for evaluation in point.evaluations]
    validation_indices = np.concatenate([split.load_indices("validation") for split in splits])
    assert sorted([*validation_indices, *splits[1].load_indices("test")]) == list(range(500))
    errors = [evaluation.load_metrics()["validation_error"] for evaluation in point.evaluations]
    assert row["validation_error"] == pytest.approx(np.mean(errors))
    assert row["deviation"] == pytest.approx(np.std(errors, ddof=1))
    assert not Report(**SALES_PARAMETERS).complete()
    process_leases.release_all()


def test_ranking_keeps_order_of_tied_points():
    results = [
        PointResult([f"k={k}"], [{"validation_rmse": error, "test_rmse": 0.0}], Path(f"model-{k}"))
        for k, error in enumerate([2.0, 1.0, 1.0])
    ]
    assert rank_points(results, find_selection_metric) == [
        {"rank": 1, "k": "1", "validation_rmse": 1.0, "model": "model-1"},
        {"rank": 2, "k": "2", "validation_rmse": 1.0, "model": "model-2"},
        {"rank": 3, "k": "0", "validation_rmse": 2.0, "model": "model-0"},
    ]


@pytest.mark.parametrize(
    ("other_metric", "expected_message"),
    [("test_error", "needs validation rows"), ("validation_rmse", "same metric")],
)
def test_ranking_rejects_incomparable_points(other_metric, expected_message):
    results = [
        PointResult([], [{name: 0.1}], Path()) for name in ("validation_error", other_metric)
    ]
    with pytest.raises(InputError, match=expected_message):
        rank_points(results, find_selection_metric)


def test_grid_search_generates_cartesian_product():
    assert generate_search_points(["a=[1,2],[3]", "b=x,y"], 0, 0) == [
        ["a=[1, 2]", "b=x"],
        ["a=[1, 2]", "b=y"],
        ["a=[3]", "b=x"],
        ["a=[3]", "b=y"],
    ]


def test_random_search_is_seeded_and_covers_ranges():
    axes = ["rate=1e-4..1", "k=1..5", "c=x,y"]
    points = generate_search_points(axes, 400, 0)
    assert points[:9] == generate_search_points(axes, 9, 0)
    assert points[:9] != generate_search_points(axes, 9, 1)
    values = pd.DataFrame(dict(override.split("=") for override in point) for point in points)
    assert np.median(np.log10(values.rate.astype(float))) == pytest.approx(-2, abs=0.3)
    assert set(values.k) == set("12345")


@pytest.mark.parametrize(
    ("axis", "expected_message"),
    [("k=1..5", "samples"), ("split.seed=1,2", "different rows"), ("k", "KEY")],
)
def test_invalid_search_axis_is_rejected(axis, expected_message):
    with pytest.raises(InputError, match=expected_message):
        generate_search_points([axis], 0, 0)
