"""`Segmenter`, its labels and its crops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import f1_score, jaccard_score

from dbnpipe import Segmenter
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.raster_encoder import RasterEncoder
from dbnpipe.raster_readers.objects import convert_rasters
from dbnpipe.segmentation.architectures import create_network
from dbnpipe.segmentation.crops import CropSampler
from dbnpipe.segmentation.metrics import PixelScores
from dbnpipe.settings import SegmenterSettings
from tests.support.interruption import fit_with_interruption
from tests.support.mask_examples import SMALL_SEGMENTER, create_blocks


@pytest.fixture(scope="module")
def model():
    return Segmenter(**SMALL_SEGMENTER, random_state=0).fit(*create_blocks(10))


def test_model_segments_images_of_other_sizes(model):
    X, y = create_blocks(3, (40, 28), seed=1)
    assert model.score(X, y) > 0.95
    images = [X[0], X[1][:7, :21], X[2][:1, :2]]
    masks = model.predict(images)
    assert [mask.shape for mask in masks] == [image.shape for image in images]
    assert_array_equal(masks[0], model.predict(X)[0])
    assert_array_equal(model.classes_[model.predict_proba(X).argmax(axis=3)], model.predict(X))


def test_scores_match_scikit_learn(model):
    X, y = create_blocks(3, seed=1)
    y[0] = 255 - y[0]
    pair = y.ravel(), model.predict(X).ravel()
    scores = PixelScores.from_confusions(model.count_confusions(X, y))
    assert_allclose(scores.dice, f1_score(*pair, average=None))
    assert model.score(X, y) == pytest.approx(jaccard_score(*pair, average="macro"))


def test_channels_may_come_first_or_last():
    X, y = create_blocks(6)
    signals, labels = np.stack([X[:, 0], X[:, 1]], axis=2), y[:, 0]
    model = Segmenter("cnn1d", width=4, depth=2, filter_size=3, n_iter=1, random_state=0)
    expected = clone(model).fit(signals, labels).predict_proba(signals)
    channels_first = signals.transpose(0, 2, 1)
    assert_array_equal(model.fit(channels_first, labels).predict_proba(channels_first), expected)


def test_warm_start_continues_and_keeps_classes(model):
    X, y = create_blocks(10, seed=2)
    warm_model = clone(model).set_params(n_iter=0).fit(X, y, start=model)
    assert_array_equal(warm_model.predict_proba(X), model.predict_proba(X))
    with pytest.raises(InputError, match="item 0 has the unknown label 7"):
        warm_model.fit(X, np.where(y, 7, 0), start=model)


def test_early_stopping_restores_running_statistics():
    X, y = create_blocks(6)
    validation = X, 255 - y  # gets worse with training
    model = Segmenter(**SMALL_SEGMENTER, patience=3, random_state=0).fit(
        X, y, validation=validation
    )
    losses = [epoch["validation_loss"] for epoch in model.history_]
    probabilities = np.take_along_axis(model.predict_proba(X), validation[1][..., None] // 255, 3)
    assert -np.log(probabilities).mean() == pytest.approx(losses[0], rel=1e-4)
    assert losses[0] < losses[-1]


@pytest.mark.parametrize(
    ("labels", "settings", "expected_classes"),
    [
        ([0, 255], {}, [0, 255]),
        ([0, 128, 255], {}, [0, 128, 255]),
        ([0, 1, 2, 255], {}, [0, 1, 2]),
        ([0, 1, 2, 255], {"ignore_label": None}, [0, 1, 2, 255]),
        ([0, 1, 2], {"ignore_label": 0}, [1, 2]),
        ([-100, 0, np.nan, 1], {}, [0, 1]),
        ([0, 1, 255], {"labels": (0, 1, 5)}, [0, 1, 5]),
    ],
)
def test_classes_exclude_ignored_labels(labels, settings, expected_classes):
    masks = np.tile(np.repeat(labels, 2), (2, 2, 1))
    rasters = convert_rasters(np.zeros(masks.shape), masks)
    encoder = RasterEncoder.fit(rasters, SegmenterSettings(**settings))
    assert encoder.classes.tolist() == expected_classes
    assert not encoder.find_unknown_label(rasters)


def replace_value(array, index, value):
    array = array.astype(type(value))
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: (X, y[:, 1:]), r"mask of item 0 has the shape \(11, 16\)"),
        (lambda X, y: (X, y[1:]), "one mask for each of the 4"),
        (lambda X, y: (X, None), "y must have the mask"),
        (lambda X, y: (X, 0 * y), "at least 2 classes"),
        (lambda X, y: (replace_value(X, (2, 3, 3), np.nan), y), "item 2 contains NaN"),
        (lambda X, y: (X, replace_value(y, (1, 0, 0), 0.5)), "item 1 has the label 0.5"),
        (lambda X, y: (X, replace_value(y, (3, 0, 0), 128)), "item 3 has the unknown label 128"),
        (lambda X, y: (X, np.vstack([y[:2], y[2:] // 255])), "is 1 in the mask of item 2"),
        (lambda X, y: ([X[0], X[1, 0]], [y[0], y[1, 0]]), "item 1 is a signal"),
    ],
)
def test_invalid_examples_are_explained(change, message):
    with pytest.raises(InputError, match=message):
        Segmenter(**SMALL_SEGMENTER).fit(*change(*create_blocks(4)))


def test_image_outside_a_list_is_rejected(model):
    with pytest.raises(InputError, match="takes a list of images"):
        model.predict(np.zeros((8, 8)))


@pytest.mark.parametrize("architecture", ["unet", "cnn1d"])
@pytest.mark.parametrize(
    "warps", [{}, {"rotation": 180, "shear": 0.4, "zoom": 0.5, "elastic": 3}], ids=["plain", "warp"]
)
def test_crop_moves_image_and_mask_together(architecture, warps):
    """The pixels are their own coordinates, from which the labels can be computed."""
    settings = SegmenterSettings(
        architecture, depth=1, crop_size=12, flips="both", ignore_label=None, **warps
    )
    y, x = np.indices((20, 30))
    rasters = convert_rasters([np.dstack([y, x])], [y // 2 * 15 + x // 2])[np.zeros(20, int)]
    encoder = RasterEncoder.fit(rasters, settings)
    rng = np.random.default_rng(0)
    network = create_network(settings, 2, 2, rng, is_1d=False)
    pixels, classes = CropSampler(network, encoder, settings, rasters).sample_crops(rasters, rng)
    coordinates = pixels * encoder.stds + encoder.means
    centers = 2 * np.stack(np.divmod(classes, 15), axis=3) + 0.5
    assert np.abs(coordinates - centers).max() < 1.1
    assert len(np.unique(coordinates[:, 0, 0].round(), axis=0)) > 10
    assert set(np.sign(coordinates[:, 0, -1, 1] - coordinates[:, 0, 0, 1])) == {-1, 1}


def test_crop_ignores_padding_of_small_image():
    X, y = create_blocks(2)
    rasters = convert_rasters([X[0], X[1][:5, :6]], [y[0], y[1][:5, :6]])
    settings = SegmenterSettings(depth=1, flips="both")
    rng = np.random.default_rng(0)
    network = create_network(settings, 1, 2, rng, is_1d=False)
    sampler = CropSampler(network, RasterEncoder.fit(rasters, settings), settings, rasters)
    _, classes = sampler.sample_crops(rasters, rng)
    assert (classes >= 0).sum(axis=(1, 2)).tolist() == [12 * 16, 5 * 6]


def test_resumed_fit_is_identical(tmp_path):
    model = Segmenter(**SMALL_SEGMENTER, flips="both", elastic=1, random_state=0)
    X, y = create_blocks(6)
    resumed = fit_with_interruption(model, tmp_path, X, y)
    assert resumed.history_ == model.fit(X, y).history_
    assert_array_equal(resumed.predict_proba(X), model.predict_proba(X))
