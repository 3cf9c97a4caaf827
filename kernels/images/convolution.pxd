"""Direct convolution fused with max-pooling, as the product of an image's patches and the filters.

Below, patch_size is filter_height * filter_width * channel_count, and feature_count is
position_count * filter_count.
"""

from libc.string cimport memset

from images.filter_gradient cimport PartialGradients, get_partial_gradient
from images.patches cimport (
    PatchGeometry, count_chunks, count_patch_values, fold_patches, get_chunk_capacity,
    get_chunk_patches, unfold_patches,
)
from matmul.panel_product cimport accumulate_panel_product, multiply_by_panel
from matmul.row_packing cimport (
    NO_LOOKUPS, ROWS_PER_CHUNK, RowChunk, count_chunk_vectors, prepare_chunk, selects_16_bits,
)
from matmul.strided_matmul cimport (
    StridedProduct, describe_product, multiply_strided, transpose_left,
)
from runtime.layout cimport (
    MAX_PANEL_WIDTH, MatrixView, PanelMatrix, get_first_output, get_panel, get_row,
)
from runtime.partition cimport IndexRange, ThreadSlot, partition_range, split_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport LANES, ceil_div, load_vector, select_less, splat, store_vector, vec
from runtime.vector_math cimport vector_max
from sampling.epilogue cimport EpilogueArgs, apply_tile_epilogue

# The transposed convolution splits an image into bands of lines. Adjacent bands both compute the
# patches that they share.
cdef enum:
    MIN_VALUES_PER_BAND = 16384
    MIN_LINES_PER_SHARED_LINE = 16


# The job of three kernels: the convolution, the transposed convolution and the filter gradient.
cdef struct ConvolutionJob:
    PartialGradients gradients  # only for the gradient
    Py_ssize_t filter_slice_count  # only for the gradient; threads may split the filters
    PatchGeometry geometry
    Py_ssize_t filter_count
    # Convolution: IN (patch_size, filter_count). Transposed: IN (filter_count, patch_size).
    PanelMatrix weights
    MatrixView images  # IN (image_count, image_size); not used by the transposed convolution
    MatrixView deltas  # IN (image_count, feature_count); not used by the convolution
    # (image_count, feature_count): each maximum's patch within its pool. An optional OUT of the
    # convolution, and IN for the other two if patches_per_pool > 1.
    MatrixView argmax_indices
    EpilogueArgs epilogue  # not used by the gradient


# One thread's scratch buffers.
cdef struct Workspace:
    MatrixView patches  # (ROWS_PER_CHUNK, patch_size), padded with zeros
    vec* tile  # (ROWS_PER_CHUNK, panel_width)
    vec* chunk_scratch  # for `prepare_chunk`
    vec* extra


cdef inline Workspace allocate_workspace(
    const ConvolutionJob* job, Py_ssize_t extra_size
) noexcept nogil:
    """Return a workspace with `extra_size` extra vectors. On failure, patches.data is NULL."""
    cdef Py_ssize_t patch_size = count_patch_values(&job.geometry)
    cdef Py_ssize_t patch_stride = (ceil_div(patch_size, LANES) + 2 * MAX_PANEL_WIDTH) | 1
    cdef Py_ssize_t max_input_count = max(patch_size, job.filter_count, <Py_ssize_t>ROWS_PER_CHUNK)
    cdef Py_ssize_t patches_size = ROWS_PER_CHUNK * patch_stride
    cdef Py_ssize_t tile_size = ROWS_PER_CHUNK * MAX_PANEL_WIDTH
    cdef Py_ssize_t chunk_size = count_chunk_vectors(max_input_count, use_16_bits=True)
    cdef vec* scratch = get_scratch(
        PRIVATE_SCRATCH, patches_size + tile_size + chunk_size + extra_size
    )
    if scratch != NULL:
        memset(scratch, 0, patches_size * sizeof(vec))
    return Workspace(
        patches=MatrixView(<float*>scratch, 0, patch_size, patch_stride * LANES),
        tile=scratch + patches_size,
        chunk_scratch=scratch + patches_size + tile_size,
        extra=scratch + patches_size + tile_size + chunk_size,
    )


