"""The `device` setting, as far as it can be tested without the extra `cuda`."""

import subprocess
import sys

import numpy as np
import pytest

import dbnpipe
from dbnpipe.errors import InputError
from dbnpipe.recipes import Recipe

ROWS = np.random.default_rng(0).random((20, 4))
LABELS = np.arange(20) % 2


def test_cpu_models_import_no_gpu_library():
    program = (
        "import sys, dbnpipe, dbnpipe.kernels, dbnpipe.tasks.cli;"
        "dbnpipe.RBM(2, n_iter=1).fit([[0, 1], [1, 0]]).sample(); dbnpipe.kernels.sigmoid([0]);"
        "print({'torch', 'triton'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    message = r"needs the package torch; .* pip install '.\[cuda\]'"
    with pytest.raises(InputError, match=message):
        dbnpipe.RBM(device="cuda").fit(ROWS)
    monkeypatch.delitem(sys.modules, "torch")  # SciPy inspects any module of this name
    dbnpipe.RBM(2, n_iter=1).fit(ROWS).save(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=message):
        dbnpipe.load(tmp_path, device="cuda")


@pytest.mark.parametrize(
    ("estimator", "feature"),
    [
        (dbnpipe.RBM(method="exact"), "method='exact'"),
        (dbnpipe.DBN(method="pseudo"), "method='pseudo'"),
        (dbnpipe.DBNClassifier(optimizer="cg"), "optimizer='cg'"),
        (dbnpipe.EnergyModel(), "EnergyModel"),
        (dbnpipe.ContrastiveEncoder(), "ContrastiveEncoder"),
        (dbnpipe.SpikingRBM(), "SpikingRBM"),
    ],
)
def test_cpu_only_feature_is_refused_by_name(estimator, feature):
    with pytest.raises(InputError, match=f"^{feature} is not supported with device='cuda'"):
        estimator.set_params(device="cuda").fit(ROWS, LABELS)


def test_cpu_only_model_refuses_inference_on_a_gpu():
    model = dbnpipe.EnergyModel(n_iter=1).fit(ROWS).set_params(device="cuda")
    for call in (model.sample, lambda: model.score_samples(ROWS)):
        with pytest.raises(InputError, match="EnergyModel is not supported"):
            call()


def test_unknown_device_is_rejected():
    with pytest.raises(InputError, match="unknown device 'gpu'; choose from cpu, cuda"):
        dbnpipe.RBM(device="gpu").fit(ROWS)
    with pytest.raises(InputError, match="unknown device 'tpu'"):
        Recipe.load("default", ["device=tpu"])


def test_recipe_is_refused_before_any_stage_runs():
    with pytest.raises(InputError, match=r"classifier\.optimizer='cg' is not supported"):
        Recipe.load("tutorial-logreg-cg", ["device=cuda"])


def test_only_a_gpu_changes_the_recipe():
    default = Recipe.load("default")
    assert Recipe.load("default", ["device=cpu"]) == default
    assert Recipe.load(Recipe.load("default", ["device=cuda"]), ["seed=0"]).device == "cuda"
    assert "device" not in default.to_dict()
