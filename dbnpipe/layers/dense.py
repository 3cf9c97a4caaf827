"""Fully connected couplings."""

from dataclasses import dataclass
from typing import ClassVar, Self

from numpy.typing import ArrayLike

from dbnpipe.backend import (
    CPU,
    Backend,
    Float32Array,
    Gradient,
    GradientFactors,
    Matmul,
    PackedMatrix,
)
from dbnpipe.layers.base import PreparedMatmuls
from dbnpipe.serialization.registry import serializable

# From this many rows, summed over all sweeps, a transposed copy saves more time than it costs.
MIN_ROWS_FOR_TRANSPOSE = 32


@serializable("Dense", ["weights", "transposed"])
@dataclass(eq=False)
class Dense:
    """A `Coupling` that connects every lower unit to every upper unit.

    Attributes
    ----------
    weights : PackedMatrix of shape (input_count, output_count)
    transposed : bool
        Whether `weights` has the shape (output_count, input_count) instead. This is faster for
        few outputs, which would fill only part of a SIMD vector and leave threads idle.
    """

    weights: PackedMatrix
    transposed: bool = False

    position_count: ClassVar[int] = 1

    @classmethod
    def create_zeroed(cls, input_count: int, output_count: int, *, backend: Backend = CPU) -> Self:
        """Create a coupling with zero weights."""
        return cls(backend.create_matrix(input_count, output_count))

    @classmethod
    def from_array(cls, values: ArrayLike, *, backend: Backend = CPU) -> Self:
        """Create a coupling with a copy of `values`, of shape (input_count, output_count)."""
        return cls(backend.pack_matrix(values))

    @property
    def shape(self) -> tuple[int, int]:
        row_count, column_count = self.weights.shape
        return (column_count, row_count) if self.transposed else (row_count, column_count)

    @property
    def accepts_csr(self) -> bool:
        return not self.transposed

    # These return the kernel itself, so that a caller that keeps it adds no Python frame.
    @property
    def propagate_up(self) -> Matmul:
        return self.weights.matmul_transposed if self.transposed else self.weights.matmul

    @property
    def propagate_down(self) -> Matmul:
        return self.weights.matmul if self.transposed else self.weights.matmul_transposed

    def prepare_matmuls(
        self, row_count: int, sweep_count: int, is_incremental: tuple[bool, bool]
    ) -> PreparedMatmuls:
        needs_transpose = row_count * sweep_count >= MIN_ROWS_FOR_TRANSPOSE or any(is_incremental)
        if self.transposed or not needs_transpose:
            return PreparedMatmuls(self.propagate_up, self.propagate_down)
        is_lower_incremental, is_upper_incremental = is_incremental
        return PreparedMatmuls(
            _prepare_matmul(self.weights, row_count, is_lower_incremental),
            _prepare_matmul(self.weights.get_transposed(), row_count, is_upper_incremental),
        )

    def compute_weight_gradient(self, factors: list[GradientFactors]) -> Gradient:
        if not self.transposed:
            return factors
        swapped_factors = []
        for inputs, deltas, scale in factors:
            assert inputs is not None  # only a bias has no inputs
            # `tuple.__new__` skips the constructor's Python frame, in every training step.
            swapped_factors.append(tuple.__new__(GradientFactors, (deltas, inputs, scale)))
        return swapped_factors

    def to_numpy(self) -> Float32Array:
        values = self.weights.to_numpy()
        return values.T if self.transposed else values

    def bind_training_buffers(self, row_count: int) -> Self:
        """Return this coupling, which needs no buffers for its backward pass."""
        return self


@serializable("LateralWeights", ["weights", "transposed"])
class LateralWeights(Dense):
    """Connections among the units of one layer: a symmetric matrix with a zero diagonal."""

    @classmethod
    def create_zeroed(cls, unit_count: int) -> Self:  # type: ignore[override]
        """Create zero weights of shape (unit_count, unit_count)."""
        return cls(CPU.create_matrix(unit_count, unit_count))

    def symmetrize(self) -> None:
        """Undo a step's change to the diagonal, and its unequal rounding of the two triangles."""
        self.weights.symmetrize()


def _prepare_matmul(weights: PackedMatrix, row_count: int, is_incremental: bool) -> Matmul:
    if is_incremental:
        return weights.backend.create_incremental_matmul(weights, row_count).matmul
    return weights.matmul
