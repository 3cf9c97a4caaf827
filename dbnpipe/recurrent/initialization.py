"""The initial parameters of a recurrent network."""

import math
from collections.abc import Callable

import numpy as np

from dbnpipe.backend import CPU, Float64Array, PackedMatrix
from dbnpipe.layers.recurrent import LSTM_GATE_COUNT, Recurrent
from dbnpipe.preprocessing.step_encoder import StepEncoder
from dbnpipe.recurrent.network import RecurrentNetwork
from dbnpipe.settings.sequences import RecurrentSettings, TokenSettings

EMBEDDING_STD = 0.1
FORGET_BIAS = 1.0

# Draws the weights of "embeddings", "inputs", "recurrence" or "readout", of the given shape.
type Initializer = Callable[[np.random.Generator, str, tuple[int, int]], Float64Array]


def draw_default_weights(
    generator: np.random.Generator, role: str, shape: tuple[int, int]
) -> Float64Array:
    if role == "embeddings":
        return generator.normal(0, EMBEDDING_STD, shape)
    return generator.uniform(-1, 1, shape) / math.sqrt(shape[0])


def draw_slot_filling_weights(
    generator: np.random.Generator, role: str, shape: tuple[int, int]
) -> Float64Array:
    return generator.uniform(-0.2, 0.2, shape)


def draw_sentiment_weights(
    generator: np.random.Generator, role: str, shape: tuple[int, int]
) -> Float64Array:
    if role == "embeddings":
        return generator.uniform(0, 0.01, shape)
    if role == "readout":
        return generator.normal(0, 0.01, shape)
    size = shape[0]  # each square block is orthogonal
    blocks = generator.normal(size=(math.ceil(shape[1] / size), size, size))
    return np.hstack(list(np.linalg.qr(blocks).Q))[:, : shape[1]]


def draw_music_weights(
    generator: np.random.Generator, role: str, shape: tuple[int, int]
) -> Float64Array:
    return generator.normal(0, 0.0001, shape)


def create_network(
    settings: RecurrentSettings,
    encoder: StepEncoder,
    readout: str,
    output_count: int,
    tutorial_initializer: Initializer,
    generator: np.random.Generator,
) -> RecurrentNetwork:
    """Create a network for the steps that `encoder` gives. See `RecurrentNetwork.readout`."""
    is_tutorial = settings.weight_init == "tutorial"
    initializer = tutorial_initializer if is_tutorial else draw_default_weights

    def draw_matrix(role: str, input_count: int, output_count: int) -> PackedMatrix:
        return CPU.pack_matrix(initializer(generator, role, (input_count, output_count)))

    embeddings = None
    window = 1
    input_count = encoder.feature_width
    if encoder.vocabulary and isinstance(settings, TokenSettings):
        row_count = encoder.vocabulary.row_count
        embeddings = draw_matrix("embeddings", row_count, settings.embedding_size)
        if settings.normalize_embeddings:
            CPU.normalize_rows(embeddings, np.arange(row_count))
        window = settings.window
        input_count += window * settings.embedding_size

    is_lstm = settings.cell == "lstm"
    is_bidirectional = isinstance(settings, TokenSettings) and settings.bidirectional
    layers = []
    for unit_count in settings.layers:
        gate_width = unit_count * (LSTM_GATE_COUNT if is_lstm else 1)
        directions = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            direction = Recurrent(
                "lstm" if is_lstm else settings.activation,
                is_reversed,
                draw_matrix("inputs", input_count, gate_width),
                draw_matrix("recurrence", unit_count, gate_width),
                np.zeros(gate_width, np.float32),
            )
            if is_lstm and not is_tutorial:
                direction.bias[unit_count : 2 * unit_count] = FORGET_BIAS
            if settings.learn_initial_state:
                direction.initial_state = np.zeros(direction.state_width, np.float32)
            directions.append(direction)
        layers.append(directions)
        input_count = len(directions) * unit_count
    weights = draw_matrix("readout", input_count, output_count)
    bias = CPU.allocate_aligned(1, output_count)[0]
    return RecurrentNetwork(embeddings, window, layers, readout, weights, bias)
