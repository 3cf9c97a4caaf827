"""The interface of a coupling: the weights between a lower and an upper layer of units."""

from functools import cache
from typing import NamedTuple, Protocol, TypedDict

import numpy as np

from dbnpipe.backend import (
    Backend,
    Conditioning,
    Epilogue,
    Float32Array,
    Gradient,
    GradientFactors,
    Matmul,
    PackedMatrix,
    Parameter,
)

type ParameterGradients = list[tuple[Parameter, Gradient]]


class EpilogueArguments(TypedDict, total=False):
    """The keywords that a `Matmul` forwards to `Backend.apply_epilogue`, besides `bias`."""

    mean: Float32Array | None
    sample: Float32Array | None
    key: int
    forward_output: Float32Array | None
    conditioning: Conditioning | None


class PreparedMatmuls(NamedTuple):
    """A coupling's two multiplications, optimized for repeated use with unchanged weights."""

    propagate_up: Matmul
    propagate_down: Matmul


class NetworkCoupling(Protocol):
    """The weights ``W`` from a lower to an upper layer, as a feed-forward network needs them."""

    @property
    def weights(self) -> PackedMatrix:
        """The trainable parameter, in a layout that depends on the type of coupling."""

    @property
    def shape(self) -> tuple[int, int]:
        """The unit counts of the lower and the upper layer."""

    @property
    def position_count(self) -> int:
        """The number of image positions that share each weight. 1 for a dense coupling."""

    @property
    def accepts_csr(self) -> bool:
        """Whether `propagate_up` also accepts a `CsrBatch`."""

    @property
    def propagate_up(self) -> Matmul:
        """The function that computes ``lower @ W`` and applies an epilogue."""

    @property
    def propagate_down(self) -> Matmul:
        """The function that computes ``upper @ W.T`` and applies an epilogue."""

    def compute_weight_gradient(self, factors: list[GradientFactors]) -> Gradient:
        """Differentiate the sum of ``scale * (inputs @ W) * deltas`` with respect to `weights`.

        The gradient of a shared weight is the mean over its `position_count` positions, so that a
        learning rate has the same meaning for every type of coupling.

        Parameters
        ----------
        factors : list of GradientFactors
            `inputs` has the shape (row_count, lower_count), and `deltas` (row_count, upper_count).
        """

    def to_numpy(self) -> Float32Array:
        """Return a host copy of the weights, with one column per upper unit or filter."""


class Coupling(NetworkCoupling, Protocol):
    """A linear map that can also join two layers of a Boltzmann machine."""

    def prepare_matmuls(
        self, row_count: int, sweep_count: int, is_incremental: tuple[bool, bool]
    ) -> PreparedMatmuls:
        """Return the fastest multiplications for Gibbs sweeps, valid until the weights change.

        Parameters
        ----------
        row_count : int
            The number of rows in every call.
        sweep_count : int
            The expected number of calls in each direction.
        is_incremental : (bool, bool)
            For the lower and the upper layer, whether most units keep their value from one sweep
            to the next, so that multiplying only the differences is faster.
        """


@cache
def get_epilogue(activation: str, dropout_rate: float = 0.0) -> Epilogue:
    """Return the epilogue of a network's layer, which drops outputs at `dropout_rate`."""
    return Epilogue(activation, "dropout" if dropout_rate else "none", 1.0 - dropout_rate)


def sum_bias_gradient(factors: list[GradientFactors], size: int, backend: Backend) -> Float32Array:
    """Sum ``scale * deltas`` over all rows and factors, into an array of shape (size,)."""
    gradient: Float32Array = backend.xp.zeros(size, np.float32)
    backend.accumulate_gradient(gradient, factors)
    return gradient
