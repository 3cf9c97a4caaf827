"""Training networks through the estimators: conjugate gradients, convolutions, invalid settings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from dbnpipe import DBN, Autoencoder, DBNClassifier, DBNRegressor, load
from dbnpipe.errors import InputError

FULL_BATCH_CG = {
    "init": "random",
    "optimizer": "cg",
    "line_searches": 50,
    "batch_size": 10**6,
    "n_iter": 3,
}
CONVOLUTIONAL = {
    "init": "random",
    "filters": [12],
    "filter_size": 3,
    "dropout": 0.1,
    "max_norm": 1.5,
    "random_state": 0,
}


def test_conjugate_gradient_matches_logistic_regression(digits):
    x = digits[0] / 16
    y = digits[1]
    model = DBNClassifier([], weight_decay=0.01, **FULL_BATCH_CG).fit(x, y)
    reference = LogisticRegression(alpha=0.01 * len(x), tol=1e-8, max_iter=1000).fit(x, y)
    assert_allclose(model.predict_proba(x), reference.predict_proba(x), atol=3e-3)


def test_conjugate_gradient_solves_linear_regression(digits):
    x = digits[0] / 16
    y = x @ np.arange(64)
    assert DBNRegressor([], weight_decay=0, **FULL_BATCH_CG).fit(x, y).score(x, y) > 0.999


def test_convolutional_classifier_learns_under_max_norm_and_reloads(digits, tmp_path):
    x_train, y_train, x_test, y_test = digits
    model = DBNClassifier([40], n_iter=12, **CONVOLUTIONAL).fit(x_train, y_train)
    model.save(tmp_path)

    assert load(tmp_path).score(x_test, y_test) > 0.96
    dense_weights = model.network_.layers[1].coupling.to_numpy()
    assert np.linalg.norm(dense_weights, axis=0).max() == pytest.approx(1.5, rel=1e-3)


def test_convolutional_classifier_is_independent_of_thread_count(digits):
    x_train, y_train, x_test, _ = digits
    model = DBNClassifier([40], n_iter=1, batch_size=100, **CONVOLUTIONAL)
    with threadpool_limits(1):
        expected = model.fit(x_train, y_train).predict_proba(x_test)
    with threadpool_limits(2):
        assert_array_equal(model.fit(x_train, y_train).predict_proba(x_test), expected)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (DBNClassifier(filters=[4]), "set init to 'random'"),
        (DBNClassifier(init="random", filters=[4, 4]), "2 x 2 pixels is too small"),
        (DBNClassifier(preprocess={"image": [5, 5]}), "but a row has 64 values"),
        (DBNClassifier(distortion=1, preprocess={"whiten": "pca"}), "without a PCA rotation"),
        (DBNClassifier(distortion=1, preprocess={"scale": "standard"}), "pixels on one scale"),
        (DBNClassifier(optimizer="cg", dropout=0.1), "dropout cannot be used with 'cg'"),
        (DBNRegressor(adversarial=1), "needs classes"),
        (DBN(noise=0.2), "noise is set, but does not apply to the model 'rbm'"),
        (DBN(model="autoencoder", k=3), "k is set, but does not apply"),
        (Autoencoder(optimizer="cg"), "is for fine-tuning"),
        (Autoencoder(noise=2), "must be below 1"),
    ],
)
def test_incompatible_settings_raise_input_error(digits, model, message):
    x_train, y_train, _, _ = digits
    with pytest.raises(InputError, match=message):
        model.fit(x_train[:50], y_train[:50])
