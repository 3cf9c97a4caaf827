"""Loss functions of the last layer's pre-activations, each fused with its gradient."""

from libc.math cimport INFINITY, logf

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport (
    LANES, ceil_div, get_lane, load_vector, mask_tail, splat, store_vector, sum_lanes, vec,
)
from runtime.vector_math cimport exp_nonpositive, softplus, vector_max
from sampling.epilogue cimport Activation, apply_activation, compute_derivative


cdef struct ReconstructionLossJob:
    MatrixView preactivations  # IN (row_count, unit_count)
    MatrixView targets  # IN (row_count, unit_count)
    MatrixView deltas  # OUT (row_count, unit_count)
    float* losses  # OUT (row_count,), optional
    Activation activation
    bint is_squared_error  # otherwise the cross-entropy of a sigmoid


cdef struct SoftmaxLossJob:
    MatrixView logits  # IN (row_count, class_count)
    const Py_ssize_t* labels  # IN (row_count,), optional
    MatrixView deltas  # OUT (row_count, class_count): probabilities minus one-hot labels
    float* losses  # OUT (row_count,), optional


cdef inline bint run_reconstruction_loss_job(
    const void* job_pointer, ThreadSlot thread
) noexcept nogil:
    cdef const ReconstructionLossJob* job = <const ReconstructionLossJob*>job_pointer
    cdef IndexRange rows = partition_range(job.preactivations.row_count, thread)
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    cdef Py_ssize_t row, k, remaining
    cdef vec preactivation, target, mean, delta, loss
    for row in range(rows.start, rows.stop):
        loss = splat(0)
        for k in range(ceil_div(unit_count, LANES)):
            remaining = unit_count - k * LANES
            preactivation = load_vector(get_row(&job.preactivations, row) + k * LANES, remaining)
            target = load_vector(get_row(&job.targets, row) + k * LANES, remaining)
            mean = apply_activation(job.activation, preactivation)
            delta = mean - target
            if job.is_squared_error:
                loss = loss + mask_tail(delta * delta, remaining)
                delta = splat(2) * delta * compute_derivative(job.activation, mean)
            elif job.losses != NULL:
                loss = loss + mask_tail(softplus(preactivation) - preactivation * target, remaining)
            store_vector(get_row(&job.deltas, row) + k * LANES, delta, remaining)
        if job.losses != NULL:
            job.losses[row] = sum_lanes(loss)
    return True


cdef inline float find_maximum(const float* values, Py_ssize_t length) noexcept nogil:
    cdef vec lane_maxima = splat(-INFINITY)
    cdef float maximum = -INFINITY
    cdef Py_ssize_t k
    for k in range(length // LANES):
        lane_maxima = vector_max(lane_maxima, load_vector(values + k * LANES, LANES))
    for k in range(LANES if length >= LANES else 0):
        maximum = max(maximum, get_lane(&lane_maxima, k))
    for k in range(length // LANES * LANES, length):
        maximum = max(maximum, values[k])
    return maximum


cdef inline bint run_softmax_loss_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const SoftmaxLossJob* job = <const SoftmaxLossJob*>job_pointer
    cdef IndexRange rows = partition_range(job.logits.row_count, thread)
    cdef Py_ssize_t class_count = job.logits.column_count
    cdef Py_ssize_t row, k, remaining
    cdef float maximum, total, label_logit
    cdef const float* logits
    cdef float* deltas
    cdef vec shifted, exponentials, lane_totals
    for row in range(rows.start, rows.stop):
        logits = get_row(&job.logits, row)
        deltas = get_row(&job.deltas, row)
        # Read first, because `deltas` may be the same array as `logits`.
        label_logit = logits[job.labels[row]] if job.labels != NULL else 0
        maximum = find_maximum(logits, class_count)
        lane_totals = splat(0)
        for k in range(ceil_div(class_count, LANES)):
            remaining = class_count - k * LANES
            shifted = load_vector(logits + k * LANES, remaining) - splat(maximum)
            exponentials = mask_tail(exp_nonpositive(shifted), remaining)
            lane_totals = lane_totals + exponentials
            store_vector(deltas + k * LANES, exponentials, remaining)
        total = sum_lanes(lane_totals)
        for k in range(class_count):
            deltas[k] /= total
        if job.labels != NULL:
            deltas[job.labels[row]] -= 1
        if job.losses != NULL:
            job.losses[row] = maximum - label_logit + logf(total)
    return True