cdef inline void max_pool_tile(
    float* maxima, float* argmax_indices, const ConvolutionJob* job, const vec* tile,
    Py_ssize_t pool_count, Py_ssize_t first_filter,
) noexcept nogil:
    """Pool the products for one panel of filters.

    maxima, argmax_indices : OUT (pool_count, filter_count); argmax_indices may be NULL
    tile : IN (pool_count, patches_per_pool, panel_width)
    """
    cdef Py_ssize_t width = job.weights.panel_width
    cdef Py_ssize_t pool_size = job.geometry.patches_per_pool
    cdef Py_ssize_t pool, j, patch, column, offset
    cdef vec maximum, argmax, candidate
    for j in range(min(width, ceil_div(job.filter_count - first_filter, LANES))):
        column = first_filter + j * LANES
        for pool in range(pool_count):
            maximum = tile[pool * pool_size * width + j]
            argmax = splat(0)
            for patch in range(1, pool_size):
                candidate = tile[(pool * pool_size + patch) * width + j]
                argmax = select_less(maximum, candidate, splat(patch), argmax)
                maximum = vector_max(maximum, candidate)
            offset = pool * job.filter_count + column
            store_vector(maxima + offset, maximum, job.filter_count - column)
            if argmax_indices != NULL:
                store_vector(argmax_indices + offset, argmax, job.filter_count - column)


cdef inline bint run_convolution_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const ConvolutionJob* job = <const ConvolutionJob*>job_pointer
    cdef Py_ssize_t pool_size = job.geometry.patches_per_pool
    cdef Workspace workspace = allocate_workspace(
        job, ceil_div(ROWS_PER_CHUNK * job.filter_count, LANES)
    )
    if workspace.patches.data == NULL:
        return False
    cdef MatrixView patches = workspace.patches
    cdef MatrixView features = MatrixView(<float*>workspace.extra, 1, 0, 0)
    cdef Py_ssize_t chunk_count = count_chunks(&job.geometry)
    cdef IndexRange items = partition_range(job.images.row_count * chunk_count, thread)
    cdef bint use_16_bits = selects_16_bits(
        &job.weights, job.geometry.patch_count, job.weights.input_count
    )
    cdef float* argmax_indices = NULL
    cdef Py_ssize_t item, image, first_feature, panel
    cdef IndexRange patch_range
    cdef RowChunk chunk
    for item in range(items.start, items.stop):
        image = item // chunk_count
        patch_range = get_chunk_patches(&job.geometry, item % chunk_count)
        patches.row_count = patch_range.stop - patch_range.start
        first_feature = patch_range.start // pool_size * job.filter_count
        features.column_count = patches.row_count // pool_size * job.filter_count
        if job.argmax_indices.data != NULL:
            argmax_indices = get_row(&job.argmax_indices, image) + first_feature
        unfold_patches(patches, get_row(&job.images, image), job.geometry, patch_range.start)
        chunk = prepare_chunk(patches, use_16_bits, NO_LOOKUPS, workspace.chunk_scratch)
        for panel in range(job.weights.panel_count):
            multiply_by_panel(workspace.tile, &chunk, &job.weights, panel)
            max_pool_tile(
                features.data, argmax_indices, job, workspace.tile,
                patches.row_count // pool_size, get_first_output(&job.weights, panel),
            )
        apply_tile_epilogue(&job.epilogue, features, image, first_feature)
    return True


