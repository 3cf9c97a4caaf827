"""The rows of an embedding table that each token selects."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dbnpipe.datasets.sequences import Sequences
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings.sequences import TokenSettings

PADDING_CODE = 0
UNKNOWN_WORD_CODE = 1
SUFFIX_LENGTH = 3
MIN_SUBWORD_COUNT = 5
MAX_DIGIT_FRACTION = 0.1
_DIGIT = re.compile(r"\d")
_REPEATED_LETTERS = re.compile(r"([Xx])\1+|(d{5})d+")


@serializable("Vocabulary", ["tables", "lowercase", "normalize_digits"])
@dataclass(eq=False)
class Vocabulary:
    """A token selects the row of its word and, with subwords, those of its suffix and its shape.

    Row 0 pads a window. Each table then has a row for unknown values, and one for each entry.

    Attributes
    ----------
    tables : list of list of str
        The words, most frequent first, and then any suffixes and shapes.
    lowercase, normalize_digits : bool
        As in the settings.
    """

    tables: list[list[str]]
    lowercase: bool
    normalize_digits: bool

    @classmethod
    def fit(cls, sequences: Sequences, settings: TokenSettings) -> Self:
        """Select the entries by their counts in the training `sequences`."""
        table_count = 3 if settings.subwords else 1
        counts = count_tokens(sequences)
        normalize_digits = settings.normalize_digits
        if normalize_digits == "auto":
            digit_count = sum(count for (_, token), count in counts.items() if _DIGIT.search(token))
            normalize_digits = digit_count < MAX_DIGIT_FRACTION * sum(counts.values())
        unfitted = cls([[]] * table_count, settings.lowercase, normalize_digits)
        counters: list[Counter[str]] = [Counter() for _ in range(table_count)]
        for (_, token), count in counts.items():
            for counter, value in zip(counters, unfitted._split_token(token), strict=True):
                counter[value] += count
        tables = []
        for index, counter in enumerate(counters):
            min_count = MIN_SUBWORD_COUNT if index else settings.min_count
            values = sorted(value for value, count in counter.items() if count >= min_count)
            values.sort(key=counter.__getitem__, reverse=True)
            tables.append(values[: settings.vocabulary_size])
        return cls(tables, settings.lowercase, normalize_digits)

    @property
    def row_count(self) -> int:
        return 1 + sum(1 + len(table) for table in self.tables)

    def encode_token(self, token: str) -> tuple[int, ...]:
        """Return one row index per table."""
        values = self._split_token(token)
        return tuple(
            codes.get(value, unknown_code)
            for (unknown_code, codes), value in zip(self._lookups, values, strict=True)
        )

    @cached_property
    def _lookups(self) -> list[tuple[int, dict[str, int]]]:
        lookups = []
        unknown_code = UNKNOWN_WORD_CODE
        for table in self.tables:
            codes = {value: code for code, value in enumerate(table, unknown_code + 1)}
            lookups.append((unknown_code, codes))
            unknown_code += 1 + len(table)
        return lookups

    def _split_token(self, token: str) -> tuple[str, ...]:
        token = unicodedata.normalize("NFC", token)
        word = token.lower() if self.lowercase else token
        word = _DIGIT.sub("0", word) if self.normalize_digits else word
        if len(self.tables) == 1:
            return (word,)
        return word, word[-SUFFIX_LENGTH:], compute_word_shape(token)


def compute_word_shape(token: str) -> str:
    """Return the case and digit pattern of `token`, such as "Xx" for "Paris", "ddx" for "11am"."""
    classes = (
        "d" if char.isdigit() else "X" if char.isupper() else "x" if char.isalpha() else char
        for char in token
    )
    return _REPEATED_LETTERS.sub(r"\1\2", "".join(classes))


def count_tokens(sequences: Sequences) -> dict[tuple[int, str], int]:
    """Return the number of steps of each token that occurs, by its code and its name."""
    assert sequences.tokens
    codes, names = sequences.tokens
    counts = np.zeros(len(names), np.intp)
    for block in sequences.iterate_blocks():
        counts += np.bincount(codes[block.list_steps()], minlength=len(names))
    used_codes = np.flatnonzero(counts).tolist()
    keys = [(code, names[code]) for code in used_codes]
    return dict(zip(keys, counts[used_codes].tolist(), strict=True))
