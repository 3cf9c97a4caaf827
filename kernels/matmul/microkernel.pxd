"""The product of one row chunk and one panel, which all tiled kernels share.

The panel is processed in blocks that fit in the L1 cache. A sparse block skips its zero inputs,
and a dense block uses register tiles. Both add the same terms in the same order, so the choice
does not affect the result.

Throughout, `sums` has the shape (row_count, width), where `width` is the panel width in vectors.
"""

from libc.stdint cimport uint64_t

from matmul.int16_microkernel cimport accumulate_int16_product
from matmul.operands cimport PanelSource, PrefetchRange, advance_prefetch, plan_block_prefetch
from matmul.row_packing cimport (
    INPUTS_PER_BLOCK, MASK_STRIDE, ROWS_PER_CHUNK, RowChunk, has_two_valued_rows,
)
from matmul.subset_sums cimport accumulate_two_valued_rows
from matmul.transpose cimport transpose_block
from runtime.layout cimport MAX_PANEL_WIDTH, MatrixView, get_row
from runtime.partition cimport IndexRange
from runtime.simd cimport (
    BUILD_HAS_BFLOAT16, BUILD_HAS_INT16, CACHE_LINE_BYTES, LANES, REGISTER_COUNT,
    align_to_cache_line, ceil_div, clobber_registers, count_trailing_zeros, fma, fma_bfloat16,
    fma_in_place, keep_in_register, pack_bfloat16, splat, vec,
)

cdef enum:
    MAX_TILE_HEIGHT = 8


# The operands for one block of at most INPUTS_PER_BLOCK inputs.
cdef struct BlockOperands:
    MatrixView x  # (row_count, input_count)
    const uint64_t* masks  # this block's row of `RowChunk.masks`
    const vec* weights  # (input_count, width)
    PrefetchRange prefetch
    bint prefetches_for_write
    Py_ssize_t prefetch_stride  # in bytes per iteration of a tile's inner loop


cdef inline void accumulate_sparse_row(
    vec* sums, const BlockOperands* block, Py_ssize_t row, int width, bint use_bfloat16
) noexcept nogil:
    """Add the products of the nonzero inputs of `row` to sums[row]."""
    cdef vec tile[MAX_PANEL_WIDTH]
    cdef vec value
    cdef const float* x = get_row(&block.x, row)
    cdef uint64_t mask = block.masks[row]
    cdef Py_ssize_t k
    cdef int j
    for j in range(width):
        tile[j] = splat(0)
    while mask:
        k = count_trailing_zeros(mask)
        mask &= mask - 1
        value = splat(x[k])
        for j in range(width):
            if use_bfloat16:
                tile[j] = fma_bfloat16(value, block.weights[k * width + j], tile[j])
            else:
                tile[j] = fma(value, block.weights[k * width + j], tile[j])
    for j in range(width):
        sums[row * width + j] = sums[row * width + j] + tile[j]


cdef inline void accumulate_dense_tile(
    vec* sums, BlockOperands* block, Py_ssize_t row, int tile_height, int first_vector,
    int tile_width, int width, bint use_bfloat16,
) noexcept nogil:
    """Add to the tile of `sums` that starts at (row, first_vector), and advance the prefetch."""
    cdef vec tile[MAX_TILE_HEIGHT][MAX_PANEL_WIDTH]
    cdef vec values[MAX_TILE_HEIGHT]
    cdef vec weight
    cdef Py_ssize_t k
    cdef int i, j
    clobber_registers()
    for i in range(tile_height):
        for j in range(tile_width):
            tile[i][j] = splat(0)
    for k in range(block.x.column_count):
        advance_prefetch(&block.prefetch, block.prefetch_stride, block.prefetches_for_write)
        for i in range(tile_height):
            values[i] = splat(get_row(&block.x, row + i)[k])
        for j in range(tile_width):
            weight = block.weights[k * width + first_vector + j]
            keep_in_register(weight)
            for i in range(tile_height):
                if use_bfloat16:
                    tile[i][j] = fma_bfloat16(values[i], weight, tile[i][j])
                else:
                    tile[i][j] = fma_in_place(values[i], weight, tile[i][j])
    sums += row * width + first_vector
    for i in range(tile_height):
        for j in range(tile_width):
            sums[i * width + j] = sums[i * width + j] + tile[i][j]


cdef inline Py_ssize_t accumulate_dense_rows(
    vec* sums, BlockOperands* block, Py_ssize_t row, int tile_height, int tile_width, int width,
    bint use_bfloat16,
) noexcept nogil:
    """Add as many full tiles as fit from `row` on, and return the first unprocessed row."""
    while row + tile_height <= block.x.row_count:
        accumulate_dense_tile(sums, block, row, tile_height, 0, tile_width, width, use_bfloat16)
        if tile_width < width:
            accumulate_dense_tile(
                sums, block, row, tile_height, tile_width, width - tile_width, width, use_bfloat16
            )
        row += tile_height
    return row


