"""The forward pass and the optimizer step of an embedding table. See `EmbeddingLayout`."""

from libc.string cimport memset

from runtime.layout cimport MatrixView, PanelMatrix, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport LANES, fma, load_vector, mask_tail, splat, store_vector, vec
from training.optimizer_step cimport OptimizerArgs, update_values

cdef enum:
    LINEAR = 0
    SPLINE = 1
    LOOKUP = 2
    MAX_EMBEDDING_SIZE = 16  # the table is then a single panel in every build
    MAX_KNOT_COUNT = 1025
    ROWS_PER_BLOCK = 256  # the outputs of a block stay in the cache while all inputs are added


# One row of `EmbeddingLayout.inputs`.
cdef struct EmbeddingInput:
    Py_ssize_t kind
    Py_ssize_t group
    Py_ssize_t first_row
    Py_ssize_t row_count


cdef struct EmbeddingJob:
    PanelMatrix table  # IN, or INOUT in a step: (table_row_count, embedding_size)
    const EmbeddingInput* inputs  # IN (input_count,)
    float gain
    float level_decay
    MatrixView x  # IN (row_count, input_count)
    MatrixView outputs  # OUT, or IN as a step's deltas: (row_count, group_count * embedding_size)
    float scale  # of the deltas
    OptimizerArgs optimizer


cdef inline Py_ssize_t find_interval(
    float value, Py_ssize_t knot_count, float* fraction
) noexcept nogil:
    """Return the index of the knot below `value`. NaN counts as 0."""
    cdef float position = (value if value < 1 else 1) * (knot_count - 1) if value > 0 else 0
    cdef int index = min(<int>position, knot_count - 2)
    fraction[0] = position - index
    return index


cdef inline bint is_valid_code(float value, const EmbeddingInput* source) noexcept nogil:
    return 0 <= value < <double>source.row_count


cdef inline void compute_knot_values(
    vec* knots, const vec* coefficients, Py_ssize_t knot_count, const EmbeddingJob* job
) noexcept nogil:
    """Refine the line between the end knots, level by level, by displacing each midpoint."""
    cdef Py_ssize_t stride = job.table.panel_width
    cdef Py_ssize_t step = (knot_count - 1) // 2
    cdef Py_ssize_t index
    cdef float gain = job.gain
    knots[0] = coefficients[0] * splat(gain)
    knots[knot_count - 1] = coefficients[(knot_count - 1) * stride] * splat(gain)
    while step:
        gain *= job.level_decay
        index = step
        while index < knot_count:
            knots[index] = fma(
                coefficients[index * stride], splat(gain),
                (knots[index - step] + knots[index + step]) * splat(0.5),
            )
            index += 2 * step
        step //= 2


cdef inline void convert_knot_gradient(
    vec* gradient, Py_ssize_t knot_count, const EmbeddingJob* job
) noexcept nogil:
    """Apply the transpose of `compute_knot_values` in place, times the job's scale."""
    cdef Py_ssize_t step = (knot_count - 1) // 2
    cdef Py_ssize_t index
    cdef float gain = job.gain * job.scale
    cdef float[16] level_gains
    cdef int level = 0
    cdef vec half
    level_gains[0] = gain
    while step:
        level += 1
        level_gains[level] = level_gains[level - 1] * job.level_decay
        step //= 2
    step = 1
    while level:
        index = step
        while index < knot_count:
            half = gradient[index] * splat(0.5)
            gradient[index - step] = gradient[index - step] + half
            gradient[index + step] = gradient[index + step] + half
            gradient[index] = gradient[index] * splat(level_gains[level])
            index += 2 * step
        step *= 2
        level -= 1
    gradient[0] = gradient[0] * splat(gain)
    gradient[knot_count - 1] = gradient[knot_count - 1] * splat(gain)


cdef inline void add_input_embeddings(
    const EmbeddingJob* job, Py_ssize_t column, Py_ssize_t part, IndexRange rows, vec* knots
) noexcept nogil:
    """Add vector `part` of the embeddings of one input to the outputs of `rows`."""
    cdef EmbeddingInput source = job.inputs[column]
    cdef MatrixView x = job.x
    cdef MatrixView outputs = job.outputs
    cdef Py_ssize_t stride = job.table.panel_width
    cdef const vec* table = job.table.data + source.first_row * stride + part
    cdef Py_ssize_t offset = source.group * job.table.output_count + part * LANES
    # The table's padding is zero, so a whole vector may overlap the next group.
    cdef Py_ssize_t remaining = outputs.column_count - offset
    cdef vec gain = splat(job.gain)
    cdef vec embedding
    cdef Py_ssize_t row, index
    cdef float value, fraction
    cdef float* out
    if source.kind == SPLINE:
        compute_knot_values(knots, table, source.row_count, job)
    for row in range(rows.start, rows.stop):
        value = get_row(&x, row)[column]
        if source.kind == SPLINE:
            index = find_interval(value, source.row_count, &fraction)
            embedding = fma(knots[index + 1] - knots[index], splat(fraction), knots[index])
        elif source.kind == LINEAR:
            embedding = table[0] * gain * splat(value)
        elif is_valid_code(value, &source):
            embedding = table[<Py_ssize_t>value * stride] * gain
        else:
            continue
        out = get_row(&outputs, row) + offset
        store_vector(out, load_vector(out, remaining) + embedding, remaining)


