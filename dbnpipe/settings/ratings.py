"""The settings of the RBM for ratings."""

from dataclasses import dataclass
from typing import Literal

from dbnpipe.errors import InputError
from dbnpipe.settings.fields import (
    BatchSize,
    EpochCount,
    NonNegativeFloat,
    OptimizerName,
    ScheduleName,
    Size,
    declare_setting,
)
from dbnpipe.settings.training import TrainingSettings

STEPS_PER_EPOCH = 10  # a step updates all users, so more would outweigh the cost of the ratings


@dataclass(repr=False, eq=False)
class RatingsSettings(TrainingSettings):
    """The parameters of `RatingsRBM`, and the `[ratings]` section."""

    cpu_only_name = "RatingsRBM"

    n_components: Size = declare_setting(32, "The number of hidden units.", kw_only=False)
    penalty: NonNegativeFloat | Literal["auto"] = declare_setting(
        "auto",
        'The precision of a normal prior on the weights. "auto" chooses it on a tenth of the '
        "ratings, and then trains on all.",
    )
    n_iter: EpochCount = declare_setting(20, 'The number of epochs. "auto" is 20.')
    batch_size: BatchSize = declare_setting(
        "auto", 'The number of items in a minibatch. "auto" is a tenth of them.'
    )
    optimizer: OptimizerName = declare_setting("adamw")
    schedule: ScheduleName = declare_setting("linear")

    def get_batch_size(self, row_count: int) -> int:
        if self.batch_size == "auto":
            return -(-row_count // STEPS_PER_EPOCH)
        return super().get_batch_size(row_count)

    def check_consistency(self, prefix: str = "") -> None:
        super().check_consistency(prefix)
        for name in ("patience", "weight_decay", "l1_decay"):
            if getattr(self, name):
                raise InputError(f"{prefix}{name} does not apply to ratings; set {prefix}penalty")
