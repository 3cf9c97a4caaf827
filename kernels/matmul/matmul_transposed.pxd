"""x @ W.T for small batches, as dot products with the rows of W, followed by the epilogue.

A thread reads only the panels that it also updates, so it produces partial sums. The grouping of
the panels depends only on the shape, and the groups are added in order, so the result does not
depend on the thread count.
"""

from libc.string cimport memset

from runtime.layout cimport MatrixView, PanelMatrix, get_first_output, get_panel, get_row
from runtime.partition cimport IndexRange, ThreadSlot, WorkPartition, partition_grid, split_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport (
    LANES, REGISTER_COUNT, ceil_div, fma, keep_in_register, load_vector, prefetch_for_read, splat,
    sum_square_rows, vec,
)
from sampling.epilogue cimport EpilogueArgs, apply_tile_epilogue

cdef enum:
    TILE_ROWS = 4  # rows of W in one tile
    MAX_DOT_TILE_HEIGHT = 5  # rows of x in one tile
    ROWS_PER_PASS = 30  # rows of x that share one pass over the weights
    MAX_OUTPUTS_PER_GROUP = 768


cdef struct TransposedMatmulJob:
    MatrixView x  # IN (row_count, output_count)
    PanelMatrix weights  # IN (input_count, output_count)
    EpilogueArgs epilogue  # has the outputs, of shape (row_count, input_count)
    Py_ssize_t group_count
    vec* partial_sums  # scratch (group_count, row_count, ceil(input_count / LANES))


cdef inline Py_ssize_t count_panel_groups(const PanelMatrix* weights) noexcept nogil:
    cdef Py_ssize_t group_count = min(weights.panel_count, 2)
    while weights.output_count >= MAX_OUTPUTS_PER_GROUP * group_count:
        group_count *= 2
    return group_count


cdef inline void compute_dot_tile(
    vec* dots, const vec* packed_x, const vec* corner, const PanelMatrix* weights,
    Py_ssize_t panel_count, int height, Py_ssize_t prefetch_offset,
) noexcept nogil:
    """Multiply `height` rows of x by TILE_ROWS rows of W, without summing across lanes.

    dots : OUT (height, LANES), of which the first TILE_ROWS columns are written
    packed_x : IN (panel_count * panel_width, height)
    corner : IN, the first of the rows of W within the first of `panel_count` panels
    """
    cdef vec tile[MAX_DOT_TILE_HEIGHT][TILE_ROWS]
    cdef vec values[MAX_DOT_TILE_HEIGHT]
    cdef vec weight
    cdef Py_ssize_t width = weights.panel_width
    cdef Py_ssize_t step, panel, k
    cdef const vec* x
    cdef const vec* weight_rows
    cdef int i, j
    for i in range(height):
        for j in range(TILE_ROWS):
            tile[i][j] = splat(0)
    for step in range(panel_count):
        # Alternate between both ends. With a constant stride, the hardware prefetcher would run
        # into another core's panels and make that core's next update three times slower.
        panel = panel_count - 1 - step // 2 if step % 2 else step // 2
        x = packed_x + panel * width * height
        weight_rows = corner + panel * weights.panel_stride
        for k in range(width):
            for i in range(height):
                values[i] = x[k * height + i]
            for j in range(TILE_ROWS):
                weight = weight_rows[j * width + k]
                keep_in_register(weight)
                for i in range(height):
                    tile[i][j] = fma(values[i], weight, tile[i][j])
            prefetch_for_read(weight_rows + prefetch_offset + 2 * k)
            prefetch_for_read(weight_rows + prefetch_offset + 2 * k + 1)
    for i in range(height):
        for j in range(TILE_ROWS):
            dots[i * LANES + j] = tile[i][j]


cdef inline int get_dot_tile_height(Py_ssize_t remaining_rows) noexcept nogil:
    return min(remaining_rows, <int>MAX_DOT_TILE_HEIGHT if REGISTER_COUNT == 32 else 3)


cdef inline void pack_dot_rows(
    vec* out, const MatrixView* x, IndexRange rows, Py_ssize_t first_column, Py_ssize_t vector_count
) noexcept nogil:
    """Copy `rows` of `x` to `out`, tile by tile, in the order that `compute_dot_tile` reads."""
    cdef Py_ssize_t first_row = rows.start
    cdef Py_ssize_t k, column
    cdef int height, i
    while first_row < rows.stop:
        height = get_dot_tile_height(rows.stop - first_row)
        for i in range(height):
            for k in range(vector_count):
                column = first_column + k * LANES
                out[k * height + i] = load_vector(
                    get_row(x, first_row + i) + column, x.column_count - column
                )
        out += height * vector_count
        first_row += height


