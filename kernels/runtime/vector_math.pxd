"""Elementary functions of a vector. The polynomials interpolate at Chebyshev nodes."""

from runtime.simd cimport (
    bitcast_to_float, bitcast_to_uint, convert_to_float, fma, select_less, splat, vec,
)


cdef inline vec vector_abs(vec x) noexcept nogil:
    return bitcast_to_float(bitcast_to_uint(x) & 0x7FFFFFFFU)


cdef inline vec vector_min(vec a, vec b) noexcept nogil:
    """Where either is NaN, the result is b."""
    return select_less(a, b, a, b)


cdef inline vec vector_max(vec a, vec b) noexcept nogil:
    """Where either is NaN, the result is a."""
    return select_less(a, b, b, a)


cdef inline vec relu(vec x) noexcept nogil:
    return vector_max(x, splat(0))  # this order propagates NaN


cdef inline vec evaluate_polynomial(vec x, const float* coefficients, int count) noexcept nogil:
    """Horner's rule on the even and odd powers separately, which halves the dependency chain."""
    cdef vec sums[2]
    cdef int power
    for power in range(count - 1, -1, -1):
        if power >= count - 2:
            sums[power % 2] = splat(coefficients[power])
        else:
            sums[power % 2] = fma(sums[power % 2], x * x, splat(coefficients[power]))
    return fma(sums[1], x, sums[0])


cdef inline vec exp_nonpositive(vec x) noexcept nogil:
    """exp(x) for x <= 0, as 2**exponent * exp(remainder)."""
    x = vector_max(x, splat(-88))  # at -88 the biased exponent, and so the result, is 0
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits. 127 is the bias.
    cdef vec rounded = fma(x, splat(1.4426950408889634), splat(12582912 + 127))
    cdef vec exponent = rounded - splat(12582912 + 127)
    # log(2) is split in two so that the first product is exact.
    cdef vec remainder = fma(exponent, splat(-0.693145751953125), x)
    remainder = fma(exponent, splat(-1.4286068203094173e-06), remainder)
    cdef float[6] coefficients = [1, 1, 0.499993721, 0.16666577, 0.0418756528, 0.00836317775]
    cdef vec power_of_two = bitcast_to_float(bitcast_to_uint(rounded) << 23)
    return evaluate_polynomial(remainder, coefficients, 6) * power_of_two


cdef inline vec vector_log1p(vec x) noexcept nogil:
    """log(1 + x) for x in [0, 1]."""
    cdef float[8] coefficients = [
        0.999999781, -0.499971745, 0.332719284, -0.244747742,
        0.176874767, -0.106850029, 0.0434938998, -0.00837115255,
    ]
    return x * evaluate_polynomial(x, coefficients, 8)


cdef inline vec vector_log(vec x) noexcept nogil:
    """log(x) for positive, normal x."""
    cdef vec exponent = convert_to_float(bitcast_to_uint(x) >> 23) - splat(127)
    cdef vec mantissa = bitcast_to_float((bitcast_to_uint(x) & 0x007FFFFFU) | 0x3F800000U)
    return fma(exponent, splat(0.6931471805599453), vector_log1p(mantissa - splat(1)))


cdef inline vec vector_sin(vec x) noexcept nogil:
    """sin(x) for x in [-pi / 2, pi / 2]."""
    cdef float[5] coefficients = [1, -0.166666579, 0.00833305017, -0.000198090174, 2.60510763e-06]
    return x * evaluate_polynomial(x * x, coefficients, 5)


cdef inline vec sigmoid(vec x) noexcept nogil:
    cdef vec exponential = exp_nonpositive(-vector_abs(x))
    return select_less(x, splat(0), exponential, splat(1)) / (splat(1) + exponential)


cdef inline vec softplus(vec x) noexcept nogil:
    return relu(x) + vector_log1p(exp_nonpositive(-vector_abs(x)))
