"""Progress on standard error: a bar on a terminal, and otherwise a periodic log line."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import Progress

# Takes the number of completed steps and the metrics of the latest epoch.
type ProgressCallback = Callable[[int, dict[str, float]], None]

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_REDRAWS = 0.2


@contextmanager
def display_progress(name: str, step_count: int, verbose: int) -> Iterator[ProgressCallback | None]:
    """Yield a callback that displays progress, and print a summary line at the end.

    Parameters
    ----------
    name : str
        The start of each line.
    step_count : int
        The total number of steps.
    verbose : int
        0 yields None and prints nothing. 1 draws a bar on a terminal. 2 always prints lines.
    """
    if not verbose:
        yield None
        return
    # Without a refresh thread, nothing competes with the training loop for the GIL.
    bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True)
    uses_bar = verbose == 1 and bar.console.is_terminal
    interval_seconds = SECONDS_BETWEEN_REDRAWS if uses_bar else SECONDS_BETWEEN_LINES
    task = bar.add_task(name, total=step_count)
    last_display_time = time.monotonic()
    latest_metrics: dict[str, float] = {}

    def update_progress(completed_steps: int, metrics: dict[str, float]) -> None:
        nonlocal last_display_time, latest_metrics
        latest_metrics = metrics
        if time.monotonic() - last_display_time <= interval_seconds:
            return
        last_display_time = time.monotonic()
        status = format_status(name, metrics)
        if uses_bar:
            bar.update(task, completed=completed_steps, description=status, refresh=True)
        else:
            print(f"{status} ({completed_steps / step_count:.0%})", file=sys.stderr)

    try:
        if uses_bar:
            bar.start()
        yield update_progress
    finally:
        if uses_bar:
            bar.stop()
    print(format_status(name, latest_metrics), file=sys.stderr)


def format_status(name: str, metrics: dict[str, float]) -> str:
    """Format an epoch's metrics as one line, with only the validation metrics if there are any."""
    validation_keys = [key for key in metrics if key.startswith("validation")]
    keys = ["epoch", *validation_keys] if validation_keys else list(metrics)
    return ", ".join([name, *(f"{key.replace('_', ' ')} {metrics[key]:.4g}" for key in keys)])
