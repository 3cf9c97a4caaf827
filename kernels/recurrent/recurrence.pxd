"""All steps of a recurrent layer in one launch, forward or backward.

The sequences are concatenated without padding. A thread takes a group of them through every step,
so threads never wait for each other, and a sequence's result does not depend on its batch.
"""

from libc.string cimport memcpy, memset

from matmul.matmul cimport MatmulJob, initialize_matmul_job, run_matmul_job
from recurrent.cells cimport StepRows, elman_backward, elman_forward, lstm_backward, lstm_forward
from runtime.layout cimport MatrixView, PanelMatrix, get_row
from runtime.parallel cimport Worker
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport CACHE_LINE_FLOATS, ceil_div, prefetch_for_read
from sampling.epilogue cimport Activation

cdef enum:
    MAX_SEQUENCES_PER_GROUP = 48  # their states and products stay in the cache beside the weights


cdef struct RecurrenceJob:
    const Py_ssize_t* starts  # IN (sequence_count,): the first row of each sequence
    const Py_ssize_t* lengths  # IN (sequence_count,), in descending order
    bint is_reversed  # whether each sequence is read from its last row
    bint is_lstm
    Activation activation  # of an Elman cell
    PanelMatrix weights  # IN (unit_count, gate_width), or the transpose in the backward pass
    MatrixView states  # INOUT (sequence_count, state_width)
    MatrixView products  # scratch (sequence_count, gate_width)
    MatrixView outputs  # OUT (step_count, unit_count); IN the backward pass, their deltas
    MatrixView factors  # (step_count, factor_width); see `StepRows`
    # Only in the forward pass:
    MatrixView projections  # IN (projection_count, gate_width)
    const Py_ssize_t* projection_indices  # IN (step_count,); NULL gives each step its own row
    MatrixView previous_outputs  # OUT (step_count, unit_count), optional


# The sequences first, first + stride, and so on. Those that have a given step are a prefix.
cdef struct SequenceGroup:
    Py_ssize_t first
    Py_ssize_t stride


cdef inline Py_ssize_t count_groups(const RecurrenceJob* job, ThreadSlot thread) noexcept nogil:
    cdef Py_ssize_t sequence_count = job.states.row_count
    cdef Py_ssize_t per_thread = ceil_div(sequence_count, thread.count * MAX_SEQUENCES_PER_GROUP)
    return min(per_thread * thread.count, sequence_count)


cdef inline Py_ssize_t count_active(
    const RecurrenceJob* job, SequenceGroup group, Py_ssize_t time
) noexcept nogil:
    cdef Py_ssize_t sequence = group.first
    while sequence < job.states.row_count and job.lengths[sequence] > time:
        sequence += group.stride
    return (sequence - group.first) // group.stride


cdef inline Py_ssize_t get_step(
    const RecurrenceJob* job, Py_ssize_t sequence, Py_ssize_t time
) noexcept nogil:
    return job.starts[sequence] + (job.lengths[sequence] - 1 - time if job.is_reversed else time)


cdef inline StepRows get_step_rows(
    const RecurrenceJob* job, Py_ssize_t sequence, Py_ssize_t step
) noexcept nogil:
    cdef Py_ssize_t index = step if job.projection_indices == NULL else job.projection_indices[step]
    return StepRows(
        projection=get_row(&job.projections, index),
        product=get_row(&job.products, sequence),
        state=get_row(&job.states, sequence),
        output=get_row(&job.outputs, step),
        factors=get_row(&job.factors, step),  # an omitted array has a stride of 0, and stays NULL
    )


cdef inline void prefetch_row(const float* row, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t line
    for line in range(ceil_div(length, CACHE_LINE_FLOATS)):
        prefetch_for_read(row + line * CACHE_LINE_FLOATS)


cdef inline bint multiply_group(
    const RecurrenceJob* job, SequenceGroup group, Py_ssize_t row_count, MatrixView x,
    MatrixView out,
) noexcept nogil:
    """Compute out = x @ weights, on the first `row_count` sequences of `group`."""
    cdef volatile Worker worker = run_matmul_job  # volatile prevents a second, inlined copy
    cdef MatmulJob matmul
    memset(&matmul.epilogue, 0, sizeof(matmul.epilogue))
    matmul.epilogue.mean = MatrixView(
        get_row(&out, group.first), row_count, job.weights.output_count,
        out.row_stride * group.stride,
    )
    x = MatrixView(
        get_row(&x, group.first), row_count, job.weights.input_count, x.row_stride * group.stride
    )
    initialize_matmul_job(&matmul, x, job.weights)
    return worker(&matmul, ThreadSlot(0, 1))


cdef inline bint run_group_forward(const RecurrenceJob* job, SequenceGroup group) noexcept nogil:
    cdef Py_ssize_t unit_count = job.outputs.column_count
    cdef Py_ssize_t time, active_count, index, sequence, step
    cdef StepRows rows
    for time in range(job.lengths[group.first]):
        active_count = count_active(job, group, time)
        if not multiply_group(job, group, active_count, job.states, job.products):
            return False
        for index in range(active_count):
            sequence = group.first + index * group.stride
            step = get_step(job, sequence, time)
            if index + 1 < active_count:  # projections are gathered from anywhere in memory
                rows = get_step_rows(job, sequence, get_step(job, sequence + group.stride, time))
                prefetch_row(rows.projection, job.projections.column_count)
            rows = get_step_rows(job, sequence, step)
            if job.previous_outputs.data != NULL:
                memcpy(get_row(&job.previous_outputs, step), rows.state, unit_count * sizeof(float))
            if job.is_lstm:
                lstm_forward(rows, unit_count)
            else:
                elman_forward(rows, job.activation, unit_count)
    return True


cdef inline bint run_group_backward(const RecurrenceJob* job, SequenceGroup group) noexcept nogil:
    cdef Py_ssize_t unit_count = job.outputs.column_count
    cdef Py_ssize_t time, active_count, index, sequence
    cdef StepRows rows
    for time in range(job.lengths[group.first] - 1, -1, -1):
        active_count = count_active(job, group, time)
        for index in range(active_count):
            sequence = group.first + index * group.stride
            if index + 1 < active_count:
                rows = get_step_rows(job, sequence, get_step(job, sequence + group.stride, time))
                prefetch_row(rows.factors, job.factors.column_count)
            rows = get_step_rows(job, sequence, get_step(job, sequence, time))
            if job.is_lstm:
                lstm_backward(rows, unit_count)
            else:
                elman_backward(rows, unit_count)
        if not multiply_group(job, group, active_count, job.products, job.states):
            return False
    return True


cdef inline bint run_recurrence_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """The pass is the backward one if there are no projections."""
    cdef const RecurrenceJob* job = <const RecurrenceJob*>job_pointer
    cdef Py_ssize_t group_count = count_groups(job, thread)
    cdef IndexRange groups = partition_range(group_count, thread)
    cdef Py_ssize_t index
    cdef bint has_succeeded
    for index in range(groups.start, groups.stop):
        if job.projections.data != NULL:
            has_succeeded = run_group_forward(job, SequenceGroup(index, group_count))
        else:
            has_succeeded = run_group_backward(job, SequenceGroup(index, group_count))
        if not has_succeeded:
            return False
    return True
