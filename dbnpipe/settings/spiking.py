"""The settings of the spiking RBM. Durations are in simulation steps, which represent 10 ms."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from dbnpipe.settings.fields import (
    Count,
    EpochCount,
    NonNegativeFloat,
    PositiveFloat,
    PositiveFraction,
    ScheduleName,
    Size,
    declare_setting,
)
from dbnpipe.settings.pretraining import PretrainingSettings

StepCount = Annotated[int, Meta(ge=1, le=10_000)]


@dataclass(repr=False, eq=False)
class SpikingSettings(PretrainingSettings):
    """The parameters of `SpikingRBM`, and the `[spiking]` section."""

    cpu_only_name = "SpikingRBM"

    n_components: Size = declare_setting(110, "The number of hidden neurons.", kw_only=False)
    labels: bool = declare_setting(
        True,
        "Whether the visible layer includes one neuron per class, whose spike counts give the "
        "prediction. If True, training requires labels.",
    )
    n_steps: StepCount = declare_setting(
        10, "The number of simulation steps for which each row is presented during training."
    )
    n_read_steps: StepCount = declare_setting(
        30,
        "The number of simulation steps for which each row is presented during inference. More "
        "steps resolve the firing rates more finely.",
    )
    max_spikes: Count = declare_setting(
        2000,
        "The maximum total number of input spikes per row in `n_steps` simulation steps. The "
        "firing rates of a row that would exceed it are scaled down.",
    )
    leak: PositiveFloat = declare_setting(
        20.0,
        "The membrane time constant: the number of simulation steps in which a potential decays "
        "to 1/e of its value.",
    )
    threshold: PositiveFloat = declare_setting(
        0.5, "The membrane potential above which a neuron fires and resets to 0."
    )
    refractory: Annotated[int, Meta(ge=0, le=10_000)] = declare_setting(
        1, "The number of simulation steps after a spike during which a neuron ignores its input."
    )
    window: StepCount = declare_setting(
        2,
        "The length of the STDP window, in simulation steps. A visible spike is paired with the "
        "hidden spikes in the window that starts at its own step.",
    )
    sparsity: PositiveFraction | None = declare_setting(
        0.15,
        "The target firing rate of each hidden neuron, as a fraction of the highest possible rate. "
        "None disables this homeostasis.",
    )
    weight_decay: NonNegativeFloat = declare_setting(0.02)
    n_iter: EpochCount = declare_setting("auto")
    schedule: ScheduleName = declare_setting("linear")
