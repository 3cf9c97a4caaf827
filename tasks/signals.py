"""Stop a running stage on SIGINT, on SIGTERM, or when its worker's parent process dies."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from types import FrameType, TracebackType

import luigi

from dbnpipe.training.checkpoints import CheckpointManager, Interrupted

from .configuration import INTERRUPTED_EXIT_CODE, INTERRUPTED_MESSAGE

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
PARENT_POLL_SECONDS = 0.1


@contextmanager
def handle_signals(checkpoints: CheckpointManager | None = None) -> Iterator[None]:
    """Raise `Interrupted` on a stop signal, and restore the previous handlers on exit.

    While a fit is using `checkpoints`, the exception is deferred until the fit has finished its
    step and saved a checkpoint. Outside the main thread, no handler can be installed.
    """

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if checkpoints is None or not checkpoints.is_training:
            raise Interrupted
        checkpoints.request_stop()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in STOP_SIGNALS:
            previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """End the process without a traceback on `Interrupted`.

    A worker process also sends itself SIGTERM when its parent dies, as Luigi leaves it running.
    """
    finished = threading.Event()
    parent = multiprocessing.parent_process()
    is_worker = isinstance(multiprocessing.current_process(), luigi.worker.TaskProcess)
    try:
        with handle_signals():
            if is_worker and parent:
                threading.Thread(target=_watch_parent, args=(parent, finished), daemon=True).start()
            yield
    except Interrupted:
        if is_worker:
            os._exit(INTERRUPTED_EXIT_CODE)
        sys.excepthook = _print_uncaught_exception
        raise
    finally:
        finished.set()


def _watch_parent(parent: BaseProcess, finished: threading.Event) -> None:
    while not finished.wait(PARENT_POLL_SECONDS):
        if not _is_parent_alive(parent):
            os.kill(os.getpid(), signal.SIGTERM)
            return


def _is_parent_alive(parent: BaseProcess) -> bool:
    if multiprocessing.get_start_method() == "fork":
        # `is_alive` polls a pipe, which a sibling that was forked later keeps open.
        return os.getppid() == parent.pid
    return parent.is_alive()


def _print_uncaught_exception(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    if issubclass(error_type, Interrupted):
        print(INTERRUPTED_MESSAGE, file=sys.stderr)
    else:
        sys.__excepthook__(error_type, error, traceback)
