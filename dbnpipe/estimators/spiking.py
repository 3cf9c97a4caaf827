"""The spiking RBM."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from sklearn.metrics import accuracy_score

from dbnpipe.backend import CPU, Float32Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import LabelsLike, MatrixLike, Transformer, create_constructor
from dbnpipe.errors import InputError
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.model import MODEL_FIELDS, OPTIONAL_MODEL_FIELDS, Model
from dbnpipe.estimators.stack_base import requires_labels
from dbnpipe.preprocessing.labels import encode_labels, find_classes
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.protocols import InputWeights
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import SettingsDict, SpikingSettings
from dbnpipe.spiking.neurons import SpikingNetwork, Synapses
from dbnpipe.spiking.stdp import STDPObjective
from dbnpipe.training.batches import TrainingData
from dbnpipe.training.context import FitContext
from dbnpipe.utils.blockwise import Rows, map_blocks, subsample_evenly

ROW_SUM_SAMPLE_SIZE = 500  # rows from which the mean input activity is estimated


@serializable(
    "SpikingRBM", [*MODEL_FIELDS, "neurons_", "history_"], [*OPTIONAL_MODEL_FIELDS, "classes_"]
)
class SpikingRBM(Transformer, Model[SpikingSettings]):
    """RBM of leaky integrate-and-fire neurons (Neftci and others, 2014).

    Inputs are encoded as spike trains, and the weights are trained by spike-timing-dependent
    plasticity (STDP), an event-driven form of contrastive divergence. With ``labels=True``, there
    is one label neuron per class, and the model predicts.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_inputs)
        A copy of the weights between the hidden neurons and the preprocessed input columns.
    neurons_ : SpikingNetwork
        All weights and biases, and the neuron dynamics.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only with ``labels=True``.
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import SpikingRBM
    >>> X, y = load_digits(return_X_y=True)
    >>> model = SpikingRBM(16, labels=True, n_iter=1, random_state=0).fit(X, y)
    >>> model.transform(X).shape, model.decision_function(X).shape
    ((1797, 16), (1797, 10))
    """

    settings_type = SpikingSettings
    __init__ = create_constructor(SpikingSettings)

    neurons_: SpikingNetwork
    classes_: NDArray[Any]

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: MatrixLike | tuple[MatrixLike, LabelsLike] = None,
        context: FitContext | None = None,
    ) -> Self:
        """Fit the preprocessing, and train the network by STDP.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : array-like of shape (n_samples,), optional
            Class labels, used only with ``labels=True``. None or NaN marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.
        validation : array-like, sparse matrix, data frame or tuple of (X, y), optional
            Rows that are evaluated after each epoch, and used for early stopping.
        context : FitContext, optional
            Checkpointing and the directory for temporary files.

        Returns
        -------
        self
        """
        X_validation, y_validation = (
            validation if isinstance(validation, tuple) else (validation, None)
        )
        with self._start_fit(
            X, sample_weight, y=y, validation=X_validation, context=context
        ) as session:
            settings = session.settings
            if not self.preprocessor_.in_unit_range:
                raise InputError(
                    "firing rates need values in [0, 1]; set preprocess.scale to columns or range, "
                    "without whitening"
                )
            data = self._create_training_data(session, y)
            validation_data = self._create_validation_data(session, y_validation)
            rng = session.create_rng()
            mean_row_sum = _estimate_mean_row_sum(session.data)
            self.neurons_ = self._create_network(mean_row_sum, settings, rng)
            if session.previous:
                fitted = deepcopy(session.previous.neurons_)
                self.neurons_ = replace(self.neurons_, synapses=fitted.synapses, bias=fitted.bias)
            objective = STDPObjective(self.neurons_, settings, mean_row_sum, rng)
            self._train_objective(session, objective, data, validation_data, rng)
        return self

    def _get_default_preprocessing(self, settings: SpikingSettings, start: object) -> SettingsDict:
        return {"scale": "columns"}

    def _create_training_data(
        self, session: FitSession[SpikingSettings], y: LabelsLike
    ) -> TrainingData:
        """Return the rows and, with ``labels=True``, their class indices. Set `classes_`."""
        rows = session.data.rows
        if not session.settings.labels:
            self.__dict__.pop("classes_", None)
            return [rows]
        if not session.previous or y is None:  # `find_classes` rejects None
            self.classes_ = find_classes(y)
        return [rows, encode_labels(y, self.classes_, rows.shape[0])]

    def _create_validation_data(
        self, session: FitSession[SpikingSettings], y: LabelsLike
    ) -> TrainingData | None:
        if session.validation is None or y is None or not session.settings.labels:
            return session.validation_rows
        rows = session.validation.rows
        return [rows, encode_labels(y, self.classes_, rows.shape[0], ignore_unknown=True)]

    def _create_network(
        self, mean_row_sum: float, settings: SpikingSettings, rng: CounterRNG
    ) -> SpikingNetwork:
        hidden_count = settings.n_components
        population_sizes = [self.preprocessor_.width]
        if settings.labels:
            population_sizes.append(len(self.classes_))
        # The spikes of a typical row then change a membrane potential by about its threshold.
        weight_std = settings.threshold / math.sqrt(1 + mean_row_sum)
        synapses = []
        for size in population_sizes:
            weights = CPU.pack_matrix(rng.sample_normal((size, hidden_count), weight_std))
            synapses.append(Synapses(weights, bias=np.zeros(size, np.float32)))
        return SpikingNetwork(
            synapses,
            bias=np.zeros(hidden_count, np.float32),
            step_count=settings.n_read_steps,
            # Inference has the same firing rates as training, for another number of steps.
            max_spikes=settings.max_spikes * settings.n_read_steps // settings.n_steps,
            leak=settings.leak,
            threshold=settings.threshold,
            refractory=settings.refractory,
        )

    def transform(self, X: MatrixLike) -> Float32Array:
        """Compute the firing rates of the hidden neurons.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        rates : ndarray of shape (n_samples, n_components)
            As fractions of the highest possible rate.
        """
        rows = self._make_lazy_view(X)
        return self._apply_by_block(self.compute_features, rows, self._n_features_out)

    def reconstruction_error(self, X: MatrixLike) -> Float32Array:
        """Compute each row's squared error in the firing rates, after one pass up and down.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        errors : ndarray of shape (n_samples,)
        """

        def compute_errors(rows: Float32Array) -> Float32Array:
            hidden_spikes = self.neurons_.infer_hidden_spikes(rows)
            return self.neurons_.compute_reconstruction_errors(rows, hidden_spikes)[:, None]

        return self._apply_by_block(compute_errors, self._make_lazy_view(X), 1)[:, 0]

    @requires_labels
    def decision_function(self, X: MatrixLike) -> Float32Array:
        """Count the spikes of each label neuron.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        scores : ndarray of shape (n_samples, n_classes)
            The spike counts, each plus a term in (-1/2, 1/2) that breaks ties.
        """
        rows = self._make_lazy_view(X)
        return self._apply_by_block(self._compute_class_scores, rows, len(self.classes_))

    @requires_labels
    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Return the class whose label neuron fires most, as an array of shape (n_samples,)."""
        class_indices = self.decision_function(X).argmax(axis=1)
        return self.classes_[class_indices]

    @requires_labels
    def score(self, X: MatrixLike, y: LabelsLike) -> float:
        """Return the accuracy of `predict` on the rows `X` with the labels `y`."""
        return float(accuracy_score(y, self.predict(X)))

    def _apply_by_block(
        self, compute: Callable[[Float32Array], Float32Array], rows: Rows, output_count: int
    ) -> Float32Array:
        return map_blocks(
            rows, output_count, lambda block, out: np.copyto(out, compute(block)), self.max_width
        )

    def _compute_class_scores(self, rows: Float32Array) -> Float32Array:
        return self.neurons_.compute_class_scores(self.neurons_.infer_hidden_spikes(rows))

    @property
    def components_(self) -> Float32Array:
        """A copy of the input weights, of shape (n_components, n_inputs)."""
        return self.neurons_.synapses[0].weights.to_numpy().T

    @property
    def _n_features_out(self) -> int:
        return len(self.neurons_.bias)

    # The protocols of `dbnpipe.protocols`.

    @property
    def max_width(self) -> int:
        return self.neurons_.step_count * max(self.neurons_.synapses[0].weights.shape)

    def compute_features(self, rows: Float32Array) -> Float32Array:
        """Return the firing rates for preprocessed `rows`, of shape (n_samples, n_components)."""
        return self.neurons_.compute_firing_rates(self.neurons_.infer_hidden_spikes(rows))

    def compute_hidden_activations(self, rows: Float32Array) -> list[Float32Array]:
        return [self.compute_features(rows)]

    def get_input_weights(self) -> InputWeights:
        return InputWeights(self.components_)


def _estimate_mean_row_sum(data: PreprocessedData) -> float:
    sample = subsample_evenly(data.without_zero_weights.rows, ROW_SUM_SAMPLE_SIZE)[:]
    return float(sample.sum(axis=1).mean())
