"""Detecting the encoding, line endings, separator and null spelling of a delimited text file."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path

from charset_normalizer import from_bytes

from dbnpipe import limits
from dbnpipe.errors import InputError, logger
from dbnpipe.tables.header_detection import HEAD_LINE_COUNT, Record, contains_any_name, has_numbers
from dbnpipe.tables.missing_values import is_missing_token

SEPARATORS = "\t;|,"  # on a tie the first wins, because a comma may be a decimal mark
# In order of preference. The best match of short text is often a wrong legacy code page.
ENCODINGS = ("utf_8", "utf_16", "cp1252", "utf_16_le")
HEAD_BYTES = 2**18
MIN_SAMPLE_BYTES = 128  # in a shorter sample, one accented letter suggests a CJK encoding
MIN_HEAD_LINE_COUNT = 12  # read even if they exceed HEAD_BYTES

_ALIGNED_NUMBERS = re.compile(r"\d\.? {2,}[-+.]?\d")
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')
_BARE_WORD = re.compile(r"(?!(NA|NaN|TRUE|FALSE|true|false)$)[^\W\d]")
_UNDECODED_BYTE = re.compile(r"[\ud800-\udfff]")  # as "surrogateescape" represents it
_LONG_ASCII_RUN = re.compile(rb"([\t-~]{30})[\t-~]+([\t-~]{30})")


def detect_encoding(path: Path, name: str) -> str:
    """Return the first of `ENCODINGS` that charset-normalizer finds plausible, by default UTF-8.

    Decoding is strict, so a file in another encoding fails at its first invalid line.
    """
    matches = from_bytes(_read_encoding_sample(path))
    if not matches:
        raise InputError(
            f"{name} is not text in UTF-8, UTF-16 or Windows-1252; "
            "set data.encoding if it has another encoding"
        )
    plausible = {encoding for match in matches for encoding in match.could_be_from_charset}
    encoding = next((encoding for encoding in ENCODINGS if encoding in plausible), "utf_8")
    if encoding == "cp1252":  # a few letters of another code page look the same
        logger.warning("Decoding %s as Windows-1252; data.encoding overrides this.", name)
    return encoding


def _read_encoding_sample(path: Path) -> bytes:
    """Return the first chunk that is not plain ASCII, with long ASCII runs shortened."""
    with path.open("rb") as file:
        chunks = iter(partial(file.read, HEAD_BYTES), b"")
        sample = next((chunk for chunk in chunks if not chunk.isascii() or 0 in chunk), b"")
    if len(sample) == HEAD_BYTES and (prefix := re.match(rb"(?s)(?:..)*[\0-\x7f]{2}", sample)):
        sample = prefix[0]  # ends on a character boundary in both UTF-8 and UTF-16
    # charset-normalizer probes a few hundred bytes, which could otherwise all be digits.
    sample = _LONG_ASCII_RUN.sub(rb"\1\2", sample)
    return sample if 0 in sample else sample.ljust(MIN_SAMPLE_BYTES)


def read_head(path: Path, encoding: str, name: str) -> tuple[list[str], bool]:
    """Return the first lines of a file, and whether any ends in CR without LF."""
    lines: list[str] = []
    character_count = 0
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            while len(lines) < HEAD_LINE_COUNT and (
                character_count < HEAD_BYTES or len(lines) < MIN_HEAD_LINE_COUNT
            ):
                line = file.readline(limits.MAX_LINE_BYTES)
                check_line_length(line, name)
                if not line.isascii() and _UNDECODED_BYTE.search(line):
                    raise make_encoding_error(f"{name}, line {len(lines) + 1}", encoding)
                if not lines and len(line) > limits.MAX_TABLE_COLUMNS:
                    column_count = max(map(line.count, SEPARATORS)) + 1
                    limits.check_limit(limits.MAX_TABLE_COLUMNS, column_count, "columns", name)
                lines.append(line.removeprefix("\ufeff"))
                character_count += len(line)
            return lines, file.newlines not in (None, "\n", "\r\n", ("\n", "\r\n"))
    except UnicodeError:
        raise make_encoding_error(name, encoding) from None
    except LookupError as error:
        raise InputError(f"cannot read {name} in the encoding {encoding}: {error}") from None


def make_encoding_error(location: str, encoding: str) -> InputError:
    return InputError(
        f"{location} cannot be decoded as {encoding}; "
        "set data.encoding to the file's encoding, such as cp1252, cp1251 or shift_jis"
    )


def check_line_length(line: str | bytes, name: str) -> None:
    if len(line) >= limits.MAX_LINE_BYTES:
        raise InputError(
            f"{name} has a line that exceeds the limit of {limits.MAX_LINE_BYTES:,} bytes"
        )


def detect_separator(lines: list[str]) -> str:
    """Return the separator that splits the most lines into the same number of cells."""
    return max(SEPARATORS, key=partial(_count_consistent_lines, lines))


def is_space_aligned(lines: list[str], separator: str, expected_columns: Collection[str]) -> bool:
    """Return whether runs of whitespace delimit the cells, and not the detected `separator`."""
    lines = [line for line in lines if line.strip()]
    majority_count = len(lines) // 2 + 1
    separated_count = _count_consistent_lines(lines, separator)
    # A decimal comma, or a tab before the last column, also splits aligned lines consistently.
    has_aligned_numbers = sum(map(bool, map(_ALIGNED_NUMBERS.search, lines))) >= majority_count
    if not has_aligned_numbers and (not lines or 2 * separated_count >= len(lines)):
        return False
    collapsed_lines = [" ".join(line.split()) for line in lines]
    if _count_consistent_lines(collapsed_lines, " ") < max(majority_count, separated_count):
        return False
    if has_aligned_numbers:
        return True
    # Rule out a single column of names or timestamps.
    first_row = collapsed_lines[0].split()
    if len(first_row) == 1 or contains_any_name(lines[:1], expected_columns):
        return False
    return len(first_row) > 2 or has_numbers(collapsed_lines[len(lines) // 2].split())


def detect_null_spelling(
    lines: list[str], separator: str, extra_missing_tokens: Collection[str]
) -> tuple[str, bool]:
    """Return how the data `lines` mostly spell a missing value, and whether "NA" is a value.

    It is one if the file quotes text but not everything, as R does. An unquoted NA is then null.
    """
    if "" in extra_missing_tokens:
        return "", False
    content = "".join(lines)
    bare_content = _QUOTED_CELL.sub('"', content).replace("\n", separator)
    cell_counts = Counter(bare_content.removesuffix(separator).split(separator))
    quoted_count = cell_counts.pop('"', 0)
    if quoted_count and any(cell_counts):
        quotes_all_text = not any(map(_BARE_WORD.match, cell_counts))
        is_like_r = quotes_all_text and ("NA" in cell_counts or "" not in cell_counts)
        if is_like_r or '"NA"' in content:
            return "NA", True
    tokens = [cell for cell in cell_counts if len(cell) < 8 and is_missing_token(cell)]
    return max(tokens, key=cell_counts.__getitem__, default=""), False


def remove_leading_comments(lines: list[str]) -> list[str]:
    """Blank the "#" lines above a space-aligned table, except a last one that names its columns."""
    comment_count = len(list(takewhile(lambda line: line.split()[:1] == ["#"], lines)))
    if comment_count in (0, len(lines)):
        return lines
    last_comment, first_row = lines[comment_count - 1 : comment_count + 1]
    names = last_comment.lstrip("# ")  # as `numpy.savetxt` writes them
    if len(last_comment.split()) == len(first_row.split()):
        header = last_comment  # "#" is the name of the first column
    else:
        header = names if len(names.split()) == len(first_row.split()) else "\n"
    return ["\n"] * (comment_count - 1) + [header, *lines[comment_count:]]


def _count_consistent_lines(lines: list[str], separator: str) -> int:
    lengths = (len(record.cells) for record in parse_records(lines, separator))
    return max(Counter(length for length in lengths if length > 1).values(), default=0)


def parse_records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """Parse lines with the `csv` module. A quoted cell may span several lines."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_number = 1
    for cells in reader:
        yield Record(line_number, cells)
        line_number = reader.line_num + 1
