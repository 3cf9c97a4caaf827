"""The base class of the estimators whose rows are sequences, images or signals of any size."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dbnpipe.backend import CPU, BoolArray, Float64Array, IndexArray
from dbnpipe.backend.devices import get_backend, transfer_model
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import EncodedRows, LabelsLike, MatrixLike
from dbnpipe.datasets.formats import StructuredTask
from dbnpipe.errors import InputError
from dbnpipe.estimators import warm_starts
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.inputs import check_sample_weight
from dbnpipe.estimators.model import MODEL_FIELDS, Model
from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
from dbnpipe.settings.segmentation import SegmenterSettings
from dbnpipe.settings.sequences import RecurrentSettings
from dbnpipe.training.batches import TrainingData
from dbnpipe.training.context import FitContext
from dbnpipe.training.objective import Objective
from dbnpipe.training.plan import split_indices
from dbnpipe.utils.blockwise import RowSubset

STRUCTURED_MODEL_FIELDS = (*MODEL_FIELDS, "encoder_", "history_")
MIN_AUTO_EPOCHS = 3
MAX_AUTO_EPOCHS = 100


class StructuredModel[Settings: RecurrentSettings | SegmenterSettings](Model[Settings]):
    """`encoder_` preprocesses a row's content. To `preprocessor_`, a row is one value."""

    structured_task: ClassVar[StructuredTask]
    row_name: ClassVar[str]  # plural, for messages

    def find_input_mismatch(self, rows: Any) -> str:
        """Return why the model cannot read `rows`, or ""."""
        raise NotImplementedError

    def find_incompatibility(self, rows: Any) -> str:
        """Return why training cannot continue on `rows`, or ""."""
        return self.find_input_mismatch(rows)

    def _convert_examples(self, X: MatrixLike, y: LabelsLike) -> Any:
        """Validate the arguments of `fit`, and return the rows."""
        return self.check_input(X, reset=True)

    def _unwrap_rows(self, X: MatrixLike, *, reset: bool) -> MatrixLike:
        """The start of `check_input`."""
        if not reset:
            check_is_fitted(self)
            self._get_backend()
        if isinstance(X, EncodedRows):
            X = X.rows
        return X[:] if isinstance(X, RowSubset) else X

    @contextmanager
    def _start_structured_fit(
        self, X: MatrixLike, y: LabelsLike, context: FitContext | None, start: Any
    ) -> Iterator[FitSession[Settings]]:
        """Like `_start_fit`. The session's `previous` is a copy of any model to continue from."""
        with self._manage_fit(X, y, context) as (settings, context, previous):
            if previous is None and start is not None:
                if type(start) is not type(self):
                    raise InputError(f"start must be a fitted {type(self).__name__}")
                check_is_fitted(start)
                architecture = warm_starts.get_architecture(settings)
                warm_starts.check_architecture(architecture, start._fitted_architecture)
                previous = start
            if previous:
                previous = deepcopy(previous)
            self.preprocessor_ = Preprocessor(1)
            self.n_features_in_ = 1
            self.chosen_ = {}
            rows = self._convert_examples(X, y)
            data = PreprocessedData(self.preprocessor_, rows, rows)
            yield FitSession(settings, data, None, context, get_backend(settings.device), previous)

    def _select_training_rows(
        self,
        session: FitSession[Settings],
        sample_weight: ArrayLike | None,
        is_usable: BoolArray,
        *,
        has_validation: bool,
    ) -> tuple[IndexArray, IndexArray]:
        """Return the rows for training, and those that early stopping holds out of `is_usable`.

        The training rows' weights are stored in the session.
        """
        settings = session.settings
        weights: Float64Array | None = None
        if sample_weight is not None:
            weights = check_sample_weight(sample_weight, len(is_usable))
            is_usable = is_usable & (weights > 0)
        indices = np.flatnonzero(is_usable)
        if not len(indices):
            raise InputError(
                f"none of the {len(is_usable)} {self.row_name} can be trained on: each is empty, "
                "too long, unlabeled or of weight 0"
            )
        held_out = indices[:0]
        if settings.patience and not has_validation:
            rng = CounterRNG(settings.random_state)
            indices, held_out = split_indices(indices, settings.validation_fraction, rng)
        if weights is not None and np.ptp(weights[indices]):
            session.data.sample_weight = weights[indices]
        return indices, held_out

    def _train_parameters(
        self,
        session: FitSession[Settings],
        objective: Objective,
        data: TrainingData,
        validation: TrainingData,
        rng: CounterRNG,
        **parameters: object,
    ) -> None:
        """Train, and set attributes to host copies of `parameters`. `validation` may be empty."""

        def get_attributes() -> dict[str, object]:
            return {name: session.to_host(value) for name, value in parameters.items()}

        has_validation = validation[0].shape[0] > 0
        self._train_objective(
            session, objective, data, validation if has_validation else None, rng, get_attributes
        )
        self.__dict__.update(get_attributes())

    def _to_device[T](self, parameters: T) -> T:
        """Return fitted `parameters` on the back end of `device`."""
        return transfer_model(parameters, CPU, self._get_backend())

    def _resolve_epoch_count(self, settings: Settings, row_count: int) -> None:
        if settings.n_iter == "auto":
            steps_per_epoch = math.ceil(row_count / settings.get_batch_size(row_count))
            epoch_count = math.ceil(settings.auto_step_count / steps_per_epoch)
            settings.n_iter = min(max(epoch_count, MIN_AUTO_EPOCHS), MAX_AUTO_EPOCHS)
            self.chosen_["n_iter"] = settings.n_iter

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags


def unpack_validation(validation: object) -> tuple[MatrixLike, LabelsLike]:
    """Return the `validation` argument of a supervised `fit` as X and y."""
    if not (isinstance(validation, tuple) and len(validation) == 2):
        raise InputError("validation must be a tuple of X and y")
    return validation
