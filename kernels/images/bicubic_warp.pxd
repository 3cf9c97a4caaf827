"""Image resampling by Catmull-Rom interpolation, which keeps edges sharp."""

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport (
    LANES, ceil_div, fma, get_lane, load_vector, select_less, splat, store_vector, transpose_square,
    vec,
)
from runtime.vector_math cimport vector_max, vector_min


cdef struct WarpJob:
    MatrixView images  # IN (image_count, height * width * channel_count)
    MatrixView y_coordinates  # IN (image_count, pixel_count): each output pixel's source
    MatrixView x_coordinates  # IN (image_count, pixel_count)
    MatrixView out  # OUT (image_count, pixel_count * channel_count)
    Py_ssize_t height
    Py_ssize_t width
    Py_ssize_t channel_count


# The interpolation filter along one axis, for one output pixel per lane.
cdef struct CubicTaps:
    vec weights[4]  # of the pixels floor - 1 to floor + 2
    vec floor  # of the source coordinate


cdef inline Py_ssize_t clip_index(Py_ssize_t index, Py_ssize_t length) noexcept nogil:
    return min(max(index, 0), length - 1)


cdef inline void compute_taps(CubicTaps* taps, vec coordinate, Py_ssize_t length) noexcept nogil:
    """Fill `taps` for an axis of `length` pixels, clipping `coordinate` to it. NaN becomes 0."""
    coordinate = vector_min(vector_max(splat(0), coordinate), splat(length - 1))
    # Adding 2**23 leaves no fractional bits, which rounds to the nearest integer.
    cdef vec rounded = (coordinate + splat(8388608)) - splat(8388608)
    cdef vec floor = select_less(coordinate, rounded, rounded - splat(1), rounded)
    cdef vec fraction = coordinate - floor
    cdef vec complement = splat(1) - fraction
    taps.weights[0] = splat(-0.5) * fraction * complement * complement
    taps.weights[3] = splat(-0.5) * fraction * fraction * complement
    taps.weights[1] = complement - splat(2) * taps.weights[0] + taps.weights[3]
    taps.weights[2] = fraction - splat(2) * taps.weights[3] + taps.weights[0]
    taps.floor = floor


cdef inline vec interpolate_pixels(
    const float* interleaved, Py_ssize_t padded_width, const CubicTaps* y_taps,
    const CubicTaps* x_taps,
) noexcept nogil:
    """Return one output pixel per lane, from a channel laid out by `interleave_lines`."""
    cdef vec neighbors[16]  # (4 columns, 4 lines)
    cdef const float* corner
    cdef int lane, i, j, y, x
    for lane in range(LANES):
        y = <int>get_lane(&y_taps.floor, lane)
        x = <int>get_lane(&x_taps.floor, lane)
        corner = interleaved + 4 * (y * padded_width + x)
        for i in range(16 // LANES):
            neighbors[i * LANES + lane] = load_vector(corner + i * LANES, LANES)
    for i in range(16 // LANES):
        transpose_square(neighbors + i * LANES)

    cdef vec total = splat(0)
    cdef vec column_sum
    for j in range(4):
        column_sum = splat(0)
        for i in range(4):
            column_sum = fma(neighbors[4 * j + i], y_taps.weights[i], column_sum)
        total = fma(column_sum, x_taps.weights[j], total)

    # Clipping to the range of the four nearest pixels prevents ringing and preserves zeros.
    cdef vec minimum = vector_min(
        vector_min(neighbors[5], neighbors[6]), vector_min(neighbors[9], neighbors[10])
    )
    cdef vec maximum = vector_max(
        vector_max(neighbors[5], neighbors[6]), vector_max(neighbors[9], neighbors[10])
    )
    return vector_min(vector_max(total, minimum), maximum)


cdef inline void interleave_lines(
    float* out, const WarpJob* job, Py_ssize_t image, Py_ssize_t channel
) noexcept nogil:
    """Lay one channel out so that every 4 x 4 neighborhood is contiguous.

    `out` has the shape (height, width + 3, 4), and out[y, x, i] is the pixel (y + i - 1, x - 1),
    clipped to the image.
    """
    cdef Py_ssize_t padded_width = job.width + 3
    cdef Py_ssize_t y, x, offset
    cdef const float* lines[4]
    cdef int i
    for y in range(job.height):
        for i in range(4):
            offset = clip_index(y + i - 1, job.height) * job.width * job.channel_count
            lines[i] = get_row(&job.images, image) + channel + offset
        for x in range(padded_width):
            offset = clip_index(x - 1, job.width) * job.channel_count
            for i in range(4):
                out[4 * x + i] = lines[i][offset]
        out += 4 * padded_width


cdef inline void warp_channel(
    const float* interleaved, const WarpJob* job, Py_ssize_t image, Py_ssize_t channel
) noexcept nogil:
    cdef Py_ssize_t pixel_count = job.y_coordinates.column_count
    cdef Py_ssize_t k, lane, remaining
    cdef CubicTaps y_taps, x_taps
    cdef vec y, x, values
    cdef float* out
    for k in range(ceil_div(pixel_count, LANES)):
        remaining = pixel_count - k * LANES
        y = load_vector(get_row(&job.y_coordinates, image) + k * LANES, remaining)
        compute_taps(&y_taps, y, job.height)
        x = load_vector(get_row(&job.x_coordinates, image) + k * LANES, remaining)
        compute_taps(&x_taps, x, job.width)
        values = interpolate_pixels(interleaved, job.width + 3, &y_taps, &x_taps)
        out = get_row(&job.out, image) + k * LANES * job.channel_count + channel
        if job.channel_count == 1:
            store_vector(out, values, remaining)
        else:
            for lane in range(min(remaining, LANES)):
                out[lane * job.channel_count] = get_lane(&values, lane)


cdef inline bint run_warp_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const WarpJob* job = <const WarpJob*>job_pointer
    cdef Py_ssize_t vector_count = ceil_div(4 * job.height * (job.width + 3), LANES)
    cdef float* interleaved = <float*>get_scratch(PRIVATE_SCRATCH, vector_count)
    if interleaved == NULL:
        return False
    cdef IndexRange images = partition_range(job.images.row_count, thread)
    cdef Py_ssize_t image, channel
    for image in range(images.start, images.stop):
        for channel in range(job.channel_count):
            interleave_lines(interleaved, job, image, channel)
            warp_channel(interleaved, job, image, channel)
    return True
