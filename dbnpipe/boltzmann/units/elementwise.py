"""The base class of all unit types, and the types in which each unit is its own variable.

Given pre-activations ``z`` (the bias plus the input from other layers), a layer's state ``s`` has
the distribution ::

    p(s | z) = exp(z @ s - U(s) - A(z))

The potential ``U`` is 0 for discrete units and ``|s|**2 / 2`` for Gaussian units. ``A`` is the log
partition function, and its gradient is the mean of ``s``.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from dbnpipe.backend import (
    CPU,
    Backend,
    BoolArray,
    Conditioning,
    Epilogue,
    Float32Array,
    Float64Array,
    Gradient,
    GradientFactors,
    IndexArray,
    Matmul,
)
from dbnpipe.errors import InputError
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings.choices import UNIT_KINDS

MIN_PROBABILITY = 0.001  # keeps the bias of a constant column finite

# By the name that settings use. The order of definition is the order of a mixed visible layer.
UNIT_TYPES: dict[str, type[Units]] = {}


@dataclass(eq=False)
class Units:
    """One layer of units.

    ``class CustomUnits(Units, kind="custom")`` adds a unit type that settings accept and that can
    be saved. It needs only `activation` and `response`, unless it derives from `Composite`.

    Parameters
    ----------
    bias : ndarray of shape (unit_count,)
    backend : Backend

    Attributes
    ----------
    activation : str
        The name of the function that maps pre-activations to means.
    response : Epilogue
        The activation and the sampling noise, as the kernels apply them.
    binary_values : tuple of int
        The two states of a binary unit. Empty for other units.
    is_unbounded : bool
        Whether the states are unbounded, which limits the initial weights and the learning rate.
    keeps_total : bool
        Whether a Gibbs update keeps the sum of a row's states.
    """

    bias: Float32Array
    backend: Backend = field(default=CPU, kw_only=True, repr=False, metadata={"stored": False})

    activation: ClassVar[str]
    response: ClassVar[Epilogue]
    binary_values: ClassVar[tuple[int, ...]] = ()
    is_unbounded: ClassVar[bool] = False
    keeps_total: ClassVar[bool] = False

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            UNIT_TYPES[kind] = cls
            UNIT_KINDS.register_name(kind)
            serializable(cls.__name__, fields=None)(cls)

    @classmethod
    def create_zeroed(cls, sizes: list[int], backend: Backend) -> Self:
        """Create a layer with zero bias. Only units in groups use more of `sizes` than the sum."""
        return cls(backend.xp.zeros(sum(sizes), np.float32), backend=backend)

    def __len__(self) -> int:
        return self.bias.shape[-1]

    @property
    def variable_ends(self) -> IndexArray:
        """The exclusive end index of each variable's units, of shape (variable_count,)."""
        return np.arange(1, len(self) + 1)

    @property
    def state_count(self) -> float:
        """The number of joint states of the layer: an int, or infinity for continuous units."""
        if not self.binary_values:
            return math.inf
        return len(self.binary_values) ** len(self)

    @property
    def activation_derivative(self) -> float:
        """The derivative of a unit's mean at pre-activation 0, which scales the initial weights."""
        return 1

    def iterate_segments(self) -> Iterator[tuple[slice, Units]]:
        """Yield the columns and the units of each contiguous segment of one unit type."""
        yield slice(None), self

    def draw(
        self,
        preactivations: Float32Array,
        mean: Float32Array | None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
    ) -> None:
        """Compute the means of, and a sample from, ``p(s | preactivations)``.

        Parameters
        ----------
        preactivations : ndarray of shape (row_count, unit_count)
            Including the bias. May be the same array as an output.
        mean, sample : ndarray of shape (row_count, unit_count) or None
            Outputs. None skips one.
        key : int
            The key of the random draws.
        conditioning : Conditioning, optional
            Clamped values, inverse temperatures and row seeds.
        """
        self.backend.apply_epilogue(
            preactivations,
            self.response,
            mean=mean,
            sample=sample,
            key=key,
            conditioning=conditioning,
        )

    def sample_fused(
        self,
        matmul: Matmul,
        x: Float32Array,
        bias: Float32Array,
        mean: Float32Array | None,
        sample: Float32Array | None,
        key: int,
        conditioning: Conditioning | None,
    ) -> None:
        """Do `draw` for the pre-activations ``matmul(x) + bias``, in one kernel if possible."""
        matmul(
            x,
            self.response,
            bias=bias,
            mean=mean,
            sample=sample,
            key=key,
            conditioning=conditioning,
        )

    def log_partition(
        self, preactivations: Float32Array, conditioning: Conditioning | None = None
    ) -> Float64Array:
        """Compute ``A(z) = log(sum(exp(z @ s - U(s))))`` over the states ``s``, for each row ``z``.

        Parameters
        ----------
        preactivations : ndarray of shape (row_count, unit_count)
        conditioning : Conditioning, optional
            A clamped unit contributes only its clamped state.

        Returns
        -------
        log_partitions : float64 ndarray of shape (row_count,)
        """
        return self.backend.compute_log_partition(
            preactivations, self.response, conditioning=conditioning
        )

    def invert_activation(self, means: Float32Array) -> Float32Array:
        """Return the pre-activations that give `means`, of shape (unit_count,)."""
        return means

    def average_shared_biases(self, values: Float32Array) -> Float32Array:
        """Replace per-unit `values` by their mean over the units that share a bias."""
        return values

    def compute_bias_gradient(self, factors: list[GradientFactors]) -> Gradient:
        """Convert per-unit gradient factors to the gradient that the optimizer applies."""
        return factors

    def enumerate_states(self, state_indices: IndexArray) -> Float32Array:
        """Return one row for each of `state_indices`, which lie in ``range(state_count)``."""
        bits = (state_indices[:, None] >> np.arange(len(self))) & 1
        return np.array(self.binary_values, np.float32)[bits]


