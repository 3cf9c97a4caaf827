"""Recurrent and segmentation models with device="cuda", against the CPU back end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from dbnpipe import RNNRBM, Segmenter, SequenceClassifier, SequenceTagger
from tests.cuda.conftest import requires_gpu
from tests.cuda.test_models import SGD, collect_tensors
from tests.support.interruption import fit_with_interruption
from tests.support.mask_examples import create_blocks
from tests.support.sequence_examples import create_requests, create_reviews

pytestmark = pytest.mark.usefixtures("full_precision")

GENERATOR = np.random.default_rng(0)
TEXTS = ["a b c", "b", "c a a d", "d b"]
TAGS = ["O B-x I-x", "B-x", "O O B-y O", "B-y O"]
SIGNALS = [GENERATOR.normal(size=(length, 2)) for length in (2, 3, 1, 3)]
ROLLS = [GENERATOR.random((length, 6)) < 0.4 for length in (3, 2, 3)]
IMAGES = GENERATOR.normal(size=(2, 4, 6))
MASKS = GENERATOR.integers(-1, 3, IMAGES.shape)
RECURRENT = {"layers": (3,), "n_iter": 1, "batch_size": 2, **SGD}
TOKENS = RECURRENT | {"embedding_size": 4, "min_count": 1}
SEGMENTER = {"width": 2, "n_iter": 1, "crops_per_image": 2, "batch_size": 2, **SGD}
FITS = {
    "lstm-tagger": (SequenceTagger(**TOKENS, clip_norm=0.1), TEXTS, TAGS),
    "elman-tagger": (
        SequenceTagger(**TOKENS, cell="elman", window=3, normalize_embeddings=True),
        TEXTS,
        TAGS,
    ),
    "mean-classifier": (
        SequenceClassifier(**TOKENS | {"optimizer": "adadelta"}, pooling="mean"),
        TEXTS,
        [0, 1, 1, 0],
    ),
    "max-classifier": (
        SequenceClassifier(**RECURRENT | {"layers": (2, 3)}, pooling="max", input_dropout=0.2),
        SIGNALS,
        [0, 1, 1, 0],
    ),
    "rnnrbm": (RNNRBM(**RECURRENT, n_components=4, k=3, transpose=1), ROLLS, None),
    "unet": (Segmenter(depth=1, l2_penalty=0.01, **SEGMENTER), IMAGES, MASKS),
    "cnn1d": (Segmenter("cnn1d", depth=2, filter_size=3, stride=2, **SEGMENTER), IMAGES, MASKS),
}


def fit_on_both(estimator, *data):
    models = (clone(estimator).set_params(random_state=0, device=name) for name in ("cuda", "cpu"))
    return [model.fit(*data) for model in models]


def compute_outputs(model, X):
    if not isinstance(model, RNNRBM):
        return np.concatenate(model.predict_proba(X), axis=None)
    outputs = [
        model.log_likelihood(X, n_temperatures=3, direction=direction)
        for direction in ("forward", "reverse")
    ]
    outputs += [model.sample(2, n_frames=2, n_sweeps=2, start=start) for start in (None, X[:2])]
    return np.concatenate(outputs, axis=None)


@pytest.mark.parametrize("name", FITS)
def test_fit_and_inference_match_the_cpu(name):
    estimator, X, y = FITS[name]
    actual, expected = fit_on_both(estimator, X, y)
    actual_tensors = collect_tensors(actual)
    for path, values in collect_tensors(expected).items():
        assert_allclose(actual_tensors[path], values, atol=2e-4, err_msg=path)
    assert actual.history_[0] == pytest.approx(expected.history_[0], rel=1e-3)
    assert_allclose(compute_outputs(actual, X), compute_outputs(expected, X), atol=5e-4)


@requires_gpu
@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (SequenceTagger(layers=(150,)), create_requests(100)),
        (SequenceClassifier(layers=(70, 40)), create_reviews(100)),
        (RNNRBM(batch_size=20), ([GENERATOR.random((9, 88)) < 0.1 for _ in range(40)],)),
        (Segmenter("fcn8", width=4, crops_per_image=1), create_blocks(8, (64, 96))),
        (Segmenter(crops_per_image=1), create_blocks(8, (64, 48))),
    ],
)
def test_larger_fit_matches_the_cpu_and_resumes_bitwise(estimator, data, tmp_path):
    actual, expected = fit_on_both(estimator.set_params(n_iter=2, **SGD), *data)
    assert actual.history_[0] == pytest.approx(expected.history_[0], rel=0.02)
    resumed_tensors = collect_tensors(fit_with_interruption(actual, tmp_path, *data))
    for path, values in collect_tensors(actual).items():
        assert_array_equal(resumed_tensors[path], values, err_msg=path)
