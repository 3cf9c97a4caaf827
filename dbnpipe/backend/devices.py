"""The back end of each `device` setting, and copies of models between back ends."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from dbnpipe.backend.cpu import CPU
from dbnpipe.backend.protocol import Backend
from dbnpipe.errors import InputError, make_cpu_only_error, make_unknown_name_error

CUDA_PACKAGES = ("torch", "triton", "array_api_compat", "cuda.bindings")
MIN_COMPUTE_CAPABILITY = (8, 0)  # for TF32 and bfloat16


def get_backend(device: str) -> Backend:
    """Return the back end of "cpu" or "cuda", or raise an `InputError` that says what is missing.

    "cuda" is PyTorch's current GPU, and initializes CUDA in this process.
    """
    if device == "cpu":
        return CPU
    if device != "cuda":
        raise make_unknown_name_error("device", str(device), ["cpu", "cuda"])
    count_gpus()
    module = import_module("dbnpipe.backend.cuda.backend")
    if not module.IS_INTERPRETED:
        _check_current_gpu()
    return module.get_cuda_backend()


def count_gpus() -> int:
    """Return the number of GPUs, without initializing CUDA. Raise `InputError` if there is none."""
    try:
        torch, triton, *_ = map(import_module, CUDA_PACKAGES)
    except ModuleNotFoundError as error:
        raise InputError(
            f"device='cuda' needs the package {error.name}; install dbnpipe with its extra, as in "
            "pip install '.[cuda]'"
        ) from None
    gpu_count: int = 1 if triton.knobs.runtime.interpret else torch.cuda.device_count()
    if not gpu_count:
        raise InputError(
            f"device='cuda' needs an NVIDIA GPU, but PyTorch {torch.__version__} finds none; check "
            "the driver and CUDA_VISIBLE_DEVICES, or use device='cpu'"
        )
    return gpu_count


def _check_current_gpu() -> None:
    cuda = sys.modules["torch"].cuda
    try:
        capability = cuda.get_device_capability()
    except RuntimeError as error:
        raise InputError(f"device='cuda' cannot initialize CUDA: {error}") from None
    if capability < MIN_COMPUTE_CAPABILITY:
        raise InputError(
            f"device='cuda' needs compute capability 8.0 (Ampere) or higher, but "
            f"{cuda.get_device_name()} has {capability[0]}.{capability[1]}"
        )


def select_gpu(index: int) -> None:
    """Make GPU `index`, which is below `count_gpus()`, that of device="cuda" in this thread."""
    sys.modules["torch"].cuda.set_device(index)


def get_array_backend(array: object) -> Backend:
    """Return the CUDA back end for a tensor on a GPU, and `CPU` for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return CPU
    tensor: Any = array
    triton = sys.modules.get("triton")
    if not (tensor.is_cuda or (triton and triton.knobs.runtime.interpret)):
        return CPU
    backend: Any = get_backend("cuda")
    if tensor.device != backend.device:
        raise ValueError(
            f"the tensor is on {tensor.device}, but the current device is {backend.device}; "
            "select its device with torch.cuda.device"
        )
    return backend


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Convert PyTorch's out-of-memory error to a `MemoryError` that says what to change."""
    try:
        yield
    except RuntimeError as error:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(error, torch.OutOfMemoryError):
            raise
        raise MemoryError(
            "the GPU is out of memory; reduce batch_size, n_chains or the layer sizes, stop other "
            "programs on it, or use device='cpu'"
        ) from None


def transfer_model[T](model: T, source: Backend, target: Backend) -> T:
    """Return `model`, which is on `source`, on `target`: itself if they are equal, else a copy.

    `model` consists of dataclasses, lists and tuples. Its packed matrices and float32 arrays are
    transferred; other arrays describe its structure and stay on the host. Objects that it refers
    to more than once, such as tied weights, remain shared.
    """
    if source is target:
        return model
    array_type = type(source.xp.empty(0))
    copies: dict[int, Any] = {id(source): target}

    def get_copy(value: Any) -> Any:
        if id(value) not in copies:
            copies[id(value)] = create_copy(value)
        return copies[id(value)]

    def create_copy(value: Any) -> Any:
        if isinstance(value, source.matrix_type):
            return target.pack_matrix(value.to_numpy())
        if isinstance(value, array_type):
            array = source.to_host(value)
            return target.to_device(array) if array.dtype == np.float32 else array
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(get_copy, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            if not type(value).__module__.startswith("dbnpipe."):  # its methods may use NumPy
                raise make_cpu_only_error(f"the extension {type(value).__name__}")
            names = [field.name for field in dataclasses.fields(value) if field.init]
            changes = {name: get_copy(getattr(value, name)) for name in names}
            return dataclasses.replace(value, **changes)
        return value

    return get_copy(model)
