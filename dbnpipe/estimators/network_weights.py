"""The weights of a feed-forward estimator, in the layout of scikit-learn's MLPs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from dbnpipe.backend import Float32Array
from dbnpipe.base import MatrixLike
from dbnpipe.estimators.model import Model
from dbnpipe.layers.convolution import Convolution
from dbnpipe.layers.network import Layer
from dbnpipe.settings import TrainingSettings


class LayerArrays(NamedTuple):
    """Copies of the parameters of one layer."""

    weights: Float32Array
    bias: Float32Array
    activation: str


class NetworkModel[Settings: TrainingSettings](Model[Settings]):
    """A model whose outputs are those of a sequence of layers. It defines `_export_layers`."""

    def _export_layers(self) -> list[LayerArrays]:
        """Return the layers that follow `compute_network_inputs`."""
        raise NotImplementedError

    def compute_network_inputs(self, X: MatrixLike) -> Float32Array:
        """Compute the inputs of the first layer of `coefs_`.

        These are the preprocessed rows or, in a classifier or a regressor, any features of a frozen
        model or any embeddings.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        inputs : ndarray of shape (n_samples, n_inputs)
        """
        return np.array(self._make_lazy_view(X)[:])

    @property
    def coefs_(self) -> list[Float32Array]:
        """Read-only copies of each layer's weights, of shape (n_inputs, n_outputs).

        A convolution has the shape (filter_size, filter_size, n_channels, n_filters).
        """
        return [_make_read_only(layer.weights) for layer in self._export_layers()]

    @property
    def intercepts_(self) -> list[Float32Array]:
        """Read-only copies of each layer's biases, of shape (n_outputs,) or (n_filters,)."""
        return [_make_read_only(layer.bias) for layer in self._export_layers()]

    @property
    def activations_(self) -> list[str]:
        """Each layer's activation: "identity", "sigmoid", "tanh", "relu" or "softmax"."""
        return [layer.activation for layer in self._export_layers()]


def export_layer(layer: Layer) -> LayerArrays:
    """Copy the parameters of a dense or a convolutional host layer."""
    weights = layer.coupling.to_numpy()
    if isinstance(layer.coupling, Convolution):
        weights = weights.reshape(*layer.coupling.filter_shape, -1)
    return LayerArrays(weights, layer.bias.copy(), layer.activation)


def merge_members(members: Sequence[Sequence[Layer]]) -> list[LayerArrays]:
    """Return one MLP that maps the concatenated inputs of dense `members` to their mean output."""
    merged = []
    for depth, layers in enumerate(zip(*members, strict=True), start=1):
        weights, biases, activations = zip(*map(export_layer, layers), strict=True)
        if depth < len(members[0]):
            merged.append(LayerArrays(block_diag(*weights), np.hstack(biases), activations[0]))
        else:
            mean_weights = np.vstack(weights) / len(members)
            merged.append(LayerArrays(mean_weights, np.mean(biases, axis=0), activations[0]))
    return merged


def _make_read_only(array: Float32Array) -> Float32Array:
    array.flags.writeable = False
    return array
