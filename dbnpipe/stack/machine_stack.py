"""A stack of trained levels, and the deterministic pass up through it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from dbnpipe.backend import Backend, CsrBatch, Float32Array, Float64Array, IndexArray
from dbnpipe.base import LabelsLike
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.labels import NO_CLASS, encode_labels
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.stack.levels import Level, MachineLevel
from dbnpipe.utils.blockwise import Rows, iterate_blocks, map_blocks


class Stack[LevelType: Level](NamedTuple):
    """The preprocessing and the levels of a DBN. An RBM or a DBM is a stack of one level.

    Attributes
    ----------
    preprocessor : Preprocessor
    levels : sequence of MachineLevel or NetworkLevel
        From the bottom up.
    classes : ndarray of shape (class_count,) or None
        The labels that are part of the top machine's visible layer, if any.
    """

    preprocessor: Preprocessor
    levels: Sequence[LevelType]
    classes: NDArray[Any] | None = None

    @property
    def backend(self) -> Backend:
        return self.levels[0].backend

    def transfer_to(self, backend: Backend) -> Self:
        """Return this stack with its levels on `backend`."""
        if backend is self.backend:
            return self
        levels = [cast(LevelType, level.transfer_to(backend)) for level in self.levels]
        return self._replace(levels=levels)

    @property
    def without_bounds(self) -> Self:
        """This stack for unbounded inputs, as energies and likelihoods need."""
        return self._replace(preprocessor=self.preprocessor.without_bounds)

    @property
    def max_width(self) -> int:
        return max(self.preprocessor.width, *(level.max_width for level in self.levels))

    def iterate_blocks(self, rows: Rows) -> Iterator[slice]:
        """Yield slices of `rows` that are small enough to pass through every level at once."""
        return iterate_blocks(rows.shape[0], self.max_width, self.backend.values_per_block)

    def iterate_chain_blocks(self, chain_count: int) -> Iterator[slice]:
        """Yield slices of `chain_count` Gibbs chains that are swept together."""
        return iterate_blocks(chain_count, self.max_width, self.backend.values_per_chain_block)

    def apply_by_block(self, function: Callable[[Rows], Float64Array], rows: Rows) -> Float64Array:
        """Concatenate the results of `function` on each block of encoded `rows`."""
        return np.concatenate([function(rows[block]) for block in self.iterate_blocks(rows)])

    def preprocess_block(self, block: Rows) -> tuple[Float32Array, bool]:
        """Preprocess encoded rows, and return whether NaN marks missing values in the result."""
        if isinstance(block, CsrBatch):  # preprocessed already
            return cast(Float32Array, block), False
        if self.levels[0].supports_nan:
            return self.preprocessor.transform_keeping_nan(block)
        return self.preprocessor.transform(block), False

    def encode_classes(self, y: LabelsLike, row_count: int) -> IndexArray:
        """Return each row's index into `classes`, for one label or one per row. None gives -1."""
        if y is None:
            return np.full(row_count, NO_CLASS)
        if self.classes is None:
            raise InputError("a class was given, but this model was trained with labels=False")
        class_indices = encode_labels(y, self.classes, row_count)
        if (class_indices == NO_CLASS).any():
            raise InputError("y contains None or NaN; pass a class for every row, or y=None")
        return class_indices


# Only a stack without autoencoders defines a probability distribution.
type MachineStack = Stack[MachineLevel]


def transform_rows(stack: Stack[Level], rows: Rows) -> Float32Array:
    """Return the top level's outputs for encoded `rows`."""
    top_level = stack.levels[-1]

    def write_outputs(block: Rows, out: Float32Array) -> None:
        top_level.compute_outputs(*_compute_top_inputs(stack, block), out)

    csr_rows = stack.preprocessor.make_csr_view(rows)
    if csr_rows and stack.levels[0].accepts_csr:
        max_width = max(level.output_count for level in stack.levels)
        return map_blocks(csr_rows, top_level.output_count, write_outputs, max_width)
    max_width = stack.max_width if rows.shape[0] > 1 else 0  # computing it slows a single row
    return map_blocks(rows, top_level.output_count, write_outputs, max_width, stack.backend)


def compute_level_outputs(
    stack: Stack[Level], rows: Float32Array, first_level: int = 0
) -> list[Float32Array]:
    """Return the outputs of ``levels[first_level:]`` for preprocessed, mean-imputed `rows`."""
    if stack.levels[0].supports_nan:
        rows = stack.preprocessor.restore_nan(rows)
    outputs = []
    for level in stack.levels:
        rows = _compute_outputs(level, rows, has_nan=False)
        outputs.append(rows)
    return [stack.backend.to_host(output) for output in outputs[first_level:]]


def compute_free_energies(stack: MachineStack, rows: Rows) -> Float64Array:
    """Return the first machine's free energy of each encoded row, with any class summed out."""
    stack = stack.without_bounds

    def compute_log_weights(block: Rows) -> Float64Array:
        return stack.levels[0].compute_class_log_weights(*stack.preprocess_block(block))

    log_weights = stack.apply_by_block(compute_log_weights, rows)
    return -logsumexp(log_weights, axis=1) if log_weights.shape[1] > 1 else -log_weights[:, 0]


def compute_class_probabilities(stack: MachineStack, rows: Rows) -> Float64Array:
    """Return p(class | row) in the top machine, of shape (row_count, class_count)."""

    def compute_log_weights(block: Rows) -> Float64Array:
        return stack.levels[-1].compute_class_log_weights(*_compute_top_inputs(stack, block))

    return softmax(stack.apply_by_block(compute_log_weights, rows), axis=1)


def _compute_top_inputs[L: Level](stack: Stack[L], block: Rows) -> tuple[Float32Array, bool]:
    rows, has_nan = stack.preprocess_block(block)
    for level in stack.levels[:-1]:
        rows = _compute_outputs(level, rows, has_nan)
        has_nan = False
    return rows, has_nan


def _compute_outputs(level: Level, rows: Float32Array, has_nan: bool) -> Float32Array:
    outputs = level.backend.allocate_aligned(len(rows), level.output_count)
    level.compute_outputs(rows, has_nan, outputs)
    return outputs
