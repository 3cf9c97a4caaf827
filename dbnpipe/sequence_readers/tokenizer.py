"""Splitting texts into words and punctuation marks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.datasets.sequences import Sequences, Symbols, expand_ranges

# Scripts without spaces give one token per character.
TOKEN_PATTERN = (
    r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\pL\pN\pM_]+(?:'[\pL\pM]+)*|[^\s\pZ\p{Cf}])"
)
LINE_BREAK_PATTERN = r"(?i)<br\s*/?>"


def tokenize_texts(texts: list[str], *, splits_punctuation: bool) -> Sequences:
    """Split `texts` at whitespace and, if `splits_punctuation`, around each punctuation mark.

    An apostrophe inside a word is part of it, and an HTML line break is then whitespace.
    """
    cells = pa.array(texts, pa.large_string())
    if splits_punctuation:
        cells = pc.replace_substring_regex(cells, LINE_BREAK_PATTERN, " ")
    chunks = _split_at_whitespace(cells)
    if not splits_punctuation:
        return chunks
    # The pattern is slow, so it sees each distinct chunk only once.
    assert chunks.tokens
    distinct = pa.array(chunks.tokens.names, pa.large_string())
    distinct = pc.replace_substring(distinct, "\N{RIGHT SINGLE QUOTATION MARK}", "'")
    distinct = pc.replace_substring_regex(distinct, r"\p{Cf}", "")
    parts = _split_at_whitespace(pc.replace_substring_regex(distinct, TOKEN_PATTERN, r"\1 "))
    assert parts.tokens
    counts = parts.lengths[chunks.tokens.codes]
    codes = parts.tokens.codes[expand_ranges(parts.starts[chunks.tokens.codes], counts)]
    totals = np.append(0, counts.cumsum())
    lengths = totals[chunks.starts + chunks.lengths] - totals[chunks.starts]
    return Sequences.from_lengths(lengths, tokens=Symbols(codes, parts.tokens.names))


def _split_at_whitespace(cells: pa.Array) -> Sequences:
    lists = pc.utf8_split_whitespace(cells)
    words = lists.flatten()
    is_word = pc.greater(pc.binary_length(words), 0)
    parent_indices = pc.list_parent_indices(lists).filter(is_word).to_numpy()
    encoded = words.filter(is_word).dictionary_encode()
    tokens = Symbols(encoded.indices.to_numpy(), encoded.dictionary.to_pylist())
    return Sequences.from_lengths(np.bincount(parent_indices, minlength=len(cells)), tokens=tokens)
