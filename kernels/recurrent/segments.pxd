"""Reductions over rows: pooling over the steps of each sequence, and sums by index."""

from libc.math cimport sqrtf
from libc.string cimport memset

from runtime.layout cimport MatrixView, PanelMatrix, get_panel, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport (
    CACHE_LINE_FLOATS, LANES, ceil_div, fma, load_vector, select_less, splat, store_vector,
    sum_lanes, vec,
)


cdef struct SequencePoolingJob:
    const Py_ssize_t* starts  # IN (sequence_count,)
    const Py_ssize_t* lengths  # IN (sequence_count,)
    MatrixView steps  # IN (step_count, unit_count); OUT in the backward pass
    MatrixView pooled  # OUT (sequence_count, unit_count); IN the backward pass
    MatrixView argmax_times  # like `pooled`; NULL selects the mean instead of the maximum


cdef struct IndexedSumJob:
    MatrixView rows  # IN (row_count, column_count)
    const Py_ssize_t* indices  # IN (row_count,): the row of `sums` that each is added to
    MatrixView sums  # OUT (sum_count, column_count)


cdef struct RowNormalizationJob:
    PanelMatrix weights  # INOUT
    const Py_ssize_t* indices  # IN (index_count,)
    Py_ssize_t index_count


cdef inline void pool_step(
    const SequencePoolingJob* job, Py_ssize_t sequence, Py_ssize_t time
) noexcept nogil:
    cdef const float* step = get_row(&job.steps, job.starts[sequence] + time)
    cdef float* pooled = get_row(&job.pooled, sequence)
    cdef float* times = get_row(&job.argmax_times, sequence)
    cdef vec weight = splat(1.0 / job.lengths[sequence])
    cdef Py_ssize_t k, remaining
    cdef vec value, result, best_time
    for k in range(ceil_div(job.steps.column_count, LANES)):
        remaining = job.steps.column_count - k * LANES
        value = load_vector(step + k * LANES, remaining)
        result = load_vector(pooled + k * LANES, remaining)
        if times == NULL:
            result = fma(value, weight, result)
        else:
            result = result if time else value
            best_time = load_vector(times + k * LANES, remaining) if time else splat(0)
            best_time = select_less(result, value, splat(time), best_time)
            store_vector(times + k * LANES, best_time, remaining)
            result = select_less(result, value, value, result)
        store_vector(pooled + k * LANES, result, remaining)


cdef inline void unpool_step(
    const SequencePoolingJob* job, Py_ssize_t sequence, Py_ssize_t time
) noexcept nogil:
    cdef float* step = get_row(&job.steps, job.starts[sequence] + time)
    cdef const float* pooled = get_row(&job.pooled, sequence)
    cdef const float* times = get_row(&job.argmax_times, sequence)
    cdef vec weight = splat(1.0 / job.lengths[sequence])
    cdef Py_ssize_t k, remaining
    cdef vec distance
    for k in range(ceil_div(job.steps.column_count, LANES)):
        remaining = job.steps.column_count - k * LANES
        if times != NULL:
            distance = load_vector(times + k * LANES, remaining) - splat(time)
            weight = select_less(distance * distance, splat(0.5), splat(1), splat(0))
        store_vector(
            step + k * LANES, load_vector(pooled + k * LANES, remaining) * weight, remaining
        )


cdef inline bint run_sequence_pooling_job(
    const void* job_pointer, ThreadSlot thread
) noexcept nogil:
    cdef const SequencePoolingJob* job = <const SequencePoolingJob*>job_pointer
    cdef IndexRange sequences = partition_range(job.pooled.row_count, thread)
    cdef Py_ssize_t sequence, time
    for sequence in range(sequences.start, sequences.stop):
        memset(get_row(&job.pooled, sequence), 0, job.pooled.column_count * sizeof(float))
        for time in range(job.lengths[sequence]):
            pool_step(job, sequence, time)
    return True


cdef inline bint run_sequence_unpooling_job(
    const void* job_pointer, ThreadSlot thread
) noexcept nogil:
    cdef const SequencePoolingJob* job = <const SequencePoolingJob*>job_pointer
    cdef IndexRange sequences = partition_range(job.pooled.row_count, thread)
    cdef Py_ssize_t sequence, time
    for sequence in range(sequences.start, sequences.stop):
        for time in range(job.lengths[sequence]):
            unpool_step(job, sequence, time)
    return True


cdef inline bint run_indexed_sum_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """Threads split the columns, so that each sum has the order of the rows."""
    cdef const IndexedSumJob* job = <const IndexedSumJob*>job_pointer
    cdef Py_ssize_t column_count = job.rows.column_count
    cdef IndexRange lines = partition_range(ceil_div(column_count, CACHE_LINE_FLOATS), thread)
    cdef Py_ssize_t first_column = min(lines.start * CACHE_LINE_FLOATS, column_count)
    cdef Py_ssize_t width = min(lines.stop * CACHE_LINE_FLOATS, column_count) - first_column
    cdef Py_ssize_t row, k, remaining
    cdef const float* source
    cdef float* sums
    for row in range(job.sums.row_count):
        memset(get_row(&job.sums, row) + first_column, 0, width * sizeof(float))
    for row in range(job.rows.row_count):
        for k in range(ceil_div(width, LANES)):
            remaining = width - k * LANES
            source = get_row(&job.rows, row) + first_column + k * LANES
            sums = get_row(&job.sums, job.indices[row]) + first_column + k * LANES
            store_vector(
                sums, load_vector(sums, remaining) + load_vector(source, remaining), remaining
            )
    return True


cdef inline bint run_row_normalization_job(
    const void* job_pointer, ThreadSlot thread
) noexcept nogil:
    """Runs on one thread, because `indices` may repeat."""
    cdef const RowNormalizationJob* job = <const RowNormalizationJob*>job_pointer
    cdef int width = job.weights.panel_width
    cdef Py_ssize_t index, panel, j
    cdef vec* row
    cdef vec squares, factor
    for index in range(job.index_count):
        squares = splat(0)
        for panel in range(job.weights.panel_count):
            row = get_panel(&job.weights, panel) + job.indices[index] * width
            for j in range(width):
                squares = fma(row[j], row[j], squares)
        factor = splat(1 / sqrtf(sum_lanes(squares) + 1e-30))
        for panel in range(job.weights.panel_count):
            row = get_panel(&job.weights, panel) + job.indices[index] * width
            for j in range(width):
                row[j] = row[j] * factor
    return True
