"""Data augmentation for tabular rows. Images use `dbnpipe.networks.elastic_distortion`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from dbnpipe.backend import CPU, Backend, Float32Array, IndexArray
from dbnpipe.backend.rng import CounterRNG

# Maps a batch of shape (row_count, column_count) to a random view of the same shape.
type Augmentation = Callable[[Float32Array, CounterRNG], Float32Array]


@dataclass(eq=False)
class SwapNoise:
    """Replace random cells by the same column's value in a random row of the batch.

    Parameters
    ----------
    probability : float
        The probability that a cell is replaced.
    source_columns : ndarray of shape (column_count,)
        The raw column behind each encoded column. Columns with the same source, such as those of
        a one-hot encoding, are replaced together.
    backend : Backend
    """

    probability: float
    source_columns: IndexArray
    _: KW_ONLY
    backend: Backend = CPU

    def __post_init__(self) -> None:
        self.source_count = int(self.source_columns.max()) + 1

    def __call__(self, rows: Float32Array, rng: CounterRNG) -> Float32Array:
        xp = self.backend.xp
        row_count, column_count = rows.shape
        uniforms = rng.sample_uniform((row_count, self.source_count), self.backend)

        # One draw decides both whether a cell is replaced and, rescaled to [0, row_count), how
        # many rows below it the donor is. The offset 0 keeps the cell.
        is_replaced = uniforms < self.probability
        offset_scale = row_count / (self.probability or 1)
        row_offsets = (uniforms * is_replaced * offset_scale).astype(np.int32)

        flat_indices = row_offsets.take(self.source_columns, axis=1) * np.intp(column_count)
        flat_indices += xp.arange(rows.size).reshape(rows.shape)
        # Repeating the batch wraps the offsets around without a modulo.
        return xp.vstack([rows, rows, rows[:1]]).take(flat_indices)


@dataclass(eq=False)
class GaussianNoise:
    """Apply `augmentation`, then add Gaussian noise with the standard deviation `std`."""

    augmentation: Augmentation
    std: float
    _: KW_ONLY
    backend: Backend = CPU

    def __call__(self, rows: Float32Array, rng: CounterRNG) -> Float32Array:
        return self.augmentation(rows, rng) + rng.sample_normal(rows.shape, self.std, self.backend)
