"""`DBM`, `ShapeBM`, `BoltzmannMachine` and `ConvolutionalRBM`, through their public methods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.special import expit, logsumexp
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from dbnpipe import (
    DBM,
    DBN,
    RBM,
    BoltzmannMachine,
    ConvolutionalRBM,
    DBNClassifier,
    DeepAutoencoder,
    ShapeBM,
    load,
)
from dbnpipe.errors import InputError
from dbnpipe.estimators.feature_extractor import FrozenExtractor
from tests.support.numpy_reference import enumerate_binary_states

BINARIZING_SETTINGS = {"preprocess": {"threshold": 0.45}, "random_state": 0}
MODELS = [
    DBM((40, 20), n_iter=15, **BINARIZING_SETTINGS),
    DBM((30, 20, 10), init="random", n_iter=40, **BINARIZING_SETTINGS),
    ShapeBM((60, 20), overlap=2, n_iter=15, **BINARIZING_SETTINGS),
    BoltzmannMachine((20,), n_iter=15, **BINARIZING_SETTINGS),
    ConvolutionalRBM(16, filter_size=5, n_iter=10, learning_rate=0.01, **BINARIZING_SETTINGS),
]

for_all_models = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


@for_all_models
def test_reloaded_model_outperforms_independent_pixels(model, digits, tmp_path):
    x_train = digits[0]
    x_test = (digits[2][:100] > 7) * 16.0
    pixel_means = (x_train > 7).mean(0).clip(0.001, 0.999)
    clone(model).fit(x_train).save(tmp_path / "model")
    model = load(tmp_path / "model")

    log_z = model.log_partition(x_test, n_runs=32, n_temperatures=300)
    baseline = np.log(np.where(x_test, pixel_means, 1 - pixel_means)).sum(1).mean()
    assert baseline + 3 < model.log_likelihood(x_test, log_z=log_z).mean() < -15

    samples = model.sample(200, n_sweeps=100) / 16
    assert np.isin(samples, (0, 1)).all()
    assert np.abs(samples.mean(0) - pixel_means).mean() < 0.07

    masked = np.where(np.arange(64) < 40, x_test, np.nan)
    completed = model.complete(masked, n_sweeps=200)
    assert_array_equal(completed[:, :40], x_test[:, :40])
    baseline_error = np.square(16 * pixel_means - x_test)[:, 40:].sum()
    assert np.square(completed - x_test).sum() < 0.9 * baseline_error
    assert np.isfinite(model.transform(masked)).all()


@for_all_models
def test_results_are_independent_of_thread_count(model, digits):
    x_train, _, x_test, _ = digits
    model = clone(model).set_params(n_iter=1, batch_size=100)
    if "pretrain" in model.get_params():
        model.set_params(pretrain={"n_iter": 1})
    with threadpool_limits(1):
        expected = clone(model).fit(x_train).transform(x_test)
    with threadpool_limits(2):
        assert_array_equal(model.fit(x_train).transform(x_test), expected)


def test_dbm_composes_rbms_with_doubled_inputs(digits):
    x = digits[0] / 16
    by_layer = {1: {"doubled": "hidden"}, 2: {"doubled": "both"}, 3: {"doubled": "visible"}}
    dbn = DBN((12, 8, 5), layer=by_layer, n_iter=2, random_state=0).fit(x)
    rbms = dbn.rbms_
    means = x
    for rbm, factor in zip(rbms, (2, 2, 1), strict=True):
        means = expit(factor * (means @ rbm.components_.T + rbm.intercept_hidden_))
    assert_allclose(dbn.transform(x), means, atol=1e-5)
    assert_allclose(DeepAutoencoder(n_iter=0).fit(x, start=dbn).transform(x), means, atol=1e-5)

    dbm = DBM(n_iter=0).fit(x, start=dbn)
    for weights, rbm in zip(dbm.weights_, rbms, strict=True):
        assert_array_equal(weights, rbm.components_.T)
    assert_allclose(dbm.biases_[1], rbms[0].intercept_hidden_ + rbms[1].intercept_visible_)
    assert_array_equal(DBM(n_iter=0).fit(x, start=dbm).transform(x), dbm.transform(x))


def test_dbm_rejects_start_without_doubled_inputs(digits):
    x = digits[0] / 16
    dbn = DBN((4, 3), n_iter=0).fit(x)
    with pytest.raises(InputError, match="layer 1 must be a dense RBM with doubled='hidden'"):
        DBM().fit(x, start=dbn)


@pytest.mark.parametrize("model", [DBN((4,)), DBM((4, 3))], ids=["DBN", "DBM"])
def test_fit_rejects_rbm_as_start(digits, model):
    x = digits[0][:50]
    with pytest.raises(InputError, match=r"start must be a DBN.*, got RBM"):
        model.fit(x, start=RBM(4, n_iter=0).fit(x))


def test_visible_lateral_weights_recover_ising_model(rng):
    states = 2 * enumerate_binary_states(5) - 1
    couplings = np.triu(rng.normal(0, 0.4, (5, 5)), 1)
    log_weights = (states @ couplings * states).sum(1)
    log_probabilities = log_weights - logsumexp(log_weights)
    x = rng.choice(states, 4000, p=np.exp(log_probabilities))
    settings = {"visible": "spin", "learning_rate": 0.01, "batch_size": 200, "gain": 0}
    model = BoltzmannMachine([1], links=[0], n_iter=15, random_state=0, **settings).fit(x)
    assert np.abs(model.log_likelihood(states) - log_probabilities).mean() < 0.1
    assert_allclose(model.links_[0], couplings + couplings.T, atol=0.1)


@pytest.mark.parametrize("links", [(), (1, 2)])
def test_classifier_starts_from_dbm_mean_field(digits, tmp_path, links):
    x_train, y_train, x_test, y_test = digits
    dbm = DBM((50, 30), links=links, n_iter=3, pretrain={"n_iter": 10}, random_state=0)
    dbm.fit(x_train)
    rows = dbm.preprocessor_.transform(x_test)
    extractor = FrozenExtractor.from_dbm(dbm, rows)
    first_layer = extractor.create_network().layers[0]
    preactivations = extractor.transform(rows) @ first_layer.coupling.to_numpy() + first_layer.bias
    mean_field = FrozenExtractor(dbm).transform(rows)[:, :50]
    assert np.abs(expit(preactivations) - mean_field).mean() < 1e-3

    classifier = DBNClassifier(n_iter=20, random_state=0).fit(x_train, y_train, start=dbm)
    classifier.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.score(x_test, y_test) > 0.94
    warm_started = DBNClassifier(n_iter=1, random_state=0).fit(x_train, y_train, start=loaded)
    assert warm_started.score(x_test, y_test) > 0.94


def test_convolutional_dbn_initializes_frozen_and_finetuned_classifiers(digits):
    x_train, y_train, x_test, y_test = digits
    by_layer = {2: {"filter_size": 2, "pool": 1}}
    settings = {"model": "convolutional", "filter_size": 3, "optimizer": "adamw", "n_iter": 3}
    dbn = DBN((16, 8), layer=by_layer, learning_rate=0.02, random_state=0, **settings).fit(x_train)
    assert [rbm.image_above_ for rbm in dbn.rbms_] == [[3, 3, 16], [2, 2, 8]]
    assert dbn.sample(2, n_sweeps=20).shape == (2, 64)

    linear = DBNClassifier(frozen=True, n_iter=40, random_state=0).fit(x_train, y_train, start=dbn)
    assert linear.network_.sizes == [3 * 3 * 16 + 2 * 2 * 8, 10]
    assert linear.score(x_test, y_test) > 0.9
    finetuned = DBNClassifier(n_iter=30, random_state=0).fit(x_train, y_train, start=dbn)
    assert finetuned.score(x_test, y_test) > 0.9


def test_convolutional_likelihoods_sum_to_at_most_one(rng):
    x = rng.random((200, 9)) < rng.random((200, 1))
    settings = {"model": "convolutional", "filter_size": 2, "n_iter": 20, "random_state": 0}
    dbn = DBN((2, 2), layer={2: {"model": "rbm"}}, **settings).fit(x)
    states = enumerate_binary_states(9)
    assert -0.3 < logsumexp(dbn.log_likelihood(states)) < 0.05  # a sampled lower bound
    assert logsumexp(dbn.rbms_[0].log_likelihood(states)) == pytest.approx(0, abs=1e-4)


def test_gaussian_convolutional_rbm_learns_color_images(rng):
    stripes = np.sin(np.arange(12) * 1.2 + rng.uniform(0, 7, (300, 1)))[:, None, :, None]
    images = stripes * rng.choice([-1, 1], (300, 1, 1, 3)) + rng.normal(0, 0.1, (300, 10, 12, 3))
    x = images.reshape(300, -1)
    preprocess = {"image": (10, 12, 3), "scale": "standard"}
    rbm = ConvolutionalRBM(
        16, filter_size=3, learning_rate=0.02, preprocess=preprocess, random_state=0
    )
    initial_error = clone(rbm).set_params(n_iter=0, gain=0).fit(x).reconstruction_error(x).mean()
    assert rbm.fit(x).reconstruction_error(x).mean() < initial_error / 3
    assert rbm.components_.shape == (16, 3, 3, 3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (DBM((8, 8), links=[3]), "links names layer 3, but the top is 2"),
        (DBM(method="pseudo"), "'pseudo' is for an RBM with dense weights"),
        (DBM(pretrain={"hidden": "spin"}), "but pretrain.layer 1 has .*hidden='spin'"),
        (BoltzmannMachine(visible="gaussian"), "links can join only binary visible units"),
        (ShapeBM((10, 4)), "four tiles, which cannot share 10 units"),
        (RBM(doubled="both", method="exact"), "requires dropout=0 and the method 'cd'"),
        (ConvolutionalRBM(filter_size=8), "8 x 8 pixels is too small"),
        (ConvolutionalRBM(preprocess={"whiten": "pca"}), "without a PCA rotation"),
        (DBN(layer={2: {"model": "convolutional"}}), "layer 2 needs images"),
        (DBNClassifier(frozen=True, init="random"), "frozen needs a pretrained model"),
        (DBNClassifier(init="dbm", distortion=1), "distortion needs images"),
        (
            DeepAutoencoder([4], pretrain={"model": "convolutional", "top": None, "n_iter": 0}),
            "cannot be unrolled",
        ),
    ],
)
def test_fit_rejects_incompatible_settings(digits, model, message):
    with pytest.raises(InputError, match=message):
        model.fit(digits[0][:50], digits[1][:50])


def test_shape_samples_are_no_more_speckled_than_training_shapes(rng):
    def count_isolated_pixels(rows):
        images = rows.reshape(-1, 12, 12).astype(int)
        neighbor_sums = ndimage.correlate(images, [[[0, 1, 0], [1, 0, 1], [0, 1, 0]]])
        return np.sum(neighbor_sums == 4 * (1 - images))

    coordinates = np.indices((12, 12)).reshape(2, -1, 1)
    distances = np.linalg.norm(coordinates - rng.uniform(4, 7, (2, 1, 100)), axis=0)
    disks = (distances < rng.uniform(3, 4.5, 100)).T
    pretrain = {"n_iter": 60, "learning_rate": 0.01}
    model = ShapeBM((64, 8), n_iter=10, pretrain=pretrain, random_state=0).fit(disks)

    samples = model.sample(50, n_sweeps=50)

    assert count_isolated_pixels(samples) <= count_isolated_pixels(disks) + 2
    assert abs(samples.mean() - disks.mean()) < 0.05
    model.samples_modes_ = False
    assert count_isolated_pixels(model.sample(50, n_sweeps=50)) > 30
