"""The second stage of a filter gradient, which adds the partial sums of groups of positions."""

from runtime.layout cimport PanelMatrix, count_vectors
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport vec

cdef enum:
    MAX_GRADIENT_GROUPS = 16


# The first member of a job, so that `reduce_filter_gradients` can take that job.
cdef struct PartialGradients:
    PanelMatrix out  # INOUT (filter_count, patch_size)
    vec* data  # scratch (group_count, count_vectors(out))
    Py_ssize_t group_count  # depends only on the shapes
    float scale


cdef inline PanelMatrix get_partial_gradient(
    const PartialGradients* gradients, Py_ssize_t group
) noexcept nogil:
    cdef PanelMatrix gradient = gradients.out
    gradient.data = gradients.data + group * count_vectors(&gradient)
    return gradient


cdef inline bint reduce_filter_gradients(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """Adding the groups in order makes the result independent of the thread count."""
    cdef const PartialGradients* job = <const PartialGradients*>job_pointer
    cdef Py_ssize_t vector_count = count_vectors(&job.out)
    cdef IndexRange vectors = partition_range(vector_count, thread)
    cdef vec* out = job.out.data
    cdef Py_ssize_t group, k
    for group in range(job.group_count):
        for k in range(vectors.start, vectors.stop):
            out[k] = out[k] + job.data[group * vector_count + k] * job.scale
    return True
