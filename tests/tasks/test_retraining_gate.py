"""Broken exports, accumulating losses, reference sets and damaged versions, with real models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dbnpipe.tasks import Retrain
from numpy.testing import assert_array_equal

import dbnpipe
from tests.support.cli import STORE_PATH, invoke_cli
from tests.support.sales_pipeline import LATEST_PATH, SALES_ARGUMENTS, list_artifacts, run_retrain

pytestmark = pytest.mark.usefixtures("small_recipe", "skip_figures")

RECIPE = """
[classifier]
init = "random"
layers = [8]
n_iter = 15
batch_size = 50
learning_rate = 0.02
dropout = 0
[split]
validation = 0.25
"""


@pytest.fixture
def small_recipe(sales):
    Path("sales.toml").write_text(RECIPE)


def generate_export(row_count=2000, noise=0.0):
    """A longer export extends a shorter one. `noise` is the fraction of random labels."""
    values = np.random.default_rng(0).normal(size=(4000, 3)).round(3)
    draws = np.random.default_rng(1).random((2, 4000))
    is_churned = np.where(draws[0] < noise, draws[1] < 0.5, values[:, 0] + 0.3 * values[:, 2] > 0)
    columns = {"a": values[:, 0], "b": values[:, 1], "churned": np.where(is_churned, "yes", "no")}
    return pd.DataFrame(columns)[:row_count]


def swap_labels(labels):
    return labels.map({"yes": "no", "no": "yes"})


def damage_weights(directory=LATEST_PATH):
    (path,) = directory.glob("*.safetensors")
    path.write_bytes(b"")


def test_broken_exports_are_refused_and_sound_one_is_published():
    run_retrain(day=1, table=generate_export())
    table = generate_export(2200)
    broken_exports = [
        (table[:150], "the export has 150 rows, against 2,000"),
        (table.drop(columns="a"), "the column 'a' is absent"),
        (table.assign(a=0.0), "the column 'a' is always 0"),
        (table.assign(churned="no"), "the export cannot be used: the label 'churned' has only one"),
        (table.assign(churned=table.churned.to_numpy()[::-1]), "collapses on the new export"),
        (table.assign(churned=swap_labels(table.churned)), "collapses on the new export"),
        (table.rename(columns={"a": "b", "b": "a"}), "collapses on the new export"),
        (
            pd.concat(
                [table[:2000], table[2000:2040].assign(churned=lambda t: swap_labels(t.churned))]
            ),
            "collapses on the ",
        ),
    ]
    for day, (export, expected_reason) in enumerate(broken_exports, start=2):
        entry = run_retrain(day=day, table=export)
        assert entry["outcome"] == "refused"
        assert expected_reason in entry["reason"]
        assert bool(entry["key"]) == ("collapses" in expected_reason)  # whether it was trained
    assert run_retrain(day=20, table=table)["outcome"] == "published"


def test_force_accepts_refused_change_and_history_records_both():
    run_retrain(day=1, table=generate_export())
    changed = generate_export(2200).assign(a=lambda table: 100 * table.a)
    refusal = run_retrain(day=2, table=changed[:2100])
    entry = run_retrain("--force", day=2)
    assert (entry["outcome"], entry["checks"]["forced"]) == ("published", True)
    assert entry["reason"].startswith(f"forced, although {refusal['reason']}")
    assert entry["checks"]["earlier_refusals"] == [refusal["reason"]]
    assert run_retrain(day=3, table=changed)["outcome"] == "published"


def test_corrected_export_is_checked_again_on_same_date():
    run_retrain(day=1, table=generate_export())
    refusal = run_retrain(day=2, table=generate_export(100))
    assert run_retrain(day=2) == refusal
    assert run_retrain(day=2, table=generate_export(2100))["outcome"] == "published"


def test_small_losses_do_not_add_up():
    clean_rows = generate_export(4000)[2000:]
    for day in range(1, 13):
        run_retrain(day=day, table=generate_export(noise=0.1 + 0.02 * day))
    entries = json.loads(invoke_cli("history", "--json").stdout)["dates"]
    outcomes = [entry["outcome"] for entry in entries.values()]
    assert outcomes[-5:] == ["refused"] * 5
    assert dbnpipe.load(LATEST_PATH).score(clean_rows, clean_rows.churned) > 0.88


def test_undefined_metric_is_refused_and_history_stays_readable():
    table = generate_export(320).assign(day=np.arange(320))
    table.loc[150:, "churned"] = "no"  # so the validation rows have one class
    options = ("--metric=auc", "--set=split.time=day")
    run_retrain(*options, day=1, table=table[:310])
    entry = run_retrain(*options, day=2, table=table)
    assert entry["outcome"] == "refused"
    assert "auc is undefined" in entry["reason"]
    assert run_retrain(*options, "--force", day=2)["outcome"] == "published"


def test_too_few_validation_rows_are_refused():
    run_retrain(day=1, table=generate_export(60))
    entry = run_retrain(day=2, table=generate_export(70))
    assert (
        "validation rows are held out from both models, but a comparison needs 25"
        in entry["reason"]
    )


def test_metric_option_selects_comparison(caplog):
    run_retrain(day=1, table=generate_export())
    assert run_retrain("--metric=auc", day=2, table=generate_export(2100))["reason"].startswith(
        "auc is 0.9"
    )
    generate_export(2200).to_csv("sales.csv", index=False)
    assert invoke_cli("retrain", *SALES_ARGUMENTS, "--metric=rmse").exit_code == 1
    assert "metric must be one of log_loss" in caplog.text


def test_reference_set_overrides_force():
    generate_export(4000)[3700:].to_csv("reference.csv", index=False)
    options = ["--reference=reference.csv", "--force"]
    inverted = generate_export().assign(churned=lambda table: swap_labels(table.churned))
    assert "no better than a constant" in run_retrain(*options, day=1, table=inverted)["reason"]
    assert run_retrain(*options, day=2, table=generate_export())["outcome"] == "published"
    entry = run_retrain(*options, day=3, table=generate_export(noise=0.5))
    assert entry["outcome"] == "refused"
    assert entry["reason"].endswith("for 2027-01-02, on 300 reference rows")


@pytest.mark.parametrize(
    ("recipe", "metric"),
    [
        ("[pretrain]\nlayers = [4]\nn_iter = 2", "log_loss"),
        ("[pretrain]\nlayers = [4]\nn_iter = 2\nhidden = 'rectified'", "reconstruction_error"),
        ("[spiking]\nn_components = 8\n[preprocess]\nscale = 'columns'", "reconstruction_error"),
        ("[energy]\nlayers = [4]\nn_iter = 2", "score_matching_loss"),
        ("[contrastive]\nlayers = [4]\nhead = [2]\nn_iter = 2", "contrastive_loss"),
    ],
)
def test_unsupervised_recipe_is_compared_by_its_own_metric(recipe, metric):
    Path("sales.toml").write_text(recipe)
    arguments = ["sales.toml", "--dataset=sales.csv", "--warm", "--tolerance=1"]
    run_retrain(day=1, table=generate_export(600), arguments=arguments)
    entry = run_retrain(day=2, table=generate_export(700), arguments=arguments)
    assert entry["outcome"] == "published"
    assert entry["checks"]["comparison"]["metric"] == metric


@pytest.mark.parametrize("day", [1, 2])
def test_damaged_version_is_restored_from_store(day):
    table = generate_export()
    run_retrain(day=1, table=table)
    expected = dbnpipe.load(LATEST_PATH).predict_proba(table)
    damage_weights()
    assert run_retrain(day=day)["outcome"] == ("published" if day == 1 else "unchanged")
    assert_array_equal(dbnpipe.load(LATEST_PATH).predict_proba(table), expected)


def test_version_that_store_cannot_restore_is_an_error_until_it_is_trained_again(caplog):
    table = generate_export()
    run_retrain(day=1, table=table)
    damage_weights()
    shutil.rmtree(STORE_PATH / "Evaluate")
    assert invoke_cli("retrain", *SALES_ARGUMENTS, "--date=2027-01-01").exit_code == 1
    assert "2027-01-01 is damaged" in caplog.text
    entry = run_retrain(day=2, table=table[:100])
    assert (entry["outcome"], "is damaged" in entry["reason"]) == ("refused", True)
    assert run_retrain(day=3, table=table)["outcome"] == "unchanged"
    assert dbnpipe.load(LATEST_PATH).score(table, table.churned) > 0.85


def test_version_with_damaged_profile_predicts_and_is_published_again(caplog):
    run_retrain(day=1, table=generate_export())
    (LATEST_PATH / "profile.json").write_text("{")
    assert invoke_cli("predict", LATEST_PATH, "sales.csv").exit_code == 0
    assert "Drift is not measured" in caplog.text
    assert run_retrain(day=2)["reason"].startswith("it replaces a damaged version")


def test_refusal_fires_event_and_appears_on_history_page():
    events = []

    @Retrain.event_handler(Retrain.REFUSED)
    def record_event(task, entry):
        events.append((str(task.date), entry.reason))

    table = generate_export().rename(columns={"a": "<b>a</b>"})
    run_retrain(day=1, table=table)
    Path("sales.csv").chmod(0o600)
    entry = run_retrain(day=2, table=table.assign(**{"<b>a</b>": 1.5}))
    run_retrain(day=2)
    Retrain.remove_event_handler(Retrain.REFUSED, record_event)
    assert events == [("2027-01-02", entry["reason"])]
    assert len(list_artifacts("Preprocess")) == 1
    assert not (LATEST_PATH.parent / "history.json").stat().st_mode & 0o077

    assert invoke_cli("history", "--html=history.html").exit_code == 0
    page = Path("history.html").read_text()
    assert "&lt;b&gt;a&lt;/b&gt;&#39; is always 1.5" in page
    assert "Drift by column" in page
    assert "validation_error by date" in page
    assert "<b>a" not in page


def test_predict_counts_drifted_inputs(caplog):
    run_retrain(day=1, table=generate_export())
    new_rows = generate_export(4000)[3000:]
    for shift in (0, 1):
        new_rows.assign(b=new_rows.b + shift).to_csv("new.csv", index=False)
        assert invoke_cli("predict", LATEST_PATH, "new.csv").exit_code == 0
        assert ("drifted from the training data: 1 of 2. 'b' is above" in caplog.text) == bool(
            shift
        )
