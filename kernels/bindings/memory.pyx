"""Bindings for allocating, gathering and scanning arrays."""

from libc.math cimport INFINITY, isnan

from runtime.memory_ops cimport (
    GatherJob, RowSwapJob, ValueRangeJob, run_gather_job, run_row_swap_job, run_value_range_job,
)


cdef inline Py_ssize_t pad_to_cache_line(Py_ssize_t float_count) noexcept:
    return ceil_div(float_count, CACHE_LINE_FLOATS) * CACHE_LINE_FLOATS


cdef cnp.ndarray allocate_zeros(Py_ssize_t row_count, Py_ssize_t column_count):
    cdef Py_ssize_t row_stride = pad_to_cache_line(column_count)
    cdef Py_ssize_t size = row_count * row_stride
    cdef cnp.ndarray buffer = np.zeros(size + CACHE_LINE_FLOATS, np.float32)
    cdef float* data = <float*>cnp.PyArray_DATA(buffer)
    cdef Py_ssize_t start = <float*>align_to_cache_line(data) - data
    if active_recording != NULL:
        (<Recording>active_recording).add_copy(buffer, None)
    return buffer[start:start + size].reshape(row_count, row_stride)[:, :column_count]


def allocate_aligned(Py_ssize_t row_count, Py_ssize_t column_count):
    return wrap_result(allocate_zeros(row_count, column_count))


cdef object require_float32_rows(values):
    """Return `values` as a float32 array with contiguous rows, copying only if necessary."""
    if (
        cnp.PyArray_Check(values)
        and cnp.PyArray_TYPE(values) == cnp.NPY_FLOAT32
        and cnp.PyArray_ISBEHAVED_RO(values)
        and (has_contiguous_rows(values) or cnp.PyArray_IS_C_CONTIGUOUS(values))
    ):
        return values
    return copy_as_float32(values)


cdef object copy_as_float32(values):
    cdef cnp.ndarray copy = np.array(values, np.float32, order="C")
    if active_recording != NULL and cnp.PyArray_Check(values):
        (<Recording>active_recording).add_copy(copy, np.asarray(values))
    return wrap_result(copy)


def gather_rows(source, indices, out):
    cdef Py_ssize_t row_count = len(indices)
    cdef GatherJob job
    job.source = view_matrix(source, "source", ANY_SIZE, ANY_SIZE, READ)
    job.out = view_matrix(out, "out", row_count, job.source.column_count, WRITE)
    job.indices = view_indices(indices, "indices", row_count, job.source.row_count)
    launch_job(
        run_gather_job, &job, sizeof(job), <double>row_count * job.out.column_count * 2 * LOAD_COST
    )


def swap_random_rows(rows, Py_ssize_t block_size, uint64_t key):
    cdef RowSwapJob job
    job.rows = view_matrix(rows, "rows", ANY_SIZE, ANY_SIZE, WRITE)
    if not 0 < block_size <= job.rows.row_count // 2:
        raise ValueError(f"block_size must be in [1, {job.rows.row_count // 2}], got {block_size}")
    job.block_size = block_size
    job.key = key
    cdef double work = <double>block_size * job.rows.column_count * 2 * LOAD_COST
    launch_job(run_row_swap_job, &job, sizeof(job), work)


def compute_value_range(values, column_sums=None):
    prevent_replay()
    cdef Py_ssize_t block_count
    if column_sums is None:
        block_count = get_thread_limit()
    else:
        block_count = max(len(column_sums), 1)
    bounds = np.empty((block_count, 2), np.float32)

    cdef ValueRangeJob job
    job.values = view_matrix(values, "values", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t column_count = job.values.column_count
    job.column_sums = view_optional_matrix(
        column_sums, "column_sums", block_count, column_count, WRITE
    )
    job.bounds = view_matrix(bounds, "bounds", block_count, 2, WRITE)
    cdef Py_ssize_t block
    for block in range(block_count):  # np.full would take longer than scanning one row
        get_row(&job.bounds, block)[0] = INFINITY
        get_row(&job.bounds, block)[1] = -INFINITY
    launch_job(
        run_value_range_job, &job, sizeof(job),
        <double>job.values.row_count * column_count * LOAD_COST,
    )

    cdef float minimum = job.bounds.data[0]
    cdef float maximum = job.bounds.data[1]
    cdef const float* block_bounds
    for block in range(block_count):
        block_bounds = get_row(&job.bounds, block)
        if isnan(block_bounds[0]):
            return block_bounds[0], block_bounds[1]
        minimum = min(minimum, block_bounds[0])
        maximum = max(maximum, block_bounds[1])
    return minimum, maximum
