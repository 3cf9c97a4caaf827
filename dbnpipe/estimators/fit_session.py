"""The state that one call of `fit` passes between its steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dbnpipe.backend import CPU, Backend
from dbnpipe.backend.devices import transfer_model
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.estimators.warm_starts import derive_seed
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.settings import SettingsDict, TrainingSettings
from dbnpipe.training.context import FitContext
from dbnpipe.utils.blockwise import Rows


@dataclass
class FitSession[Settings: TrainingSettings]:
    """The validated inputs of one call of `fit`.

    Attributes
    ----------
    settings : TrainingSettings
        A private copy of the estimator's parameters, with an integer `random_state`. Each "auto"
        is replaced as it is resolved.
    data : PreprocessedData
        The training rows and their weights.
    validation : PreprocessedData or None
    context : FitContext
        Checkpointing, callbacks and the directory for temporary files.
    backend : Backend
        That of ``settings.device``.
    previous : estimator or None
        In a warm start, the estimator as the previous fit left it. It must not be modified.
    """

    settings: Settings
    data: PreprocessedData
    validation: PreprocessedData | None
    context: FitContext
    backend: Backend
    previous: Any = None

    @property
    def validation_rows(self) -> list[Rows] | None:
        """The validation data of an objective that needs no targets."""
        return [self.validation.rows] if self.validation else None

    def create_rng(self) -> CounterRNG:
        """Create the generator of the training loop."""
        seed = self.settings.random_state
        return CounterRNG(derive_seed(seed, self.previous) if self.previous else seed)

    def to_device[T](self, model: T) -> T:
        """Return the host `model` on `backend`, for training. See `transfer_model`."""
        return transfer_model(model, CPU, self.backend)

    def to_host[T](self, model: T) -> T:
        """Invert `to_device`, after training."""
        return transfer_model(model, self.backend, CPU)

    def fit_submodel[T](self, estimator_type: Callable[..., T], parameters: SettingsDict) -> T:
        """Fit another estimator to the same rows, with the same seed, verbosity and device."""
        estimator: Any = estimator_type(
            **parameters,
            random_state=self.settings.random_state,
            verbose=self.settings.verbose,
            device=self.settings.device,
        )
        context = self.context.create_pretraining_context()
        return estimator.fit(self.data, validation=self.validation, context=context)
