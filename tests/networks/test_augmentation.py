"""Swap noise and elastic distortion."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe import DBNClassifier, DeepAutoencoder
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.networks.augmentation import SwapNoise
from dbnpipe.networks.elastic_distortion import ElasticDistortion


def test_swap_noise_replaces_whole_cells_within_their_column():
    # The integer part of a value identifies its row, and the fractional part its column.
    rows = np.float32(np.arange(1000)[:, None] + [0, 0.25, 0.5, 0.75])
    swapped = SwapNoise(0.3, source_columns=np.array([0, 1, 1, 2]))(rows, CounterRNG(0))

    assert_array_equal(swapped % 1, rows % 1)
    assert_array_equal(swapped[:, 1] // 1, swapped[:, 2] // 1)
    is_replaced = swapped != rows
    assert_allclose(is_replaced.mean(axis=0), 0.3, atol=0.05)
    donor_offsets = (swapped - rows)[is_replaced] % 1000
    assert abs(donor_offsets.mean() - 500) < 30
    assert_array_equal(SwapNoise(0, np.arange(4))(rows, CounterRNG(0)), rows)


def test_elastic_displacements_are_smooth_with_requested_std():
    # The two channels hold each pixel's coordinates, so their change is the displacement.
    coordinates = np.indices((60, 80), np.float32).transpose(1, 2, 0)
    images = coordinates.reshape(1, -1).repeat(500, axis=0)
    distorted = ElasticDistortion([60, 80, 2], displacement_std=0.3)(images, CounterRNG(0))

    displacements = (distorted - images).reshape(500, 60, 80, 2)
    mean_squares = np.square(displacements, dtype=float).mean(axis=(0, 1, 2))
    assert_allclose(np.sqrt(mean_squares), 0.3, rtol=0.08)
    assert np.abs(np.diff(displacements, axis=1)).mean() < 0.03


def test_shift_and_zoom_span_requested_ranges():
    # Each pixel holds its x coordinate. Column 20 is the center.
    images = np.tile(np.arange(41, dtype=np.float32), (2000, 3))

    shifted = ElasticDistortion((3, 41, 1), 0, max_shift=0.1)(images, CounterRNG(0))
    shifts = shifted[:, 20] - 20
    assert_allclose([shifts.min(), shifts.max()], [-4.1, 4.1], atol=0.05)

    zoomed = ElasticDistortion((3, 41, 1), 0, max_zoom=0.2)(images, CounterRNG(0))
    assert_allclose(zoomed[:, 20], 20, atol=1e-3)
    assert_allclose([zoomed[:, 30].min(), zoomed[:, 30].max()], [28, 32], atol=0.05)


def test_distortion_reduces_test_error_on_small_training_set(digits):
    x_train, y_train, x_test, y_test = digits
    settings = {"init": "random", "n_iter": 200, "preprocess": {"image": (8, 8)}, "random_state": 0}

    def compute_classification_error(distortion):
        model = DBNClassifier([100], distortion=distortion, **settings)
        return 1 - model.fit(x_train[:60], y_train[:60]).score(x_test, y_test)

    def compute_reconstruction_error(distortion):
        model = DeepAutoencoder([100, 20], distortion=distortion, **settings)
        return -model.fit(x_train[:60]).score_samples(x_test).mean()

    assert compute_classification_error(0) > 1.1 * compute_classification_error(0.4)
    assert compute_reconstruction_error(0) > 1.1 * compute_reconstruction_error(0.4)
