"""The transforms of Winograd's F(4 x 4, 3 x 3), for one vector of channels (Lavin and Gray, 2016).

The interpolation points are 0, +-sqrt(1/2), +-sqrt(2) and infinity, whose rounding errors are
smaller than those of +-1 and +-2. dbnpipe/backend/tile_algorithms.py has the filter transform.
"""

from runtime.simd cimport fma, splat, vec

cdef enum:
    WINOGRAD_INPUT_SIDE = 6
    WINOGRAD_OUTPUT_SIDE = 4

cdef enum TileTransform:
    INPUT_TRANSFORM  # from 6 inputs to 6 points
    OUTPUT_TRANSFORM  # from 6 points to 4 outputs
    DELTA_TRANSFORM  # its transpose


# Where the vectors of one tile are, in floats.
cdef struct TileView:
    float* data
    Py_ssize_t line_stride
    Py_ssize_t pixel_stride


cdef inline void transform_line(vec* out, const vec* x, TileTransform transform) noexcept nogil:
    cdef vec small_point = splat(0.7071067811865476)
    cdef vec large_point = splat(1.4142135623730951)
    cdef vec small_even, small_odd, large_even, large_odd
    if transform == OUTPUT_TRANSFORM:
        small_even = x[1] + x[2]
        small_odd = (x[1] - x[2]) * small_point
        large_even = x[3] + x[4]
        large_odd = (x[3] - x[4]) * large_point
        out[0] = x[0] + small_even + large_even
        out[1] = small_odd + large_odd
        out[2] = fma(small_even, splat(0.5), large_even + large_even)
        out[3] = fma(small_odd, splat(0.5), fma(large_odd, splat(2), x[5]))
        return
    if transform == INPUT_TRANSFORM:
        small_even = fma(x[2], splat(-2), x[4])
        small_odd = fma(x[1], splat(-2), x[3])
        large_even = fma(x[2], splat(-0.5), x[4])
        large_odd = fma(x[1], splat(-0.5), x[3])
        out[0] = fma(x[2], splat(-2.5), x[0] + x[4])
        out[5] = fma(x[3], splat(-2.5), x[1] + x[5])
    else:
        small_even = fma(x[2], splat(0.5), x[0])
        small_odd = fma(x[3], splat(0.5), x[1])
        large_even = fma(x[2], splat(2), x[0])
        large_odd = fma(x[3], splat(2), x[1])
        out[0] = x[0]
        out[5] = x[3]
    out[1] = fma(small_odd, small_point, small_even)
    out[2] = fma(-small_odd, small_point, small_even)
    out[3] = fma(large_odd, large_point, large_even)
    out[4] = fma(-large_odd, large_point, large_even)


cdef inline void transform_square(
    TileView out, TileView source, TileTransform transform
) noexcept nogil:
    """Apply a constant `transform` to the lines of `source`, and then to the columns."""
    cdef int source_side = WINOGRAD_INPUT_SIDE
    cdef int out_side = WINOGRAD_INPUT_SIDE
    if transform == DELTA_TRANSFORM:
        source_side = WINOGRAD_OUTPUT_SIDE
    elif transform == OUTPUT_TRANSFORM:
        out_side = WINOGRAD_OUTPUT_SIDE
    cdef vec columns[WINOGRAD_INPUT_SIDE][WINOGRAD_INPUT_SIDE]
    cdef vec values[WINOGRAD_INPUT_SIDE]
    cdef vec results[WINOGRAD_INPUT_SIDE]
    cdef int line, column
    for line in range(source_side):
        for column in range(source_side):
            values[column] = (<vec*>(source.data + column * source.pixel_stride))[0]
        transform_line(results, values, transform)
        for column in range(out_side):
            columns[column][line] = results[column]
        source.data += source.line_stride
    for column in range(out_side):
        transform_line(results, columns[column], transform)
        for line in range(out_side):
            (<vec*>(out.data + line * out.line_stride))[0] = results[line]
        out.data += out.pixel_stride
