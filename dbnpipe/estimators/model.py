"""The base class of the estimators that fit their own preprocessing and then train."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.callback import CallbackSupportMixin
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from dbnpipe.backend import Backend, Float32Array, Float64Array
from dbnpipe.backend.devices import explain_out_of_memory, get_backend
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import EncodedRows, Estimator, LabelsLike, MatrixLike
from dbnpipe.errors import InputError, logger, make_cpu_only_error
from dbnpipe.estimators import auto_defaults, warm_starts
from dbnpipe.estimators.callbacks import AttributeGetter, create_stage_callbacks, report_fit
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.inputs import (
    check_sample_weight,
    concatenate_rows,
    count_rows,
    resolve_seed,
)
from dbnpipe.preprocessing.preprocessor import MAX_LISTED_COLUMNS, PreprocessedData, Preprocessor
from dbnpipe.protocols import FittedModel, InputWeights, RandomStateLike, is_generator, is_model
from dbnpipe.settings import PreprocessSettings, SettingsDict, TrainingSettings, parse_settings
from dbnpipe.settings.dbn import get_stack_preprocessing
from dbnpipe.tables.frame_format import FrameFormat
from dbnpipe.tables.schema import Schema
from dbnpipe.training.batches import TrainingData
from dbnpipe.training.context import FitContext
from dbnpipe.training.epoch_search import Trial, find_best_epoch_count
from dbnpipe.training.loop import fit
from dbnpipe.training.objective import Objective
from dbnpipe.training.state import History
from dbnpipe.utils.blockwise import MappedRows, Rows, RowSubset, to_dense
from dbnpipe.utils.frames import is_data_frame
lazy from dbnpipe.tables import dataframes
lazy from dbnpipe.tables.conversion import convert_to_schema

# The fitted attributes that every model stores, for `serializable`.
MODEL_FIELDS = ("n_features_in_", "preprocessor_", "chosen_")
OPTIONAL_MODEL_FIELDS = ("feature_names_in_", "companions_", "frame_format_")


class Model[Settings: TrainingSettings](CallbackSupportMixin, Estimator[Settings]):
    """An estimator that takes raw rows, and keeps its preprocessing in `preprocessor_`.

    A subclass implements `fit` as a `_start_fit` block that creates an objective and passes it to
    `_train_objective`.
    """

    preprocessor_: Preprocessor
    chosen_: SettingsDict
    history_: History
    companions_: dict[str, FittedModel]  # only in the final model of a run; see `ModelBundle`
    frame_format_: FrameFormat  # only in a generative model that was fitted on a data frame

    is_for_pretraining: ClassVar[bool] = False
    # Whether automatic preprocessing leaves data in [0, 1] unscaled, and never whitens.
    _keeps_unit_range: ClassVar[bool] = False

    # The settings of the latest fit, since `set_params` overwrites the parameters.
    _fitted_architecture: SettingsDict
    _fitted_chain_settings: SettingsDict

    @contextmanager
    def _manage_fit(
        self, X: MatrixLike, y: LabelsLike, context: FitContext | None, *, notify: bool = True
    ) -> Iterator[tuple[Settings, FitContext, Self | None]]:
        """Yield validated settings, `context` with the callbacks, and any model to continue from.

        If the block raises, the estimator is restored to its state before the call.
        """
        with self._rollback_on_error(), explain_out_of_memory(), ExitStack() as stack:
            settings = self.get_settings()
            previous = None
            if settings.warm_start and "preprocessor_" in self.__dict__:
                architecture = warm_starts.get_architecture(settings)
                warm_starts.check_architecture(architecture, self._fitted_architecture)
                previous = copy(self)
            else:
                self.__dict__.pop("frame_format_", None)
            self.__dict__.pop("companions_", None)
            self._record_settings(settings)
            settings.random_state = resolve_seed(settings.random_state)
            settings.check_consistency()
            settings.check_device(settings.device)
            context = context or FitContext()
            if notify:
                context = stack.enter_context(report_fit(self, X, y, context))
            yield settings, context, previous
            if previous:  # a warm start does not choose the architecture again
                auto_names = [name for name in previous.chosen_ if vars(self).get(name) == "auto"]
                kept = warm_starts.select_settings(previous.chosen_, auto_names)
                self.chosen_ = kept | self.chosen_

    def _record_settings(self, settings: object) -> None:
        self._fitted_architecture = warm_starts.get_architecture(settings)
        self._fitted_chain_settings = warm_starts.select_settings(
            vars(settings), warm_starts.CHAIN_SETTINGS
        )

    @contextmanager
    def _start_fit(
        self,
        X: MatrixLike,
        sample_weight: ArrayLike | None = None,
        *,
        y: LabelsLike = None,
        validation: MatrixLike = None,
        context: FitContext | None = None,
        start: object = None,
        X_unlabeled: MatrixLike = None,
        resolve_auto: bool = True,
        notify: bool = True,
    ) -> Iterator[FitSession[Settings]]:
        """Validate the settings, fit the preprocessing, and resolve the size-dependent "auto"s.

        If the block raises, the estimator is restored to its state before the call.

        Parameters
        ----------
        X, sample_weight, y, validation, context
            As passed to `fit`. `X` and `validation` may be `PreprocessedData` already.
        start : object
            If it is a fitted model, its preprocessing is reused. A warm start ignores it.
        X_unlabeled : array-like, optional
            Rows that are appended to `X`, with its mean weight.
        resolve_auto : bool
            If False, the block must call `_resolve_auto` itself.
        notify : bool
            If False, no callback is called.
        """
        with self._manage_fit(X, y, context, notify=notify) as (settings, context, previous):
            backend = get_backend(settings.device)
            if isinstance(X, PreprocessedData):
                data = X
                self.preprocessor_ = data.preprocessor
                self.n_features_in_ = data.preprocessor.column_count
            else:
                sources = [X] if X_unlabeled is None else [X, X_unlabeled]
                data = self._fit_preprocessing(
                    sources, sample_weight, settings, previous or start, context, bool(previous)
                )
            if resolve_auto:
                self._resolve_auto(settings, data)
            validation_data = self._preprocess_rows(validation, context)
            yield FitSession(settings, data, validation_data, context, backend, previous)

    def _fit_preprocessing(
        self,
        sources: Sequence[MatrixLike],
        sample_weight: ArrayLike | None,
        settings: Settings,
        start: object,
        context: FitContext,
        is_warm_start: bool,
    ) -> PreprocessedData:
        if is_warm_start:
            warm_starts.check_columns(sources[0], self.preprocessor_.schema)
            rows = concatenate_rows(list(map(self.check_input, sources)))
            schema = None
        else:
            rows, schema = self._encode_training_rows(sources, settings.data, start)

        weights = None
        weighted_rows = rows  # rows of weight 0 must not affect the preprocessing
        if sample_weight is not None:
            unlabeled_count = sum(map(count_rows, sources[1:]))
            weights = check_sample_weight(sample_weight, rows.shape[0] - unlabeled_count)
            weights = np.pad(weights, (0, unlabeled_count), "mean")
            if not weights.any():
                raise InputError("sample weights are all zero; at least one must be positive")
            if not weights.all():
                weighted_rows = RowSubset(rows, np.flatnonzero(weights))

        if is_model(start):
            self.preprocessor_ = start.preprocessor_
            if names := self.preprocessor_.find_clipped_columns(rows):
                logger.warning(
                    "The columns %s vary far beyond the earlier training data, and are clipped.",
                    names[:MAX_LISTED_COLUMNS],
                )
        else:
            values = self._get_default_preprocessing(settings, start) | (settings.preprocess or {})
            self.preprocessor_ = Preprocessor.fit(
                weighted_rows,
                parse_settings(PreprocessSettings, values, "preprocess."),
                schema,
                keep_unit_range=self._keeps_unit_range,
                embeds_categories=getattr(settings, "allows_embeddings", False),
                visible=settings.visible_kinds,
            )
        is_training_data = not is_model(start) and weighted_rows is rows
        if schema:
            rows = convert_to_schema(rows, schema, self.preprocessor_.schema)[:]
        data = self.preprocessor_.transform_all(
            rows,
            is_training_data=is_training_data,
            scratch_directory=context.scratch_directory,
        )
        if weights is not None and np.ptp(weights):
            data.sample_weight = weights
        return data

    def _encode_training_rows(
        self, sources: Sequence[MatrixLike], overrides: SettingsDict | None, start: object
    ) -> tuple[Rows, Schema | None]:
        """Concatenate `sources` as numbers, and infer a schema for data frames or `overrides`."""
        X = sources[0]
        schema = None
        if hasattr(X, "columns"):
            validate_data(self, X, skip_check_array=True)
        if is_model(start):
            rows = concatenate_rows([start.check_input(source) for source in sources])
        elif overrides or all(map(is_data_frame, sources)):
            schema, rows = dataframes.infer_and_encode_tables(list(sources), overrides)
        else:
            parts = [super().check_input(X, reset=True)]
            parts += map(super().check_input, sources[1:])
            rows = concatenate_rows(parts)
        if is_data_frame(X) and is_generator(self):
            self.frame_format_ = FrameFormat.from_frame(X)
        if not hasattr(X, "columns"):
            self.n_features_in_ = len(schema.header) if schema else rows.shape[1]
        return rows, schema

    def _get_default_preprocessing(self, settings: Settings, start: object) -> SettingsDict:
        """Return the `preprocess` settings in which this model differs from their defaults."""
        return get_stack_preprocessing(getattr(settings, "pretrain", None) or {})

    def _preprocess_rows(self, X: MatrixLike, context: FitContext) -> PreprocessedData | None:
        """Apply the fitted preprocessing to all of `X`. None stays None."""
        if X is None or isinstance(X, PreprocessedData):
            return X
        return self.preprocessor_.transform_all(
            self.check_input(X), scratch_directory=context.scratch_directory
        )

    def _resolve_auto(self, settings: Settings, data: PreprocessedData) -> None:
        """Replace each "auto" in `settings` that depends on the data's size, and set `chosen_`."""
        self.chosen_ = auto_defaults.resolve_auto_settings(settings, data)

    def _train_objective(
        self,
        session: FitSession[Settings],
        objective: Objective,
        data: TrainingData,
        validation: TrainingData | None,
        rng: CounterRNG,
        get_attributes: AttributeGetter = dict,
    ) -> None:
        """Minimize `objective` on `data`, weighted as `session.data` is, and set `history_`.

        `get_attributes` returns the fitted attributes that training does not update in place. It
        completes the copy of the estimator that a callback receives.
        """
        self.history_ = fit(
            objective,
            data,
            validation,
            session.settings,
            rng,
            sample_weight=session.data.sample_weight,
            checkpoints=session.context.checkpoints,
            callbacks=create_stage_callbacks(self, session.context, get_attributes),
        )

    def _train_with_epoch_search[T: Objective](
        self,
        session: FitSession[Settings],
        make_objective: Callable[[CounterRNG], T],
        data: TrainingData,
        validation: TrainingData | None,
        make_trials: Callable[[], Sequence[Trial]],
        get_attributes: Callable[[T], Mapping[str, Any]],
    ) -> None:
        """Train a new objective, after choosing ``n_iter="auto"`` by trials if they are cheap.

        `get_attributes` converts the objective to fitted attributes, which are then set.
        """
        settings = session.settings
        should_search = (
            "n_iter" in self.chosen_
            and not settings.patience
            and auto_defaults.is_epoch_search_cheap(*data[0].shape)
        )
        if should_search and session.previous:  # trials would validate on its training rows
            settings.n_iter = session.previous.chosen_.get("n_iter") or settings.n_iter
            self.chosen_["n_iter"] = settings.n_iter
        elif should_search and (trials := make_trials()):
            checkpoints = session.context.checkpoints
            settings.n_iter = find_best_epoch_count(make_objective, trials, settings, checkpoints)
            self.chosen_["n_iter"] = settings.n_iter
        rng = session.create_rng()
        objective = make_objective(rng)
        self._train_objective(
            session, objective, data, validation, rng, partial(get_attributes, objective)
        )
        self.__dict__.update(get_attributes(objective))

    def check_input(self, X: MatrixLike, *, reset: bool = False) -> Rows:
        """Validate `X`, and return it as numbers, with integer codes for any categories."""
        if self.device != "cpu":
            self._get_backend()
        preprocessor = self.__dict__.get("preprocessor_")
        schema = preprocessor.schema if preprocessor else None
        if reset or schema is None or isinstance(X, EncodedRows):
            return super().check_input(X, reset=reset)
        if is_data_frame(X):
            return dataframes.encode_frame(X, schema)
        if hasattr(X, "toarray"):
            return dataframes.encode_matrix(to_dense(X), schema)
        return dataframes.encode_matrix(np.asarray(X, getattr(X, "dtype", object)), schema)

    def _get_backend(self) -> Backend:
        """Return the back end of `device`, to which a method copies the fitted parameters."""
        if self.device == "cuda" and self.settings_type.cpu_only_name:
            raise make_cpu_only_error(self.settings_type.cpu_only_name)
        return get_backend(self.device)

    def _make_lazy_view(self, X: MatrixLike) -> MappedRows:
        """Return a view of `X` that preprocesses rows as they are read."""
        rows = self.check_input(X)
        return MappedRows(rows, self.preprocessor_.transform, self.preprocessor_.width)

    def _score_with_bounds(
        self, X: MatrixLike, compute_scores: Callable[[EncodedRows], Float64Array]
    ) -> Float64Array:
        """Return anomaly scores that keep rising outside the training range.

        A model's own score is arbitrary there. It is therefore computed for the bounded row, and
        the energy of a unit Gaussian at the remaining distance is added.
        """
        rows = self.check_input(X)
        bounds = self.preprocessor_.input_bounds
        if bounds is None:
            return compute_scores(EncodedRows(rows))
        bounded = MappedRows(rows, lambda block: bounds.clip_rows(to_dense(block)), rows.shape[1])
        excess = self.preprocessor_.compute_squared_excess(rows)
        return compute_scores(EncodedRows(bounded)) + excess / 2

    def _decode_samples(self, rows: NDArray[Any]) -> MatrixLike:
        """Convert encoded rows to the type of the training data."""
        schema = self.preprocessor_.schema
        if schema and hasattr(self, "frame_format_"):
            return self.frame_format_.create_frame(rows, schema)
        return self.preprocessor_.decode_rows(rows)

    def _create_rng(self, random_state: RandomStateLike) -> CounterRNG:
        """Create the generator of one method call. None falls back to the estimator's seed."""
        self._get_backend()  # `sample` has no input to check
        return CounterRNG(resolve_seed(self.random_state if random_state is None else random_state))

    def export_settings(self) -> SettingsDict:
        settings = super().export_settings()
        del settings["device"]  # a saved model opens on any machine
        if not settings.get("warm_start"):  # a saved model omits the default
            settings.pop("warm_start", None)
        seed = settings["random_state"]  # a RandomState has no JSON form
        return settings | {"random_state": int(seed) if isinstance(seed, Integral) else None}

    @classmethod
    def from_saved(cls, settings: Mapping[str, Any], attributes: Mapping[str, Any]) -> Self:
        estimator = super().from_saved(settings, attributes)
        estimator._record_settings(estimator.get_settings())
        return estimator

    @property
    def stack_(self) -> FittedModel:
        """The generative model of the run that trained this model."""
        return self._get_companion("stack")

    @property
    def autoencoder_(self) -> FittedModel:
        """The autoencoder of the run that trained this model."""
        return self._get_companion("autoencoder")

    def _get_companion(self, name: str) -> FittedModel:
        companions = self.__dict__.get("companions_", {})
        if name not in companions:
            raise AttributeError(f"this {type(self).__name__} was saved without {name}_")
        return companions[name]

    # Defaults for the `FittedModel` protocol.

    @property
    def max_width(self) -> int:
        return self.preprocessor_.width

    def compute_hidden_activations(self, rows: Float32Array) -> list[Float32Array]:
        """Return the means of each hidden layer for preprocessed `rows`."""
        return []

    def get_input_weights(self) -> InputWeights | None:
        """Return the first layer's weights, or None if no layer reads the input directly."""
        return None

    def get_submodels(self) -> Mapping[str, FittedModel]:
        """Return the separately trained parts by display name. Empty if there is only one."""
        return {}

    def describe_auto_settings(self) -> SettingsDict:
        """Return the values used for settings that may be "auto"."""
        return dict(self.chosen_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def share_on_device[T](model: T, device: str) -> T:
    """Return a model that shares the fitted state of `model`, but runs on `device`.

    A model without a `device`, such as a user's feature extractor, is returned as it is.
    """
    if getattr(model, "device", device) == device:
        return model
    shared = copy(model)
    vars(shared)["device"] = device
    return shared
