"""Sequences of variable length, concatenated without padding."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dbnpipe.backend import IndexArray
from dbnpipe.serialization.registry import serializable
from dbnpipe.tables.schema import Column, Schema

STEPS_PER_BLOCK = 2**16
MISSING_CODE = -1


class Symbols(NamedTuple):
    """The token or the tag of each step, as an index into `names`, or `MISSING_CODE`."""

    codes: NDArray[np.int32]
    names: list[Any]

    @classmethod
    def from_values(cls, values: list[Any]) -> Self:
        """Encode strings or integers. None is a missing value."""
        names = [name for name in dict.fromkeys(values) if name is not None]
        code_by_name = {None: MISSING_CODE} | {name: code for code, name in enumerate(names)}
        return cls(np.fromiter(map(code_by_name.__getitem__, values), np.int32, len(values)), names)

    def decode(self, steps: IndexArray | slice) -> list[Any]:
        """Return the values of `steps`."""
        return [None if code < 0 else self.names[code] for code in self.codes[steps].tolist()]


@serializable("SequenceFormat", ["text", "identifier", "time", "schema", "frame_seconds"])
@dataclass
class SequenceFormat:
    """How sequences were read. A model stores it to read new files alike.

    Attributes
    ----------
    text : str or None
        The column of the texts or, in a long table, of the tokens.
    identifier : str or None
        The column that identifies a sequence.
    time : Column or None
        The column that orders the rows of a long table.
    schema : Schema or None
        The feature columns of a long table.
    frame_seconds : float or None
        The duration of a frame of music.
    """

    text: str | None = None
    identifier: str | None = None
    time: Column | None = None
    schema: Schema | None = None
    frame_seconds: float | None = None


@dataclass(frozen=True, eq=False)
class Sequences:
    """A collection of sequences, in which a step has a token, features or both.

    It acts as a matrix with one row per sequence. Selecting rows copies no steps, so the arrays of
    steps can be memory-mapped. An integer index gives one sequence's tokens, or else its features.

    Attributes
    ----------
    starts, lengths : ndarray of shape (sequence_count,)
        Each sequence's range in the arrays of steps.
    tokens, tags : Symbols or None
    features : ndarray of shape (step_count, feature_count) or None
    format : SequenceFormat
    """

    starts: IndexArray
    lengths: IndexArray
    tokens: Symbols | None = None
    features: NDArray[Any] | None = None
    tags: Symbols | None = None
    format: SequenceFormat = field(default_factory=SequenceFormat)

    @classmethod
    def from_lengths(cls, lengths: ArrayLike, **fields: Any) -> Self:
        """Create consecutive sequences."""
        lengths = np.asarray(lengths, np.intp)
        return cls(lengths.cumsum() - lengths, lengths, **fields)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), 1

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):  # scikit-learn selects rows by X[indices, ...]
            index = index[0]
        if not isinstance(index, int | np.integer):
            return Sequences(
                self.starts[index],
                self.lengths[index],
                self.tokens,
                self.features,
                self.tags,
                self.format,
            )
        steps = slice(self.starts[index], self.starts[index] + self.lengths[index])
        if self.tokens:
            return self.tokens.decode(steps)
        assert self.features is not None
        return self.features[steps]

    def __repr__(self) -> str:
        return f"<{len(self):,} sequences of {self.lengths.sum():,} steps in total>"

    def list_steps(self) -> IndexArray:
        """Return the indices of the steps of all sequences in turn."""
        return expand_ranges(self.starts, self.lengths)

    def split_by_sequence(self, values: Any) -> list[Any]:
        """Split `values`, which has one item for each of `list_steps`."""
        return [
            values[start:stop] for start, stop in pairwise([0, *self.lengths.cumsum().tolist()])
        ]

    def iterate_blocks(self) -> Iterator[Sequences]:
        """Yield consecutive parts of about `STEPS_PER_BLOCK` steps."""
        return map(self.__getitem__, split_by_total(self.lengths, STEPS_PER_BLOCK))

    def cut_into_segments(self, max_length: int) -> Sequences:
        """Return consecutive segments of at most `max_length` steps, without empty ones."""
        counts = -(-self.lengths // max_length)
        offsets = expand_ranges(np.zeros_like(counts), counts) * max_length
        lengths = np.minimum(self.lengths.repeat(counts) - offsets, max_length)
        return replace(self, starts=self.starts.repeat(counts) + offsets, lengths=lengths)


def expand_ranges(starts: IndexArray, lengths: IndexArray) -> IndexArray:
    """Concatenate ``range(start, start + length)`` for each start and length."""
    shifts = (starts - lengths.cumsum() + lengths).repeat(lengths)
    return shifts + np.arange(len(shifts))


def split_by_total(lengths: IndexArray, total: int) -> list[slice]:
    """Split the indices of `lengths` into slices whose lengths add up to about `total`."""
    block_indices = ((lengths + 1).cumsum() - lengths - 1) // total  # empty sequences count too
    starts = np.flatnonzero(np.diff(block_indices, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(lengths)])]
