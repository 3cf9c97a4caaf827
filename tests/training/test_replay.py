"""A replayed fit equals one whose every step runs from Python, bit for bit."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dbnpipe
from dbnpipe.backend import CPU, cpu_loop
from dbnpipe.training import steps

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.random((70, 36), np.float32) ** 3
NORMALS = GENERATOR.normal(size=(70, 5)).astype(np.float32)
LABELS = GENERATOR.integers(3, size=70)
TABLE = pd.DataFrame(NORMALS).add_prefix("x").assign(kind=np.array(list("abc"))[LABELS])
COUNTS = GENERATOR.poisson(1, (70, 12)).astype(np.float32)


CASES = {
    "pool": ("RBM", IMAGES, {}),
    "cd": ("RBM", IMAGES, {"method": "cd", "k": 4, "optimizer": "adamw", "l1_decay": 1e-3}),
    "incremental": ("RBM", IMAGES, {"k": 5, "n_chains": 40, "optimizer": "momentum"}),
    "fpcd": ("RBM", IMAGES, {"method": "fpcd"}),
    "tempering": ("RBM", IMAGES, {"method": "tempering", "n_temperatures": 3}),
    "regularized": ("RBM", IMAGES, {"dropout": 0.2, "sparsity": 0.1, "binarize": True}),
    "gaussian": ("RBM", NORMALS, {"visible": "gaussian", "hidden": "rectified"}),
    "drelu": ("RBM", IMAGES, {"hidden": "drelu"}),
    "counts": ("RBM", COUNTS, {"visible": "replicated_softmax"}),
    "table": ("RBM", TABLE, {"pseudocount": 0.1}),
    "convolutional": ("ConvolutionalRBM", IMAGES, {"filter_size": 3}),
    "dbm": ("DBM", IMAGES, {"layers": (8, 6)}),
    "lateral": ("BoltzmannMachine", IMAGES, {}),
    "tiled": ("ShapeBM", IMAGES, {"layers": (8, 6), "overlap": 2}),
    "classifier": ("DBNClassifier", IMAGES, {"layers": (8,), "dropout": 0.2, "max_norm": 1.0}),
    "lenet": (
        "DBNClassifier",
        IMAGES,
        {"layers": (8,), "filters": (3,), "filter_size": 3, "init": "random"},
    ),
    "distorted": ("DBNClassifier", IMAGES, {"layers": (8,), "distortion": 1.0}),
    "few labels": ("DBNClassifier", IMAGES, {"layers": (8,), "adversarial": 1.0, "n_labels": 9}),
    "adversarial": ("DBNClassifier", IMAGES, {"layers": (8,), "adversarial": 1.0}),
    "ensemble": ("DBNClassifier", TABLE, {"class_weight": "balanced"}),
    "regressor": ("DBNRegressor", NORMALS, {"layers": (8,)}),
    "deep autoencoder": ("DeepAutoencoder", IMAGES, {"layers": (8, 3)}),
    "autoencoder": ("Autoencoder", IMAGES, {"noise": 0.2, "contraction": 0.1, "sparsity": 0.1}),
    "contrastive": ("ContrastiveEncoder", IMAGES, {"layers": (8,)}),
    "contrastive table": ("ContrastiveEncoder", NORMALS, {"layers": (8,)}),
    "spiking": ("SpikingRBM", IMAGES, {}),
    **{
        f"energy {method}": ("EnergyModel", NORMALS, {"method": method, "noise": 0.1})
        for method in ("cd", "pcd", "nce", "score", "denoising")
    },
    "nce without mixture": ("EnergyModel", NORMALS, {"n_components": None}),
    "hmc": ("EnergyModel", NORMALS, {"method": "pcd", "sampler": "hmc", "n_leaps": 3}),
    "experts": ("EnergyModel", NORMALS, {"method": "cd", "kind": "student"}),
}


def fit_and_collect(monkeypatch, case, min_recorded_iterations):
    """Fit a case, and return the final state of each objective and whether it was replayed."""
    name, rows, settings = CASES[case]
    runners = []

    class ObservedRunner(steps.StepRunner):
        def __init__(self, plan, state, *arguments):
            super().__init__(plan, state, *arguments)
            runners.append((self, state.objective))

    monkeypatch.setattr("dbnpipe.training.loop.StepRunner", ObservedRunner)
    monkeypatch.setattr(cpu_loop, "MIN_RECORDED_ITERATIONS", min_recorded_iterations)
    model = getattr(dbnpipe, name)(batch_size=16, n_iter=5, random_state=0, **settings)
    model.fit(rows, LABELS if name in ("DBNClassifier", "DBNRegressor", "SpikingRBM") else None)
    arrays = [
        CPU.copy_to_host(array)
        for _, objective in runners
        for array in (*objective.parameters, *objective.persistent_arrays)
    ]
    last_runner, _ = runners[-1]
    return arrays, last_runner.full_batch_loop.recording is not None


@pytest.mark.parametrize("case", CASES)
def test_replayed_fit_equals_direct_fit(monkeypatch, case):
    expected_arrays, _ = fit_and_collect(monkeypatch, case, math.inf)
    actual_arrays, is_replayed = fit_and_collect(monkeypatch, case, 0)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert_array_equal(actual, expected)
    assert is_replayed
