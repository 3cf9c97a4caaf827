"""The base classes of the estimators that encode rows with a feed-forward network."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from dbnpipe.backend import CPU, Backend, Float32Array, Float64Array
from dbnpipe.backend.devices import transfer_model
from dbnpipe.base import MatrixLike, Transformer
from dbnpipe.errors import InputError
from dbnpipe.estimators.network_utils import (
    compute_layer_activations,
    get_coupling_weights,
    map_network,
    run_network,
)
from dbnpipe.estimators.network_weights import LayerArrays, NetworkModel, export_layer
from dbnpipe.layers.network import Network
from dbnpipe.networks.losses import ReconstructionLoss
from dbnpipe.protocols import InputWeights
from dbnpipe.settings import TrainingSettings
from dbnpipe.utils.blockwise import iterate_blocks


class EncoderDecoder(NamedTuple):
    """The two networks of an autoencoder."""

    encoder: Network
    decoder: Network

    def to_attributes(self) -> dict[str, Network]:
        """Return the networks by the names of an estimator's attributes."""
        return {"encoder_": self.encoder, "decoder_": self.decoder}


class EncoderBase[Settings: TrainingSettings](Transformer, NetworkModel[Settings]):
    """An estimator whose `fit` sets `encoder_`, from preprocessed rows to latent vectors.

    Any fitted subclass can be the `start` of a `DBNClassifier` or a `DBNRegressor`.
    """

    encoder_: Network

    def transform(self, X: MatrixLike) -> Float32Array:
        """Compute the latent vector of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        latent : ndarray of shape (n_samples, latent_size)
        """
        rows = self.check_input(X)
        return run_network(self.encoder_, self.preprocessor_, rows, self._get_backend())

    def _export_layers(self) -> list[LayerArrays]:
        return list(map(export_layer, self.encoder_.layers))

    @property
    def latent_size(self) -> int:
        """The length of a latent vector."""
        return self.encoder_.sizes[-1]

    @property
    def _n_features_out(self) -> int:
        return self.latent_size

    # The protocols of `dbnpipe.protocols`.

    @property
    def max_width(self) -> int:
        return max(self.encoder_.sizes)

    def compute_features(self, rows: Float32Array) -> Float32Array:
        """Return the latent vectors of preprocessed `rows`, of shape (n_samples, latent_size)."""
        return map_network(self.encoder_, rows, self._get_backend())

    def compute_hidden_activations(self, rows: Float32Array) -> list[Float32Array]:
        return compute_layer_activations(self.encoder_.layers, rows, self._get_backend())

    def get_input_weights(self) -> InputWeights:
        return get_coupling_weights(self.encoder_.layers[0].coupling)


class AutoencoderBase[Settings: TrainingSettings](EncoderBase[Settings]):
    """An encoder whose `fit` also sets `decoder_`, which reconstructs the rows."""

    decoder_: Network

    def inverse_transform(self, X: ArrayLike) -> NDArray[Any]:
        """Decode latent vectors.

        Parameters
        ----------
        X : array-like of shape (n_samples, latent_size)

        Returns
        -------
        rows : ndarray of shape (n_samples, n_features)
            In the units of the raw data.
        """
        check_is_fitted(self)
        latent = check_array(X, dtype=np.float32, order="C")
        scaled_rows = map_network(self._get_scaled_decoder(), latent, self._get_backend())
        return self.preprocessor_.unscale_rows(scaled_rows)

    def reconstruct(self, X: MatrixLike) -> NDArray[Any]:
        """Encode each row and decode it again.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        reconstructions : ndarray of shape (n_samples, n_features)
            In the units of the raw data.
        """
        rows = self.check_input(X)
        network = self._get_full_network()
        scaled_rows = run_network(network, self.preprocessor_, rows, self._get_backend())
        return self.preprocessor_.unscale_rows(scaled_rows)

    def score_samples(self, X: MatrixLike) -> Float64Array:
        """Compute the negative squared reconstruction error of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        scores : ndarray of shape (n_samples,)
            Summed over the observed values, in scaled units. Anomalies have low scores.
        """
        rows = self.check_input(X)
        preprocessor = self.preprocessor_
        backend = self._get_backend()
        network = transfer_model(self._get_full_network(), CPU, backend)
        scores = np.empty(rows.shape[0])
        for block in iterate_blocks(len(scores), max(rows.shape[1], *network.sizes)):
            block_rows = rows[block]
            targets = preprocessor.scale_rows(block_rows)
            inputs = backend.to_device(preprocessor.whiten_rows(targets))
            reconstructions = backend.to_host(network.forward(inputs))
            errors = preprocessor.compute_squared_errors(block_rows, targets, reconstructions)
            scores[block] = -errors.sum(axis=1, dtype=float)
        return scores - preprocessor.compute_squared_excess(rows)

    def _export_layers(self) -> list[LayerArrays]:
        return list(map(export_layer, (self.encoder_ + self.decoder_).layers))

    def _get_scaled_decoder(self) -> Network:
        """Return the network from latent vectors to scaled, but not whitened, rows."""
        return self.decoder_

    def _get_full_network(self) -> Network:
        """Return the network from preprocessed rows to their scaled reconstructions."""
        return self.encoder_ + self._get_scaled_decoder()

    # The protocols of `dbnpipe.protocols`.

    @property
    def max_width(self) -> int:
        return max(self._get_full_network().sizes)

    def compute_anomaly_scores(self, X: MatrixLike) -> Float64Array:
        """Return the squared reconstruction error of each row, of shape (n_samples,)."""
        return -self.score_samples(X)

    def reconstruct_scaled(self, rows: Float32Array) -> Float32Array:
        """Reconstruct preprocessed `rows`, in scaled but not whitened units."""
        return map_network(self._get_full_network(), rows, self._get_backend())


def create_reconstruction_loss(
    loss_name: str, output_activation: str, backend: Backend = CPU
) -> ReconstructionLoss:
    """Create the loss of a `loss` setting. "auto" is the cross-entropy for sigmoid outputs."""
    is_sigmoid = output_activation == "sigmoid"
    if loss_name == "cross_entropy" and not is_sigmoid:
        raise InputError(
            "loss='cross_entropy' needs Bernoulli visible units and data in [0, 1], but the "
            f"output activation is {output_activation!r}"
        )
    is_squared = loss_name == "squared" or not is_sigmoid
    return ReconstructionLoss(output_activation, is_squared, backend=backend)
