"""Chunks of tags such as B-city and I-city: their F1 score, and decoding valid ones.

The rules are those of the CoNLL-2000 script conlleval, extended to the BIOES and BILOU schemes. A
tag without a prefix, other than "O", is a chunk of one step.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dbnpipe.backend import BoolArray, Float32Array, IndexArray

OUTSIDE, BEGIN, INSIDE, END, SINGLE = range(5)
KIND_BY_PREFIX = {"B": BEGIN, "I": INSIDE, "E": END, "L": END, "S": SINGLE, "U": SINGLE}
_PREFIXED_TAG = re.compile(r"(?i)([BIELSU])[-_](.+)")


class Chunks(NamedTuple):
    """Chunks in order. Each field has the shape (chunk_count,)."""

    first_steps: IndexArray
    last_steps: IndexArray
    types: IndexArray
    sequence_indices: IndexArray


class ChunkCounts(NamedTuple):
    """The true and the predicted chunks, and a mask of the true ones that were predicted."""

    true: Chunks
    predicted: Chunks
    is_found: BoolArray

    def compute_scores(self) -> dict[str, float]:
        """Return "f1", "precision" and "recall". Without any chunks, they are 1."""
        correct_count = int(self.is_found.sum())
        true_count = len(self.true.types)
        predicted_count = len(self.predicted.types)
        denominators = {
            "f1": (true_count + predicted_count) / 2,
            "precision": predicted_count,
            "recall": true_count,
        }
        default = float(true_count == predicted_count)
        return {
            name: correct_count / count if count else default
            for name, count in denominators.items()
        }

    def count_errors_by_sequence(self, sequence_count: int) -> IndexArray:
        """Return the number of missed chunks plus that of spurious ones."""
        true_counts, predicted_counts, correct_counts = (
            np.bincount(indices, minlength=sequence_count)
            for indices in (
                self.true.sequence_indices,
                self.predicted.sequence_indices,
                self.true.sequence_indices[self.is_found],
            )
        )
        return true_counts + predicted_counts - 2 * correct_counts


class TagScheme:
    """The meaning of the tags `names`. In arrays of indices into them, -1 is a missing tag."""

    def __init__(self, names: Sequence[object]) -> None:
        tags = list(map(str, names))
        has_bare_prefixes = {"B", "I"} <= set(tags) <= {*KIND_BY_PREFIX, "O"}
        kinds = []
        type_names = []
        for tag in [*tags, "O"]:
            if match := _PREFIXED_TAG.fullmatch(f"{tag}-chunk" if has_bare_prefixes else tag):
                kinds.append(KIND_BY_PREFIX[match[1].upper()])
            else:
                kinds.append(OUTSIDE if tag.upper() == "O" else SINGLE)
            type_names.append(match[2] if match else tag)
        self.kinds = np.array(kinds, np.intp)
        self.type_names, self.types = np.unique_inverse(type_names)
        self.is_open = np.isin(self.kinds, (BEGIN, INSIDE))
        self.is_continuation = np.isin(self.kinds, (INSIDE, END))

    def find_chunks(self, tags: IndexArray, lengths: IndexArray) -> Chunks:
        """Return the chunks of the concatenated `tags` of sequences of `lengths`."""
        continues = self._find_continued_steps(tags, lengths)
        is_inside = self.kinds[tags] != OUTSIDE
        first_steps = np.flatnonzero(is_inside & ~continues)
        last_steps = np.flatnonzero(is_inside & ~np.append(continues, False)[1:])
        sequence_indices = lengths.cumsum().searchsorted(first_steps, "right")
        return Chunks(first_steps, last_steps, self.types[tags[first_steps]], sequence_indices)

    def count_chunks(
        self, true_tags: IndexArray, predicted_tags: IndexArray, lengths: IndexArray
    ) -> ChunkCounts:
        """Compare chunks, ignoring the steps whose true tag is missing."""
        true = self.find_chunks(true_tags, lengths)
        predicted = self.find_chunks(np.where(true_tags < 0, -1, predicted_tags), lengths)
        signatures = np.full((2, len(true_tags)), -1)
        signatures[:, predicted.first_steps] = predicted.last_steps, predicted.types
        is_found = (signatures[:, true.first_steps] == (true.last_steps, true.types)).all(axis=0)
        return ChunkCounts(true, predicted, is_found)

    def find_invalid_steps(self, tags: IndexArray, lengths: IndexArray) -> BoolArray:
        """Return a mask of the I- and E- tags that continue no chunk."""
        return self.is_continuation[tags] & ~self._find_continued_steps(tags, lengths)

    def decode_valid_tags(self, logits: Float32Array, lengths: IndexArray) -> IndexArray:
        """Return the most probable tags without invalid steps. Most sequences need no search."""
        tags = logits.argmax(axis=1)
        stops = lengths.cumsum()
        invalid_steps = np.flatnonzero(self.find_invalid_steps(tags, lengths))
        for index in np.unique(stops.searchsorted(invalid_steps, "right")):
            steps = slice(stops[index] - lengths[index], stops[index])
            tags[steps] = self._run_viterbi(logits[steps])
        return tags

    def _find_continued_steps(self, tags: IndexArray, lengths: IndexArray) -> BoolArray:
        previous_tags = np.roll(tags, 1)
        previous_tags[(lengths.cumsum() - lengths)[lengths > 0]] = -1
        has_same_type = self.types[tags] == self.types[previous_tags]
        return self.is_continuation[tags] & self.is_open[previous_tags] & has_same_type

    def _run_viterbi(self, logits: Float32Array) -> list[int]:
        """Any tag may precede a tag that is no continuation, so a step is linear in the tags."""
        tag_count = logits.shape[1]
        types = self.types[:tag_count]
        is_continuation = self.is_continuation[:tag_count]
        is_open = self.is_open[:tag_count]
        scores = np.empty(logits.shape)
        scores[0] = np.where(is_continuation, -np.inf, logits[0])
        for step in range(1, len(logits)):
            best_by_type = np.full(len(self.type_names), -np.inf)
            np.maximum.at(best_by_type, types[is_open], scores[step - 1, is_open])
            best = np.where(is_continuation, best_by_type[types], scores[step - 1].max())
            scores[step] = best + logits[step]
        path = [int(scores[-1].argmax())]
        for row in scores[-2::-1]:
            is_allowed = ~is_continuation[path[-1]] | (is_open & (types == types[path[-1]]))
            path.append(int(np.where(is_allowed, row, -np.inf).argmax()))
        return path[::-1]
