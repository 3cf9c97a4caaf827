"""Resumption of interrupted training, with bitwise identical results.

To resume, the caller repeats the same sequence of fits with a `CheckpointManager` for the same
path. Finished trials then return their recorded results, and the interrupted fit continues from
its last saved step.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from dbnpipe.training.checkpoint_file import (
    Checkpoint,
    Snapshot,
    read_checkpoint,
    write_checkpoint,
)

REPORT_INTERVAL_SECONDS = 1


class Interrupted(KeyboardInterrupt):
    """Training stopped on request, and can be resumed."""


class CheckpointManager:
    """Periodic checkpoints, progress reports and stop requests for a sequence of fits.

    Parameters
    ----------
    path : Path
        The checkpoint file, which is read here if it exists.
    interval_seconds : float
        The time between checkpoints. 0 saves one after every step.
    report_progress : callable, optional
        Called about once a second with the completed fraction of the current fit and a status
        line. It must not block.
    permission_mask : int
        The permission bits that the file must not have. Weights and chains reveal the data.

    Attributes
    ----------
    is_training : bool
        Whether a fit is running, and will therefore act on `request_stop`.
    snapshot : Snapshot or None
        The state that was read from `path`, until a fit takes it by calling `pop_snapshot`.
    next_check_time : float
        The value of `time.monotonic` from which a fit calls `maybe_checkpoint`.
    """

    def __init__(
        self,
        path: Path,
        interval_seconds: float,
        report_progress: Callable[[float, str], object] = lambda fraction, status: None,
        permission_mask: int = 0,
    ) -> None:
        self.path = path
        self.interval_seconds = interval_seconds
        self.report_progress = report_progress
        self.permission_mask = permission_mask
        self.is_training = False
        self.is_stop_requested = False
        self.next_check_time = monotonic()
        self._last_save_time = monotonic()

        checkpoint = read_checkpoint(path)
        self.snapshot = checkpoint.snapshot if checkpoint else None
        self._trial_results = checkpoint.trial_results if checkpoint else []  # None: unfinished
        self._next_trial_index = 0

    def request_stop(self) -> None:
        """Make the fit save and raise `Interrupted` after this step. Safe in a signal handler."""
        self.is_stop_requested = True
        self.next_check_time = 0.0

    def maybe_checkpoint(
        self, create_snapshot: Callable[[], Snapshot], fraction: float, status: str
    ) -> None:
        """Report progress, and save a checkpoint if the interval has passed or a stop is requested.

        Parameters
        ----------
        create_snapshot : callable
            Copies the training state. It is called only if a checkpoint is saved.
        fraction, status
            The arguments of `report_progress`.

        Raises
        ------
        Interrupted
            After saving, if a stop was requested.
        """
        self.report_progress(fraction, status)
        must_stop = self.is_stop_requested  # read once: a signal may set it at any point
        if must_stop or monotonic() - self._last_save_time >= self.interval_seconds:
            checkpoint = Checkpoint(self._trial_results, create_snapshot())
            write_checkpoint(self.path, checkpoint, self.permission_mask)
            self._last_save_time = monotonic()
        if must_stop:
            raise Interrupted
        if not self.is_stop_requested:
            self.next_check_time = monotonic() + min(self.interval_seconds, REPORT_INTERVAL_SECONDS)

    def pop_snapshot(self) -> Snapshot | None:
        """Return the saved state on the first call, for the interrupted fit, and then None."""
        snapshot = self.snapshot
        self.snapshot = None
        return snapshot

    def run_trial(self, compute: Callable[[], float]) -> float:
        """Return the recorded result of the next trial, or call `compute` and record its result."""
        index = self._next_trial_index
        self._next_trial_index = index + 1
        if index == len(self._trial_results):
            self._trial_results.append(None)
        result = self._trial_results[index]
        if result is None:
            result = compute()
            self._trial_results[index:] = [result]  # also drops the results of nested trials
        self._next_trial_index = index + 1
        return result


def get_cached_trial(checkpoints: CheckpointManager | None, compute: Callable[[], float]) -> float:
    """Return ``compute()``, or its recorded result if it finished before an interruption.

    Trials are identified by the order of the calls, and may be nested.
    """
    return checkpoints.run_trial(compute) if checkpoints else compute()


@contextmanager
def mark_training(checkpoints: CheckpointManager | None) -> Iterator[None]:
    """Set `is_training` during a fit, and act on a stop request that follows its last step."""
    if checkpoints is None:
        yield
        return
    checkpoints.is_training = True
    try:
        yield
    finally:
        checkpoints.is_training = False
    if checkpoints.is_stop_requested:
        raise Interrupted
