"""Workers under a real `luigid`, which each test starts on 127.0.0.1."""

import json
import socket
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.cli import STORE_PATH
from tests.support.processes import PAUSE_PATH, PAUSING_MODULE, wait_until
from tests.support.sales_pipeline import SALES_ARGUMENTS, list_artifacts

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("sales")]

HOST = "127.0.0.1"
# luigid detects a dead worker only by the time since its last ping.
SHORT_DISCONNECT_SECONDS = 2
LONG_DISCONNECT_SECONDS = 600
LUIGI_CONFIG = """
[scheduler]
worker_disconnect_delay = {disconnect_seconds}
retry_delay = {retry_seconds}
prune_on_get_work = true
[worker]
ping_interval = 0.3
wait_interval = 0.2
wait_jitter = 0
[core]
log_level = DEBUG
rpc-retry-attempts = 300
rpc-retry-wait = 1
"""
WORK_REQUEST_MESSAGE = "Asking scheduler for work"


class Scheduler:
    """A `luigid` process. Its workers pause in mid-training until `PAUSE_PATH` is deleted."""

    def __init__(self, start_process, disconnect_seconds, retry_seconds=1):
        self.start_process = start_process
        with socket.socket() as unused_socket:
            unused_socket.bind((HOST, 0))
            _, self.port = unused_socket.getsockname()
        Path("luigi.cfg").write_text(
            LUIGI_CONFIG.format(disconnect_seconds=disconnect_seconds, retry_seconds=retry_seconds)
        )
        PAUSE_PATH.touch()
        self.start_server()

    def start_server(self):
        options = ["--address", HOST, "--port", self.port, "--state-path", "luigid.state"]
        self.server = self.start_process("luigid", *options)
        self.server.wait_while_running(lambda: self.fetch_tasks("DONE") is not None)

    def start_worker(self, *task_arguments):
        options = ["--scheduler-host", HOST, "--scheduler-port", self.port]
        arguments = [*task_arguments, "--recipe", *SALES_ARGUMENTS, *options]
        return self.start_process("luigi", "--module", PAUSING_MODULE, *arguments)

    def fetch_tasks(self, status):
        """Return the tasks that have `status`, or None if the server is not listening."""
        query = urlencode({"data": json.dumps({"status": status})})
        url = f"http://{HOST}:{self.port}/api/task_list?{query}"
        try:
            with build_opener(ProxyHandler({})).open(url, timeout=5) as response:
                return list(json.load(response)["response"].values())
        except OSError:
            return None

    def find_training_task(self):
        """Return the running task whose status message shows its error, if there is one."""
        tasks = self.fetch_tasks("RUNNING") or []
        return next((task for task in tasks if "error" in (task["status_message"] or "")), None)


def order_by_activity(workers, training_task):
    """Return the one of two workers that runs `training_task`, and then the other."""
    first, second = workers
    if f"pid={first.pid})" in training_task["worker_running"]:
        return first, second
    return second, first


def test_surviving_worker_finishes_task_of_killed_worker(start_process):
    scheduler = Scheduler(start_process, SHORT_DISCONNECT_SECONDS)
    workers = [scheduler.start_worker("Sweep", "--vary=classifier.dropout=0,0.1") for _ in range(2)]
    task = wait_until(scheduler.find_training_task)
    assert 0 < task["progress_percentage"] < 100
    active_worker, idle_worker = order_by_activity(workers, task)
    wait_until(lambda: list(STORE_PATH.glob(".locks/*.checkpoint")))
    active_worker.kill()
    PAUSE_PATH.unlink()
    assert idle_worker.wait_for_exit() == 0, idle_worker.read_log()
    assert len(list_artifacts("Sweep")) == 1
    assert len(list_artifacts("PretrainLayer")) == 2


@pytest.mark.parametrize(
    ("task_name", "is_killed"),
    [("Evaluate", False), ("PretrainLayer", False), ("PretrainLayer", True)],
)
def test_idle_worker_waits_for_active_worker_and_succeeds(start_process, task_name, is_killed):
    """With the root task `PretrainLayer`, no task is pending while the first layer trains."""
    disconnect_seconds = SHORT_DISCONNECT_SECONDS if is_killed else LONG_DISCONNECT_SECONDS
    scheduler = Scheduler(start_process, disconnect_seconds)
    workers = [scheduler.start_worker(task_name) for _ in range(2)]
    task = wait_until(scheduler.find_training_task)
    active_worker, idle_worker = order_by_activity(workers, task)

    def count_work_requests():
        return idle_worker.read_log().count(WORK_REQUEST_MESSAGE)

    # A worker that does not wait exits after its first request that returns no work.
    expected_request_count = count_work_requests() + 3
    idle_worker.wait_while_running(lambda: count_work_requests() >= expected_request_count)
    if is_killed:
        active_worker.kill()
    PAUSE_PATH.unlink()
    assert idle_worker.wait_for_exit() == 0, idle_worker.read_log()
    assert is_killed or active_worker.wait_for_exit() == 0, active_worker.read_log()
    assert len(list_artifacts(task_name)) == 1


def test_training_continues_during_scheduler_restart(start_process):
    scheduler = Scheduler(start_process, LONG_DISCONNECT_SECONDS)
    worker = scheduler.start_worker("Evaluate")
    worker.wait_while_running(scheduler.find_training_task)
    scheduler.server.terminate()
    scheduler.server.wait_for_exit()
    PAUSE_PATH.unlink()
    worker.wait_while_running(lambda: list_artifacts("PretrainLayer"))
    scheduler.start_server()
    assert worker.wait_for_exit() == 0, worker.read_log()
    assert len(list_artifacts("Evaluate")) == 1


@pytest.mark.parametrize("worker_count", [1, 2])
def test_worker_does_not_wait_for_retry_after_input_error(start_process, worker_count):
    Path("sales.csv").write_text("a,churned\n1,x\n2,x\n")
    scheduler = Scheduler(start_process, LONG_DISCONNECT_SECONDS, retry_seconds=900)
    worker = scheduler.start_worker("Report", f"--workers={worker_count}")
    assert worker.wait_for_exit() == 1
    assert "one class" in worker.read_log()
