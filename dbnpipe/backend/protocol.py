"""The interface between model code and a back end. This is the reference for every kernel.

Arrays are float32 with contiguous rows, unless stated otherwise. A wrong dtype raises TypeError,
a wrong shape or layout ValueError, and an index out of range IndexError. "Output" marks an
argument that is overwritten, and "updated" one that is read and written. An output that defaults
to None is skipped when omitted.

A random draw is a hash of (key, row, unit), so results do not depend on the thread count.
"""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .family_protocols import ImageKernels, SamplerKernels, SequenceKernels
from .types import (
    IDENTITY,
    Conditioning,
    ConvolutionGeometry,
    CsrBatch,
    EmbeddingFactors,
    EmbeddingLayout,
    Epilogue,
    Float32Array,
    Float64Array,
    GradientFactors,
    IndexArray,
    OptimizerStep,
)

type Parameter = PackedMatrix | Float32Array
type Gradient = list[GradientFactors] | EmbeddingFactors | Parameter
type Update = tuple[tuple[Parameter, Gradient], Sequence[Parameter]]  # with the moments


class Matmul(Protocol):
    """The signature of `PackedMatrix.matmul` for dense inputs."""

    def __call__(
        self,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        forward_output: Float32Array | None = None,
        conditioning: Conditioning | None = None,
    ) -> None: ...


class PackedMatrix(Protocol):
    """A weight matrix ``W`` of shape (input_count, output_count) in a back end's own layout.

    To test for one at run time, use ``isinstance(value, backend.matrix_type)``.
    """

    @property
    def backend(self) -> Backend:
        """The back end that owns this matrix."""

    @property
    def shape(self) -> tuple[int, int]:
        """(input_count, output_count)"""

    def assign(self, values: Float32Array) -> None:
        """Overwrite the weights with `values`, of the same shape."""

    def to_numpy(self) -> Float32Array:
        """Return a row-major copy of the weights on the host."""

    def is_finite(self) -> bool:
        """Return whether no weight is NaN or infinite."""

    def set_training_precision(self, precision: str | None) -> None:
        """Allow multiplications to round their operands. Weights and sums stay float32.

        "bfloat16" and "int16" apply if the hardware supports them, and "float32" means TF32 on a
        GPU. None, the initial value, selects full float32 precision.
        """

    def compute_squared_column_norms(self) -> Float32Array:
        """Return the squared L2 norm of each column, of shape (output_count,)."""

    def clip_column_norms(self, max_norm: float) -> None:
        """Rescale, in place, each column whose L2 norm exceeds `max_norm`."""

    def scale_columns(self, factors: Float32Array, out: Self) -> None:
        """Compute ``out[:] = W * factors`` for `factors` of shape (output_count,)."""

    def get_transposed(self) -> Self:
        """Return a transposed copy, which is cached and refreshed here if the weights changed."""

    def symmetrize(self) -> None:
        """Replace a square ``W`` by ``(W + W.T) / 2`` with a zero diagonal."""

    def matmul(
        self,
        x: Float32Array | CsrBatch,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        forward_output: Float32Array | None = None,
        conditioning: Conditioning | None = None,
    ) -> None:
        """Compute ``x @ W``, skipping the zeros of `x`, and apply `epilogue` to it.

        Parameters
        ----------
        x : ndarray or CsrBatch of shape (row_count, input_count)
            Both forms give bitwise identical results in float32. A CsrBatch cannot be recorded.
        epilogue, bias, mean, sample, key, forward_output, conditioning
            As in `Backend.apply_epilogue`, with ``unit_count = output_count``.
        """

    def matmul_transposed(
        self,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        forward_output: Float32Array | None = None,
        conditioning: Conditioning | None = None,
    ) -> None:
        """Compute ``x @ W.T`` without a transposed copy, and apply `epilogue` to it.

        For a small batch, a direct call sums in a different order than a recorded one, so the
        two can differ in the last bits.

        Parameters
        ----------
        x : ndarray of shape (row_count, output_count)
        epilogue, bias, mean, sample, key, forward_output, conditioning
            As in `matmul`, with ``unit_count = input_count``.
        """

    def sample_sequentially(
        self,
        preactivations: Float32Array,
        states: Float32Array,
        epilogue: Epilogue,
        *,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
    ) -> None:
        """Update binary units one at a time, with ``W`` as their symmetric lateral weights.

        Each unit sees the newest samples of the others, or their means if `sample` is None.

        Parameters
        ----------
        preactivations : ndarray of shape (row_count, unit_count)
            The bias plus the input from other layers.
        states : ndarray of shape (row_count, unit_count)
            The states before the update. May be the same array as an output.
        epilogue : Epilogue
            The activation is "sigmoid" for states 0 and 1, or "tanh" for -1 and 1.
        mean, sample, key, conditioning
            As in `Backend.apply_epilogue`.
        """


