"""The product of quantized rows and one panel, whose blocks are quantized as they are read.

An instruction multiplies twice as many int16 as float32 values. Each block's products are summed
exactly, so the result does not depend on how rows are grouped into tiles.
"""

from matmul.operands cimport PanelSource, PrefetchRange, advance_prefetch, plan_block_prefetch
from matmul.quantization cimport (
    PAIRS_PER_BLOCK, QUANTIZED_BLOCK_SIZE, QuantizedRows, quantize_columns,
)
from matmul.transpose cimport transpose_block
from runtime.layout cimport MAX_PANEL_WIDTH
from runtime.partition cimport IndexRange
from runtime.simd cimport (
    CACHE_LINE_BYTES, LANES, align_to_cache_line, bitcast_to_uint, ceil_div, clobber_registers,
    convert_to_float, fma, multiply_add_int16, splat, vec,
)

# 12 accumulators, 2 vectors of weights, 1 broadcast input and 1 product fill 16 registers.
cdef enum:
    INT16_TILE_HEIGHT = 6
    INT16_TILE_WIDTH = 2


# The operands for one block of at most QUANTIZED_BLOCK_SIZE inputs.
cdef struct QuantizedBlock:
    QuantizedRows x  # this block only
    Py_ssize_t pair_count
    int width
    vec* weights  # (width, PAIRS_PER_BLOCK)
    vec weight_scales[MAX_PANEL_WIDTH]
    PrefetchRange prefetch
    Py_ssize_t prefetched_lines  # per tile
    bint prefetches_for_write


cdef inline void accumulate_int16_tile(
    vec* sums, const QuantizedBlock* block, Py_ssize_t row, int tile_height, int first_vector,
    int tile_width,
) noexcept nogil:
    cdef vec tile[INT16_TILE_HEIGHT][INT16_TILE_WIDTH]  # the bits of int32 values
    cdef vec weights[INT16_TILE_WIDTH]
    cdef vec value
    cdef vec* out
    cdef const float* x = block.x.pairs + row * PAIRS_PER_BLOCK
    cdef const vec* columns = block.weights + first_vector * PAIRS_PER_BLOCK
    cdef Py_ssize_t half, k
    cdef int i, j
    clobber_registers()
    for i in range(tile_height):
        for j in range(tile_width):
            tile[i][j] = splat(0)
    for half in range(block.pair_count // 2):
        for k in range(2):  # unrolled, because the loop is limited by instruction dispatch
            for j in range(tile_width):
                weights[j] = columns[j * PAIRS_PER_BLOCK + 2 * half + k]
            for i in range(tile_height):
                value = splat(x[i * PAIRS_PER_BLOCK + 2 * half + k])
                for j in range(tile_width):
                    tile[i][j] = multiply_add_int16(value, weights[j], tile[i][j])
    for i in range(tile_height):
        out = sums + block.x.row_indices[row + i] * block.width + first_vector
        for j in range(tile_width):
            value = convert_to_float(bitcast_to_uint(tile[i][j]))
            value = value * block.weight_scales[first_vector + j]
            out[j] = fma(value, splat(block.x.scales[row + i]), out[j])


cdef inline Py_ssize_t accumulate_int16_rows(
    vec* sums, QuantizedBlock* block, Py_ssize_t row, int tile_height
) noexcept nogil:
    """Add as many full tiles as fit from `row` on, and return the first unprocessed row."""
    cdef Py_ssize_t _
    cdef int tile, first_vector
    while row + tile_height <= block.x.row_count:
        for tile in range(ceil_div(block.width, INT16_TILE_WIDTH)):
            for _ in range(block.prefetched_lines):
                advance_prefetch(&block.prefetch, CACHE_LINE_BYTES, block.prefetches_for_write)
            first_vector = tile * INT16_TILE_WIDTH
            if first_vector + INT16_TILE_WIDTH <= block.width:
                accumulate_int16_tile(sums, block, row, tile_height, first_vector, INT16_TILE_WIDTH)
            else:
                accumulate_int16_tile(sums, block, row, tile_height, first_vector, 1)
        row += tile_height
    return row


cdef inline void quantize_weights(
    QuantizedBlock* block, PanelSource panel, Py_ssize_t first_input, Py_ssize_t count
) noexcept nogil:
    """Fill the weights of `block` and their scales, from `count` rows of `panel`."""
    cdef vec transposed[QUANTIZED_BLOCK_SIZE]
    cdef IndexRange squares = IndexRange(first_input // LANES, ceil_div(first_input + count, LANES))
    cdef const vec* source = transposed
    cdef Py_ssize_t stride = 1
    cdef vec* out
    cdef int j
    for j in range(block.width):
        if panel.untransposed == NULL:
            source = panel.data + first_input * block.width + j
            stride = block.width
        else:
            transpose_block(
                transposed, panel.untransposed, panel.index * block.width + j, 1, squares, False
            )
        out = block.weights + j * PAIRS_PER_BLOCK
        if count == QUANTIZED_BLOCK_SIZE:  # a constant count removes the bounds checks
            block.weight_scales[j] = quantize_columns(out, source, stride, QUANTIZED_BLOCK_SIZE)
        else:
            block.weight_scales[j] = quantize_columns(out, source, stride, count)


cdef inline void accumulate_int16_product(
    vec* sums, QuantizedRows rows, Py_ssize_t input_count, PanelSource panel, int width,
    const PrefetchRange* prefetch,
) noexcept nogil:
    """Compute sums[rows.row_indices] += rows @ panel. See `accumulate_product`."""
    cdef char staging_bytes[PAIRS_PER_BLOCK * MAX_PANEL_WIDTH * LANES * 4 + CACHE_LINE_BYTES]
    cdef Py_ssize_t tile_count = (
        ceil_div(rows.row_count, INT16_TILE_HEIGHT) * ceil_div(width, INT16_TILE_WIDTH)
    )
    cdef Py_ssize_t index, first_input, count, row
    cdef QuantizedBlock block
    block.x = rows
    block.width = width
    block.weights = <vec*>align_to_cache_line(&staging_bytes[0])
    block.prefetches_for_write = prefetch != NULL
    for index in range(ceil_div(input_count, QUANTIZED_BLOCK_SIZE)):
        first_input = index * QUANTIZED_BLOCK_SIZE
        count = min(input_count - first_input, QUANTIZED_BLOCK_SIZE)
        block.pair_count = ceil_div(count, 2 * LANES) * LANES
        block.prefetch = plan_block_prefetch(
            panel, width, first_input, QUANTIZED_BLOCK_SIZE, input_count, prefetch
        )
        block.prefetched_lines = ceil_div(block.prefetch.byte_count, tile_count * CACHE_LINE_BYTES)
        quantize_weights(&block, panel, first_input, count)

        row = accumulate_int16_rows(sums, &block, 0, INT16_TILE_HEIGHT)
        row = accumulate_int16_rows(sums, &block, row, 2)
        accumulate_int16_rows(sums, &block, row, 1)
        block.x.scales += rows.row_count
        block.x.pairs += rows.row_count * PAIRS_PER_BLOCK
