"""Max-pooling of stored images, in pools that do not overlap."""

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport LANES, ceil_div, load_vector, select_less, splat, store_vector, vec
from runtime.vector_math cimport vector_max


cdef struct MaxPoolingJob:
    MatrixView images  # IN (image_count, height * width * channel_count); OUT in the backward pass
    MatrixView pooled  # OUT (image_count, pooled size); IN the backward pass
    MatrixView argmax_indices  # like `pooled`; optional in the forward pass
    Py_ssize_t height
    Py_ssize_t width
    Py_ssize_t channel_count
    Py_ssize_t pool_height
    Py_ssize_t pool_width
    bint is_backward


cdef inline void process_pool(
    const MaxPoolingJob* job, float* pixels, float* pooled, float* argmax_indices,
    Py_ssize_t remaining,
) noexcept nogil:
    """Process one vector of channels of the pool at `pixels`."""
    cdef vec maximum = load_vector(pooled if job.is_backward else pixels, remaining)
    cdef vec argmax = load_vector(argmax_indices, remaining) if job.is_backward else splat(0)
    cdef vec index = splat(0)
    cdef vec value
    cdef float* pixel
    cdef Py_ssize_t y, x
    for y in range(job.pool_height):
        for x in range(job.pool_width):
            pixel = pixels + (y * job.width + x) * job.channel_count
            if job.is_backward:
                value = (argmax - index) * (argmax - index)
                store_vector(pixel, select_less(value, splat(0.5), maximum, splat(0)), remaining)
            else:
                value = load_vector(pixel, remaining)
                argmax = select_less(maximum, value, index, argmax)
                maximum = vector_max(maximum, value)
            index = index + splat(1)
    if not job.is_backward:
        store_vector(pooled, maximum, remaining)
        if argmax_indices != NULL:
            store_vector(argmax_indices, argmax, remaining)


cdef inline bint run_max_pooling_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef MaxPoolingJob job = (<const MaxPoolingJob*>job_pointer)[0]
    cdef Py_ssize_t pooled_height = job.height // job.pool_height
    cdef Py_ssize_t pooled_width = job.width // job.pool_width
    cdef IndexRange lines = partition_range(job.images.row_count * pooled_height, thread)
    cdef Py_ssize_t line, image, y, x, k, offset
    cdef float* pixels
    cdef float* argmax_indices = NULL
    for line in range(lines.start, lines.stop):
        image = line // pooled_height
        y = line % pooled_height
        pixels = get_row(&job.images, image) + y * job.pool_height * job.width * job.channel_count
        for x in range(pooled_width):
            for k in range(ceil_div(job.channel_count, LANES)):
                offset = (y * pooled_width + x) * job.channel_count + k * LANES
                if job.argmax_indices.data != NULL:
                    argmax_indices = get_row(&job.argmax_indices, image) + offset
                process_pool(
                    &job, pixels + k * LANES, get_row(&job.pooled, image) + offset, argmax_indices,
                    job.channel_count - k * LANES,
                )
            pixels += job.pool_width * job.channel_count
    return True
