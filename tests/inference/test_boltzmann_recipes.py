"""The recipes of deep and convolutional machines, and the commands that use their models."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dbnpipe.errors import InputError
from dbnpipe.recipes import Recipe
from tests.support.cli import SALES_PATH, get_computed_stages, invoke_cli, run_recipe


def format_overrides(overrides):
    return [f"--set={override}" for override in overrides]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pretrain=null", r"dbm.init is 'stack', which needs \[pretrain\]"),
        ("dbm=null", r"classifier.init is 'dbm', which needs \[dbm\]"),
        ("dbm.layers=[500]", "must be all of the pretrained"),
        ("dbm.links=[3]", "dbm.links names layer 3"),
    ],
)
def test_inconsistent_dbm_recipe_is_rejected_on_load(override, message):
    with pytest.raises(InputError, match=message):
        Recipe.load("dbm-mnist", [override])


def test_dbm_recipe_caches_stages_and_serves_every_command():
    overrides = ["pretrain.layers=[10, 6]", "pretrain.n_iter=2", "classifier.n_iter=5"]
    options = ["--label", "churned", *format_overrides(overrides)]
    run_recipe(SALES_PATH, *options, "--set=dbm.n_iter=1", recipe="dbm")
    run = run_recipe(SALES_PATH, *options, "--set=dbm.n_iter=2", recipe="dbm")
    assert get_computed_stages(run) == ["TrainDBM", "FinetuneClassifier", "Evaluate", "Report"]
    assert {"log_likelihood", "test_error"} <= run["metrics"].keys()
    for command in ("predict", "transform", "score", "complete"):
        assert invoke_cli(command, run["model"], SALES_PATH, "-o", f"{command}.csv").exit_code == 0
    assert len(invoke_cli("sample", run["model"], "-n", 3).stdout.splitlines()) == 4


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("shapebm", ["pretrain.layers=[8, 4]", "pretrain.n_iter=2", "dbm.n_iter=2"]),
        ("boltzmann", ["dbm.layers=[4]", "dbm.n_iter=2"]),
        ("crbm", ["pretrain.layers=[2]", "pretrain.n_iter=2"]),
    ],
)
def test_image_recipe_reports_and_samples_binary_masks(rng, recipe, overrides):
    Path("masks").mkdir()
    for index, (top, left) in enumerate(rng.integers(1, 4, (40, 2))):
        mask = np.pad(np.full((3, 4), 255, np.uint8), [(top, 4 - top), (left, 4 - left)])
        Image.fromarray(mask).save(f"masks/{index}.png")
    run = run_recipe("masks", *format_overrides(overrides), recipe=recipe)
    page = Path(run["report"]).read_text(encoding="utf-8")
    for title in ("Samples", "Completions", "Filters"):
        assert f'alt="{title}' in page
    assert invoke_cli("sample", run["model"], "-n", 4, "-o", "samples.png").exit_code == 0
