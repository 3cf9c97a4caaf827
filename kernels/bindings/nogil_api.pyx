"""The functions that users cimport. dbnpipe/kernels/cython_api.pxd declares and documents them.

`cdef api` exports each in a capsule whose name is its C signature, which Cython compares with the
declaration when it imports a user's module. A signature may therefore contain no struct or typedef
of this module. Kernels run on the calling thread, so they are safe inside a parallel region.
"""

from libc.string cimport memset

from runtime.parallel cimport LaunchStatus, run_thread
from runtime.scratch cimport get_shared_scratch
from sampling.epilogue cimport (
    BERNOULLI, GAUSSIAN, IDENTITY as IDENTITY_ACTIVATION, NO_NOISE, RECTIFIED, SIGMOID, SPIN, TANH,
)


cdef int run_serially(Worker worker, Worker reducer, const void* job) except -1 nogil:
    cdef LaunchStatus status = LaunchStatus(is_out_of_memory=False, busy_seconds=0)
    run_thread(worker, reducer, job, ThreadSlot(0, 1), &status)
    if status.is_out_of_memory:
        with gil:
            raise MemoryError("cannot allocate a kernel's scratch buffer")
    return 0


cdef int check_count(Py_ssize_t count) except -1 nogil:
    if count < 0:
        with gil:
            raise ValueError(f"size and row_count must be at least 0, got {count}")
    return 0


cdef inline MatrixView view_rows(
    const float* data, Py_ssize_t row_count, Py_ssize_t column_count
) noexcept nogil:
    return MatrixView(<float*>data, row_count, column_count, column_count)


cdef int initialize_epilogue(
    EpilogueArgs* epilogue, int activation, float* means, float* samples, Py_ssize_t row_count,
    Py_ssize_t unit_count, uint64_t key,
) except -1 nogil:
    """Set up an epilogue without a bias, whose noise is that of the units with `activation`."""
    check_count(min(row_count, unit_count))
    if not 0 <= activation <= <int>SOFTPLUS:
        with gil:
            raise ValueError(
                f"activation must be IDENTITY, SIGMOID, TANH, RELU or SOFTPLUS, got {activation}"
            )
    memset(epilogue, 0, sizeof(EpilogueArgs))
    epilogue.activation = <Activation>activation
    epilogue.key = key
    epilogue.mean = view_rows(means, row_count, unit_count)
    epilogue.sample = view_rows(samples, row_count, unit_count)
    if samples == NULL:
        epilogue.noise = NO_NOISE
    elif epilogue.activation == SIGMOID:
        epilogue.noise = BERNOULLI
    elif epilogue.activation == TANH:
        epilogue.noise = SPIN
    elif epilogue.activation == IDENTITY_ACTIVATION:
        epilogue.noise = GAUSSIAN
    elif epilogue.activation == RELU:
        epilogue.noise = RECTIFIED
    else:
        with gil:
            raise ValueError("samples must be NULL if activation is SOFTPLUS")
    return 0


@cython.nonecheck(False)
cdef inline PanelMatrix* get_panels(const void* weights) noexcept nogil:
    return &(<PackedMatrix>weights).panels


cdef api void* nogil_get_weights_handle(object weights) except NULL:
    matrix = getattr(weights, "_matrix", None)
    if not isinstance(matrix, PackedMatrix):
        raise TypeError(f"weights must be PackedWeights on the CPU, got {weights!r}")
    return <void*>matrix


cdef api uint64_t nogil_derive_key(uint64_t seed, uint64_t counter) noexcept nogil:
    return derive_call_key(seed, counter)


cdef api int nogil_apply_activation(
    const float* x, Py_ssize_t size, int activation, float* means, float* samples, uint64_t key
) except -1 nogil:
    cdef EpilogueJob job
    job.preactivations = view_rows(x, 1, size)
    initialize_epilogue(&job.epilogue, activation, means, samples, 1, size, key)
    return run_serially(run_epilogue_job, NULL, &job)


