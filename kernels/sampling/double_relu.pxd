"""dReLU units, whose conditional distribution is a mixture of two truncated Gaussians.

On the side with the scale c, a state is c * t or -c * t, where t >= 0 has the unnormalized density
exp(x * t - t**2 / 2). `x` is that side's drive, and M(x) the integral of the density.
"""

from libc.stdint cimport uint64_t

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport (
    LANES, ceil_div, fma, load_vector, mask_tail, select_less, splat, store_vector, sum_lanes, vec,
    vector_sqrt,
)
from runtime.vector_math cimport (
    evaluate_polynomial, exp_nonpositive, relu, sigmoid, softplus, vector_abs, vector_log,
    vector_max,
)
from sampling.epilogue cimport EpilogueArgs, derive_row_key, load_preactivation, store_clamped
from sampling.rng cimport draw_uniform, split_key

cdef enum:
    NEWTON_STEP_COUNT = 3  # reaches the precision of float32


cdef struct DoubleReluJob:
    MatrixView preactivations  # IN (row_count, unit_count)
    EpilogueArgs epilogue  # its activation and noise are ignored
    const float* thresholds  # IN (unit_count,)
    const float* asymmetries  # IN (unit_count,): the logarithm of the positive side's scale
    double* log_partitions  # OUT (row_count,), optional
    # OUT (row_count, 2 * unit_count), optional: the derivatives of the log partition function by
    # the thresholds, and then by the asymmetries
    MatrixView derivatives


cdef struct HalfLine:
    vec drive
    vec log_integral  # log(M(drive))
    vec mean  # of t
    vec log_tail_probability  # that a standard normal variable exceeds -drive


cdef inline vec compute_exponential(vec x) noexcept nogil:
    cdef vec exponential = exp_nonpositive(-vector_abs(x))
    return select_less(x, splat(0), exponential, splat(1) / exponential)


cdef inline vec compute_mills_ratio(vec y) noexcept nogil:
    """M(-y) for y >= 0. The polynomial interpolates at Chebyshev nodes."""
    cdef float[10] coefficients = [
        0.249999977, 0.250004579, 0.23421813, 0.205266866, 0.143996415,
        0.171137528, -0.099630612, 0.260185152, -0.214039058, 0.0521751879,
    ]
    cdef vec t = splat(4) / (splat(4) + y)
    return t * evaluate_polynomial(t, coefficients, 10)


cdef inline HalfLine integrate_half_line(vec drive) noexcept nogil:
    cdef vec root_two_pi = splat(2.5066282746310002)
    cdef vec half_square = drive * drive * splat(0.5)
    cdef vec gaussian = exp_nonpositive(-half_square)
    cdef vec ratio = compute_mills_ratio(vector_abs(drive))
    # M(drive), divided by exp(half_square) if the drive is positive
    cdef vec scaled = select_less(drive, splat(0), ratio, root_two_pi - ratio * gaussian)
    cdef HalfLine side
    side.drive = drive
    side.log_integral = vector_log(scaled) + select_less(drive, splat(0), splat(0), half_square)
    side.mean = relu(drive + select_less(drive, splat(0), splat(1), gaussian) / scaled)
    side.log_tail_probability = (
        vector_log(scaled / root_two_pi) - select_less(drive, splat(0), half_square, splat(0))
    )
    return side


cdef inline vec draw_half_line(vec drive, vec log_tail_probability, vec uniform) noexcept nogil:
    """Draw t by inverting the normal distribution's survival function with Newton's method."""
    cdef vec log_survival = log_tail_probability + vector_log(splat(1) - uniform)
    cdef vec log_half = splat(-0.6931471805599453)
    # By symmetry, only nonnegative quantiles are needed.
    cdef vec complement = vector_max(splat(1) - exp_nonpositive(log_survival), splat(3e-8))
    cdef vec target = select_less(log_survival, log_half, log_survival, vector_log(complement))
    cdef vec quantile = vector_sqrt(relu(splat(2) * (log_half - target)))  # an upper bound
    cdef vec ratio, log_density
    for _ in range(NEWTON_STEP_COUNT):
        ratio = compute_mills_ratio(quantile)
        log_density = fma(quantile * quantile, splat(-0.5), splat(-0.9189385332046727))
        quantile = fma(log_density + vector_log(ratio) - target, ratio, quantile)
    return relu(drive + select_less(log_survival, log_half, quantile, -quantile))


