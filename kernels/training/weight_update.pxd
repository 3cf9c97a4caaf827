"""The gradient inputs.T @ deltas, fused with the optimizer step so that it is never stored."""

from libc.string cimport memset

from matmul.microkernel cimport accumulate_product
from matmul.operands cimport PanelSource, PrefetchRange, plan_prefetch
from matmul.row_packing cimport (
    INPUTS_PER_BLOCK, ROWS_PER_CHUNK, RowChunk, count_chunk_vectors, get_lookup_threshold,
    prepare_chunk, selects_16_bits,
)
from matmul.two_valued_rows cimport INPUTS_PER_TABLE
from runtime.layout cimport (
    MAX_PANEL_WIDTH, MatrixView, PanelMatrix, compute_odd_stride, get_first_output, get_panel,
)
from runtime.partition cimport (
    IndexRange, ThreadSlot, WorkPartition, partition_matmul, partition_range,
)
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport (
    LANES, ceil_div, fma, load_vector, prefetch_for_read, splat, transpose_square, vec,
)
from training.optimizer_step cimport (
    OptimizerArgs, resolve_optimizer, update_values, update_vector_range,
)

cdef enum:
    VECTORS_PER_SHORT_TILE = 256


# One row of the batch, which adds scale * outer(inputs, deltas) to the gradient.
cdef struct OuterProduct:
    const float* inputs  # IN (input_count,); unused for a bias
    const float* deltas  # IN (output_count,)
    const float* row_scale  # IN (1,); NULL selects `shared_scale`
    float shared_scale


cdef struct UpdateJob:
    const OuterProduct* terms  # IN (term_count,)
    Py_ssize_t term_count
    PanelMatrix weights  # INOUT (input_count, output_count); for a bias, only output_count is used
    OptimizerArgs optimizer  # its `values` are the data of `weights`, or the bias


cdef inline float get_scale(const OuterProduct* term) noexcept nogil:
    return term.shared_scale if term.row_scale == NULL else term.row_scale[0]


cdef inline void pack_deltas(
    vec* out, const UpdateJob* job, IndexRange panels, float factor
) noexcept nogil:
    """Write factor * scale * deltas to `out`, of shape (len(panels), term_count, panel_width)."""
    cdef Py_ssize_t width = job.weights.panel_width
    cdef Py_ssize_t panel, term, j, output
    cdef vec scale, deltas
    cdef const float* upcoming
    for term in range(job.term_count):
        # Prefetched because another core may have written it.
        upcoming = job.terms[min(term + 3, job.term_count - 1)].deltas
        scale = splat(get_scale(&job.terms[term]) * factor)
        for panel in range(panels.start, panels.stop):
            for j in range(width):
                output = get_first_output(&job.weights, panel) + j * LANES
                prefetch_for_read(upcoming + output)
                deltas = load_vector(
                    job.terms[term].deltas + output, job.weights.output_count - output
                )
                out[((panel - panels.start) * job.term_count + term) * width + j] = scale * deltas


cdef inline void transpose_inputs(
    MatrixView out, const UpdateJob* job, Py_ssize_t first_input
) noexcept nogil:
    """Fill `out`, of shape (row_count, term_count), with one row per input from `first_input`."""
    cdef vec square[LANES]
    cdef Py_ssize_t stride = out.row_stride // LANES
    cdef Py_ssize_t k, block, column
    cdef int i
    for k in range(ceil_div(job.term_count, LANES)):
        for block in range(ceil_div(out.row_count, LANES)):
            column = first_input + block * LANES
            for i in range(LANES):
                square[i] = splat(0)
                if k * LANES + i < job.term_count:
                    square[i] = load_vector(
                        job.terms[k * LANES + i].inputs + column, job.weights.input_count - column
                    )
                if (k + 1) * LANES + i < job.term_count:
                    prefetch_for_read(job.terms[(k + 1) * LANES + i].inputs + column)
            transpose_square(square)
            for i in range(LANES):
                (<vec*>out.data)[(block * LANES + i) * stride + k] = square[i]


cdef inline PrefetchRange plan_state_prefetch(
    const OptimizerArgs* optimizer, vec* weights, Py_ssize_t vector_count
) noexcept nogil:
    """Cover some `weights` and their moments, on which `update_values` would otherwise stall."""
    cdef PrefetchRange prefetch = PrefetchRange(
        address=<const char*>weights,
        second_offset=0,
        third_offset=0,
        byte_count=vector_count * sizeof(vec),
    )
    if optimizer.first_moment != NULL:
        prefetch.second_offset = <char*>optimizer.first_moment - <char*>optimizer.values
    if optimizer.second_moment != NULL:
        prefetch.third_offset = <char*>optimizer.second_moment - <char*>optimizer.values
    return prefetch


