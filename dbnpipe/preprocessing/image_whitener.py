"""Whitening of photographs, whose statistics are the same at every position."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
lazy from scipy import fft

from dbnpipe.backend import Float32Array
from dbnpipe.layers.network import Layer, Network
from dbnpipe.serialization.registry import serializable
from dbnpipe.utils.blockwise import Rows, to_dense

# Added to each component's variance, relative to that of a pixel. It keeps noise from being
# amplified.
RELATIVE_EPSILON = 0.1
# The criteria of `are_photographs`.
EXTREME_RANGE_FRACTION = 1 / 32
MAX_EXTREME_PIXEL_FRACTION = 1 / 3
MIN_NEIGHBOR_CORRELATION = 0.5


@serializable("ImageWhitener", ["means", "color_axes", "gains"])
@dataclass(eq=False)
class ImageWhitener:
    """ZCA whitening whose axes are the discrete cosine basis times the principal colors.

    Only the variances along these axes are estimated, so a few images of any size suffice.

    Attributes
    ----------
    means : ndarray of shape (channel_count,)
    color_axes : ndarray of shape (channel_count, channel_count)
        One principal axis per column.
    gains : ndarray of shape (height, width, channel_count)
        The factor of each frequency and principal color.
    """

    means: Float32Array
    color_axes: Float32Array
    gains: Float32Array

    @classmethod
    def fit(cls, images: Float32Array) -> Self:
        """Fit to `images` of shape (image_count, height, width, channel_count)."""
        means = images.mean(axis=(0, 1, 2), dtype=float)
        centered = images - means
        covariance = np.einsum("nyxi,nyxj->ij", centered, centered) / centered[..., 0].size
        _, color_axes = np.linalg.eigh(covariance)
        variances = np.square(_compute_spectra(centered, color_axes)).mean(axis=0)
        gains = (variances + RELATIVE_EPSILON * variances.mean()) ** -0.5
        gains /= np.sqrt((variances * gains**2).mean())  # whitened pixels get unit variance
        return cls(*(array.astype(np.float32, order="C") for array in (means, color_axes, gains)))

    def project_block(self, block: Rows) -> Float32Array:
        """Whiten a block of flattened images."""
        images = to_dense(block).reshape(-1, *self.gains.shape)
        return self._filter_images(images - self.means, self.gains).reshape(block.shape)

    def restore_block(self, rows: Float32Array) -> Float32Array:
        """Invert `project_block`."""
        images = self._filter_images(rows.reshape(-1, *self.gains.shape), 1 / self.gains)
        return (images + self.means).reshape(rows.shape)

    @cached_property
    def inverse_network_(self) -> Network:
        """`restore_block` as a dense layer, which an autoencoder appends to its decoder."""
        size = self.gains.size
        (bias,) = self.restore_block(np.zeros((1, size), np.float32))
        weights = self.restore_block(np.eye(size, dtype=np.float32)) - bias
        return Network([Layer.from_arrays(weights, bias, "identity")])

    def _filter_images(self, images: Float32Array, gains: Float32Array) -> Float32Array:
        spectra = _compute_spectra(images, self.color_axes) * gains
        filtered = fft.idctn(spectra, axes=(1, 2), norm="ortho")
        return np.einsum("nyxi,ci->nyxc", filtered, self.color_axes, order="C")


def are_photographs(images: Float32Array) -> bool:
    """Return whether `images` vary smoothly, without a black or white background."""
    if min(images.shape[1:3]) < 2 or not (value_range := np.ptp(images)):
        return False
    margins = np.minimum(images - images.min(), images.max() - images)
    if np.mean(margins < EXTREME_RANGE_FRACTION * value_range) > MAX_EXTREME_PIXEL_FRACTION:
        return False
    # For neighbors with the correlation r, this is 2 * (1 - r) times the variance of a pixel.
    squared_difference = np.square(np.diff(images, axis=2)).mean()
    variance = images.var(axis=(0, 1, 2)).mean()
    return bool(squared_difference < 2 * (1 - MIN_NEIGHBOR_CORRELATION) * variance)


def _compute_spectra(images: Float32Array, color_axes: Float32Array) -> Float32Array:
    return fft.dctn(np.einsum("nyxc,ci->nyxi", images, color_axes), axes=(1, 2), norm="ortho")
