"""The deep belief network."""

from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.backend.cpu import derive_key
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.errors import InputError
from dbnpipe.estimators.autoencoder import Autoencoder
from dbnpipe.estimators.boltzmann_base import MAX_AUTO_GAIN, get_default_preprocessing
from dbnpipe.estimators.callbacks import create_snapshot
from dbnpipe.estimators.convolutional import ConvolutionalRBM
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.initialization.unrolling import LayerEstimator, unroll_encoder
from dbnpipe.estimators.model import MODEL_FIELDS, OPTIONAL_MODEL_FIELDS, share_on_device
from dbnpipe.estimators.network_weights import LayerArrays, NetworkModel, export_layer
from dbnpipe.estimators.rbm import RBM
from dbnpipe.estimators.stack_base import StackEstimator
from dbnpipe.estimators.warm_starts import get_architecture, select_settings
from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
from dbnpipe.protocols import FittedModel, InputWeights
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import (
    DBNSettings,
    NetworkSettings,
    SettingsDict,
    count_reused_layers,
    parse_settings,
    settings_to_dict,
)
from dbnpipe.settings.dbn import get_stack_preprocessing
from dbnpipe.stack.levels import Level
from dbnpipe.stack.machine_stack import Stack, compute_level_outputs
from dbnpipe.training.context import FitContext
from dbnpipe.utils.blockwise import materialize_rows

LAYER_ESTIMATORS: dict[type, type[LayerEstimator]] = {
    cls.settings_type: cls for cls in (RBM, ConvolutionalRBM, Autoencoder)
}


@serializable("DBN", [*MODEL_FIELDS, "rbms_"], OPTIONAL_MODEL_FIELDS)
class DBN(StackEstimator[DBNSettings], NetworkModel[DBNSettings]):
    """Deep belief network, trained greedily layer by layer (Hinton, Osindero and Teh, 2006).

    Each layer is an RBM, a convolutional RBM or an autoencoder, and is trained on the hidden means
    of the layer below. The defaults suit pretraining; for a generative model, use those of `RBM`.

    Attributes
    ----------
    rbms_ : list of RBM, ConvolutionalRBM or Autoencoder
        The fitted layers, from the bottom up.
    coefs_, intercepts_ : list of ndarray
        The weights and biases of the network that computes `transform` for complete rows.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only with ``labels=True``.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import DBN
    >>> X, _ = load_digits(return_X_y=True)
    >>> dbn = DBN((32, 8), n_iter=2, random_state=0).fit(X)
    >>> dbn.transform(X).shape
    (1797, 8)
    """

    settings_type = DBNSettings
    __init__ = create_constructor(DBNSettings)

    rbms_: list[LayerEstimator]
    is_for_pretraining = True

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: MatrixLike = None,
        start: DBN | None = None,
        context: FitContext | None = None,
    ) -> Self:
        """Fit the preprocessing, and train the layers from the bottom up.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : array-like of shape (n_samples,), optional
            Class labels, used only with ``labels=True``. None or NaN marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.
        validation : array-like, sparse matrix or data frame, optional
            Rows that are evaluated after each epoch, and used for early stopping.
        start : DBN, optional
            A fitted DBN whose preprocessing and layers are copied. Only the layers above them are
            trained.
        context : FitContext, optional
            Checkpointing and the directory for temporary files.

        Returns
        -------
        self
        """
        if not isinstance(start, DBN | None):
            raise InputError(f"start must be a DBN, got {type(start).__name__}")
        with self._start_fit(
            X, sample_weight, y=y, validation=validation, context=context, start=start
        ) as session:
            settings = session.settings
            if settings.gain == "auto" and not self.preprocessor_.in_unit_range:
                settings.gain = MAX_AUTO_GAIN  # on standardized data, small weights hardly grow
            previous = session.previous
            if previous:
                settings.layers = tuple(previous.sizes)
                self.chosen_.pop("layers", None)
            layers = _copy_layers(start, settings) if start and not previous else []
            for layer_number in range(len(layers) + 1, settings.depth + 1):
                inputs = _compute_layer_inputs(layers, session.data, session)
                validation_inputs = None
                if session.validation:
                    validation_inputs = _compute_layer_inputs(layers, session.validation, session)
                layer = _create_layer(settings, layer_number)
                if previous:
                    layer = _resume_layer(previous.rbms_[layer_number - 1], layer)
                context = session.context.configure_callbacks(
                    stage_format=f"layer {layer_number}: {{}}",
                    wrap_snapshot=lambda top: create_snapshot(self, {"rbms_": [*layers, top]}),
                )
                if layer_number < settings.depth:
                    context = context.create_pretraining_context()
                layer.fit(inputs, y, validation=validation_inputs, context=context)
                layers.append(layer)
            self.rbms_ = layers
        return self

    def _get_default_preprocessing(self, settings: DBNSettings, start: object) -> SettingsDict:
        values = settings.get_layer_values(1)
        return get_default_preprocessing(values["visible"]) | get_stack_preprocessing(values)

    def _get_levels(self) -> list[Level]:
        return [layer.get_stack_level() for layer in self.rbms_]

    def _export_layers(self) -> list[LayerArrays]:
        try:
            return list(map(export_layer, unroll_encoder(self.rbms_).layers))
        except InputError as error:  # `hasattr` must not raise
            raise AttributeError(f"this DBN has no equivalent MLP: {error}") from None

    @property
    def classes_(self) -> NDArray[Any]:
        """The class labels of the top RBM."""
        return self.rbms_[-1].classes_

    @property
    def sizes(self) -> list[int]:
        """The number of hidden units, or of filters, in each fitted layer."""
        return [layer.n_components for layer in self.rbms_]

    def compute_anomaly_scores(self, X: MatrixLike) -> Float64Array:
        """Return the anomaly scores of the first layer. Higher is more anomalous."""
        return share_on_device(self.rbms_[0], self.device).compute_anomaly_scores(X)

    def compute_features(self, rows: Float32Array) -> Float32Array:
        """Concatenate the hidden means of all layers, for preprocessed `rows`."""
        return np.hstack(self.compute_hidden_activations(rows))

    def compute_hidden_activations(self, rows: Float32Array) -> list[Float32Array]:
        return compute_level_outputs(self._get_stack().transfer_to(self._get_backend()), rows)

    def get_input_weights(self) -> InputWeights | None:
        return self.rbms_[0].get_input_weights()

    def get_submodels(self) -> Mapping[str, FittedModel]:
        numbered_layers = enumerate(self.rbms_, 1)
        return {f"{type(layer).__name__} {number}": layer for number, layer in numbered_layers}

    def describe_auto_settings(self) -> SettingsDict:
        return {"layers": self.sizes} | super().describe_auto_settings()