cdef inline void unpool_deltas(
    MatrixView out, const ConvolutionJob* job, Py_ssize_t image, Py_ssize_t first_patch
) noexcept nogil:
    """Fill `out`, of shape (patch_count, filter_count), with each delta at its argmax, else 0."""
    cdef Py_ssize_t pool_size = job.geometry.patches_per_pool
    cdef Py_ssize_t pool, patch, k, feature, remaining
    cdef vec argmax = splat(0)
    cdef vec delta, distance
    for pool in range(out.row_count // pool_size):
        for k in range(ceil_div(job.filter_count, LANES)):
            feature = (first_patch // pool_size + pool) * job.filter_count + k * LANES
            remaining = job.filter_count - k * LANES
            delta = load_vector(get_row(&job.deltas, image) + feature, remaining)
            if pool_size > 1:
                argmax = load_vector(get_row(&job.argmax_indices, image) + feature, remaining)
            for patch in range(pool_size):
                distance = argmax - splat(patch)
                (<vec*>get_row(&out, pool * pool_size + patch))[k] = select_less(
                    distance * distance, splat(0.5), delta, splat(0)
                )


cdef inline Py_ssize_t choose_band_height(const PatchGeometry* geometry) noexcept nogil:
    cdef Py_ssize_t step = geometry.y_stride * geometry.pool_size
    cdef Py_ssize_t line_count = max(
        ceil_div(MIN_VALUES_PER_BAND, geometry.width * geometry.channel_count),
        MIN_LINES_PER_SHARED_LINE * (geometry.filter_height - geometry.y_stride),
    )
    return min(ceil_div(line_count, step) * step, geometry.height)


cdef inline IndexRange find_band_patches(const PatchGeometry* band) noexcept nogil:
    """Return the patches of the rows of pools that overlap the image of `band`."""
    cdef Py_ssize_t step = band.y_stride * band.pool_size
    cdef Py_ssize_t pool_height = step - band.y_stride + band.filter_height
    cdef Py_ssize_t patches_per_row = band.pools_per_row * band.pool_size * band.pool_size
    cdef Py_ssize_t first_row = ceil_div(max(band.top_padding - pool_height + 1, 0), step)
    cdef Py_ssize_t stop_row = ceil_div(max(band.top_padding + band.height, 0), step)
    return IndexRange(
        first_row * patches_per_row, min(stop_row * patches_per_row, band.patch_count)
    )


cdef inline void fold_band(
    float* pixels, const ConvolutionJob* job, Workspace workspace, Py_ssize_t image,
    PatchGeometry band,
) noexcept nogil:
    """Add the transposed convolution of one image's deltas to the `pixels` of `band`."""
    cdef Py_ssize_t width = job.weights.panel_width
    cdef MatrixView patches = workspace.patches
    cdef MatrixView deltas = MatrixView(
        <float*>workspace.extra, 0, job.filter_count, ceil_div(job.filter_count, LANES) * LANES
    )
    cdef IndexRange remaining = find_band_patches(&band)
    cdef Py_ssize_t panel, row, j
    cdef vec* patch
    cdef RowChunk chunk
    while remaining.start < remaining.stop:
        patches.row_count = min(remaining.stop - remaining.start, get_chunk_capacity(&band))
        deltas.row_count = patches.row_count
        unpool_deltas(deltas, job, image, remaining.start)
        chunk = prepare_chunk(deltas, False, NO_LOOKUPS, workspace.chunk_scratch)
        for panel in range(job.weights.panel_count):
            multiply_by_panel(workspace.tile, &chunk, &job.weights, panel)
            for row in range(patches.row_count):
                patch = <vec*>get_row(&patches, row)
                for j in range(width):
                    patch[panel * width + j] = workspace.tile[row * width + j]
        fold_patches(pixels, patches, band, remaining.start)
        remaining.start += patches.row_count


cdef inline bint run_transposed_convolution_job(
    const void* job_pointer, ThreadSlot thread
) noexcept nogil:
    cdef const ConvolutionJob* job = <const ConvolutionJob*>job_pointer
    cdef Py_ssize_t line_size = job.geometry.width * job.geometry.channel_count
    cdef Py_ssize_t band_height = choose_band_height(&job.geometry)
    cdef Py_ssize_t deltas_size = ROWS_PER_CHUNK * ceil_div(job.filter_count, LANES)
    cdef Py_ssize_t pixels_size = ceil_div(band_height * line_size, LANES) + 1
    cdef Workspace workspace = allocate_workspace(job, deltas_size + pixels_size)
    if workspace.patches.data == NULL:
        return False
    cdef MatrixView pixels = MatrixView(<float*>(workspace.extra + deltas_size), 1, 0, 0)
    cdef Py_ssize_t band_count = ceil_div(job.geometry.height, band_height)
    cdef IndexRange items = partition_range(job.deltas.row_count * band_count, thread)
    cdef PatchGeometry band = job.geometry  # as an image with more padding
    cdef Py_ssize_t item, first_line
    for item in range(items.start, items.stop):
        first_line = item % band_count * band_height
        band.height = min(job.geometry.height - first_line, band_height)
        band.top_padding = job.geometry.top_padding + first_line
        pixels.column_count = band.height * line_size
        memset(pixels.data, 0, pixels_size * sizeof(vec))
        fold_band(pixels.data, job, workspace, item // band_count, band)
        apply_tile_epilogue(&job.epilogue, pixels, item // band_count, first_line * line_size)
    return True


cdef inline void unpool_transposed_deltas(
    MatrixView out, const ConvolutionJob* job, Py_ssize_t image, Py_ssize_t first_patch,
    Py_ssize_t first_filter,
) noexcept nogil:
    """Fill `out` with the transpose of `unpool_deltas`, for the filters from `first_filter` on."""
    cdef Py_ssize_t pool_size = job.geometry.patches_per_pool
    cdef Py_ssize_t pool, patch, row, feature
    cdef const float* deltas = get_row(&job.deltas, image)
    memset(out.data, 0, out.row_count * out.row_stride * sizeof(float))
    for pool in range(out.column_count // pool_size):
        feature = (first_patch // pool_size + pool) * job.filter_count + first_filter
        for row in range(out.row_count):
            patch = <size_t><int>get_row(&job.argmax_indices, image)[feature + row]
            # The indices come from the caller, and must not address memory out of bounds.
            patch = patch if <size_t>patch < <size_t>pool_size else 0
            get_row(&out, row)[pool * pool_size + patch] = deltas[feature + row]


cdef inline void accumulate_pooled_gradient(
    const PanelMatrix* gradient, const ConvolutionJob* job, Workspace workspace, Py_ssize_t image,
    Py_ssize_t first_patch, IndexRange filters,
) noexcept nogil:
    """Add deltas.T @ workspace.patches to `gradient`, skipping the zeros that pooling leaves."""
    cdef MatrixView patches = workspace.patches
    cdef MatrixView deltas = MatrixView(
        <float*>workspace.extra, 0, patches.row_count, ROWS_PER_CHUNK
    )
    cdef Py_ssize_t width = gradient.panel_width
    cdef Py_ssize_t panel, row, j
    cdef const vec* patch
    cdef RowChunk chunk
    while filters.start < filters.stop:
        deltas.row_count = min(filters.stop - filters.start, ROWS_PER_CHUNK)
        unpool_transposed_deltas(deltas, job, image, first_patch, filters.start)
        chunk = prepare_chunk(deltas, False, NO_LOOKUPS, workspace.chunk_scratch)
        for panel in range(gradient.panel_count):
            for row in range(patches.row_count):  # pack the patches as a panel
                patch = <vec*>get_row(&patches, row)
                for j in range(width):
                    workspace.tile[row * width + j] = patch[panel * width + j]
            accumulate_panel_product(
                get_panel(gradient, panel) + filters.start * width, &chunk, workspace.tile, width
            )
        filters.start += deltas.row_count


cdef inline void accumulate_dense_gradient(
    const PanelMatrix* gradient, const ConvolutionJob* job, MatrixView patches, Py_ssize_t image,
    Py_ssize_t first_patch, IndexRange filters,
) noexcept nogil:
    """Add deltas.T @ patches to `gradient`, if there is no pooling."""
    cdef const float* deltas = get_row(&job.deltas, image) + first_patch * job.filter_count
    cdef Py_ssize_t width = gradient.panel_width
    cdef Py_ssize_t panel
    cdef StridedProduct product
    for panel in range(gradient.panel_count):
        product = describe_product(
            <float*>(get_panel(gradient, panel) + filters.start * width), width * LANES,
            deltas + filters.start, filters.stop - filters.start, patches.row_count,
            patches.data + get_first_output(gradient, panel), patches.row_stride, width,
        )
        product.accumulates = True
        multiply_strided(transpose_left(product, job.filter_count))


cdef inline bint compute_filter_gradients(
    const void* job_pointer, ThreadSlot thread
) noexcept nogil:
    """The first stage of the gradient, which writes `gradients.data`."""
    cdef const ConvolutionJob* job = <const ConvolutionJob*>job_pointer
    cdef Workspace workspace = allocate_workspace(job, ROWS_PER_CHUNK * ROWS_PER_CHUNK // LANES)
    if workspace.patches.data == NULL:
        return False
    cdef Py_ssize_t slice_count = job.filter_slice_count
    cdef Py_ssize_t group_count = job.gradients.group_count
    cdef Py_ssize_t chunk_count = count_chunks(&job.geometry)
    cdef Py_ssize_t width = job.gradients.out.panel_width
    cdef IndexRange items = partition_range(group_count * slice_count, thread)
    cdef IndexRange rows, filters, chunks, patch_range
    cdef Py_ssize_t item, panel, chunk, image
    cdef PanelMatrix gradient
    for item in range(items.start, items.stop):
        gradient = get_partial_gradient(&job.gradients, item // slice_count)
        rows = split_range(gradient.panel_stride // width, item % slice_count, slice_count)
        for panel in range(gradient.panel_count):
            memset(
                get_panel(&gradient, panel) + rows.start * width, 0,
                (rows.stop - rows.start) * width * sizeof(vec),
            )
        filters = IndexRange(min(rows.start, job.filter_count), min(rows.stop, job.filter_count))
        chunks = split_range(job.images.row_count * chunk_count, item // slice_count, group_count)
        for chunk in range(chunks.start, chunks.stop):
            image = chunk // chunk_count
            patch_range = get_chunk_patches(&job.geometry, chunk % chunk_count)
            workspace.patches.row_count = patch_range.stop - patch_range.start
            unfold_patches(
                workspace.patches, get_row(&job.images, image), job.geometry, patch_range.start
            )
            if job.geometry.patches_per_pool > 1:
                accumulate_pooled_gradient(
                    &gradient, job, workspace, image, patch_range.start, filters
                )
            else:
                accumulate_dense_gradient(
                    &gradient, job, workspace.patches, image, patch_range.start, filters
                )
    return True
