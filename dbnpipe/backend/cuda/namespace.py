"""The array namespace of the CUDA back end."""

from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as array_api
from numpy.typing import DTypeLike


class TensorNamespace(ModuleType):
    """The array API over tensors, with constructors that take NumPy dtypes and use `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(__name__)
        self.device = device
        self.zeros = partial(self._allocate_tensor, torch.zeros)
        self.empty = partial(self._allocate_tensor, torch.empty)

    def __getattr__(self, name: str) -> Any:
        return getattr(array_api, name)

    def full(self, shape: Any, value: float, dtype: DTypeLike = float) -> torch.Tensor:
        return self._allocate_tensor(torch.empty, shape, dtype).fill_(value)

    def arange(self, stop: int) -> torch.Tensor:
        return torch.arange(stop, device=self.device)

    def asarray(
        self, tensor: torch.Tensor, dtype: DTypeLike | None = None, copy: bool = False
    ) -> torch.Tensor:
        return tensor.to(convert_dtype(dtype or tensor.dtype), copy=copy)

    def astype(self, tensor: torch.Tensor, dtype: DTypeLike) -> torch.Tensor:
        return tensor.to(convert_dtype(dtype), copy=True)

    def maximum(self, tensor: torch.Tensor, bound: float, out: Any = None) -> torch.Tensor:
        return torch.clamp(tensor, min=bound, out=out)

    def minimum(self, tensor: torch.Tensor, bound: float, out: Any = None) -> torch.Tensor:
        return torch.clamp(tensor, max=bound, out=out)

    def einsum(
        self, equation: str, *operands: torch.Tensor, dtype: DTypeLike | None = None
    ) -> torch.Tensor:
        if dtype is not None:
            operands = tuple(operand.to(convert_dtype(dtype)) for operand in operands)
        return torch.einsum(equation, *operands)

    def _allocate_tensor(
        self, constructor: Any, shape: Any, dtype: DTypeLike = float
    ) -> torch.Tensor:
        return constructor(shape, dtype=convert_dtype(dtype), device=self.device)


def convert_dtype(dtype: DTypeLike) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)