cdef inline bint run_weight_update_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const UpdateJob* job = <const UpdateJob*>job_pointer
    cdef const PanelMatrix* weights = &job.weights
    cdef OptimizerArgs resolved_optimizer = resolve_optimizer(&job.optimizer)
    cdef const OptimizerArgs* optimizer = &resolved_optimizer
    cdef Py_ssize_t width = weights.panel_width
    cdef WorkPartition partition = partition_matmul(
        weights, job.term_count, weights.input_count, thread
    )
    cdef IndexRange panels = partition.panels
    cdef bint use_16_bits = selects_16_bits(weights, weights.input_count, job.term_count)
    cdef bint has_few_terms = job.term_count < INPUTS_PER_TABLE
    cdef int lookup_threshold = get_lookup_threshold(
        weights, 0 if has_few_terms else weights.input_count
    )

    cdef Py_ssize_t input_stride = compute_odd_stride(job.term_count)
    cdef Py_ssize_t gradient_size = ROWS_PER_CHUNK * MAX_PANEL_WIDTH
    cdef Py_ssize_t inputs_size = ROWS_PER_CHUNK * input_stride
    cdef Py_ssize_t chunk_size = count_chunk_vectors(job.term_count, use_16_bits)
    cdef Py_ssize_t deltas_size = (panels.stop - panels.start) * job.term_count * width
    cdef vec* gradient = get_scratch(
        PRIVATE_SCRATCH, gradient_size + inputs_size + chunk_size + deltas_size
    )
    if gradient == NULL:
        return False
    cdef MatrixView inputs = MatrixView(
        <float*>(gradient + gradient_size), 0, job.term_count, input_stride * LANES
    )
    cdef vec* chunk_scratch = gradient + gradient_size + inputs_size
    cdef vec* deltas = chunk_scratch + chunk_size

    # Plain SGD accumulates directly into the weights, and so skips those of a zero input.
    cdef bint is_plain_sgd = (
        optimizer.first_moment == NULL
        and optimizer.weight_decay == 0
        and optimizer.variables.l1_threshold == 0
    )
    pack_deltas(deltas, job, panels, -optimizer.variables.learning_rate if is_plain_sgd else 1)

    # With few terms, the time goes to the optimizer step, whose gradient should stay in the cache.
    cdef bint is_short = has_few_terms and not is_plain_sgd
    cdef Py_ssize_t rows_per_chunk = ROWS_PER_CHUNK
    if is_short:
        rows_per_chunk = min(rows_per_chunk, VECTORS_PER_SHORT_TILE // width // LANES * LANES)
    cdef Py_ssize_t first_input = partition.rows.start
    cdef Py_ssize_t tile_size, panel, offset
    cdef vec* tile
    cdef vec* next_tile
    cdef RowChunk chunk
    cdef PrefetchRange prefetch
    cdef PanelSource source = PanelSource(data=NULL, untransposed=NULL, index=0)
    while first_input < partition.rows.stop:
        inputs.row_count = min(partition.rows.stop - first_input, rows_per_chunk)
        tile_size = inputs.row_count * width
        transpose_inputs(inputs, job, first_input)
        chunk = prepare_chunk(inputs, use_16_bits, lookup_threshold, chunk_scratch)
        for panel in range(panels.start, panels.stop):
            tile = get_panel(weights, panel) + first_input * width
            source.data = deltas + (panel - panels.start) * job.term_count * width
            if is_plain_sgd:
                # This tile is needed immediately, so a long enough product prefetches the next.
                if panel + 1 < panels.stop:
                    next_tile = tile + weights.panel_stride
                else:
                    next_tile = get_panel(weights, panels.start) + first_input * width + tile_size
                prefetch = plan_prefetch(
                    next_tile, tile_size if job.term_count >= INPUTS_PER_BLOCK // 2 else 0
                )
            else:
                prefetch = plan_state_prefetch(optimizer, tile, tile_size)
                memset(gradient, 0, tile_size * sizeof(vec))
            # One call site for both cases, because each one inlines the whole microkernel.
            accumulate_product(tile if is_plain_sgd else gradient, &chunk, source, width, &prefetch)
            if not is_plain_sgd:
                offset = (tile - weights.data) * LANES
                update_values(optimizer, <float*>gradient, offset, tile_size * LANES)
        first_input += rows_per_chunk
    return True


cdef inline bint run_bias_update_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """Update a bias, whose gradient is the sum of the scaled deltas."""
    cdef const UpdateJob* job = <const UpdateJob*>job_pointer
    cdef Py_ssize_t output_count = job.weights.output_count
    cdef IndexRange vectors = partition_range(ceil_div(output_count, LANES), thread)
    cdef vec* gradient = get_scratch(PRIVATE_SCRATCH, vectors.stop)
    if gradient == NULL:
        return False
    memset(gradient + vectors.start, 0, (vectors.stop - vectors.start) * sizeof(vec))
    cdef OuterProduct term
    cdef vec deltas, scale
    cdef Py_ssize_t index, k
    for index in range(job.term_count):
        term = job.terms[index]
        scale = splat(get_scale(&term))
        for k in range(vectors.start, vectors.stop):
            deltas = load_vector(term.deltas + k * LANES, output_count - k * LANES)
            gradient[k] = fma(deltas, scale, gradient[k])
    update_vector_range(&job.optimizer, <float*>gradient, vectors, output_count)
    return True
