"""Saving and resuming fits and trials."""

import hashlib
import json
import math
from itertools import count

import numpy as np
import pytest
import safetensors.numpy

from dbnpipe.training.checkpoints import CheckpointManager, Interrupted, get_cached_trial
from tests.support.centroid_objective import fit_centroid

# 18 training rows give 5 steps per epoch.
SETTINGS = {"n_iter": 3, "batch_size": 4, "optimizer": "adamw", "schedule": "linear", "patience": 9}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def create_stopping_manager(path, step_count):
    """Return a manager that requests a stop after `step_count` steps."""
    step_numbers = count(1)

    def report_progress(fraction, status):
        if next(step_numbers) == step_count:
            manager.request_stop()

    manager = CheckpointManager(path, 0, report_progress)
    return manager


def interrupt_fit(manager):
    with pytest.raises(Interrupted):
        fit_centroid(range(20), checkpoints=manager, **SETTINGS)


def read_tensors(path):
    return safetensors.numpy.load(path.read_bytes()[32:])


@pytest.mark.parametrize("step_count", [1, 5, 7, 15])
def test_resumed_fit_is_bitwise_identical(path, step_count):
    expected, expected_history = fit_centroid(range(20), **SETTINGS)
    interrupt_fit(create_stopping_manager(path, step_count))
    manager = CheckpointManager(path, math.inf)
    resumed, history = fit_centroid(range(20), checkpoints=manager, **SETTINGS)
    assert resumed.batches == expected.batches[step_count:]
    assert resumed.point == expected.point
    assert json.dumps(history) == json.dumps(expected_history)  # also compares int with float
    assert not manager.is_training


def test_checkpoint_has_format_1_keys(path):
    interrupt_fit(create_stopping_manager(path, 2))
    tensors = read_tensors(path)
    metadata = json.loads(tensors.pop("json").tobytes())
    assert isinstance(metadata["facts"].pop("shuffle"), int)
    assert metadata == {
        "format": 1,
        "results": [],
        "facts": {
            "history": [],
            "best_scores": [math.inf],
            "waited": 0,
            "draws": 3,
            "steps": 2,
            "moments": [2],
        },
    }
    assert sorted(tensors) == ["0", "1", "2"]
    assert list(path.parent.iterdir()) == [path]


def test_damaged_checkpoint_is_ignored_with_warning(path, caplog):
    interrupt_fit(create_stopping_manager(path, 1))
    path.write_bytes(path.read_bytes()[:-1])
    assert CheckpointManager(path, 1).pop_snapshot() is None
    assert "damaged" in caplog.text


def test_checkpoint_of_unknown_format_is_ignored(path):
    metadata = json.dumps({"format": 2}).encode()
    content = safetensors.numpy.save({"json": np.frombuffer(metadata, np.uint8)})
    path.write_bytes(hashlib.sha256(content).digest() + content)
    assert CheckpointManager(path, 1).pop_snapshot() is None


def test_finished_trials_are_not_recomputed(path):
    def run_outer_trial():
        return get_cached_trial(manager, lambda: 1.0) + get_cached_trial(manager, lambda: 2.0)

    manager = create_stopping_manager(path, 1)
    assert get_cached_trial(manager, run_outer_trial) == 3
    assert get_cached_trial(manager, lambda: 4.0) == 4
    interrupt_fit(manager)

    resumed_manager = CheckpointManager(path, 1)
    assert [get_cached_trial(resumed_manager, lambda: -1.0) for _ in range(3)] == [3, 4, -1]
