"""The product of binary or spin rows and a panel, by table lookup (the method of Four Russians).

A table holds the sums of all subsets of GROUP_SIZE weight rows, so one addition replaces
GROUP_SIZE multiply-adds. A spin row adds twice its positive subset, minus the sum of all rows.
"""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from matmul.operands cimport PrefetchRange, advance_prefetch
from matmul.two_valued_rows cimport INPUTS_PER_TABLE, TwoValuedRow, TwoValuedRows, get_table_rows
from runtime.partition cimport IndexRange
from runtime.simd cimport CACHE_LINE_BYTES, align_to_cache_line, ceil_div, fma, splat, vec

cdef enum:
    GROUP_SIZE = 4
    SUBSET_COUNT = 1 << GROUP_SIZE
    GROUPS_PER_TABLE = INPUTS_PER_TABLE // GROUP_SIZE
    MAX_STRIP_WIDTH = 4  # in vectors
    ENTRY_BYTES = 128  # limits a strip too; a table then takes half of a 32 KiB L1 cache
    GROUP_BYTES = SUBSET_COUNT * ENTRY_BYTES
    TABLE_BYTES = GROUPS_PER_TABLE * GROUP_BYTES


# The operands for INPUTS_PER_TABLE inputs.
cdef struct TableOperands:
    const TwoValuedRow* rows  # (row_count,)
    Py_ssize_t row_count
    const vec* weights  # (input_count, width)
    Py_ssize_t input_count  # may exceed INPUTS_PER_TABLE
    int width
    PrefetchRange prefetch
    Py_ssize_t prefetch_stride  # in bytes per group and vector


cdef inline void fill_table(
    char* table, TableOperands* operands, int first_vector, int strip_width
) noexcept nogil:
    """Write the sums of all nonempty subsets to `table`, for one strip, and prefetch."""
    cdef const vec* weights = operands.weights + first_vector
    cdef Py_ssize_t input_count = operands.input_count
    cdef Py_ssize_t width = operands.width
    cdef Py_ssize_t prefetch_stride = operands.prefetch_stride
    cdef PrefetchRange prefetch = operands.prefetch
    cdef vec subsets[SUBSET_COUNT]
    cdef vec* entries
    cdef Py_ssize_t _, j, bit, subset
    for _ in range(GROUPS_PER_TABLE):
        for j in range(strip_width):
            advance_prefetch(&prefetch, prefetch_stride, for_write=False)
            for bit in range(GROUP_SIZE):
                subsets[1 << bit] = weights[bit * width + j] if bit < input_count else splat(0)
                for subset in range(1, 1 << bit):
                    subsets[(1 << bit) + subset] = subsets[subset] + subsets[1 << bit]
            entries = <vec*>table + j
            for subset in range(1, SUBSET_COUNT):
                entries[subset * (ENTRY_BYTES // sizeof(vec))] = subsets[subset]
        table += GROUP_BYTES
        weights += GROUP_SIZE * width
        input_count -= GROUP_SIZE
    operands.prefetch = prefetch


cdef inline void sum_subsets(
    vec* out, const char* table, uint32_t mask, int strip_width
) noexcept nogil:
    """Write the sum of the weight rows that `mask` selects to `out`, of shape (strip_width,)."""
    cdef uint64_t offsets = <uint64_t>mask * ENTRY_BYTES
    cdef const vec* entry
    cdef Py_ssize_t group, j
    for group in range(GROUPS_PER_TABLE):
        entry = <const vec*>(table + (offsets >> group * GROUP_SIZE & GROUP_BYTES - ENTRY_BYTES))
        entry += group * GROUP_BYTES // sizeof(vec)
        for j in range(strip_width):
            out[j] = entry[j] if group == 0 else out[j] + entry[j]


cdef inline void accumulate_strip(
    vec* sums, TableOperands* operands, char* table, int first_vector, int strip_width
) noexcept nogil:
    """Add to the `strip_width` vectors from `first_vector` of each of the operands' rows."""
    cdef vec totals[MAX_STRIP_WIDTH]
    cdef vec tile[MAX_STRIP_WIDTH]
    cdef TwoValuedRow row
    cdef vec* out
    cdef Py_ssize_t index
    cdef Py_ssize_t j
    cdef Py_ssize_t width = operands.width
    cdef const TwoValuedRow* rows = operands.rows
    fill_table(table, operands, first_vector, strip_width)
    sum_subsets(totals, table, 0xFFFFFFFFU, strip_width)
    sums += first_vector
    for index in range(operands.row_count):
        row = rows[index]
        sum_subsets(tile, table, row.mask, strip_width)
        if row.is_spin:
            for j in range(strip_width):
                tile[j] = fma(tile[j], splat(2), -totals[j])
        out = sums + row.index * width
        for j in range(strip_width):
            out[j] = out[j] + tile[j]


cdef inline void accumulate_subset_sums(vec* sums, TableOperands* operands) noexcept nogil:
    """Add the product of the operands to `sums`, of shape (chunk_row_count, width)."""
    cdef char table_bytes[TABLE_BYTES + CACHE_LINE_BYTES]
    cdef char* table = <char*>align_to_cache_line(&table_bytes[0])
    cdef int max_strip_width = min(<int>MAX_STRIP_WIDTH, <int>(ENTRY_BYTES // sizeof(vec)))
    cdef int strip_count = ceil_div(operands.width, max_strip_width)
    cdef int group, strip, first_vector, strip_width
    for group in range(GROUPS_PER_TABLE):  # the empty subsets
        memset(table + group * GROUP_BYTES, 0, ENTRY_BYTES)
    for strip in range(strip_count):
        first_vector = operands.width * strip // strip_count
        strip_width = operands.width * (strip + 1) // strip_count - first_vector
        # A constant width lets the compiler keep the sums in registers.
        if strip_width == 1:
            accumulate_strip(sums, operands, table, first_vector, 1)
        elif strip_width == 2 or max_strip_width == 2:
            accumulate_strip(sums, operands, table, first_vector, 2)
        elif strip_width == 3:
            accumulate_strip(sums, operands, table, first_vector, 3)
        else:
            accumulate_strip(sums, operands, table, first_vector, 4)


ctypedef void (*TableKernel)(vec* sums, TableOperands* operands) noexcept nogil


cdef inline void accumulate_two_valued_rows(
    vec* sums, const TwoValuedRows* rows, IndexRange inputs, const vec* weights, int width,
    PrefetchRange prefetch,
) noexcept nogil:
    """Compute sums += rows[:, inputs] @ weights, where `weights` has one row per input."""
    cdef volatile TableKernel kernel = accumulate_subset_sums  # volatile prevents inlining
    cdef Py_ssize_t first_table = inputs.start // INPUTS_PER_TABLE
    cdef Py_ssize_t table_count = ceil_div(inputs.stop - inputs.start, INPUTS_PER_TABLE)
    cdef Py_ssize_t index
    cdef TableOperands operands
    operands.width = width
    operands.prefetch = prefetch
    operands.prefetch_stride = ceil_div(prefetch.byte_count, table_count * GROUPS_PER_TABLE * width)
    for index in range(table_count):
        operands.rows = get_table_rows(rows, first_table + index)
        operands.row_count = rows.row_counts[first_table + index]
        operands.weights = weights + index * INPUTS_PER_TABLE * width
        operands.input_count = inputs.stop - inputs.start - index * INPUTS_PER_TABLE
        if operands.row_count:
            kernel(sums, &operands)
