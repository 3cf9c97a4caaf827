"""im2col and col2im, for one chunk of an image's patches at a time so that it stays in cache.

An image is flattened from (height, width, channel_count). Patches are ordered pool by pool, and a
chunk holds whole pools.
"""

from libc.string cimport memset

from matmul.row_packing cimport ROWS_PER_CHUNK
from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange
from runtime.simd cimport LANES, ceil_div, load_vector, vec


cdef struct PatchGeometry:
    Py_ssize_t height
    Py_ssize_t width
    Py_ssize_t channel_count
    Py_ssize_t filter_height
    Py_ssize_t filter_width
    Py_ssize_t y_stride
    Py_ssize_t x_stride
    Py_ssize_t top_padding
    Py_ssize_t left_padding
    Py_ssize_t pool_size  # the side of a pool
    Py_ssize_t pools_per_row
    Py_ssize_t patch_count
    Py_ssize_t patches_per_pool  # that are reduced to their maximum


# The position of a patch, in the grid of patches.
cdef struct PatchCursor:
    Py_ssize_t pool_y
    Py_ssize_t pool_x
    Py_ssize_t y_in_pool
    Py_ssize_t x_in_pool


# The part of a patch that lies in the image, as `line_count` runs of `line_length` floats.
cdef struct PatchLines:
    Py_ssize_t image_offset
    Py_ssize_t patch_offset
    Py_ssize_t line_count
    Py_ssize_t line_length


cdef inline Py_ssize_t count_patch_values(const PatchGeometry* geometry) noexcept nogil:
    return geometry.filter_height * geometry.filter_width * geometry.channel_count


cdef inline Py_ssize_t get_chunk_capacity(const PatchGeometry* geometry) noexcept nogil:
    return ROWS_PER_CHUNK // geometry.patches_per_pool * geometry.patches_per_pool


cdef inline Py_ssize_t count_chunks(const PatchGeometry* geometry) noexcept nogil:
    return ceil_div(geometry.patch_count, get_chunk_capacity(geometry))


cdef inline IndexRange get_chunk_patches(
    const PatchGeometry* geometry, Py_ssize_t chunk
) noexcept nogil:
    cdef Py_ssize_t capacity = get_chunk_capacity(geometry)
    return IndexRange(chunk * capacity, min((chunk + 1) * capacity, geometry.patch_count))


cdef inline PatchCursor locate_patch(
    const PatchGeometry* geometry, Py_ssize_t patch
) noexcept nogil:
    cdef Py_ssize_t side = geometry.pool_size
    cdef Py_ssize_t pool = patch // (side * side)
    return PatchCursor(
        pool // geometry.pools_per_row, pool % geometry.pools_per_row, patch // side % side,
        patch % side,
    )


cdef inline PatchLines read_next_patch(
    PatchCursor* cursor, const PatchGeometry* geometry
) noexcept nogil:
    """Return the lines of the patch at `cursor`, and advance it."""
    cdef Py_ssize_t y = (cursor.pool_y * geometry.pool_size + cursor.y_in_pool) * geometry.y_stride
    cdef Py_ssize_t x = (cursor.pool_x * geometry.pool_size + cursor.x_in_pool) * geometry.x_stride
    y -= geometry.top_padding
    x -= geometry.left_padding
    cursor.x_in_pool += 1
    if cursor.x_in_pool == geometry.pool_size:
        cursor.x_in_pool = 0
        cursor.y_in_pool += 1
        if cursor.y_in_pool == geometry.pool_size:
            cursor.y_in_pool = 0
            cursor.pool_x += 1
            if cursor.pool_x == geometry.pools_per_row:
                cursor.pool_x = 0
                cursor.pool_y += 1
    cdef Py_ssize_t first_line = max(-y, 0)
    cdef Py_ssize_t first_column = max(-x, 0)
    cdef Py_ssize_t column_count = min(geometry.width - x, geometry.filter_width) - first_column
    cdef Py_ssize_t first_pixel = (y + first_line) * geometry.width + x + first_column
    return PatchLines(
        image_offset=first_pixel * geometry.channel_count,
        patch_offset=(first_line * geometry.filter_width + first_column) * geometry.channel_count,
        line_count=min(geometry.height - y, geometry.filter_height) - first_line,
        line_length=column_count * geometry.channel_count,
    )


cdef inline void unfold_patches(
    MatrixView out, const float* image, PatchGeometry geometry, Py_ssize_t first_patch
) noexcept nogil:
    """Copy one patch to each row of `out`, which needs one vector of padding.

    The last vector of each line writes zeros past its end, which the next line overwrites.
    """
    cdef Py_ssize_t full_length = geometry.filter_width * geometry.channel_count
    cdef PatchCursor cursor = locate_patch(&geometry, first_patch)
    cdef PatchLines lines
    cdef Py_ssize_t row, _, k
    cdef const float* source
    cdef float* destination
    for row in range(out.row_count):
        lines = read_next_patch(&cursor, &geometry)
        if lines.line_count < geometry.filter_height or lines.line_length < full_length:
            memset(get_row(&out, row), 0, out.column_count * sizeof(float))
        source = image + lines.image_offset
        destination = get_row(&out, row) + lines.patch_offset
        for _ in range(lines.line_count):
            for k in range(ceil_div(lines.line_length, LANES)):
                (<vec*>destination)[k] = load_vector(
                    source + k * LANES, lines.line_length - k * LANES
                )
            source += geometry.width * geometry.channel_count
            destination += full_length


cdef inline void fold_patches(
    float* image, MatrixView patches, PatchGeometry geometry, Py_ssize_t first_patch
) noexcept nogil:
    """Add each row of `patches` to its position in `image`, which needs one vector of padding."""
    cdef PatchCursor cursor = locate_patch(&geometry, first_patch)
    cdef PatchLines lines
    cdef Py_ssize_t row, _, k
    cdef const float* source
    cdef float* destination
    cdef vec values
    for row in range(patches.row_count):
        lines = read_next_patch(&cursor, &geometry)
        source = get_row(&patches, row) + lines.patch_offset
        destination = image + lines.image_offset
        for _ in range(lines.line_count):
            for k in range(ceil_div(lines.line_length, LANES)):
                values = load_vector(source + k * LANES, lines.line_length - k * LANES)
                (<vec*>destination)[k] = (<vec*>destination)[k] + values
            source += geometry.filter_width * geometry.channel_count
            destination += geometry.width * geometry.channel_count
