"""Transposed loads and stores for kernels that process units sequentially.

A row block is up to LANES rows. Transposed, it is one vector per unit, with one row in each lane.
The vector buffers need room for unit_count rounded up to a multiple of LANES.
"""

from libc.stdint cimport uint64_t

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange
from runtime.simd cimport LANES, ceil_div, transpose_square, vec
from sampling.epilogue cimport EpilogueArgs, derive_row_key, load_preactivation, store_clamped
from sampling.rng cimport draw_uniform


cdef inline IndexRange get_row_block(Py_ssize_t block, Py_ssize_t row_count) noexcept nogil:
    return IndexRange(block * LANES, min((block + 1) * LANES, row_count))


cdef inline void load_transposed_preactivations(
    vec* out, EpilogueArgs epilogue, MatrixView source, IndexRange rows
) noexcept nogil:
    """Fill `out` with `rows` of `source`, after the bias and temperature."""
    cdef vec square[LANES]
    cdef Py_ssize_t k, row
    cdef int i
    for k in range(ceil_div(source.column_count, LANES)):
        for i in range(LANES):
            row = min(rows.start + i, rows.stop - 1)  # spare lanes repeat the last row
            square[i] = load_preactivation(
                &epilogue, get_row(&source, row) + k * LANES, row, k * LANES,
                source.column_count - k * LANES,
            )
        transpose_square(square)
        for i in range(LANES):
            out[k * LANES + i] = square[i]


cdef inline void load_transposed(vec* out, MatrixView source, IndexRange rows) noexcept nogil:
    cdef EpilogueArgs no_epilogue
    no_epilogue.bias.data = NULL
    no_epilogue.betas = NULL
    load_transposed_preactivations(out, no_epilogue, source, rows)


cdef inline void draw_transposed_uniforms(
    vec* out, const EpilogueArgs* epilogue, Py_ssize_t draw_count, IndexRange rows
) noexcept nogil:
    """Fill `out` with the first `draw_count` uniform draws of each row."""
    cdef uint64_t row_keys[LANES]
    cdef Py_ssize_t k
    cdef int i
    for i in range(LANES):
        row_keys[i] = derive_row_key(epilogue, min(rows.start + i, rows.stop - 1), 0)
    for k in range(ceil_div(draw_count, LANES)):
        for i in range(LANES):
            out[k * LANES + i] = draw_uniform(row_keys[i], k * LANES)
        transpose_square(out + k * LANES)


cdef inline void store_transposed(
    const vec* source, EpilogueArgs epilogue, MatrixView out, IndexRange rows
) noexcept nogil:
    """Write `source` to `rows` of `out`, applying the clamp."""
    cdef vec square[LANES]
    cdef Py_ssize_t k
    cdef int i
    for k in range(ceil_div(out.column_count, LANES)):
        for i in range(LANES):
            square[i] = source[k * LANES + i]
        transpose_square(square)
        for i in range(rows.stop - rows.start):
            store_clamped(
                &epilogue, &out, square[i], rows.start + i, k * LANES, out.column_count - k * LANES
            )
