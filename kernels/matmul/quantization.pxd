"""Block floating point: int16 values that share one float32 scale.

Each 32-bit lane packs two inputs that are LANES apart, as one instruction multiplies both.
"""

from runtime.layout cimport MatrixView, get_row
from runtime.simd cimport (
    LANES, bitcast_to_float, bitcast_to_uint, ceil_div, count_trailing_zeros, fma, get_lane,
    load_vector, max_magnitude, splat, unzip_even, unzip_odd, vec,
)

cdef enum:
    PAIRS_PER_BLOCK = 64
    QUANTIZED_BLOCK_SIZE = 2 * PAIRS_PER_BLOCK  # inputs that share a scale
    MAX_QUANTIZED_VALUE = 4095  # the sum of a block's products then fits in an int32


# Some rows of a chunk, in int16.
cdef struct QuantizedRows:
    Py_ssize_t row_count
    int* row_indices  # (row_count,): within the chunk
    float* scales  # (block_count, row_count)
    float* pairs  # (block_count, row_count, PAIRS_PER_BLOCK), padded with zeros to whole vectors


cdef inline vec get_min_magnitude() noexcept nogil:
    """Return the lower bound of a block's magnitude, which keeps its reciprocal finite."""
    return splat(1e-30)


cdef inline vec pack_int16(vec low, vec high, vec factors) noexcept nogil:
    """Round low * factors and high * factors to int16, and pack one pair into each lane."""
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
    low = fma(low, factors, splat(12582912))
    high = fma(high, factors, splat(12582912))
    return bitcast_to_float((bitcast_to_uint(low) & 0xFFFFU) | (bitcast_to_uint(high) << 16))


cdef inline float quantize_row_block(
    vec* out, const float* inputs, Py_ssize_t count
) noexcept nogil:
    """Pack `count` adjacent inputs into `out`, and return their scale."""
    cdef vec magnitude = get_min_magnitude()
    cdef Py_ssize_t k, remaining
    cdef int stage
    for k in range(ceil_div(count, LANES)):
        magnitude = max_magnitude(magnitude, load_vector(inputs + k * LANES, count - k * LANES))
    for stage in range(count_trailing_zeros(LANES)):
        magnitude = max_magnitude(
            unzip_even(magnitude, magnitude, stage), unzip_odd(magnitude, magnitude, stage)
        )
    cdef vec factors = splat(MAX_QUANTIZED_VALUE / get_lane(&magnitude, 0))
    for k in range(ceil_div(count, 2 * LANES)):
        remaining = count - 2 * k * LANES
        out[k] = pack_int16(
            load_vector(inputs + 2 * k * LANES, remaining),
            load_vector(inputs + (2 * k + 1) * LANES, remaining - LANES),
            factors,
        )
    return get_lane(&magnitude, 0) * <float>(1.0 / MAX_QUANTIZED_VALUE)


cdef inline void quantize_rows(QuantizedRows* out, const MatrixView* rows) noexcept nogil:
    """Fill `out.scales` and `out.pairs` from the rows `out.row_indices` of `rows`."""
    cdef Py_ssize_t index, block, offset, remaining
    cdef const float* inputs
    cdef vec* pairs
    for index in range(out.row_count):
        for block in range(ceil_div(rows.column_count, QUANTIZED_BLOCK_SIZE)):
            offset = block * out.row_count + index
            pairs = <vec*>(out.pairs + offset * PAIRS_PER_BLOCK)
            inputs = get_row(rows, out.row_indices[index]) + block * QUANTIZED_BLOCK_SIZE
            remaining = rows.column_count - block * QUANTIZED_BLOCK_SIZE
            if remaining >= QUANTIZED_BLOCK_SIZE:  # a constant count removes the bounds checks
                out.scales[offset] = quantize_row_block(pairs, inputs, QUANTIZED_BLOCK_SIZE)
            else:
                out.scales[offset] = quantize_row_block(pairs, inputs, remaining)


cdef inline vec quantize_columns(
    vec* out, const vec* weights, Py_ssize_t stride, Py_ssize_t count
) noexcept nogil:
    """Pack `count` vectors, `stride` apart, into `out`, and return the scale of each lane."""
    cdef vec magnitude = get_min_magnitude()
    cdef vec low, high
    cdef Py_ssize_t k, group, row
    for k in range(count):
        magnitude = max_magnitude(magnitude, weights[k * stride])
    cdef vec factors = splat(MAX_QUANTIZED_VALUE) / magnitude
    for group in range(ceil_div(count, 2 * LANES)):
        for k in range(LANES):
            row = 2 * group * LANES + k
            low = weights[row * stride] if row < count else splat(0)
            high = weights[(row + LANES) * stride] if row + LANES < count else splat(0)
            out[group * LANES + k] = pack_int16(low, high, factors)
    return magnitude * splat(1.0 / MAX_QUANTIZED_VALUE)
