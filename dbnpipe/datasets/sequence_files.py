"""The files in which a stored dataset keeps its sequences.

================  =======================================================
lengths           the number of steps of each sequence
tokens, tags      one code per step, into the names in `sequences.json`
features          of shape (step_count, feature_count)
================  =======================================================
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from dbnpipe.datasets.sequences import MISSING_CODE, SequenceFormat, Sequences, Symbols

METADATA_FILE = "sequences.json"


class SequenceMetadata(msgspec.Struct):
    """The content of `sequences.json`."""

    format: SequenceFormat
    names: dict[str, list[Any]]  # of "tokens" and "tags", if there are any


class SequenceEncoder:
    """Converts blocks of sequences, each with its own codes, to arrays with shared codes."""

    def __init__(self) -> None:
        self.format = SequenceFormat()
        self.codes_by_array: dict[str, dict[Any, int]] = {}

    def encode_block(self, block: Sequences) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the values to append to each array."""
        self.format = block.format
        steps = block.list_steps()
        yield "lengths", block.lengths
        if block.features is not None:
            yield "features", block.features[steps]
        for array_name, symbols in (("tokens", block.tokens), ("tags", block.tags)):
            if symbols:
                shared = self.codes_by_array.setdefault(array_name, {})
                codes = [shared.setdefault(name, len(shared)) for name in symbols.names]
                yield array_name, np.array([*codes, MISSING_CODE], np.int32)[symbols.codes[steps]]

    def write_metadata(self, directory: Path) -> None:
        names = {array_name: list(codes) for array_name, codes in self.codes_by_array.items()}
        metadata = SequenceMetadata(self.format, names)
        (directory / METADATA_FILE).write_bytes(msgspec.json.encode(metadata))


def load_sequences(directory: Path, load_array: Callable[[str], Any]) -> Sequences:
    """Map stored sequences into memory. `load_array` returns None for an absent array."""
    metadata = msgspec.json.decode((directory / METADATA_FILE).read_bytes(), type=SequenceMetadata)
    symbols = {name: Symbols(load_array(name), names) for name, names in metadata.names.items()}
    return Sequences.from_lengths(
        load_array("lengths"), features=load_array("features"), format=metadata.format, **symbols
    )
