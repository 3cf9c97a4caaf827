"""Selection of the type of a Boltzmann machine's first coupling."""

from dbnpipe.layers.dense import Dense
from dbnpipe.layers.tiled import TiledWeights


def create_zeroed_coupling(
    input_count: int, output_count: int, image_shape: list[int] | None, overlap: float | None
) -> Dense | TiledWeights:
    """Create zero weights: tiled if `image_shape` and `overlap` are given, and otherwise dense."""
    if image_shape is None or overlap is None:
        return Dense.create_zeroed(input_count, output_count)
    return TiledWeights.create_zeroed(image_shape, overlap, output_count)
