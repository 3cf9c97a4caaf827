"""The fitted state of the classifier and the regressor, and inference with it."""

from copy import copy
from functools import partial
from typing import Self

import numpy as np

from dbnpipe.backend import Float32Array
from dbnpipe.base import MatrixLike
from dbnpipe.estimators.feature_extractor import FrozenExtractor
from dbnpipe.estimators.network_utils import (
    compute_layer_activations,
    get_coupling_weights,
    map_ensemble,
    map_network,
    run_network,
)
from dbnpipe.estimators.network_weights import (
    LayerArrays,
    NetworkModel,
    export_layer,
    merge_members,
)
from dbnpipe.layers.embedding import Embedding
from dbnpipe.layers.network import Network
from dbnpipe.preprocessing.embedding_encoder import EmbeddingEncoder
from dbnpipe.protocols import FeatureExtractor, InputWeights
from dbnpipe.settings import ClassifierSettings
from dbnpipe.utils.blockwise import Rows


class SupervisedNetworks(NetworkModel[ClassifierSettings]):
    """One network on preprocessed rows or on extracted features, or an embedding ensemble."""

    networks_: list[Network]
    extractor_: FrozenExtractor | None = None
    embedding_encoder_: EmbeddingEncoder | None = None

    def _compute_outputs(self, X: MatrixLike) -> Float32Array:
        """Return the network's linear outputs for raw rows."""
        rows = self.check_input(X)
        backend = self._get_backend()
        if self.embedding_encoder_:
            encode = partial(self.embedding_encoder_.transform, self.preprocessor_)
            return map_ensemble(self.networks_, rows, backend, encode)
        if not self.extractor_:
            return run_network(self.network_, self.preprocessor_, rows, backend)

        def compute_inputs(block: Rows) -> Float32Array:
            return self._apply_extractor(self.preprocessor_.transform(block))

        return map_network(self.network_, rows, backend, compute_inputs, self.max_width)

    def _apply_extractor(self, rows: Float32Array) -> Float32Array:
        if not self.extractor_:
            return rows
        return self.extractor_.share_on_device(self.device).transform(rows)

    def compute_network_inputs(self, X: MatrixLike) -> Float32Array:
        if not self.embedding_encoder_:
            return self._apply_extractor(super().compute_network_inputs(X))
        rows = self.check_input(X)
        encode = partial(self.embedding_encoder_.transform, self.preprocessor_)
        backend = self._get_backend()
        embeddings = [Network(network.layers[:1]) for network in self.networks_]
        return np.hstack([map_network(network, rows, backend, encode) for network in embeddings])

    def _export_layers(self) -> list[LayerArrays]:
        if self.embedding_encoder_:
            *hidden, output = merge_members([network.layers[1:] for network in self.networks_])
        else:
            *hidden, output = map(export_layer, self.network_.layers)
        return [*hidden, self._convert_output_layer(output)]

    def _convert_output_layer(self, layer: LayerArrays) -> LayerArrays:
        """Return the linear output `layer` as scikit-learn's MLP of this task would have it."""
        raise NotImplementedError

    @property
    def network_(self) -> Network:
        """The only network, or the first member of an ensemble."""
        return self.networks_[0]

    def get_validation_model(self) -> Self:
        """Return the part of this model that was not trained on the validation rows of a run.

        That is the first member of an ensemble, and all of any other model.
        """
        if len(self.networks_) == 1:
            return self
        model = copy(self)
        model.networks_ = self.networks_[:1]
        return model

    @property
    def frozen_model(self) -> FeatureExtractor | None:
        """The pretrained model that computes the network's inputs, if there is one."""
        return self.extractor_.model if self.extractor_ else None

    # The protocols of `dbnpipe.protocols`.

    @property
    def max_width(self) -> int:
        extractor_width = self.extractor_.max_width if self.extractor_ else 0
        return max(extractor_width, *self.network_.sizes)

    def compute_hidden_activations(self, rows: Float32Array) -> list[Float32Array]:
        if self.embedding_encoder_:  # it reads raw rows
            return []
        inputs = self._apply_extractor(rows)
        return compute_layer_activations(self.network_.layers[:-1], inputs, self._get_backend())

    def get_input_weights(self) -> InputWeights | None:
        coupling = self.network_.layers[0].coupling
        if isinstance(coupling, Embedding):
            return None
        input_weights = get_coupling_weights(coupling)
        if not self.extractor_:
            return input_weights
        if not self.extractor_.includes_rows:
            return None
        return InputWeights(input_weights.weights[:, : self.preprocessor_.width])
