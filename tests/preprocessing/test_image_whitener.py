"""Whitening of photographs, and the filters that a convolutional RBM then learns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import fft
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

from dbnpipe import DBN, ConvolutionalRBM, DBNClassifier
from dbnpipe.preprocessing import image_whitener
from dbnpipe.preprocessing.image_whitener import ImageWhitener, are_photographs
from dbnpipe.recipes import Recipe

SHAPE = (10, 12, 3)


@pytest.fixture(scope="module")
def photographs():
    patches = [
        extract_patches_2d(image, SHAPE[:2], max_patches=300, random_state=0)
        for image in load_sample_images().images
    ]
    return np.vstack(patches) / np.float32(255)


def flatten_images(images):
    return images.reshape(len(images), -1)


def test_whitened_frequencies_have_unit_variance(photographs, monkeypatch):
    monkeypatch.setattr(image_whitener, "RELATIVE_EPSILON", 0)
    gray_images = photographs[..., :1]
    whitened = ImageWhitener.fit(gray_images).project_block(flatten_images(gray_images))
    spectra = fft.dctn(whitened.reshape(-1, *SHAPE[:2]), axes=(1, 2), norm="ortho")
    assert_allclose(np.square(spectra).mean(axis=0), 1, atol=1e-3)


def test_whitener_of_three_images_is_invertible(photographs):
    whitener = ImageWhitener.fit(photographs[:3])
    rows = flatten_images(photographs[3:20])
    whitened = whitener.project_block(rows)
    assert_allclose(whitener.restore_block(whitened), rows, atol=1e-5)
    assert_allclose(whitener.inverse_network_.forward(whitened), rows, atol=1e-4)


def test_only_smooth_images_without_background_are_photographs(photographs, digits, rng):
    assert are_photographs(photographs)
    assert not are_photographs(digits[0].reshape(-1, 8, 8, 1))
    assert not are_photographs(rng.random((50, *SHAPE)))
    assert not are_photographs(np.ones((5, *SHAPE)))


def test_default_filters_are_not_uniform_colors(photographs):
    def compute_uniform_fraction(**preprocess):
        model = ConvolutionalRBM(
            8, filter_size=3, n_iter=15, preprocess={"image": SHAPE, **preprocess}, random_state=0
        )
        filters = model.fit(flatten_images(photographs)).components_
        return np.square(filters.mean(axis=(1, 2))).mean() / np.square(filters).mean()

    assert compute_uniform_fraction() < 0.3 < compute_uniform_fraction(whiten="none")


def test_every_convolutional_stack_whitens_by_default(photographs):
    rows = flatten_images(photographs[::20])
    stack = {"layers": (2,), "layer": {1: {"model": "convolutional"}}, "n_iter": 0}
    options = {"preprocess": {"image": SHAPE}}
    classifier = DBNClassifier(pretrain=stack, n_iter=0, **options)
    for model in DBN(**stack, **options), classifier:
        model.fit(rows, np.arange(len(rows)) % 2)
        assert isinstance(model.preprocessor_.whitener, ImageWhitener)
    assert Recipe.load("crbm").preprocess.whiten == "photographs"
    assert Recipe.load("crbm", ["pretrain.visible=bernoulli"]).preprocess.whiten == "auto"
