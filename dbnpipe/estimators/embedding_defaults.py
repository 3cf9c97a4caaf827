"""When a classifier or a regressor uses embedding networks, and the values of its "auto"s then."""

import math
from collections.abc import Sequence

from dbnpipe.errors import InputError
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.layers.network import Network
from dbnpipe.preprocessing.embedding_encoder import EmbeddingEncoder
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.settings import ClassifierSettings, SettingsDict
from dbnpipe.utils.blockwise import Rows

BATCH_SIZE = 128
MIN_BATCH_SIZE = 16
MIN_STEPS_PER_EPOCH = 16
REFERENCE_ROW_COUNT = 10_000
REFERENCE_STEP_COUNT = 2500  # grows with the square root of the row count
MIN_STEP_COUNT = 2000
MIN_EPOCH_COUNT = 5
MAX_EPOCH_COUNT = 100
CLASSIFICATION_LEARNING_RATE = 0.005
REGRESSION_LEARNING_RATE = 0.01
WARM_START_RATE_FACTOR = 0.3
MIN_WARMUP = 0.03
MIN_PATIENCE = 10  # with fewer, noise at the peak learning rate ends a large fit before its decay
PATIENCE_FRACTION = 0.2  # of the epoch count

MAX_ROWS_FOR_LARGE_ENSEMBLE = 3000
MIN_ROWS_FOR_WIDE_LAYERS = 40_000
EMBEDDING_SIZE_BY_MAX_FEATURES = {32: 8, 128: 4, math.inf: 2}

# A class label is noisy, whereas dropout biases a predicted number.
CLASSIFICATION_REGULARIZATION = {"dropout": 0.1, "input_dropout": 0.1, "weight_decay": 0.3}
REGRESSION_REGULARIZATION = {"dropout": 0.0, "input_dropout": 0.0, "weight_decay": 0.05}
MAX_DROPOUT = 0.7


def uses_embeddings(settings: ClassifierSettings, preprocessor: Preprocessor) -> bool:
    """Return whether a model without a `start` is an ensemble of embedding networks."""
    return settings.requires_embeddings or (
        settings.allows_embeddings and preprocessor.suits_embeddings
    )


def create_embedding_encoder(
    session: FitSession[ClassifierSettings], start: object, raw_rows: Rows
) -> EmbeddingEncoder | None:
    """Return the encoder of the ensemble, or None if the model is one plain network."""
    settings = session.settings
    if start is not None:
        encoder = getattr(start, "embedding_encoder_", None)
        if encoder and settings.embedding == 0:
            raise InputError("start has an embedding layer, but embedding is 0")
        if settings.requires_embeddings and not encoder:
            raise InputError(
                "start has no embedding layer, but embedding, ensemble_size or regularization "
                "requires one"
            )
        return encoder
    if not uses_embeddings(settings, session.data.preprocessor):
        return None
    encoder = EmbeddingEncoder.fit(session.data.preprocessor, raw_rows)
    return encoder if encoder.features else None


def resolve_embedding_settings(
    settings: ClassifierSettings,
    row_count: int,
    feature_count: int,
    earlier_networks: Sequence[Network],
    *,
    has_classes: bool,
) -> SettingsDict:
    """Replace each automatic value in `settings`, and return the new values.

    `row_count` counts the labeled rows, and `feature_count` the groups of the embedding.
    `earlier_networks` are those of a warm start, if any.
    """
    batch_size = min(max(row_count // MIN_STEPS_PER_EPOCH, MIN_BATCH_SIZE), BATCH_SIZE)
    step_count = REFERENCE_STEP_COUNT * math.sqrt(row_count / REFERENCE_ROW_COUNT)
    step_count = max(step_count, MIN_STEP_COUNT)
    epoch_count = round(step_count * batch_size / row_count)
    sizes = EMBEDDING_SIZE_BY_MAX_FEATURES.items()
    values: SettingsDict = {
        "embedding": next(size for max_count, size in sizes if feature_count <= max_count),
        "ensemble_size": 10 if row_count <= MAX_ROWS_FOR_LARGE_ENSEMBLE else 5,
        "layers": (128 if row_count >= MIN_ROWS_FOR_WIDE_LAYERS else 64,) * 3,
        "batch_size": batch_size,
        "n_iter": min(max(epoch_count, MIN_EPOCH_COUNT), MAX_EPOCH_COUNT),
        "precision": "float32",
    }
    if earlier_networks:
        values["ensemble_size"] = len(earlier_networks)
        values["embedding"] = earlier_networks[0].layers[0].coupling.weights.shape[1]
        values["layers"] = tuple(earlier_networks[0].sizes[2:-1])
    if settings.optimizer == "adamw":
        rate = CLASSIFICATION_LEARNING_RATE if has_classes else REGRESSION_LEARNING_RATE
        values["learning_rate"] = rate * (WARM_START_RATE_FACTOR if earlier_networks else 1)
    chosen = {
        name: item for name, item in values.items() if getattr(settings, name) in ("auto", None)
    }

    strengths = CLASSIFICATION_REGULARIZATION if has_classes else REGRESSION_REGULARIZATION
    for name, strength in strengths.items():
        if getattr(settings, name) in ("auto", 0):
            chosen[name] = settings.regularization * strength
            if name != "weight_decay":
                chosen[name] = min(chosen[name], MAX_DROPOUT)
            elif settings.optimizer != "adamw":  # only decoupled decay may be this strong
                del chosen[name]
    if not settings.patience:
        epoch_count = chosen.get("n_iter", settings.n_iter)
        chosen["patience"] = max(round(PATIENCE_FRACTION * epoch_count), MIN_PATIENCE)
    vars(settings).update(chosen)
    settings.warmup = max(settings.warmup, MIN_WARMUP)
    return chosen
