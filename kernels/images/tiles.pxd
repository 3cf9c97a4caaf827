"""Moves tiles of images to and from the domain in which convolution is a pointwise product.

A transformed block of tiles has the shape (point_count, tile_count, channel_count).
"""

from libc.string cimport memset

from images.winograd cimport (
    DELTA_TRANSFORM, OUTPUT_TRANSFORM, WINOGRAD_INPUT_SIDE, TileTransform, TileView,
    transform_square,
)
from matmul.strided_matmul cimport (
    StridedProduct, describe_product, multiply_strided, transpose_left,
)
from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange
from runtime.simd cimport CACHE_LINE_FLOATS, LANES, ceil_div, vec


# See dbnpipe/backend/tile_algorithms.py.
cdef struct TileAlgorithm:
    Py_ssize_t point_count
    Py_ssize_t tap_count  # of a filter
    const float* filter_transform  # (point_count, tap_count)
    const float* input_transform  # (point_count, input tile width); NULL selects `winograd`
    const float* output_transform  # (output tile width, point_count)


# The inputs or the outputs of a convolution, and the tiles that cover them.
cdef struct TiledImages:
    MatrixView images  # (image_count, height * width * channel_count)
    Py_ssize_t height
    Py_ssize_t width
    Py_ssize_t channel_count  # a multiple of LANES
    Py_ssize_t tile_height
    Py_ssize_t tile_width
    Py_ssize_t top_padding
    Py_ssize_t left_padding
    # The same for inputs and outputs:
    Py_ssize_t y_step
    Py_ssize_t x_step
    Py_ssize_t tiles_per_row
    Py_ssize_t tiles_per_image


cdef struct TransformedBlock:
    float* data
    Py_ssize_t point_stride  # in floats
    Py_ssize_t channel_count


cdef inline TransformedBlock plan_block(
    Py_ssize_t row_count, Py_ssize_t channel_count
) noexcept nogil:
    """Return a block without data. Its odd stride in cache lines avoids cache set conflicts."""
    cdef Py_ssize_t line_count = ceil_div(row_count * channel_count, CACHE_LINE_FLOATS) | 1
    return TransformedBlock(NULL, line_count * CACHE_LINE_FLOATS, channel_count)


cdef inline void transform_tile(
    const TileAlgorithm* algorithm, TileTransform transform, TileView pixels,
    Py_ssize_t tile_width, TransformedBlock points,
) noexcept nogil:
    """Write `pixels` for OUTPUT_TRANSFORM, and otherwise the first row of each of `points`."""
    cdef Py_ssize_t vector_count = points.channel_count // LANES
    cdef TileView point_view = TileView(
        points.data, WINOGRAD_INPUT_SIDE * points.point_stride, points.point_stride
    )
    cdef StridedProduct product
    cdef Py_ssize_t _
    if algorithm.input_transform == NULL:
        for _ in range(vector_count):
            if transform == OUTPUT_TRANSFORM:
                transform_square(pixels, point_view, transform)
            else:
                transform_square(point_view, pixels, transform)
            pixels.data += LANES
            point_view.data += LANES
        return
    if transform == OUTPUT_TRANSFORM:
        product = describe_product(
            pixels.data, pixels.pixel_stride, algorithm.output_transform, tile_width,
            algorithm.point_count, points.data, points.point_stride, vector_count,
        )
    else:
        product = describe_product(
            points.data, points.point_stride, algorithm.input_transform, algorithm.point_count,
            tile_width, pixels.data, pixels.pixel_stride, vector_count,
        )
    if transform == DELTA_TRANSFORM:
        product.left = algorithm.output_transform
        product = transpose_left(product, algorithm.point_count)
    multiply_strided(product)


cdef inline void copy_pixels(
    TileView out, TileView source, IndexRange lines, IndexRange columns, Py_ssize_t channel_count
) noexcept nogil:
    cdef Py_ssize_t line, column, k
    cdef vec* source_pixel
    cdef vec* out_pixel
    for line in range(lines.start, lines.stop):
        for column in range(columns.start, columns.stop):
            source_pixel = <vec*>(
                source.data + line * source.line_stride + column * source.pixel_stride
            )
            out_pixel = <vec*>(out.data + line * out.line_stride + column * out.pixel_stride)
            for k in range(channel_count // LANES):
                out_pixel[k] = source_pixel[k]


cdef inline void transform_tiles(
    const TileAlgorithm* algorithm, TileTransform transform, const TiledImages* tiled,
    IndexRange tiles, Py_ssize_t first_channel, TransformedBlock points, float* staging,
) noexcept nogil:
    """Apply a constant `transform` to the `points.channel_count` channels from `first_channel`.

    staging : scratch (tile_height, tile_width, channel_count), for a tile that crosses an edge
    """
    cdef Py_ssize_t channel_count = points.channel_count
    cdef TileView staged = TileView(staging, tiled.tile_width * channel_count, channel_count)
    cdef TileView pixels = TileView(NULL, tiled.width * tiled.channel_count, tiled.channel_count)
    cdef Py_ssize_t _, y, x
    cdef Py_ssize_t image = tiles.start // tiled.tiles_per_image
    cdef Py_ssize_t tile_row = tiles.start % tiled.tiles_per_image // tiled.tiles_per_row
    cdef Py_ssize_t tile_column = tiles.start % tiled.tiles_per_row
    cdef IndexRange lines, columns
    cdef bint is_clipped
    for _ in range(tiles.start, tiles.stop):
        y = tile_row * tiled.y_step - tiled.top_padding
        x = tile_column * tiled.x_step - tiled.left_padding
        pixels.data = get_row(&tiled.images, image) + first_channel
        pixels.data += y * pixels.line_stride + x * pixels.pixel_stride
        lines = IndexRange(max(-y, 0), min(tiled.height - y, tiled.tile_height))
        columns = IndexRange(max(-x, 0), min(tiled.width - x, tiled.tile_width))
        is_clipped = (
            lines.stop - lines.start < tiled.tile_height
            or columns.stop - columns.start < tiled.tile_width
        )
        if is_clipped and transform != OUTPUT_TRANSFORM:
            memset(staging, 0, tiled.tile_height * staged.line_stride * sizeof(float))
            copy_pixels(staged, pixels, lines, columns, channel_count)
        transform_tile(
            algorithm, transform, staged if is_clipped else pixels, tiled.tile_width, points
        )
        if is_clipped and transform == OUTPUT_TRANSFORM:
            copy_pixels(pixels, staged, lines, columns, channel_count)

        points.data += channel_count
        tile_column += 1
        if tile_column == tiled.tiles_per_row:
            tile_column = 0
            tile_row += 1
            if tile_row * tiled.tiles_per_row == tiled.tiles_per_image:
                tile_row = 0
                image += 1
