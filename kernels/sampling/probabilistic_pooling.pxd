"""Probabilistic max-pooling: at most one unit per pool and filter is on.

A row is flattened from (pool_count, pool_size, filter_count), so each lane is one filter.
"""

from libc.stdint cimport uint64_t

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport (
    LANES, ceil_div, load_vector, mask_tail, select_less, splat, sum_lanes, vec,
)
from runtime.vector_math cimport exp_nonpositive, vector_log, vector_max
from sampling.epilogue cimport EpilogueArgs, derive_row_key, load_preactivation, store_clamped
from sampling.rng cimport draw_uniform


cdef struct PoolingJob:
    MatrixView preactivations  # IN (row_count, pool_count * pool_size * filter_count)
    EpilogueArgs epilogue  # its activation and noise are ignored
    Py_ssize_t pool_size
    Py_ssize_t filter_count
    double* log_partitions  # OUT (row_count,), optional


cdef inline vec load_pool_logits(
    vec* logits, const PoolingJob* job, const EpilogueArgs* epilogue, Py_ssize_t row,
    Py_ssize_t first_unit, Py_ssize_t remaining,
) noexcept nogil:
    """Fill `logits`, of shape (pool_size,), and return the logit of the all-off state."""
    cdef vec off_logit = splat(0)
    cdef vec clamp
    cdef Py_ssize_t k, unit
    for k in range(job.pool_size):
        unit = first_unit + k * job.filter_count
        logits[k] = load_preactivation(
            epilogue, get_row(&job.preactivations, row) + unit, row, unit, remaining
        )
        if epilogue.clamp.data != NULL:  # states that contradict the clamp get probability 0
            clamp = load_vector(get_row(&epilogue.clamp, row) + unit, remaining)
            logits[k] = select_less(clamp, splat(0.5), splat(-1e30), logits[k])
            off_logit = select_less(splat(0.5), clamp, splat(-1e30), off_logit)
    return off_logit


cdef inline double sample_pooled_row(
    vec* weights, const PoolingJob* job, Py_ssize_t row
) noexcept nogil:
    """Write the outputs of `row`, and return its log partition function if that is requested.

    `weights` is scratch of shape (pool_size,), for the logits and then their exponentials.
    """
    cdef EpilogueArgs epilogue = job.epilogue
    cdef Py_ssize_t pool_size = job.pool_size
    cdef Py_ssize_t filter_count = job.filter_count
    cdef uint64_t row_key = derive_row_key(&epilogue, row, 0)
    cdef double log_partition = 0
    cdef Py_ssize_t pool, j, k, first_unit, unit, remaining
    cdef vec off_logit, maximum, total, reciprocal, mean, threshold, cdf, mask, previous_mask
    for pool in range(job.preactivations.column_count // (pool_size * filter_count)):
        for j in range(ceil_div(filter_count, LANES)):
            first_unit = pool * pool_size * filter_count + j * LANES
            remaining = filter_count - j * LANES
            off_logit = load_pool_logits(weights, job, &epilogue, row, first_unit, remaining)
            maximum = off_logit
            for k in range(pool_size):
                maximum = vector_max(maximum, weights[k])
            total = exp_nonpositive(off_logit - maximum)
            for k in range(pool_size):
                weights[k] = exp_nonpositive(weights[k] - maximum)
                total = total + weights[k]

            if job.log_partitions != NULL:
                log_partition += sum_lanes(mask_tail(maximum + vector_log(total), remaining))
            if epilogue.mean.data != NULL:
                reciprocal = splat(1) / total
                for k in range(pool_size):
                    unit = first_unit + k * filter_count
                    mean = weights[k] * reciprocal
                    store_clamped(&epilogue, &epilogue.mean, mean, row, unit, remaining)
            if epilogue.sample.data != NULL:
                # Invert the unnormalized CDF. The all-off state takes the remainder.
                threshold = draw_uniform(row_key, first_unit) * total
                cdf = splat(0)
                previous_mask = splat(0)
                for k in range(pool_size):
                    unit = first_unit + k * filter_count
                    cdf = cdf + weights[k]
                    mask = select_less(threshold, cdf, splat(1), splat(0))
                    store_clamped(
                        &epilogue, &epilogue.sample, mask - previous_mask, row, unit, remaining
                    )
                    previous_mask = mask
    return log_partition


cdef inline bint run_pooling_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const PoolingJob* job = <const PoolingJob*>job_pointer
    cdef vec* weights = get_scratch(PRIVATE_SCRATCH, job.pool_size)
    if weights == NULL:
        return False
    cdef IndexRange rows = partition_range(job.preactivations.row_count, thread)
    cdef Py_ssize_t row
    cdef double log_partition
    for row in range(rows.start, rows.stop):
        log_partition = sample_pooled_row(weights, job, row)
        if job.log_partitions != NULL:
            job.log_partitions[row] = log_partition
    return True
