"""The reader for CSV and other delimited text.

The file is split into blocks of complete rows, which are parsed in parallel. Arrow parses
well-formed blocks. The others fall back to the slower but more tolerant `csv` module.
"""

import csv
import io
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dbnpipe import limits
from dbnpipe.errors import InputError
from dbnpipe.settings import DataSettings
from dbnpipe.tables.csv_dialect import (
    check_line_length,
    detect_encoding,
    detect_null_spelling,
    detect_separator,
    is_space_aligned,
    make_encoding_error,
    parse_records,
    read_head,
    remove_leading_comments,
)
from dbnpipe.tables.footnotes import find_footnotes
from dbnpipe.tables.header_detection import Record, detect_layout
from dbnpipe.tables.numbers import detect_decimal_mark
from dbnpipe.tables.prefetch import map_with_prefetch
from dbnpipe.tables.row_filters import drop_blank_rows, drop_totals_row
from dbnpipe.tables.table_reader import ColumnBatch, TableReader

MIN_BLOCK_BYTES = 2**22
BLOCK_BYTES_PER_COLUMN = 2**13  # amortizes the Python overhead per column and block
TAIL_BYTES = 2**16  # the end of the file that is searched for footnotes
SAMPLE_BLOCK_COUNT = 32
MAX_LINES_PER_CELL = 1000  # beyond this, an unmatched quote is a literal, such as an inch mark

_UNKNOWN_DECIMAL_MARK = "\x01"  # matches no number, so Arrow leaves fractions as strings


