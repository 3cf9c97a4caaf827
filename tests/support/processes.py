"""Background processes for tests. Tests wait for a condition, never for a fixed time."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from tests.support.cli import PROGRAM_DIRECTORY, REPOSITORY_ROOT

TIMEOUT_SECONDS = 300  # reached only if a test hangs, even on a loaded machine
POLL_SECONDS = 0.03
PAUSING_MODULE = "tests.support.pausing_tasks"
PAUSE_PATH = Path("pause")  # while it exists, the fits of `PAUSING_MODULE` pause


def wait_until(condition):
    """Poll `condition` until its result is truthy, and return that result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS} s"
        time.sleep(POLL_SECONDS)
    return result


class BackgroundProcess(subprocess.Popen):
    """An installed program in its own process group, with its output in `log_path`."""

    def __init__(self, program, arguments, log_path, **popen_options):
        self.log_path = Path(log_path).absolute()
        variables = {
            "OMP_NUM_THREADS": "1",
            "no_proxy": "127.0.0.1",
            "PYTHONPATH": str(REPOSITORY_ROOT),
        }
        with self.log_path.open("w") as log_file:
            super().__init__(
                [PROGRAM_DIRECTORY / program, *map(str, arguments)],
                stdout=log_file,
                stderr=log_file,
                env=os.environ | variables,
                process_group=0,
                **popen_options,
            )

    def read_log(self):
        return self.log_path.read_text()

    def wait_for_exit(self):
        """Return the exit code."""
        return self.wait(TIMEOUT_SECONDS)

    def wait_while_running(self, condition):
        """As `wait_until`, but fail at once if the process exits first."""

        def check_condition():
            assert self.poll() is None, self.read_log()
            return condition()

        return wait_until(check_condition)

    def has_running_children(self):
        """Return whether the group has any other process that is not a zombie."""
        listing = subprocess.check_output(["ps", "-A", "-o", "pid=,pgid=,stat="], text=True)
        return any(
            int(group_id) == self.pid and int(pid) != self.pid and not state.startswith("Z")
            for pid, group_id, state in map(str.split, listing.splitlines())
        )

    def kill_group(self):
        """Kill the process and its workers, if any are left."""
        if self.poll() is None or self.has_running_children():
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()
