"""Convolution with stride 1 by a fast algorithm, which saves most of the multiplications.

Tiles of the inputs and the filters are transformed to `point_count` points. At each point, the
sum over channels is a matrix product, and the products are transformed to a tile of outputs.
"""

from images.filter_gradient cimport PartialGradients, get_partial_gradient
from images.tiles cimport TileAlgorithm, TiledImages, TransformedBlock, plan_block, transform_tiles
from images.winograd cimport DELTA_TRANSFORM, INPUT_TRANSFORM, OUTPUT_TRANSFORM
from matmul.panel_product cimport multiply_by_panel
from matmul.row_packing cimport NO_LOOKUPS, RowChunk, count_chunk_vectors, prepare_chunk
from matmul.strided_matmul cimport (
    STRIDED_TILE_WIDTH, StridedProduct, describe_product, multiply_strided, transpose_left,
)
from runtime.layout cimport MatrixView, PanelMatrix, get_vector
from runtime.partition cimport IndexRange, ThreadSlot, partition_range, split_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport LANES, ceil_div, splat, transpose_square, vec


# The job of the convolution, of its transpose, and of the filter gradient.
cdef struct TiledConvolutionJob:
    PartialGradients gradients  # only for the gradient
    TileAlgorithm algorithm
    TiledImages inputs  # IN
    TiledImages outputs  # OUT; for the gradient, IN their deltas
    Py_ssize_t tiles_per_block
    # Not for the gradient:
    PanelMatrix filters  # IN (filter_count, tap_count * channel_count)
    bint is_transposed  # the inputs then have `filter_count` channels
    PanelMatrix point_weights  # scratch (input channels, output channels), for the first point
    Py_ssize_t weights_stride  # from one point to the next, in vectors
    # Only for the gradient, which is split into rectangles of channels:
    Py_ssize_t input_slice_count
    Py_ssize_t output_slice_count


# One thread's scratch buffers.
cdef struct TileWorkspace:
    TransformedBlock inputs
    TransformedBlock outputs
    float* staging
    vec* extra


cdef inline TileWorkspace allocate_tile_workspace(
    const TiledConvolutionJob* job, Py_ssize_t input_count, Py_ssize_t output_count,
    Py_ssize_t extra_size,
) noexcept nogil:
    """Return buffers for these channels, and extra vectors. On failure, inputs.data is NULL."""
    cdef TileWorkspace workspace
    workspace.inputs = plan_block(job.tiles_per_block, input_count)
    workspace.outputs = plan_block(job.tiles_per_block, output_count)
    cdef Py_ssize_t inputs_size = job.algorithm.point_count * workspace.inputs.point_stride
    cdef Py_ssize_t outputs_size = job.algorithm.point_count * workspace.outputs.point_stride
    cdef Py_ssize_t staging_size = job.inputs.tile_height * job.inputs.tile_width
    staging_size *= max(input_count, output_count)
    workspace.inputs.data = <float*>get_scratch(
        PRIVATE_SCRATCH, (inputs_size + outputs_size + staging_size) // LANES + extra_size
    )
    workspace.outputs.data = workspace.inputs.data + inputs_size
    workspace.staging = workspace.outputs.data + outputs_size
    workspace.extra = <vec*>(workspace.staging + staging_size)
    return workspace


cdef inline Py_ssize_t count_tiles(const TiledConvolutionJob* job) noexcept nogil:
    return job.inputs.images.row_count * job.inputs.tiles_per_image


cdef inline void gather_filter_squares(
    vec* out, const TiledConvolutionJob* job, Py_ssize_t input_vector, Py_ssize_t output_vector
) noexcept nogil:
    """Fill `out`, of shape (tap_count, LANES inputs), with one vector of outputs."""
    cdef Py_ssize_t tap_count = job.algorithm.tap_count
    cdef Py_ssize_t vectors_per_tap = job.filters.output_count // tap_count // LANES
    cdef Py_ssize_t tap, i
    cdef const vec* source
    for tap in range(tap_count):
        if job.is_transposed:  # a convolution with the reversed filters
            source = get_vector(
                &job.filters, input_vector * LANES,
                (tap_count - 1 - tap) * vectors_per_tap + output_vector,
            )
        else:
            source = get_vector(
                &job.filters, output_vector * LANES, tap * vectors_per_tap + input_vector
            )
        for i in range(LANES):
            out[tap * LANES + i] = source[i * job.filters.panel_width]
        if not job.is_transposed:
            transpose_square(out + tap * LANES)


