"""Replayed steps, checkpoints, streaming, and the limits of device memory."""

from itertools import count

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import dbnpipe
from dbnpipe.boltzmann.units import Bernoulli
from dbnpipe.errors import InputError
from dbnpipe.training import steps
from dbnpipe.training.checkpoints import CheckpointManager, Interrupted
from dbnpipe.training.context import FitContext
from tests.cuda.conftest import requires_gpu

ROWS = np.random.default_rng(0).random((14, 8), np.float32)


@pytest.fixture
def short_recordings(monkeypatch):
    """Record two steps at a time, so that an epoch of `ROWS` has three chunks and a short one."""
    monkeypatch.setattr(steps, "MAX_SWEEPS_PER_DEVICE_CHUNK", 2)


def fit_rbm(**arguments):
    settings = {"n_iter": 2, "batch_size": 2, "optimizer": "adamw", "centering": False}
    return dbnpipe.RBM(3, **settings, n_chains=None, random_state=0, device="cuda").fit(
        ROWS, **arguments
    )


def assert_models_equal(actual, expected):
    assert_array_equal(actual.components_, expected.components_)
    assert_array_equal(actual.h_samples_, expected.h_samples_)
    assert actual.history_ == expected.history_


@pytest.mark.usefixtures("short_recordings")
def test_replayed_and_streamed_steps_equal_direct_steps_bitwise(cuda, monkeypatch):
    replayed = fit_rbm()
    monkeypatch.setattr(cuda, "get_free_bytes", lambda: ROWS.nbytes)
    monkeypatch.setattr(cuda, "gather_rows", None)  # only resident rows are gathered there
    assert_models_equal(fit_rbm(), replayed)
    monkeypatch.setattr("dbnpipe.backend.cuda.loop.get_active_recording", lambda: True)
    assert_models_equal(fit_rbm(), replayed)


@pytest.mark.usefixtures("short_recordings")
@pytest.mark.parametrize("error", [Interrupted, MemoryError])
def test_fit_resumes_bitwise_after_a_stop_or_running_out_of_memory(tmp_path, error):
    chunk_numbers = count(1)

    def fail_in_second_epoch(fraction, status):
        if next(chunk_numbers) == 6:
            if error is MemoryError:
                raise torch.OutOfMemoryError("CUDA out of memory")
            manager.request_stop()

    manager = CheckpointManager(tmp_path / "checkpoint", 0, fail_in_second_epoch)
    with pytest.raises(error):
        fit_rbm(context=FitContext(manager))
    fractions = []
    resumed_manager = CheckpointManager(manager.path, 0, lambda value, _: fractions.append(value))
    assert_models_equal(fit_rbm(context=FitContext(resumed_manager)), fit_rbm())
    assert min(fractions) > 0.5


def test_saved_model_opens_on_either_device(tmp_path):
    model = dbnpipe.DBN((3, 2), n_iter=1, device="cuda").fit(ROWS)
    model.save(tmp_path)
    assert "cuda" not in (tmp_path / "model.json").read_text()
    assert_array_equal(dbnpipe.load(tmp_path, device="cuda").transform(ROWS), model.transform(ROWS))
    on_cpu = dbnpipe.load(tmp_path)
    assert on_cpu.device == "cpu"
    assert_allclose(on_cpu.transform(ROWS), model.transform(ROWS), atol=1e-6)


def test_unit_type_of_an_extension_is_refused():
    class CustomUnits(Bernoulli):
        pass

    model = dbnpipe.RBM(3, n_iter=1).fit(ROWS).set_params(device="cuda")
    model.machine_.layers[1] = CustomUnits(model.intercept_hidden_)
    with pytest.raises(InputError, match="the extension CustomUnits is not supported"):
        model.transform(ROWS)


@requires_gpu
def test_too_many_chains_are_a_clear_error():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(MemoryError, match="the GPU is out of memory; reduce batch_size"):
            dbnpipe.RBM(1000, n_chains=200_000, device="cuda").fit(ROWS)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert np.isfinite(fit_rbm().components_).all()


@requires_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    "model",
    [dbnpipe.RBM(64, k=3, n_chains=64), dbnpipe.DBNClassifier((64,), init="random", dropout=0.2)],
)
def test_steps_never_synchronize(model, monkeypatch):
    run_steps = steps.StepRunner.__call__

    def run_checked_steps(self, order):
        try:
            for _ in run_steps(self, order):  # the first chunk uploads the row order
                torch.cuda.set_sync_debug_mode("error")
                yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(steps.StepRunner, "__call__", run_checked_steps)
    model.set_params(n_iter=3, batch_size=10, device="cuda").fit(*load_digits(return_X_y=True))
    assert len(model.history_) == 3


@requires_gpu
@pytest.mark.parametrize(
    ("model", "metric"),
    [
        (dbnpipe.RBM(100, k=5, batch_size=100, n_iter=30), "reconstruction_error"),
        (dbnpipe.DBNClassifier((100, 50), init="random", batch_size=100, n_iter=3), "loss"),
    ],
)
def test_reduced_precision_learns_as_well_as_the_cpu(model, metric):
    x, y = load_digits(return_X_y=True)
    expected = model.set_params(random_state=0, device="cpu").fit(x, y).history_[-1][metric]
    model.set_params(device="cuda").fit(x, y)
    assert model.history_[-1][metric] == pytest.approx(expected, rel=0.05)
    repeated_history = model.history_
    assert model.fit(x, y).history_ == repeated_history


@requires_gpu
@pytest.mark.parametrize("batch_size", [10, 100, 500])
@pytest.mark.parametrize(
    "model",
    [
        dbnpipe.RBM(1000, centering=False, n_chains=None),
        dbnpipe.RBM(500, k=4, optimizer="adamw"),
        dbnpipe.DBNClassifier((1000, 500, 1000), init="random", dropout=0.2),
    ],
)
def test_overlapping_kernels_equal_serial_kernels_bitwise(model, batch_size, rng, monkeypatch):
    x = rng.random((70 * batch_size, 784), np.float32).round()
    model.set_params(n_iter=3, batch_size=batch_size, random_state=0, device="cuda")
    expected = model.fit(x, x[:, 0]).history_
    monkeypatch.setattr("dbnpipe.backend.cuda.launch.get_active_tracker", lambda: None)
    assert model.fit(x, x[:, 0]).history_ == expected
