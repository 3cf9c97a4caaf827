"""A dense float32 product on one thread, for small operands in any layout.

Unlike `microkernel`, it needs no preparation, which would cost as much as a short product.
"""

from runtime.simd cimport (
    LANES, REGISTER_COUNT, clobber_registers, fma_in_place, prefetch_for_read, splat, vec,
)

cdef enum:
    STRIDED_TILE_HEIGHT = 6
    STRIDED_TILE_WIDTH = REGISTER_COUNT // 8  # in vectors
    DEPTH_PER_BLOCK = 256  # rows of a panel that stay in the L1 cache


# out = left @ right. All strides count floats.
cdef struct StridedProduct:
    float* out  # (row_count, vector_count * LANES)
    Py_ssize_t out_stride
    const float* left  # (row_count, depth)
    Py_ssize_t left_row_stride
    Py_ssize_t left_column_stride
    const float* right  # (depth, vector_count * LANES), in panels of STRIDED_TILE_WIDTH vectors
    Py_ssize_t right_row_stride
    Py_ssize_t right_panel_stride  # STRIDED_TILE_WIDTH * LANES for a row-major matrix
    Py_ssize_t row_count
    Py_ssize_t depth
    Py_ssize_t vector_count
    bint accumulates  # adds to `out`


ctypedef void (*StridedMultiplier)(const StridedProduct* product) noexcept nogil


cdef inline void multiply_strided_rows(
    StridedProduct* product, int height, int width
) noexcept nogil:
    """Compute as many tiles as fit, and remove their rows from `product`."""
    cdef vec tile[STRIDED_TILE_HEIGHT][STRIDED_TILE_WIDTH]
    cdef vec columns[STRIDED_TILE_WIDTH]
    cdef vec value
    cdef vec* out
    cdef const float* left
    cdef const float* right
    cdef Py_ssize_t _
    cdef int i, j
    while product.row_count >= height:
        clobber_registers()
        for i in range(height):
            for j in range(width):
                tile[i][j] = splat(0)
        left = product.left
        right = product.right
        for _ in range(product.depth):
            prefetch_for_read(right + product.right_panel_stride)
            for j in range(width):
                columns[j] = (<const vec*>right)[j]
            for i in range(height):
                value = splat(left[i * product.left_row_stride])
                for j in range(width):
                    tile[i][j] = fma_in_place(value, columns[j], tile[i][j])
            left += product.left_column_stride
            right += product.right_row_stride
        for i in range(height):
            out = <vec*>(product.out + i * product.out_stride)
            for j in range(width):
                out[j] = out[j] + tile[i][j] if product.accumulates else tile[i][j]
        product.out += height * product.out_stride
        product.left += height * product.left_row_stride
        product.row_count -= height


cdef inline void multiply_strided_panel(StridedProduct product, int width) noexcept nogil:
    # Two tiles of 4 rows are faster than one of 6 and one of 2.
    cdef Py_ssize_t deferred_count = 2 if product.row_count % STRIDED_TILE_HEIGHT == 2 else 0
    product.row_count -= 2 * deferred_count
    multiply_strided_rows(&product, STRIDED_TILE_HEIGHT, width)
    product.row_count += 2 * deferred_count
    multiply_strided_rows(&product, 4, width)
    multiply_strided_rows(&product, 1, width)


cdef inline void multiply_strided_blocks(const StridedProduct* product) noexcept nogil:
    cdef StridedProduct part = product[0]
    cdef Py_ssize_t first_depth = 0
    cdef Py_ssize_t vector, remaining
    while first_depth < product.depth:
        part.depth = min(product.depth - first_depth, DEPTH_PER_BLOCK)
        part.left = product.left + first_depth * product.left_column_stride
        vector = 0
        while vector < product.vector_count:
            part.out = product.out + vector * LANES
            part.right = (
                product.right
                + first_depth * product.right_row_stride
                + vector // STRIDED_TILE_WIDTH * product.right_panel_stride
                + vector % STRIDED_TILE_WIDTH * LANES
            )
            remaining = product.vector_count - vector
            if remaining >= STRIDED_TILE_WIDTH:
                multiply_strided_panel(part, STRIDED_TILE_WIDTH)
                vector += STRIDED_TILE_WIDTH
            elif STRIDED_TILE_WIDTH > 2 and remaining >= 2:
                multiply_strided_panel(part, 2)
                vector += 2
            else:
                multiply_strided_panel(part, 1)
                vector += 1
        first_depth += DEPTH_PER_BLOCK
        part.accumulates = True


cdef inline void multiply_strided(StridedProduct product) noexcept nogil:
    # volatile prevents an inlined copy at each call site.
    cdef volatile StridedMultiplier multiply = multiply_strided_blocks
    multiply(&product)


cdef inline StridedProduct describe_product(
    float* out, Py_ssize_t out_stride, const float* left, Py_ssize_t row_count, Py_ssize_t depth,
    const float* right, Py_ssize_t right_stride, Py_ssize_t vector_count,
) noexcept nogil:
    """Return the product of a contiguous `left` and a row-major `right`."""
    return StridedProduct(
        out=out,
        out_stride=out_stride,
        left=left,
        left_row_stride=depth,
        left_column_stride=1,
        right=right,
        right_row_stride=right_stride,
        right_panel_stride=STRIDED_TILE_WIDTH * LANES,
        row_count=row_count,
        depth=depth,
        vector_count=vector_count,
        accumulates=False,
    )


cdef inline StridedProduct transpose_left(
    StridedProduct product, Py_ssize_t stored_stride
) noexcept nogil:
    """Read `left` from an array of shape (depth, row_count), with rows `stored_stride` apart."""
    product.left_row_stride = 1
    product.left_column_stride = stored_stride
    return product