cdef inline bint transform_filters(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """The first stage of a convolution, which writes `point_weights`."""
    cdef const TiledConvolutionJob* job = <const TiledConvolutionJob*>job_pointer
    cdef const PanelMatrix* weights = &job.point_weights
    cdef Py_ssize_t point_count = job.algorithm.point_count
    cdef Py_ssize_t tap_count = job.algorithm.tap_count
    cdef vec* taps = get_scratch(PRIVATE_SCRATCH, (tap_count + point_count) * LANES)
    if taps == NULL:
        return False
    cdef vec* points = taps + tap_count * LANES
    cdef StridedProduct product = describe_product(
        <float*>points, LANES * LANES, job.algorithm.filter_transform, point_count, tap_count,
        <float*>taps, LANES * LANES, LANES,
    )
    cdef Py_ssize_t input_vector_count = weights.input_count // LANES
    cdef IndexRange blocks = partition_range(weights.panel_count * input_vector_count, thread)
    cdef Py_ssize_t block, input_vector, first_vector, vector, point, i
    cdef vec* out
    for block in range(blocks.start, blocks.stop):
        input_vector = block % input_vector_count
        first_vector = block // input_vector_count * STRIDED_TILE_WIDTH
        for vector in range(first_vector, first_vector + STRIDED_TILE_WIDTH):
            if vector * LANES < weights.output_count:  # the padding repeats the last vector
                gather_filter_squares(taps, job, input_vector, vector)
                multiply_strided(product)
            out = get_vector(weights, input_vector * LANES, vector)
            for point in range(point_count):
                for i in range(LANES):
                    out[i * STRIDED_TILE_WIDTH] = points[point * LANES + i]
                out += job.weights_stride
    return True


cdef inline void multiply_in_16_bits(
    float* out, MatrixView x, const PanelMatrix* weights, vec* scratch
) noexcept nogil:
    """Compute out = x @ weights. `scratch` has a tile of products, and then a chunk."""
    cdef RowChunk chunk = prepare_chunk(
        x, True, NO_LOOKUPS, scratch + x.row_count * STRIDED_TILE_WIDTH
    )
    cdef Py_ssize_t vector_count = weights.output_count // LANES
    cdef Py_ssize_t panel, first_vector, row, j
    for panel in range(weights.panel_count):
        multiply_by_panel(scratch, &chunk, weights, panel)
        first_vector = panel * STRIDED_TILE_WIDTH
        for row in range(x.row_count):
            for j in range(min(vector_count - first_vector, STRIDED_TILE_WIDTH)):
                (<vec*>out)[row * vector_count + first_vector + j] = (
                    scratch[row * STRIDED_TILE_WIDTH + j]
                )


cdef inline void multiply_points(
    const TiledConvolutionJob* job, const TileWorkspace* workspace, Py_ssize_t tile_count
) noexcept nogil:
    cdef PanelMatrix weights = job.point_weights
    cdef MatrixView x = MatrixView(
        workspace.inputs.data, tile_count, weights.input_count, weights.input_count
    )
    cdef float* out = workspace.outputs.data
    cdef StridedProduct product
    cdef Py_ssize_t _
    for _ in range(job.algorithm.point_count):
        if weights.use_16_bits:
            multiply_in_16_bits(out, x, &weights, workspace.extra)
        else:
            product = describe_product(
                out, weights.output_count, x.data, tile_count, weights.input_count,
                <float*>weights.data, STRIDED_TILE_WIDTH * LANES, weights.output_count // LANES,
            )
            product.right_panel_stride = weights.panel_stride * LANES
            multiply_strided(product)
        x.data += workspace.inputs.point_stride
        out += workspace.outputs.point_stride
        weights.data += job.weights_stride


cdef inline IndexRange get_tile_block(
    IndexRange tiles, Py_ssize_t index, Py_ssize_t tiles_per_block
) noexcept nogil:
    cdef Py_ssize_t start = tiles.start + index * tiles_per_block
    return IndexRange(start, min(start + tiles_per_block, tiles.stop))


cdef inline bint convolve_tiles(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """The second stage of a convolution."""
    cdef const TiledConvolutionJob* job = <const TiledConvolutionJob*>job_pointer
    cdef Py_ssize_t extra_size = job.tiles_per_block * STRIDED_TILE_WIDTH
    extra_size += count_chunk_vectors(job.inputs.channel_count, use_16_bits=True)
    cdef TileWorkspace workspace = allocate_tile_workspace(
        job, job.inputs.channel_count, job.outputs.channel_count, extra_size
    )
    if workspace.inputs.data == NULL:
        return False
    cdef IndexRange tiles = partition_range(count_tiles(job), thread)
    cdef IndexRange block
    cdef Py_ssize_t index
    for index in range(ceil_div(tiles.stop - tiles.start, job.tiles_per_block)):
        block = get_tile_block(tiles, index, job.tiles_per_block)
        transform_tiles(
            &job.algorithm, INPUT_TRANSFORM, &job.inputs, block, 0, workspace.inputs,
            workspace.staging,
        )
        multiply_points(job, &workspace, block.stop - block.start)
        transform_tiles(
            &job.algorithm, OUTPUT_TRANSFORM, &job.outputs, block, 0, workspace.outputs,
            workspace.staging,
        )
    return True


cdef inline void store_tap_gradients(
    PanelMatrix gradient, const TiledConvolutionJob* job, TransformedBlock sums,
    IndexRange input_vectors, IndexRange filters, vec* taps,
) noexcept nogil:
    """Apply the transposed filter transform to `sums`. `taps` is scratch for one filter."""
    cdef Py_ssize_t tap_count = job.algorithm.tap_count
    cdef Py_ssize_t vector_count = input_vectors.stop - input_vectors.start
    cdef Py_ssize_t vectors_per_tap = job.inputs.channel_count // LANES
    cdef Py_ssize_t padded_vector_count = gradient.panel_count * gradient.panel_width
    cdef Py_ssize_t row, tap, j
    cdef StridedProduct product = describe_product(
        <float*>taps, sums.channel_count, job.algorithm.filter_transform, tap_count,
        job.algorithm.point_count, sums.data, sums.point_stride, vector_count,
    )
    for row in range(filters.start, filters.stop):
        multiply_strided(transpose_left(product, tap_count))
        product.right += sums.channel_count
        for tap in range(tap_count):
            for j in range(vector_count):
                get_vector(&gradient, row, tap * vectors_per_tap + input_vectors.start + j)[0] = (
                    taps[tap * vector_count + j]
                )
        if input_vectors.start == 0:  # the padding
            for j in range(tap_count * vectors_per_tap, padded_vector_count):
                get_vector(&gradient, row, j)[0] = splat(0)


cdef inline bint compute_gradient_slice(
    const TiledConvolutionJob* job, Py_ssize_t group, IndexRange input_vectors,
    IndexRange output_vectors,
) noexcept nogil:
    """Write one rectangle of channels of one group's partial gradient."""
    cdef Py_ssize_t input_count = (input_vectors.stop - input_vectors.start) * LANES
    cdef IndexRange filters = IndexRange(output_vectors.start * LANES, output_vectors.stop * LANES)
    cdef Py_ssize_t filter_count = filters.stop - filters.start
    cdef TransformedBlock sums = plan_block(filter_count, input_count)
    cdef Py_ssize_t sums_size = job.algorithm.point_count * sums.point_stride // LANES
    cdef TileWorkspace workspace = allocate_tile_workspace(
        job, input_count, filter_count, sums_size + job.algorithm.tap_count * input_count // LANES
    )
    if workspace.inputs.data == NULL:
        return False
    sums.data = <float*>workspace.extra

    cdef IndexRange tiles = split_range(count_tiles(job), group, job.gradients.group_count)
    cdef IndexRange block
    cdef StridedProduct product
    cdef Py_ssize_t index, point
    for index in range(ceil_div(tiles.stop - tiles.start, job.tiles_per_block)):
        block = get_tile_block(tiles, index, job.tiles_per_block)
        transform_tiles(
            &job.algorithm, INPUT_TRANSFORM, &job.inputs, block, input_vectors.start * LANES,
            workspace.inputs, workspace.staging,
        )
        transform_tiles(
            &job.algorithm, DELTA_TRANSFORM, &job.outputs, block, filters.start,
            workspace.outputs, workspace.staging,
        )
        for point in range(job.algorithm.point_count):
            product = describe_product(
                sums.data + point * sums.point_stride, input_count,
                workspace.outputs.data + point * workspace.outputs.point_stride, filter_count,
                block.stop - block.start,
                workspace.inputs.data + point * workspace.inputs.point_stride, input_count,
                input_count // LANES,
            )
            product.accumulates = index > 0
            multiply_strided(transpose_left(product, filter_count))
    store_tap_gradients(
        get_partial_gradient(&job.gradients, group), job, sums, input_vectors, filters,
        workspace.extra + sums_size,
    )
    return True


cdef inline bint compute_tiled_gradients(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """The first stage of the gradient, which writes `gradients.data`."""
    cdef const TiledConvolutionJob* job = <const TiledConvolutionJob*>job_pointer
    cdef Py_ssize_t slice_count = job.input_slice_count * job.output_slice_count
    cdef IndexRange items = partition_range(job.gradients.group_count * slice_count, thread)
    cdef IndexRange input_vectors, output_vectors
    cdef Py_ssize_t item
    for item in range(items.start, items.stop):
        input_vectors = split_range(
            job.inputs.channel_count // LANES, item % job.input_slice_count, job.input_slice_count
        )
        output_vectors = split_range(
            job.outputs.channel_count // LANES, item % slice_count // job.input_slice_count,
            job.output_slice_count,
        )
        if not compute_gradient_slice(job, item // slice_count, input_vectors, output_vectors):
            return False
    return True