cdef inline vec sample_double_relu_vector(
    const DoubleReluJob* job, Py_ssize_t row, Py_ssize_t unit, uint64_t row_key
) noexcept nogil:
    """Write the outputs of LANES units, and return their log partition functions."""
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    cdef Py_ssize_t remaining = unit_count - unit
    cdef vec preactivation = load_preactivation(
        &job.epilogue, get_row(&job.preactivations, row) + unit, row, unit, remaining
    )
    cdef vec threshold = load_vector(job.thresholds + unit, remaining)
    cdef vec asymmetry = load_vector(job.asymmetries + unit, remaining)
    cdef vec upper_scale = compute_exponential(asymmetry)
    cdef vec lower_scale = splat(1) / upper_scale
    cdef HalfLine upper = integrate_half_line(upper_scale * (preactivation - threshold))
    cdef HalfLine lower = integrate_half_line(-lower_scale * (preactivation + threshold))
    cdef vec log_odds = fma(asymmetry, splat(2), upper.log_integral - lower.log_integral)
    cdef vec upper_probability = sigmoid(log_odds)
    cdef vec upper_mean = upper_probability * upper.mean
    cdef vec lower_mean = (splat(1) - upper_probability) * lower.mean
    cdef vec value, choice

    if job.epilogue.mean.data != NULL:
        value = upper_scale * upper_mean - lower_scale * lower_mean
        store_clamped(&job.epilogue, &job.epilogue.mean, value, row, unit, remaining)
    if job.derivatives.data != NULL:
        value = -upper_scale * upper_mean - lower_scale * lower_mean
        store_vector(get_row(&job.derivatives, row) + unit, value, remaining)
        # The mean of t**2 is 1 + drive * mean.
        value = upper.drive * upper_mean - lower.drive * lower_mean
        value = value + fma(upper_probability, splat(2), splat(-1))
        store_vector(get_row(&job.derivatives, row) + unit_count + unit, value, remaining)
    if job.epilogue.sample.data != NULL:
        choice = draw_uniform(split_key(row_key, 0), unit)
        value = draw_half_line(
            select_less(choice, upper_probability, upper.drive, lower.drive),
            select_less(
                choice, upper_probability, upper.log_tail_probability, lower.log_tail_probability
            ),
            draw_uniform(row_key, unit),
        )
        value = value * select_less(choice, upper_probability, upper_scale, -lower_scale)
        store_clamped(&job.epilogue, &job.epilogue.sample, value, row, unit, remaining)
    value = vector_max(upper.log_integral + asymmetry, lower.log_integral - asymmetry)
    return mask_tail(value + softplus(-vector_abs(log_odds)), remaining)


cdef inline bint run_double_relu_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const DoubleReluJob* job = <const DoubleReluJob*>job_pointer
    cdef IndexRange rows = partition_range(job.preactivations.row_count, thread)
    cdef Py_ssize_t row, k
    cdef uint64_t row_key
    cdef double log_partition
    for row in range(rows.start, rows.stop):
        row_key = derive_row_key(&job.epilogue, row, 0)
        log_partition = 0
        for k in range(ceil_div(job.preactivations.column_count, LANES)):
            log_partition += sum_lanes(sample_double_relu_vector(job, row, k * LANES, row_key))
        if job.log_partitions != NULL:
            job.log_partitions[row] = log_partition
    return True
