"""The first layer of a network on a table: one learned vector per column."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NoReturn, Self

from dbnpipe.backend import (
    IDENTITY,
    Conditioning,
    EmbeddingFactors,
    EmbeddingLayout,
    Epilogue,
    Float32Array,
    Gradient,
    GradientFactors,
    IndexArray,
    PackedMatrix,
)
from dbnpipe.serialization.registry import serializable


@serializable("Embedding", ["weights", "inputs", "gain", "level_decay"])
@dataclass(eq=False)
class Embedding:
    """A coupling that maps each input to a vector, and sums the vectors of each group of inputs.

    Its cost per row depends on the number of inputs, and not on the size of the table.

    Attributes
    ----------
    weights : PackedMatrix of shape (table_row_count, embedding_size)
    inputs, gain, level_decay
        As in `EmbeddingLayout`.
    """

    weights: PackedMatrix
    inputs: IndexArray
    gain: float
    level_decay: float

    position_count: ClassVar[int] = 1
    accepts_csr: ClassVar[bool] = False

    @cached_property
    def layout(self) -> EmbeddingLayout:
        return EmbeddingLayout(self.inputs, self.gain, self.level_decay)

    @cached_property
    def shape(self) -> tuple[int, int]:
        group_count = int(self.inputs[:, 1].max()) + 1
        return len(self.inputs), group_count * self.weights.shape[1]

    def propagate_up(
        self,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        forward_output: Float32Array | None = None,
        conditioning: Conditioning | None = None,
    ) -> None:
        """Embed `x`, and apply `epilogue`. `mean` is required. See `Matmul`."""
        assert mean is not None
        backend = self.weights.backend
        backend.embed_rows(self.weights, self.layout, x, mean)
        backend.apply_epilogue(
            mean,
            epilogue,
            bias=bias,
            mean=mean,
            sample=sample,
            key=key,
            forward_output=forward_output,
            conditioning=conditioning,
        )

    def propagate_down(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError("an Embedding has no gradient with respect to its inputs")

    def compute_weight_gradient(self, factors: list[GradientFactors]) -> Gradient:
        ((x, deltas, scale),) = factors
        assert x is not None and isinstance(scale, float)
        return EmbeddingFactors(self.layout, x, deltas, scale)

    def to_numpy(self) -> Float32Array:
        return self.weights.to_numpy()

    def bind_training_buffers(self, row_count: int) -> Self:
        """Return this coupling, which needs no buffers for its backward pass."""
        return self
