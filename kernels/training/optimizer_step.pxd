"""The elementwise update rules: SGD, SGD with momentum, AdamW, RMSProp and Adadelta."""

from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport (
    LANES, ceil_div, fma, load_vector, splat, store_vector, vec, vector_rsqrt,
)
from runtime.vector_math cimport relu


# The hyperparameters that change from step to step.
cdef struct StepVariables:
    float learning_rate
    float l1_threshold
    float first_correction  # AdamW's bias correction: 1 / (1 - momentum**step_count)
    float second_correction  # 1 / (1 - beta2**step_count)


# The moments select the rule: none for SGD, the first for momentum, and both for AdamW. With
# `is_rms_rule`, the first alone selects RMSProp, and both select Adadelta.
cdef struct OptimizerArgs:
    float* values  # INOUT: the parameter
    float* first_moment  # INOUT, in the layout of `values`; optional
    float* second_moment  # INOUT, in the layout of `values`; optional
    StepVariables variables
    const StepVariables* deferred_variables  # IN, optional: replaces `variables`
    bint is_regularized  # otherwise `weight_decay` and `l1_threshold` are ignored
    float weight_decay
    float momentum
    float beta2
    bint is_rms_rule


cdef struct OptimizerJob:
    OptimizerArgs optimizer
    const float* gradient  # IN (value_count,)
    Py_ssize_t value_count


cdef inline OptimizerArgs create_accumulator(float scale) noexcept nogil:
    """Return the rule values += scale * gradient, which is SGD with a negated learning rate."""
    return OptimizerArgs(
        values=NULL,
        first_moment=NULL,
        second_moment=NULL,
        variables=StepVariables(-scale, 0, 1, 1),
        deferred_variables=NULL,
        is_regularized=True,
        weight_decay=0,
        momentum=0,
        beta2=0,
        is_rms_rule=False,
    )


cdef inline OptimizerArgs resolve_optimizer(const OptimizerArgs* optimizer) noexcept nogil:
    """Return a copy of `optimizer` with the values that apply to this call."""
    cdef OptimizerArgs args = optimizer[0]
    if args.deferred_variables != NULL:
        args.variables = args.deferred_variables[0]
        args.deferred_variables = NULL  # the caller may scale the variables of its copy
    if not args.is_regularized:
        args.weight_decay = 0
        args.variables.l1_threshold = 0
    return args


cdef inline vec update_mean_square(
    float* mean_squares, vec value, float decay, Py_ssize_t remaining
) noexcept nogil:
    cdef vec mean_square = load_vector(mean_squares, remaining)
    mean_square = fma(mean_square, splat(decay), value * value * splat(1 - decay))
    store_vector(mean_squares, mean_square, remaining)
    return mean_square


cdef inline vec compute_rms_direction(
    const OptimizerArgs* args, vec gradient, Py_ssize_t offset, Py_ssize_t remaining
) noexcept nogil:
    """The moments are the mean squares of the gradients and, for Adadelta, of the directions."""
    cdef vec mean_square = update_mean_square(
        args.first_moment + offset, gradient, args.beta2, remaining
    )
    if args.second_moment == NULL:
        return gradient * vector_rsqrt(mean_square + splat(1e-16))
    cdef vec epsilon = splat(1e-6)
    cdef vec numerator = load_vector(args.second_moment + offset, remaining) + epsilon
    cdef vec direction = gradient * numerator * vector_rsqrt(numerator * (mean_square + epsilon))
    update_mean_square(args.second_moment + offset, direction, args.beta2, remaining)
    return direction


cdef inline void update_values(
    const OptimizerArgs* optimizer, const float* gradient, Py_ssize_t offset, Py_ssize_t remaining
) noexcept nogil:
    """Update values[offset:offset + remaining] and their moments, given gradient[:remaining]."""
    # No store can alias a copy, so it stays in registers.
    cdef OptimizerArgs args = resolve_optimizer(optimizer)
    cdef StepVariables variables = args.variables
    cdef vec value, direction, first, second, threshold
    while remaining > 0:
        value = load_vector(args.values + offset, remaining)
        direction = load_vector(gradient, remaining)
        if args.is_rms_rule:
            direction = compute_rms_direction(&args, direction, offset, remaining)
        elif args.second_moment != NULL:
            first = load_vector(args.first_moment + offset, remaining)
            first = fma(first - direction, splat(args.momentum), direction)
            second = load_vector(args.second_moment + offset, remaining)
            second = fma(second, splat(args.beta2), direction * direction * splat(1 - args.beta2))
            store_vector(args.first_moment + offset, first, remaining)
            store_vector(args.second_moment + offset, second, remaining)
            second = fma(second, splat(variables.second_correction), splat(1e-16))
            direction = first * splat(variables.first_correction) * vector_rsqrt(second)
        direction = fma(value, splat(args.weight_decay), direction)
        if args.second_moment == NULL and args.first_moment != NULL and not args.is_rms_rule:
            first = load_vector(args.first_moment + offset, remaining)
            direction = fma(first, splat(args.momentum), direction)
            store_vector(args.first_moment + offset, direction, remaining)
        value = fma(direction, splat(-variables.learning_rate), value)
        if variables.l1_threshold != 0:  # soft thresholding
            threshold = splat(variables.l1_threshold)
            value = relu(value - threshold) - relu(-value - threshold)
        store_vector(args.values + offset, value, remaining)
        gradient += LANES
        offset += LANES
        remaining -= LANES


cdef inline void update_vector_range(
    const OptimizerArgs* optimizer, const float* gradient, IndexRange vectors,
    Py_ssize_t value_count,
) noexcept nogil:
    """Update a range of `vectors` of a parameter, given a `gradient` of shape (value_count,)."""
    cdef Py_ssize_t start = vectors.start * LANES
    cdef Py_ssize_t stop = min(vectors.stop * LANES, value_count)
    update_values(optimizer, gradient + start, start, stop - start)


cdef inline bint run_optimizer_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const OptimizerJob* job = <const OptimizerJob*>job_pointer
    cdef IndexRange vectors = partition_range(ceil_div(job.value_count, LANES), thread)
    update_vector_range(&job.optimizer, job.gradient, vectors, job.value_count)
    return True
