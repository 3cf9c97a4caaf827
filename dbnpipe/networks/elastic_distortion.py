"""Data augmentation for images: random elastic distortions, translations and zooms."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from dbnpipe.backend import CPU, Backend, Float32Array, Float64Array, Gradient, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import Batch
from dbnpipe.training.objective import Objective

FREQUENCY_COUNT = 4  # per axis, including the constant
COSINE_COUNT = FREQUENCY_COUNT**2
AFFINE_COUNT = 2  # a translation and a zoom


class WarpBuffers(NamedTuple):
    """The arrays for one batch size. Allocating them costs as much as filling them."""

    coefficients: Float32Array  # (row_count, COSINE_COUNT + AFFINE_COUNT)
    y_coordinates: Float32Array  # (row_count, height * width)
    x_coordinates: Float32Array  # (row_count, height * width)
    warped_images: Float32Array  # (row_count, height * width * channel_count)


class ElasticDistortion:
    """Resample each image along a smooth random displacement field.

    The field along each axis is a random linear combination of basis fields: low-frequency
    cosines with normal coefficients, and a translation and a zoom with uniform ones.

    Parameters
    ----------
    image_shape : (height, width, channel_count)
    displacement_std : float
        The root mean square of the elastic displacement along each axis, in pixels.
    max_shift : float
        The largest translation, as a fraction of each side.
    max_zoom : float
        The largest relative change of each side.
    backend : Backend

    Attributes
    ----------
    pixel_coordinates : ndarray of shape (2, height * width)
        The y and x coordinates of the undistorted pixels.
    displacement_bases : list of PackedMatrix of shape (basis_count, height * width)
        The basis fields for y and for x.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        displacement_std: float,
        max_shift: float = 0,
        max_zoom: float = 0,
        *,
        backend: Backend = CPU,
    ) -> None:
        height, width, _ = image_shape
        self.image_shape = image_shape
        self.backend = backend
        self.has_affine_part = bool(max_shift or max_zoom)

        cosines = create_cosine_basis(height, width, displacement_std)
        pixel_coordinates = np.indices((height, width), np.float32).reshape(2, -1)
        self.pixel_coordinates: Float32Array = backend.to_device(pixel_coordinates)
        self.displacement_bases = []
        for coordinates, side in zip(pixel_coordinates, (height, width), strict=True):
            translation = np.full(len(coordinates), max_shift * side)
            zoom = max_zoom * (coordinates - coordinates.mean())
            self.displacement_bases.append(backend.pack_matrix([*cosines, translation, zoom]))
        self._get_buffers = cache(self._allocate_buffers)

    def _allocate_buffers(self, row_count: int) -> WarpBuffers:
        height, width, channel_count = self.image_shape
        allocate = self.backend.allocate_aligned
        return WarpBuffers(
            coefficients=allocate(row_count, COSINE_COUNT + AFFINE_COUNT),
            y_coordinates=allocate(row_count, height * width),
            x_coordinates=allocate(row_count, height * width),
            warped_images=allocate(row_count, height * width * channel_count),
        )

    def __call__(self, images: Float32Array, rng: CounterRNG) -> Float32Array:
        """Return distorted copies of flattened `images`, in a buffer that the next call reuses."""
        backend = self.backend
        row_count = len(images)
        coefficients, y_coordinates, x_coordinates, warped_images = self._get_buffers(row_count)
        for axis, source_coordinates in enumerate((y_coordinates, x_coordinates)):
            normals = rng.sample_normal((row_count, COSINE_COUNT), 1, backend)
            coefficients[:, :COSINE_COUNT] = normals
            if self.has_affine_part:
                uniforms = rng.sample_uniform((row_count, AFFINE_COUNT), backend)
                coefficients[:, COSINE_COUNT:] = 2 * uniforms - 1
            self.displacement_bases[axis].matmul(
                coefficients, bias=self.pixel_coordinates[axis], mean=source_coordinates
            )
        backend.warp_images(images, self.image_shape, y_coordinates, x_coordinates, warped_images)
        return warped_images


def create_cosine_basis(height: int, width: int, displacement_std: float) -> Float64Array:
    """Return the lowest 2-D DCT basis functions, with amplitudes proportional to 1 / frequency.

    Returns
    -------
    basis : ndarray of shape (COSINE_COUNT, height * width)
        Scaled so that a combination with standard normal coefficients has the root mean square
        `displacement_std`.
    """
    vertical, horizontal = (
        np.cos(np.outer(range(FREQUENCY_COUNT), (np.arange(side) + 0.5) * math.pi / side))
        for side in (height, width)
    )
    frequencies = np.hypot(*np.indices((FREQUENCY_COUNT, FREQUENCY_COUNT))).reshape(-1, 1)
    basis = np.kron(vertical, horizontal) / np.maximum(frequencies, 1)
    return basis * displacement_std / math.sqrt(np.square(basis).sum(axis=0).mean())


class DistortedObjective(Objective):
    """Train `objective` on inputs that are distorted anew at each step.

    Parameters
    ----------
    objective : Backpropagation
        Its metrics are computed on undistorted inputs.
    distortion : ElasticDistortion
    is_autoencoder : bool
        Use the distorted inputs as the targets too.
    """

    def __init__(
        self, objective: Backpropagation, distortion: ElasticDistortion, is_autoencoder: bool
    ) -> None:
        self.name = objective.name
        self.backend = objective.backend
        self.parameters = objective.parameters
        self.persistent_arrays = objective.persistent_arrays
        self.is_recordable = objective.is_recordable
        self.network = objective.network
        self.objective = objective
        self.distortion = distortion
        self.is_autoencoder = is_autoencoder

    def get_diagnostics(self) -> dict[str, float]:
        return self.objective.get_diagnostics()

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        return self.objective.get_learning_rate(settings)

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        distorted = self.distortion(batch[0], self.objective.rng)
        targets = distorted if self.is_autoencoder else batch[1]
        return self.objective.compute_gradients([distorted, targets], scale)

    def after_step(self) -> None:
        self.objective.after_step()

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        return self.objective.compute_metrics(batch)
