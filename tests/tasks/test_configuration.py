"""When dbnpipe changes Luigi's process-wide state, and how it reads Luigi's configuration."""

import json
from pathlib import Path

import pytest
from dbnpipe.tasks import configuration
from luigi.configuration import LuigiConfigParser

from dbnpipe.errors import InputError
from tests.support.cli import LUIGI_COMMAND, run_program

pytestmark = pytest.mark.usefixtures("empty_store")

DIGITS_OPTIONS = ["--recipe", "tiny.toml", "--dataset", "digits"]
# Prints which state has changed after the import, after `configure_luigi`, and after a second
# call. It runs no task, so it contacts no scheduler.
STATE_SCRIPT = """
import gc, json, logging, multiprocessing, sys
import luigi
from luigi.worker import Worker

def get_state():
    config = luigi.configuration.get_config()
    return {
        "retcode": config.get("retcode", "task_failed", ""),
        "core": [config.get("core", option, "") for option in ("log_level", "no_lock")],
        "worker": config.get("worker", "keep_alive", ""),
        "logging": list(logging.getLogger("luigi-interface").filters),
        "patches": [vars(Worker)["_keep_alive"], luigi.execution_summary._partition_tasks],
        "interpreter": [gc.get_threshold(), multiprocessing.get_start_method(allow_none=True)],
    }

def list_changes(old_state, new_state):
    return [name for name in old_state if old_state[name] != new_state[name]]

sys.argv = sys.argv[1:]
initial_state = get_state()
import dbnpipe.tasks
imported_state = get_state()
dbnpipe.tasks.configure_luigi()
configured_state = get_state()
dbnpipe.tasks.configure_luigi()
print(json.dumps({
    "import": list_changes(initial_state, imported_state),
    "configure": list_changes(initial_state, configured_state),
    "repeat": list_changes(configured_state, get_state()),
}))
"""
LOCAL_CHANGES = ["retcode", "core", "logging"]
CENTRAL_CHANGES = ["retcode", "core", "worker", "logging", "patches"]
FAILING_MODULE = """
import luigi
import dbnpipe.tasks

class Failing(luigi.Task):
    def run(self):
        raise OSError("disk failure")
"""


def list_state_changes(command_line):
    result = run_program("python", "-c", STATE_SCRIPT, *command_line.split())
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("command_line", "expected_changes"),
    [
        ("train.py --cov dbnpipe.tasks --module", LOCAL_CHANGES),
        ("luigi --module user_tasks Export", CENTRAL_CHANGES),
    ],
)
def test_user_program_is_configured_only_on_request(command_line, expected_changes):
    changes = list_state_changes(command_line)
    assert changes == {"import": [], "configure": expected_changes, "repeat": []}


@pytest.mark.parametrize(
    ("command_line", "expected_changes"),
    [
        ("dbnpipe run", LOCAL_CHANGES),
        ("luigi --module=dbnpipe.tasks Report --local-scheduler", LOCAL_CHANGES),
        ("luigi --module dbnpipe.tasks Report", CENTRAL_CHANGES),
    ],
)
def test_dbnpipe_program_is_configured_on_import(command_line, expected_changes):
    assert list_state_changes(command_line)["import"] == [*expected_changes, "interpreter"]


@pytest.mark.parametrize(
    ("last_line", "expected_exit_code", "has_luigi_logging"),
    [("", 0, True), ("dbnpipe.tasks.configure_luigi()", 1, False)],
)
def test_user_task_failure_follows_luigi_defaults_unless_configured(
    last_line, expected_exit_code, has_luigi_logging
):
    Path("user_tasks.py").write_text(FAILING_MODULE + last_line)
    arguments = ["--module", "user_tasks", "Failing", "--local-scheduler", "--no-lock"]
    result = run_program("luigi", *arguments, PYTHONPATH=".")
    assert result.returncode == expected_exit_code
    assert "disk failure" in result.stderr
    assert ("Traceback" in result.stderr) == has_luigi_logging
    assert ("DEBUG" in result.stderr) == has_luigi_logging


@pytest.mark.system
def test_user_configuration_overrides_defaults():
    Path("luigi.cfg").write_text("[retcode]\nunhandled_exception=9\n[core]\nlog_level=DEBUG\n")
    result = run_program(*LUIGI_COMMAND, "PretrainLayer", *DIGITS_OPTIONS, "--layer", "3")
    assert result.returncode == 9
    assert "DEBUG" in run_program(*LUIGI_COMMAND, "Download", *DIGITS_OPTIONS).stderr


@pytest.mark.system
def test_store_path_precedence(empty_store):
    def get_store_path(store="", **variables):
        task = f"Download(dataset='digits', store={store!r})"
        code = f"from dbnpipe.tasks import Download; print({task}.store)"
        return Path(run_program("python", "-c", code, **variables).stdout.strip())

    assert get_store_path() == empty_store
    Path("luigi.cfg").write_text("[dbnpipe]\nstore=configured\n")
    assert get_store_path().name == "configured"
    assert get_store_path(DBNPIPE_STORE="variable").name == "variable"
    assert get_store_path("flag", DBNPIPE_STORE="variable").name == "flag"


def test_invalid_dbnpipe_option_is_named(monkeypatch):
    config = LuigiConfigParser()
    config.read_string("[dbnpipe]\nstore = 100%\ncheckpoint_seconds = 5s")
    monkeypatch.setattr(configuration, "get_config", lambda: config)
    monkeypatch.delenv("DBNPIPE_STORE", raising=False)
    with pytest.raises(InputError, match=r"\[dbnpipe\] store in luigi.cfg.* %%"):
        configuration.resolve_store_path("")
    with pytest.raises(InputError, match=r"checkpoint_seconds .* must be a number, got '5s'"):
        configuration.get_checkpoint_seconds()


@pytest.mark.parametrize("command", [["dbnpipe", "run"], [*LUIGI_COMMAND, "Report"]])
@pytest.mark.system
def test_percent_sign_in_task_option_is_named(tmp_path, command):
    (tmp_path / "luigi.cfg").write_text("[Report]\nwarm_from = {date:%Y}\n")
    result = run_program(*command, "--dataset", "digits", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: cannot read [Report] warm_from in luigi.cfg")
