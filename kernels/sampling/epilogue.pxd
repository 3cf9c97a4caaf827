"""Bias, activation and sampling. Every matmul applies them to a tile while it is still in cache."""

from libc.stdint cimport uint64_t

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport (
    CACHE_LINE_FLOATS, LANES, ceil_div, fma, load_vector, prefetch_for_write, select_clamped,
    select_less, splat, store_vector, vec, vector_sqrt,
)
from runtime.vector_math cimport relu, sigmoid, softplus
from sampling.rng cimport draw_normal, draw_uniform, split_key

cdef enum Activation:
    IDENTITY, SIGMOID, TANH, RELU, SOFTPLUS

cdef enum Noise:
    NO_NOISE, BERNOULLI, GAUSSIAN, DROPOUT, SPIN, RECTIFIED, UNIFORM

cdef enum:
    UNITS_PER_SEGMENT = 4096  # threads split long rows into segments


# Every array is optional, and NULL if omitted.
cdef struct EpilogueArgs:
    Activation activation
    Noise noise
    float keep_probability  # of dropout
    uint64_t key
    MatrixView bias  # IN (row_count, unit_count); a shared bias has a row stride of 0
    MatrixView forward_output  # IN (row_count, unit_count); selects the backward pass
    MatrixView mean  # OUT (row_count, unit_count)
    MatrixView sample  # OUT (row_count, unit_count)
    MatrixView clamp  # IN (row_count, unit_count); overrides the outputs, except where it is NaN
    const float* betas  # IN (row_count,): inverse temperatures
    const float* base_bias  # IN (unit_count,): the pre-activations at beta = 0
    const uint64_t* row_seeds  # IN (row_count,): replace the row indices in the random hash


cdef struct EpilogueJob:
    MatrixView preactivations  # IN (row_count, unit_count)
    EpilogueArgs epilogue


cdef inline tuple get_activation_names():
    """Return the Python names, in the order of `Activation`."""
    return "identity", "sigmoid", "tanh", "relu", "softplus"


cdef inline tuple get_noise_names():
    """Return the Python names, in the order of `Noise`."""
    return "none", "bernoulli", "gaussian", "dropout", "spin", "rectified", "uniform"


cdef inline vec apply_activation(Activation activation, vec preactivation) noexcept nogil:
    if activation == SIGMOID:
        return sigmoid(preactivation)
    if activation == TANH:
        return fma(sigmoid(preactivation + preactivation), splat(2), splat(-1))
    if activation == RELU:
        return relu(preactivation)
    if activation == SOFTPLUS:
        return softplus(preactivation)
    return preactivation


cdef inline vec compute_derivative(Activation activation, vec mean) noexcept nogil:
    """Return the derivative of the activation, given its output."""
    if activation == SIGMOID:
        return mean * (splat(1) - mean)
    if activation == TANH:
        return splat(1) - mean * mean
    if activation == RELU:
        return select_less(splat(0), mean, splat(1), splat(0))
    return splat(1)


cdef inline vec apply_noise(
    const EpilogueArgs* epilogue, vec preactivation, vec mean, uint64_t row_key, Py_ssize_t unit
) noexcept nogil:
    cdef vec draw, scaled_mean
    if epilogue.noise == BERNOULLI:
        return select_less(draw_uniform(row_key, unit), mean, splat(1), splat(0))
    if epilogue.noise == GAUSSIAN:
        return mean + draw_normal(row_key, unit)
    if epilogue.noise == DROPOUT:
        draw = draw_uniform(row_key, unit)
        scaled_mean = mean * splat(1 / epilogue.keep_probability)
        return select_less(draw, splat(epilogue.keep_probability), scaled_mean, splat(0))
    if epilogue.noise == SPIN:
        draw = fma(draw_uniform(row_key, unit), splat(2), splat(-1))
        return select_less(draw, mean, splat(1), splat(-1))
    if epilogue.noise == RECTIFIED:
        draw = draw_normal(row_key, unit)
        return relu(fma(draw, vector_sqrt(sigmoid(preactivation)), preactivation))
    if epilogue.noise == UNIFORM:
        return mean + draw_uniform(row_key, unit)
    return mean


cdef inline uint64_t derive_row_key(
    const EpilogueArgs* epilogue, Py_ssize_t row, Py_ssize_t first_unit
) noexcept nogil:
    cdef uint64_t row_seed = <uint64_t>row
    if epilogue.row_seeds != NULL:
        row_seed = epilogue.row_seeds[row]
    # `draw_uniform` hashes only the low 32 bits of a unit index, so the rest goes into the key.
    return split_key(epilogue.key, row_seed + (<uint64_t>first_unit >> 32 << 32))


cdef inline vec load_preactivation(
    const EpilogueArgs* epilogue, const float* source, Py_ssize_t row, Py_ssize_t unit,
    Py_ssize_t remaining,
) noexcept nogil:
    """Load the vector at `source`, and apply the bias and temperature of (row, unit)."""
    cdef vec preactivation = load_vector(source, remaining)
    cdef vec base_bias = splat(0)
    if epilogue.bias.data != NULL:
        preactivation = preactivation + load_vector(get_row(&epilogue.bias, row) + unit, remaining)
    if epilogue.betas != NULL:
        if epilogue.base_bias != NULL:
            base_bias = load_vector(epilogue.base_bias + unit, remaining)
        preactivation = fma(preactivation - base_bias, splat(epilogue.betas[row]), base_bias)
    return preactivation


cdef inline void store_clamped(
    const EpilogueArgs* epilogue, const MatrixView* out, vec value, Py_ssize_t row, Py_ssize_t unit,
    Py_ssize_t remaining,
) noexcept nogil:
    """Store `value` at (row, unit) of `out`. Clamped units get their clamped values instead."""
    cdef vec clamp
    if epilogue.clamp.data != NULL:
        clamp = load_vector(get_row(&epilogue.clamp, row) + unit, remaining)
        value = select_clamped(clamp, clamp, value)
    store_vector(get_row(out, row) + unit, value, remaining)


