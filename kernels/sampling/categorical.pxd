"""Categorical units: exactly one unit of each group is on.

Groups are short and differ in size, so the kernel vectorizes over rows instead of units.
"""

from runtime.layout cimport MatrixView
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport LANES, ceil_div, get_lane, select_less, splat, vec
from runtime.vector_math cimport exp_nonpositive, vector_log, vector_max
from sampling.epilogue cimport EpilogueArgs
from sampling.lane_transpose cimport (
    draw_transposed_uniforms, get_row_block, load_transposed, load_transposed_preactivations,
    store_transposed,
)


cdef struct CategoricalJob:
    MatrixView preactivations  # IN (row_count, unit_count)
    EpilogueArgs epilogue  # its activation and noise are ignored
    const Py_ssize_t* group_ends  # IN (group_count,)
    Py_ssize_t group_count
    double* log_partitions  # OUT (row_count,), optional


cdef inline vec apply_softmax(vec* logits, Py_ssize_t category_count) noexcept nogil:
    """Overwrite one group's `logits` with probabilities, and return their log-sum-exp."""
    cdef vec maximum = logits[0]
    cdef vec total = splat(0)
    cdef Py_ssize_t category
    for category in range(1, category_count):
        maximum = vector_max(maximum, logits[category])
    for category in range(category_count):
        logits[category] = exp_nonpositive(logits[category] - maximum)
        total = total + logits[category]
    cdef vec reciprocal = splat(1) / total
    for category in range(category_count):
        logits[category] = logits[category] * reciprocal
    return maximum + vector_log(total)


cdef inline void sample_one_hot(
    vec* probabilities, Py_ssize_t category_count, vec uniform
) noexcept nogil:
    """Overwrite one group's `probabilities` with a one-hot sample, by inverting the CDF."""
    cdef vec cdf = splat(0)
    cdef vec previous_mask = splat(0)
    cdef vec mask
    cdef vec total = splat(0)
    cdef Py_ssize_t category
    for category in range(category_count):
        total = total + probabilities[category]
    uniform = uniform * total  # or rounding error could select a last category of probability 0
    for category in range(category_count - 1):
        cdf = cdf + probabilities[category]
        mask = select_less(uniform, cdf, splat(1), splat(0))  # 1 from the sampled category on
        probabilities[category] = mask - previous_mask
        previous_mask = mask
    probabilities[category_count - 1] = splat(1) - previous_mask


cdef inline void sample_categorical_block(
    vec* values, vec* buffer, const CategoricalJob* job, IndexRange rows
) noexcept nogil:
    """Process one row block. `values` and `buffer` are scratch, with one vector per unit."""
    cdef Py_ssize_t group_start = 0
    cdef Py_ssize_t group, row, unit
    cdef vec log_partition
    cdef double previous_sum
    load_transposed_preactivations(values, job.epilogue, job.preactivations, rows)
    if job.epilogue.clamp.data != NULL:  # a unit clamped to 0 gets probability 0
        load_transposed(buffer, job.epilogue.clamp, rows)
        for unit in range(job.preactivations.column_count):
            values[unit] = select_less(buffer[unit], splat(1e-30), splat(-1e30), values[unit])

    for group in range(job.group_count):
        log_partition = apply_softmax(values + group_start, job.group_ends[group] - group_start)
        group_start = job.group_ends[group]
        if job.log_partitions != NULL:
            for row in range(rows.start, rows.stop):
                previous_sum = job.log_partitions[row] if group else 0
                job.log_partitions[row] = previous_sum + get_lane(&log_partition, row % LANES)
    if job.epilogue.mean.data != NULL:
        store_transposed(values, job.epilogue, job.epilogue.mean, rows)

    if job.epilogue.sample.data != NULL:
        draw_transposed_uniforms(buffer, &job.epilogue, job.group_count, rows)
        group_start = 0
        for group in range(job.group_count):
            sample_one_hot(values + group_start, job.group_ends[group] - group_start, buffer[group])
            group_start = job.group_ends[group]
        store_transposed(values, job.epilogue, job.epilogue.sample, rows)


cdef inline bint run_categorical_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const CategoricalJob* job = <const CategoricalJob*>job_pointer
    cdef Py_ssize_t row_count = job.preactivations.row_count
    cdef Py_ssize_t buffer_size = job.preactivations.column_count + LANES
    cdef vec* values = get_scratch(PRIVATE_SCRATCH, 2 * buffer_size)
    if values == NULL:
        return False
    cdef IndexRange blocks = partition_range(ceil_div(row_count, LANES), thread)
    cdef Py_ssize_t block
    for block in range(blocks.start, blocks.stop):
        sample_categorical_block(values, values + buffer_size, job, get_row_block(block, row_count))
    return True
