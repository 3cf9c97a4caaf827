"""Static partitioning of a job among threads."""

from runtime.layout cimport PanelMatrix
from runtime.simd cimport ceil_div

cdef enum:
    MIN_ROWS_PER_THREAD = 16  # to amortize each thread's read of all the weights
    PANEL_LOAD_COST = 8  # loading a panel takes about as long as multiplying this many rows by it


# One of the `count` threads that work on a job.
cdef struct ThreadSlot:
    int index
    int count


cdef struct IndexRange:
    Py_ssize_t start
    Py_ssize_t stop  # exclusive


# One thread's rectangle of a grid of panels and rows.
cdef struct WorkPartition:
    IndexRange panels
    IndexRange rows


cdef inline IndexRange split_range(
    Py_ssize_t length, Py_ssize_t index, Py_ssize_t part_count
) noexcept nogil:
    """Return part `index` of range(length), split into `part_count` nearly equal parts."""
    if part_count == 1:  # the divisions would take a tenth of a tiny kernel's time
        return IndexRange(0, length)
    return IndexRange(length * index // part_count, length * (index + 1) // part_count)


cdef inline IndexRange partition_range(Py_ssize_t length, ThreadSlot thread) noexcept nogil:
    return split_range(length, thread.index, thread.count)


cdef inline WorkPartition partition_grid(
    Py_ssize_t panel_count, Py_ssize_t row_count, ThreadSlot thread
) noexcept nogil:
    """Prefer to split by panels, which keeps each weight in the cache of a single core."""
    if thread.count == 1:
        return WorkPartition(IndexRange(0, panel_count), IndexRange(0, row_count))
    cdef Py_ssize_t min_cost = -1
    cdef Py_ssize_t panel_parts = 1
    cdef Py_ssize_t candidate, rows_per_thread, cost
    for candidate in range(min(panel_count, thread.count), 0, -1):
        rows_per_thread = ceil_div(row_count, thread.count // candidate)
        cost = ceil_div(panel_count, candidate) * (rows_per_thread + PANEL_LOAD_COST)
        if min_cost < 0 or cost < min_cost:
            min_cost = cost
            panel_parts = candidate
    cdef Py_ssize_t row_parts = thread.count // panel_parts
    cdef bint is_idle = thread.index >= panel_parts * row_parts
    cdef WorkPartition partition
    partition.panels = split_range(panel_count, thread.index // row_parts, panel_parts)
    partition.rows = split_range(0 if is_idle else row_count, thread.index % row_parts, row_parts)
    return partition


cdef inline WorkPartition partition_by_rows(
    const PanelMatrix* weights, Py_ssize_t row_count, ThreadSlot thread
) noexcept nogil:
    cdef WorkPartition partition
    partition.panels = IndexRange(0, weights.panel_count)
    partition.rows = partition_range(row_count, thread)
    return partition


cdef inline bint is_small_batch(const PanelMatrix* weights, Py_ssize_t batch_size) noexcept nogil:
    return 2 * min(batch_size, weights.input_count) < weights.output_count


cdef inline WorkPartition partition_matmul(
    const PanelMatrix* weights, Py_ssize_t batch_size, Py_ssize_t row_count, ThreadSlot thread
) noexcept nogil:
    """Split by panels, unless the batch is about as large as the weights: then split by rows."""
    if is_small_batch(weights, batch_size) or row_count < MIN_ROWS_PER_THREAD * thread.count:
        return partition_grid(weights.panel_count, row_count, thread)
    return partition_by_rows(weights, row_count, thread)
