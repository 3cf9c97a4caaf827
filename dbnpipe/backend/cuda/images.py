"""The `ImageKernels` of the CUDA back end. They are bound by memory, so PyTorch's suffice."""

from collections.abc import Sequence

import torch
from torch.nn import functional


def combine_channels(
    x: torch.Tensor,
    coefficients: torch.Tensor,
    *,
    y: torch.Tensor | None = None,
    activation: str = "identity",
    out: torch.Tensor,
) -> None:
    """See `ImageKernels.combine_channels`."""
    offsets = coefficients[1] if y is None else torch.addcmul(coefficients[1], y, coefficients[2])
    torch.addcmul(offsets, x, coefficients[0], out=out)
    if activation != "identity":
        {"relu": functional.relu_, "elu": functional.elu_}[activation](out)


def sum_channel_moments(
    x: torch.Tensor,
    coefficients: torch.Tensor,
    *,
    deltas: torch.Tensor | None = None,
    activation: str = "identity",
) -> torch.Tensor:
    """See `ImageKernels.sum_channel_moments`."""
    centered = x - coefficients[2]
    if deltas is not None and activation != "identity":
        preactivations = torch.addcmul(coefficients[1], x, coefficients[0])
        deltas *= (
            preactivations > 0 if activation == "relu" else preactivations.clamp_(max=0).exp_()
        )
    terms = centered if deltas is None else deltas
    return torch.stack([terms.sum(dim=0), (terms * centered).sum(dim=0)]).double()


def pool_images(
    images: torch.Tensor,
    image_shape: Sequence[int],
    pool_shape: Sequence[int],
    *,
    pooled: torch.Tensor,
    argmax_indices: torch.Tensor | None = None,
) -> None:
    """See `ImageKernels.pool_images`."""
    maxima, indices = _view_pools(images, image_shape, pool_shape).flatten(4).max(dim=4)
    pooled.copy_(maxima.flatten(1))
    if argmax_indices is not None:
        argmax_indices.copy_(indices.flatten(1))


def unpool_images(
    pooled: torch.Tensor,
    image_shape: Sequence[int],
    pool_shape: Sequence[int],
    argmax_indices: torch.Tensor,
    *,
    images: torch.Tensor,
) -> None:
    """See `ImageKernels.unpool_images`."""
    pools = _view_pools(images.zero_(), image_shape, pool_shape)
    shape = (*pools.shape[:4], 1, 1)
    positions = torch.arange(pool_shape[0] * pool_shape[1], device=pooled.device).view(*pool_shape)
    pools.copy_(pooled.reshape(shape) * (argmax_indices.reshape(shape) == positions))


def _view_pools(
    images: torch.Tensor, image_shape: Sequence[int], pool_shape: Sequence[int]
) -> torch.Tensor:
    """Return a view of shape (image_count, grid_height, grid_width, channel_count, *pool_shape)."""
    pool_height, pool_width = pool_shape
    pixels = images.unflatten(1, image_shape)
    return pixels.unfold(1, pool_height, pool_height).unfold(2, pool_width, pool_width)
