"""Affine maps and moments of each channel, of which batch normalization and merges consist.

The matrices have one row per pixel, and one column per channel.
"""

from libc.string cimport memset

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range, split_range
from runtime.simd cimport LANES, ceil_div, fma, load_vector, select_less, splat, store_vector, vec
from runtime.vector_math cimport exp_nonpositive, relu, vector_min

cdef enum ChannelActivation:
    NO_ACTIVATION, RELU_ACTIVATION, ELU_ACTIVATION

cdef enum:
    ROWS_PER_SUM = 8  # that are added in registers


# The pre-activations are x * coefficients[0] + coefficients[1].
cdef struct ChannelJob:
    MatrixView x  # IN
    MatrixView y  # optional; see the workers
    MatrixView coefficients  # IN (3, channel_count)
    MatrixView out  # OUT
    ChannelActivation activation


cdef inline tuple get_channel_activation_names():
    """Return the Python names, in the order of `ChannelActivation`."""
    return "identity", "relu", "elu"


cdef inline vec load_coefficient(
    const ChannelJob* job, int index, Py_ssize_t channel, Py_ssize_t remaining
) noexcept nogil:
    return load_vector(get_row(&job.coefficients, index) + channel, remaining)


cdef inline void combine_vectors(
    const ChannelJob* job, IndexRange rows, Py_ssize_t channel, Py_ssize_t remaining
) noexcept nogil:
    cdef vec factor = load_coefficient(job, 0, channel, remaining)
    cdef vec offset = load_coefficient(job, 1, channel, remaining)
    cdef vec y_factor = load_coefficient(job, 2, channel, remaining)
    cdef vec value
    cdef Py_ssize_t row
    for row in range(rows.start, rows.stop):
        value = fma(load_vector(get_row(&job.x, row) + channel, remaining), factor, offset)
        if job.y.data != NULL:
            value = fma(load_vector(get_row(&job.y, row) + channel, remaining), y_factor, value)
        if job.activation == RELU_ACTIVATION:
            value = relu(value)
        elif job.activation == ELU_ACTIVATION:
            value = relu(value) + (exp_nonpositive(vector_min(value, splat(0))) - splat(1))
        store_vector(get_row(&job.out, row) + channel, value, remaining)


cdef inline void add_vector_moments(
    const ChannelJob* job, IndexRange rows, Py_ssize_t channel, Py_ssize_t remaining, float* sums
) noexcept nogil:
    cdef vec factor = load_coefficient(job, 0, channel, remaining)
    cdef vec offset = load_coefficient(job, 1, channel, remaining)
    cdef vec pivot = load_coefficient(job, 2, channel, remaining)
    cdef vec first_sum = splat(0)
    cdef vec second_sum = splat(0)
    cdef vec x, term
    cdef Py_ssize_t row
    for row in range(rows.start, rows.stop):
        x = load_vector(get_row(&job.x, row) + channel, remaining)
        term = x - pivot
        if job.y.data != NULL:
            term = load_vector(get_row(&job.y, row) + channel, remaining)
            if job.activation == RELU_ACTIVATION:
                term = select_less(splat(0), fma(x, factor, offset), term, splat(0))
            elif job.activation == ELU_ACTIVATION:
                term = term * exp_nonpositive(vector_min(fma(x, factor, offset), splat(0)))
            store_vector(get_row(&job.y, row) + channel, term, remaining)
        first_sum = first_sum + term
        second_sum = fma(term, x - pivot, second_sum)
    sums += channel
    store_vector(sums, load_vector(sums, remaining) + first_sum, remaining)
    sums += job.x.column_count
    store_vector(sums, load_vector(sums, remaining) + second_sum, remaining)


cdef inline void process_channels(ChannelJob job, IndexRange rows, float* sums) noexcept nogil:
    """Apply `add_vector_moments` to `rows` or, if `sums` is NULL, `combine_vectors`."""
    cdef Py_ssize_t tail_start = job.x.column_count // LANES * LANES
    cdef Py_ssize_t tail_length = job.x.column_count - tail_start
    cdef Py_ssize_t k
    cdef IndexRange block
    while rows.start < rows.stop:
        block = IndexRange(rows.start, min(rows.start + ROWS_PER_SUM, rows.stop))
        for k in range(tail_start // LANES):
            if sums == NULL:
                combine_vectors(&job, block, k * LANES, LANES)
            else:
                add_vector_moments(&job, block, k * LANES, LANES, sums)
        if tail_length and sums == NULL:
            combine_vectors(&job, block, tail_start, tail_length)
        elif tail_length:
            add_vector_moments(&job, block, tail_start, tail_length, sums)
        rows.start = block.stop


cdef inline bint run_combination_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """Compute out = activation(pre-activations + y * coefficients[2])."""
    cdef const ChannelJob* job = <const ChannelJob*>job_pointer
    process_channels(job[0], partition_range(job.x.row_count, thread), NULL)
    return True


cdef inline bint run_moments_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """Write the sums of t and of t * (x - coefficients[2]) over one group of rows to each of `out`.

    t is x - coefficients[2] or, given `y`, those deltas, which are multiplied in place by the
    derivative of the activation.
    """
    cdef const ChannelJob* job = <const ChannelJob*>job_pointer
    cdef IndexRange groups = partition_range(job.out.row_count, thread)
    cdef Py_ssize_t group
    cdef float* sums
    for group in range(groups.start, groups.stop):
        sums = get_row(&job.out, group)
        memset(sums, 0, job.out.column_count * sizeof(float))
        process_channels(job[0], split_range(job.x.row_count, group, job.out.row_count), sums)
    return True