cdef inline void apply_vector_epilogue(
    const EpilogueArgs* epilogue, Activation activation, const float* source, uint64_t row_key,
    Py_ssize_t row, Py_ssize_t unit, Py_ssize_t remaining,
) noexcept nogil:
    cdef vec preactivation = load_preactivation(epilogue, source, row, unit, remaining)
    cdef vec mean, sample, forward_output
    if epilogue.forward_output.data != NULL:
        forward_output = load_vector(get_row(&epilogue.forward_output, row) + unit, remaining)
        mean = preactivation * compute_derivative(activation, forward_output)
    else:
        mean = apply_activation(activation, preactivation)
    if epilogue.mean.data != NULL:
        store_clamped(epilogue, &epilogue.mean, mean, row, unit, remaining)
    if epilogue.sample.data != NULL:
        sample = apply_noise(epilogue, preactivation, mean, row_key, unit)
        store_clamped(epilogue, &epilogue.sample, sample, row, unit, remaining)


cdef inline void apply_specialized_epilogue(
    EpilogueArgs epilogue, Activation activation, bint is_unconditioned, MatrixView tile,
    Py_ssize_t first_row, Py_ssize_t first_unit,
) noexcept nogil:
    """The body of `apply_tile_epilogue`, for a constant `activation` and `is_unconditioned`."""
    cdef Py_ssize_t tail_start = tile.column_count // LANES * LANES
    cdef Py_ssize_t row, k
    cdef uint64_t row_key
    if is_unconditioned:  # already NULL; as constants, they let the compiler drop their branches
        epilogue.clamp.data = NULL
        epilogue.betas = NULL
    for row in range(tile.row_count):
        row_key = 0
        if epilogue.noise != NO_NOISE:
            row_key = derive_row_key(&epilogue, first_row + row, first_unit)
        for k in range(tail_start // LANES):
            apply_vector_epilogue(
                &epilogue, activation, get_row(&tile, row) + k * LANES, row_key, first_row + row,
                first_unit + k * LANES, LANES,
            )
        if tail_start < tile.column_count:
            apply_vector_epilogue(
                &epilogue, activation, get_row(&tile, row) + tail_start, row_key, first_row + row,
                first_unit + tail_start, tile.column_count - tail_start,
            )


cdef inline void apply_tile_epilogue(
    const EpilogueArgs* epilogue, MatrixView tile, Py_ssize_t first_row, Py_ssize_t first_unit
) noexcept nogil:
    """Write the outputs for a `tile` of pre-activations that starts at (first_row, first_unit)."""
    # Each common case gets its own inlined loop, which keeps its constants in registers.
    cdef bint is_unconditioned = epilogue.clamp.data == NULL and epilogue.betas == NULL
    cdef Activation activation = epilogue.activation
    if is_unconditioned and activation == SIGMOID:
        apply_specialized_epilogue(epilogue[0], SIGMOID, True, tile, first_row, first_unit)
    elif is_unconditioned and activation == TANH:
        apply_specialized_epilogue(epilogue[0], TANH, True, tile, first_row, first_unit)
    elif is_unconditioned and activation == RELU:
        apply_specialized_epilogue(epilogue[0], RELU, True, tile, first_row, first_unit)
    elif is_unconditioned and activation == SOFTPLUS:
        apply_specialized_epilogue(epilogue[0], SOFTPLUS, True, tile, first_row, first_unit)
    elif is_unconditioned and activation == IDENTITY:
        apply_specialized_epilogue(epilogue[0], IDENTITY, True, tile, first_row, first_unit)
    elif activation == SIGMOID:
        apply_specialized_epilogue(epilogue[0], SIGMOID, False, tile, first_row, first_unit)
    else:
        apply_specialized_epilogue(epilogue[0], activation, False, tile, first_row, first_unit)


cdef inline void prefetch_tile_outputs(
    const EpilogueArgs* epilogue, MatrixView tile, Py_ssize_t first_row, Py_ssize_t first_unit
) noexcept nogil:
    """Request ownership of the output cache lines early, since other cores may hold copies."""
    cdef Py_ssize_t row, line, unit
    for row in range(first_row, first_row + tile.row_count):
        for line in range(ceil_div(tile.column_count, CACHE_LINE_FLOATS)):
            unit = first_unit + line * CACHE_LINE_FLOATS
            if epilogue.mean.data != NULL:
                prefetch_for_write(get_row(&epilogue.mean, row) + unit)
            if epilogue.sample.data != NULL:
                prefetch_for_write(get_row(&epilogue.sample, row) + unit)


cdef inline bint run_epilogue_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const EpilogueJob* job = <const EpilogueJob*>job_pointer
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    cdef Py_ssize_t segments_per_row = ceil_div(unit_count, UNITS_PER_SEGMENT)
    cdef Py_ssize_t segment_count = job.preactivations.row_count * segments_per_row
    cdef IndexRange segments = partition_range(segment_count, thread)
    cdef MatrixView tile = MatrixView(data=NULL, row_count=1, column_count=0, row_stride=0)
    cdef Py_ssize_t segment, row, first_unit
    for segment in range(segments.start, segments.stop):
        row = segment // segments_per_row
        first_unit = segment % segments_per_row * UNITS_PER_SEGMENT
        tile.data = get_row(&job.preactivations, row) + first_unit
        tile.column_count = min(unit_count - first_unit, UNITS_PER_SEGMENT)
        apply_tile_epilogue(&job.epilogue, tile, row, first_unit)
    return True
