"""Multinomial samples: the counts of each row's independent draws from its own distribution."""

from libc.stdint cimport uint64_t
from libc.string cimport memset

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport LANES, ceil_div
from sampling.rng cimport split_key


cdef struct MultinomialJob:
    MatrixView probabilities  # IN (row_count, unit_count)
    const Py_ssize_t* draw_counts  # IN (row_count,)
    MatrixView counts  # OUT (row_count, unit_count); may be `probabilities`
    uint64_t key


cdef inline Py_ssize_t search_cdf(const double* cdf, Py_ssize_t size, double value) noexcept nogil:
    """Return the first index at which `cdf` exceeds `value`, or else the last index."""
    cdef Py_ssize_t first = 0
    cdef Py_ssize_t half
    while size > 1:
        half = size // 2
        first += half * (cdf[first + half - 1] <= value)  # a branch would be mispredicted
        size -= half
    return first


cdef inline bint run_multinomial_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const MultinomialJob* job = <const MultinomialJob*>job_pointer
    cdef Py_ssize_t unit_count = job.probabilities.column_count
    cdef double* cdf = <double*>get_scratch(PRIVATE_SCRATCH, 2 * ceil_div(unit_count, LANES))
    if cdf == NULL:
        return False
    cdef IndexRange rows = partition_range(job.probabilities.row_count, thread)
    cdef Py_ssize_t row, unit, draw
    cdef double total, uniform
    cdef uint64_t row_key
    cdef float* counts
    for row in range(rows.start, rows.stop):
        total = 0
        for unit in range(unit_count):
            total += get_row(&job.probabilities, row)[unit]
            cdf[unit] = total
        counts = get_row(&job.counts, row)
        memset(counts, 0, unit_count * sizeof(float))
        row_key = split_key(job.key, row)
        for draw in range(job.draw_counts[row]):
            uniform = <double>(split_key(row_key, draw) >> 11) / 9007199254740992.0  # 2**53
            counts[search_cdf(cdf, unit_count, uniform * total)] += 1
    return True
