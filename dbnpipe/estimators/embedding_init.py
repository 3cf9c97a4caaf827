"""The initial weights of an embedding network: random, or partly those of an RBM."""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dbnpipe.backend import CPU, EmbeddingKind, Float32Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.estimators.dbn import pretrain_stack
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.initialization.unrolling import unroll_encoder
from dbnpipe.layers.embedding import Embedding
from dbnpipe.layers.network import Layer, Network
from dbnpipe.preprocessing.embedding_encoder import EmbeddingEncoder
from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
from dbnpipe.settings import ClassifierSettings

GAIN = 4.0
LEVEL_DECAY = 0.7
INITIAL_STDS = {EmbeddingKind.LINEAR: 0.5, EmbeddingKind.SPLINE: 0.2, EmbeddingKind.LOOKUP: 0.3}

RBM_BATCH_SIZE = 64
RBM_STEP_COUNT = 400
MAX_RBM_EPOCHS = 20
RBM_SETTINGS = {
    "visible": "gaussian",
    "hidden": "rectified",
    "optimizer": "adamw",
    "learning_rate": 0.003,
    "schedule": "linear",
    "batch_size": RBM_BATCH_SIZE,
}


def create_hidden_network(
    encoder: EmbeddingEncoder, sample: Float32Array, settings: ClassifierSettings, rng: CounterRNG
) -> Network:
    """Create a random embedding layer, followed by the random dense `settings.layers`.

    `sample` has the inputs of labeled rows. The table rows that it does not use start at zero, so
    that a value which never occurs in training has no effect on a prediction.
    """
    inputs = encoder.create_layout_inputs()
    kinds, _, first_rows, row_counts = inputs.T
    stds = np.array([INITIAL_STDS[kind] for kind in kinds]).repeat(row_counts)
    stds[first_rows[(kinds == EmbeddingKind.LINEAR) & ~sample.any(axis=0)]] = 0
    for index in np.flatnonzero(kinds == EmbeddingKind.LOOKUP):
        absent_codes = np.setdiff1d(np.arange(row_counts[index]), sample[:, index].astype(int))
        stds[first_rows[index] + absent_codes] = 0
    table = rng.sample_normal((len(stds), int(settings.embedding)), 1 / GAIN) * stds[:, None]
    embedding = Embedding(CPU.pack_matrix(table), inputs, GAIN, LEVEL_DECAY)

    assert isinstance(settings.layers, tuple)
    sizes = [embedding.shape[1], *settings.layers]
    layers = [Layer(embedding, np.zeros(sizes[0], np.float32), "identity")]
    for input_count, output_count in pairwise(sizes):
        weights = rng.sample_normal((input_count, output_count), 1 / math.sqrt(input_count))
        layers.append(Layer.from_arrays(weights, np.zeros(output_count), settings.activation))
    return Network(layers)


def pretrain_first_layer(
    session: FitSession[ClassifierSettings], hidden: Network, sample: Float32Array
) -> Network:
    """Train an RBM on the embeddings of `sample`, and return both as the first two layers."""
    embedding_layer = deepcopy(hidden.layers[0])
    rows = Network([embedding_layer]).forward(sample)
    minimum, maximum = CPU.compute_value_range(rows)
    identity = Preprocessor(rows.shape[1], min_value=minimum, max_value=maximum)
    epoch_count = min(math.ceil(RBM_STEP_COUNT * RBM_BATCH_SIZE / len(rows)), MAX_RBM_EPOCHS)
    context = replace(session.context, callbacks=None)  # this RBM cannot read raw rows
    data = PreprocessedData(identity, rows, rows)
    stack = pretrain_stack(
        replace(session, data=data, validation=None, context=context),
        RBM_SETTINGS | {"n_iter": epoch_count, "layers": hidden.sizes[2:3]},
    )
    return Network([embedding_layer]) + unroll_encoder(stack.rbms_[:1])


def mix_pretrained_weights(hidden: Network, pretrained: Network, fraction: float) -> Network:
    """Return `hidden` with the embedding of `pretrained`, and `fraction` of its dense weights."""
    if not fraction:
        return hidden
    embedding_layer, rbm_layer = deepcopy(pretrained.layers)
    _, random_layer, *upper_layers = hidden.layers
    weights = fraction * rbm_layer.coupling.to_numpy()
    weights += (1 - fraction) * random_layer.coupling.to_numpy()
    mixed_layer = Layer.from_arrays(weights, fraction * rbm_layer.bias, random_layer.activation)
    return Network([embedding_layer, mixed_layer, *upper_layers])
