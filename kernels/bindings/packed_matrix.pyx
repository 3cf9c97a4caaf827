"""Bindings for weight matrices and their multiplications."""

from matmul.csr_matmul cimport CsrMatmulJob, run_csr_matmul_job
from matmul.matmul cimport (
    MatmulJob, initialize_matmul_job, run_matmul_by_rows, run_matmul_job,
)
from matmul.matmul_transposed cimport (
    TransposedMatmulJob, compute_partial_dots, count_panel_groups, reduce_partial_dots,
)
from matmul.transpose cimport TransposeJob, run_transpose_job
from runtime.layout cimport plan_panels
from runtime.memory_ops cimport PackJob, run_clear_diagonal_job, run_pack_job
from runtime.partition cimport is_small_batch
from sampling.lateral_gibbs cimport LateralGibbsJob, run_lateral_gibbs_job
from training.column_norms cimport (
    ColumnNormJob, ColumnScaleJob, run_column_norm_job, run_column_scale_job,
)
from training.optimizer_step cimport OptimizerArgs, create_accumulator

# matmul_transposed uses the tiled kernel instead of dot products in either of these cases.
cdef enum:
    MIN_ROWS_FOR_TRANSPOSE = 32
    MAX_SHORT_DOT_LENGTH = 64

cdef enum:
    MAX_SHARED_WEIGHT_COUNT = 32768  # each thread may read all of so few weights

cdef object registered_backend = None


def register_backend(backend):
    """Set the value of `PackedMatrix.backend`, which cannot be imported without a cycle."""
    global registered_backend
    registered_backend = backend


def create_matrix(input_count, output_count):
    return PackedMatrix(input_count, output_count)


def pack_matrix(values):
    values = require_float32_rows(values)
    if values.ndim != 2:
        raise ValueError(f"weights must be a matrix, got shape {values.shape}")
    matrix = PackedMatrix(*values.shape)
    matrix.assign(values)
    return matrix


