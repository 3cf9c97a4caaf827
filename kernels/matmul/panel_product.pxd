"""One compiled copy of `accumulate_product`, which the convolution kernels share."""

from libc.string cimport memset

from matmul.microkernel cimport accumulate_product
from matmul.operands cimport PanelSource
from matmul.row_packing cimport RowChunk
from runtime.layout cimport PanelMatrix, get_panel
from runtime.simd cimport vec

ctypedef void (*PanelMultiplier)(
    vec* sums, const RowChunk* chunk, const vec* panel, int width
) noexcept nogil


cdef inline void accumulate_stored_panel(
    vec* sums, const RowChunk* chunk, const vec* panel, int width
) noexcept nogil:
    accumulate_product(sums, chunk, PanelSource(panel, NULL, 0), width, NULL)


cdef inline void accumulate_panel_product(
    vec* sums, const RowChunk* chunk, const vec* panel, int width
) noexcept nogil:
    cdef volatile PanelMultiplier multiply = accumulate_stored_panel  # volatile prevents inlining
    multiply(sums, chunk, panel, width)


cdef inline void multiply_by_panel(
    vec* out, const RowChunk* chunk, const PanelMatrix* weights, Py_ssize_t panel
) noexcept nogil:
    """Write the product to `out`, of shape (row_count, panel_width)."""
    memset(out, 0, chunk.rows.row_count * weights.panel_width * sizeof(vec))
    accumulate_panel_product(out, chunk, get_panel(weights, panel), weights.panel_width)
