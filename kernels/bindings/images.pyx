"""Bindings for pooling, operations on channels, and image warping."""

from images.bicubic_warp cimport WarpJob, run_warp_job
from images.channelwise cimport (
    ChannelActivation, ChannelJob, get_channel_activation_names, run_combination_job,
    run_moments_job,
)
from images.max_pooling cimport MaxPoolingJob, run_max_pooling_job

cdef enum:
    MAX_MOMENT_GROUPS = 64

cdef tuple CHANNEL_ACTIVATION_NAMES = get_channel_activation_names()


cdef ChannelJob create_channel_job(x, y, Access y_access, coefficients, activation) except *:
    cdef ChannelJob job
    job.x = view_matrix(x, "x", ANY_SIZE, ANY_SIZE, READ)
    job.y = view_optional_matrix(y, "y", job.x.row_count, job.x.column_count, y_access)
    job.coefficients = view_matrix(coefficients, "coefficients", 3, job.x.column_count, READ)
    job.activation = <ChannelActivation>find_choice(
        CHANNEL_ACTIVATION_NAMES, activation, "activation"
    )
    return job


def combine_channels(x, coefficients, *, y=None, activation="identity", out):
    cdef ChannelJob job = create_channel_job(x, y, READ, coefficients, activation)
    job.out = view_matrix(out, "out", job.x.row_count, job.x.column_count, WRITE)
    cdef double work = <double>job.x.row_count * job.x.column_count * LOAD_COST
    launch_job(run_combination_job, &job, sizeof(job), work)


def sum_channel_moments(x, coefficients, *, deltas=None, activation="identity"):
    cdef ChannelJob job = create_channel_job(x, deltas, WRITE, coefficients, activation)
    # Whole cache lines keep the threads' sums apart.
    sums = allocate_aligned(min(job.x.row_count, MAX_MOMENT_GROUPS), 2 * job.x.column_count)
    job.out = view_matrix(sums, "sums", ANY_SIZE, ANY_SIZE, WRITE)
    prevent_replay()
    cdef double work = <double>job.x.row_count * job.x.column_count * LOAD_COST
    launch_job(run_moments_job, &job, sizeof(job), work)
    return sums.sum(axis=0, dtype=np.float64).reshape(2, -1)


def pool_images(images, image_shape, pool_shape, *, pooled, argmax_indices=None):
    launch_max_pooling(images, image_shape, pool_shape, pooled, argmax_indices, False)


def unpool_images(pooled, image_shape, pool_shape, argmax_indices not None, *, images):
    launch_max_pooling(images, image_shape, pool_shape, pooled, argmax_indices, True)


cdef int launch_max_pooling(
    images, image_shape, pool_shape, pooled, argmax_indices, bint is_backward
) except -1:
    cdef MaxPoolingJob job
    job.height, job.width, job.channel_count = image_shape
    job.pool_height, job.pool_width = pool_shape
    if not (0 < job.pool_height <= job.height and 0 < job.pool_width <= job.width):
        raise ValueError(f"pool_shape={pool_shape} does not fit in image_shape={image_shape}")
    job.is_backward = is_backward
    cdef Py_ssize_t image_size = job.height * job.width * job.channel_count
    cdef Py_ssize_t pooled_size = (job.height // job.pool_height) * (job.width // job.pool_width)
    pooled_size *= job.channel_count
    job.images = view_matrix(images, "images", ANY_SIZE, image_size, WRITE if is_backward else READ)
    cdef Py_ssize_t image_count = job.images.row_count
    job.pooled = view_matrix(pooled, "pooled", image_count, pooled_size, WRITE)
    job.argmax_indices = view_optional_matrix(
        argmax_indices, "argmax_indices", image_count, pooled_size, WRITE
    )
    if is_backward and (job.height % job.pool_height or job.width % job.pool_width):
        images[:] = 0  # the pixels that are in no pool
    cdef double work = <double>image_count * image_size * LOAD_COST
    return launch_job(run_max_pooling_job, &job, sizeof(job), work)


def warp_images(images, image_shape, y_coordinates, x_coordinates, out):
    cdef WarpJob job
    job.height, job.width, job.channel_count = image_shape
    cdef Py_ssize_t min_dimension = min(job.height, job.width, job.channel_count)
    cdef Py_ssize_t max_dimension = max(job.height, job.width, job.channel_count)
    if min_dimension < 1 or max_dimension >= 2 ** 20:
        raise ValueError(f"the dimensions of image_shape must be in [1, 2**20), got {image_shape}")
    cdef Py_ssize_t image_size = job.height * job.width * job.channel_count
    job.images = view_matrix(images, "images", ANY_SIZE, image_size, READ)
    cdef Py_ssize_t image_count = job.images.row_count
    job.y_coordinates = view_matrix(y_coordinates, "y_coordinates", image_count, ANY_SIZE, READ)
    cdef Py_ssize_t pixel_count = job.y_coordinates.column_count
    job.x_coordinates = view_matrix(x_coordinates, "x_coordinates", image_count, pixel_count, READ)
    job.out = view_matrix(out, "out", image_count, pixel_count * job.channel_count, WRITE)
    launch_job(
        run_warp_job, &job, sizeof(job), <double>image_count * image_size * 8 * EPILOGUE_COST
    )
