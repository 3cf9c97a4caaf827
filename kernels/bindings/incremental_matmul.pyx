"""Bindings for matrix multiplications that reuse the previous call's result."""

from matmul.incremental_matmul cimport CachedProduct


def create_incremental_matmul(weights, row_count):
    return IncrementalMatmul(weights, row_count)


@cython.final
@cython.auto_pickle(False)
cdef class IncrementalMatmul:
    cdef PackedMatrix weights
    cdef CachedProduct cache
    cdef tuple storage  # owns the arrays of `cache`

    def __cinit__(self, PackedMatrix weights not None, Py_ssize_t row_count):
        if not 0 <= row_count < 2 ** 24:
            raise ValueError(f"row_count must be in [0, 2**24), got {row_count}")
        cdef Py_ssize_t input_count = weights.panels.input_count
        cdef Py_ssize_t x_stride = pad_to_cache_line(input_count)
        cdef Py_ssize_t sum_count = weights.panels.panel_count * weights.panels.panel_width * LANES
        # Left uninitialized, because call 0 overwrites the cache without using it.
        values = np.empty(row_count * (x_stride + sum_count) + CACHE_LINE_FLOATS, np.float32)
        call_counts = allocate_zeros(1, row_count)
        cdef float* data = <float*>align_to_cache_line(cnp.PyArray_DATA(values))
        self.weights = weights
        self.storage = (values, call_counts)
        self.cache.x = MatrixView(data, row_count, input_count, x_stride)
        self.cache.sums = <vec*>(data + row_count * x_stride)
        self.cache.call_counts = <unsigned int*>cnp.PyArray_DATA(call_counts)
        retain_if_recording(self)

    def matmul(
        self, x, epilogue=IDENTITY, *, bias=None, mean=None, sample=None, uint64_t key=0,
        forward_output=None, conditioning=None,
    ):
        cdef Py_ssize_t row_count = self.cache.x.row_count
        cdef Py_ssize_t output_count = self.weights.panels.output_count
        cdef MatmulJob job
        cdef MatrixView inputs = view_matrix(x, "x", row_count, self.cache.x.column_count, READ)
        parse_epilogue(
            &job.epilogue, epilogue, row_count, output_count, bias, mean, sample, key,
            forward_output, conditioning,
        )
        initialize_matmul_job(&job, inputs, self.weights.panels)
        job.cache = self.cache
        launch_matmul(&job, self.weights.estimate_matmul_work(row_count, output_count))
