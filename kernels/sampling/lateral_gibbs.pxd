"""A sequential Gibbs scan over binary units with lateral connections, vectorized over rows."""

from runtime.layout cimport MatrixView, PanelMatrix, get_panel
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport LANES, ceil_div, fma, load_vector, select_clamped, select_less, splat, vec
from sampling.epilogue cimport TANH, EpilogueArgs, apply_activation
from sampling.lane_transpose cimport (
    draw_transposed_uniforms, get_row_block, load_transposed, load_transposed_preactivations,
    store_transposed,
)


cdef struct LateralGibbsJob:
    MatrixView preactivations  # IN (row_count, unit_count): the input from other layers
    MatrixView states  # IN (row_count, unit_count): the states before the scan
    PanelMatrix weights  # IN (unit_count, unit_count): symmetric, with a zero diagonal
    EpilogueArgs epilogue


# One transposed row block. Each buffer has one vector per unit.
cdef struct ScanBuffers:
    vec* preactivations  # overwritten with the means
    vec* states
    vec* clamp
    vec* uniforms
    vec beta


cdef inline void scan_unit_block(
    ScanBuffers buffers, const LateralGibbsJob* job, Py_ssize_t block
) noexcept nogil:
    """Update LANES units with one pass over the states, then correct for each one's change."""
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    cdef Py_ssize_t width = job.weights.panel_width
    cdef Py_ssize_t stride = width * LANES
    cdef Py_ssize_t first_unit = block * LANES
    cdef const float* weights = <float*>(get_panel(&job.weights, block // width) + block % width)
    cdef Py_ssize_t unit
    cdef int i, j

    cdef vec sums[LANES]
    for j in range(LANES):
        sums[j] = splat(0)
    for unit in range(unit_count):
        for j in range(LANES):
            sums[j] = fma(splat(weights[unit * stride + j]), buffers.states[unit], sums[j])

    # A copy, because indexing `sums` by a variable would keep it out of the registers above.
    cdef vec lateral_inputs[LANES]
    for j in range(LANES):
        lateral_inputs[j] = sums[j]

    cdef float off_state = -1 if job.epilogue.activation == TANH else 0
    cdef vec preactivation, mean, state, threshold, change
    for i in range(min(LANES, unit_count - first_unit)):
        unit = first_unit + i
        preactivation = fma(lateral_inputs[i], buffers.beta, buffers.preactivations[unit])
        mean = apply_activation(job.epilogue.activation, preactivation)
        state = mean
        if job.epilogue.sample.data != NULL:
            threshold = fma(buffers.uniforms[unit], splat(1 - off_state), splat(off_state))
            state = select_less(threshold, mean, splat(1), splat(off_state))
        if job.epilogue.clamp.data != NULL:
            state = select_clamped(buffers.clamp[unit], buffers.clamp[unit], state)
        change = state - buffers.states[unit]
        for j in range(LANES):
            lateral_inputs[j] = fma(splat(weights[unit * stride + j]), change, lateral_inputs[j])
        buffers.preactivations[unit] = mean
        buffers.states[unit] = state


cdef inline void scan_row_block(
    ScanBuffers buffers, const LateralGibbsJob* job, IndexRange rows
) noexcept nogil:
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    cdef Py_ssize_t unit, block
    cdef vec clamp
    load_transposed_preactivations(buffers.preactivations, job.epilogue, job.preactivations, rows)
    load_transposed(buffers.states, job.states, rows)
    if job.epilogue.betas != NULL:
        buffers.beta = load_vector(job.epilogue.betas + rows.start, rows.stop - rows.start)
    if job.epilogue.sample.data != NULL:
        draw_transposed_uniforms(buffers.uniforms, &job.epilogue, unit_count, rows)
    if job.epilogue.clamp.data != NULL:
        load_transposed(buffers.clamp, job.epilogue.clamp, rows)
        for unit in range(unit_count):
            clamp = buffers.clamp[unit]
            buffers.states[unit] = select_clamped(clamp, clamp, buffers.states[unit])

    for block in range(ceil_div(unit_count, LANES)):
        scan_unit_block(buffers, job, block)

    if job.epilogue.mean.data != NULL:
        store_transposed(buffers.preactivations, job.epilogue, job.epilogue.mean, rows)
    if job.epilogue.sample.data != NULL:
        store_transposed(buffers.states, job.epilogue, job.epilogue.sample, rows)


cdef inline bint run_lateral_gibbs_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const LateralGibbsJob* job = <const LateralGibbsJob*>job_pointer
    cdef Py_ssize_t row_count = job.preactivations.row_count
    cdef Py_ssize_t buffer_size = job.preactivations.column_count + LANES
    cdef vec* scratch = get_scratch(PRIVATE_SCRATCH, 4 * buffer_size)
    if scratch == NULL:
        return False
    cdef ScanBuffers buffers = ScanBuffers(
        preactivations=scratch,
        states=scratch + buffer_size,
        clamp=scratch + 2 * buffer_size,
        uniforms=scratch + 3 * buffer_size,
        beta=splat(1),
    )
    cdef IndexRange blocks = partition_range(ceil_div(row_count, LANES), thread)
    cdef Py_ssize_t block
    for block in range(blocks.start, blocks.stop):
        scan_row_block(buffers, job, get_row_block(block, row_count))
    return True
