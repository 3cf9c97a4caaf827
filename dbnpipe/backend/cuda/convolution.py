"""Convolution by cuDNN, converted to and from the layouts of `ConvolutionPlan`."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from ..types import IDENTITY, ConvolutionGeometry, Epilogue
from .epilogue import apply_epilogue
from .matrix import CudaMatrix


@dataclass(frozen=True)
class CudaConvolutionPlan:
    """The `ConvolutionPlan` of the CUDA back end. See `Backend.plan_convolution`."""

    geometry: ConvolutionGeometry

    @property
    def input_size(self) -> int:
        return math.prod(self.geometry.image_shape)

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return self.geometry.grid_shape

    @property
    def pool_size(self) -> int:
        return self.geometry.pool_size

    @property
    def position_count(self) -> int:
        return math.prod(self.grid_shape) * (self.pool_size**2 if self.geometry.unpooled else 1)

    @property
    def is_pooling(self) -> bool:
        return self.pool_size > 1 and not self.geometry.unpooled

    def convolve(
        self,
        filters: CudaMatrix,
        argmax_indices: torch.Tensor | None,
        x: torch.Tensor,
        epilogue: Epilogue = IDENTITY,
        **keywords: Any,
    ) -> None:
        with _configure_cudnn(filters):
            images, padding = self._pad_images(x)
            maps = functional.conv2d(
                images, self._view_filters(filters), None, self.geometry.strides, padding
            )
        grid_height, grid_width = self.grid_shape
        pools = maps.reshape(len(x), -1, grid_height, self.pool_size, grid_width, self.pool_size)
        features = pools.permute(0, 2, 4, 3, 5, 1)
        if self.is_pooling:
            features, indices = features.flatten(3, 4).max(dim=3)
            if argmax_indices is not None:
                argmax_indices.copy_(indices.flatten(1))
        apply_epilogue(features.flatten(1).contiguous(), epilogue, **keywords)

    def convolve_transposed(
        self,
        filters: CudaMatrix,
        argmax_indices: torch.Tensor | None,
        x: torch.Tensor,
        epilogue: Epilogue = IDENTITY,
        **keywords: Any,
    ) -> None:
        maps = self._unpool_features(x, argmax_indices)
        with _configure_cudnn(filters):
            images = functional.conv_transpose2d(
                maps, self._view_filters(filters), stride=self.geometry.strides
            )
        padding = [-side for side in self._list_padding()]
        rows = functional.pad(images, padding).permute(0, 2, 3, 1).flatten(1)
        apply_epilogue(rows.contiguous(), epilogue, **keywords)

    def accumulate_filter_gradient(
        self,
        out: CudaMatrix,
        argmax_indices: torch.Tensor | None,
        x: torch.Tensor,
        deltas: torch.Tensor,
        scale: float,
    ) -> None:
        maps = self._unpool_features(deltas, argmax_indices)
        filters = self._view_filters(out)
        with _configure_cudnn(out):
            images, padding = self._pad_images(x)
            gradient = conv2d_weight(images, filters.shape, maps, self.geometry.strides, padding)
        filters.add_(gradient, alpha=scale)

    def _view_filters(self, filters: CudaMatrix) -> torch.Tensor:
        shape = (*self.geometry.filter_shape, self.geometry.image_shape[2])
        return filters.values.unflatten(1, shape).permute(0, 3, 1, 2)

    def _list_padding(self) -> list[int]:
        """Return the left, right, top and bottom padding. It crops an edge that fills no pool."""
        image_shape, filter_shape, strides, padding, pool_size, _ = self.geometry
        sides = []
        for axis in (1, 0):
            length = (self.grid_shape[axis] * pool_size - 1) * strides[axis] + filter_shape[axis]
            sides += [padding[axis], length - image_shape[axis] - padding[axis]]
        return sides

    def _pad_images(self, x: torch.Tensor) -> tuple[torch.Tensor, tuple[int, int]]:
        """Return NCHW images, and the padding that remains for cuDNN, which must be symmetric."""
        images = x.unflatten(1, self.geometry.image_shape).permute(0, 3, 1, 2)
        left, right, top, bottom = padding = self._list_padding()
        if left == right >= 0 and top == bottom >= 0:
            return images, (top, left)
        return functional.pad(images, padding), (0, 0)

    def _unpool_features(
        self, features: torch.Tensor, argmax_indices: torch.Tensor | None
    ) -> torch.Tensor:
        """Return NCHW feature maps, with each pooled value at the position of its maximum."""
        grid_height, grid_width = self.grid_shape
        pool_size = self.pool_size
        if self.is_pooling:
            if argmax_indices is None:
                raise ValueError("argmax_indices is required to undo max-pooling, got None")
            shape = (len(features), self.position_count, 1, -1)
            positions = torch.arange(pool_size**2, device=features.device)[:, None]
            features = features.reshape(shape) * (argmax_indices.reshape(shape) == positions)
        pools = features.reshape(len(features), grid_height, grid_width, pool_size, pool_size, -1)
        maps = pools.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return maps.permute(0, 3, 1, 2)


def _configure_cudnn(filters: CudaMatrix) -> AbstractContextManager[None]:
    return torch.backends.cudnn.flags(
        enabled=True, deterministic=True, allow_tf32=filters.precision != "float32"
    )
