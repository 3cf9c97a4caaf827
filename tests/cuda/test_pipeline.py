"""Recipes, commands and Luigi workers with device="cuda"."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from dbnpipe.tasks import Evaluate, gpus
from numpy.testing import assert_allclose

from tests.support.cli import invoke_cli, run_inference

DEVICES = ("cpu", "cuda")
RECIPE = """
[pretrain]
layers = [3]
method = "pcd"
n_iter = 1
batch_size = 30
[autoencoder]
n_iter = 1
batch_size = 30
[classifier]
n_iter = 1
batch_size = 30
"""


@pytest.fixture(autouse=True)
def _enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DBNPIPE_STORE", "store")
    Path("tiny.toml").write_text(RECIPE)
    rng = np.random.default_rng(0)
    lines = [f"{a:.2f},{b:.2f},{'yes' if a > b else 'no'}" for a, b in rng.random((40, 2))]
    Path("rows.csv").write_text("\n".join(["a,b,answer", *lines]))


def test_forked_workers_train_on_the_device():
    program = "import multiprocessing as m, luigi; m.set_start_method('fork'); luigi.run()"
    arguments = "--module dbnpipe.tasks Evaluate --recipe tiny.toml --dataset rows.csv"
    arguments += " --label answer --device cuda --workers 2 --local-scheduler"
    subprocess.run([sys.executable, "-c", program, *arguments.split()], check=True)

    evaluate = partial(Evaluate, recipe="tiny.toml", dataset="rows.csv", label="answer")
    cached_stages = [stage.title for stage in evaluate().lineage if stage.output().exists()]
    assert cached_stages == ["Download", "Preprocess"]  # the CPU shares no trained stage
    evaluation = evaluate(set=["device=cuda"])
    assert evaluation.complete()

    model = evaluation.product("model")
    for command in ("predict", "transform", "score"):
        outputs = (run_inference(command, model, "rows.csv", "--device", name) for name in DEVICES)
        assert_allclose(*(table.select_dtypes("number") for table in outputs), atol=1e-5)
    result = invoke_cli("sample", model, "-n", 2, "--sweeps", 3, "--device", "cuda")
    assert len(result.stdout.splitlines()) == 3


def test_concurrent_stages_share_out_the_gpus(monkeypatch):
    selected = []
    monkeypatch.setattr(gpus, "count_gpus", lambda: 2)
    monkeypatch.setattr(gpus, "select_gpu", selected.append)
    store = Path("store")
    with gpus.claim_gpu(store):
        with gpus.claim_gpu(store), gpus.claim_gpu(store):
            pass
        with gpus.claim_gpu(store):
            pass
    assert selected == [0, 1, 0, 1]


def test_missing_gpu_is_one_line():
    process = subprocess.run(
        [
            *(sys.executable, "-c", "from dbnpipe.tasks.cli import main; main()"),
            *("run", "tiny.toml", "--dataset", "rows.csv", "--device", "cuda"),
        ],
        env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 1
    assert "needs an NVIDIA GPU" in process.stderr
    assert "Traceback" not in process.stderr