@cython.final
@cython.auto_pickle(False)
cdef class PackedMatrix:
    cdef PanelMatrix panels
    cdef cnp.ndarray storage  # owns panels.data
    cdef PackedMatrix transposed
    cdef Py_ssize_t transposed_generation  # every write to the weights must set this to 0

    def __cinit__(self, Py_ssize_t input_count, Py_ssize_t output_count, int partition_count=2):
        if not (0 < input_count < 2 ** 31 and 0 < output_count < 2 ** 31):
            raise ValueError(
                f"the dimensions of a weight matrix must be in [1, 2**31), "
                f"got shape ({input_count}, {output_count})"
            )
        self.panels = plan_panels(input_count, output_count, partition_count)
        self.storage = allocate_zeros(self.panels.panel_count, self.panels.panel_stride * LANES)
        self.panels.data = <vec*>cnp.PyArray_DATA(self.storage)
        retain_if_recording(self)

    @property
    def backend(self):
        return registered_backend

    @property
    def shape(self):
        return self.panels.input_count, self.panels.output_count

    cdef double count_weights(self) noexcept:
        return <double>self.panels.input_count * self.panels.output_count

    cdef double estimate_matmul_work(self, Py_ssize_t row_count, Py_ssize_t unit_count) noexcept:
        cdef double epilogue_work = <double>row_count * unit_count * EPILOGUE_COST
        return self.count_weights() * (row_count + LOAD_COST) + epilogue_work

    cdef int check_square(self) except -1:
        if self.panels.input_count != self.panels.output_count:
            raise ValueError(f"lateral weights must be square, got shape {self.shape}")
        return 0

    def set_training_precision(self, precision):
        self.panels.is_training = precision is not None
        self.panels.use_16_bits = precision == REDUCED_PRECISION != "float32"
        self.transposed_generation = 0

    def assign(self, values):
        cdef PackJob job
        job.panels = self.panels
        job.rows = view_matrix(
            values, "values", self.panels.input_count, self.panels.output_count, READ
        )
        job.unpacks = False
        self.transposed_generation = 0
        launch_job(run_pack_job, &job, sizeof(job), self.count_weights() * LOAD_COST)

    def to_numpy(self):
        values = np.empty(self.shape, np.float32)
        cdef PackJob job = PackJob(
            view_matrix(values, "values", ANY_SIZE, ANY_SIZE, WRITE), self.panels, unpacks=True
        )
        launch_job(run_pack_job, &job, sizeof(job), self.count_weights() * LOAD_COST)
        return wrap_result(values)

    def is_finite(self):
        minimum, _ = compute_value_range(self.storage)
        return not isnan(<double>minimum)

    def compute_squared_column_norms(self):
        cdef cnp.ndarray squared_norms = np.empty(self.panels.output_count, np.float32)
        cdef ColumnNormJob job = ColumnNormJob(
            weights=self.panels, squared_norms=<float*>cnp.PyArray_DATA(squared_norms), max_norm=0
        )
        launch_job(run_column_norm_job, &job, sizeof(job), self.count_weights() * LOAD_COST)
        return wrap_result(squared_norms)

    def clip_column_norms(self, float max_norm):
        cdef ColumnNormJob job = ColumnNormJob(
            weights=self.panels, squared_norms=NULL, max_norm=max_norm
        )
        self.transposed_generation = 0
        launch_job(run_column_norm_job, &job, sizeof(job), self.count_weights() * LOAD_COST)

    def scale_columns(self, factors not None, PackedMatrix out not None):
        check_same_layout(out, "out", &self.panels)
        cdef ColumnScaleJob job = ColumnScaleJob(
            weights=self.panels,
            factors=view_floats(factors, "factors", self.panels.output_count, READ),
            out=out.panels,
        )
        out.transposed_generation = 0
        launch_job(run_column_scale_job, &job, sizeof(job), self.count_weights() * LOAD_COST)

    def symmetrize(self):
        self.check_square()
        # With a decay of -1, this rule computes W + 0.5 * (W.T - W).
        cdef OptimizerArgs optimizer = create_accumulator(0.5)
        optimizer.weight_decay = -1
        update_parameter(optimizer, self, self.get_transposed(), None, None)
        launch_job(run_clear_diagonal_job, &self.panels, sizeof(PanelMatrix), work=0)

    cpdef PackedMatrix get_transposed(self):
        cdef Py_ssize_t input_count = self.panels.input_count
        cdef Py_ssize_t output_count = self.panels.output_count
        cdef int partition_count
        if self.transposed is None:
            # Threads split a transposed copy by rows, so its panels can be wider. A square one
            # keeps the standard layout, because `symmetrize` combines the two elementwise.
            partition_count = 2 if input_count == output_count else 1
            self.transposed = PackedMatrix(output_count, input_count, partition_count)
        cdef TransposeJob job
        if self.transposed_generation != transpose_generation:
            self.transposed.panels.is_training = self.panels.is_training
            self.transposed.panels.use_16_bits = self.panels.use_16_bits
            job = TransposeJob(source=self.panels, out=self.transposed.panels)
            launch_job(run_transpose_job, &job, sizeof(job), self.count_weights() * LOAD_COST)
            self.transposed_generation = transpose_generation
            self.transposed.transposed_generation = 0
        return self.transposed

    def matmul(
        self, x, epilogue=IDENTITY, *, bias=None, mean=None, sample=None, uint64_t key=0,
        forward_output=None, conditioning=None,
    ):
        cdef Py_ssize_t output_count = self.panels.output_count
        cdef MatmulJob job
        cdef EpilogueArgs csr_epilogue
        if not cnp.PyArray_Check(x) and isinstance(x, CsrBatch):
            parse_epilogue(
                &csr_epilogue, epilogue, len(x), output_count, bias, mean, sample, key,
                forward_output, conditioning,
            )
            self.multiply_csr(x, csr_epilogue)
            return

        cdef MatrixView inputs = view_matrix(x, "x", ANY_SIZE, self.panels.input_count, READ)
        cdef Py_ssize_t row_count = inputs.row_count
        parse_epilogue(
            &job.epilogue, epilogue, row_count, output_count, bias, mean, sample, key,
            forward_output, conditioning,
        )
        initialize_matmul_job(&job, inputs, self.panels)
        launch_matmul(&job, self.estimate_matmul_work(row_count, output_count))

    cdef int multiply_csr(self, x, EpilogueArgs epilogue) except -1:
        cdef Py_ssize_t row_count = epilogue.mean.row_count
        cdef Py_ssize_t nonzero_count = len(x.data)
        if x.indices is None:
            raise TypeError("x.indices must be an array of indices, got None")
        prevent_replay()  # the number of nonzero values varies
        cdef CsrMatmulJob job
        job.row_count = row_count
        job.indptr = view_indices(x.indptr, "x.indptr", row_count + 1, nonzero_count + 1)
        job.indices = view_indices(x.indices, "x.indices", nonzero_count, self.panels.input_count)
        job.data = view_floats(x.data, "x.data", nonzero_count, READ)
        job.weights = self.panels
        job.epilogue = epilogue
        cdef double work_per_output = <double>nonzero_count * LOAD_COST + row_count * EPILOGUE_COST
        return launch_job(
            run_csr_matmul_job, &job, sizeof(job), work_per_output * self.panels.output_count
        )

    def matmul_transposed(
        self, x, epilogue=IDENTITY, *, bias=None, mean=None, sample=None, uint64_t key=0,
        forward_output=None, conditioning=None,
    ):
        cdef Py_ssize_t input_count = self.panels.input_count
        cdef Py_ssize_t output_count = self.panels.output_count
        cdef MatmulJob job
        cdef MatrixView inputs = view_matrix(x, "x", ANY_SIZE, output_count, READ)
        cdef Py_ssize_t row_count = inputs.row_count
        parse_epilogue(
            &job.epilogue, epilogue, row_count, input_count, bias, mean, sample, key,
            forward_output, conditioning,
        )
        cdef double work = self.estimate_matmul_work(row_count, input_count)
        if selects_dot_products(&self.panels, row_count):
            self.multiply_by_dot_products(inputs, job.epilogue, work)
            return

        cdef PanelMatrix layout = plan_panels(output_count, input_count, partition_count=2)
        layout.is_training = self.panels.is_training
        layout.use_16_bits = self.panels.use_16_bits
        initialize_matmul_job(&job, inputs, layout)
        job.untransposed = &self.panels
        launch_matmul(&job, work)

    cdef int multiply_by_dot_products(
        self, MatrixView x, EpilogueArgs epilogue, double work
    ) except -1:
        cdef TransposedMatmulJob job
        job.x = x
        job.weights = self.panels
        job.epilogue = epilogue
        job.group_count = count_panel_groups(&self.panels)
        job.partial_sums = get_launch_scratch(
            job.group_count * x.row_count * ceil_div(self.panels.input_count, LANES)
        )
        return launch_stages(compute_partial_dots, reduce_partial_dots, &job, sizeof(job), work)

    def sample_sequentially(
        self, preactivations, states, epilogue, *, mean=None, sample=None, uint64_t key=0,
        conditioning=None,
    ):
        self.check_square()
        cdef Py_ssize_t unit_count = self.panels.input_count
        cdef LateralGibbsJob job
        job.weights = self.panels
        job.preactivations = view_matrix(
            preactivations, "preactivations", ANY_SIZE, unit_count, READ
        )
        cdef Py_ssize_t row_count = job.preactivations.row_count
        job.states = view_matrix(states, "states", row_count, unit_count, READ)
        parse_epilogue(
            &job.epilogue, epilogue, row_count, unit_count, bias=None, mean=mean, sample=sample,
            key=key, forward_output=None, conditioning=conditioning,
        )
        launch_job(
            run_lateral_gibbs_job, &job, sizeof(job),
            self.estimate_matmul_work(row_count, unit_count),
        )