class IncrementalMatmul(Protocol):
    """`PackedMatrix.matmul` for the discrete samples of successive Gibbs sweeps.

    The row count is fixed, and the weights must not change between calls. A GPU multiplies in
    float16. The CPU multiplies only the difference from the previous call's input; calls 0, 64,
    128, ... recompute the whole product, which bounds the rounding error.
    """

    def matmul(
        self,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        forward_output: Float32Array | None = None,
        conditioning: Conditioning | None = None,
    ) -> None:
        """See `PackedMatrix.matmul`."""


class ConvolutionPlan(Protocol):
    """The kernels of a `ConvolutionGeometry`. The CPU may use one of `tile_algorithms`.

    An image is one row, flattened from (height, width, channel_count). `filters` has the shape
    (filter_count, filter_height * filter_width * channel_count). A feature map is one row,
    flattened from (position_count, filter_count).
    """

    @property
    def input_size(self) -> int:
        """height * width * channel_count"""

    @property
    def position_count(self) -> int:
        """The number of pools, or of patches if the plan is unpooled."""

    def convolve(
        self,
        filters: PackedMatrix,
        argmax_indices: Float32Array | None,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        forward_output: Float32Array | None = None,
        conditioning: Conditioning | None = None,
    ) -> None:
        """Convolve and max-pool the images `x`, and apply `epilogue` to the feature maps.

        Parameters
        ----------
        filters : PackedMatrix
        argmax_indices : ndarray of shape (row_count, position_count * filter_count) or None
            Output, if the plan pools: the index, within its pool, of each maximum's patch.
        x : ndarray of shape (row_count, input_size)
        epilogue, bias, mean, sample, key, forward_output, conditioning
            As in `Backend.apply_epilogue`, with ``unit_count = position_count * filter_count``.
        """

    def convolve_transposed(
        self,
        filters: PackedMatrix,
        argmax_indices: Float32Array | None,
        x: Float32Array,
        epilogue: Epilogue = IDENTITY,
        *,
        bias: Float32Array | None = None,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        forward_output: Float32Array | None = None,
        conditioning: Conditioning | None = None,
    ) -> None:
        """Map the feature maps `x` back to images, and apply `epilogue` to those.

        Parameters
        ----------
        filters : PackedMatrix
        argmax_indices : ndarray of the shape of `x`, or None
            As written by `convolve`. Required if the plan pools.
        x : ndarray of shape (row_count, position_count * filter_count)
        epilogue, bias, mean, sample, key, forward_output, conditioning
            As in `Backend.apply_epilogue`, with ``unit_count = input_size``.
        """

    def accumulate_filter_gradient(
        self,
        out: PackedMatrix,
        argmax_indices: Float32Array | None,
        x: Float32Array,
        deltas: Float32Array,
        scale: float,
    ) -> None:
        """Add `scale` times the gradient with respect to the filters to `out`.

        Parameters
        ----------
        out : PackedMatrix of the shape of the filters
            Updated.
        argmax_indices : ndarray of the shape of `deltas`, or None
            As written by `convolve`. Required if the plan pools.
        x : ndarray of shape (row_count, input_size)
        deltas : ndarray of shape (row_count, position_count * filter_count)
            Derivatives with respect to the pre-activations.
        scale : float
        """


