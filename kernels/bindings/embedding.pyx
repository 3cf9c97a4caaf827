"""Bindings for embedding tables."""

from training.embedding cimport (
    LINEAR, LOOKUP, MAX_EMBEDDING_SIZE, MAX_KNOT_COUNT, SPLINE, EmbeddingInput, EmbeddingJob,
    run_embedding_job, run_embedding_update_job,
)


def embed_rows(PackedMatrix table not None, layout, x, out):
    cdef EmbeddingJob job
    parse_embedding_job(&job, &table.panels, layout, x, out, WRITE)
    launch_job(run_embedding_job, &job, sizeof(job), estimate_embedding_work(&job))


cdef int update_embedding(
    const OptimizerArgs* optimizer, const PanelMatrix* table, factors
) except -1:
    layout, x, deltas, scale = check_tuple(factors, "gradient", 4)
    cdef EmbeddingJob job
    parse_embedding_job(&job, table, layout, x, deltas, READ)
    job.scale = scale
    job.optimizer = optimizer[0]
    return launch_job(run_embedding_update_job, &job, sizeof(job), estimate_embedding_work(&job))


cdef double estimate_embedding_work(const EmbeddingJob* job) noexcept:
    return <double>job.x.row_count * job.x.column_count * job.table.output_count * EPILOGUE_COST


cdef int parse_embedding_job(
    EmbeddingJob* job, const PanelMatrix* table, layout, x, outputs, Access access
) except -1:
    """Set all fields of `job` except `scale` and `optimizer`."""
    inputs, gain, level_decay = check_tuple(layout, "layout", 3)
    if table.input_count == 0 or table.output_count > MAX_EMBEDDING_SIZE:
        raise ValueError(f"table must be a matrix of at most {MAX_EMBEDDING_SIZE} columns")
    job.table = table[0]
    job.gain = gain
    job.level_decay = level_decay
    job.x = view_matrix(x, "x", ANY_SIZE, ANY_SIZE, READ)
    job.outputs = view_matrix(outputs, "outputs", job.x.row_count, ANY_SIZE, access)
    cdef cnp.ndarray array = check_array(inputs, "layout.inputs", cnp.NPY_INTP, READ)
    if inputs.shape != (job.x.column_count, 4) or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError(
            f"layout.inputs must be contiguous with shape ({job.x.column_count}, 4), "
            f"got shape {inputs.shape}"
        )
    job.inputs = <const EmbeddingInput*>cnp.PyArray_DATA(array)

    cdef Py_ssize_t group_count = job.outputs.column_count // table.output_count
    cdef Py_ssize_t first_free_row = 0
    cdef Py_ssize_t column
    cdef EmbeddingInput source
    for column in range(job.x.column_count):
        source = job.inputs[column]
        if not (
            has_valid_row_count(source)
            and 0 <= source.group < group_count
            and first_free_row <= source.first_row <= table.input_count - source.row_count
        ):
            raise ValueError(
                f"layout.inputs[{column}] is {inputs[column].tolist()}, which is invalid for "
                f"{group_count} groups and the table rows [{first_free_row}, {table.input_count})"
            )
        first_free_row = source.first_row + source.row_count
    return 0


cdef inline bint has_valid_row_count(EmbeddingInput source) noexcept:
    cdef Py_ssize_t count = source.row_count
    if source.kind == SPLINE:  # one more than a power of two
        return 2 <= count <= MAX_KNOT_COUNT and (count - 1) & (count - 2) == 0
    return count == 1 if source.kind == LINEAR else source.kind == LOOKUP and count >= 0