@serializable("Bernoulli", ["bias"])
class Bernoulli(Units, kind="bernoulli"):
    """Binary units with states 0 and 1: ``p(s = 1 | z) = sigmoid(z)``."""

    activation = "sigmoid"
    response = Epilogue(activation, noise="bernoulli")
    binary_values = (0, 1)
    activation_derivative = 0.25

    def invert_activation(self, means: Float32Array) -> Float32Array:
        means = means.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return self.backend.xp.log(means / (1 - means))


@serializable("Spin", ["bias"])
class Spin(Units, kind="spin"):
    """Binary units with states -1 and 1, and mean ``tanh(z)``."""

    activation = "tanh"
    response = Epilogue(activation, noise="spin")
    binary_values = (-1, 1)

    def invert_activation(self, means: Float32Array) -> Float32Array:
        return self.backend.xp.atanh(means.clip(2 * MIN_PROBABILITY - 1, 1 - 2 * MIN_PROBABILITY))


@serializable("Gaussian", ["bias"])
class Gaussian(Units, kind="gaussian"):
    """Normal units with mean ``z`` and variance 1. `Machine.log_stds` provides other variances."""

    activation = "identity"
    response = Epilogue(activation, noise="gaussian")
    is_unbounded = True


@serializable("Rectified", ["bias"])
class Rectified(Units, kind="rectified"):
    """Noisy rectified linear units (Nair and Hinton, 2010): ``max(0, z + N(0, sigmoid(z)))``.

    They approximate a sum of binary units with tied weights, and have no energy function.
    """

    activation = "relu"
    response = Epilogue(activation, noise="rectified")
    is_unbounded = True

    def log_partition(
        self, preactivations: Float32Array, conditioning: Conditioning | None = None
    ) -> Float64Array:
        raise InputError("rectified units have no energy function; use reconstruction_error")


def get_unit_mask(units: Units, *unit_types: type[Units]) -> BoolArray:
    """Return a mask of shape (unit_count,) that selects the units of `unit_types`."""
    masks = [
        np.full(len(segment), isinstance(segment, unit_types))
        for _, segment in units.iterate_segments()
    ]
    return np.hstack(masks)


def count_unbounded_units(units: Units) -> int:
    """Count the units of a layer that have `is_unbounded`."""
    return sum(len(segment) for _, segment in units.iterate_segments() if segment.is_unbounded)
