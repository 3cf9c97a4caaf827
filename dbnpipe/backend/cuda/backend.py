"""The `Backend` for PyTorch tensors on one GPU."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dbnpipe.errors import make_cpu_only_error

from ..protocol import Backend, KeySource
from ..types import Float32Array, OptimizerStep
from . import (
    embedding,
    epilogue,
    grouped_units,
    images,
    indexed_rows,
    optimizer,
    recurrence,
    row_kernels,
    row_swap,
    warp,
)
from .convolution import CudaConvolutionPlan
from .half_precision import allocate_discrete_states, create_discrete_matmul
from .launch import IS_INTERPRETED
from .loop import CudaLoop
from .matrix import CudaMatrix
from .namespace import TensorNamespace
from .views import allocate_padded, upload_array, wrap_array

STAGING_BUFFER_COUNT = 4  # how far streaming may run ahead of the device


class CudaBackend:
    """See `Backend`. Kernels run on PyTorch's current stream."""

    def __init__(self, device: torch.device) -> None:
        self.name = "cuda"
        self.device = device
        self.xp = TensorNamespace(device)
        self.matrix_type = CudaMatrix
        self.is_host = False
        self.fuses_importance_weights = True
        self.values_per_block = 2**24
        self.values_per_chain_block = 2**24
        self._constants: dict[tuple[object, ...], torch.Tensor] = {}
        self._upload_events: list[torch.cuda.Event] = []

        self.allocate_discrete_states = partial(allocate_discrete_states, device)
        self.create_incremental_matmul = create_discrete_matmul
        self.plan_convolution: Any = CudaConvolutionPlan
        self.apply_epilogue = epilogue.apply_epilogue
        self.apply_elementwise = epilogue.apply_elementwise
        self.compute_log_partition = row_kernels.compute_log_partition
        self.compute_reconstruction_loss = row_kernels.compute_reconstruction_loss
        self.softmax_cross_entropy = row_kernels.softmax_cross_entropy
        self.sample_categorical = grouped_units.sample_categorical
        self.sample_pooled = grouped_units.sample_pooled
        self.apply_optimizer_steps = optimizer.apply_optimizer_steps
        self.embed_rows: Any = embedding.embed_rows
        self.swap_random_rows = row_swap.swap_random_rows
        self.warp_images = warp.warp_images
        self.combine_channels = images.combine_channels
        self.sum_channel_moments = images.sum_channel_moments
        self.pool_images = images.pool_images
        self.unpool_images = images.unpool_images
        self.recurrence_forward: Any = recurrence.recurrence_forward
        self.recurrence_backward: Any = recurrence.recurrence_backward
        self.pool_sequences = indexed_rows.pool_sequences
        self.unpool_sequences = indexed_rows.unpool_sequences
        self.sum_rows_by_index = indexed_rows.sum_rows_by_index
        self.normalize_rows = indexed_rows.normalize_rows

    def __repr__(self) -> str:
        return f"<CudaBackend {self.device}>"

    # Memory

    def to_device(self, array: NDArray[Any]) -> torch.Tensor:
        return upload_array(array, self.device)

    def to_host(self, array: torch.Tensor) -> NDArray[Any]:
        return array if isinstance(array, np.ndarray) else self.copy_to_host(array)

    def get_constant(self, array: NDArray[Any]) -> torch.Tensor:
        key = (array.tobytes(), array.shape, array.dtype)
        if key not in self._constants:
            self._constants[key] = self.to_device(array)
        return self._constants[key]

    def upload_async(self, array: NDArray[Any], out: torch.Tensor) -> None:
        if IS_INTERPRETED:
            out.copy_(wrap_array(array))
            return
        # PyTorch reuses a pinned buffer once its copy has finished.
        if len(self._upload_events) == STAGING_BUFFER_COUNT:
            self._upload_events.pop(0).synchronize()
        out.copy_(wrap_array(array).pin_memory(), non_blocking=True)
        self._upload_events.append(torch.cuda.current_stream().record_event())

    def download_array(self, array: torch.Tensor, out: NDArray[Any]) -> None:
        torch.from_numpy(out).copy_(array)

    def get_free_bytes(self) -> float:
        if IS_INTERPRETED:
            return math.inf
        cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        allowed_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction()
        return min(free_bytes + cached_bytes, allowed_bytes - torch.cuda.memory_allocated())

    def allocate_aligned(self, row_count: int, column_count: int) -> torch.Tensor:
        return allocate_padded(row_count, column_count, self.device)[:, :column_count]

    def gather_rows(self, source: torch.Tensor, indices: torch.Tensor, out: torch.Tensor) -> None:
        torch.index_select(source, 0, self.to_device(indices), out=out)

    def compute_value_range(
        self, values: torch.Tensor, column_sums: torch.Tensor | None = None
    ) -> tuple[float, float]:
        if column_sums is not None:
            self._refuse_kernel()
        minimum, maximum = torch.stack(values.aminmax()).tolist()
        return (minimum, maximum) if math.isfinite(maximum - minimum) else (math.nan, math.nan)

    # Constructors

    def create_matrix(self, input_count: int, output_count: int) -> CudaMatrix:
        storage = allocate_padded(input_count, output_count, self.device)
        return CudaMatrix(self, storage, output_count)

    def pack_matrix(self, values: ArrayLike) -> CudaMatrix:
        tensor = values if isinstance(values, torch.Tensor) else wrap_array(np.asarray(values))
        if tensor.ndim != 2:
            raise ValueError(f"values must be 2-D, got shape {tuple(tensor.shape)}")
        matrix = self.create_matrix(*tensor.shape)
        matrix.values.copy_(tensor)
        return matrix

    def create_loop(
        self,
        function: Callable[..., None],
        rng: KeySource,
        group_size: int = 16,
        autotuner: object = None,
    ) -> CudaLoop:
        return CudaLoop(function, rng, group_size, self.device)

    # Parameters of either type

    def zeros_like(self, parameter: Any) -> Any:
        if isinstance(parameter, CudaMatrix):
            matrix = self.create_matrix(*parameter.shape)
            matrix.precision = parameter.precision
            return matrix
        return torch.zeros_like(parameter)

    def copy_to_host(self, parameter: Any) -> Float32Array:
        tensor = _get_values(parameter)
        return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()

    def assign(self, parameter: Any, values: Float32Array) -> None:
        tensor = values if isinstance(values, torch.Tensor) else wrap_array(values)
        if tensor.shape != parameter.shape:
            raise ValueError(f"values has shape {tensor.shape}, expected {parameter.shape}")
        _get_values(parameter).copy_(tensor)

    def is_finite(self, parameter: Any) -> bool:
        tensor = _get_values(parameter)
        return not tensor.numel() or not math.isnan(self.compute_value_range(tensor)[0])

    # Optimization

    def apply_optimizer_step(
        self,
        step: OptimizerStep,
        parameter: Any,
        gradient: Any,
        first_moment: Any = None,
        second_moment: Any = None,
    ) -> None:
        moments = [moment for moment in (first_moment, second_moment) if moment is not None]
        optimizer.apply_optimizer_steps(step, [((parameter, gradient), moments)])

    def accumulate_gradient(self, out: Any, gradient: Any, scale: float = 1.0) -> None:
        self.apply_optimizer_step(OptimizerStep(-scale), out, gradient)

    def axpy(self, alpha: float, x: Any, y: Any) -> None:
        self.accumulate_gradient(y, x, alpha)

    def _refuse_kernel(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise make_cpu_only_error("this model")

    # The settings of the models that need these kernels reject device="cuda".
    run_leapfrog = accept_proposals = compute_half_squared_norms = _refuse_kernel
    encode_spikes = simulate_lif = _refuse_kernel
    sample_double_relu = sample_multinomial = compute_product_entries = _refuse_kernel


def get_cuda_backend() -> Backend:
    """Return the back end of PyTorch's current GPU."""
    if IS_INTERPRETED:
        return _create_backend(torch.device("cpu"))
    return _create_backend(torch.device("cuda", torch.cuda.current_device()))


_create_backend: Callable[[torch.device], Backend] = cache(CudaBackend)


def _get_values(parameter: Any) -> torch.Tensor:
    return parameter.values if isinstance(parameter, CudaMatrix) else parameter
