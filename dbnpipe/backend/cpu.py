"""The CPU back end: the build of the compiled kernels for this CPU's best instruction set.

Besides `CPU`, this module exports the names that exist only on the host:

``ISA``, ``AVAILABLE_ISAS``, ``core``
    From `extension`.
``derive_key(seed, counter)``
    Return the 64-bit key that determines all random draws of one kernel call.
``get_thread_count()``, ``set_thread_count(thread_count)``
    The maximum number of threads for kernels that the calling thread launches.
``ThreadAutotuner(*, clock=None)``
    A context manager around a training loop, which calls ``record_step()`` once per step. It
    periodically times short steps on all threads and on one, and limits the calling thread's
    kernels to the faster choice. `clock` returns seconds, and defaults to the monotonic clock.
"""

import copyreg
import math
import os
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import cast

import numpy as np
from numpy.typing import NDArray

from .array_tracing import TracedNamespace
from .cpu_loop import CpuLoop
from .extension import AVAILABLE_ISAS, ISA, core
from .protocol import Backend, Update
from .types import Float32Array, OptimizerStep

__all__ = [
    "AVAILABLE_ISAS",
    "CPU",
    "ISA",
    "CpuBackend",
    "ThreadAutotuner",
    "core",
    "derive_key",
    "get_thread_count",
    "set_thread_count",
]

_TRACED_NAMESPACE = cast(ModuleType, TracedNamespace())

ThreadAutotuner = core.ThreadAutotuner
derive_key = core.derive_key
get_thread_count = core.get_thread_count
set_thread_count = core.set_thread_count


class CpuBackend:
    """The `Backend` for NumPy arrays. Use its single instance, `CPU`."""

    def __init__(self) -> None:
        self.name = "cpu"
        self.matrix_type = core.PackedMatrix
        self.is_host = True
        self.fuses_importance_weights = False
        self.values_per_block = 2**20
        self.values_per_chain_block = 2**17  # stays in the cache

        # The compiled functions are attributes, so that a call passes through no Python frame.
        self.allocate_aligned = core.allocate_aligned
        self.allocate_discrete_states = core.allocate_aligned
        self.gather_rows = core.gather_rows
        self.swap_random_rows = core.swap_random_rows
        self.compute_value_range = core.compute_value_range
        self.create_matrix = core.create_matrix
        self.pack_matrix = core.pack_matrix
        self.create_incremental_matmul = core.create_incremental_matmul
        self.create_loop = CpuLoop
        self.plan_convolution = core.plan_convolution
        self.zeros_like = core.zeros_like
        self.copy_to_host = core.copy_to_host
        self.assign = core.assign
        self.is_finite = core.is_finite
        self.apply_epilogue = core.apply_epilogue
        self.apply_elementwise = core.apply_elementwise
        self.compute_log_partition = core.compute_log_partition
        self.sample_categorical = core.sample_categorical
        self.sample_pooled = core.sample_pooled
        self.compute_reconstruction_loss = core.compute_reconstruction_loss
        self.softmax_cross_entropy = core.softmax_cross_entropy
        self.apply_optimizer_step = core.apply_optimizer_step
        self.accumulate_gradient = core.accumulate_gradient
        self.axpy = core.axpy
        self.embed_rows = core.embed_rows
        self.warp_images = core.warp_images
        self.combine_channels = core.combine_channels
        self.sum_channel_moments = core.sum_channel_moments
        self.pool_images = core.pool_images
        self.unpool_images = core.unpool_images
        self.recurrence_forward = core.recurrence_forward
        self.recurrence_backward = core.recurrence_backward
        self.pool_sequences = core.pool_sequences
        self.unpool_sequences = core.unpool_sequences
        self.sum_rows_by_index = core.sum_rows_by_index
        self.normalize_rows = core.normalize_rows
        self.run_leapfrog = core.run_leapfrog
        self.accept_proposals = core.accept_proposals
        self.compute_half_squared_norms = core.compute_half_squared_norms
        self.sample_double_relu = core.sample_double_relu
        self.sample_multinomial = core.sample_multinomial
        self.compute_product_entries = core.compute_product_entries
        self.encode_spikes = core.encode_spikes
        self.simulate_lif = core.simulate_lif

    @property
    def xp(self) -> ModuleType:
        return np if core.get_active_recording() is None else _TRACED_NAMESPACE

    def to_device[T: np.generic](self, array: NDArray[T]) -> NDArray[T]:
        return array

    def to_host[T: np.generic](self, array: NDArray[T]) -> NDArray[T]:
        return array

    def get_constant[T: np.generic](self, array: NDArray[T]) -> NDArray[T]:
        return array

    def upload_async[T: np.generic](self, array: NDArray[T], out: NDArray[T]) -> None:
        out[:] = array

    def download_array[T: np.generic](self, array: NDArray[T], out: NDArray[T]) -> None:
        out[:] = array

    def get_free_bytes(self) -> float:
        return math.inf

    def apply_optimizer_steps(self, step: OptimizerStep, updates: Iterable[Update]) -> None:
        apply_step = self.apply_optimizer_step
        for (parameter, gradient), moments in updates:
            if moments:
                apply_step(step, parameter, gradient, *moments)
            else:
                apply_step(step, parameter, gradient)  # unpacking an empty list is not free

    def __reduce__(self) -> str:
        """Pickle and copy by name, which preserves the identity of `CPU`."""
        return "CPU"

    def __repr__(self) -> str:
        return f"<CpuBackend {ISA}>"


def _restore_matrix(values: Float32Array) -> core.PackedMatrix:
    return core.pack_matrix(values)


def _reduce_matrix(
    matrix: core.PackedMatrix,
) -> tuple[Callable[[Float32Array], core.PackedMatrix], tuple[Float32Array]]:
    """Pickle plain values: the packed layout depends on the instruction set of each process."""
    return _restore_matrix, (matrix.to_numpy(),)


CPU: Backend = CpuBackend()
core.register_backend(CPU)
copyreg.pickle(core.PackedMatrix, _reduce_matrix)

# A child forked while OpenMP's threads exist would deadlock waiting for them.
os.register_at_fork(before=core.release_thread_pool)
