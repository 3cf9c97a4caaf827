"""The gradients of each architecture, its buffers, and prediction in tiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.buffers import BufferRequest, allocate_shared_buffers
from dbnpipe.layers.image_layers import BatchNormalization
from dbnpipe.preprocessing.raster_encoder import RasterEncoder
from dbnpipe.raster_readers.objects import convert_rasters
from dbnpipe.segmentation import tiling
from dbnpipe.segmentation.architectures import create_network
from dbnpipe.segmentation.crops import CropSampler
from dbnpipe.segmentation.objective import SegmentationObjective
from dbnpipe.settings import SegmenterSettings
from tests.support.graph_reference import compute_graph_outputs

# The settings, and the size of an input
NETWORKS = {
    "unet": ({"depth": 2, "width": 3}, (8, 12)),
    "unet with Winograd": ({"depth": 1}, (6, 10)),
    "1D unet": ({"depth": 2, "width": 3}, (20,)),
    "fcn8": ({"architecture": "fcn8", "width": 1}, (64, 32)),
    "tutorial fcn8": ({"architecture": "fcn8", "width": 1, "variant": "tutorial"}, (32, 32)),
    "cnn1d": ({"architecture": "cnn1d", "depth": 2, "stride": 4}, (120,)),
    "tutorial cnn1d": ({"architecture": "cnn1d", "depth": 2, "variant": "tutorial"}, (40,)),
}


def create_example(name, size=None):
    values, default_size = NETWORKS[name]
    size = size or default_size
    settings = SegmenterSettings(
        **values, batch_size=2, dropout=0, dice_weight=3, l2_penalty=0.01, labels=(0, 1, 2)
    )
    rng = np.random.default_rng(0)
    rasters = convert_rasters(rng.normal(size=(2, *size, 2)), rng.integers(-1, 3, (2, *size)))
    network = create_network(settings, 2, 3, rng, is_1d=rasters.is_1d)
    for parameter in network.graph.parameters:
        if isinstance(parameter, np.ndarray):
            parameter += rng.uniform(0.05, 0.3, parameter.shape)
    return settings, network, RasterEncoder.fit(rasters, settings), rasters


def copy_parameters(graph):
    return {id(value): CPU.copy_to_host(value).astype(float) for value in graph.parameters}


@pytest.mark.parametrize("name", NETWORKS)
def test_every_gradient_matches_finite_differences(name):
    settings, network, encoder, rasters = create_example(name)
    sampler = CropSampler(network, encoder, settings, rasters)
    rng = np.random.default_rng(1)
    pixels, classes = sampler.sample_crops(rasters, rng)
    graph = network.create_graph(*sampler.shape)
    values = copy_parameters(graph)

    def compute_loss(values):
        logits = compute_graph_outputs(graph, pixels, values, is_training=True)
        losses = -np.take_along_axis(log_softmax(logits, axis=3), classes[..., None], axis=3)
        squares = sum(np.square(array).sum() for array in values.values() if array.ndim == 2)
        p = softmax(logits, axis=3)[classes >= 0]
        y = np.eye(3)[classes[classes >= 0]]
        dice_loss = 1 - np.mean((2 * (p * y).sum(axis=0) + 1) / ((p + y).sum(axis=0) + 1))
        penalty = settings.l2_penalty * squares
        return losses[classes >= 0].mean() + settings.dice_weight * dice_loss + penalty

    objective = SegmentationObjective(network, sampler, settings, CounterRNG(0))
    gradients = {}
    for parameter, gradient in objective.compute_crop_gradients(pixels, classes):
        total = CPU.zeros_like(parameter)
        CPU.accumulate_gradient(total, gradient)
        gradients[id(parameter)] = CPU.copy_to_host(total)
    normalization_count = sum(isinstance(layer, BatchNormalization) for layer in graph.layers)
    assert len(gradients) == len(values) - 2 * normalization_count
    loss = compute_loss(values)
    for key, gradient in gradients.items():
        step = 1e-7 * rng.normal(size=gradient.shape)
        difference = compute_loss(values | {key: values[key] + step}) - loss
        tolerance = 2e-3 * np.linalg.norm(gradient * step) + 1e-13
        assert difference == pytest.approx((gradient * step).sum(), abs=tolerance)


def assemble_logits(network, encoder, rasters):
    logits = np.full((len(rasters), *rasters.sizes[0], 3), np.nan)
    tile_count = 0
    for tile, values in tiling.iterate_logits(network, encoder, rasters):
        logits[tile.raster][tile.region] = values
        tile_count += 1
    return logits, tile_count


@pytest.mark.parametrize("name", NETWORKS)
def test_prediction_matches_reference(name):
    _, network, encoder, rasters = create_example(name)
    pixels = encoder.standardize_pixels(rasters.pixels).reshape(2, *rasters.sizes[0], 2)
    graph = network.create_graph(*rasters.sizes[0])
    expected = compute_graph_outputs(graph, pixels, copy_parameters(graph), is_training=False)
    logits, _ = assemble_logits(network, encoder, rasters)
    assert_allclose(logits, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("unet", (131, 150)),
        ("unet with Winograd", (63, 70)),
        ("1D unet", (333,)),
        ("fcn8", (5, 900)),
        ("tutorial fcn8", (1100, 3)),
        ("cnn1d", (1001,)),
        ("tutorial cnn1d", (3, 201)),
    ],
)
def test_tiled_prediction_equals_prediction_in_one_piece(name, size, monkeypatch):
    _, network, encoder, rasters = create_example(name, size)
    expected, tile_count = assemble_logits(network, encoder, rasters)
    assert tile_count == 2
    monkeypatch.setattr(tiling, "MAX_VALUES_PER_LEVEL", 100)
    logits, tile_count = assemble_logits(network, encoder, rasters)
    assert tile_count >= 6
    assert_allclose(logits, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("architecture", "expected_count"), [("unet", 37e6), ("cnn1d", 0.72e6)])
def test_tutorial_architectures_have_published_weight_counts(architecture, expected_count):
    settings = SegmenterSettings(architecture, width=64, variant="tutorial")
    network = create_network(settings, 2, 2, np.random.default_rng(0), is_1d=False)
    count = sum(np.prod(parameter.shape) for parameter in network.graph.parameters)
    assert count == pytest.approx(expected_count, rel=0.02)


def test_batch_normalization_keeps_precision_at_large_means():
    x = np.random.default_rng(0).normal(1e4, 2, (3, 5000)).astype(np.float32)
    layer = BatchNormalization.create_identity([50, 50, 2], "identity").bind_training_buffers(3)
    layer.forward([x], np.empty_like(x))
    layer.update_running_averages(len(x))
    pixels = x.reshape(-1, 2).astype(float)
    assert_allclose(layer.means, 0.1 * pixels.mean(axis=0), rtol=1e-6)
    assert_allclose(layer.variances, 0.9 + 0.1 * pixels.var(axis=0), rtol=1e-5)


def test_buffers_share_memory_only_if_their_lifetimes_are_disjoint():
    rng = np.random.default_rng(0)
    times = np.sort(rng.integers(30, size=(40, 2))).tolist()
    requests = {
        key: BufferRequest(int(rng.integers(1, 50)), *pair) for key, pair in enumerate(times)
    }
    buffers = allocate_shared_buffers(requests, 3, CPU)
    pairs = [
        (requests[first], requests[second])
        for first in requests
        for second in range(first)
        if np.shares_memory(buffers[first], buffers[second])
    ]
    assert pairs
    assert all(a.last_time < b.first_time or b.last_time < a.first_time for a, b in pairs)
