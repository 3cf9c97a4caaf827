"""The spellings of a missing value, and the columns in which they are ordinary values."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

MISSING_TOKENS = (
    *("", "NA", "N/A", "N.A.", "#N/A", "#NA", "<NA>", "NaN", "-NaN", "NaT", "null", "(null)"),
    *("None", "nil", "missing", "\\N", "?", ".", "..", "-", "--", "\N{EN DASH}", "\N{EM DASH}"),
)
# Among words, these can be an answer, such as "no allergy" or a negative test result.
WORD_TOKENS = ("None", "nil", "missing", ".", "..", "-", "--", "\N{EN DASH}", "\N{EM DASH}")
MAX_LOGGED_COLUMNS = 30

# The number of missing cells by column name and then by spelling. An empty cell is "".
type MissingCounts = dict[str, dict[str, int]]

# Tokens are case-insensitive, but no program writes these for a missing value: Na is sodium.
_TOKEN_BY_WORD = {"Na": "NA", "Nan": "NaN", "Nat": "NaT", "NAT": "NaT"}
_SHORT_CODE = re.compile(r"[A-Z]{2,5}")
_LOWERCASE_TOKENS = frozenset(map(str.lower, MISSING_TOKENS))


def is_missing_token(text: str) -> bool:
    """Return whether the trimmed `text` is one of `MISSING_TOKENS`."""
    return text.lower() in _LOWERCASE_TOKENS


def list_missing_tokens(
    extra_tokens: Sequence[str], literal_tokens: Collection[str] = ()
) -> list[str]:
    """Return the strings that denote a missing value in one column.

    Parameters
    ----------
    extra_tokens : sequence of str
        Those of `data.missing`. If they include "", they replace the built-in ones.
    literal_tokens : collection of str
        The built-in ones that are values in this column.
    """
    if "" in extra_tokens:
        return list(extra_tokens)
    return [*(token for token in MISSING_TOKENS if token not in literal_tokens), *extra_tokens]


def list_missing_numbers(extra_tokens: Sequence[str]) -> list[float]:
    """Return the values of the numeric `extra_tokens`, so that -999 also matches -999.0."""
    numbers = []
    for token in extra_tokens:
        with suppress(ValueError):
            numbers.append(float(token))
    return numbers


def find_literal_tokens(words: Collection[str], *, is_na_literal: bool) -> list[str]:
    """Return the built-in tokens that can be values in a column of words.

    Parameters
    ----------
    words : collection of str
        The distinct cells, including any tokens.
    is_na_literal : bool
        Whether the source distinguishes the string "NA" from a missing value.
    """
    tokens = {token for word, token in _TOKEN_BY_WORD.items() if word in words}
    values = [
        unicodedata.normalize("NFKC", word).removesuffix(".")
        for word in words
        if not is_missing_token(word)
    ]
    short_codes = set(filter(_SHORT_CODE.fullmatch, values))
    if is_na_literal or 2 * len(short_codes) > len(set(map(str.upper, values))):
        tokens.add("NA")
    return [*WORD_TOKENS, *sorted(tokens)]


def format_missing_counts(counts: Mapping[str, int]) -> str:
    """Format one column's counts by spelling, as in "12 empty, 3 'NA'"."""
    return ", ".join(
        f"{count:,} {repr(spelling) if spelling else 'empty'}"
        for spelling, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    )


def describe_missing_tokens(missing_counts: MissingCounts) -> list[str]:
    """Return one log line for each column in which a non-empty cell was read as missing."""
    messages = [
        f"Missing values in the column {name!r}: {format_missing_counts(counts)}."
        for name, counts in missing_counts.items()
        if any(counts)
    ]
    if len(messages) > MAX_LOGGED_COLUMNS:
        other_count = len(messages) - MAX_LOGGED_COLUMNS
        messages[MAX_LOGGED_COLUMNS:] = [
            f"Missing values in {other_count:,} more columns; `dbnpipe inspect` lists them."
        ]
    return messages
