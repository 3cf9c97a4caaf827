"""The log partition function of independent units, which marginalizes a layer."""

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport LANES, fma, load_vector, mask_tail, select_clamped, splat, sum_lanes, vec
from runtime.vector_math cimport softplus
from sampling.epilogue cimport SIGMOID, TANH, Activation, EpilogueArgs, load_preactivation

cdef enum:
    UNITS_PER_FLOAT32_SUM = 1024  # longer sums continue in float64, to bound the rounding error


cdef struct LogPartitionJob:
    MatrixView preactivations  # IN (row_count, unit_count)
    EpilogueArgs epilogue  # SIGMOID means Bernoulli units, TANH spins, and IDENTITY Gaussian units
    double* log_partitions  # OUT (row_count,)


cdef inline vec marginalize_units(
    const EpilogueArgs* epilogue, Activation activation, const float* source, Py_ssize_t row,
    Py_ssize_t unit, Py_ssize_t remaining,
) noexcept nogil:
    """Return the log partition functions of the LANES units from source[unit] on."""
    cdef vec preactivation = load_preactivation(epilogue, source + unit, row, unit, remaining)
    cdef vec free_term
    if activation == SIGMOID:
        free_term = softplus(preactivation)
    elif activation == TANH:
        free_term = softplus(preactivation + preactivation) - preactivation
    else:  # the constant is log(2 pi) / 2
        free_term = fma(preactivation, preactivation * splat(0.5), splat(0.9189385332046727))
    if epilogue.clamp.data == NULL:
        return free_term
    cdef vec clamp = load_vector(get_row(&epilogue.clamp, row) + unit, remaining)
    if activation != SIGMOID and activation != TANH:  # a Gaussian state s has the energy s**2 / 2
        preactivation = fma(clamp, splat(-0.5), preactivation)
    return select_clamped(clamp, clamp * preactivation, free_term)


cdef inline void marginalize_rows(
    LogPartitionJob job, Activation activation, IndexRange rows
) noexcept nogil:
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    cdef Py_ssize_t row, unit, stop
    cdef const float* source
    cdef vec sums, tail
    for row in range(rows.start, rows.stop):
        source = get_row(&job.preactivations, row)
        job.log_partitions[row] = 0
        unit = 0
        while unit < unit_count:
            sums = splat(0)
            stop = min(unit + UNITS_PER_FLOAT32_SUM, unit_count)
            while unit + LANES <= stop:
                sums = sums + marginalize_units(&job.epilogue, activation, source, row, unit, LANES)
                unit += LANES
            if unit < stop:
                tail = marginalize_units(&job.epilogue, activation, source, row, unit, stop - unit)
                sums = sums + mask_tail(tail, stop - unit)
            job.log_partitions[row] += sum_lanes(sums)
            unit = stop


cdef inline bint run_log_partition_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const LogPartitionJob* job = <const LogPartitionJob*>job_pointer
    cdef IndexRange rows = partition_range(job.preactivations.row_count, thread)
    if job.epilogue.activation == SIGMOID:  # a constant specializes the most common case
        marginalize_rows(job[0], SIGMOID, rows)
    else:
        marginalize_rows(job[0], job.epilogue.activation, rows)
    return True
