"""Bindings for optimizer steps and gradient accumulation, which share their kernels."""

from libc.math cimport pow

from training.optimizer_step cimport OptimizerJob, StepVariables, run_optimizer_job
from training.split_k_update cimport (
    SplitKJob, apply_partial_gradients, compute_partial_gradients, count_row_groups,
)
from training.weight_update cimport (
    OuterProduct, UpdateJob, run_bias_update_job, run_weight_update_job,
)


# A step is applied to each parameter in turn, so its conversion is memoized. Guarded by the GIL.
cdef object last_step = None
cdef OptimizerArgs last_step_args


def apply_optimizer_step(step, parameter, gradient, first_moment=None, second_moment=None):
    global last_step, last_step_args
    if first_moment is None and second_moment is not None:
        raise ValueError("second_moment requires first_moment, got first_moment=None")
    if step is not last_step or step is None:
        last_step_args = parse_optimizer_step(step)
        last_step = step
    if last_step_args.is_rms_rule and first_moment is None:
        raise ValueError("step.is_rms_rule requires first_moment, got first_moment=None")
    update_parameter(last_step_args, parameter, gradient, first_moment, second_moment)


cdef OptimizerArgs parse_optimizer_step(step) except *:
    (
        learning_rate, weight_decay, momentum, beta2, step_count, l1_threshold, variables,
        is_rms_rule,
    ) = check_tuple(step, "step", 8)
    cdef OptimizerArgs optimizer = create_accumulator(0)
    optimizer.weight_decay = weight_decay
    optimizer.momentum = momentum
    optimizer.beta2 = beta2
    optimizer.is_rms_rule = is_rms_rule
    optimizer.variables = StepVariables(
        learning_rate=learning_rate,
        l1_threshold=l1_threshold,
        first_correction=1 / (1 - pow(optimizer.momentum, step_count)),
        second_correction=1 / (1 - pow(optimizer.beta2, step_count)),
    )
    optimizer.deferred_variables = <StepVariables*>view_floats(variables, "variables", 4, READ)
    return optimizer


def accumulate_gradient(out, gradient, float scale=1.0):
    update_parameter(create_accumulator(scale), out, gradient, None, None)


def axpy(float alpha, x, y):
    update_parameter(create_accumulator(alpha), y, x, None, None)


cdef int update_parameter(
    OptimizerArgs optimizer, parameter, gradient, first_moment, second_moment
) except -1:
    """Apply the rule in `optimizer`, whose pointers are set here, for a gradient of any form."""
    cdef bint is_matrix = isinstance(parameter, PackedMatrix)
    cdef PanelMatrix layout  # an input_count of 0 marks a bias
    if is_matrix:
        layout = (<PackedMatrix>parameter).panels
        (<PackedMatrix>parameter).transposed_generation = 0
    else:
        layout.input_count = 0
        layout.output_count = len(parameter)
        optimizer.is_regularized = False
    optimizer.values = view_parameter(parameter, "parameter", &layout, WRITE)
    optimizer.first_moment = view_parameter(first_moment, "first_moment", &layout, WRITE)
    optimizer.second_moment = view_parameter(second_moment, "second_moment", &layout, WRITE)
    if isinstance(gradient, list):
        return update_from_factors(&optimizer, &layout, gradient)
    if isinstance(gradient, tuple):
        return update_embedding(&optimizer, &layout, gradient)

    if not is_matrix:
        gradient = require_float32_rows(gradient)
    elif not isinstance(gradient, PackedMatrix):
        gradient = pack_matrix(gradient)
    cdef OptimizerJob job
    job.optimizer = optimizer
    job.gradient = view_parameter(gradient, "gradient", &layout, READ)
    job.value_count = count_vectors(&layout) * LANES if is_matrix else layout.output_count
    return launch_job(run_optimizer_job, &job, sizeof(job), <double>job.value_count * EPILOGUE_COST)


