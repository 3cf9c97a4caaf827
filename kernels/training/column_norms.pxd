"""The L2 norms of the columns of a weight matrix, and column scaling."""

from runtime.layout cimport MAX_PANEL_WIDTH, PanelMatrix, get_first_output, get_panel
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport (
    LANES, fma, get_nonzero_mask, load_vector, splat, store_vector, vec, vector_sqrt,
)
from runtime.vector_math cimport vector_min


cdef struct ColumnNormJob:
    PanelMatrix weights  # (input_count, output_count): IN, or INOUT when clipping
    float* squared_norms  # OUT (output_count,); NULL selects clipping to `max_norm`
    float max_norm


cdef struct ColumnScaleJob:
    PanelMatrix weights  # IN (input_count, output_count)
    const float* factors  # IN (output_count,)
    PanelMatrix out  # OUT, in the layout of `weights`


cdef inline void sum_column_squares(
    vec* out, const PanelMatrix* weights, Py_ssize_t panel
) noexcept nogil:
    """Write the squared column norms of one `panel` to `out`, of shape (MAX_PANEL_WIDTH,)."""
    cdef const vec* row = get_panel(weights, panel)
    cdef vec sums[MAX_PANEL_WIDTH]
    cdef Py_ssize_t _
    cdef int j
    for j in range(MAX_PANEL_WIDTH):
        sums[j] = splat(0)
    for _ in range(weights.input_count):
        for j in range(MAX_PANEL_WIDTH):  # a constant trip count keeps the sums in registers
            if j < weights.panel_width:
                sums[j] = fma(row[j], row[j], sums[j])
        row += weights.panel_width
    for j in range(MAX_PANEL_WIDTH):
        out[j] = sums[j]


cdef inline void scale_column_vector(
    const PanelMatrix* out, const PanelMatrix* weights, Py_ssize_t panel, Py_ssize_t vector,
    vec factors,
) noexcept nogil:
    """Write LANES columns of `weights`, times `factors`, to `out`, which may be `weights`."""
    cdef const vec* source = get_panel(weights, panel) + vector
    cdef vec* destination = get_panel(out, panel) + vector
    cdef Py_ssize_t width = weights.panel_width
    cdef Py_ssize_t row
    for row in range(weights.input_count):
        destination[row * width] = source[row * width] * factors


cdef inline bint run_column_norm_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const ColumnNormJob* job = <const ColumnNormJob*>job_pointer
    cdef const PanelMatrix* weights = &job.weights
    cdef IndexRange panels = partition_range(weights.panel_count, thread)
    cdef vec sums[MAX_PANEL_WIDTH]
    cdef vec factors
    cdef Py_ssize_t panel, j, output
    for panel in range(panels.start, panels.stop):
        sum_column_squares(sums, weights, panel)
        for j in range(weights.panel_width):
            output = get_first_output(weights, panel) + j * LANES
            if job.squared_norms == NULL:
                factors = vector_min(splat(job.max_norm) / vector_sqrt(sums[j]), splat(1))
                if get_nonzero_mask(factors - splat(1)):
                    scale_column_vector(weights, weights, panel, j, factors)
            elif output < weights.output_count:
                store_vector(job.squared_norms + output, sums[j], weights.output_count - output)
    return True


cdef inline bint run_column_scale_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const ColumnScaleJob* job = <const ColumnScaleJob*>job_pointer
    cdef IndexRange panels = partition_range(job.weights.panel_count, thread)
    cdef vec factors
    cdef Py_ssize_t panel, j, output
    for panel in range(panels.start, panels.stop):
        for j in range(job.weights.panel_width):
            output = get_first_output(&job.weights, panel) + j * LANES
            factors = load_vector(job.factors + output, job.weights.output_count - output)
            scale_column_vector(&job.out, &job.weights, panel, j, factors)
    return True