class KeySource(Protocol):
    """The part of `CounterRNG` that a recording controls."""

    seed: int
    counter: int
    derive_key: Callable[[int, int], int]


class Loop(Protocol):
    """The result of `Backend.create_loop`."""

    def __call__(self, count: int, *sequences: NDArray[Any]) -> None:
        """Call the function `count` times, with the next item of each sequence as its arguments.

        The items have contiguous rows, and the same shapes in every call.
        """


class Backend(ImageKernels, SequenceKernels[PackedMatrix], SamplerKernels, Protocol):
    """The kernels and the array namespace of one kind of device."""

    @property
    def name(self) -> str:
        """The identifier of this back end, such as "cpu"."""

    @property
    def xp(self) -> ModuleType:
        """The array namespace: NumPy on the CPU.

        Model code uses only the array API standard, `einsum`, `vstack` and `hstack`. Constructors
        accept NumPy's dtypes, and allocate on the device.
        """

    @property
    def matrix_type(self) -> type[PackedMatrix]:
        """The class of this back end's matrices, for `isinstance`."""

    @property
    def is_host(self) -> bool:
        """Whether the arrays are NumPy's, whose values Python can read without waiting."""

    @property
    def fuses_importance_weights(self) -> bool:
        """Whether a multiplication accepts a `WeightingConditioning`."""

    @property
    def values_per_block(self) -> int:
        """The size of the blocks in which inference processes rows."""

    @property
    def values_per_chain_block(self) -> int:
        """The size of the blocks of Gibbs chains, which are swept many times."""

    # Memory

    def to_device[T: np.generic](self, array: NDArray[T]) -> NDArray[T]:
        """Return a host array as an array of `xp`, without a copy if possible."""

    def to_host[T: np.generic](self, array: NDArray[T]) -> NDArray[T]:
        """Return an array of `xp` as a NumPy array, without a copy if possible."""

    def get_constant[T: np.generic](self, array: NDArray[T]) -> NDArray[T]:
        """Return `to_device` of a small array, cached by content so that a recording may use it."""

    def upload_async[T: np.generic](self, array: NDArray[T], out: NDArray[T]) -> None:
        """Copy a host array to `out` without waiting for the device. `array` may be reused."""

    def download_array[T: np.generic](self, array: NDArray[T], out: NDArray[T]) -> None:
        """Copy an array of `xp` to the host array `out`."""

    def get_free_bytes(self) -> float:
        """Return the amount of free device memory."""

    def allocate_aligned(self, row_count: int, column_count: int) -> Float32Array:
        """Return zeros of shape (row_count, column_count), with each row starting a cache line."""

    def allocate_discrete_states(self, row_count: int, unit_count: int) -> Float32Array:
        """Return zeros for samples of discrete units, which a GPU stores as float16."""

    def gather_rows(self, source: Float32Array, indices: IndexArray, out: Float32Array) -> None:
        """Compute ``out[:] = source[indices]``. Negative indices raise IndexError."""

    def swap_random_rows(self, rows: Float32Array, block_size: int, key: int) -> None:
        """Swap the first `block_size` rows with a range of the others that `key` selects."""

    def compute_value_range(
        self, values: Float32Array, column_sums: Float32Array | None = None
    ) -> tuple[float, float]:
        """Return the minimum and maximum of `values`, or two NaNs if any value is not finite.

        Parameters
        ----------
        values : ndarray of shape (row_count, column_count)
        column_sums : ndarray of shape (block_count, column_count), optional
            Updated: the rows of `values` are split into `block_count` blocks, and row ``i``
            gains the column sums of block ``i``.
        """

    # Constructors

    def create_matrix(self, input_count: int, output_count: int) -> PackedMatrix:
        """Return a matrix of zeros."""

    def pack_matrix(self, values: ArrayLike) -> PackedMatrix:
        """Return a packed copy of a 2-D array of any numeric dtype."""

    def create_incremental_matmul(self, weights: PackedMatrix, row_count: int) -> IncrementalMatmul:
        """Return an incremental multiplication of `row_count` rows by `weights`."""

    def create_loop(
        self,
        function: Callable[..., None],
        rng: KeySource,
        group_size: int = 16,
        autotuner: Any = None,
    ) -> Loop:
        """Return a loop that records the kernel calls and array operations of `function`.

        The first iterations run `function`, which may then allocate arrays that it keeps. Later
        ones replay a recording, without Python code and with the same results. So `function` must
        make the same calls on the same arrays each time, reach them through its arguments or its
        closure, and change no Python state but the counter of `rng`. Each replay advances that,
        and uses new keys. Inside another loop's function, a loop is part of that recording.

        On a GPU, `function` must not transfer values to or from the host. On the CPU it may, but
        then it is not replayed, and neither is code from outside this package.

        Parameters
        ----------
        function : callable
        rng : CounterRNG
        group_size : int
            The number of iterations that a GPU replays at once.
        autotuner : ThreadAutotuner, optional
            Times each iteration on the CPU.
        """

    def plan_convolution(self, geometry: ConvolutionGeometry) -> ConvolutionPlan:
        """Return the cached plan for `geometry`."""

    # Parameters of either type

    def zeros_like[P: Parameter](self, parameter: P) -> P:
        """Return zeros of the type and shape of `parameter`."""

    def copy_to_host(self, parameter: Parameter) -> Float32Array:
        """Return a NumPy copy of `parameter`."""

    def assign(self, parameter: Parameter, values: Float32Array) -> None:
        """Overwrite `parameter` with `values`, of the same shape."""

    def is_finite(self, parameter: Parameter) -> bool:
        """Return whether no value of `parameter` is NaN or infinite."""

    # Units and losses

    def apply_epilogue(
        self,
        preactivations: Float32Array,
        epilogue: Epilogue,
        *,
        bias: Float32Array | None = None,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        forward_output: Float32Array | None = None,
        conditioning: Conditioning | None = None,
    ) -> None:
        """Compute means and samples from ``preactivations + bias``.

        Parameters
        ----------
        preactivations : ndarray of shape (row_count, unit_count)
            May be the same array as an output.
        epilogue : Epilogue
        bias : ndarray of shape (unit_count,) or (row_count, unit_count), optional
        mean : ndarray of shape (row_count, unit_count), optional
            Output: the activations.
        sample : ndarray of shape (row_count, unit_count), optional
            Output: the activations with the epilogue's noise.
        key : int
            The 64-bit key of the random draws.
        forward_output : ndarray of shape (row_count, unit_count), optional
            The means of the forward pass. This selects the backward pass: the input is
            multiplied by the activation's derivative there, and the same `key` drops the same
            units. Not supported for softplus.
        conditioning : Conditioning, optional
        """

    def apply_elementwise(
        self, values: ArrayLike, epilogue: Epilogue, key: int = 0
    ) -> Float32Array:
        """Return the samples of `epilogue` for `values` of any shape and numeric dtype."""

    def compute_log_partition(
        self,
        preactivations: Float32Array,
        epilogue: Epilogue,
        *,
        bias: Float32Array | None = None,
        conditioning: Conditioning | None = None,
    ) -> Float64Array:
        """Compute each row's ``log(sum(exp(z @ s - energy(s))))`` over the states ``s``.

        Parameters
        ----------
        preactivations : ndarray of shape (row_count, unit_count)
        epilogue : Epilogue
            The activation selects the units: "sigmoid" Bernoulli, "tanh" spin, "identity" Gaussian.
        bias, conditioning
            As in `apply_epilogue`. A clamped unit has only its clamped state.

        Returns
        -------
        log_partitions : float64 ndarray of shape (row_count,)
        """

    def sample_categorical(
        self,
        preactivations: Float32Array,
        group_ends: IndexArray,
        *,
        bias: Float32Array | None = None,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
        log_partitions: Float64Array | None = None,
    ) -> None:
        """Compute the softmax of, and a one-hot sample from, each group of adjacent units.

        Parameters
        ----------
        preactivations : ndarray of shape (row_count, unit_count)
        group_ends : intp ndarray of shape (group_count,)
            The exclusive end of each group: strictly increasing, up to `unit_count`.
        bias, mean, sample, key, conditioning
            As in `apply_epilogue`.
        log_partitions : float64 ndarray of shape (row_count,), optional
            Output: the sum of the groups' log partition functions.
        """

    def sample_pooled(
        self,
        preactivations: Float32Array,
        pool_size: int,
        filter_count: int,
        *,
        mean: Float32Array | None = None,
        sample: Float32Array | None = None,
        key: int = 0,
        conditioning: Conditioning | None = None,
        log_partitions: Float64Array | None = None,
    ) -> None:
        """Apply probabilistic max-pooling: at most one unit per pool and filter is on.

        Parameters
        ----------
        preactivations : ndarray of shape (row_count, pool_count * pool_size * filter_count)
            Each row is flattened from (pool_count, pool_size, filter_count).
        pool_size : int
            The number of units in a pool.
        filter_count : int
        mean, sample, key, conditioning, log_partitions
            As in `sample_categorical`.
        """

    def compute_reconstruction_loss(
        self,
        preactivations: Float32Array,
        targets: Float32Array,
        epilogue: Epilogue,
        *,
        squared: bool,
        deltas: Float32Array,
        losses: Float32Array | None = None,
    ) -> None:
        """Compute each row's loss between the activations and `targets`, and its gradient.

        Parameters
        ----------
        preactivations, targets : ndarray of shape (row_count, unit_count)
        epilogue : Epilogue
            Only the activation is used. Softplus is not supported.
        squared : bool
            True for the squared error; False for the cross-entropy, which needs "sigmoid".
        deltas : ndarray of shape (row_count, unit_count)
            Output: the derivatives with respect to `preactivations`.
        losses : ndarray of shape (row_count,), optional
            Output.
        """

    def softmax_cross_entropy(
        self,
        logits: Float32Array,
        labels: IndexArray | None,
        *,
        deltas: Float32Array,
        losses: Float32Array | None = None,
    ) -> None:
        """Compute each row's softmax cross-entropy and its gradient.

        Parameters
        ----------
        logits : ndarray of shape (row_count, class_count)
        labels : intp ndarray of shape (row_count,) or None
        deltas : ndarray of shape (row_count, class_count)
            Output: the probabilities, minus the one-hot `labels` if given.
        losses : ndarray of shape (row_count,), optional
            Output. Without `labels`, the log-sum-exp of each row.
        """

    # Optimization

    def apply_optimizer_step(
        self,
        step: OptimizerStep,
        parameter: Parameter,
        gradient: Gradient,
        first_moment: Parameter | None = None,
        second_moment: Parameter | None = None,
    ) -> None:
        """Take a descent step in place: SGD, momentum with one moment, or AdamW with two.

        Parameters
        ----------
        step : OptimizerStep
        parameter : PackedMatrix, or a bias of shape (output_count,)
            Updated.
        gradient : Gradient
            Shaped like `parameter`, or a list of factors whose products are summed without
            storing the gradient, or the `EmbeddingFactors` of a table.
        first_moment, second_moment : Parameter of the type and shape of `parameter`, optional
            Updated.
        """

    def apply_optimizer_steps(self, step: OptimizerStep, updates: Iterable[Update]) -> None:
        """Call `apply_optimizer_step` for each of `updates`, at once or after reading several."""

    def accumulate_gradient(self, out: Parameter, gradient: Gradient, scale: float = 1.0) -> None:
        """Compute ``out += scale * gradient``, for a gradient as in `apply_optimizer_step`."""

    def axpy(self, alpha: float, x: Parameter, y: Parameter) -> None:
        """Compute ``y += alpha * x``."""

    # Embeddings

    def embed_rows(
        self, table: PackedMatrix, layout: EmbeddingLayout, x: Float32Array, out: Float32Array
    ) -> None:
        """Compute, for each group of inputs, `layout.gain` times the sum of their embeddings.

        Parameters
        ----------
        table : PackedMatrix of shape (table_row_count, embedding_size)
            `embedding_size` is at most 16.
        layout : EmbeddingLayout
        x : ndarray of shape (row_count, input_count)
        out : ndarray of shape (row_count, group_count * embedding_size)
            Output.
        """
