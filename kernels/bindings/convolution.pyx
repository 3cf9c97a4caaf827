"""Bindings for convolution, which choose between the direct and the tiled kernels."""

from images.convolution cimport (
    ConvolutionJob, compute_filter_gradients, run_convolution_job, run_transposed_convolution_job,
)
from images.patches cimport PatchGeometry, count_chunks, count_patch_values
from sampling.epilogue cimport IDENTITY as IDENTITY_ACTIVATION, NO_NOISE

from functools import lru_cache

from dbnpipe.backend.tile_algorithms import choose_tile_algorithm

cdef enum:
    MAX_POOL_SIZE = 14  # the largest whose square is at most ROWS_PER_CHUNK
    MAX_PARTIAL_GRADIENT_VALUES = 2097152  # of all groups; beyond, threads split the filters


@cython.final
@cython.auto_pickle(False)
cdef class ConvolutionPlan:
    cdef PatchGeometry geometry
    cdef tuple grid_shape
    cdef object algorithm  # a TileAlgorithm, or None
    cdef readonly Py_ssize_t input_size
    cdef readonly Py_ssize_t position_count

    def __cinit__(self, geometry):
        image_shape, filter_shape, strides, padding, pool_size, unpooled = geometry
        if min(*image_shape, *filter_shape, *strides) < 1:
            raise ValueError(f"the shapes and the strides must be positive, got {geometry}")
        if not 1 <= pool_size <= <int>MAX_POOL_SIZE:
            raise ValueError(f"pool_size must be in [1, {<int>MAX_POOL_SIZE}], got {pool_size}")
        self.grid_shape = geometry.grid_shape
        if min(self.grid_shape) < 1:
            raise ValueError(f"the image is too small for one pool, in {geometry}")
        cdef PatchGeometry* patches = &self.geometry
        patches.height, patches.width, patches.channel_count = image_shape
        patches.filter_height, patches.filter_width = filter_shape
        patches.y_stride, patches.x_stride = strides
        patches.top_padding, patches.left_padding = padding
        patches.pool_size = pool_size
        patches.pools_per_row = self.grid_shape[1]
        patches.patch_count = self.grid_shape[0] * self.grid_shape[1] * pool_size * pool_size
        patches.patches_per_pool = 1 if unpooled else pool_size * pool_size
        self.input_size = patches.height * patches.width * patches.channel_count
        self.position_count = patches.patch_count // patches.patches_per_pool
        self.algorithm = choose_tile_algorithm(geometry)

    cdef Py_ssize_t count_features(self, PackedMatrix filters) noexcept:
        return self.position_count * filters.panels.input_count

    cdef double estimate_work(self, PackedMatrix filters, Py_ssize_t image_count) noexcept:
        return filters.count_weights() * self.geometry.patch_count * image_count

    cdef ConvolutionJob create_job(
        self, PackedMatrix filters, Py_ssize_t image_count, argmax_indices, Access argmax_access
    ) except *:
        """Fill the fields that all three direct kernels use."""
        cdef Py_ssize_t patch_size = count_patch_values(&self.geometry)
        if filters.panels.output_count != patch_size:
            raise ValueError(f"filters has shape {filters.shape}, expected (any, {patch_size})")
        if argmax_indices is None and argmax_access == READ and self.geometry.patches_per_pool > 1:
            raise ValueError("argmax_indices is required to undo max-pooling, got None")
        cdef ConvolutionJob job
        job.geometry = self.geometry
        job.filter_count = filters.panels.input_count
        job.weights = filters.panels
        job.argmax_indices = view_optional_matrix(
            argmax_indices, "argmax_indices", image_count, self.count_features(filters),
            argmax_access,
        )
        return job

    cdef bint selects_tiles(self, Py_ssize_t filter_count) noexcept:
        return (
            self.algorithm is not None
            and self.geometry.channel_count % LANES == 0
            and filter_count % LANES == 0
        )

    cdef TiledConvolutionJob plan_tiles(
        self, Py_ssize_t filter_count, MatrixView inputs, MatrixView outputs, bint is_transposed
    ) except *:
        cdef const PatchGeometry* geometry = &self.geometry
        image_shape = (geometry.height, geometry.width, geometry.channel_count)
        feature_shape = (*self.grid_shape, filter_count)
        padding = (geometry.top_padding, geometry.left_padding)
        if not is_transposed:
            return create_tiled_job(
                self.algorithm, image_shape, feature_shape, padding, inputs, outputs
            )
        padding = (geometry.filter_height - 1 - padding[0], geometry.filter_width - 1 - padding[1])
        return create_tiled_job(
            self.algorithm, feature_shape, image_shape, padding, inputs, outputs
        )

    cdef bint try_tiled_convolution(
        self, PackedMatrix filters, MatrixView x, EpilogueArgs epilogue, bint is_transposed
    ) except -1:
        """Return False if only the direct kernel applies. The epilogue is a second pass."""
        cdef MatrixView out = epilogue.sample if epilogue.mean.data == NULL else epilogue.mean
        cdef Py_ssize_t filter_count = filters.panels.input_count
        # A bias per row may be the output array itself.
        if out.data == NULL or epilogue.bias.row_stride or not self.selects_tiles(filter_count):
            return False
        launch_tiled_convolution(
            self.plan_tiles(filter_count, x, out, is_transposed), filters, is_transposed
        )
        cdef EpilogueJob job = EpilogueJob(out, epilogue)
        if (
            epilogue.activation != IDENTITY_ACTIVATION
            or epilogue.noise != NO_NOISE
            or epilogue.bias.data != NULL
            or epilogue.clamp.data != NULL
            or epilogue.betas != NULL
            or (epilogue.mean.data != NULL and epilogue.sample.data != NULL)
        ):
            launch_job(
                run_epilogue_job, &job, sizeof(job),
                <double>out.row_count * out.column_count * EPILOGUE_COST,
            )
        return True

    def convolve(
        self, PackedMatrix filters not None, argmax_indices, x, epilogue=IDENTITY, *, bias=None,
        mean=None, sample=None, uint64_t key=0, forward_output=None, conditioning=None,
    ):
        cdef MatrixView images = view_matrix(x, "x", ANY_SIZE, self.input_size, READ)
        cdef ConvolutionJob job = self.create_job(filters, images.row_count, argmax_indices, WRITE)
        parse_epilogue(
            &job.epilogue, epilogue, images.row_count, self.count_features(filters), bias, mean,
            sample, key, forward_output, conditioning,
        )
        if self.try_tiled_convolution(filters, images, job.epilogue, False):
            return
        job.images = images
        job.weights = filters.get_transposed().panels
        launch_job(
            run_convolution_job, &job, sizeof(job), self.estimate_work(filters, images.row_count)
        )

    def convolve_transposed(
        self, PackedMatrix filters not None, argmax_indices, x, epilogue=IDENTITY, *, bias=None,
        mean=None, sample=None, uint64_t key=0, forward_output=None, conditioning=None,
    ):
        cdef MatrixView deltas = view_matrix(x, "x", ANY_SIZE, self.count_features(filters), READ)
        cdef Py_ssize_t image_count = deltas.row_count
        cdef ConvolutionJob job = self.create_job(filters, image_count, argmax_indices, READ)
        parse_epilogue(
            &job.epilogue, epilogue, image_count, self.input_size, bias, mean, sample, key,
            forward_output, conditioning,
        )
        if self.try_tiled_convolution(filters, deltas, job.epilogue, True):
            return
        job.deltas = deltas
        launch_job(
            run_transposed_convolution_job, &job, sizeof(job),
            self.estimate_work(filters, image_count),
        )

    def accumulate_filter_gradient(
        self, PackedMatrix out not None, argmax_indices, x, deltas, float scale
    ):
        cdef MatrixView images = view_matrix(x, "x", ANY_SIZE, self.input_size, READ)
        cdef Py_ssize_t image_count = images.row_count
        cdef ConvolutionJob job = self.create_job(out, image_count, argmax_indices, READ)
        job.images = images
        job.deltas = view_matrix(deltas, "deltas", image_count, self.count_features(out), READ)
        if image_count == 0:
            return
        if self.selects_tiles(job.filter_count):
            launch_tiled_gradient(
                self.plan_tiles(job.filter_count, images, job.deltas, False), out, scale
            )
            return
        cdef Py_ssize_t group_count = MAX_GRADIENT_GROUPS
        job.filter_slice_count = 1
        while group_count > 1 and group_count * out.count_weights() > MAX_PARTIAL_GRADIENT_VALUES:
            group_count //= 2
            job.filter_slice_count *= 2
        group_count = min(group_count, image_count * count_chunks(&self.geometry))
        job.gradients = create_partial_gradients(out, group_count, scale)
        cdef double work = self.estimate_work(out, image_count)
        launch_stages(compute_filter_gradients, reduce_filter_gradients, &job, sizeof(job), work)


plan_convolution = lru_cache(1024)(ConvolutionPlan)