class CsvReader(TableReader):
    """A delimited text file.

    Parameters
    ----------
    path : Path
        The uncompressed file.
    name : str
        The name of the file in messages.
    expected_columns : collection of str
        Column names that identify the header line.
    settings : DataSettings
        The encoding, separator, header line and decimal mark are detected unless set here.
    """

    has_types = False

    def __init__(
        self, path: Path, name: str, expected_columns: Collection[str], settings: DataSettings
    ) -> None:
        csv.field_size_limit(limits.MAX_LINE_BYTES)
        self.path = path
        self.encoding = settings.encoding or detect_encoding(path, name)
        head_lines, self.has_cr_line_endings = read_head(path, self.encoding, name)
        self.separator = settings.separator or detect_separator(head_lines)
        self.is_space_aligned = not settings.separator and is_space_aligned(
            head_lines, self.separator, expected_columns
        )
        if self.is_space_aligned:
            self.separator = " "
            head_lines = [_collapse_whitespace(line.encode()).decode() for line in head_lines]
            head_lines = remove_leading_comments(head_lines)
        head = list(parse_records(head_lines, self.separator))
        self.layout = detect_layout(head, name, expected_columns, settings)
        super().__init__(name, self.layout.header, settings)
        data_lines = head_lines[self.layout.first_data_line - 1 :]
        self._bytes_per_line = (
            len("".join(data_lines).encode(self.encoding, "replace")) // max(len(data_lines), 1) + 1
        )
        self.null_spelling, self.is_na_literal = detect_null_spelling(
            data_lines, self.separator, settings.missing_tokens
        )

        if self.separator == ";":
            self.ambiguous_marks = ".,"  # locales that use semicolons write 1.234 for 1234
        if settings.decimal != "auto":
            self._arrow_decimal_mark = self.decimal_mark
        elif head_mark := self._detect_decimal_mark_in_head(head):
            self.decimal_mark = head_mark  # avoids the scan in the cached property
            self._arrow_decimal_mark = head_mark
        else:
            self._arrow_decimal_mark = _UNKNOWN_DECIMAL_MARK

    def iterate_batches(self, text_columns: Collection[int] = ()) -> Iterator[ColumnBatch]:
        batches = map_with_prefetch(
            lambda indexed_block: self._parse_block(*indexed_block, text_columns),
            enumerate(self._iterate_blocks()),
        )
        return drop_totals_row(batches, self.warn_once)

    def iterate_source_batches(self) -> Iterator[ColumnBatch]:
        for batch in self.iterate_batches(range(len(self.header))):
            yield batch._replace(source_table=pa.table(batch.columns, self.source_header))

    def iterate_sample_batches(self, step: int) -> Iterator[ColumnBatch]:
        all_columns = range(len(self.header))
        if step == 1:
            yield from self.iterate_batches(all_columns)
            return
        file_size = self.path.stat().st_size
        block_size = max(file_size // (step * SAMPLE_BLOCK_COUNT), 4 * self._bytes_per_line)
        # The last block ends above any footnotes. Completing a block adds up to two lines.
        last_start = file_size - block_size - min(TAIL_BYTES, file_size // 100)
        gap_size = last_start // (SAMPLE_BLOCK_COUNT - 1) - block_size - self._bytes_per_line
        for block in islice(self._read_blocks(block_size, max(gap_size, 0)), SAMPLE_BLOCK_COUNT):
            with suppress(InputError):  # the block may start inside a quoted cell
                yield self._parse_block(0, block, all_columns)

    def estimate_row_count(self) -> int:
        return self.path.stat().st_size // self._bytes_per_line

    def _detect_decimal_mark_in_head(self, head: list[Record]) -> str | None:
        distinct_cells = {
            cell.strip()
            for record in head
            if record.line_number >= self.layout.first_data_line
            for cell in record.cells
        }
        mark = detect_decimal_mark(pa.array(distinct_cells, pa.string()))
        if mark is None and self.separator == ",":
            return "."
        return mark

    def _iterate_blocks(self) -> Iterator[bytes]:
        """Yield the data rows as UTF-8, in blocks that end at the end of a row."""
        block_size = max(MIN_BLOCK_BYTES, BLOCK_BYTES_PER_COLUMN * len(self.header))
        block_size = min(block_size, limits.MAX_LINE_BYTES)
        blocks = self._read_blocks(block_size)
        block_index = 0
        block = next(blocks, b"")
        for next_block in blocks:
            if len(next_block) < min(block_size, TAIL_BYTES):
                block += next_block  # keeps the footnotes and the rows above them in one block
            else:
                yield block
                block = next_block
                block_index += 1
        yield self._remove_footnotes(block_index, block)

    def _remove_footnotes(self, block_index: int, block: bytes) -> bytes:
        """Return the file's last block without the notes under the table."""
        content_length = len(block.rstrip(f"{self.separator} \r\n".encode()))
        tail_start = block.rfind(b"\n", 0, max(content_length - TAIL_BYTES, 0)) + 1
        lines = io.BytesIO(block[tail_start:]).readlines()
        # Start outside a quoted cell.
        quote_count = sum(map(_count_quotes, lines))
        while tail_start and quote_count % 2:
            quote_count -= _count_quotes(lines[0])
            tail_start += len(lines.pop(0))
        text_lines = [line.decode(errors="replace").replace("\r", "") for line in lines]
        records = list(parse_records(text_lines, self.separator))
        if self.is_space_aligned:  # the words of a note are not cells
            records = [_join_words(record, len(self.header)) for record in records]

        def get_offset(row_index: int) -> int:
            return tail_start + sum(map(len, lines[: records[row_index].line_number - 1]))

        def locate_row(row_index: int) -> str:
            return self._locate_line(block_index, block.count(b"\n", 0, get_offset(row_index)) + 1)

        rows = [record.cells for record in records]
        footnote_index = find_footnotes(rows, len(self.header), locate_row, self.warn_once)
        return block if footnote_index is None else block[: get_offset(footnote_index)]

    def _read_blocks(self, block_size: int, gap_size: int = 0) -> Iterator[bytes]:
        """Yield blocks of complete lines, skipping about `gap_size` bytes after each."""
        file: IO[Any]
        if self.encoding == "utf_8" and not self.has_cr_line_endings:
            file = self.path.open("rb")
        else:
            file = self.path.open(encoding=self.encoding)
        with file:
            read_line = partial(self._read_as_utf8, file.readline, limits.MAX_LINE_BYTES)
            for _ in range(self.layout.first_data_line - 1):
                read_line()
            while block := self._read_as_utf8(file.read, block_size):
                # Complete the last line, and then any quoted cell that is still open.
                tail_lines = [read_line()]
                check_line_length(tail_lines[0], self.name)
                quote_count = _count_quotes(block) + _count_quotes(tail_lines[0])
                while quote_count % 2 and len(tail_lines) < MAX_LINES_PER_CELL:
                    tail_lines.append(read_line())
                    quote_count += _count_quotes(tail_lines[-1])
                block = b"".join([block, *tail_lines])
                yield _collapse_whitespace(block) if self.is_space_aligned else block
                if gap_size:
                    self._skip_content(file, gap_size)
                    read_line()

    def _skip_content(self, file: IO[Any], size: int) -> None:
        if isinstance(file, io.TextIOBase):  # it cannot seek to the middle of a character
            for start in range(0, size, MIN_BLOCK_BYTES):
                self._read_as_utf8(file.read, min(MIN_BLOCK_BYTES, size - start))
        else:
            file.seek(size, os.SEEK_CUR)

    def _read_as_utf8(self, read: Callable[[int], str | bytes], max_size: int) -> bytes:
        try:
            content = read(max_size)
            return content.encode() if isinstance(content, str) else content
        except UnicodeError:
            raise make_encoding_error(self.name, self.encoding) from None

    def _parse_block(
        self, block_index: int, block: bytes, text_columns: Collection[int]
    ) -> ColumnBatch:
        columns = self._parse_with_arrow(block, text_columns)
        if columns is None:
            columns = self._parse_with_csv_module(block_index, block)
        batch = ColumnBatch(columns, partial(self._locate_row, block_index, block))
        return drop_blank_rows(batch, self.null_spelling)

    def _parse_with_arrow(
        self, block: bytes, text_columns: Collection[int]
    ) -> list[pa.Array] | None:
        """Return the block's columns, or None if Arrow would reject or misread it."""
        quote_count = _count_quotes(block)
        space_before_quote = f'{self.separator} "'.encode()
        if quote_count and (quote_count % 2 or space_before_quote in block):
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=len(block) + 1,
                    column_names=list(map(str, range(len(self.header)))),
                ),
                pyarrow.csv.ParseOptions(delimiter=self.separator),
                pyarrow.csv.ConvertOptions(
                    column_types={str(index): pa.string() for index in text_columns},
                    null_values=[self.null_spelling],
                    strings_can_be_null=self.is_na_literal,
                    quoted_strings_can_be_null=not self.is_na_literal,
                    true_values=[],
                    false_values=[],
                    decimal_point=self._arrow_decimal_mark,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if pa.binary() in table.schema.types:  # invalid UTF-8
            return None
        return [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for column in table.columns
        ]

    def _parse_with_csv_module(self, block_index: int, block: bytes) -> list[pa.Array]:
        rows = [record.cells for record in self._iterate_records(block_index, block)]
        columns = list(zip(*rows, strict=True)) or [()] * len(self.header)
        arrays = [pa.array(cells, pa.string()) for cells in columns]
        if self.is_na_literal and b'"NA"' not in block:  # this parser does not report quotes
            return [pc.if_else(pc.equal(cells, "NA"), None, cells) for cells in arrays]
        return arrays

    def _iterate_records(self, block_index: int, block: bytes) -> Iterator[Record]:
        """Yield the same rows as Arrow would, with line numbers relative to the block."""
        try:
            lines = io.StringIO(block.decode("utf-8-sig"), newline="")
        except UnicodeDecodeError as error:
            line_number = block.count(b"\n", 0, error.start) + 1
            location = self._locate_line(block_index, line_number)
            raise make_encoding_error(location, self.encoding) from None
        # The appended line parses as an empty record, unless a quoted cell is still open.
        records = list(parse_records(chain(lines, ["\n"]), self.separator))
        if records[-1].cells:
            location = self._locate_line(block_index, records[-1].line_number)
            raise InputError(f"{location} opens a quote that is never closed")

        column_count = len(self.header)
        for record in records:
            line_number, cells = record
            if len(cells) == column_count:
                yield record
            elif "".join(cells).strip():
                if len(cells) < column_count or "".join(cells[column_count:]).strip():
                    raise InputError(
                        f"{self._locate_line(block_index, line_number)} has {len(cells)} cells, "
                        f"but the table has {column_count} columns"
                    )
                yield Record(line_number, cells[:column_count])

    def _locate_row(self, block_index: int, block: bytes, row_index: int) -> str:
        record = next(islice(self._iterate_records(block_index, block), row_index, None))
        return self._locate_line(block_index, record.line_number)

    def _locate_line(self, block_index: int, line_in_block: int) -> str:
        """Return "name, line N". This rereads the file, so that parsing need not count lines."""
        previous_blocks = islice(self._iterate_blocks(), block_index)
        previous_line_count = sum(block.count(b"\n") for block in previous_blocks)
        line_number = self.layout.first_data_line + previous_line_count + line_in_block - 1
        return f"{self.name}, line {line_number}"


def _collapse_whitespace(content: bytes) -> bytes:
    """Strip each line, and replace each run of whitespace in it by one space."""
    return b"\n".join([b" ".join(line.split()) for line in content.split(b"\n")])


def _join_words(record: Record, column_count: int) -> Record:
    """Turn a line of a space-aligned file into one cell if it has too few or too many words."""
    if len(record.cells) == column_count:
        return record
    return record._replace(cells=[" ".join(record.cells)])


def _count_quotes(content: bytes) -> int:
    return content.count(b'"') if b'"' in content else 0  # `in` is faster than `count`