cdef inline void compute_dot_tiles(
    vec* dots, const vec* packed_x, Py_ssize_t row_count, const vec* corner,
    const PanelMatrix* weights, Py_ssize_t panel_count,
) noexcept nogil:
    """Call `compute_dot_tile`, with a constant height, for all `row_count` rows of x."""
    # The first two tiles each prefetch half of the rows of W that come after the next ones.
    cdef Py_ssize_t prefetch_offset = 2 * TILE_ROWS * weights.panel_width
    cdef int height
    while row_count > 0:
        height = get_dot_tile_height(row_count)
        if height == 5:
            compute_dot_tile(dots, packed_x, corner, weights, panel_count, 5, prefetch_offset)
        elif height == 4:
            compute_dot_tile(dots, packed_x, corner, weights, panel_count, 4, prefetch_offset)
        elif height == 3:
            compute_dot_tile(dots, packed_x, corner, weights, panel_count, 3, prefetch_offset)
        elif height == 2:
            compute_dot_tile(dots, packed_x, corner, weights, panel_count, 2, prefetch_offset)
        else:
            compute_dot_tile(dots, packed_x, corner, weights, panel_count, 1, prefetch_offset)
        dots += height * LANES
        packed_x += height * panel_count * weights.panel_width
        row_count -= height
        prefetch_offset = (2 * TILE_ROWS + TILE_ROWS // 2) * weights.panel_width


cdef inline bint compute_partial_dots(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """The first stage, which writes `partial_sums`."""
    cdef const TransposedMatmulJob* job = <const TransposedMatmulJob*>job_pointer
    cdef const PanelMatrix* weights = &job.weights
    cdef Py_ssize_t row_count = job.x.row_count
    cdef Py_ssize_t width = weights.panel_width
    cdef Py_ssize_t max_group_width = ceil_div(weights.panel_count, job.group_count) * width
    cdef vec* dots = get_scratch(PRIVATE_SCRATCH, ROWS_PER_PASS * (LANES + max_group_width))
    if dots == NULL:
        return False
    cdef vec* packed_x = dots + ROWS_PER_PASS * LANES

    # One vector of the result comes from LANES rows of W.
    cdef Py_ssize_t vector_count = ceil_div(weights.input_count, LANES)
    cdef WorkPartition partition = partition_grid(job.group_count, vector_count, thread)
    cdef Py_ssize_t group, panel_count, first_column, vector, weight_row_count, tile, row
    cdef IndexRange panels, rows
    cdef const vec* corner
    for group in range(partition.panels.start, partition.panels.stop):
        panels = split_range(weights.panel_count, group, job.group_count)
        panel_count = panels.stop - panels.start
        first_column = get_first_output(weights, panels.start)
        rows.start = 0
        while rows.start < row_count:
            rows.stop = min(rows.start + ROWS_PER_PASS, row_count)
            pack_dot_rows(packed_x, &job.x, rows, first_column, panel_count * width)
            for vector in range(partition.rows.start, partition.rows.stop):
                corner = get_panel(weights, panels.start) + vector * LANES * width
                weight_row_count = min(weights.input_count - vector * LANES, LANES)
                for tile in range(ceil_div(weight_row_count, TILE_ROWS)):
                    compute_dot_tiles(
                        dots + tile * TILE_ROWS, packed_x, rows.stop - rows.start,
                        corner + tile * TILE_ROWS * width, weights, panel_count,
                    )
                for row in range(rows.start, rows.stop):
                    job.partial_sums[(group * row_count + row) * vector_count + vector] = (
                        sum_square_rows(dots + (row - rows.start) * LANES)
                    )
            rows.start = rows.stop
    return True


cdef inline bint reduce_partial_dots(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """The second stage, which adds up `partial_sums` and applies the epilogue."""
    cdef const TransposedMatmulJob* job = <const TransposedMatmulJob*>job_pointer
    cdef Py_ssize_t vector_count = ceil_div(job.weights.input_count, LANES)
    cdef WorkPartition partition = partition_grid(vector_count, job.x.row_count, thread)
    cdef Py_ssize_t first_row = partition.rows.start
    cdef Py_ssize_t first_vector = partition.panels.start
    cdef Py_ssize_t height = partition.rows.stop - first_row
    cdef Py_ssize_t width = partition.panels.stop - first_vector
    cdef vec* sums = get_scratch(PRIVATE_SCRATCH, height * width)
    if sums == NULL:
        return False
    memset(sums, 0, height * width * sizeof(vec))

    cdef const vec* partial_row
    cdef Py_ssize_t group, row, k
    for group in range(job.group_count):
        for row in range(height):
            partial_row = job.partial_sums + first_vector
            partial_row += (group * job.x.row_count + first_row + row) * vector_count
            for k in range(width):
                sums[row * width + k] = sums[row * width + k] + partial_row[k]

    cdef Py_ssize_t unit_count = min(width * LANES, job.weights.input_count - first_vector * LANES)
    cdef MatrixView tile = MatrixView(<float*>sums, height, unit_count, width * LANES)
    apply_tile_epilogue(&job.epilogue, tile, first_row, first_vector * LANES)
    return True