cdef inline bint selects_dot_products(
    const PanelMatrix* weights, Py_ssize_t row_count
) noexcept nogil:
    return row_count < MIN_ROWS_FOR_TRANSPOSE and weights.output_count > MAX_SHORT_DOT_LENGTH


cdef int launch_matmul(const MatmulJob* job, double work) except -1:
    """Launch `job`. A replay may split it by rows, unless each core should keep its own panels."""
    cdef Node node = Node(KERNEL, run_matmul_job, NULL, <void*>job, work, NULL, 0)
    if (
        job.cache.sums != NULL
        or not is_small_batch(&job.weights, job.x.row_count)
        or job.weights.input_count * job.weights.output_count <= MAX_SHARED_WEIGHT_COUNT
    ):
        node.row_worker = run_matmul_by_rows
        node.row_count = job.x.row_count
    return launch_node(node, sizeof(MatmulJob))


cdef int check_same_layout(PackedMatrix matrix, str name, const PanelMatrix* expected) except -1:
    """Check that `matrix` can be combined elementwise with a matrix in the `expected` layout."""
    if (
        matrix.panels.input_count != expected.input_count
        or matrix.panels.output_count != expected.output_count
    ):
        raise ValueError(
            f"{name} has shape {matrix.shape}, "
            f"expected ({expected.input_count}, {expected.output_count})"
        )
    if matrix.panels.panel_width != expected.panel_width:
        raise ValueError(
            f"{name} has panel width {matrix.panels.panel_width}, expected {expected.panel_width}: "
            f"get_transposed() preserves the layout only for a square matrix"
        )
    return 0
