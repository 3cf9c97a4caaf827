"""ContrastiveEncoder as a feature extractor and as a classifier's initialization."""

import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from dbnpipe import ContrastiveEncoder, DBNClassifier, load
from dbnpipe.errors import InputError


def create_small_encoder(**overrides):
    settings = {"layers": (128,), "head": (64, 32), "views": "image", "random_state": 0}
    return ContrastiveEncoder(**settings | overrides)


@pytest.mark.parametrize(
    "settings",
    [{}, {"negatives": "bank"}, {"views": "table", "noise": 0.1}],
    ids=["in_batch", "memory_bank", "swap_noise"],
)
def test_embedding_supports_linear_classifier(settings, digits, tmp_path):
    x_train, y_train, x_test, y_test = digits
    trained = create_small_encoder(n_iter=40, **settings).fit(x_train)
    untrained = create_small_encoder(n_iter=0, **settings).fit(x_train)
    assert trained.score(x_test) > untrained.score(x_test) + 0.3

    classifier = DBNClassifier(frozen=True, n_iter=60, learning_rate=0.03, random_state=0)
    classifier.fit(x_train, y_train, start=trained).save(tmp_path)
    assert load(tmp_path).score(x_test, y_test) > 0.95


@pytest.mark.parametrize(
    "architecture", [{}, {"filters": [4], "filter_size": 3}], ids=["dense", "convolutional"]
)
def test_contrastive_pretraining_initializes_classifier(architecture, digits):
    x_train, y_train, x_test, y_test = digits
    settings = {"views": "image", "n_iter": 3, "head": [8]} | architecture
    model = DBNClassifier([64], init="contrastive", contrastive=settings, n_iter=20, random_state=0)
    assert model.fit(x_train, y_train).score(x_test, y_test) > 0.94

    encoder = ContrastiveEncoder([20, 10], **settings).fit(x_train)
    classifier = DBNClassifier([20], n_iter=0).fit(x_train, y_train, start=encoder)
    layer_pairs = zip(classifier.network_.layers[:-1], encoder.encoder_.layers[:-1], strict=True)
    for classifier_layer, encoder_layer in layer_pairs:
        assert_array_equal(classifier_layer.coupling.to_numpy(), encoder_layer.coupling.to_numpy())


@pytest.mark.parametrize("negatives", ["batch", "bank"])
def test_training_is_independent_of_thread_count(negatives, digits):
    x_train = digits[0]
    model = create_small_encoder(n_iter=1, negatives=negatives)
    with threadpool_limits(1):
        expected = model.fit_transform(x_train)
    with threadpool_limits(2):
        assert_array_equal(model.fit_transform(x_train), expected)


def test_image_views_reject_rows_without_image_shape(rng):
    with pytest.raises(InputError, match="7 values do not form a square"):
        ContrastiveEncoder(views="image").fit(rng.random((9, 7)))
