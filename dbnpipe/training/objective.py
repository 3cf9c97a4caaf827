"""The interface between a model and the training loop."""

from collections.abc import Iterable, Iterator, Sequence

from dbnpipe.backend import CPU, Backend, Float32Array, Gradient, Parameter
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import Batch


class Objective:
    """A loss that `fit` minimizes, together with the parameters that it depends on.

    Attributes
    ----------
    name : str
        Identifies the model in progress lines and error messages.
    backend : Backend
        The back end that holds the parameters.
    parameters : sequence of Parameter
        The trainable weights and biases, which training updates in place.
    persistent_arrays : iterable of Parameter
        Any other arrays that carry state from one step to the next, such as Markov chains.
        Checkpoints include them.
    learning_rate_factor : float
        A factor of the next step's learning rate, for an objective that is not recordable.
    sweeps_per_step : int
        The approximate number of passes through the model in a step. It limits how many steps
        are replayed at once.
    is_recordable : bool
        Whether a step, with `after_step`, is valid for `Backend.create_loop`.
    reads_host_batches : bool
        Whether the objective transfers its batches to `backend` itself, as they are not arrays.
    accepts_csr : bool
        Whether the first array of a batch may be a `CsrBatch`.
    monitor_row_count : int or None
        The number of training rows on which each epoch is evaluated. None derives it from theirs.
    score_tolerance : float
        Early stopping prefers a later epoch whose first metric exceeds the best by at most this
        fraction.
    """

    name: str
    backend: Backend
    parameters: Sequence[Parameter]
    persistent_arrays: Iterable[Parameter] = ()
    learning_rate_factor: float = 1
    sweeps_per_step: int = 1
    is_recordable: bool = False
    reads_host_batches: bool = False
    accepts_csr: bool = False
    monitor_row_count: int | None = None
    score_tolerance: float = 0.0

    @property
    def batch_backend(self) -> Backend:
        """The back end of the batches that the methods receive."""
        return CPU if self.reads_host_batches else self.backend

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        """Return the peak learning rate, with "auto" resolved."""
        raise NotImplementedError

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        """Yield each parameter once, with the gradient of `scale` times the batch's summed loss.

        The CPU updates a parameter as soon as it is yielded, while it is still in the cache, so
        yield it after its last use. A GPU updates several at once, so do not overwrite a yielded
        gradient. The order must be the same in every step.
        """
        raise NotImplementedError

    def after_step(self) -> None:
        """Enforce constraints, such as a maximum norm, after all parameters have been updated."""

    def after_epoch(self, schedule_factor: float) -> None:
        """Apply a step that is too slow for `after_step`, given the schedule's current factor."""

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        """Compute deterministic metrics, each of shape (row_count,), for which lower is better.

        Early stopping compares them in order. Conjugate gradients take the last as the loss.
        """
        raise NotImplementedError

    def get_diagnostics(self) -> dict[str, float]:
        """Return additional values for the history, such as acceptance rates, once per epoch."""
        return {}