cdef api int nogil_sample_bernoulli(
    const float* p, Py_ssize_t size, float* samples, uint64_t key
) except -1 nogil:
    cdef EpilogueJob job
    job.preactivations = view_rows(p, 1, size)
    initialize_epilogue(&job.epilogue, IDENTITY_ACTIVATION, NULL, samples, 1, size, key)
    job.epilogue.noise = BERNOULLI
    return run_serially(run_epilogue_job, NULL, &job)


cdef api int nogil_sample_categorical(
    const float* logits, Py_ssize_t row_count, Py_ssize_t category_count, float* samples,
    uint64_t key,
) except -1 nogil:
    if category_count < 1:
        with gil:
            raise ValueError(f"category_count must be at least 1, got {category_count}")
    cdef CategoricalJob job
    job.preactivations = view_rows(logits, row_count, category_count)
    initialize_epilogue(
        &job.epilogue, IDENTITY_ACTIVATION, NULL, samples, row_count, category_count, key
    )
    job.group_ends = &category_count
    job.group_count = 1
    job.log_partitions = NULL
    return run_serially(run_categorical_job, NULL, &job)


cdef api int nogil_propagate_up(
    const void* weights, const float* v, Py_ssize_t row_count, const float* bias,
    const float* betas, int activation, float* means, float* samples, uint64_t key,
) except -1 nogil:
    cdef const PanelMatrix* panels = get_panels(weights)
    cdef Py_ssize_t unit_count = panels.output_count
    cdef MatmulJob job
    initialize_epilogue(&job.epilogue, activation, means, samples, row_count, unit_count, key)
    job.epilogue.bias = MatrixView(<float*>bias, row_count, unit_count, 0)
    job.epilogue.betas = betas
    initialize_matmul_job(&job, view_rows(v, row_count, panels.input_count), panels[0])
    return run_serially(run_matmul_job, NULL, &job)


cdef api int nogil_propagate_down(
    const void* weights, const float* h, Py_ssize_t row_count, const float* bias,
    const float* betas, int activation, float* means, float* samples, uint64_t key,
) except -1 nogil:
    cdef const PanelMatrix* panels = get_panels(weights)
    cdef Py_ssize_t unit_count = panels.input_count
    cdef MatrixView inputs = view_rows(h, row_count, panels.output_count)
    cdef MatmulJob job
    initialize_epilogue(&job.epilogue, activation, means, samples, row_count, unit_count, key)
    job.epilogue.bias = MatrixView(<float*>bias, row_count, unit_count, 0)
    job.epilogue.betas = betas
    if not selects_dot_products(panels, row_count):
        initialize_matmul_job(&job, inputs, plan_panels(panels.output_count, unit_count, 2))
        job.untransposed = panels
        return run_serially(run_matmul_job, NULL, &job)

    cdef TransposedMatmulJob dots
    dots.x = inputs
    dots.weights = panels[0]
    dots.epilogue = job.epilogue
    dots.group_count = count_panel_groups(panels)
    dots.partial_sums = get_shared_scratch(
        dots.group_count * row_count * ceil_div(unit_count, LANES)
    )
    return run_serially(compute_partial_dots, reduce_partial_dots, &dots)


@cython.nonecheck(False)
cdef api int nogil_update_weights(
    void* weights, const float* v, const float* h, Py_ssize_t row_count, const float* scales
) except -1 nogil:
    check_count(row_count)
    if row_count == 0:
        return 0
    cdef UpdateJob job
    job.weights = get_panels(weights)[0]
    job.optimizer = create_accumulator(1)
    job.optimizer.values = <float*>job.weights.data

    cdef OuterProduct* terms = <OuterProduct*>get_shared_scratch(
        ceil_div(row_count * sizeof(OuterProduct), sizeof(vec))
    )
    cdef Py_ssize_t row
    for row in range(row_count):
        terms[row].inputs = v + row * job.weights.input_count
        terms[row].deltas = h + row * job.weights.output_count
        terms[row].row_scale = scales + row
    job.terms = terms
    job.term_count = row_count
    (<PackedMatrix>weights).transposed_generation = 0
    return run_serially(run_weight_update_job, NULL, &job)