def _copy_layers(start: DBN, settings: DBNSettings) -> list[LayerEstimator]:
    assert settings.layers != "auto"
    layer_count = count_reused_layers(start.sizes, settings.layers[: len(start.rbms_)])
    layers = deepcopy(start.rbms_[:layer_count])
    if hasattr(layers[-1], "classes_") and layer_count < settings.depth:
        raise InputError("no layer can be added above an RBM that was trained with labels")
    return layers


def _create_layer(settings: DBNSettings, layer_number: int) -> LayerEstimator:
    layer_settings = settings.get_layer_settings(layer_number)
    return LAYER_ESTIMATORS[type(layer_settings)](
        **settings_to_dict(layer_settings),
        preprocess=settings.preprocess if layer_number == 1 else None,
        validation_fraction=settings.validation_fraction,
        random_state=derive_key(settings.random_state, layer_number) % 2**32,
        verbose=settings.verbose,
        device=settings.device,
    )


def _resume_layer(fitted: LayerEstimator, new: LayerEstimator) -> LayerEstimator:
    """Return a warm-starting copy of `fitted`, with the training settings of `new`."""
    names = fitted.get_params().keys() - get_architecture(fitted.get_settings()).keys()
    parameters = select_settings(new.get_params(), names)
    return copy(fitted).set_params(**parameters | {"warm_start": True})


def _compute_layer_inputs(
    lower_layers: Sequence[LayerEstimator], data: PreprocessedData, session: FitSession[DBNSettings]
) -> PreprocessedData:
    """Pass `data` through `lower_layers`, to get the training data of the next layer."""
    if not lower_layers:
        return data
    levels = [layer.get_stack_level() for layer in lower_layers]
    stack = Stack(data.preprocessor, levels).transfer_to(session.backend)
    units = levels[-1].output_units
    rows = materialize_rows(
        data.rows,
        len(units),
        lambda block: compute_level_outputs(stack, block, first_level=-1)[0],
        max_width=max(level.max_width for level in levels),
        scratch_directory=session.context.scratch_directory,
    )
    identity = Preprocessor(
        column_count=len(units),
        scaling="none",
        min_value=0,
        max_value=1,
        image_shape=getattr(lower_layers[-1], "image_above_", None),
    )
    return PreprocessedData(
        identity, rows, scaled_rows=rows, sample_weight=data.sample_weight, source_units=units
    )


def pretrain_stack[S: NetworkSettings](
    session: FitSession[S], default_settings: SettingsDict
) -> DBN:
    """Fit the DBN that a network's `pretrain` setting describes, to the network's rows."""
    values = default_settings | (session.settings.pretrain or {})
    settings = parse_settings(DBNSettings, values, "pretrain.")
    if settings.labels:
        raise InputError("pretrain.labels needs a DBN fitted with y; pass that DBN as start")
    return session.fit_submodel(DBN, settings_to_dict(settings))


def select_pretrained_layers(stack: DBN, settings: NetworkSettings) -> list[LayerEstimator]:
    """Return the layers of `stack` that initialize a network with the given `layers` setting."""
    return stack.rbms_[: count_reused_layers(stack.sizes, settings.layers)]
