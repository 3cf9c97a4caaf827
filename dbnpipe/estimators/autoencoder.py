"""The autoencoder with one hidden layer."""

from copy import deepcopy
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from dbnpipe.backend import Float32Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.boltzmann.units import find_unit_kind
from dbnpipe.errors import InputError
from dbnpipe.estimators.encoder_base import (
    AutoencoderBase,
    EncoderDecoder,
    create_reconstruction_loss,
)
from dbnpipe.estimators.model import MODEL_FIELDS, OPTIONAL_MODEL_FIELDS
from dbnpipe.layers.dense import Dense
from dbnpipe.layers.network import Layer, Network
from dbnpipe.networks.regularized_autoencoder import RegularizedAutoencoderObjective
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import AutoencoderSettings
from dbnpipe.stack.levels import NetworkLevel
from dbnpipe.training.context import FitContext


@serializable(
    "Autoencoder", [*MODEL_FIELDS, "encoder_", "decoder_", "history_"], OPTIONAL_MODEL_FIELDS
)
class Autoencoder(AutoencoderBase[AutoencoderSettings]):
    """Autoencoder with one hidden layer, optionally denoising, contractive or sparse.

    The denoising criterion (Vincent and others, 2008), the contractive penalty (Rifai and others,
    2011) and the sparsity penalty can be combined. It can also be a layer of a `DBN`.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_inputs)
        A copy of the encoder's weights, with one column per preprocessed input column.
    encoder_, decoder_ : Network
        One layer each. With ``tied=True``, they share their weights.
    coefs_, intercepts_ : list of ndarray
        The weights and biases of the encoder and the decoder, as in scikit-learn's MLPs.
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import Autoencoder
    >>> X, _ = load_digits(return_X_y=True)
    >>> model = Autoencoder(16, noise=0.2, n_iter=2, random_state=0).fit(X)
    >>> model.transform(X).shape, model.reconstruct(X).shape
    ((1797, 16), (1797, 64))
    """

    settings_type = AutoencoderSettings
    __init__ = create_constructor(AutoencoderSettings)

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: MatrixLike = None,
        context: FitContext | None = None,
    ) -> Self:
        """Fit the preprocessing, and train the autoencoder by backpropagation.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.
        validation : array-like, sparse matrix or data frame, optional
            Rows that are evaluated after each epoch, and used for early stopping.
        context : FitContext, optional
            Checkpointing and the directory for temporary files.

        Returns
        -------
        self
        """
        with self._start_fit(
            X, sample_weight, y=y, validation=validation, context=context
        ) as session:
            settings = session.settings
            rows = session.data.rows
            rng = session.create_rng()
            if session.previous:
                networks = deepcopy(EncoderDecoder(self.encoder_, self.decoder_))
                if settings.tied:  # a saved model stores two copies
                    weights = networks.encoder.layers[0].coupling.weights
                    networks.decoder.layers[0].coupling = Dense(weights, transposed=True)
            else:
                activation = _choose_output_activation(session.data)
                networks = _create_networks(rows.shape[1], activation, settings, rng)
            networks = session.to_device(networks)
            network = networks.encoder + networks.decoder
            output_activation = network.layers[-1].activation
            loss = create_reconstruction_loss(settings.loss, output_activation, session.backend)
            objective = RegularizedAutoencoderObjective(network, loss, settings, rng)
            self._train_objective(
                session,
                objective,
                [rows],
                session.validation_rows,
                rng,
                lambda: session.to_host(networks).to_attributes(),
            )
            self.encoder_, self.decoder_ = session.to_host(networks)
        return self

    @property
    def components_(self) -> Float32Array:
        """A copy of the encoder's weights, of shape (n_components, n_inputs)."""
        return self.encoder_.layers[0].coupling.to_numpy().T

    def get_stack_level(self) -> NetworkLevel:
        """Return the fitted encoder as a level of a stack."""
        return NetworkLevel(self.encoder_)

    def _get_scaled_decoder(self) -> Network:
        whitener = self.preprocessor_.whitener
        return self.decoder_ + whitener.inverse_network_ if whitener else self.decoder_


def _choose_output_activation(data: PreprocessedData) -> str:
    """Return the activation whose range matches that of the rows."""
    if data.source_units is None:
        return "sigmoid" if data.preprocessor.in_unit_range else "identity"
    if not find_unit_kind(data.source_units.activation):
        raise InputError("an autoencoder cannot be stacked on categorical units")
    return data.source_units.activation


def _create_networks(
    input_count: int, output_activation: str, settings: AutoencoderSettings, rng: CounterRNG
) -> EncoderDecoder:
    hidden_count = settings.n_components
    encoder_layer = Layer.create_random(input_count, hidden_count, settings.activation, rng)
    if settings.tied:
        coupling = Dense(encoder_layer.coupling.weights, transposed=True)
        decoder_layer = Layer(coupling, np.zeros(input_count, np.float32), output_activation)
    else:
        decoder_layer = Layer.create_random(hidden_count, input_count, output_activation, rng)
    return EncoderDecoder(Network([encoder_layer]), Network([decoder_layer]))
