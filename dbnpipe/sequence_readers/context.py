"""The state that the readers of one source share."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dbnpipe.backend import Float64Array
from dbnpipe.datasets.decompression import decompress_file
from dbnpipe.datasets.formats import StructuredTask
from dbnpipe.datasets.sequences import SequenceFormat
from dbnpipe.errors import InputError
from dbnpipe.limits import MAX_LINE_BYTES
from dbnpipe.settings import DataSettings
from dbnpipe.tables.csv_dialect import check_line_length, detect_encoding, make_encoding_error
from dbnpipe.tables.missing_values import WORD_TOKENS, list_missing_tokens
from dbnpipe.tables.schema import Column, normalize_category, normalize_text

RECORDS_PER_BLOCK = 5000


@dataclass
class ReadingContext:
    """What to read, and the classes that have been found.

    Attributes
    ----------
    task : {"tags", "classes", "frames"}
    settings : DataSettings
    scratch_directory : Path
    label : str
        The value of `--label`. If it is empty, the labels are found by their name.
    group : str or None
        The value of `split.group`.
    model_format : SequenceFormat or None
        The format of a model's training data. If it is given, no labels are read.
    label_column : Column
    """

    task: StructuredTask
    settings: DataSettings
    scratch_directory: Path
    label: str = ""
    group: str | None = None
    model_format: SequenceFormat | None = None
    label_column: Column = field(default_factory=lambda: Column("label", "category"))
    _codes: dict[str, int] = field(default_factory=dict)

    @property
    def reads_labels(self) -> bool:
        return self.model_format is None and self.task != "frames"

    def encode_classes(self, values: Sequence[object]) -> Float64Array:
        """Return each value's index in `label_column.categories`, or NaN if it is missing."""
        missing_tokens = list_missing_tokens(self.settings.missing_tokens, WORD_TOKENS)
        missing = {token.lower() for token in missing_tokens}
        codes = {}
        for value in dict.fromkeys(values):
            name = "" if value is None else normalize_text(str(value))
            if name.lower() in missing:
                codes[value] = np.nan
                continue
            name = name.removesuffix(".0") if name[:-2].lstrip("-").isdigit() else name
            if self.settings.target != "classes" and re.fullmatch(r"-?\d*[.,]\d+", name):
                raise InputError(
                    f"the label {self.label_column.name!r} has continuous values such as {name}, "
                    "but a recurrent model predicts classes; if they are, set data.target=classes"
                )
            key = normalize_category(name.removesuffix("."))
            codes[value] = self._codes.setdefault(key, len(self._codes))
            if len(self._codes) > len(self.label_column.categories):
                self.label_column.categories.append(name)
        return np.array([codes[value] for value in values], float)

    def iterate_lines(self, path: Path, name: str) -> Iterator[tuple[int, str]]:
        """Yield the number and the text of each line of a file, which may be compressed."""
        path = decompress_file(path, self.scratch_directory)
        encoding = self.settings.encoding or detect_encoding(path, name)
        number = 0
        try:
            with path.open(encoding=encoding, errors="surrogateescape") as file:
                while line := file.readline(MAX_LINE_BYTES):
                    number += 1
                    check_line_length(line, name)
                    line.encode()  # raises for the bytes that were not decoded
                    yield number, line.removeprefix("\ufeff").rstrip("\n")
        except UnicodeError:
            raise make_encoding_error(f"{name}, line {max(number, 1)}", encoding) from None
        except LookupError as error:
            raise InputError(f"cannot read {name} in the encoding {encoding}: {error}") from None
