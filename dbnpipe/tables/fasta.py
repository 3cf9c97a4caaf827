"""Aligned FASTA files, as tables with one categorical column per site."""

import string
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe import limits
from dbnpipe.errors import InputError

ID_COLUMN = "id"
GAP = "-"
UNKNOWN_STATES = "X?"
_STATES = string.ascii_uppercase + GAP + "*"
_WITHOUT_INSERTIONS = str.maketrans("", "", string.ascii_lowercase + ".")


def parse_fasta(path: Path, name: str) -> pa.Table:
    """Return the columns `id`, `site1`, `site2` and so on. `name` is for messages.

    A gap is a state, and `UNKNOWN_STATES` are missing values.
    """
    records = list(_iterate_records(path, name))
    if not records:
        raise InputError(f"{name} has no sequences")
    identifiers, sequences = zip(*records, strict=True)
    sequences = _align_sequences(identifiers, sequences, name)
    limits.check_limit(limits.MAX_TABLE_COLUMNS, len(sequences[0]), "sites", name)

    letters = np.frombuffer("".join(sequences).encode(), np.uint8).reshape(len(sequences), -1)
    columns = {ID_COLUMN: pa.array(identifiers)}
    for index, site in enumerate(np.ascontiguousarray(letters.T), 1):
        distinct_letters, codes = np.unique(site, return_inverse=True)
        states = np.array(list(distinct_letters.tobytes().decode()))
        cells = pa.array(states, mask=np.isin(states, list(UNKNOWN_STATES))).take(codes)
        columns[f"site{index}"] = cells.dictionary_encode()
    return pa.table(columns)


def _iterate_records(path: Path, name: str) -> Iterator[tuple[str, str]]:
    """Yield each record's header and sequence."""
    header = None
    lines: list[str] = []
    valid_characters = set(_STATES + UNKNOWN_STATES + string.ascii_lowercase + ".")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(map(str.strip, file), 1):
            if line.startswith(">"):
                if header is not None:
                    yield header, "".join(lines)
                header = line.lstrip(">").strip()
                lines = []
            elif line and not line.startswith((";", "#")):
                if header is None:
                    raise InputError(
                        f"{name}, line {line_number}: a FASTA record must start with '>'"
                    )
                lines.append("".join(line.split()))
                if invalid_characters := set(lines[-1]) - valid_characters:
                    raise InputError(
                        f"{name}, line {line_number}: {min(invalid_characters)!r} is not a "
                        "residue or a gap"
                    )
    if header is not None:
        yield header, "".join(lines)


def _align_sequences(
    identifiers: tuple[str, ...], sequences: tuple[str, ...], name: str
) -> tuple[str, ...]:
    """Remove the insertions of A2M and A3M, where lowercase letters and dots mean those."""
    if any(sequence != sequence.translate(_WITHOUT_INSERTIONS) for sequence in sequences):
        matches = tuple(sequence.translate(_WITHOUT_INSERTIONS) for sequence in sequences)
        if len(set(map(len, matches))) == 1 and "".join(matches).strip(GAP):
            return matches
    sequences = tuple(sequence.upper().replace(".", GAP) for sequence in sequences)
    [(length, _)] = Counter(map(len, sequences)).most_common(1)
    for identifier, sequence in zip(identifiers, sequences, strict=True):
        if len(sequence) != length or not length:
            raise InputError(
                f"{name} is not aligned: the sequence {identifier!r} has {len(sequence)} sites, "
                f"and most have {length}"
            )
    return sequences


def write_fasta(tables: Iterable[pa.Table], path: Path) -> None:
    """Write each row as one sequence, with X for a missing value."""
    row_count = 0
    with path.open("w", encoding="utf-8") as file:
        for table in tables:
            identifiers = [f"sample{row_count + index + 1}" for index in range(len(table))]
            if ID_COLUMN in table.column_names:
                identifiers = [" ".join(str(cell).split()) for cell in table[ID_COLUMN]]
                table = table.drop_columns(ID_COLUMN)
            sites = [cells.cast(pa.string()).fill_null("X") for cells in table.columns]
            for column_name, cells in zip(table.column_names, sites, strict=True):
                if not pc.all(pc.is_in(cells, pa.array(list(_STATES)))).as_py():
                    raise InputError(
                        f"FASTA cannot hold the column {column_name!r}, whose values are not "
                        "residues; write .csv"
                    )
            sequences = pc.binary_join_element_wise(*sites, "").to_pylist()
            file.writelines(map(">{}\n{}\n".format, identifiers, sequences, strict=True))
            row_count += len(table)
