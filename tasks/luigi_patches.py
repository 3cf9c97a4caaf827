"""Under luigid, keep a worker alive until its task is done, and count other workers' results.

Luigi has no option or hook for either, so three of its private functions are wrapped.
"""

from collections.abc import Callable
from functools import cache, partial, partialmethod
from typing import Any

import luigi
from luigi import execution_summary
from luigi.task_status import FAILED
from luigi.worker import GetWorkResponse, Worker

type TasksByStatus = dict[str, set[luigi.Task]]


@cache  # wrap only once
def install_multi_worker_patches() -> None:
    """Wrap `Worker._keep_alive`, `Worker._add_task` and `execution_summary._partition_tasks`."""
    Worker._add_task = partialmethod(_stop_waiting_after_input_error, Worker._add_task)
    Worker._keep_alive = partialmethod(_keep_alive_while_tasks_run, Worker._keep_alive)
    execution_summary._partition_tasks = partial(
        _partition_tasks_by_completion, execution_summary._partition_tasks
    )


def _stop_waiting_after_input_error(
    worker: Worker, original_add_task: Callable[..., None], /, *args: Any, **kwargs: Any
) -> None:
    """A retry would fail in the same way. A FAILURE handler would run in the child process."""
    if kwargs["status"] == FAILED and "dbnpipe.errors.InputError" in (kwargs.get("expl") or ""):
        worker._config.keep_alive = False
    original_add_task(worker, *args, **kwargs)


def _keep_alive_while_tasks_run(
    worker: Worker,
    original_keep_alive: Callable[[Worker, GetWorkResponse], bool],
    response: GetWorkResponse,
) -> bool:
    """Count running tasks as pending. Luigi exits while another worker runs the last task."""
    if response.running_tasks:
        worker._idle_since = None  # the idle timeout must not expire during a long training
        pending_count = response.n_pending_tasks + len(response.running_tasks)
        response = response._replace(n_pending_tasks=pending_count)
    return original_keep_alive(worker, response)


def _partition_tasks_by_completion(
    original_partition_tasks: Callable[[Worker], TasksByStatus], worker: Worker
) -> TasksByStatus:
    """Count tasks that another worker completed as done. Luigi reports them as never run."""
    tasks_by_status = original_partition_tasks(worker)
    completed_tasks = {
        task
        for task in tasks_by_status["still_pending_not_ext"]
        if task.task_module.startswith("dbnpipe.") and task.complete()
    }
    tasks_by_status["still_pending_not_ext"] -= completed_tasks
    tasks_by_status["already_done"] |= completed_tasks
    return tasks_by_status
