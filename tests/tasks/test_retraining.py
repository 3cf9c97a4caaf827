"""`dbnpipe retrain`, `history` and `rollback`, and the task `Retrain`."""

import json
import re
import shutil
import subprocess
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dbnpipe.tasks import Preprocess, Retrain
from numpy.testing import assert_array_equal
from sklearn.metrics import log_loss

import dbnpipe
from dbnpipe.store.model_registry import ModelRegistry
from tests.support.cli import (
    LUIGI_COMMAND,
    PROGRAM_DIRECTORY,
    REPOSITORY_ROOT,
    SALES_PATH,
    STORE_PATH,
    invoke_cli,
    run_inference,
    run_program,
)
from tests.support.sales_pipeline import (
    LATEST_PATH,
    SALES_ARGUMENTS,
    SALES_PARAMETERS,
    list_artifacts,
    run_retrain,
)

pytestmark = pytest.mark.usefixtures("sales", "skip_figures")

NO_FINETUNING = "--set=classifier.n_iter=0"
ACCEPT_ANY_ERROR = "--tolerance=1"
CRON_SCHEDULE = "30 4 * * * "


def get_latest_day():
    return date.fromisoformat(LATEST_PATH.resolve().name).day


def test_unchanged_inputs_skip_training():
    assert run_retrain(day=1)["outcome"] == "published"
    artifacts = list_artifacts()
    assert run_retrain(day=2)["outcome"] == "unchanged"
    assert list_artifacts() == artifacts
    assert get_latest_day() == 1


def test_new_data_is_published_unless_later_date_exists(sales):
    run_retrain(day=1, table=sales[:400])
    assert run_retrain("--tolerance=0.1", day=4, table=sales)["outcome"] == "published"
    assert "a later date" in run_retrain(ACCEPT_ANY_ERROR, day=3, table=sales[:450])["reason"]
    assert get_latest_day() == 4


def test_worse_model_is_refused_once_per_date(sales):
    run_retrain(day=1)
    validation_rows = sales.iloc[Preprocess(**SALES_PARAMETERS).load_indices("validation")]
    probabilities = dbnpipe.load(LATEST_PATH).predict_proba(validation_rows)
    published_error = log_loss(validation_rows.churned, probabilities)
    entry = run_retrain(NO_FINETUNING, day=2)
    assert entry["outcome"] == "refused"
    assert f"against {published_error:.4g} for" in entry["reason"]
    assert get_latest_day() == 1
    assert run_retrain(day=2) == entry


def test_refused_model_is_published_from_cache_under_higher_tolerance():
    run_retrain(day=1)
    assert run_retrain(NO_FINETUNING, day=2)["outcome"] == "refused"
    artifacts = list_artifacts()
    assert run_retrain(NO_FINETUNING, ACCEPT_ANY_ERROR, day=3)["outcome"] == "published"
    assert list_artifacts() == artifacts


def test_rollback_restores_previous_model_and_blocks_republishing(sales):
    run_retrain(day=1)
    expected_predictions = dbnpipe.load(LATEST_PATH).predict(sales)
    run_retrain(NO_FINETUNING, ACCEPT_ANY_ERROR, day=2)
    assert invoke_cli("rollback").exit_code == 0
    assert "rolled back" in run_retrain(NO_FINETUNING, ACCEPT_ANY_ERROR, day=3)["reason"]
    assert get_latest_day() == 1
    predictions = run_inference("predict", LATEST_PATH, SALES_PATH).prediction
    assert_array_equal(predictions, expected_predictions)
    history_table = invoke_cli("history").stdout
    assert re.search(r"(?m)^\*  2027-01-01  published ", history_table)
    assert re.search(r"(?m)^   2027-01-02  rolled back ", history_table)


def test_rollback_accepts_only_published_versions():
    run_retrain(day=1)
    run_retrain(NO_FINETUNING, day=2)
    run_retrain(NO_FINETUNING, ACCEPT_ANY_ERROR, day=3)
    assert "no version '2027-01-02'" in invoke_cli("rollback", "2027-01-02").stderr
    assert invoke_cli("rollback", "2027-01-01").exit_code == 0
    assert get_latest_day() == 1
    assert "no version before" in invoke_cli("rollback").stderr


