"""Transposes a PanelMatrix in squares of LANES x LANES weights."""

from runtime.layout cimport PanelMatrix, get_panel
from runtime.partition cimport IndexRange, ThreadSlot, WorkPartition, partition_grid
from runtime.simd cimport LANES, ceil_div, pack_bfloat16, splat, transpose_square, vec


cdef struct TransposeJob:
    PanelMatrix source  # IN (input_count, output_count)
    PanelMatrix out  # OUT (output_count, input_count)


cdef inline void load_square(
    vec* square, const PanelMatrix* matrix, Py_ssize_t square_row, Py_ssize_t square_column
) noexcept nogil:
    """Fill `square` with one square of `matrix`, or with zeros if it is out of bounds."""
    cdef int width = matrix.panel_width
    cdef bint is_inside = (
        square_column < matrix.panel_count * width and square_row * LANES < matrix.input_count
    )
    cdef const vec* panel = get_panel(matrix, square_column // width)
    cdef const vec* corner = panel + square_row * LANES * width + square_column % width
    cdef int i
    for i in range(LANES):
        square[i] = corner[i * width] if is_inside else splat(0)


cdef inline void transpose_block(
    vec* out, const PanelMatrix* source, Py_ssize_t panel, int width, IndexRange squares,
    bint use_bfloat16,
) noexcept nogil:
    """Write the rows LANES * `squares` of one `panel` of the transpose, `width` vectors wide.

    With `use_bfloat16`, each square of `out` packs two adjacent squares of `source`.
    """
    cdef vec square[LANES]
    cdef vec next_square[LANES]
    cdef Py_ssize_t index
    cdef int i, j
    for j in range(width):
        for index in range(squares.start, squares.stop):
            load_square(square, source, panel * width + j, 2 * index if use_bfloat16 else index)
            if use_bfloat16:
                load_square(next_square, source, panel * width + j, 2 * index + 1)
                for i in range(LANES):
                    square[i] = pack_bfloat16(square[i], next_square[i])
            transpose_square(square)
            for i in range(LANES):
                out[((index - squares.start) * LANES + i) * width + j] = square[i]


cdef inline bint run_transpose_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const TransposeJob* job = <const TransposeJob*>job_pointer
    cdef int width = job.out.panel_width
    # The grid is that of the source, so that each thread reads the weights that it also updates.
    cdef WorkPartition partition = partition_grid(
        ceil_div(job.out.input_count, LANES), job.out.panel_count, thread
    )
    cdef IndexRange squares = partition.panels
    cdef IndexRange panels = partition.rows
    cdef Py_ssize_t panel
    cdef vec* out
    for panel in range(panels.start, panels.stop):
        out = get_panel(&job.out, panel) + squares.start * LANES * width
        transpose_block(out, &job.source, panel, width, squares, use_bfloat16=False)
    return True
