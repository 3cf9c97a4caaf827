"""Finds the parts of a chunk whose values are all 0 or 1, or all -1 or 1, for `subset_sums`."""

from libc.stdint cimport uint32_t

from runtime.simd cimport LANES, get_nonzero_mask, load_vector, splat, vec
from runtime.vector_math cimport vector_abs

cdef enum:
    INPUTS_PER_TABLE = 32


# INPUTS_PER_TABLE values of one row.
cdef struct TwoValuedRow:
    uint32_t mask  # of the values that are 1
    unsigned short index  # within the chunk
    unsigned short is_spin  # whether the others are -1 instead of 0


cdef struct TwoValuedRows:
    TwoValuedRow* rows  # (table_count, capacity)
    Py_ssize_t* row_counts  # (table_count,); NULL if there are no such rows
    Py_ssize_t capacity


cdef inline TwoValuedRow* get_table_rows(
    const TwoValuedRows* rows, Py_ssize_t table
) noexcept nogil:
    return rows.rows + table * rows.capacity


cdef inline bint append_if_two_valued(
    TwoValuedRows* out, Py_ssize_t table, Py_ssize_t row, const float* values,
    Py_ssize_t remaining, uint32_t nonzero_mask,
) noexcept nogil:
    """Append the `values` of `row` that `table` covers if they qualify, and return whether so.

    `nonzero_mask` is that of `values`, of which `remaining` are left in the row.
    """
    cdef uint32_t not_one_mask = 0
    cdef uint32_t not_unit_mask = 0
    cdef uint32_t valid_mask = 0xFFFFFFFFU >> max(INPUTS_PER_TABLE - remaining, 0)
    cdef vec vector
    cdef int i
    for i in range(INPUTS_PER_TABLE // LANES):
        vector = load_vector(values + i * LANES, remaining - i * LANES)
        not_one_mask |= get_nonzero_mask(vector - splat(1)) << (i * LANES)
        not_unit_mask |= get_nonzero_mask(vector_abs(vector) - splat(1)) << (i * LANES)
    cdef bint is_spin = (nonzero_mask & not_one_mask) != 0
    if is_spin and not_unit_mask & valid_mask:
        return False
    get_table_rows(out, table)[out.row_counts[table]] = TwoValuedRow(~not_one_mask, row, is_spin)
    out.row_counts[table] += 1
    return True
