"""The settings of the training loop, which every trainable model inherits."""

from dataclasses import dataclass
from typing import Any, ClassVar

from dbnpipe.errors import InputError, make_cpu_only_error
from dbnpipe.settings.fields import (
    BatchSize,
    Count,
    DeviceName,
    EpochCount,
    Fraction,
    LearningRate,
    NonNegativeFloat,
    OptimizerName,
    PositiveFraction,
    PrecisionName,
    ScheduleName,
    SettingsDict,
    VisibleUnitKinds,
    declare_setting,
)

AUTO_STEPS_PER_EPOCH = 250
MIN_AUTO_BATCH_SIZE = 16
MAX_AUTO_BATCH_SIZE = 200


@dataclass(repr=False, eq=False)
class TrainingSettings:
    """The optimizer, the learning rate schedule and early stopping."""

    n_iter: EpochCount = declare_setting(
        10,
        'The number of epochs, or passes over the training rows. "auto" derives it from the size '
        "of the data, with more epochs for fewer rows.",
    )
    batch_size: BatchSize = declare_setting(
        10,
        'The number of rows in a minibatch. "auto" is 1/250 of the training rows, clipped to '
        "[16, 200].",
    )
    optimizer: OptimizerName = declare_setting(
        "sgd",
        'The update rule: "sgd" is stochastic gradient descent, "momentum" is SGD with momentum, '
        'and "adamw" is Adam with decoupled weight decay. "cg" is reserved for fine-tuning a '
        "network, and is not valid for this model.",
    )
    learning_rate: LearningRate = declare_setting(
        "auto",
        'The peak learning rate, which `warmup` and `schedule` scale. "auto" chooses a rate that '
        "suits the optimizer and the model's size and unit types.",
    )
    momentum: Fraction = declare_setting(
        0.9,
        'The momentum coefficient of the "momentum" optimizer, and the decay rate of the first '
        'moment (beta1) of "adamw". With "momentum", the automatic learning rate is that of "sgd" '
        "times `1 - momentum`.",
    )
    weight_decay: NonNegativeFloat = declare_setting(
        0.0,
        'The strength of the L2 penalty on the weights; biases are not penalized. With "adamw", '
        "the decay is decoupled from the gradient.",
    )
    l1_decay: NonNegativeFloat = declare_setting(
        0.0,
        "The strength of the L1 penalty on the weights. It is applied by soft thresholding, which "
        "sets small weights to exactly zero.",
    )
    schedule: ScheduleName = declare_setting(
        "constant",
        'The learning rate schedule after warmup. "constant" keeps the peak rate, while "linear" '
        'and "cosine" decay it to zero at the end of training, and "exponential" to 1% of it.',
    )
    warmup: Fraction = declare_setting(
        0.0,
        "The fraction of all training steps over which the learning rate rises linearly to its "
        "peak.",
    )
    precision: PrecisionName = declare_setting(
        "auto",
        'The precision of the operands of matrix multiplications during training. "bfloat16" needs '
        'a CPU with AVX-512 BF16, and "int16" one with AVX2 but no AVX-512; otherwise they mean '
        '"float32", which a GPU computes as TF32. "auto" selects "bfloat16" for at least 256 input '
        'columns and a batch size of at least 100, or "int16" where that is faster than "float32". '
        'A recipe that omits this setting uses "float32".',
    )
    patience: Count | None = declare_setting(
        None,
        "The number of epochs without an improvement on the validation data after which training "
        "stops and the best parameters are restored. None disables early stopping.",
    )
    validation_fraction: PositiveFraction = declare_setting(
        0.1,
        "The fraction of the training rows that is held out for early stopping. It is used only "
        "if `patience` is set and `fit` receives no validation data.",
        in_recipe=False,
    )
    warm_start: bool = declare_setting(
        False,
        "Whether `fit` continues from the weights and the preprocessing of the previous fit, for "
        "`n_iter` further epochs. The settings of the architecture and of the preprocessing must "
        "be unchanged.",
        in_recipe=False,
    )
    data: SettingsDict | None = declare_setting(
        None,
        "Column overrides, with the keys `identifier`, `drop`, `categories`, `numbers`, `types`, "
        "`missing`, `decimal` and `dates` of a recipe's `[data]` section, such as "
        '`{"categories": ["shop"]}`. The columns of an array are `column1`, `column2` and so on.',
        in_recipe=False,
    )
    preprocess: SettingsDict | None = declare_setting(
        None,
        "Preprocessing settings, with the keys of a recipe's `[preprocess]` section, such as "
        '`{"scale": "standard"}`. None uses this model\'s defaults.',
        in_recipe=False,
    )
    random_state: Any = declare_setting(
        None,
        "The seed of initialization, shuffling and sampling, as an int or a NumPy `RandomState`. "
        "None draws a seed from NumPy's global random state.",
        in_recipe=False,
    )
    verbose: int | bool = declare_setting(
        0,
        "The progress output on standard error: 0 prints nothing, 1 draws a progress bar on a "
        "terminal and prints lines elsewhere, and 2 always prints lines.",
        in_recipe=False,
    )
    device: DeviceName = declare_setting(
        "cpu",
        'Where the model trains and runs: "cpu", or "cuda" for an NVIDIA GPU. The fitted '
        "attributes are NumPy arrays either way, and a saved model does not store its device.",
        in_recipe=False,
    )

    cpu_only_name: ClassVar[str] = ""  # names the model in the error, if it cannot use a GPU

    @property
    def epochs_on_mnist(self) -> int:
        """The epoch count that suits MNIST, from which ``n_iter="auto"`` is scaled."""
        return 10

    @property
    def visible_kinds(self) -> VisibleUnitKinds:
        """The `visible` setting of the Boltzmann machine that reads the rows, if there is one."""
        return (getattr(self, "pretrain", None) or {}).get("visible", "auto")

    def check_consistency(self, prefix: str = "") -> None:
        """Raise `InputError` if settings that are valid separately conflict with each other.

        `prefix`, such as "pretrain.", precedes the name of a setting in the message.
        """
        if self.optimizer == "cg":
            raise InputError(
                f"{prefix}optimizer 'cg' is for fine-tuning a network only; use 'sgd', "
                "'momentum' or 'adamw'"
            )

    def check_device(self, device: str, prefix: str = "") -> None:
        """Raise `InputError` if these settings cannot be trained on `device`."""
        if device != "cpu" and (feature := self._find_cpu_only_feature(prefix)):
            raise make_cpu_only_error(feature)

    def _find_cpu_only_feature(self, prefix: str) -> str:
        return f"{prefix}optimizer='cg'" if self.optimizer == "cg" else self.cpu_only_name

    def get_batch_size(self, row_count: int) -> int:
        """Return `batch_size` with "auto" resolved, but at most `row_count`."""
        if self.batch_size != "auto":
            return min(self.batch_size, row_count)
        batch_size = max(row_count // AUTO_STEPS_PER_EPOCH, MIN_AUTO_BATCH_SIZE)
        return min(batch_size, MAX_AUTO_BATCH_SIZE, row_count)
