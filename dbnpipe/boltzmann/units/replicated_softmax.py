"""Replicated softmax visible units, for word counts (Salakhutdinov and Hinton, 2009)."""

import numpy as np

from dbnpipe import limits
from dbnpipe.backend import Conditioning, Float32Array, Float64Array
from dbnpipe.boltzmann.units.composite import Composite
from dbnpipe.errors import InputError
from dbnpipe.serialization.registry import serializable

MIN_RELATIVE_FREQUENCY = 0.01  # of a word, relative to the uniform distribution


@serializable("ReplicatedSoftmax", ["bias"])
class ReplicatedSoftmax(Composite, kind="replicated_softmax"):
    """The counts of a document's words, each of which is a draw from one softmax.

    The machine models a document given its length, so a Gibbs chain keeps its total count. The
    paper's hidden bias, which grows with the length, is a common offset of a unit's weights.
    """

    activation = "softmax"
    keeps_total = True

    def draw(
        self,
        preactivations: Float32Array,
        mean: Float32Array | None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
    ) -> None:
        """Draw documents of one word."""
        totals = np.ones(len(preactivations), np.float32)
        self.draw_counts(preactivations, totals, mean, sample, key, conditioning)

    def draw_counts(
        self,
        preactivations: Float32Array,
        totals: Float32Array,
        mean: Float32Array | None,
        sample: Float32Array | None,
        key: int,
        conditioning: Conditioning | None,
    ) -> None:
        """Like `draw`, for documents whose lengths are `totals`, of shape (row_count,)."""
        if conditioning is not None and conditioning.clamp is not None:
            raise InputError("replicated softmax units support no missing values or conditions")
        probabilities = sample if mean is None else mean
        assert probabilities is not None
        self.backend.sample_categorical(
            preactivations, np.array([len(self)]), mean=probabilities, conditioning=conditioning
        )
        if sample is not None:
            draw_counts = totals.round().astype(np.intp)
            self.backend.sample_multinomial(probabilities, draw_counts, sample, key)
        if mean is not None:
            mean *= totals[:, None]

    def log_partition(
        self, preactivations: Float32Array, conditioning: Conditioning | None = None
    ) -> Float64Array:
        """Support only clamped counts, as the sum over the others depends on their total."""
        assert conditioning is not None
        assert conditioning.clamp is not None
        return np.einsum("ij,ij->i", preactivations, conditioning.clamp, dtype=float)

    def invert_activation(self, means: Float32Array) -> Float32Array:
        frequencies = means / (means.sum() or 1)
        return np.log(frequencies + np.float32(MIN_RELATIVE_FREQUENCY / len(self)))


def check_counts(rows: Float32Array) -> None:
    """Raise `InputError` unless `rows` are states of replicated softmax units."""
    is_invalid = ~(rows >= 0) | (rows != np.floor(rows))
    if is_invalid.any():
        raise InputError(
            f"replicated softmax units require nonnegative integers, got {rows[is_invalid][0]:g}"
        )
    max_length = int(rows.sum(axis=1, dtype=float).max(initial=0))
    limits.check_limit(limits.MAX_DOCUMENT_LENGTH, max_length, "words", "a row")
