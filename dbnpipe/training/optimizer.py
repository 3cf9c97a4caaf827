"""First-order optimizers and learning rate schedules. The update rules are kernels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from dbnpipe.backend import (
    Backend,
    Float32Array,
    Float64Array,
    Gradient,
    IndexArray,
    OptimizerStep,
    Parameter,
)
from dbnpipe.backend.protocol import Update
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import TrainingSettings

MOMENT_COUNTS = {"sgd": 0, "momentum": 1, "adamw": 2, "rmsprop": 1, "adadelta": 2}
ADAMW_BETA2 = 0.999
RMS_DECAY_RATES = {"rmsprop": 0.99, "adadelta": 0.95}

# Each maps the completed fractions of the steps after warmup to factors of the learning rate.
SCHEDULES: dict[str, Callable[[Float64Array], Float64Array]] = {
    "constant": np.ones_like,
    "linear": lambda fractions: 1 - fractions,
    "exponential": lambda fractions: 0.01**fractions,
    "cosine": lambda fractions: (1 + np.cos(np.pi * fractions)) / 2,
}


def compute_schedule_factors(
    settings: TrainingSettings, step_indices: IndexArray, step_count: int
) -> Float64Array:
    """Return the factors of the peak learning rate for `step_indices`, counted from 0."""
    warmup_count = int(settings.warmup * step_count)
    fractions = (step_indices - warmup_count) / (step_count - warmup_count)
    warmup_factors = (step_indices + 1) / max(warmup_count, 1)
    is_warmup = step_indices < warmup_count
    return np.where(is_warmup, warmup_factors, SCHEDULES[settings.schedule](fractions))


def compute_schedule_factor(settings: TrainingSettings, step_index: int, step_count: int) -> float:
    """`compute_schedule_factors` for a single step."""
    return compute_schedule_factors(settings, np.array([step_index]), step_count).item()


def compute_step_variables(
    settings: TrainingSettings, learning_rates: Float64Array, step_indices: IndexArray
) -> Float32Array:
    """Return each step's `OptimizerStep.variables`, of shape (len(step_indices), 4)."""
    variables = np.ones((len(step_indices), 4), np.float32)
    variables[:, 0] = learning_rates
    variables[:, 1] = learning_rates * settings.l1_decay
    if settings.optimizer == "momentum":
        variables[:, 1] /= 1 - settings.momentum  # momentum amplifies the gradient by as much
    elif settings.optimizer == "adamw":
        # The corrections must match the decay rates that the kernel applies, which are float32.
        decay_rates = np.float32([settings.momentum, ADAMW_BETA2]).astype(float)
        variables[:, 2:] = 1 / (1 - decay_rates ** (step_indices[:, None] + 1))
    return variables


def resolve_learning_rate(settings: TrainingSettings, *, sgd: float, adamw: float) -> float:
    """Return `settings.learning_rate`, given the value of "auto" under SGD and under AdamW."""
    if settings.learning_rate != "auto":
        return settings.learning_rate
    optimizer: str = settings.optimizer  # recurrent models have more than `OptimizerName`
    if optimizer in ("adamw", "rmsprop"):
        return adamw
    if optimizer == "adadelta":  # it sets its own step size
        return 1.0
    if optimizer == "momentum":
        return sgd * (1 - settings.momentum)  # the same effective step size as SGD
    return sgd


@serializable("Optimizer", ["moments", "step_count"])
@dataclass
class Optimizer:
    """The state of a first-order optimizer.

    Attributes
    ----------
    moments : list of list of Parameter
        Zero, one or two moments per parameter, in the order in which the gradients are yielded.
        They are allocated in the first step.
    step_count : int
        The number of steps taken.
    """

    moments: list[list[Parameter]] = field(default_factory=list)
    step_count: int = 0

    def apply_step(
        self,
        variables: Float32Array,
        gradients: Iterable[tuple[Parameter, Gradient]],
        settings: TrainingSettings,
        backend: Backend,
    ) -> None:
        """Update each parameter that `gradients` yields, given the step's `variables`."""
        step = OptimizerStep(
            0,
            settings.weight_decay,
            settings.momentum,
            RMS_DECAY_RATES.get(settings.optimizer, ADAMW_BETA2),
            variables=variables,
            is_rms_rule=settings.optimizer in RMS_DECAY_RATES,
        )
        if self.moments:  # passing `strict` would add 3% to a small model's step
            backend.apply_optimizer_steps(step, zip(gradients, self.moments))  # noqa: B905
        else:
            backend.apply_optimizer_steps(step, self._create_moments(gradients, settings, backend))

    def _create_moments(
        self,
        gradients: Iterable[tuple[Parameter, Gradient]],
        settings: TrainingSettings,
        backend: Backend,
    ) -> Iterator[Update]:
        for parameter, gradient in gradients:
            moment_count = MOMENT_COUNTS[settings.optimizer]
            self.moments.append([backend.zeros_like(parameter) for _ in range(moment_count)])
            yield (parameter, gradient), self.moments[-1]
