"""The signatures of the compiled module, which are the same for every instruction set.

protocol.py documents the kernels, and cpu.py the functions that exist only on the host.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import protocol
from .types import (
    IDENTITY,
    Conditioning,
    ConvolutionGeometry,
    CsrBatch,
    EmbeddingLayout,
    Epilogue,
    Float32Array,
    Float64Array,
    IndexArray,
    MarkovState,
    OptimizerStep,
)

OPENMP: bool  # whether the module was built with OpenMP
REDUCED_PRECISION: str  # the 16-bit format of this build on this CPU, or else "float32"
FASTEST_PRECISION: str  # the same if it is faster than "float32"

class ThreadAutotuner:
    def __init__(self, *, clock: Callable[[], float] | None = None) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception_info: object) -> None: ...
    def record_step(self) -> None: ...

class Recording:
    """One iteration of a `CpuLoop`. Kernels add themselves, and `array_tracing` adds the rest."""

    is_replayable: bool
    def __init__(self, array_type: type, rng: protocol.KeySource) -> None: ...
    def capture(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None: ...
    def add_call(self, call: Callable[[], object]) -> None: ...
    def add_copy(self, out: NDArray[Any], source: NDArray[Any] | None) -> None: ...
    def add_ufunc(self, ufunc: np.ufunc, operands: list[NDArray[Any]]) -> None: ...
    def replay(
        self,
        count: int,
        sequences: tuple[NDArray[Any], ...],
        autotuner: ThreadAutotuner | None = None,
    ) -> None: ...

class PackedMatrix:
    @property
    def backend(self) -> protocol.Backend: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    def assign(self, values: Float32Array) -> None: ...
    def to_numpy(self) -> Float32Array: ...
    def is_finite(self) -> bool: ...
    def set_training_precision(self, precision: str | None) -> None: ...
    def compute_squared_column_norms(self) -> Float32Array: ...
    def clip_column_norms(self, max_norm: float) -> None: ...
    def scale_columns(self, factors: Float32Array, out: Self) -> None: ...
    def get_transposed(self) -> Self: ...
    def symmetrize(self) -> None: ...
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
    ) -> None: ...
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
    ) -> None: ...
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
    ) -> None: ...

class IncrementalMatmul:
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
    ) -> None: ...

class ConvolutionPlan:
    @property
    def input_size(self) -> int: ...
    @property
    def position_count(self) -> int: ...
    def convolve(
        self,
        filters: protocol.PackedMatrix,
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
    ) -> None: ...
    def convolve_transposed(
        self,
        filters: protocol.PackedMatrix,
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
    ) -> None: ...
    def accumulate_filter_gradient(
        self,
        out: protocol.PackedMatrix,
        argmax_indices: Float32Array | None,
        x: Float32Array,
        deltas: Float32Array,
        scale: float,
    ) -> None: ...

def get_thread_count() -> int: ...
def set_thread_count(thread_count: int) -> None: ...
def release_thread_pool() -> None: ...
def register_backend(backend: protocol.Backend) -> None: ...
def derive_key(seed: int, counter: int) -> int: ...
def allocate_aligned(row_count: int, column_count: int) -> Float32Array: ...
def gather_rows(source: Float32Array, indices: IndexArray, out: Float32Array) -> None: ...
def compute_value_range(
    values: Float32Array, column_sums: Float32Array | None = None
) -> tuple[float, float]: ...
def create_matrix(input_count: int, output_count: int) -> PackedMatrix: ...
def pack_matrix(values: ArrayLike) -> PackedMatrix: ...
def create_incremental_matmul(
    weights: protocol.PackedMatrix, row_count: int
) -> IncrementalMatmul: ...
def get_active_recording() -> Recording | None: ...
def swap_random_rows(rows: Float32Array, block_size: int, key: int) -> None: ...
def plan_convolution(geometry: ConvolutionGeometry) -> ConvolutionPlan: ...
def zeros_like[P: protocol.Parameter](parameter: P) -> P: ...
def copy_to_host(parameter: protocol.Parameter) -> Float32Array: ...
def assign(parameter: protocol.Parameter, values: Float32Array) -> None: ...
def is_finite(parameter: protocol.Parameter) -> bool: ...
def apply_epilogue(
    preactivations: Float32Array,
    epilogue: Epilogue,
    *,
    bias: Float32Array | None = None,
    mean: Float32Array | None = None,
    sample: Float32Array | None = None,
    key: int = 0,
    forward_output: Float32Array | None = None,
    conditioning: Conditioning | None = None,
) -> None: ...
def apply_elementwise(values: ArrayLike, epilogue: Epilogue, key: int = 0) -> Float32Array: ...
def compute_log_partition(
    preactivations: Float32Array,
    epilogue: Epilogue,
    *,
    bias: Float32Array | None = None,
    conditioning: Conditioning | None = None,
) -> Float64Array: ...
def sample_categorical(
    preactivations: Float32Array,
    group_ends: IndexArray,
    *,
    bias: Float32Array | None = None,
    mean: Float32Array | None = None,
    sample: Float32Array | None = None,
    key: int = 0,
    conditioning: Conditioning | None = None,
    log_partitions: Float64Array | None = None,
) -> None: ...
def sample_double_relu(
    preactivations: Float32Array,
    potential: Float32Array,
    *,
    mean: Float32Array | None = None,
    sample: Float32Array | None = None,
    key: int = 0,
    conditioning: Conditioning | None = None,
    log_partitions: Float64Array | None = None,
    derivatives: Float32Array | None = None,
) -> None: ...
def sample_multinomial(
    probabilities: Float32Array, draw_counts: IndexArray, counts: Float32Array, key: int
) -> None: ...
def compute_product_entries(
    left: Float32Array, right: Float32Array, row_indices: IndexArray, column_indices: IndexArray
) -> Float32Array: ...
def sample_pooled(
    preactivations: Float32Array,
    pool_size: int,
    filter_count: int,
    *,
    mean: Float32Array | None = None,
    sample: Float32Array | None = None,
    key: int = 0,
    conditioning: Conditioning | None = None,
    log_partitions: Float64Array | None = None,
) -> None: ...
def compute_reconstruction_loss(
    preactivations: Float32Array,
    targets: Float32Array,
    epilogue: Epilogue,
    *,
    squared: bool,
    deltas: Float32Array,
    losses: Float32Array | None = None,
) -> None: ...
def softmax_cross_entropy(
    logits: Float32Array,
    labels: IndexArray | None,
    *,
    deltas: Float32Array,
    losses: Float32Array | None = None,
) -> None: ...
def apply_optimizer_step(
    step: OptimizerStep,
    parameter: protocol.Parameter,
    gradient: protocol.Gradient,
    first_moment: protocol.Parameter | None = None,
    second_moment: protocol.Parameter | None = None,
) -> None: ...
def accumulate_gradient(
    out: protocol.Parameter, gradient: protocol.Gradient, scale: float = 1.0
) -> None: ...
def axpy(alpha: float, x: protocol.Parameter, y: protocol.Parameter) -> None: ...
def embed_rows(
    table: protocol.PackedMatrix, layout: EmbeddingLayout, x: Float32Array, out: Float32Array
) -> None: ...
def warp_images(
    images: Float32Array,
    image_shape: Sequence[int],
    y_coordinates: Float32Array,
    x_coordinates: Float32Array,
    out: Float32Array,
) -> None: ...
def run_leapfrog(
    positions: Float32Array,
    momenta: Float32Array,
    gradients: Float32Array | None,
    step_size: Float32Array,
    *,
    momentum_factor: float,
    position_factor: float,
    kinetic_energies: Float32Array | None = None,
) -> None: ...
def accept_proposals(
    current: MarkovState,
    proposed: MarkovState,
    kinetic_changes: Float32Array,
    key: int,
    adaptation_state: Float32Array,
    target_acceptance: float | None = None,
) -> None: ...
def compute_half_squared_norms(rows: Float32Array) -> Float32Array: ...
def encode_spikes(
    values: Float32Array,
    phases: Float32Array,
    *,
    step_count: int,
    rate: float,
    max_spikes: int,
    out: Float32Array,
) -> None: ...
def simulate_lif(
    currents: Float32Array,
    *,
    step_count: int,
    decay: float,
    threshold: float,
    refractory_steps: int,
) -> None: ...
def recurrence_forward(
    weights: protocol.PackedMatrix,
    cell: str,
    starts: IndexArray,
    lengths: IndexArray,
    is_reversed: bool,
    projections: Float32Array,
    projection_indices: IndexArray | None,
    *,
    states: Float32Array,
    outputs: Float32Array,
    previous_outputs: Float32Array | None = None,
    factors: Float32Array | None = None,
) -> None: ...
def recurrence_backward(
    weights: protocol.PackedMatrix,
    cell: str,
    starts: IndexArray,
    lengths: IndexArray,
    is_reversed: bool,
    output_deltas: Float32Array,
    *,
    state_deltas: Float32Array,
    factors: Float32Array,
) -> None: ...
def pool_sequences(
    steps: Float32Array,
    starts: IndexArray,
    lengths: IndexArray,
    *,
    pooled: Float32Array,
    argmax_times: Float32Array | None = None,
) -> None: ...
def unpool_sequences(
    pooled: Float32Array,
    starts: IndexArray,
    lengths: IndexArray,
    *,
    steps: Float32Array,
    argmax_times: Float32Array | None = None,
) -> None: ...
def sum_rows_by_index(rows: Float32Array, indices: IndexArray, sums: Float32Array) -> None: ...
def normalize_rows(weights: protocol.PackedMatrix, indices: IndexArray) -> None: ...

__pyx_capi__: dict[str, object]  # the capsules of kernels/bindings/nogil_api.pyx

def index_windows(
    types: IndexArray, lengths: IndexArray, radius: int, type_count: int
) -> tuple[IndexArray, IndexArray]:
    """Return the sorted distinct types, and the index among them of each token of each window.

    `types` has the steps of sequences of `lengths` in turn, and type 0 pads their ends. The indices
    are flattened from (step_count, 2 * radius + 1).
    """

def combine_channels(
    x: Float32Array,
    coefficients: Float32Array,
    *,
    y: Float32Array | None = None,
    activation: str = "identity",
    out: Float32Array,
) -> None: ...
def sum_channel_moments(
    x: Float32Array,
    coefficients: Float32Array,
    *,
    deltas: Float32Array | None = None,
    activation: str = "identity",
) -> Float64Array: ...
def pool_images(
    images: Float32Array,
    image_shape: Sequence[int],
    pool_shape: Sequence[int],
    *,
    pooled: Float32Array,
    argmax_indices: Float32Array | None = None,
) -> None: ...
def unpool_images(
    pooled: Float32Array,
    image_shape: Sequence[int],
    pool_shape: Sequence[int],
    argmax_indices: Float32Array,
    *,
    images: Float32Array,
) -> None: ...
