"""Prepares a chunk of input rows once for multiplication by many panels.

Preparation finds the nonzero values of each block of inputs, and converts to 16 bits if requested.
In training, it also finds the binary and spin values.
"""

from libc.math cimport fabsf
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from matmul.quantization cimport (
    PAIRS_PER_BLOCK, QUANTIZED_BLOCK_SIZE, QuantizedRows, quantize_rows,
)
from matmul.two_valued_rows cimport (
    INPUTS_PER_TABLE, TwoValuedRow, TwoValuedRows, append_if_two_valued,
)
from runtime.layout cimport MatrixView, PanelMatrix, get_row
from runtime.simd cimport (
    BUILD_HAS_BFLOAT16, BUILD_HAS_INT16, CACHE_LINE_BYTES, CACHE_LINE_FLOATS, LANES, ceil_div,
    count_set_bits, count_trailing_zeros, get_nonzero_mask, load_vector, pack_bfloat16, vec,
)

cdef enum:
    INPUTS_PER_BLOCK = 64  # one bit each in a uint64 mask
    ROWS_PER_CHUNK = 208  # share one pass over a panel
    MASK_STRIDE = ROWS_PER_CHUNK + 1

# Below these, quantization costs more time than it saves.
cdef enum:
    MIN_INT16_ROWS = 32
    MIN_INT16_INPUTS = 64
    MIN_INT16_OUTPUTS = 96
    MIN_INT16_PERCENT_NONZERO = 55  # of one row; float32 skips the zeros of a sparser one

# A two-valued row is multiplied by lookup from a percentage of nonzero values on. Samples have
# about 50, and a chunk of which only a few rows qualify would not amortize its tables.
cdef enum:
    MIN_ROWS_FOR_BINARY_LOOKUPS = 64
    BINARY_LOOKUP_THRESHOLD = 38
    MIN_ROWS_FOR_SPIN_LOOKUPS = 16
    SPIN_LOOKUP_THRESHOLD = 90
    NO_LOOKUPS = 101


cdef struct RowChunk:
    MatrixView rows  # at most ROWS_PER_CHUNK
    # (block_count, MASK_STRIDE): each row's nonzero mask, and at [ROWS_PER_CHUNK] the block's
    # total number of nonzero values, capped at 1 if it must not use dense tiles
    uint64_t* masks
    bint use_bfloat16  # each value of `rows` then packs two inputs that are LANES apart
    Py_ssize_t input_count  # per row, before bfloat16 packing
    QuantizedRows quantized  # the rows that are multiplied in int16; their masks are zero
    TwoValuedRows two_valued  # the values that are multiplied by lookup; their masks are zero


cdef inline bint selects_16_bits(
    const PanelMatrix* weights, Py_ssize_t row_count, Py_ssize_t input_count
) noexcept nogil:
    """Return whether a product with `weights.output_count` columns uses 16-bit operands.

    `row_count` is that of the whole job, so that the result does not depend on the thread count.
    """
    if not BUILD_HAS_INT16:
        return weights.use_16_bits
    return (
        weights.use_16_bits
        and row_count >= MIN_INT16_ROWS
        and input_count >= MIN_INT16_INPUTS
        and weights.output_count >= MIN_INT16_OUTPUTS
    )


cdef inline int get_lookup_threshold(
    const PanelMatrix* weights, Py_ssize_t row_count
) noexcept nogil:
    """Return the percentage of nonzero values from which a two-valued row uses `subset_sums`.

    Those round differently, and outside training a row's result must not depend on its batch.
    `row_count` is as in `selects_16_bits`.
    """
    if not weights.is_training or row_count < MIN_ROWS_FOR_SPIN_LOOKUPS:
        return NO_LOOKUPS
    if row_count < MIN_ROWS_FOR_BINARY_LOOKUPS:
        return SPIN_LOOKUP_THRESHOLD
    return BINARY_LOOKUP_THRESHOLD


