"""The tiled matrix multiplication x @ W, fused with its epilogue."""

from libc.string cimport memset

from matmul.incremental_matmul cimport CachedProduct, compute_input_changes, count_incremental_call
from matmul.microkernel cimport accumulate_product
from matmul.operands cimport PanelSource
from matmul.row_packing cimport (
    ROWS_PER_CHUNK, RowChunk, count_chunk_vectors, get_lookup_threshold, prepare_chunk,
    selects_16_bits,
)
from runtime.layout cimport (
    MAX_PANEL_WIDTH, MatrixView, PanelMatrix, compute_odd_stride, get_first_output, get_panel,
    get_row,
)
from runtime.parallel cimport Worker
from runtime.partition cimport ThreadSlot, WorkPartition, partition_by_rows, partition_matmul
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport LANES, vec
from sampling.epilogue cimport EpilogueArgs, apply_tile_epilogue, prefetch_tile_outputs


cdef struct MatmulJob:
    MatrixView x  # IN (row_count, input_count)
    PanelMatrix weights  # IN (input_count, output_count)
    EpilogueArgs epilogue  # has the outputs, of shape (row_count, output_count)
    # IN (output_count, input_count), optional. If given, it is transposed block by block, and
    # `weights` has no data and only describes the layout of that transpose.
    const PanelMatrix* untransposed
    bint splits_by_rows  # regardless of the shapes
    CachedProduct cache


cdef inline void initialize_matmul_job(
    MatmulJob* job, MatrixView x, PanelMatrix weights
) noexcept nogil:
    """Set every field of `job` except its epilogue."""
    job.x = x
    job.weights = weights
    job.untransposed = NULL
    job.splits_by_rows = False
    job.cache = CachedProduct(x=x, sums=NULL, call_counts=NULL)


cdef inline bint run_matmul_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const MatmulJob* job = <const MatmulJob*>job_pointer
    cdef const PanelMatrix* weights = &job.weights
    cdef Py_ssize_t row_count = job.x.row_count
    cdef bint is_incremental = job.cache.sums != NULL
    cdef bint use_16_bits = selects_16_bits(weights, row_count, weights.input_count)
    cdef int lookup_threshold = get_lookup_threshold(weights, row_count)

    cdef Py_ssize_t sums_size = ROWS_PER_CHUNK * MAX_PANEL_WIDTH
    cdef Py_ssize_t chunk_size = count_chunk_vectors(weights.input_count, use_16_bits)
    cdef Py_ssize_t changes_size = 0
    if is_incremental:
        changes_size = min(row_count, ROWS_PER_CHUNK) * compute_odd_stride(weights.input_count)
    cdef vec* sums = get_scratch(PRIVATE_SCRATCH, sums_size + chunk_size + changes_size)
    if sums == NULL:
        return False
    cdef vec* chunk_scratch = sums + sums_size

    cdef WorkPartition partition
    if job.splits_by_rows or is_incremental:  # only one thread may update a row of the cache
        partition = partition_by_rows(weights, row_count, thread)
    else:
        partition = partition_matmul(weights, row_count, row_count, thread)

    cdef Py_ssize_t first_row = partition.rows.start
    cdef Py_ssize_t chunk_rows, panel, first_output
    cdef MatrixView x, tile
    cdef RowChunk chunk
    cdef PanelSource source
    cdef bint is_cached = False
    while first_row < partition.rows.stop:
        chunk_rows = min(partition.rows.stop - first_row, ROWS_PER_CHUNK)
        x = MatrixView(get_row(&job.x, first_row), chunk_rows, job.x.column_count, job.x.row_stride)
        if is_incremental:
            is_cached = count_incremental_call(&job.cache, first_row, chunk_rows)
            x = compute_input_changes(
                x, &job.cache, first_row, is_cached, chunk_scratch + chunk_size
            )
        chunk = prepare_chunk(x, use_16_bits, lookup_threshold, chunk_scratch)
        for panel in range(partition.panels.start, partition.panels.stop):
            if is_incremental:
                sums = job.cache.sums + (panel * row_count + first_row) * weights.panel_width
            first_output = get_first_output(weights, panel)
            tile.data = <float*>sums
            tile.row_count = chunk_rows
            tile.row_stride = weights.panel_width * LANES
            tile.column_count = min(weights.output_count - first_output, tile.row_stride)
            prefetch_tile_outputs(&job.epilogue, tile, first_row, first_output)
            if not is_cached:
                memset(sums, 0, chunk_rows * weights.panel_width * sizeof(vec))
            source = PanelSource(get_panel(weights, panel), job.untransposed, panel)
            accumulate_product(sums, &chunk, source, weights.panel_width, NULL)
            apply_tile_epilogue(&job.epilogue, tile, first_row, first_output)
        first_row += chunk_rows
    return True


cdef inline bint run_matmul_by_rows(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef volatile Worker worker = run_matmul_job  # volatile prevents a second, inlined copy
    cdef MatmulJob job = (<const MatmulJob*>job_pointer)[0]
    job.splits_by_rows = True
    return worker(&job, thread)
