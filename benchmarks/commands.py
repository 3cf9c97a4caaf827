"""Running and timing the programs of the current Python environment."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

PROGRAM_DIRECTORY = Path(sys.executable).parent


class CommandResult(NamedTuple):
    """The wall-clock time, the standard output and the CPU time of a command."""

    seconds: float
    stdout: bytes
    cpu_seconds: float


def run_command(program, *arguments):
    """Run `program` from `PROGRAM_DIRECTORY`. Raise `CalledProcessError` if it fails."""
    command = [PROGRAM_DIRECTORY / program, *arguments]
    start_time = time.perf_counter()
    start_cpu_time = _read_child_cpu_time()
    process = subprocess.run(command, capture_output=True, check=True)
    cpu_seconds = _read_child_cpu_time() - start_cpu_time
    return CommandResult(time.perf_counter() - start_time, process.stdout, cpu_seconds)


def run_recipe(*arguments):
    """Run `dbnpipe run`, and return its JSON summary and the `CommandResult`."""
    result = run_command("dbnpipe", "run", *arguments, "--json")
    return json.loads(result.stdout), result


def _read_child_cpu_time():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def format_overrides(overrides):
    """Convert KEY=VALUE recipe overrides to command-line options."""
    return [f"--set={override}" for override in overrides]