cdef inline Py_ssize_t count_line_vectors(Py_ssize_t byte_count) noexcept nogil:
    """Convert `byte_count` to vectors, rounded up to whole cache lines."""
    return ceil_div(byte_count, CACHE_LINE_BYTES) * (CACHE_LINE_FLOATS // LANES)


cdef inline Py_ssize_t count_mask_vectors(Py_ssize_t input_count) noexcept nogil:
    """Return the size of `RowChunk.masks` in vectors."""
    cdef Py_ssize_t mask_count = ceil_div(input_count, INPUTS_PER_BLOCK) * MASK_STRIDE
    return count_line_vectors(mask_count * sizeof(uint64_t))


cdef inline Py_ssize_t count_two_valued_vectors(Py_ssize_t input_count) noexcept nogil:
    """Return the size of the arrays of `RowChunk.two_valued` in vectors."""
    cdef Py_ssize_t table_bytes = sizeof(Py_ssize_t) + ROWS_PER_CHUNK * sizeof(TwoValuedRow)
    return count_line_vectors(ceil_div(input_count, INPUTS_PER_TABLE) * table_bytes)


cdef inline Py_ssize_t count_chunk_vectors(
    Py_ssize_t input_count, bint use_16_bits
) noexcept nogil:
    """Return the size in vectors of the scratch buffer that `prepare_chunk` needs."""
    cdef Py_ssize_t packed_size = ROWS_PER_CHUNK * (ceil_div(input_count, 2 * LANES) | 1)
    cdef Py_ssize_t block_count = ceil_div(input_count, QUANTIZED_BLOCK_SIZE)
    if BUILD_HAS_INT16:  # for each row, an index, and each block's pairs and scale
        packed_size = ROWS_PER_CHUNK // LANES * (1 + block_count * (PAIRS_PER_BLOCK + 1))
    cdef Py_ssize_t size = count_mask_vectors(input_count) + count_two_valued_vectors(input_count)
    return size + use_16_bits * packed_size


cdef inline MatrixView pack_bfloat16_rows(MatrixView rows, vec* out) noexcept nogil:
    """Pack each two adjacent vectors of `rows` into one of `out`, and return a view of `out`."""
    cdef Py_ssize_t vector_count = ceil_div(rows.column_count, 2 * LANES)
    cdef Py_ssize_t stride = vector_count | 1  # an odd stride avoids cache set conflicts
    cdef Py_ssize_t row, k, remaining
    cdef const float* source
    for row in range(rows.row_count):
        for k in range(vector_count):
            source = get_row(&rows, row) + 2 * k * LANES
            remaining = rows.column_count - 2 * k * LANES
            out[row * stride + k] = pack_bfloat16(
                load_vector(source, remaining), load_vector(source + LANES, remaining - LANES)
            )
    cdef Py_ssize_t column_count = min(
        vector_count * LANES, rows.column_count - (vector_count - 1) * LANES
    )
    return MatrixView(<float*>out, rows.row_count, column_count, stride * LANES)


cdef inline uint64_t compute_block_mask(const float* inputs, Py_ssize_t remaining) noexcept nogil:
    cdef uint64_t mask = 0
    cdef vec values
    cdef int i
    for i in range(INPUTS_PER_BLOCK // LANES):
        if remaining > i * LANES:
            values = load_vector(inputs + i * LANES, remaining - i * LANES)
            mask |= <uint64_t>get_nonzero_mask(values) << (i * LANES)
    return mask


cdef inline bint is_dense_row(
    const MatrixView* rows, const uint64_t* masks, Py_ssize_t row, int min_percent_nonzero
) noexcept nogil:
    cdef Py_ssize_t nonzero_count = 0
    cdef Py_ssize_t block
    for block in range(ceil_div(rows.column_count, INPUTS_PER_BLOCK)):
        nonzero_count += count_set_bits(masks[block * MASK_STRIDE + row])
    return 100 * nonzero_count >= min_percent_nonzero * rows.column_count


cdef inline TwoValuedRows extract_two_valued_rows(
    const MatrixView* rows, uint64_t* masks, int threshold, vec* scratch, bint* is_extracted
) noexcept nogil:
    """Move the two-valued parts of the rows that have few zeros from `masks` to `scratch`.

    is_extracted : INOUT (row_count,), set for each row of which a part is moved
    """
    cdef Py_ssize_t table_count = ceil_div(rows.column_count, INPUTS_PER_TABLE)
    cdef TwoValuedRows out
    out.row_counts = <Py_ssize_t*>scratch
    out.rows = <TwoValuedRow*>(out.row_counts + table_count)
    out.capacity = rows.row_count
    memset(out.row_counts, 0, table_count * sizeof(Py_ssize_t))
    cdef bint is_empty = True
    cdef Py_ssize_t row, table, column
    cdef const float* values
    cdef uint64_t* block_mask
    cdef uint32_t mask
    for row in range(rows.row_count):
        if not is_dense_row(rows, masks, row, threshold):
            continue
        for table in range(table_count):
            column = table * INPUTS_PER_TABLE
            values = get_row(rows, row) + column
            block_mask = masks + column // INPUTS_PER_BLOCK * MASK_STRIDE + row
            mask = <uint32_t>(block_mask[0] >> column % INPUTS_PER_BLOCK)
            if (
                mask
                and fabsf(values[count_trailing_zeros(mask)]) == 1  # rejects real values quickly
                and append_if_two_valued(&out, table, row, values, rows.column_count - column, mask)
            ):
                block_mask[0] ^= <uint64_t>mask << column % INPUTS_PER_BLOCK
                is_extracted[row] = True
                is_empty = False
    if is_empty:
        out.row_counts = NULL
    return out


cdef inline QuantizedRows quantize_dense_rows(
    const MatrixView* rows, uint64_t* masks, vec* scratch, const bint* is_excluded
) noexcept nogil:
    """Quantize the rows that have few zeros into `scratch`, and clear their `masks`."""
    cdef Py_ssize_t scale_count = ROWS_PER_CHUNK * ceil_div(rows.column_count, QUANTIZED_BLOCK_SIZE)
    cdef Py_ssize_t row, block
    cdef QuantizedRows out
    out.row_count = 0
    out.pairs = <float*>scratch
    out.scales = out.pairs + scale_count * PAIRS_PER_BLOCK
    out.row_indices = <int*>(out.scales + scale_count)
    for row in range(rows.row_count):
        if not is_excluded[row] and is_dense_row(rows, masks, row, MIN_INT16_PERCENT_NONZERO):
            out.row_indices[out.row_count] = row
            out.row_count += 1
            for block in range(ceil_div(rows.column_count, INPUTS_PER_BLOCK)):
                masks[block * MASK_STRIDE + row] = 0
    quantize_rows(&out, rows)
    return out


cdef inline void compute_masks(uint64_t* masks, const MatrixView* rows) noexcept nogil:
    cdef Py_ssize_t full_block_count = rows.column_count // INPUTS_PER_BLOCK
    cdef Py_ssize_t tail_length = rows.column_count % INPUTS_PER_BLOCK
    cdef Py_ssize_t block, row
    for row in range(rows.row_count):
        for block in range(full_block_count):
            masks[block * MASK_STRIDE + row] = compute_block_mask(
                get_row(rows, row) + block * INPUTS_PER_BLOCK, INPUTS_PER_BLOCK
            )
        if tail_length:
            masks[full_block_count * MASK_STRIDE + row] = compute_block_mask(
                get_row(rows, row) + full_block_count * INPUTS_PER_BLOCK, tail_length
            )


cdef inline bint has_two_valued_rows(const RowChunk* chunk, Py_ssize_t block) noexcept nogil:
    cdef Py_ssize_t first_table = block * (INPUTS_PER_BLOCK // INPUTS_PER_TABLE)
    cdef Py_ssize_t table_count = ceil_div(chunk.input_count, INPUTS_PER_TABLE)
    cdef const Py_ssize_t* counts = chunk.two_valued.row_counts
    return counts != NULL and counts[first_table] + counts[min(first_table + 1, table_count - 1)]


cdef inline RowChunk prepare_chunk(
    MatrixView rows, bint use_16_bits, int lookup_threshold, vec* scratch
) noexcept nogil:
    """Return a chunk that refers to `rows` and to `scratch`, which it overwrites."""
    cdef vec* two_valued_scratch = scratch + count_mask_vectors(rows.column_count)
    cdef vec* packed_rows = two_valued_scratch + count_two_valued_vectors(rows.column_count)
    cdef RowChunk chunk
    chunk.input_count = rows.column_count
    chunk.use_bfloat16 = BUILD_HAS_BFLOAT16 and use_16_bits
    chunk.rows = pack_bfloat16_rows(rows, packed_rows) if chunk.use_bfloat16 else rows
    chunk.masks = <uint64_t*>scratch
    chunk.quantized = QuantizedRows(0, NULL, NULL, NULL)
    chunk.two_valued = TwoValuedRows(NULL, NULL, 0)
    compute_masks(chunk.masks, &chunk.rows)

    cdef bint is_extracted[ROWS_PER_CHUNK]
    memset(is_extracted, 0, rows.row_count * sizeof(bint))
    if lookup_threshold < NO_LOOKUPS and not chunk.use_bfloat16:
        chunk.two_valued = extract_two_valued_rows(
            &rows, chunk.masks, lookup_threshold, two_valued_scratch, is_extracted
        )
    if BUILD_HAS_INT16 and use_16_bits:
        chunk.quantized = quantize_dense_rows(&rows, chunk.masks, packed_rows, is_extracted)

    cdef Py_ssize_t block, row
    cdef uint64_t nonzero_count
    for block in range(ceil_div(chunk.rows.column_count, INPUTS_PER_BLOCK)):
        nonzero_count = 0
        for row in range(rows.row_count):
            nonzero_count += count_set_bits(chunk.masks[block * MASK_STRIDE + row])
        # Dense tiles would multiply the values of the other kernels again.
        if chunk.quantized.row_count or has_two_valued_rows(&chunk, block):
            nonzero_count = min(nonzero_count, 1)
        chunk.masks[block * MASK_STRIDE + ROWS_PER_CHUNK] = nonzero_count
    return chunk
