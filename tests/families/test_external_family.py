"""A module outside the package adds an estimator, a recipe section, a task, a metric and a figure.

Registration is global, so the pipeline runs in a subprocess.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

SCRIPT = """
import sys

import tests.support.centroid_family
from dbnpipe.tasks.cli import main

for line in sys.stdin:
    main(line.split(), standalone_mode=False)
"""
RECIPE = """
[centroid]
n_iter = 20
schedule = "linear"
"""
COMMANDS = [
    "run centroid.toml --dataset digits --set centroid.radius=2 --json",
    "sweep centroid.toml --dataset digits --vary centroid.radius=2,4 --json",
    "run centroid.toml --dataset digits --set centroid.radius=2 --set classifier.init=centroid"
    " --set classifier.frozen=true --set classifier.n_iter=10 --json",
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The JSON output of each of `COMMANDS`."""
    directory = tmp_path_factory.mktemp("family")
    (directory / "centroid.toml").write_text(RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        patch.setenv("DBNPIPE_STORE", str(directory / "store"))
        process = subprocess.run(
            [sys.executable, "-c", SCRIPT],
            input="\n".join(COMMANDS),
            capture_output=True,
            text=True,
            cwd=directory,
        )
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def test_section_is_trained_by_its_own_task(results):
    stage_names = [stage["name"] for stage in results[0]["stages"]]
    assert stage_names == ["Download", "Preprocess", "TrainCentroid", "Evaluate", "Report"]


def test_saved_model_and_metric_match_numpy(results):
    pixels = load_digits().data / 16
    (weights_path,) = Path(results[0]["model"]).glob("*.safetensors")
    centroid = load_file(weights_path)["model.centroid_"]
    np.testing.assert_allclose(centroid, pixels.mean(axis=0), atol=0.03)
    expected_distance = np.linalg.norm(pixels - pixels.mean(axis=0), axis=1).mean() / 2
    assert results[0]["metrics"]["distance"] == pytest.approx(expected_distance, rel=0.03)


def test_report_shows_headline_and_section(results):
    page = Path(results[0]["report"]).read_text()
    assert f"<b>{results[0]['metrics']['distance']:.3g}</b>mean test distance" in page
    assert 'alt="Centroid"' in page


def test_sweep_ranks_by_selection_metric(results):
    best, worst = results[1]["ranking"]
    assert best["centroid.radius"] == "4"
    assert worst["validation_distance"] == pytest.approx(2 * best["validation_distance"])


def test_classifier_trains_on_frozen_features_of_cached_model(results):
    is_cached = {stage["name"]: stage["cached"] for stage in results[2]["stages"]}
    assert is_cached["TrainCentroid"]
    assert results[2]["metrics"]["test_error"] < 0.15
