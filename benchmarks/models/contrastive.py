"""An epoch of contrastive learning with InfoNCE, against JAX and PyTorch.

The baselines use `ContrastiveEncoder`'s default settings. They warp images by bilinear
interpolation, where dbnpipe's is bicubic.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy import torch
lazy from torch.nn import functional

from benchmarks.comparison import Comparison
from benchmarks.datasets import IMAGE_SHAPE, load_images
from benchmarks.harness import Case
from benchmarks.models.networks import (
    LEARNING_RATE,
    ONE_EPOCH_SETTINGS,
    create_jax_adam_epoch,
    create_random_layers,
    forward,
)
lazy from dbnpipe import ContrastiveEncoder
lazy from dbnpipe.networks.elastic_distortion import ElasticDistortion

ROW_COUNT = 10_000
TABLE_COLUMN_COUNT = 50
BATCH_SIZE = 200
VIEW_COUNT = 2 * BATCH_SIZE
ENCODER_SIZES = (512, 512)
HEAD_SIZES = (256, 64)
TEMPERATURE = 0.5
SWAP_PROBABILITY = 0.3


class BaselineConstants(NamedTuple):
    """The fixed arrays of the augmentation and of the loss."""

    displacement_bases: np.ndarray  # (2, basis_count, pixel_count)
    pixel_coordinates: np.ndarray  # (2, 1, pixel_count)
    positive_indices: np.ndarray  # for each view, the other view of the same row
    diagonal_mask: np.ndarray  # added to the logits, to exclude each view's similarity to itself


def create_baseline_constants():
    distortion = ElasticDistortion(
        (*IMAGE_SHAPE, 1), displacement_std=1.7, max_shift=0.06, max_zoom=0.12
    )
    return BaselineConstants(
        displacement_bases=np.stack([basis.to_numpy() for basis in distortion.displacement_bases]),
        pixel_coordinates=distortion.pixel_coordinates[:, None],
        positive_indices=(np.arange(VIEW_COUNT) + BATCH_SIZE) % VIEW_COUNT,
        diagonal_mask=(np.eye(VIEW_COUNT) * -1e30).astype(np.float32),
    )


def create_jax_epoch(views, initial_layers, batches):
    bases, pixel_coordinates, positive_indices, diagonal_mask = create_baseline_constants()

    def swap_values(rows, key):
        uniforms = jax.random.uniform(key, rows.shape)
        # One draw decides whether to swap a value and, if so, which row replaces it.
        offsets = uniforms * (uniforms < SWAP_PROBABILITY) * VIEW_COUNT / SWAP_PROBABILITY
        source_indices = jnp.arange(VIEW_COUNT)[:, None] + jnp.int32(offsets)
        return jnp.take_along_axis(rows, source_indices % VIEW_COUNT, axis=0)

    def warp_image(row, *coordinates):
        image = row.reshape(IMAGE_SHAPE)
        return jax.scipy.ndimage.map_coordinates(image, coordinates, order=1, mode="nearest")

    def distort_images(rows, key):
        coefficients = jax.random.normal(key, (2, VIEW_COUNT, bases.shape[1]))
        return jax.vmap(warp_image)(rows, *(coefficients @ bases + pixel_coordinates))

    augment = swap_values if views == "table" else distort_images

    def compute_loss(layers, batch, key, _chains):
        embeddings = forward(layers, augment(jnp.vstack([batch, batch]), key), jax.nn.relu)
        embeddings = embeddings / jnp.linalg.norm(embeddings, axis=1, keepdims=True)
        logits = embeddings @ embeddings.T / TEMPERATURE + diagonal_mask
        return -jax.nn.log_softmax(logits)[np.arange(VIEW_COUNT), positive_indices].mean(), None

    return create_jax_adam_epoch(compute_loss, initial_layers, batches)


def create_torch_epoch(views, initial_layers, batches):
    constants = map(torch.from_numpy, create_baseline_constants())
    bases, pixel_coordinates, positive_indices, diagonal_mask = constants
    layers = [
        [torch.tensor(array, requires_grad=True) for array in layer] for layer in initial_layers
    ]
    parameters = [parameter for layer in layers for parameter in layer]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, fused=True)
    image_center = (IMAGE_SHAPE[0] - 1) / 2

    def swap_values(rows):
        uniforms = torch.rand(rows.shape)
        offsets = uniforms * (uniforms < SWAP_PROBABILITY) * VIEW_COUNT / SWAP_PROBABILITY
        source_indices = torch.arange(VIEW_COUNT)[:, None] + offsets.long()
        return rows.gather(0, source_indices % VIEW_COUNT)

    def distort_images(rows):
        coefficients = torch.randn(2, VIEW_COUNT, bases.shape[1])
        coordinates = (coefficients @ bases + pixel_coordinates) / image_center - 1  # in [-1, 1]
        grid = coordinates.permute(1, 2, 0).reshape(VIEW_COUNT, *IMAGE_SHAPE, 2)
        images = rows.reshape(VIEW_COUNT, 1, *IMAGE_SHAPE)
        warped_images = functional.grid_sample(
            images, grid, mode="bilinear", padding_mode="border", align_corners=True
        )
        return warped_images.flatten(1)

    augment = swap_values if views == "table" else distort_images

    def run_epoch():
        for batch in torch.from_numpy(batches):
            outputs = forward(layers, augment(torch.vstack([batch, batch])), torch.relu)
            embeddings = functional.normalize(outputs)
            logits = embeddings @ embeddings.T / TEMPERATURE + diagonal_mask
            optimizer.zero_grad()
            functional.cross_entropy(logits, positive_indices).backward()
            optimizer.step()

    return run_epoch


def prepare_epoch(library, views):
    """Prepare an epoch on MNIST (`views="image"`) or on Gaussian noise (`views="table"`)."""
    if views == "table":
        rng = np.random.default_rng(0)
        rows = rng.standard_normal((ROW_COUNT, TABLE_COLUMN_COUNT), np.float32)
    else:
        rows = load_images("mnist").rows[:ROW_COUNT]
    if library == "dbnpipe":
        model = ContrastiveEncoder(views=views, precision="float32", **ONE_EPOCH_SETTINGS)
        return Case(lambda: model.fit(rows))

    column_count = rows.shape[1]
    layers = create_random_layers([column_count, *ENCODER_SIZES, *HEAD_SIZES])
    batches = rows.reshape(-1, BATCH_SIZE, column_count)
    create_epoch = create_jax_epoch if library == "jax" else create_torch_epoch
    return Case(create_epoch(views, layers, batches))


TRAINING_COMPARISONS = {
    "InfoNCE, digits": Comparison(partial(prepare_epoch, views="image")),
    "InfoNCE, 50 columns": Comparison(partial(prepare_epoch, views="table")),
}
