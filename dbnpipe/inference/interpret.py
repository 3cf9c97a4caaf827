"""The commands `weights`, `couplings` and `mutants`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dbnpipe.base import EncodedRows
from dbnpipe.datasets.stream import Stream
from dbnpipe.datasets.writers import OutputBlock, write_output
from dbnpipe.errors import InputError
from dbnpipe.estimators.stack_base import StackEstimator
from dbnpipe.inference.inputs import (
    check_generator_quality,
    iterate_checked_blocks,
    load_bundle,
    open_model_input,
)
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.settings import DataSettings
from dbnpipe.stack.interactions import MISSING_STATE, OTHER_STATE
from dbnpipe.tables.schema import make_positional_name
from dbnpipe.utils.blockwise import iterate_blocks


def write_weights(model_directory: Path, output_path: Path | None) -> None:
    """Write a saved RBM's weights, with one row per column and state."""
    model, _ = _load_rbm(model_directory, requires_distribution=False)
    table = model.get_weight_table()
    write_output([(table, np.column_stack(table.columns[2:]))], output_path)


def write_couplings(model_directory: Path, output_path: Path | None) -> None:
    """Write the contact score of each pair of columns, the highest first, or their matrix."""
    model, preprocessor = _load_rbm(model_directory)
    scores = model.compute_contact_scores()
    schema = preprocessor.schema
    names = pa.array(schema.names if schema else map(make_positional_name, range(len(scores))))
    pairs = np.array(np.triu_indices(len(scores), 1))
    first, second = pairs[:, np.argsort(-scores[*pairs], kind="stable")]
    columns = {"first": names.take(first), "second": names.take(second)}
    write_output([(pa.table(columns | {"score": scores[first, second]}), scores)], output_path)


def write_mutants(
    model_directory: Path, location: str, output_path: Path | None, settings: DataSettings
) -> None:
    """Write the score of each single mutant of each row at `location`, one per output row."""
    model, preprocessor = _load_rbm(model_directory)
    units = model.get_weight_table().select(["column", "state"])
    unit_indices = np.flatnonzero(~np.isin(units["state"], [OTHER_STATE, MISSING_STATE]))

    def iterate_outputs(stream: Stream) -> Iterator[OutputBlock]:
        first_number = 1
        for block in iterate_checked_blocks(stream, preprocessor, location):
            for rows in iterate_blocks(block.rows.shape[0], len(units)):
                scores = model.score_mutants(EncodedRows(block.rows[rows]))[:, unit_indices]
                numbers = first_number + np.arange(len(scores)).repeat(len(unit_indices))
                table = units.take(np.tile(unit_indices, len(scores)))
                table = table.add_column(0, "row", [numbers])
                yield table.append_column("score", [scores.ravel()]), scores
                first_number += len(scores)

    with open_model_input(location, output_path, preprocessor, settings) as stream:
        write_output(iterate_outputs(stream), output_path)


def _load_rbm(
    model_directory: Path, *, requires_distribution: bool = True
) -> tuple[StackEstimator[Any], Preprocessor]:
    bundle = load_bundle(model_directory, "cpu")
    model = bundle.generator
    if not isinstance(model, StackEstimator):
        raise InputError(
            f"this {type(bundle.primary).__name__} contains no RBM; train with the recipe `rbm`"
        )
    if requires_distribution:
        check_generator_quality(bundle)
    return model, model.preprocessor_
