"""The command `recommend`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from dbnpipe.datasets.writers import OutputBlock, write_output
from dbnpipe.errors import InputError, logger
from dbnpipe.estimators import RatingsRBM
from dbnpipe.inference.inputs import load_bundle
from dbnpipe.utils.blockwise import iterate_blocks


def write_recommendations(
    model_directory: Path, users: Sequence[str], count: int, output_path: Path | None
) -> None:
    """Write the `count` best unrated items of each of `users`, or of all users if it is empty."""
    model = load_bundle(model_directory, "cpu").primary
    if not isinstance(model, RatingsRBM):
        raise InputError(
            f"this {type(model).__name__} has no ratings; train with the recipe `ratings`"
        )
    schema = model.preprocessor_.schema
    user_name, item_name = schema.names if schema else ("user", "item")
    user_indices = model.find_user_indices(users or None)
    user_keys = pa.array(users or model.users_.tolist())
    item_keys = pa.array(model.items_.tolist())
    if unknown_count := (user_indices < 0).sum():
        logger.warning("Unknown users, who get the best items overall: %d.", unknown_count)

    def iterate_outputs() -> Iterator[OutputBlock]:
        for block in iterate_blocks(len(user_indices), count):
            indices, ratings = model.rank_items(user_indices[block], count)
            rows, ranks = np.nonzero(~np.isnan(ratings))
            columns = [
                user_keys.take(block.start + rows),
                ranks + 1,
                item_keys.take(indices[rows, ranks]),
                ratings[rows, ranks],
            ]
            yield pa.table(columns, [user_name, "rank", item_name, "prediction"]), ratings

    write_output(iterate_outputs(), output_path)
