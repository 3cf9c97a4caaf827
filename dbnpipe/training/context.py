"""Resources that a pipeline provides to an estimator's `fit`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dbnpipe.training.callbacks import FitCallbacks
from dbnpipe.training.checkpoints import CheckpointManager


@dataclass(frozen=True)
class FitContext:
    """Resources that affect how a fit runs, but not its result.

    Attributes
    ----------
    checkpoints : CheckpointManager, optional
        Saves and restores training state, and receives progress reports.
    scratch_directory : Path, optional
        The directory for large temporary arrays. The default is the system's.
    callbacks : FitCallbacks, optional
        Set by `fit`, from the estimator's `set_callbacks`.
    """

    checkpoints: CheckpointManager | None = None
    scratch_directory: Path | None = None
    callbacks: FitCallbacks | None = None

    def create_pretraining_context(self) -> FitContext:
        """Return the context for a fit that precedes the estimator's last one.

        A checkpoint holds the state of one training loop, so only an estimator's last one may use
        it. Earlier ones are deterministic, and run again after an interruption.
        """
        return replace(self, checkpoints=None).configure_callbacks(is_pretraining=True)

    def configure_callbacks(self, **changes: Any) -> FitContext:
        """Return this context with `changes` to the fields of any `callbacks`."""
        return replace(self, callbacks=self.callbacks and replace(self.callbacks, **changes))
