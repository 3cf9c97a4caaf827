"""The commands `predict`, `score` and `sample` for recurrent models."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dbnpipe.datasets.formats import STRUCTURED_KINDS
from dbnpipe.datasets.sequences import Sequences, expand_ranges
from dbnpipe.datasets.stream import Block
from dbnpipe.datasets.writers import OutputBlock, write_output
from dbnpipe.errors import InputError
from dbnpipe.estimators import RNNRBM, SequenceTagger
from dbnpipe.estimators.sequence_base import SequenceModel
from dbnpipe.inference.inputs import check_output_is_not_input
from dbnpipe.sequence_readers.piano_rolls import KEY_COUNT, LOWEST_PITCH
from dbnpipe.sequence_readers.sources import open_inference_sequences
from dbnpipe.settings import DataSettings
from dbnpipe.tables.schema import make_positional_name
from dbnpipe.utils.atomic_io import replace_atomically

# From sequences to named columns, and to the array for a format without names
type SequenceFunction = Callable[[Sequences], tuple[dict[str, Any], np.ndarray]]


def write_sequence_results(
    model: SequenceModel[Any],
    compute_block: SequenceFunction,
    location: str,
    output_path: Path | None,
    settings: DataSettings,
) -> None:
    """Write one row per sequence or, for a tagger, per step, with each sequence's identifier."""
    check_output_is_not_input(location, output_path, model.structured_task)
    has_step_rows = isinstance(model, SequenceTagger)

    def iterate_outputs(blocks: Iterable[Block]) -> Iterator[OutputBlock]:
        sequence_count = 0
        for block in blocks:
            sequences = block.rows
            columns, array = compute_block(sequences)
            keys = block.identifiers
            if keys is None:
                keys = pa.array(sequence_count + 1 + np.arange(len(sequences)))
            if has_step_rows:
                keys = keys.take(np.arange(len(sequences)).repeat(sequences.lengths))
            name = sequences.format.identifier or "sequence"
            sequence_count += len(sequences)
            yield pa.table({f"{name}_" if name in columns else name: keys, **columns}), array

    task = model.structured_task
    with open_inference_sequences(location, task, model.encoder_.format, settings) as blocks:
        if has_step_rows and output_path and output_path.suffix.lower() == ".conll":
            _write_conll((table for table, _ in iterate_outputs(blocks)), output_path)
        else:
            write_output(iterate_outputs(blocks), output_path)


def predict_tags(model: SequenceTagger, sequences: Sequences) -> tuple[dict[str, Any], np.ndarray]:
    """The `SequenceFunction` of a tagger. Steps are counted from 1, in the order of their times."""
    tags = model.classes_[model.predict_indices(sequences)]
    columns: dict[str, Any] = {
        "step": expand_ranges(np.ones_like(sequences.lengths), sequences.lengths)
    }
    if sequences.tokens:
        columns["token"] = pa.array(sequences.tokens.decode(sequences.list_steps()), pa.string())
    return columns | {"prediction": tags}, tags


def score_pieces(model: RNNRBM, pieces: Sequences) -> tuple[dict[str, Any], np.ndarray]:
    """The `SequenceFunction` of an RNN-RBM: each piece's negative log-likelihood per frame."""
    sequence_indices = np.arange(len(pieces)).repeat(pieces.lengths)
    log_likelihoods = np.bincount(
        sequence_indices, model.log_likelihood(pieces, direction="reverse"), len(pieces)
    )
    scores = -log_likelihoods / np.maximum(pieces.lengths, 1)
    return {"anomaly_score": scores}, scores


def write_music(
    model: RNNRBM,
    sample_count: int,
    output_path: Path | None,
    start: str | None,
    settings: DataSettings,
    **sampling_options: Any,
) -> None:
    """Write new pieces, or continuations of those at `start`. A MIDI file includes its start."""
    primers = None
    if start:
        check_output_is_not_input(start, output_path, "frames")
        with open_inference_sequences(start, "frames", model.encoder_.format, settings) as blocks:
            primers = [piece for block in blocks for piece in block.rows]
    suffix = output_path.suffix.lower() if output_path else ""
    is_midi = STRUCTURED_KINDS["frames"].get(suffix) == "midi"
    if is_midi and (piece_count := max(sample_count, len(primers or ()))) > 1:
        raise InputError(
            f"a MIDI file holds one piece, not {piece_count}; vary --seed, or write .npy or .csv"
        )
    rolls = model.sample(sample_count, start=primers, **sampling_options)
    if is_midi and output_path:
        model.write_midi(np.vstack([*(primers or ()), rolls[0]]), output_path)
        return
    piece_numbers, frame_numbers = np.indices(rolls.shape[:2]).reshape(2, -1) + 1
    columns = {"piece": piece_numbers, "frame": frame_numbers}
    columns |= zip(_list_key_names(model), rolls.reshape(-1, rolls.shape[2]).T, strict=True)
    images = 255 * (1 - rolls.transpose(0, 2, 1)[:, ::-1])
    write_output([(pa.table(columns), images if suffix == ".png" else rolls)], output_path)


def _list_key_names(model: RNNRBM) -> list[str]:
    encoder = model.encoder_
    if encoder.format.schema:
        return encoder.format.schema.names
    if encoder.feature_count == KEY_COUNT:
        return [f"pitch_{LOWEST_PITCH + key}" for key in range(KEY_COUNT)]
    return list(map(make_positional_name, range(encoder.feature_count)))


def _write_conll(tables: Iterable[pa.Table], path: Path) -> None:
    with replace_atomically(path.resolve()) as temporary_path, temporary_path.open("w") as file:
        for table in tables:
            if "token" not in table.column_names:
                raise InputError("a .conll file needs tokens, but the steps have none; write .csv")
            columns = (table[name].to_pylist() for name in ("step", "token", "prediction"))
            for step, token, tag in zip(*columns, strict=True):
                separator = "\n" if step == 1 and file.tell() else ""
                file.write(f"{separator}{' '.join(token.split()) or '_'}\t{tag}\n")
