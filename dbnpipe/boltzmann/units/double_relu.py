"""dReLU hidden units (Tubiana, Cocco and Monasson, 2019)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dbnpipe.backend import Backend, Conditioning, Float32Array, Float64Array
from dbnpipe.boltzmann.units.composite import Composite
from dbnpipe.serialization.registry import serializable


@serializable("DoubleRelu", ["bias", "potential"])
@dataclass(eq=False)
class DoubleRelu(Composite, kind="drelu"):
    """Real-valued units with one quadratic potential on each side of zero.

    With the threshold ``d`` and the asymmetry ``a`` of a unit ::

        U(s) = exp(-2 * a * sign(s)) * s**2 / 2 + d * |s|

    A unit starts Gaussian, and can learn to be sparse (``d > 0``), bimodal (``d < 0``) or
    one-sided. The paper's two further parameters are the bias and the scale of the weights.

    Parameters
    ----------
    bias : ndarray of shape (unit_count,)
    potential : ndarray of shape (2 * unit_count,)
        The thresholds, followed by the asymmetries.
    """

    potential: Float32Array

    activation = "drelu"
    is_unbounded = True

    @classmethod
    def create_zeroed(cls, sizes: list[int], backend: Backend) -> Self:
        unit_count = sum(sizes)
        bias = backend.xp.zeros(unit_count, np.float32)
        return cls(bias, backend.xp.zeros(2 * unit_count, np.float32), backend=backend)

    def draw(
        self,
        preactivations: Float32Array,
        mean: Float32Array | None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
    ) -> None:
        self.backend.sample_double_relu(
            preactivations,
            self.potential,
            mean=mean,
            sample=sample,
            key=key,
            conditioning=conditioning,
        )

    def log_partition(
        self, preactivations: Float32Array, conditioning: Conditioning | None = None
    ) -> Float64Array:
        log_partitions = np.empty(len(preactivations))
        self.backend.sample_double_relu(
            preactivations, self.potential, conditioning=conditioning, log_partitions=log_partitions
        )
        return log_partitions

    def compute_potential_derivatives(self, preactivations: Float32Array) -> Float32Array:
        """Differentiate each row's `log_partition` by `potential`."""
        derivatives = self.backend.allocate_aligned(len(preactivations), len(self.potential))
        self.backend.sample_double_relu(preactivations, self.potential, derivatives=derivatives)
        return derivatives
