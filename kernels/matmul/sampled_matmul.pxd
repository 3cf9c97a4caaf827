"""Selected entries of left @ right.T: a sampled dense-dense matrix multiplication."""

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport LANES, ceil_div, fma, load_vector, splat, sum_lanes, vec


cdef struct SampledMatmulJob:
    MatrixView left  # IN (row_count, inner_count)
    MatrixView right  # IN (column_count, inner_count)
    const Py_ssize_t* row_indices  # IN (entry_count,)
    const Py_ssize_t* column_indices  # IN (entry_count,)
    Py_ssize_t entry_count
    float* products  # OUT (entry_count,)


cdef inline bint run_sampled_matmul_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const SampledMatmulJob* job = <const SampledMatmulJob*>job_pointer
    cdef IndexRange entries = partition_range(job.entry_count, thread)
    cdef Py_ssize_t entry, k, remaining
    cdef const float* left
    cdef const float* right
    cdef vec sums
    for entry in range(entries.start, entries.stop):
        left = get_row(&job.left, job.row_indices[entry])
        right = get_row(&job.right, job.column_indices[entry])
        sums = splat(0)
        for k in range(ceil_div(job.left.column_count, LANES)):
            remaining = job.left.column_count - k * LANES
            sums = fma(
                load_vector(left + k * LANES, remaining),
                load_vector(right + k * LANES, remaining),
                sums,
            )
        job.products[entry] = sum_lanes(sums)
    return True
