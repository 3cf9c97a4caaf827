"""dbnpipe's tasks, with fits that pause at a checkpoint while the file `pause` exists.

A test can so find a process in mid-training, however fast or slow the machine is. Each stage pauses
at most once, after its first epoch, and then creates the file `KEY.paused`.

Use `luigi --module tests.support.pausing_tasks`, or `python -m tests.support.pausing_tasks`
instead of `dbnpipe`. Tests must not import this module, because it patches `CheckpointManager`.
"""

import multiprocessing
import time
from pathlib import Path

from dbnpipe.tasks import configure_luigi
from dbnpipe.tasks.cli import main

from dbnpipe.training import steps
from dbnpipe.training.checkpoints import CheckpointManager

PAUSE_PATH = Path("pause")
POLL_SECONDS = 0.02
original_maybe_checkpoint = CheckpointManager.maybe_checkpoint


def checkpoint_and_pause(checkpoints, create_snapshot, fraction, status):
    marker_path = Path(checkpoints.path.name).with_suffix(".paused")
    is_pause_pending = PAUSE_PATH.exists() and not marker_path.exists()
    must_pause = is_pause_pending and "epoch" in status
    checkpoints.interval_seconds = 0 if must_pause else 30
    original_maybe_checkpoint(checkpoints, create_snapshot, fraction, status)
    if is_pause_pending:
        checkpoints.next_check_time = 0  # be called again after the next step
    if must_pause:
        marker_path.touch()
        while PAUSE_PATH.exists() and not checkpoints.is_stop_requested:
            time.sleep(POLL_SECONDS)


CheckpointManager.maybe_checkpoint = checkpoint_and_pause
steps.MAX_MULTIPLY_ADDS_PER_HOST_CHUNK = 0  # pause after a step, not after a whole epoch
configure_luigi()

if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # as `dbnpipe` does on Linux
    main()