cdef inline bint run_embedding_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const EmbeddingJob* job = <const EmbeddingJob*>job_pointer
    cdef vec* knots = get_scratch(PRIVATE_SCRATCH, MAX_KNOT_COUNT)
    if knots == NULL:
        return False
    cdef IndexRange rows = partition_range(job.x.row_count, thread)
    cdef IndexRange block = IndexRange(rows.start, rows.start)
    cdef Py_ssize_t row, column, part
    while block.stop < rows.stop:
        block = IndexRange(block.stop, min(block.stop + ROWS_PER_BLOCK, rows.stop))
        for row in range(block.start, block.stop):
            memset(get_row(&job.outputs, row), 0, job.outputs.column_count * sizeof(float))
        for column in range(job.x.column_count):
            for part in range(job.table.panel_width):
                add_input_embeddings(job, column, part, block, knots)
    return True


cdef inline vec load_deltas(
    const EmbeddingJob* job, Py_ssize_t row, Py_ssize_t group, Py_ssize_t part
) noexcept nogil:
    """The lanes past the end of `group` hold the next group's deltas."""
    cdef Py_ssize_t offset = group * job.table.output_count + part * LANES
    return load_vector(get_row(&job.outputs, row) + offset, job.outputs.column_count - offset)


cdef inline void update_table_row(
    const EmbeddingJob* job, vec gradient, Py_ssize_t table_row, Py_ssize_t part
) noexcept nogil:
    gradient = mask_tail(gradient, job.table.output_count - part * LANES)
    cdef Py_ssize_t offset = (table_row * job.table.panel_width + part) * LANES
    update_values(&job.optimizer, <float*>&gradient, offset, LANES)


cdef inline void update_linear_input(
    const EmbeddingJob* job, Py_ssize_t column, Py_ssize_t part
) noexcept nogil:
    cdef EmbeddingInput source = job.inputs[column]
    cdef vec gradient = splat(0)
    cdef Py_ssize_t row
    for row in range(job.x.row_count):
        gradient = fma(
            load_deltas(job, row, source.group, part), splat(get_row(&job.x, row)[column]), gradient
        )
    update_table_row(job, gradient * splat(job.gain * job.scale), source.first_row, part)


cdef inline void update_spline_input(
    const EmbeddingJob* job_pointer, Py_ssize_t column, Py_ssize_t part, vec* gradient
) noexcept nogil:
    cdef EmbeddingJob job = job_pointer[0]  # no store can alias a copy
    cdef EmbeddingInput source = job.inputs[column]
    cdef Py_ssize_t row, index
    cdef float fraction
    cdef vec deltas
    memset(gradient, 0, source.row_count * sizeof(vec))
    for row in range(job.x.row_count):
        index = find_interval(get_row(&job.x, row)[column], source.row_count, &fraction)
        deltas = load_deltas(&job, row, source.group, part)
        gradient[index] = fma(deltas, splat(1 - fraction), gradient[index])
        gradient[index + 1] = fma(deltas, splat(fraction), gradient[index + 1])
    convert_knot_gradient(gradient, source.row_count, &job)
    for index in range(source.row_count):
        update_table_row(&job, gradient[index], source.first_row + index, part)


cdef inline void update_lookup_input(
    const EmbeddingJob* job_pointer, Py_ssize_t column, Py_ssize_t part, vec* gradient,
    int* last_rows,
) noexcept nogil:
    """Update only the table rows that the batch selects.

    `last_rows` has one uninitialized entry per code. It receives the last batch row of each
    selected code, under which that code's gradient is summed.
    """
    cdef EmbeddingJob job = job_pointer[0]
    cdef EmbeddingInput source = job.inputs[column]
    cdef vec factor = splat(job.gain * job.scale)
    cdef Py_ssize_t row, last_row
    cdef float value
    for row in range(job.x.row_count):
        value = get_row(&job.x, row)[column]
        gradient[row] = splat(0)
        if is_valid_code(value, &source):
            last_rows[<Py_ssize_t>value] = row
    for row in range(job.x.row_count):
        value = get_row(&job.x, row)[column]
        if is_valid_code(value, &source):
            last_row = last_rows[<Py_ssize_t>value]
            gradient[last_row] = gradient[last_row] + load_deltas(&job, row, source.group, part)
            if last_row == row:
                update_table_row(
                    &job, gradient[row] * factor, source.first_row + <Py_ssize_t>value, part
                )


cdef inline bint run_embedding_update_job(
    const void* job_pointer, ThreadSlot thread
) noexcept nogil:
    cdef const EmbeddingJob* job = <const EmbeddingJob*>job_pointer
    cdef Py_ssize_t gradient_size = max(job.x.row_count, MAX_KNOT_COUNT)
    cdef vec* gradient = get_scratch(
        PRIVATE_SCRATCH, gradient_size + job.table.input_count // LANES + 1
    )
    if gradient == NULL:
        return False
    cdef IndexRange columns = partition_range(job.x.column_count, thread)
    cdef Py_ssize_t column, part
    for column in range(columns.start, columns.stop):
        for part in range(job.table.panel_width):
            if job.inputs[column].kind == LINEAR:
                update_linear_input(job, column, part)
            elif job.inputs[column].kind == SPLINE:
                update_spline_input(job, column, part, gradient)
            else:
                update_lookup_input(job, column, part, gradient, <int*>(gradient + gradient_size))
    return True
