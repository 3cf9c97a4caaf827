"""The split-K form of the weight update, for a batch that is larger than its gradient.

Each group of rows is reduced on the core that produced those rows, so only partial gradients move
between caches. The grouping depends only on the shape, and the groups are added in order, so the
result does not depend on the thread count.
"""

from libc.string cimport memset

from runtime.parallel cimport Worker
from runtime.partition cimport IndexRange, ThreadSlot, partition_range, split_range
from runtime.simd cimport LANES, ceil_div, vec
from training.optimizer_step cimport create_accumulator, update_vector_range
from training.weight_update cimport UpdateJob

cdef enum:
    MIN_ROWS_PER_GROUP = 128
    MAX_ROW_GROUPS = 64


cdef struct SplitKJob:
    UpdateJob update
    Worker worker  # the one that would run `update` unsplit
    Py_ssize_t group_count
    Py_ssize_t value_count  # of the parameter, including its padding
    vec* partial_gradients  # scratch (group_count, ceil(value_count / LANES))
    bint is_zeroed  # before the launch, which allows several threads to share a group


cdef inline Py_ssize_t count_row_groups(
    Py_ssize_t row_count, Py_ssize_t max_dimension
) noexcept nogil:
    """Return a power of 2 that leaves each group at least `max_dimension` rows, or else 1."""
    cdef Py_ssize_t min_rows = max(max_dimension, MIN_ROWS_PER_GROUP)
    cdef Py_ssize_t group_count = 1
    while group_count < MAX_ROW_GROUPS and row_count >= 2 * group_count * min_rows:
        group_count *= 2
    return group_count


cdef inline bint compute_partial_gradients(
    const void* job_pointer, ThreadSlot thread
) noexcept nogil:
    """The first stage, which writes `partial_gradients`."""
    cdef const SplitKJob* job = <const SplitKJob*>job_pointer
    cdef int threads_per_group = max(1, thread.count // job.group_count) if job.is_zeroed else 1
    cdef ThreadSlot group_thread = ThreadSlot(thread.index % threads_per_group, threads_per_group)
    cdef IndexRange groups = split_range(
        job.group_count, thread.index // threads_per_group, thread.count // threads_per_group
    )
    cdef Py_ssize_t vector_count = ceil_div(job.value_count, LANES)
    cdef UpdateJob group_job = job.update
    group_job.optimizer = create_accumulator(1)
    cdef Py_ssize_t group
    cdef IndexRange terms
    for group in range(groups.start, min(groups.stop, job.group_count)):
        terms = split_range(job.update.term_count, group, job.group_count)
        group_job.terms = job.update.terms + terms.start
        group_job.term_count = terms.stop - terms.start
        group_job.weights.data = job.partial_gradients + group * vector_count
        group_job.optimizer.values = <float*>group_job.weights.data
        if not job.is_zeroed:
            memset(group_job.weights.data, 0, vector_count * sizeof(vec))
        if not job.worker(&group_job, group_thread):
            return False
    return True


cdef inline bint apply_partial_gradients(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """The second stage, which adds the other groups to group 0 and takes the optimizer step."""
    cdef const SplitKJob* job = <const SplitKJob*>job_pointer
    cdef Py_ssize_t vector_count = ceil_div(job.value_count, LANES)
    cdef IndexRange vectors = partition_range(vector_count, thread)
    cdef vec* gradients = job.partial_gradients
    cdef Py_ssize_t group, k
    for group in range(1, job.group_count):
        for k in range(vectors.start, vectors.stop):
            gradients[k] = gradients[k] + gradients[group * vector_count + k]
    update_vector_range(&job.update.optimizer, <float*>gradients, vectors, job.value_count)
    return True
