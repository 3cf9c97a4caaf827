"""The two memory layouts: strided rows for activations, and column panels for weights."""

from runtime.simd cimport LANES, ceil_div, vec

cdef enum:
    MAX_PANEL_WIDTH = 8  # in vectors; 8 independent accumulators hide the latency of an FMA


# A row-major float32 matrix that is owned elsewhere.
cdef struct MatrixView:
    float* data  # NULL for an omitted optional array
    Py_ssize_t row_count
    Py_ssize_t column_count
    Py_ssize_t row_stride  # in floats; 0 broadcasts one row


# A matrix of shape (input_count, output_count), split into contiguous panels of adjacent columns.
# `data` has the shape (panel_count, padded input_count, panel_width). The padding, to a multiple
# of LANES in both dimensions, is zero.
cdef struct PanelMatrix:
    vec* data
    Py_ssize_t input_count
    Py_ssize_t output_count
    Py_ssize_t panel_count
    Py_ssize_t panel_stride  # in vectors
    int panel_width  # in vectors
    bint is_training  # multiplications may round differently for different batch sizes
    bint use_16_bits  # multiplications may round their operands to this build's 16-bit format


cdef inline float* get_row(const MatrixView* matrix, Py_ssize_t row) noexcept nogil:
    return matrix.data + row * matrix.row_stride


cdef inline vec* get_panel(const PanelMatrix* matrix, Py_ssize_t panel) noexcept nogil:
    return matrix.data + panel * matrix.panel_stride


cdef inline vec* get_vector(
    const PanelMatrix* matrix, Py_ssize_t row, Py_ssize_t vector
) noexcept nogil:
    """Return the address of the columns from vector * LANES of `row`."""
    cdef unsigned int panel = <unsigned int>vector // <unsigned int>matrix.panel_width
    return get_panel(matrix, panel) + (row - panel) * matrix.panel_width + vector


cdef inline Py_ssize_t get_first_output(const PanelMatrix* matrix, Py_ssize_t panel) noexcept nogil:
    return panel * matrix.panel_width * LANES


cdef inline Py_ssize_t count_vectors(const PanelMatrix* matrix) noexcept nogil:
    """Return the size of `matrix.data`, including the padding."""
    return matrix.panel_count * matrix.panel_stride


cdef inline Py_ssize_t compute_odd_stride(Py_ssize_t column_count) noexcept nogil:
    """Return a row stride in vectors for scratch rows. An odd one avoids cache set conflicts."""
    return ceil_div(column_count, LANES) | 1


cdef inline PanelMatrix plan_panels(
    Py_ssize_t input_count, Py_ssize_t output_count, int partition_count
) noexcept nogil:
    """Choose the widest panels that need little padding and split evenly by `partition_count`.

    The result has no data.
    """
    cdef Py_ssize_t vector_count = ceil_div(output_count, LANES)
    cdef Py_ssize_t min_cost = -1
    cdef Py_ssize_t cost
    cdef int width
    cdef PanelMatrix matrix
    matrix.data = NULL
    matrix.input_count = input_count
    matrix.output_count = output_count
    matrix.is_training = False
    matrix.use_16_bits = False
    matrix.panel_width = vector_count
    if vector_count > MAX_PANEL_WIDTH // 2:
        for width in range(MAX_PANEL_WIDTH, 0, -1):
            cost = ceil_div(vector_count, partition_count * width) * (width + 1)
            if min_cost < 0 or cost < min_cost:
                min_cost = cost
                matrix.panel_width = width
    matrix.panel_count = ceil_div(vector_count, matrix.panel_width)
    matrix.panel_stride = ceil_div(input_count, LANES) * LANES * matrix.panel_width
    return matrix
