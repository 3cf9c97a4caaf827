"""`Stage`: serialization, workers, thread counts, the fit context and errors."""

import pickle
import re
import signal
from pathlib import Path

import luigi
import pytest
from dbnpipe.tasks import Download, PretrainLayer, Report
from threadpoolctl import threadpool_limits

from dbnpipe.backend.cpu import get_thread_count
from dbnpipe.store.locks import process_leases
from dbnpipe.training.context import FitContext
from tests.support.cli import LUIGI_COMMAND, get_computed_stages, run_program, run_recipe

DIGITS_OPTIONS = ["--recipe", "tiny.toml", "--dataset", "digits"]
DBNPIPE_RUN = ["dbnpipe", "run", "tiny.toml", "--dataset", "digits"]
LUIGI_REPORT = [*LUIGI_COMMAND, "Report", *DIGITS_OPTIONS]
# Each of two workers gets two threads, however many cores the machine has.
LUIGI_WITH_FOUR_CORES = """
import joblib
import luigi.cmdline

joblib.cpu_count = lambda: 4
luigi.cmdline.luigi_run()
"""
USER_MODULE = """
import multiprocessing
from dbnpipe import tasks

class VerbosePreprocess(tasks.Preprocess):
    def build(self, directory):
        super().build(directory)
        print(f"start_method={multiprocessing.get_start_method()} workers={self.workers}")
"""


def read_model_files(run):
    return {path.name: path.read_bytes() for path in Path(run["model"]).iterdir()}


def run_download(monkeypatch, callback):
    """Run `Download` with a `build` that calls `callback(stage, directory)`; return its result."""
    results = []

    def build(stage, directory):
        (directory / "dataset.json").touch()
        results.append(callback(stage, directory))

    monkeypatch.setattr(Download, "build", build)
    Download(dataset="digits").run()
    (result,) = results
    return result


@pytest.mark.system
def test_results_are_independent_of_worker_and_thread_counts(empty_store, digits_run):
    arguments = ["-c", LUIGI_WITH_FOUR_CORES, *LUIGI_REPORT[1:], "--workers", "2"]
    result = run_program("python", *arguments, OMP_NUM_THREADS="2")
    assert result.returncode == 0, result.stderr
    assert "DEBUG" not in result.stderr
    assert "report.html" in result.stderr
    run = run_recipe("digits")
    assert get_computed_stages(run) == []
    assert run["metrics"] == digits_run.output["metrics"]
    assert read_model_files(run) == read_model_files(digits_run.output)


@pytest.mark.parametrize(("worker_count", "expected_thread_count"), [(1, 3), (2, 2), (8, 1)])
def test_workers_divide_cores(empty_store, monkeypatch, worker_count, expected_thread_count):
    monkeypatch.setattr("dbnpipe.tasks.stage.count_usable_cores", lambda: 4)
    monkeypatch.setattr("dbnpipe.tasks.stage.get_worker_count", lambda: worker_count)
    with threadpool_limits(3):
        thread_count = run_download(monkeypatch, lambda stage, directory: get_thread_count())
    assert thread_count == expected_thread_count


@pytest.mark.system
def test_worker_count_reaches_workers_that_are_not_forked(empty_store):
    Path("user_tasks.py").write_text(USER_MODULE)
    arguments = ["--module", "user_tasks", "VerbosePreprocess", "--local-scheduler", "--no-lock"]
    result = run_program("luigi", *arguments, *DIGITS_OPTIONS, "--workers", "2", PYTHONPATH=".")
    assert result.returncode == 0, result.stderr
    assert re.search("start_method=(forkserver|spawn) workers=2", result.stdout), result.stderr


def test_fit_context_exists_only_during_build(empty_store, monkeypatch):
    def check_fit_context(stage, directory):
        assert stage.fit_context.scratch_directory == directory
        assert stage.fit_context.checkpoints.path == stage.output().checkpoint_path
        assert pickle.loads(pickle.dumps(stage)).fit_context == FitContext()
        return stage

    assert run_download(monkeypatch, check_fit_context).fit_context == FitContext()


def test_run_restores_signal_handlers(empty_store, monkeypatch):
    original_handler = signal.getsignal(signal.SIGTERM)
    handler = run_download(monkeypatch, lambda stage, directory: signal.getsignal(signal.SIGTERM))
    assert handler is not original_handler
    assert signal.getsignal(signal.SIGTERM) is original_handler


def test_task_survives_serialization_without_recipe_file(empty_store):
    task = PretrainLayer(recipe="tiny.toml", dataset="digits", layer=2, set=["seed=5"])
    string_parameters = task.to_str_params()
    pickled_task = pickle.dumps(task)
    Path("tiny.toml").unlink()
    luigi.task_register.Register.clear_instance_cache()
    for restored in (PretrainLayer.from_str_params(string_parameters), pickle.loads(pickled_task)):
        assert restored.output().key == task.output().key
        assert restored.recipe.seed == 5


@pytest.mark.parametrize("command", [DBNPIPE_RUN, LUIGI_REPORT], ids=["dbnpipe", "luigi"])
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--set", "classifier.dropuot=0.1"], "did you mean 'classifier.dropout'"),
        (["--set", "preprocess.n_components=65"], "64 columns"),
        (["--dataset", "minst"], "did you mean 'mnist'"),
        (["--store", "tiny.toml"], "as a store"),
    ],
)
def test_invalid_parameter_is_rejected_before_any_stage_runs(
    empty_store, command, options, expected_message
):
    result = run_program(*command, *options)
    assert result.returncode != 0
    assert expected_message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not empty_store.exists()


@pytest.mark.parametrize(
    "command", [[*DBNPIPE_RUN, "--workers", "2"], LUIGI_REPORT], ids=["dbnpipe", "luigi"]
)
@pytest.mark.system
def test_failed_stage_logs_cause_and_writes_no_artifact(digits_store, command):
    artifacts = set(digits_store.glob("[A-Z]*/*"))
    result = run_program(*command, "--set", "seed=0", "--set", "pretrain.layer.2.learning_rate=1e4")
    assert result.returncode == 1
    assert "RBM 32-8 diverged" in result.stderr
    assert "Traceback" not in result.stderr
    assert set(digits_store.glob("[A-Z]*/*")) == artifacts


def test_stage_that_writes_no_product_fails(empty_store, monkeypatch):
    monkeypatch.setattr(Download, "build", lambda stage, directory: None)
    assert not luigi.build([Download(dataset="digits")], local_scheduler=True)
    process_leases.release_all()
    assert not empty_store.exists()


def test_store_of_newer_format_is_rejected(digits_store):
    (digits_store / "dbnpipe-store.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="upgrade dbnpipe"):
        Report(dataset="digits")
