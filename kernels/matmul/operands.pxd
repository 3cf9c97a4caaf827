"""The right operand of a microkernel, and the memory that it prefetches while it computes."""

from runtime.layout cimport PanelMatrix, get_panel
from runtime.simd cimport LANES, prefetch_for_read, prefetch_for_write, vec


# The panel at `data`, or panel `index` of a transpose that is never stored.
cdef struct PanelSource:
    const vec* data
    const PanelMatrix* untransposed  # NULL selects `data`
    Py_ssize_t index


# Three equally long streams of memory.
cdef struct PrefetchRange:
    const char* address  # of the first stream
    Py_ssize_t second_offset  # in bytes from `address`
    Py_ssize_t third_offset
    Py_ssize_t byte_count  # of each stream


cdef inline void prefetch_line(const char* address, bint for_write) noexcept nogil:
    if for_write:
        prefetch_for_write(address)
    else:
        prefetch_for_read(address)


cdef inline void advance_prefetch(
    PrefetchRange* prefetch, Py_ssize_t byte_count, bint for_write
) noexcept nogil:
    """Prefetch the current cache line of each stream, and move all by `byte_count`."""
    prefetch_line(prefetch.address, for_write)
    prefetch_line(prefetch.address + prefetch.second_offset, for_write)
    prefetch_line(prefetch.address + prefetch.third_offset, for_write)
    prefetch.address += byte_count


cdef inline PrefetchRange plan_prefetch(const vec* start, Py_ssize_t vector_count) noexcept nogil:
    """Split one contiguous range into three streams."""
    cdef Py_ssize_t third = vector_count * sizeof(vec) // 3 + 1
    return PrefetchRange(<const char*>start, third, 2 * third, third)


cdef inline const vec* locate_next_transposed_block(
    PanelSource panel, Py_ssize_t first_input, int width
) noexcept nogil:
    """Return the address to prefetch at `first_input` of a transposed panel.

    Such a panel reads one contiguous range of each source panel. The result is at the current
    offset within the next of those ranges.
    """
    cdef const PanelMatrix* source = panel.untransposed
    cdef Py_ssize_t square_column = first_input // LANES + source.panel_width
    cdef Py_ssize_t offset = panel.index * source.panel_width + square_column % source.panel_width
    return get_panel(source, square_column // source.panel_width) + width * LANES * offset


cdef inline PrefetchRange plan_block_prefetch(
    PanelSource panel, int width, Py_ssize_t first_input, Py_ssize_t block_size,
    Py_ssize_t input_count, const PrefetchRange* requested,
) noexcept nogil:
    """Return a block's proportional part of `requested`, or if that is NULL, the next block."""
    cdef PrefetchRange part
    if requested != NULL:
        part = requested[0]
        part.address += requested.byte_count * first_input // input_count
        part.byte_count *= min(block_size, input_count - first_input)
        part.byte_count //= input_count
        return part
    if panel.untransposed != NULL:
        return plan_prefetch(
            locate_next_transposed_block(panel, first_input, width), block_size * width
        )
    return plan_prefetch(panel.data + (first_input + block_size) * width, block_size * width)
