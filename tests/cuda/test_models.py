"""Short fits and inference with device="cuda", against the CPU back end with the same seed."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

import dbnpipe
from dbnpipe.backend import CPU
from dbnpipe.backend.devices import get_backend, transfer_model
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.annealing import run_forward_ais
from dbnpipe.serialization.codec import encode_value

pytestmark = pytest.mark.usefixtures("full_precision")

ROW_COUNT = 10
# The first epoch runs directly, the second is captured, and the third is replayed.
TRAINING = {"n_iter": 3, "batch_size": 6, "random_state": 0}
# AdamW would turn the rounding error of a gradient that is exactly zero into a whole step.
SGD = {"optimizer": "sgd", "learning_rate": 0.1}
PRETRAINING = {"n_iter": 1, "batch_size": 10, **SGD}
GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.random((ROW_COUNT, 16), np.float32).round(1)
BINARY = IMAGES.round()
REAL = GENERATOR.standard_normal((ROW_COUNT, 5))
LABELS = np.arange(ROW_COUNT) % 3
TABLE = pd.DataFrame(
    {
        "amount": np.where(LABELS == 1, np.nan, REAL[:, 0]),
        "color": np.array(["red", "green", "blue"])[LABELS[::-1]],
        "is_member": REAL[:, 1] > 0,
    }
)

RBM = partial(dbnpipe.RBM, 4, centering=False, optimizer="sgd")
Classifier = partial(dbnpipe.DBNClassifier, (5,), init="random", **SGD)
FITS = {
    "rbm-pcd": (RBM(k=3, n_chains=32, optimizer="adamw"), BINARY),
    "rbm-cd-centered": (RBM(method="cd", centering=True, binarize=True, sparsity=0.1), IMAGES),
    "rbm-cd-means": (RBM(method="cd", reconstruct="means", k=2, hidden="gaussian"), IMAGES),
    "rbm-fpcd-spin": (RBM(method="fpcd", visible="spin", hidden="spin"), 2 * BINARY - 1),
    "rbm-tempering": (RBM(method="tempering", n_temperatures=3, n_chains=1), BINARY),
    "rbm-gaussian-rectified": (RBM(hidden="rectified", optimizer="momentum"), REAL),
    "rbm-categorical-dropout": (RBM(hidden="categorical", levels=2, dropout=0.3), BINARY),
    "rbm-table-with-missing": (RBM(labels=True, batch_size=10), TABLE),
    "rbm-sparse": (RBM(patience=1, validation_fraction=0.2), sparse.csr_array(BINARY)),
    "convolutional-rbm": (dbnpipe.ConvolutionalRBM(2, filter_size=3, pool=2), IMAGES),
    "dbn": (dbnpipe.DBN((4, 3), top="gaussian"), IMAGES),
    "dbm": (dbnpipe.DBM((4, 3), k=1, mean_field=2, pretrain=PRETRAINING, **SGD), BINARY),
    "shape-bm": (dbnpipe.ShapeBM((4, 2), k=1, mean_field=1, init="random", **SGD), BINARY),
    "lateral": (dbnpipe.BoltzmannMachine((2,), k=1, mean_field=1, n_chains=1), BINARY[:2, :3]),
    "autoencoder": (dbnpipe.Autoencoder(4, noise=0.3, contraction=0.1, sparsity=0.2), IMAGES),
    "autoencoder-untied": (
        dbnpipe.Autoencoder(4, noise=0.3, corruption="salt_and_pepper", tied=False),
        IMAGES,
    ),
    "deep-autoencoder": (
        dbnpipe.DeepAutoencoder((4, 2), init="stack", pretrain=PRETRAINING, **SGD),
        IMAGES,
    ),
    "mlp-dropout": (Classifier(dropout=0.2, input_dropout=0.1, max_norm=1.0, warmup=0.4), REAL),
    "mlp-adversarial": (Classifier(adversarial=0.5, n_labels=6), REAL),
    "mlp-batch-norm": (Classifier(batch_norm=True, noise=0.2, dropout=0.2, adversarial=0.5), REAL),
    "mlp-regressor": (dbnpipe.DBNRegressor((5,), pretrain=PRETRAINING, l1_decay=0.01), REAL),
    "embedding-ensemble": (Classifier(embedding=2, ensemble_size=2), TABLE),
    "lenet-distorted": (Classifier(filters=(2,), filter_size=3, pool=2, distortion=0.5), IMAGES),
    "mlp-from-dbm": (
        Classifier(init="dbm", dbm={"n_iter": 0, "mean_field": 1}, pretrain=PRETRAINING),
        BINARY,
    ),
}


def collect_tensors(model):
    tensors = {}
    encode_value(model, "model", tensors)
    return tensors


@pytest.mark.parametrize("name", FITS)
def test_fit_matches_the_cpu(name):
    estimator, rows = FITS[name]
    if getattr(estimator, "n_chains", None) == "auto":  # the interpreter is slow on 256 chains
        estimator = clone(estimator).set_params(n_chains=None)
    settings = TRAINING | ({"batch_size": 10} if rows is TABLE else {})
    labels = LABELS[: rows.shape[0]]
    expected = clone(estimator).set_params(**settings).fit(rows, labels)
    actual = clone(estimator).set_params(**settings, device="cuda").fit(rows, labels)

    actual_tensors = collect_tensors(actual)
    expected_tensors = collect_tensors(expected)
    assert actual_tensors.keys() == expected_tensors.keys()
    for path, values in expected_tensors.items():
        assert_allclose(actual_tensors[path], values, rtol=2e-4, atol=2e-4, err_msg=path)
    histories = (getattr(model, "history_", []) for model in (actual, expected))
    for actual_metrics, expected_metrics in zip(*histories, strict=True):
        assert actual_metrics == pytest.approx(expected_metrics, rel=1e-3)
    method = next(filter(partial(hasattr, actual), ["transform", "predict_proba", "predict"]))
    assert_allclose(getattr(actual, method)(rows), getattr(expected, method)(rows), atol=5e-4)


def test_partial_fit_matches_the_cpu():
    models = [RBM(optimizer="adamw", random_state=0, device=name) for name in ("cpu", "cuda")]
    for model in models:
        model.partial_fit(BINARY).partial_fit(BINARY[:4])
    assert_allclose(models[1].components_, models[0].components_, atol=1e-5)


def compute_on_both(estimator, rows, compute):
    """Fit on the CPU, and return ``compute(model)`` on the GPU and on the CPU."""
    model = clone(estimator).set_params(**TRAINING).fit(rows, LABELS)
    counter = getattr(model, "rng_", None) and model.rng_.counter
    expected = compute(model)
    if counter:
        model.rng_.counter = counter  # `gibbs` advances it
    return compute(model.set_params(device="cuda")), expected


def mask_values(rows):
    return np.where(np.arange(rows.shape[1]) % 3 == 0, np.nan, rows[:2])


def estimate_log_z(model, rows, temperature_count):
    return model.log_partition(rows, method="ais", n_runs=2, n_temperatures=temperature_count)


def run_ais(model, temperature_count):
    """Run only forward AIS, as reverse AIS of a deep machine starts with 200 sweeps."""
    machine = transfer_model(model.machine_, CPU, get_backend(model.device))
    return run_forward_ais(machine, 2, temperature_count, CounterRNG(0))


DBM = dbnpipe.DBM((4, 3), pretrain=PRETRAINING)
CONVOLUTIONAL_DBN = dbnpipe.DBN((2, 3), layer={1: {"model": "convolutional", "filter_size": 3}})
INFERENCE = {
    "sample": (RBM(), IMAGES, lambda model: model.sample(3, n_sweeps=68, start="fresh")),
    "sample-chains": (RBM(), BINARY, lambda model: model.sample(3, n_sweeps=1)),
    "sample-start": (RBM(), REAL, lambda m: m.sample(start=REAL[:2], n_sweeps=2, temperature=0.8)),
    "sample-class": (RBM(labels=True), REAL, lambda model: model.sample(2, 1, n_sweeps=4)),
    "sample-dbn": (dbnpipe.DBN((4, 3), dropout=0.2), IMAGES, lambda m: m.sample(2, n_sweeps=4)),
    "sample-dbm": (DBM, BINARY, lambda model: model.sample(2, n_sweeps=8)),
    "sample-pooled": (CONVOLUTIONAL_DBN, IMAGES, lambda model: model.sample(2, n_sweeps=2)),
    "gibbs": (RBM(), REAL, lambda model: model.gibbs(mask_values(REAL))),
    "complete": (
        RBM(variance="fixed"),
        REAL,
        lambda model: model.complete(mask_values(REAL), n_sweeps=34),
    ),
    "complete-draw": (
        DBM,
        BINARY,
        lambda m: m.complete(mask_values(BINARY), draw=True, n_sweeps=3),
    ),
    "free-energy": (RBM(), TABLE, lambda model: model.free_energy(TABLE[:2])),
    "free-energy-dbm": (DBM, BINARY, lambda model: model.free_energy(BINARY[:3])),
    "predict-proba": (RBM(labels=True), BINARY, lambda model: model.predict_proba(BINARY[:2])),
    "reconstruction-error": (RBM(), REAL, lambda model: model.reconstruction_error(REAL)),
    "ais": (RBM(), IMAGES, lambda model: estimate_log_z(model, IMAGES, 50)),
    "ais-gaussian-spin": (RBM(hidden="spin"), REAL, lambda m: estimate_log_z(m, REAL, 3)),
    "ais-dbm": (DBM, BINARY, lambda m: run_ais(m, 50)),
    "ais-mixed": (RBM(), TABLE.dropna(axis=1), lambda m: estimate_log_z(m, TABLE, 2)),
    "likelihood-dbn": (dbnpipe.DBN((4, 3)), IMAGES, lambda m: m.log_likelihood(IMAGES[:2])),
    "likelihood-pooled": (CONVOLUTIONAL_DBN, IMAGES, lambda m: m.log_likelihood(IMAGES[:1])),
    "reconstruct": (dbnpipe.Autoencoder(4), REAL, lambda model: model.reconstruct(REAL)),
    "decode": (dbnpipe.Autoencoder(5), REAL, lambda model: model.inverse_transform(REAL)),
    "anomaly-scores": (dbnpipe.Autoencoder(4), REAL, lambda model: model.score_samples(REAL)),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", INFERENCE)
def test_inference_matches_the_cpu(name):
    actual, expected = compute_on_both(*INFERENCE[name])
    assert type(actual) is type(expected)
    assert_allclose(actual, expected, atol=2e-4)
