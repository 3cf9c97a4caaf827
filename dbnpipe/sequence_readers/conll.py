"""Tagged sentences with one token per line."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched, chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

from dbnpipe.datasets.formats import detect_format
from dbnpipe.datasets.sequences import SequenceFormat
from dbnpipe.datasets.stream import Block
from dbnpipe.errors import InputError
from dbnpipe.sequence_readers.column_roles import find_column
from dbnpipe.sequence_readers.context import RECORDS_PER_BLOCK, ReadingContext
from dbnpipe.sequence_readers.objects import attach_tags, convert_sequences

HEAD_LINE_COUNT = 500
CONLLU_COLUMN_COUNT = 10
CONLLU_TAG_INDEX = 3  # the universal part of speech


class Sentence(NamedTuple):
    """The tokens and tags that start at the line `line_number`."""

    line_number: int
    tokens: list[str]
    tags: list[str]


class Layout(NamedTuple):
    """The columns of a file. `separator` is a tab, or None for any whitespace."""

    separator: str | None
    column_count: int
    token_index: int
    tag_index: int
    is_conllu: bool


def read_conll(path: Path, name: str, context: ReadingContext) -> Iterator[Block]:
    """Read a CoNLL file, in which empty lines separate the sentences."""
    lines = context.iterate_lines(path, name)
    if detect_format(path) == ".ctf":
        sentences = _parse_cntk_sentences(lines)
    else:
        head = list(islice(lines, HEAD_LINE_COUNT))
        layout = _detect_layout([line for _, line in head], name, context)
        sentences = _parse_sentences(chain(head, lines), layout, name)
    for batch in batched(sentences, RECORDS_PER_BLOCK, strict=False):
        yield _create_block(batch, name, context)


def _create_block(batch: tuple[Sentence, ...], name: str, context: ReadingContext) -> Block:
    def describe_location(index: int) -> str:
        return f"{name}, line {batch[index].line_number}"

    token_lists = [sentence.tokens for sentence in batch]
    sequences = convert_sequences(token_lists, describe_location, splits_punctuation=False)
    sequences = replace(sequences, format=SequenceFormat(context.settings.text_column))
    if context.reads_labels:
        sequences = attach_tags(sequences, [sentence.tags for sentence in batch], describe_location)
    return Block(sequences)


def _split_line(line: str, separator: str | None) -> list[str]:
    return [cell.strip() for cell in line.strip().split(separator)]


def _detect_layout(lines: list[str], name: str, context: ReadingContext) -> Layout:
    lines = [line for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    if not lines:
        raise InputError(f"{name} has no tokens")
    separator = "\t" if 2 * sum("\t" in line.strip() for line in lines) > len(lines) else None
    rows = [_split_line(line, separator) for line in lines]
    [(column_count, _)] = Counter(map(len, rows)).most_common(1)
    if column_count == 1 and context.reads_labels:
        raise InputError(
            f"{name} has no tags: a line needs a token and its tag, separated by a tab or spaces"
        )
    is_numbered = column_count > 1 and all(re.fullmatch(r"[\d.-]+", row[0]) for row in rows)
    is_numbered = is_numbered and rows[0][0].startswith("1") and column_count > 2
    is_conllu = is_numbered and column_count == CONLLU_COLUMN_COUNT

    def parse_column_number(value: str | None, setting: str, default: int) -> int:
        if not value:
            return default
        if not (value.isdecimal() and 1 <= int(value) <= column_count):
            raise InputError(
                f"{name}: {setting} must be a column number from 1 to {column_count}, got {value!r}"
            )
        return int(value) - 1

    text_column = context.settings.text_column
    model_column = context.model_format.text if context.model_format else None
    if not text_column and model_column and model_column.isdecimal() and column_count > 1:
        text_column = model_column
    token_index = parse_column_number(text_column, "data.text", int(is_numbered))
    default_tag_index = CONLLU_TAG_INDEX if is_conllu else column_count - 1
    tag_index = parse_column_number(context.label, "--label", default_tag_index)
    return Layout(separator, column_count, token_index, tag_index, is_conllu)


def _parse_sentences(
    lines: Iterable[tuple[int, str]], layout: Layout, name: str
) -> Iterator[Sentence]:
    sentence = Sentence(0, [], [])
    is_first = True
    for number, line in chain(lines, [(0, "")]):
        cells = _split_line(line, layout.separator)
        if not line.strip() or line.startswith("-DOCSTART-"):
            if sentence.tokens:
                yield sentence
                sentence = Sentence(0, [], [])
            continue
        is_complete = len(cells) == layout.column_count
        # "#" is also a token, so a comment must precede its sentence and not look like one.
        if line.startswith("#") and not sentence.tokens and (not is_complete or " = " in line):
            continue
        if not is_complete and layout.separator:
            cells = line.split()
        if len(cells) != layout.column_count:
            raise InputError(
                f"{name}, line {number}: {line.strip()[:80]!r} has {len(cells)} columns, but most "
                f"lines have {layout.column_count}; a CoNLL file has one token per line"
            )
        token = cells[layout.token_index]
        tag = cells[layout.tag_index]
        is_header = is_first and _is_header(token, tag)
        is_first = False
        if is_header or (layout.is_conllu and not cells[0].isdecimal()):  # a multiword token
            continue
        sentence = sentence if sentence.tokens else Sentence(number, [], [])
        sentence.tokens.append(token)
        sentence.tags.append(tag)


def _is_header(token: str, tag: str) -> bool:
    has_tag_name = find_column([tag], "tags", None, "") is not None
    return has_tag_name and find_column([token], "token", None, "") is not None


def _parse_cntk_sentences(lines: Iterable[tuple[int, str]]) -> Iterator[Sentence]:
    """Parse the download of ATIS, whose lines have a sentence number and names in comments."""
    for _, group in groupby(lines, key=lambda item: item[1].split("\t")[0]):
        numbered_lines = list(group)[1:-1]  # without the markers BOS and EOS
        comments = [re.findall(r"\|# (\S+)", line) for _, line in numbered_lines]
        tokens = [names[0] for names in comments]
        yield Sentence(numbered_lines[0][0], tokens, [names[-1] for names in comments])