cdef inline void accumulate_block(
    vec* sums, BlockOperands block, int width, bint use_bfloat16
) noexcept nogil:
    """Add one block's product to `sums`, by the faster method for its density."""
    cdef int tile_width = width if REGISTER_COUNT == 32 or width <= 4 else (width + 1) // 2
    # The accumulators take at most 3/4 of the registers. The rest hold one broadcast input per
    # row, and one vector of weights.
    cdef int tile_height = min(<int>MAX_TILE_HEIGHT, REGISTER_COUNT * 3 // 4 // tile_width)
    tile_height = min(tile_height, (REGISTER_COUNT - 1) // (tile_width + 1))

    cdef Py_ssize_t nonzero_count = <Py_ssize_t>block.masks[<int>ROWS_PER_CHUNK]
    cdef Py_ssize_t value_count = block.x.row_count * block.x.column_count
    cdef Py_ssize_t row = 0
    cdef Py_ssize_t row_iterations
    # Finding a nonzero value in the mask costs about as much as 4 FMAs.
    if nonzero_count > 1 and nonzero_count * (width + 4) > value_count * width:
        row_iterations = value_count * ceil_div(width, tile_width)
        block.prefetch_stride = min(
            <int>CACHE_LINE_BYTES, ceil_div(block.prefetch.byte_count * tile_height, row_iterations)
        )
        row = accumulate_dense_rows(sums, &block, row, tile_height, tile_width, width, use_bfloat16)
        row = accumulate_dense_rows(
            sums, &block, row, (tile_height + 1) // 2, tile_width, width, use_bfloat16
        )
    while row < block.x.row_count:
        if block.masks[row]:
            accumulate_sparse_row(sums, &block, row, width, use_bfloat16)
        row += 1


cdef inline void pack_bfloat16_weights(
    vec* out, Py_ssize_t packed_row_count, const vec* weights, Py_ssize_t remaining_rows, int width
) noexcept nogil:
    """Pack pairs of weight rows that are LANES apart, to match `pack_bfloat16_rows`."""
    cdef Py_ssize_t k, low_row, high_row
    cdef vec high
    cdef int j
    for k in range(packed_row_count):
        low_row = k + k // LANES * LANES
        high_row = low_row + LANES
        for j in range(width):
            high = weights[high_row * width + j] if high_row < remaining_rows else splat(0)
            out[k * width + j] = pack_bfloat16(weights[low_row * width + j], high)


cdef inline void accumulate_blocks(
    vec* sums, const RowChunk* chunk, PanelSource panel, int width, const PrefetchRange* prefetch
) noexcept nogil:
    """The body of `accumulate_product`, for a constant `width`."""
    # Holds one block of weights that had to be transposed or converted.
    cdef char staging_bytes[INPUTS_PER_BLOCK * MAX_PANEL_WIDTH * LANES * 4 + CACHE_LINE_BYTES]
    cdef vec* staged = <vec*>align_to_cache_line(&staging_bytes[0])
    cdef Py_ssize_t column_count = chunk.rows.column_count
    cdef bint use_bfloat16 = BUILD_HAS_BFLOAT16 and chunk.use_bfloat16
    cdef Py_ssize_t block_size = (2 if use_bfloat16 else 1) * INPUTS_PER_BLOCK
    cdef Py_ssize_t index, first_column, remaining_rows
    cdef IndexRange squares, inputs
    cdef bint has_lookups
    cdef BlockOperands block
    block.x = chunk.rows
    block.prefetches_for_write = prefetch != NULL
    for index in range(ceil_div(column_count, INPUTS_PER_BLOCK)):
        first_column = index * INPUTS_PER_BLOCK
        block.x.data = chunk.rows.data + first_column
        block.x.column_count = min(column_count - first_column, INPUTS_PER_BLOCK)
        block.masks = chunk.masks + index * MASK_STRIDE
        has_lookups = has_two_valued_rows(chunk, index)
        if not (block.masks[<int>ROWS_PER_CHUNK] or has_lookups):
            continue
        block.weights = panel.data + index * block_size * width
        block.prefetch = plan_block_prefetch(
            panel, width, index * block_size, block_size, chunk.input_count, prefetch
        )

        if panel.untransposed != NULL:
            squares.start = first_column // LANES
            squares.stop = ceil_div(first_column + block.x.column_count, LANES)
            transpose_block(staged, panel.untransposed, panel.index, width, squares, use_bfloat16)
            block.weights = staged
        elif use_bfloat16:
            remaining_rows = chunk.input_count - 2 * first_column
            pack_bfloat16_weights(
                staged, block.x.column_count, block.weights, remaining_rows, width
            )
            block.weights = staged

        if has_lookups:
            inputs = IndexRange(first_column, first_column + block.x.column_count)
            accumulate_two_valued_rows(
                sums, &chunk.two_valued, inputs, block.weights, width, block.prefetch
            )
        if use_bfloat16:
            accumulate_block(sums, block, width, use_bfloat16=True)
        elif block.masks[<int>ROWS_PER_CHUNK]:
            accumulate_block(sums, block, width, use_bfloat16=False)


cdef inline void accumulate_product(
    vec* sums, const RowChunk* chunk, PanelSource panel, int width, const PrefetchRange* prefetch
) noexcept nogil:
    """Compute sums += chunk @ panel.

    sums : INOUT (row_count, width)
    chunk : IN (row_count, input_count)
    panel : IN (input_count, width)
    prefetch : memory to prefetch for writing; NULL prefetches the panel's next block instead
    """
    if BUILD_HAS_INT16 and chunk.quantized.row_count:
        accumulate_int16_product(sums, chunk.quantized, chunk.input_count, panel, width, prefetch)
    # A constant width lets the compiler unroll the tiles into registers.
    if width == 8:
        accumulate_blocks(sums, chunk, panel, 8, prefetch)
    elif width == 7:
        accumulate_blocks(sums, chunk, panel, 7, prefetch)
    elif width == 6:
        accumulate_blocks(sums, chunk, panel, 6, prefetch)
    elif width == 5:
        accumulate_blocks(sums, chunk, panel, 5, prefetch)
    elif width == 4:
        accumulate_blocks(sums, chunk, panel, 4, prefetch)
    elif width == 3:
        accumulate_blocks(sums, chunk, panel, 3, prefetch)
    elif width == 2:
        accumulate_blocks(sums, chunk, panel, 2, prefetch)
    else:
        accumulate_blocks(sums, chunk, panel, 1, prefetch)
