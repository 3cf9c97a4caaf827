"""The retraining policy, without Luigi. tests/tasks/test_retraining.py covers real models."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from dbnpipe.recipes import Recipe
from dbnpipe.retraining import promotion, warm_starts
from dbnpipe.retraining.model_checks import is_within_tolerance
from dbnpipe.retraining.options import GateOptions
from dbnpipe.store.model_registry import (
    Checks,
    Comparison,
    History,
    HistoryEntry,
    ModelRegistry,
    TrainingStart,
)


@pytest.fixture
def history():
    entries = {
        "2027-01-01": HistoryEntry("published", "", "old", "key 1"),
        "2027-01-02": HistoryEntry("published", "", "latest", "key 2", checks=Checks()),
        "2027-01-03": HistoryEntry("refused", "", "worse", "key 3", started_from="2027-01-02"),
        "2027-01-04": HistoryEntry("rolled back", "", "faulty", "key 4"),
        "2027-01-05": HistoryEntry("refused", "", "derived", "key 5", started_from="2027-01-04"),
        "2027-01-06": HistoryEntry("refused", "", "untrained"),
    }
    return History(latest="2027-01-02", entries=entries)


def hash_recipe(*overrides):
    settings = Recipe.load("default", overrides).to_dict()
    return warm_starts.hash_architecture(settings, ["pretrained", "autoencoder", "classifier"])


def create_gate(input_hash, date="2027-01-07", root=Path()):
    return promotion.Gate(ModelRegistry(root, "sales"), date, input_hash, GateOptions())


@pytest.mark.parametrize(
    ("input_hash", "outcome"), [("latest", "unchanged"), ("faulty", "refused")]
)
def test_training_is_skipped_for_latest_or_rolled_back_inputs(history, input_hash, outcome):
    assert create_gate(input_hash).find_skip_entry(history).outcome == outcome


@pytest.mark.parametrize("input_hash", ["new", "old", "worse"])
def test_training_is_required_for_other_inputs(history, input_hash):
    assert create_gate(input_hash).find_skip_entry(history) is None


@pytest.mark.parametrize(("input_hash", "version"), [("old", ""), ("worse", "2027-01-02")])
def test_repeated_inputs_reuse_previous_start(history, input_hash, version):
    assert warm_starts.find_previous_start(history, input_hash).version == version


@pytest.mark.parametrize("input_hash", ["new", "untrained", "derived"])
def test_start_is_not_reused_without_valid_model(history, input_hash):
    assert warm_starts.find_previous_start(history, input_hash) is None


def test_date_before_latest_version_is_refused_without_training(history):
    entry = create_gate("new", "2026-12-31").find_skip_entry(history)
    assert (entry.outcome, "a later date" in entry.reason) == ("refused", True)


def test_warm_start_from_rolled_back_version_is_refused(history):
    candidate = SimpleNamespace(start=TrainingStart("2027-01-04"))
    entry = create_gate("new").decide_candidate(history, candidate)
    assert (entry.outcome, "rolled back" in entry.reason) == ("refused", True)


@pytest.mark.parametrize(
    ("metric", "candidate_loss", "standard_error", "expected"),
    [
        ("error", 0.8, 0, True),  # 0.7 + 0.1 rounds to less than 0.8
        ("error", 0.801, 0, False),
        ("rmse", 0.77, 0, True),
        ("rmse", 0.771, 0, False),
        ("rmse", 0.79, 0.01, True),
        ("rmse", 0.8, 0.01, False),
        ("log_loss", float("nan"), 0, False),
    ],
)
def test_margin_is_tolerance_plus_sampling_error(metric, candidate_loss, standard_error, expected):
    comparison = Comparison(metric, candidate_loss, 0.7, standard_error, row_count=100)
    assert is_within_tolerance(comparison, 0.1) is expected


@pytest.mark.parametrize("override", ["seed=1", "classifier.dropout=0.3", "autoencoder.n_iter=2"])
def test_architecture_hash_ignores_training_settings(override):
    assert hash_recipe(override) == hash_recipe()


@pytest.mark.parametrize(
    "override", ["classifier.init=random", "pretrain.n_iter=2", "preprocess.whiten=zca"]
)
def test_architecture_hash_covers_other_settings(override):
    assert hash_recipe(override) != hash_recipe()


def test_history_has_format_1_keys(tmp_path):
    gate = create_gate("new", "2027-01-01", tmp_path)
    with gate.registry.open_transaction() as history:
        gate.record_entry(history, gate.create_refusal("it is empty"))
    content = json.loads((tmp_path / "published/sales/history.json").read_text())
    assert list(content) == ["format", "dataset", "latest", "dates"]
    assert list(content["dates"]["2027-01-01"]) == [
        "outcome",
        "reason",
        "inputs",
        "key",
        "form",
        "started_from",
        "started_from_key",
        "metrics",
        "checks",
    ]