cdef float* view_parameter(value, str name, const PanelMatrix* layout, Access access) except? NULL:
    """Return the data of a matrix or a bias that has the given `layout`, or NULL for None."""
    if value is None or layout.input_count == 0:
        return view_floats(value, name, layout.output_count, access)
    if not isinstance(value, PackedMatrix):
        raise TypeError(f"{name} must be a PackedMatrix, got {type(value).__name__}")
    check_same_layout(<PackedMatrix>value, name, layout)
    return <float*>(<PackedMatrix>value).panels.data


cdef int update_from_factors(
    const OptimizerArgs* optimizer, const PanelMatrix* layout, list gradient
) except -1:
    """Stack the rows of all GradientFactors in `gradient` into a single update."""
    cdef Py_ssize_t row_count = 0
    for factors in gradient:
        inputs, deltas, _ = check_tuple(factors, "each item of gradient", 3)
        if layout.input_count and type(inputs) is CsrBatch:
            return update_from_sparse_factors(optimizer, layout, gradient)
        row_count += view_matrix(deltas, "deltas", ANY_SIZE, layout.output_count, READ).row_count
    cdef bytearray storage = bytearray(row_count * sizeof(OuterProduct))
    retain_if_recording(storage)
    cdef OuterProduct* terms = <OuterProduct*><char*>storage
    cdef UpdateJob job = UpdateJob(
        terms=terms, term_count=0, weights=layout[0], optimizer=optimizer[0]
    )
    for factors in gradient:
        job.term_count += list_outer_products(terms + job.term_count, <tuple>factors, layout)
    return launch_update(&job)


cdef Py_ssize_t list_outer_products(
    OuterProduct* out, tuple factors, const PanelMatrix* layout
) except -1:
    """Write one term to `out` for each row of `factors`, and return the number of rows."""
    inputs, deltas, scale = factors
    cdef MatrixView delta_rows = view_matrix(deltas, "deltas", ANY_SIZE, layout.output_count, READ)
    cdef Py_ssize_t row_count = delta_rows.row_count
    cdef MatrixView input_rows = delta_rows  # a placeholder for a bias, which reads no inputs
    if layout.input_count:
        input_rows = view_matrix(inputs, "inputs", row_count, layout.input_count, READ)

    cdef float* row_scales = NULL
    cdef float shared_scale = 0
    if cnp.PyArray_Check(scale):
        row_scales = view_floats(scale, "scale", row_count, READ)
    else:
        shared_scale = scale

    cdef Py_ssize_t row
    for row in range(row_count):
        out[row].inputs = get_row(&input_rows, row)
        out[row].deltas = get_row(&delta_rows, row)
        out[row].shared_scale = shared_scale
        out[row].row_scale = NULL if row_scales == NULL else row_scales + row
    return row_count


cdef int launch_update(const UpdateJob* job) except -1:
    """Run `job` directly, or in its split-K form if the batch is large."""
    cdef Py_ssize_t input_count = job.weights.input_count
    cdef Py_ssize_t output_count = job.weights.output_count
    cdef Py_ssize_t max_dimension = max(input_count, output_count)
    cdef SplitKJob split
    cdef CopyJob zeroing
    cdef double work
    if input_count:
        split.worker = run_weight_update_job
        split.value_count = count_vectors(&job.weights) * LANES
        work = <double>input_count * output_count * (job.term_count + LOAD_COST)
    else:
        split.worker = run_bias_update_job
        split.value_count = output_count
        work = <double>job.term_count * output_count * EPILOGUE_COST
    split.group_count = count_row_groups(job.term_count, max_dimension)
    if split.group_count == 1:
        return launch_job(split.worker, job, sizeof(UpdateJob), work)

    cdef Py_ssize_t vector_count = split.group_count * ceil_div(split.value_count, LANES)
    split.update = job[0]
    split.partial_gradients = get_launch_scratch(vector_count)
    split.is_zeroed = get_thread_limit() >= 2 * split.group_count
    if split.is_zeroed:
        zeroing = CopyJob(NULL, <char*>split.partial_gradients, 1, vector_count * sizeof(vec), 0, 0)
        launch_job(run_copy_job, &zeroing, sizeof(zeroing), work=0)
    work = max(work, <double>job.term_count * max_dimension * EPILOGUE_COST)
    return launch_stages(
        compute_partial_gradients, apply_partial_gradients, &split, sizeof(split), work
    )