def test_warm_start_without_epochs_reproduces_published_model(sales):
    first_entry = run_retrain(day=1, table=sales[:300])
    expected_probabilities = dbnpipe.load(LATEST_PATH).predict_proba(sales)
    pretrained_layers = list_artifacts("PretrainLayer")
    reordered = sales.iloc[::-1, ::-1].sort_values("region")  # changes the category codes
    entry = run_retrain("--warm", NO_FINETUNING, day=2, table=reordered)
    assert entry["started_from"] == "2027-01-01"
    assert entry["started_from_key"] == first_entry["key"]
    assert re.search(r"is (?P<error>\S+) against (?P=error) for", entry["reason"])
    assert get_latest_day() == 2
    assert list_artifacts("PretrainLayer") == pretrained_layers
    assert_array_equal(dbnpipe.load(LATEST_PATH).predict_proba(sales), expected_probabilities)


def test_warm_start_updates_weights_and_keeps_preprocessor(sales):
    run_retrain(day=1, table=sales[:300])
    old_model = dbnpipe.load(LATEST_PATH)
    entry = run_retrain("--warm", ACCEPT_ANY_ERROR, day=2, table=sales[1:])
    assert entry["started_from"] == "2027-01-01"
    new_model = dbnpipe.load(LATEST_PATH)
    assert_array_equal(new_model.preprocessor_.offset, old_model.preprocessor_.offset)
    assert (new_model.predict_proba(sales) != old_model.predict_proba(sales)).any()


@pytest.mark.parametrize(
    ("old_shops", "options"),
    [("abc", []), ("abc", ["--set=classifier.layers=[16]"]), (["yes", "no"], [])],
    ids=["embeddings", "one-hot", "boolean"],
)
def test_new_category_forces_one_cold_start(rng, old_shops, options):
    def create_table(shops, row_count):
        table = pd.DataFrame({"shop": rng.choice(list(shops), row_count)})
        table["x"] = rng.normal(size=row_count).round(3)
        return table.assign(y=table.x + 3 * (table.shop == "d") - 3 * (table.shop == "e"))

    Path("small.toml").write_text('[classifier]\ninit = "random"\nlayers = "auto"\nn_iter = 60\n')
    arguments = ["small.toml", "--dataset=sales.csv", "--label=y", "--warm", "--force", *options]
    table = create_table(old_shops, 300)
    run_retrain(day=1, table=table, arguments=arguments)
    table = pd.concat([table, create_table("de", 100)])
    entry = run_retrain(day=2, table=table, arguments=arguments)
    assert "cold start, because the column" in entry["reason"]
    predictions = dbnpipe.load(entry["model"]).predict(pd.DataFrame({"shop": ["d", "e"], "x": 0}))
    assert predictions == pytest.approx([3, -3], abs=1)
    entry = run_retrain(day=3, table=table[:0:-1], arguments=arguments)
    assert entry["started_from"] == "2027-01-02"


def test_incompatible_change_forces_cold_start(sales):
    run_retrain(day=1)
    without_age = sales.drop(columns="age")
    cases = [
        (without_age, [], "columns have changed"),
        (without_age.replace({"churned": {"yes": "gone"}}), [], "new classes"),
        (None, ["--set=preprocess.whiten=zca"], "recipe has changed"),
    ]
    for day, (table, options, expected_reason) in enumerate(cases, start=2):
        entry = run_retrain("--warm", "--force", *options, day=day, table=table)
        assert expected_reason in entry["reason"]
        assert entry["started_from"] == ""
        assert get_latest_day() == day


@pytest.mark.parametrize("has_identifier", [True, False])
def test_comparison_excludes_training_rows_of_published_model(sales, has_identifier):
    table = sales if has_identifier else sales.drop(columns="customer_id")
    run_retrain(day=1, table=table)
    train_indices = Preprocess(**SALES_PARAMETERS).load_indices("train")
    changed_table = table.assign(extra=np.arange(500) % 7)
    entry = run_retrain("--set=split.seed=1", "--force", day=2, table=changed_table)
    new_split = Preprocess(**SALES_PARAMETERS, set=["split.seed=1"])
    unseen_indices = np.setdiff1d(new_split.load_indices("validation"), train_indices)
    assert entry["checks"]["comparison"]["row_count"] == len(unseen_indices)


@pytest.mark.parametrize(
    ("label", "section"), [("", "autoencoder"), ("monthly_spend", "classifier")]
)
def test_autoencoders_and_regressors_are_compared(sales, label, section):
    arguments = [*SALES_ARGUMENTS, f"--label={label}", f"--set={section}.n_iter=60"]
    run_retrain(day=1, table=sales[:450], arguments=arguments)
    entry = run_retrain(f"--set={section}.n_iter=0", day=2, table=sales[::-1], arguments=arguments)
    assert entry["outcome"] == "refused"
    entry = run_retrain("--warm", "--tolerance=0.1", day=3, table=sales, arguments=arguments)
    assert entry["outcome"] == "published"


