"""The weight-sharing coupling of the shape Boltzmann machine."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self, Unpack

import numpy as np

from dbnpipe.backend import (
    CPU,
    IDENTITY,
    Epilogue,
    Float32Array,
    Gradient,
    GradientFactors,
    Matmul,
    PackedMatrix,
)
from dbnpipe.layers.base import EpilogueArguments, PreparedMatmuls
from dbnpipe.layers.dense import Dense
from dbnpipe.serialization.registry import serializable

TILE_COUNT = 4


@serializable("TiledWeights", ["weights", "image_shape", "filter_shape"])
@dataclass(eq=False)
class TiledWeights:
    """A `Coupling` of four tiles, one in each corner of an image, that share their weights.

    Each tile has its own quarter of the upper units.

    Attributes
    ----------
    weights : PackedMatrix of shape (values_per_tile, units_per_tile)
    image_shape : [height, width, channel_count]
    filter_shape : [height, width, channel_count]
        The shape of a tile.
    """

    weights: PackedMatrix
    image_shape: list[int]
    filter_shape: list[int]

    position_count: ClassVar[int] = TILE_COUNT
    accepts_csr: ClassVar[bool] = False

    @classmethod
    def create_zeroed(cls, image_shape: list[int], overlap: float, unit_count: int) -> Self:
        """Create a coupling with zero weights.

        Parameters
        ----------
        image_shape : [height, width, channel_count]
        overlap : float
            The overlap of adjacent tiles: in pixels, or if below 1, as a fraction of the side.
        unit_count : int
            The number of upper units, a multiple of 4.
        """
        height, width, channel_count = image_shape
        tile_sides = [_compute_tile_side(side, overlap) for side in (height, width)]
        filter_shape = [*tile_sides, channel_count]
        weights = CPU.create_matrix(math.prod(filter_shape), unit_count // TILE_COUNT)
        return cls(weights, image_shape, filter_shape)

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.image_shape), TILE_COUNT * self.weights.shape[1]

    @property
    def propagate_up(self) -> Matmul:
        return partial(self._multiply_up, self.weights.matmul)

    @property
    def propagate_down(self) -> Matmul:
        return partial(self._multiply_down, self.weights.matmul_transposed)

    def prepare_matmuls(
        self, row_count: int, sweep_count: int, is_incremental: tuple[bool, bool]
    ) -> PreparedMatmuls:
        tile_matmuls = Dense(self.weights).prepare_matmuls(
            TILE_COUNT * row_count, sweep_count, is_incremental
        )
        return PreparedMatmuls(
            partial(self._multiply_up, tile_matmuls.propagate_up),
            partial(self._multiply_down, tile_matmuls.propagate_down),
        )

    def compute_weight_gradient(self, factors: list[GradientFactors]) -> Gradient:
        xp = self.weights.backend.xp
        tile_factors = []
        for inputs, deltas, scale in factors:
            assert inputs is not None  # only a bias has no inputs
            row_count = len(deltas)
            tile_deltas = deltas.reshape(TILE_COUNT * row_count, -1)
            tile_scales = scale / TILE_COUNT
            if np.ndim(tile_scales):
                tile_scales = xp.astype(xp.repeat(tile_scales, TILE_COUNT), np.float32)
            tile_factors.append(
                GradientFactors(self._extract_tiles(inputs), tile_deltas, tile_scales)
            )
        return tile_factors

    def get_filters(self) -> Float32Array:
        """Return a host copy of the weights, of shape (units_per_tile, values_per_tile)."""
        return self.weights.to_numpy().T

    def to_numpy(self) -> Float32Array:
        """Return the weights of the equivalent dense coupling."""
        input_count = self.shape[0]
        filters = self.get_filters().reshape(-1, *self.filter_shape)
        dense = np.zeros((TILE_COUNT, len(filters), input_count), np.float32)
        for tile_index, images in enumerate(dense):
            self._get_tile_views(images)[tile_index][:] = filters
        return np.ascontiguousarray(dense.reshape(-1, input_count).T)

    def _get_tile_views(self, rows: Float32Array) -> list[Float32Array]:
        """Return views of the top left, top right, bottom left and bottom right of each image."""
        images = rows.reshape(-1, *self.image_shape)
        height, width, _ = self.filter_shape
        return [
            images[:, :height, :width],
            images[:, :height, -width:],
            images[:, -height:, :width],
            images[:, -height:, -width:],
        ]

    def _extract_tiles(self, rows: Float32Array) -> Float32Array:
        """Copy the tiles to an array of shape (4 * row_count, values_per_tile)."""
        tiles = self.weights.backend.xp.stack(self._get_tile_views(rows), axis=1)
        return tiles.reshape(TILE_COUNT * len(rows), -1)

    def _multiply_up(
        self,
        tile_matmul: Matmul,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        **arguments: Unpack[EpilogueArguments],
    ) -> None:
        backend = self.weights.backend
        preactivations = backend.xp.empty((len(x), self.shape[1]), np.float32)
        tile_matmul(self._extract_tiles(x), mean=preactivations.reshape(TILE_COUNT * len(x), -1))
        backend.apply_epilogue(preactivations, epilogue, bias=bias, **arguments)

    def _multiply_down(
        self,
        tile_matmul: Matmul,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        **arguments: Unpack[EpilogueArguments],
    ) -> None:
        backend = self.weights.backend
        row_count = len(x)
        tiles = backend.xp.empty((row_count, TILE_COUNT, *self.filter_shape), np.float32)
        tile_row_count = TILE_COUNT * row_count
        tile_matmul(x.reshape(tile_row_count, -1), mean=tiles.reshape(tile_row_count, -1))
        preactivations = backend.allocate_aligned(row_count, self.shape[0])
        for tile_index, view in enumerate(self._get_tile_views(preactivations)):
            view += tiles[:, tile_index]
        backend.apply_epilogue(preactivations, epilogue, bias=bias, **arguments)


def _compute_tile_side(image_side: int, overlap: float) -> int:
    overlap_pixels = overlap * image_side if overlap < 1 else overlap
    return min(image_side, math.ceil((image_side + overlap_pixels) / 2))
