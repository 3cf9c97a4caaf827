"""x @ W for x in CSR format, in time proportional to its number of nonzero values.

Partial sums end at each block of inputs, as in microkernel.pxd, so the result is bitwise identical
to that for dense rows.
"""

from matmul.row_packing cimport INPUTS_PER_BLOCK, ROWS_PER_CHUNK
from runtime.layout cimport MAX_PANEL_WIDTH, MatrixView, PanelMatrix, get_first_output, get_panel
from runtime.partition cimport ThreadSlot, WorkPartition, partition_grid
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport LANES, fma, splat, vec
from sampling.epilogue cimport EpilogueArgs, apply_tile_epilogue


cdef struct CsrMatmulJob:
    Py_ssize_t row_count
    const Py_ssize_t* indptr  # IN (row_count + 1,)
    const Py_ssize_t* indices  # IN (nonzero_count,)
    const float* data  # IN (nonzero_count,)
    PanelMatrix weights  # IN (input_count, output_count)
    EpilogueArgs epilogue  # has the outputs, of shape (row_count, output_count)


cdef inline void multiply_csr_row(
    vec* out, const CsrMatmulJob* job, Py_ssize_t row, const vec* panel
) noexcept nogil:
    """Write x[row] @ panel to `out`, of shape (panel_width,)."""
    cdef vec block_sums[MAX_PANEL_WIDTH]
    cdef vec row_sums[MAX_PANEL_WIDTH]
    cdef vec value, is_same_block
    cdef int width = job.weights.panel_width
    cdef size_t block = 0
    cdef size_t column
    cdef Py_ssize_t index
    cdef int j
    for j in range(MAX_PANEL_WIDTH):
        block_sums[j] = splat(0)
        row_sums[j] = splat(0)
    for index in range(job.indptr[row], job.indptr[row + 1]):
        column = job.indices[index]
        value = splat(job.data[index])
        # A factor of 0 or 1 replaces a branch that would be unpredictable.
        is_same_block = splat(column // INPUTS_PER_BLOCK == block)
        block = column // INPUTS_PER_BLOCK
        for j in range(MAX_PANEL_WIDTH):  # a constant trip count keeps the sums in registers
            if j < width:
                row_sums[j] = fma(block_sums[j], splat(1) - is_same_block, row_sums[j])
                block_sums[j] = fma(value, panel[column * width + j], block_sums[j] * is_same_block)
    for j in range(MAX_PANEL_WIDTH):
        if j < width:
            out[j] = row_sums[j] + block_sums[j]


cdef inline bint run_csr_matmul_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const CsrMatmulJob* job = <const CsrMatmulJob*>job_pointer
    cdef const PanelMatrix* weights = &job.weights
    cdef vec* sums = get_scratch(PRIVATE_SCRATCH, ROWS_PER_CHUNK * MAX_PANEL_WIDTH)
    if sums == NULL:
        return False
    cdef WorkPartition partition = partition_grid(weights.panel_count, job.row_count, thread)
    cdef MatrixView tile = MatrixView(<float*>sums, 0, 0, weights.panel_width * LANES)
    cdef Py_ssize_t panel, first_output, first_row, row
    for panel in range(partition.panels.start, partition.panels.stop):
        first_output = get_first_output(weights, panel)
        first_row = partition.rows.start
        tile.column_count = min(weights.output_count - first_output, tile.row_stride)
        while first_row < partition.rows.stop:
            tile.row_count = min(partition.rows.stop - first_row, ROWS_PER_CHUNK)
            for row in range(tile.row_count):
                multiply_csr_row(
                    sums + row * weights.panel_width, job, first_row + row,
                    get_panel(weights, panel),
                )
            apply_tile_epilogue(&job.epilogue, tile, first_row, first_output)
            first_row += tile.row_count
    return True
