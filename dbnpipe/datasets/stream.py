"""The output of every reader: metadata, and an iterable of row blocks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.tables.schema import Column, Schema
from dbnpipe.utils.blockwise import Rows

if TYPE_CHECKING:  # NamedTuple evaluates its annotations, which would resolve a lazy import
    import pyarrow as pa

    from dbnpipe.tables.encoding import EncodedBatch, TableEncoder


class Block(NamedTuple):
    """Consecutive rows of a source.

    Attributes
    ----------
    rows : ndarray, CSR matrix, Sequences or Rasters of shape (row_count, column_count)
    labels : ndarray of shape (row_count,) or None
        Numbers, or indices into the label's categories. NaN marks an unlabeled row.
    identifiers : pyarrow.StringArray or None
    weights : ndarray of shape (row_count,) or None
        The sample weights.
    groups : pyarrow.StringArray or None
    times : ndarray of shape (row_count,) or None
        The values of the column that `split.time` names.
    batch : EncodedBatch or None
        The cells of a table.
    is_test : bool or ndarray of shape (row_count,)
        Whether the rows are in a test set that the source itself defines.
    is_validation : bool or ndarray of shape (row_count,)
        Likewise for a validation set of sequences or rasters.
    """

    rows: Rows
    labels: NDArray[np.float64] | None = None
    identifiers: pa.Array | None = None
    weights: NDArray[np.float64] | None = None
    groups: pa.Array | None = None
    times: NDArray[np.float64] | None = None
    batch: EncodedBatch | None = None
    is_test: bool | NDArray[np.bool_] = False
    is_validation: bool | NDArray[np.bool_] = False

    def assign_split(self, split: str) -> Block:
        """Return this block in the "test" or "validation" set, or for "" unchanged."""
        if not split:
            return self
        return self._replace(is_test=split == "test", is_validation=split == "validation")


@dataclass
class Stream:
    """An opened source.

    Attributes
    ----------
    blocks : iterable of Block
        It can be consumed once.
    label : Column or None
    schema : Schema or None
        The columns of a table. Its categories and those of `label` are complete only after the
        last block.
    image_shape : list of int or None
        [height, width], or [height, width, 3] for color images.
    identifier : str or None
        The name of the output column for `Block.identifiers`.
    encoder : TableEncoder or None
        The source of the blocks of a table.
    """

    blocks: Iterable[Block]
    label: Column | None = None
    schema: Schema | None = None
    image_shape: list[int] | None = None
    identifier: str | None = None
    encoder: TableEncoder | None = None
