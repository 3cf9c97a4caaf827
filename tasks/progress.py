"""Forward training progress to the Luigi scheduler, which shows it on its web page."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import luigi

SEND_INTERVAL_SECONDS = 1


@contextmanager
def forward_progress(task: luigi.Task) -> Iterator[Callable[[float, str], None]]:
    """Yield a non-blocking callback `report_progress(fraction, message)` for `task`.

    A background thread sends the newest report, so that an unreachable scheduler can neither
    delay training nor make it fail.
    """
    newest_report: deque[tuple[float, str]] = deque(maxlen=1)
    finished = threading.Event()

    def report_progress(fraction: float, message: str) -> None:
        newest_report.append((fraction, message))

    def send_reports() -> None:
        while not finished.wait(SEND_INTERVAL_SECONDS):
            if not newest_report:
                continue
            fraction, message = newest_report.pop()
            with suppress(Exception):
                task.set_progress_percentage(round(100 * fraction))
                task.set_status_message(message)

    threading.Thread(target=send_reports, daemon=True).start()
    try:
        yield report_progress
    finally:
        finished.set()