def test_other_dataset_path_requires_explicit_name():
    run_retrain(day=1)
    Path("other").mkdir()
    arguments = [*SALES_ARGUMENTS, "--dataset", shutil.copy(SALES_PATH, "other")]
    assert "pass another --name" in invoke_cli("retrain", *arguments).stderr
    assert run_retrain("--name=sales-churned", day=2, arguments=arguments)["outcome"] == "unchanged"


@pytest.mark.parametrize(
    ("dataset", "label", "expected_name"),
    [
        ("/srv/sales 2027.csv.gz", "", "sales-2027"),
        ("/srv/exports/{date:%Y.%m}.csv", "is_churned", "exports-is-churned"),
        ("/{date}.npy", "/srv/labels.npy", "model-labels"),
    ],
)
def test_default_series_name_comes_from_dataset_and_label(dataset, label, expected_name):
    assert (
        Retrain(date=date(2027, 1, 1), dataset=dataset, label=label).registry.name == expected_name
    )


def test_stale_latest_symlink_is_repaired(sales):
    run_retrain(day=1, table=sales[:400])
    run_retrain(ACCEPT_ANY_ERROR, day=2, table=sales)
    LATEST_PATH.unlink()
    LATEST_PATH.symlink_to("versions/2027-01-01")
    Path("sales.csv").unlink()  # the repair must not need the dataset
    assert run_retrain(day=2)["outcome"] == "published"
    assert get_latest_day() == 2


@pytest.mark.system
def test_missed_dates_are_backfilled_in_order(sales, caplog):
    today = date.today()
    days = [today - timedelta(days=offset) for offset in (4, 3, 2, 1)]
    for index, day in enumerate(days):
        sales[: 300 + 50 * index].to_csv(f"sales-{day:%Y%m%d}.csv", index=False)
    dataset = "sales-{date:%Y%m%d}.csv"
    parameters = json.dumps(SALES_PARAMETERS | {"dataset": dataset, "warm": True, "tolerance": 1})
    range_command = [*LUIGI_COMMAND, "RangeDaily", "--of", "Retrain", "--of-params", parameters]
    for stop_day in (days[1], days[3]):
        result = run_program(*range_command, f"--start={days[0]}", f"--stop={stop_day}")
        assert result.returncode == 0, result.stderr

    options = ["--dataset", dataset, "--warm", ACCEPT_ANY_ERROR, "--since", days[0]]
    result = invoke_cli("retrain", *SALES_ARGUMENTS, *options, "--date", today)
    assert result.exit_code == 1  # today's file does not exist
    assert f"{today:%Y%m%d}.csv" in caplog.text
    assert "Traceback" not in caplog.text
    entries = ModelRegistry.find_by_name(STORE_PATH, "").read_history().entries
    assert [entry.started_from for entry in entries.values()] == ["", *map(str, days[:3])]


@pytest.mark.system
def test_documented_crontab_line_publishes_model(tmp_path):
    page = (REPOSITORY_ROOT / "docs/retraining.md").read_text()
    line = next(line for line in page.splitlines() if line.startswith(CRON_SCHEDULE))
    command = line.removeprefix(CRON_SCHEDULE).replace("/srv", str(tmp_path))
    command = command.replace("/opt/dbnpipe/bin", str(PROGRAM_DIRECTORY))
    start_date = date.today()
    subprocess.run(
        ["/bin/sh", "-c", command],
        env={},
        cwd="/",
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    log = Path("retrain.log").read_text()
    assert any(f"{day} published" in log for day in (start_date, date.today()))
    assert "\x1b" not in log
    assert len(run_inference("predict", "store/published/sales-churned/latest", SALES_PATH)) == 500


def test_documented_systemd_units_escape_percent_and_avoid_summer_time(tmp_path):
    page = (REPOSITORY_ROOT / "docs/retraining.md").read_text()
    assert int(re.search(r"OnCalendar=\S+ (\d+):", page)[1]) >= 4
    command = re.search(r"ExecStart=(.*)", page)[1].replace("/srv", str(tmp_path))
    assert "%" not in command.replace("%%", "")  # systemd expands any other specifier
    shutil.copy(SALES_PATH, "sales-20270102.csv")
    _, *arguments = command.replace("%%", "%").split()
    result = invoke_cli(*arguments, "sales.toml", "--date=2027-01-02")
    assert result.stdout.startswith("2027-01-02 published")
