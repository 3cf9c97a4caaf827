"""Process-wide changes to Luigi. Only `configure_luigi` applies them."""

import argparse
import atexit
import gc
import logging
import multiprocessing
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from luigi.configuration import get_config

from dbnpipe.errors import InputError

from .configuration import luigi_logger
from .luigi_patches import install_multi_worker_patches

DEFAULT_OPTIONS = {
    # By default, Luigi exits with 0 after a failure.
    "retcode": {
        "task_failed": "1",
        "scheduling_error": "1",
        "missing_data": "1",
        "not_run": "1",
    },
    # Luigi logs at DEBUG by default. The store has its own locks, so equal commands may overlap.
    "core": {"log_level": "INFO", "no_lock": "true"},
}
# Under luigid, a worker waits for retries, and longer than luigid takes to drop a dead worker.
CENTRAL_SCHEDULER_OPTIONS = {
    "worker": {
        "keep_alive": "true",
        "max_keep_alive_idle_duration": "20 minutes",
        "wait_jitter": "1",
    }
}
GC_THRESHOLD = 100_000
# The last line of a traceback that Luigi has already formatted, as it does during scheduling.
_USER_ERROR_PATTERN = re.compile(
    r"\n(?:dbnpipe.errors.InputError: |\w+Error: (?=\[Errno))(?P<message>.*)\s*$"
)


def configure_luigi() -> None:
    """Apply dbnpipe's defaults to every Luigi task in this process.

    The `dbnpipe` command and `luigi --module dbnpipe.tasks` call this function. To get the same
    behavior from `luigi --module your_module`, call it at the top level of that module. Options
    that your Luigi configuration sets are kept, and repeated calls have no further effect.

    - A failed or unfinished task gives exit code 1, and the log level is INFO.
    - Equal commands may run concurrently (`no_lock`).
    - `InputError`, `OSError` and `MemoryError` are logged as one line, without a traceback.
    - Under `luigid`, a worker waits for retries and for other workers, and succeeds if another
      worker completes its task. This wraps three of Luigi's private functions.
    """
    _set_default_options(DEFAULT_OPTIONS)
    luigi_logger.addFilter(_shorten_user_error)
    if _uses_central_scheduler():
        _set_default_options(CENTRAL_SCHEDULER_OPTIONS)
        install_multi_worker_patches()
    if is_dbnpipe_program():  # these two affect more than Luigi, so never in a user's program
        _reduce_garbage_collection()
        _prefer_forked_workers()


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Exit with one line, for an error that occurs before Luigi or click can report it."""
    try:
        yield
    except InputError as error:
        sys.exit(f"Error: {error}")


def is_dbnpipe_program() -> bool:
    """Return whether this process is `dbnpipe` or `luigi --module dbnpipe.tasks`."""
    return Path(sys.argv[0]).name == "dbnpipe" or _get_module_argument() == "dbnpipe.tasks"


def _get_module_argument() -> str | None:
    """Parse `--module` as Luigi does: it also accepts `--module=NAME` and abbreviations."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--module")
    try:
        arguments, _ = parser.parse_known_args(sys.argv[1:])
    except argparse.ArgumentError:
        return None
    return arguments.module


def _uses_central_scheduler() -> bool:
    if "--local-scheduler" in sys.argv or get_config().getboolean("core", "local_scheduler", False):
        return False
    is_luigi_program = "luigi" in Path(sys.argv[0]).parts[-2:]  # bin/luigi or luigi/__main__.py
    return is_luigi_program and _get_module_argument() is not None


def _set_default_options(options_by_section: dict[str, dict[str, str]]) -> None:
    config = get_config()
    for section, options in options_by_section.items():
        for option, value in options.items():
            if not config.has_option(section, option):
                config.set(section, option, value)


def _shorten_user_error(record: logging.LogRecord) -> bool:
    """Replace a traceback by its message if the input or the system caused the error."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, InputError | OSError | MemoryError):
        record.msg = "%s"
        record.args = (str(error) or "out of memory",)
        record.exc_info = None
    elif match := _USER_ERROR_PATTERN.search(record.getMessage()):
        record.msg = "%s"
        record.args = (match["message"],)
    return True


def _reduce_garbage_collection() -> None:
    """Avoid collections during imports and at exit, which take a third of a short command."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)


def _prefer_forked_workers() -> None:
    """Luigi starts a process per task, which spends a second on imports unless it is forked."""
    if sys.platform == "linux" and not multiprocessing.get_start_method(allow_none=True):
        multiprocessing.set_start_method("fork")
