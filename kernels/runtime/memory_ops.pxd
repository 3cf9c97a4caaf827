"""Memory-bound kernels: packing weights, gathering and swapping rows, and min/max reduction."""

from libc.math cimport NAN
from libc.stdint cimport uint64_t

from runtime.layout cimport MatrixView, PanelMatrix, get_first_output, get_panel, get_row
from runtime.partition cimport (
    IndexRange, ThreadSlot, WorkPartition, partition_grid, partition_range, split_range,
)
from runtime.simd cimport (
    LANES, ceil_div, fma, get_lane, get_nonzero_mask, load_vector, prefetch_for_read, splat,
    store_vector, vec,
)
from runtime.vector_math cimport vector_max, vector_min

cdef enum:
    PREFETCHED_VALUES = 256


cdef struct PackJob:
    MatrixView rows  # (input_count, output_count): IN for packing, OUT for unpacking
    PanelMatrix panels  # (input_count, output_count): the reverse
    bint unpacks


cdef struct GatherJob:
    MatrixView source  # IN (source_count, column_count)
    const Py_ssize_t* indices  # IN (row_count,)
    MatrixView out  # OUT (row_count, column_count)


cdef struct RowSwapJob:
    MatrixView rows  # INOUT (row_count, column_count)
    Py_ssize_t block_size  # the first rows, swapped with a random cyclic range of the rest
    uint64_t key


# The rows of `values` are split into block_count blocks, each reduced by one thread.
cdef struct ValueRangeJob:
    MatrixView values  # IN (row_count, column_count)
    MatrixView bounds  # INOUT (block_count, 2): minimum and maximum; NaN if a value is not finite
    MatrixView column_sums  # INOUT (block_count, column_count), optional


cdef inline bint run_pack_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const PackJob* job = <const PackJob*>job_pointer
    cdef PanelMatrix panels = job.panels
    cdef WorkPartition partition = partition_grid(panels.panel_count, panels.input_count, thread)
    cdef Py_ssize_t panel, row, j, column, remaining
    cdef vec* packed
    for panel in range(partition.panels.start, partition.panels.stop):
        for row in range(partition.rows.start, partition.rows.stop):
            packed = get_panel(&panels, panel) + row * panels.panel_width
            for j in range(panels.panel_width):
                column = get_first_output(&panels, panel) + j * LANES
                remaining = panels.output_count - column
                if not job.unpacks:
                    packed[j] = load_vector(get_row(&job.rows, row) + column, remaining)
                elif remaining > 0:
                    store_vector(get_row(&job.rows, row) + column, packed[j], remaining)
    return True


cdef inline bint run_gather_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const GatherJob* job = <const GatherJob*>job_pointer
    cdef IndexRange rows = partition_range(job.out.row_count, thread)
    cdef Py_ssize_t column_count = job.source.column_count
    cdef Py_ssize_t distance = 2 + PREFETCHED_VALUES // (column_count + LANES)  # in rows
    cdef Py_ssize_t row, k, remaining
    cdef const float* source
    cdef const float* upcoming
    cdef float* out
    for row in range(rows.start, rows.stop):
        source = get_row(&job.source, job.indices[row])
        out = get_row(&job.out, row)
        # The hardware prefetcher cannot predict shuffled indices.
        upcoming = get_row(&job.source, job.indices[min(row + distance, rows.stop - 1)])
        prefetch_for_read(upcoming + column_count - 1)  # may be in one more cache line
        for k in range(ceil_div(column_count, LANES)):
            remaining = column_count - k * LANES
            prefetch_for_read(upcoming + k * LANES)
            store_vector(out + k * LANES, load_vector(source + k * LANES, remaining), remaining)
    return True


cdef inline bint run_row_swap_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const RowSwapJob* job = <const RowSwapJob*>job_pointer
    cdef IndexRange block = partition_range(job.block_size, thread)
    cdef Py_ssize_t other_count = job.rows.row_count - job.block_size
    cdef Py_ssize_t offset = job.key % other_count
    cdef Py_ssize_t row, k
    cdef float* first
    cdef float* second
    for row in range(block.start, block.stop):
        first = get_row(&job.rows, row)
        second = get_row(&job.rows, job.block_size + (offset + row) % other_count)
        for k in range(job.rows.column_count):
            first[k], second[k] = second[k], first[k]
    return True


cdef inline void reduce_row_block(const ValueRangeJob* job, Py_ssize_t block) noexcept nogil:
    cdef IndexRange rows = split_range(job.values.row_count, block, job.bounds.row_count)
    cdef Py_ssize_t column_count = job.values.column_count
    cdef Py_ssize_t last_vector = ceil_div(column_count, LANES) - 1
    cdef float* bounds = get_row(&job.bounds, block)
    cdef float* sums = get_row(&job.column_sums, block)
    cdef vec minimum = splat(bounds[0])
    cdef vec maximum = splat(bounds[1])
    cdef vec nonfinite = splat(0)  # value * 0 is NaN exactly if value is NaN or infinite
    cdef vec ones = splat(1)
    cdef vec tail_mask = ones - load_vector(<float*>&ones, column_count - last_vector * LANES)
    cdef vec value, total
    cdef const float* values
    cdef Py_ssize_t row, k, remaining, lane
    for row in range(rows.start, rows.stop):
        values = get_row(&job.values, row)
        for k in range(last_vector + 1):
            remaining = column_count - k * LANES
            value = load_vector(values + k * LANES, remaining)
            if sums != NULL:
                total = load_vector(sums + k * LANES, remaining) + value
                store_vector(sums + k * LANES, total, remaining)
            if k == last_vector:  # pad with the row's first value, as zeros would change the range
                value = fma(tail_mask, splat(values[0]), value)
            minimum = vector_min(value, minimum)
            maximum = vector_max(maximum, value)
            nonfinite = fma(value, splat(0), nonfinite)
    for lane in range(LANES):
        bounds[0] = min(bounds[0], get_lane(&minimum, lane))
        bounds[1] = max(bounds[1], get_lane(&maximum, lane))
    if get_nonzero_mask(nonfinite):
        bounds[0] = NAN
        bounds[1] = NAN


cdef inline bint run_value_range_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const ValueRangeJob* job = <const ValueRangeJob*>job_pointer
    cdef IndexRange blocks = partition_range(job.bounds.row_count, thread)
    cdef Py_ssize_t block
    for block in range(blocks.start, blocks.stop):
        reduce_row_block(job, block)
    return True


cdef inline bint run_clear_diagonal_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """The job is a square PanelMatrix."""
    cdef const PanelMatrix* matrix = <const PanelMatrix*>job_pointer
    cdef IndexRange units = partition_range(matrix.input_count, thread)
    cdef Py_ssize_t row_length = matrix.panel_width * LANES
    cdef Py_ssize_t unit
    for unit in range(units.start, units.stop):
        (<float*>get_panel(matrix, unit // row_length))[unit * row_length + unit % row_length] = 0
    return True
