"""The values of "auto" settings, as functions of the size of the training data.

Apart from those for tables, each rule is calibrated to give the values that suit MNIST.
"""

import math
from collections.abc import Sequence

from dbnpipe.backend.extension import core
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.settings import (
    BoltzmannSettings,
    DBNSettings,
    DeepAutoencoderSettings,
    NetworkSettings,
    RBMSettings,
    SettingsDict,
    TrainingSettings,
)

MNIST_ROW_COUNT = 54_000
MNIST_COLUMN_COUNT = 784
MNIST_BATCH_SIZE = 200

MAX_FIRST_LAYER_WEIGHTS = 2**22
MIN_WIDE_COLUMNS = 256  # for bfloat16 and input dropout
MIN_BFLOAT16_BATCH_SIZE = 100
MAX_EPOCH_SEARCH_VALUES = 10**7
MAX_EPOCH_FACTOR = 20  # relative to the epoch count on MNIST
MIN_EPOCH_COUNT = 3
OPTIMIZER_STEP_COST = 100  # as the number of rows whose gradients take equally long
DEFAULT_DROPOUT = 0.2

GENERATIVE_HIDDEN_COUNT = 500
GENERATIVE_LEARNING_RATE = 0.003
MAX_TABLE_HIDDEN_COUNT = 100
SMALL_TABLE_HIDDEN_COUNT = 50
TABLE_ROW_COUNT = 10_000
TABLE_STEP_COUNT = 8000  # for `TABLE_ROW_COUNT` rows
SMALL_TABLE_STEP_COUNT = 2400
TABLE_BATCH_SIZE = 200
TABLE_LEARNING_RATE = 0.02
TABLE_SGD_LEARNING_RATE = 0.4

RBM_EPOCH_COUNT = 10
RBM_TOTAL_ROWS = 100_000  # summed over all epochs
MIN_TABLE_RATE_FACTOR = 0.25
MAX_NARROW_COLUMNS = 50
NARROW_LEARNING_RATE = 0.016  # divided by the square root of the column count

MAX_COMPANION_WEIGHTS = 2**17  # of the first layer
COMPANION_PRETRAINING_ROWS = 20_000  # summed over all epochs
COMPANION_STEP_COUNT = 2500
MAX_COMPANION_EPOCHS = 100
MAX_COMPANION_CELLS = 2**25  # summed over all epochs


