"""The cache of an incremental matmul: x @ W = previous_x @ W + (x - previous_x) @ W.

Between Gibbs sweeps fewer units change than are on, so the difference is sparser than x.
"""

from runtime.layout cimport MatrixView, compute_odd_stride, get_row
from runtime.simd cimport LANES, ceil_div, load_vector, splat, vec

cdef enum:
    CALLS_PER_FULL_RECOMPUTATION = 64  # bounds the accumulated rounding error


cdef struct CachedProduct:
    MatrixView x  # INOUT (row_count, input_count): the previous input, padded with zeros
    vec* sums  # INOUT (panel_count, row_count, panel_width): x @ W; NULL disables the cache
    unsigned int* call_counts  # INOUT (row_count,): one per row, so that threads share none


cdef inline bint count_incremental_call(
    const CachedProduct* cache, Py_ssize_t first_row, Py_ssize_t row_count
) noexcept nogil:
    """Count a call for these rows, and return whether it may use their cached product."""
    cdef bint is_valid = cache.call_counts[first_row] % CALLS_PER_FULL_RECOMPUTATION != 0
    cdef Py_ssize_t row
    for row in range(first_row, first_row + row_count):
        cache.call_counts[row] += 1
    return is_valid


cdef inline MatrixView compute_input_changes(
    MatrixView x, const CachedProduct* cache, Py_ssize_t first_row, bint is_valid, vec* out
) noexcept nogil:
    """Write x - cache.x[first_row:] to `out` and return a view of it. Then cache `x`."""
    cdef Py_ssize_t stride = compute_odd_stride(x.column_count)
    cdef vec* previous
    cdef vec value
    cdef Py_ssize_t row, k
    for row in range(x.row_count):
        previous = <vec*>get_row(&cache.x, first_row + row)
        for k in range(ceil_div(x.column_count, LANES)):
            value = load_vector(get_row(&x, row) + k * LANES, x.column_count - k * LANES)
            out[row * stride + k] = value - (previous[k] if is_valid else splat(0))
            previous[k] = value
    return MatrixView(<float*>out, x.row_count, x.column_count, stride * LANES)
