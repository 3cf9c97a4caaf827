"""The optimizer step for inputs in CSR format, which updates only the weights of nonzero inputs.

A row of weights that is updated once in `interval` steps on average takes that many steps at once:
its moments decay as much, and it moves as far as they would have carried it.
"""

from libc.math cimport powf

from runtime.layout cimport MAX_PANEL_WIDTH, MatrixView, PanelMatrix, get_first_output, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport LANES, fma, load_vector, prefetch_for_write, splat, vec
from training.optimizer_step cimport OptimizerArgs, resolve_optimizer, update_values


cdef struct SparseUpdateJob:
    Py_ssize_t entry_count
    # The nonzero inputs, sorted by column. Each is IN (entry_count,).
    const Py_ssize_t* rows
    const Py_ssize_t* columns
    const float* values
    MatrixView deltas  # IN (row_count, output_count)
    float scale
    const float* intervals  # IN (input_count,), each at least 1
    PanelMatrix weights  # INOUT (input_count, output_count)
    OptimizerArgs optimizer


# The equivalent of several steps, of which only the last has a gradient.
cdef struct MergedSteps:
    OptimizerArgs optimizer
    float first_decay  # of the moments, before `optimizer` applies one more step
    float second_decay


cdef inline MergedSteps merge_steps(OptimizerArgs optimizer, float step_count) noexcept nogil:
    cdef MergedSteps merged = MergedSteps(optimizer, 1, 1)
    cdef float learning_rate = optimizer.variables.learning_rate
    cdef float rate_factor = 1
    cdef float decay_factor = step_count
    cdef float shrinkage = min(learning_rate * optimizer.weight_decay, 1)
    if shrinkage * step_count > 0.01:  # compounding, which cannot overshoot zero
        decay_factor = (1 - powf(1 - shrinkage, step_count)) / shrinkage
    if optimizer.first_moment != NULL:
        merged.first_decay = powf(optimizer.momentum, step_count - 1)
        rate_factor = (1 - merged.first_decay * optimizer.momentum) / (1 - optimizer.momentum)
    if optimizer.second_moment != NULL:
        merged.second_decay = powf(optimizer.beta2, step_count - 1)
        decay_factor /= rate_factor  # AdamW's decay bypasses the moments
    merged.optimizer.variables.learning_rate *= rate_factor
    merged.optimizer.variables.l1_threshold *= step_count
    merged.optimizer.weight_decay *= decay_factor
    return merged


cdef inline void decay_moment(
    float* moment, Py_ssize_t offset, int width, float factor
) noexcept nogil:
    cdef int j
    if moment != NULL:
        for j in range(width):
            (<vec*>(moment + offset))[j] = (<vec*>(moment + offset))[j] * splat(factor)


cdef inline void prefetch_weight_row(
    const OptimizerArgs* optimizer, Py_ssize_t offset, int width
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        prefetch_for_write(optimizer.values + offset + j * LANES)
        if optimizer.first_moment != NULL:
            prefetch_for_write(optimizer.first_moment + offset + j * LANES)
        if optimizer.second_moment != NULL:
            prefetch_for_write(optimizer.second_moment + offset + j * LANES)


cdef inline void update_weight_row(
    const SparseUpdateJob* job, const OptimizerArgs* optimizer, IndexRange entries
) noexcept nogil:
    """Update the weights of the one input that all `entries` belong to."""
    cdef const PanelMatrix* weights = &job.weights
    cdef int width = weights.panel_width
    cdef Py_ssize_t column = job.columns[entries.start]
    cdef Py_ssize_t next_column = job.columns[min(entries.stop, job.entry_count - 1)]
    cdef MergedSteps merged = merge_steps(optimizer[0], job.intervals[column])
    cdef vec gradient[MAX_PANEL_WIDTH]
    cdef vec value
    cdef const float* deltas
    cdef Py_ssize_t panel, entry, offset, output
    cdef int j
    for panel in range(weights.panel_count):
        offset = (panel * weights.panel_stride + column * width) * LANES
        prefetch_weight_row(optimizer, offset + (next_column - column) * width * LANES, width)
        for j in range(width):
            gradient[j] = splat(0)
        for entry in range(entries.start, entries.stop):
            value = splat(job.scale * job.values[entry])
            deltas = get_row(&job.deltas, job.rows[entry])
            for j in range(width):
                output = get_first_output(weights, panel) + j * LANES
                gradient[j] = fma(
                    value, load_vector(deltas + output, weights.output_count - output), gradient[j]
                )
        decay_moment(optimizer.first_moment, offset, width, merged.first_decay)
        decay_moment(optimizer.second_moment, offset, width, merged.second_decay)
        update_values(&merged.optimizer, <float*>gradient, offset, width * LANES)


cdef inline bint run_sparse_update_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """Each thread updates the columns whose first entry is in its range."""
    cdef const SparseUpdateJob* job = <const SparseUpdateJob*>job_pointer
    cdef OptimizerArgs optimizer = resolve_optimizer(&job.optimizer)
    cdef IndexRange entries = partition_range(job.entry_count, thread)
    cdef Py_ssize_t start, stop
    for start in range(entries.start, entries.stop):
        if start and job.columns[start - 1] == job.columns[start]:
            continue
        stop = start + 1
        while stop < job.entry_count and job.columns[stop] == job.columns[start]:
            stop += 1
        update_weight_row(job, &optimizer, IndexRange(start, stop))
    return True