def choose_layer_sizes(row_count: int, column_count: int) -> tuple[int, ...]:
    """Return three hidden sizes, each half of the previous one, and a latent size."""
    size_for_data = max(4 * column_count, math.sqrt(row_count), 128)
    max_size = min(16 * math.sqrt(row_count) + 64, 1000, MAX_FIRST_LAYER_WEIGHTS / column_count)
    first_size = max(32, int(min(size_for_data, max_size)) // 8 * 8)
    max_latent_size = min(30, first_size // 4, max(1, column_count - 1))
    latent_size = min(round(1.1 * math.sqrt(column_count)), max_latent_size)
    return first_size, first_size // 2, first_size // 4, latent_size


def choose_stack_sizes(depth: int, data: PreprocessedData) -> tuple[int, ...]:
    """Return the hidden sizes of a DBN with ``layers="auto"`` and ``n_layers=depth``."""
    if depth > 1:
        return choose_layer_sizes(data.effective_row_count, data.rows.shape[1])[:depth]
    if not data.preprocessor.is_discretized:
        return (GENERATIVE_HIDDEN_COUNT,)
    row_count = data.effective_row_count
    hidden_count = max(math.isqrt(row_count), min(row_count // 7 + 1, SMALL_TABLE_HIDDEN_COUNT))
    return (min(hidden_count, MAX_TABLE_HIDDEN_COUNT),)


def choose_table_settings(row_count: int, settings: TrainingSettings) -> SettingsDict:
    """Return the "auto" values of a Boltzmann machine on discretized columns."""
    batch_size = settings.batch_size
    if batch_size == "auto":
        batch_size = min(max(row_count // 8, 1), TABLE_BATCH_SIZE)
    # A small table is memorized in fewer steps.
    step_count = TABLE_STEP_COUNT * min(row_count / TABLE_ROW_COUNT, 4) ** 0.9
    step_count = max(step_count, min(12 * row_count, SMALL_TABLE_STEP_COUNT))
    epoch_count = max(round(step_count * min(batch_size, row_count) / row_count), 1)
    values: SettingsDict = {"batch_size": batch_size, "n_iter": epoch_count}
    if settings.optimizer == "adamw":
        values["learning_rate"] = TABLE_LEARNING_RATE * math.sqrt(
            min(batch_size / TABLE_BATCH_SIZE, 1)
        )
    elif settings.optimizer == "sgd" and getattr(settings, "hidden", "") == "bernoulli":
        values["learning_rate"] = TABLE_SGD_LEARNING_RATE  # each bin is on in few rows
    return values


def choose_rbm_settings(settings: RBMSettings, data: PreprocessedData) -> SettingsDict:
    """Return the values of ``n_iter=None`` and ``optimizer="auto"``, the defaults of `RBM`."""
    preprocessor = data.preprocessor
    values: SettingsDict = {}
    if settings.n_iter is None:
        row_count = data.effective_row_count
        epoch_count = min(RBM_TOTAL_ROWS // row_count, 2 * row_count)  # few rows are memorized
        values["n_iter"] = max(epoch_count, RBM_EPOCH_COUNT)
        uses_table_rate = (
            preprocessor.is_discretized
            and settings.optimizer in ("auto", "sgd")
            and (settings.hidden, settings.learning_rate) == ("bernoulli", "auto")
        )
        if uses_table_rate:  # more epochs at the full rate overfit
            factor = max(RBM_EPOCH_COUNT / values["n_iter"], MIN_TABLE_RATE_FACTOR)
            values["learning_rate"] = TABLE_SGD_LEARNING_RATE * factor
    if settings.optimizer == "auto":
        is_real = not (preprocessor.in_unit_range or preprocessor.is_discretized)
        # The stable SGD rate of Gaussian units is too low to separate clusters.
        suits_adam = (
            (settings.visible == "gaussian" or (settings.visible == "auto" and is_real))
            and preprocessor.width <= MAX_NARROW_COLUMNS
            and (settings.hidden, settings.method) == ("bernoulli", "pcd")
            and settings.learns_variance
            and settings.learning_rate == "auto"
            and not (settings.weight_decay or settings.l1_decay)
        )
        values["optimizer"] = "adamw" if suits_adam else "sgd"
        if suits_adam:
            values["learning_rate"] = NARROW_LEARNING_RATE / math.sqrt(preprocessor.width)
    return values


def resolve_companion_settings(
    section: str, values: SettingsDict, row_count: int, column_count: int
) -> SettingsDict:
    """Return the `values` of `[pretrain]` or `[autoencoder]`, with a cheap choice for each "auto".

    This applies if the run's final model is an embedding ensemble, which starts from neither.
    """
    if section == "pretrain":
        first_size = 64 if 64 * column_count <= MAX_COMPANION_WEIGHTS else 32
        latent_size = min(choose_layer_sizes(row_count, column_count)[-1], first_size // 4)
        defaults: SettingsDict = {
            "layers": (first_size, first_size // 2, first_size // 2, latent_size),
            "n_iter": min(math.ceil(COMPANION_PRETRAINING_ROWS / row_count), MAX_COMPANION_EPOCHS),
        }
        if values["method"] == "cd" and not values["layer"]:  # it stores chains that it never uses
            values = values | {"n_chains": values["n_chains"] or 1}
    else:
        batch_size = min(max(row_count // 32, 16), 128)
        total_rows = min(COMPANION_STEP_COUNT * batch_size, MAX_COMPANION_CELLS / column_count)
        epoch_count = min(math.ceil(total_rows / row_count), MAX_COMPANION_EPOCHS)
        defaults = {"batch_size": batch_size, "n_iter": epoch_count}
    return values | {name: value for name, value in defaults.items() if values[name] == "auto"}


def choose_supervised_layers(stack_sizes: Sequence[int], row_count: int) -> tuple[int, ...]:
    """Return the sizes of the pretrained layers to fine-tune: all of them, or the first two.

    A narrow latent layer discards information about the labels, and a deep network overfits few
    rows.
    """
    uses_all_layers = row_count >= 20_000 and stack_sizes[-1] >= 30
    return tuple(stack_sizes if uses_all_layers else stack_sizes[:2])


def is_epoch_search_cheap(row_count: int, column_count: int) -> bool:
    """Return whether the data is small enough to choose `n_iter` by trial fits."""
    return row_count * column_count <= MAX_EPOCH_SEARCH_VALUES


def choose_epoch_count(
    epochs_on_mnist: int, row_count: int, column_count: int, batch_size: int
) -> int:
    """Scale `epochs_on_mnist` so that the step count grows with the square root of `row_count`.

    A small data set gets additional epochs only while they cost no more than training on MNIST.
    """
    row_factor = math.sqrt(MNIST_ROW_COUNT / row_count)
    mnist_cost = _estimate_epoch_cost(MNIST_ROW_COUNT, MNIST_COLUMN_COUNT, MNIST_BATCH_SIZE)
    cost_factor = mnist_cost / _estimate_epoch_cost(row_count, column_count, batch_size)
    factor = min(row_factor, max(cost_factor, 1), MAX_EPOCH_FACTOR)
    return max(round(epochs_on_mnist * factor), MIN_EPOCH_COUNT)


def choose_precision(device: str, batch_size: int, is_wide: bool) -> str:
    """Return the fastest precision that is known to train equally good models."""
    precision = core.FASTEST_PRECISION if device == "cpu" else "bfloat16"
    # int16 keeps 4 more bits, and its kernels themselves leave small products to float32.
    is_suitable = precision == "int16" or (is_wide and batch_size >= MIN_BFLOAT16_BATCH_SIZE)
    return precision if is_suitable else "float32"


def resolve_auto_settings(settings: TrainingSettings, data: PreprocessedData) -> SettingsDict:
    """Replace each "auto" that depends on the size of the data.

    Parameters
    ----------
    settings : TrainingSettings
        Modified in place.
    data : PreprocessedData
        The training rows.

    Returns
    -------
    chosen : dict
        The new value of each replaced setting.
    """
    chosen = choose_rbm_settings(settings, data) if isinstance(settings, RBMSettings) else {}
    vars(settings).update(chosen)
    preprocessor = data.preprocessor
    row_count = data.effective_row_count
    column_count = data.rows.shape[1]
    is_image_like = preprocessor.in_unit_range and not preprocessor.adds_columns
    batch_size = settings.get_batch_size(row_count)
    is_wide = column_count >= MIN_WIDE_COLUMNS
    is_cg = settings.optimizer == "cg"
    values: SettingsDict = {
        "batch_size": batch_size,
        "precision": "float32" if is_cg else choose_precision(settings.device, batch_size, is_wide),
    }
    if isinstance(settings, DBNSettings):
        values["layers"] = choose_stack_sizes(settings.depth, data)
        if settings.n_layers == 1 and settings.optimizer == "adamw":
            values["learning_rate"] = GENERATIVE_LEARNING_RATE
    if is_cg or isinstance(settings, DeepAutoencoderSettings):
        values["dropout"] = 0.0
        values["input_dropout"] = 0.0
    elif isinstance(settings, NetworkSettings):
        values["dropout"] = DEFAULT_DROPOUT
        # Neighboring pixels are redundant, but one column of a table may be the only predictor.
        values["input_dropout"] = DEFAULT_DROPOUT if is_wide and is_image_like else 0.0
    values["n_iter"] = choose_epoch_count(
        settings.epochs_on_mnist, row_count, column_count, batch_size
    )
    if preprocessor.is_discretized and isinstance(settings, BoltzmannSettings):
        values |= choose_table_settings(row_count, settings)
    chosen |= {name: value for name, value in values.items() if getattr(settings, name) == "auto"}
    vars(settings).update(chosen)
    return chosen


def _estimate_epoch_cost(row_count: int, column_count: int, batch_size: int) -> float:
    """Return the cost of one epoch in the first layer, in arbitrary units."""
    first_size = choose_layer_sizes(row_count, column_count)[0]
    return row_count * (1 + OPTIMIZER_STEP_COST / batch_size) * column_count * first_size
