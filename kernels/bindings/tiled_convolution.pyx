"""The launches of a convolution that has a `TileAlgorithm`."""

from images.filter_gradient cimport MAX_GRADIENT_GROUPS, PartialGradients, reduce_filter_gradients
from images.tiled_convolution cimport (
    TiledConvolutionJob, compute_tiled_gradients, convolve_tiles, count_tiles, transform_filters,
)
from images.tiles cimport TiledImages
from matmul.row_packing cimport selects_16_bits
from matmul.strided_matmul cimport STRIDED_TILE_HEIGHT, STRIDED_TILE_WIDTH

cdef enum:
    TRANSFORMED_VALUES_PER_BLOCK = 32768  # they stay in the L2 cache, unless the weights do not
    MIN_TILES_PER_BLOCK = 48  # amortizes each read of weights that exceed that cache
    MAX_TILES_PER_BLOCK = 96
    MAX_CHANNELS_PER_SLICE = 128  # of a gradient
    MIN_TILES_PER_GROUP = 128  # amortizes a group's inverse filter transform
    POINT_PADDING = 9 * CACHE_LINE_FLOATS  # spreads the points' weights over the cache sets


cdef TiledConvolutionJob create_tiled_job(
    algorithm, input_shape, output_shape, padding, MatrixView inputs, MatrixView outputs
) except *:
    """The shapes are (height, width, channel_count), and `padding` is that of the inputs."""
    cdef TiledConvolutionJob job
    cdef MatrixView filter_transform = view_matrix(
        algorithm.filter_transform, "filter_transform", ANY_SIZE, ANY_SIZE, READ
    )
    job.algorithm.point_count = filter_transform.row_count
    job.algorithm.tap_count = filter_transform.column_count
    job.algorithm.filter_transform = filter_transform.data
    job.algorithm.input_transform = view_optional_matrix(
        algorithm.input_transform, "input_transform", ANY_SIZE, ANY_SIZE, READ
    ).data
    job.algorithm.output_transform = view_optional_matrix(
        algorithm.output_transform, "output_transform", ANY_SIZE, ANY_SIZE, READ
    ).data

    cdef TiledImages tiled
    tiled.images = outputs
    tiled.height, tiled.width, tiled.channel_count = output_shape
    tiled.tile_height, tiled.tile_width = algorithm.output_shape
    tiled.top_padding = 0
    tiled.left_padding = 0
    tiled.y_step = tiled.tile_height
    tiled.x_step = tiled.tile_width
    tiled.tiles_per_row = ceil_div(tiled.width, tiled.x_step)
    tiled.tiles_per_image = ceil_div(tiled.height, tiled.y_step) * tiled.tiles_per_row
    job.outputs = tiled
    tiled.images = inputs
    tiled.height, tiled.width, tiled.channel_count = input_shape
    tiled.tile_height, tiled.tile_width = algorithm.input_shape
    tiled.top_padding, tiled.left_padding = padding
    job.inputs = tiled

    cdef Py_ssize_t values_per_tile = job.algorithm.point_count * (
        job.inputs.channel_count + job.outputs.channel_count
    )
    job.tiles_per_block = TRANSFORMED_VALUES_PER_BLOCK // values_per_tile
    job.tiles_per_block = job.tiles_per_block // STRIDED_TILE_HEIGHT * STRIDED_TILE_HEIGHT
    job.tiles_per_block = min(max(job.tiles_per_block, MIN_TILES_PER_BLOCK), MAX_TILES_PER_BLOCK)
    return job


cdef double estimate_tiled_work(const TiledConvolutionJob* job) noexcept:
    cdef double weight_count = job.inputs.channel_count * job.outputs.channel_count
    return weight_count * job.algorithm.point_count * (count_tiles(job) + job.algorithm.tap_count)


cdef int launch_tiled_convolution(
    TiledConvolutionJob job, PackedMatrix filters, bint is_transposed
) except -1:
    job.filters = filters.panels
    job.is_transposed = is_transposed
    cdef PanelMatrix weights = filters.panels
    weights.input_count = job.inputs.channel_count
    weights.output_count = job.outputs.channel_count
    weights.panel_width = STRIDED_TILE_WIDTH
    weights.panel_count = ceil_div(weights.output_count, STRIDED_TILE_WIDTH * LANES)
    weights.panel_stride = weights.input_count * STRIDED_TILE_WIDTH
    weights.use_16_bits = selects_16_bits(&weights, count_tiles(&job), weights.input_count)
    job.weights_stride = count_vectors(&weights) + POINT_PADDING // LANES
    weights.data = get_launch_scratch(job.algorithm.point_count * job.weights_stride)
    job.point_weights = weights
    return launch_stages(
        transform_filters, convolve_tiles, &job, sizeof(job), estimate_tiled_work(&job)
    )


cdef int launch_tiled_gradient(TiledConvolutionJob job, PackedMatrix out, float scale) except -1:
    job.input_slice_count = ceil_div(job.inputs.channel_count, MAX_CHANNELS_PER_SLICE)
    job.output_slice_count = ceil_div(job.outputs.channel_count, MAX_CHANNELS_PER_SLICE)
    cdef Py_ssize_t group_count = 1
    while (
        group_count * job.input_slice_count * job.output_slice_count < MAX_GRADIENT_GROUPS
        and count_tiles(&job) >= 2 * group_count * MIN_TILES_PER_GROUP
    ):
        group_count *= 2
    if group_count * job.input_slice_count * job.output_slice_count % 2:  # work for two threads
        job.output_slice_count = min(2 * job.output_slice_count, job.outputs.channel_count // LANES)
    job.gradients = create_partial_gradients(out, group_count, scale)
    return launch_stages(
        compute_tiled_gradients, reduce_filter_gradients, &job, sizeof(job),
        estimate_tiled_work(&job),
    )


cdef PartialGradients create_partial_gradients(
    PackedMatrix out, Py_ssize_t group_count, float scale
) except *:
    out.transposed_generation = 0
    cdef vec* data = get_launch_scratch(group_count * count_vectors(&out.panels))
    return PartialGradients(out.panels, data, group_count, scale)
