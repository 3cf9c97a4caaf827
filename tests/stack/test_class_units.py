"""Machines with ``labels=True``, whose visible layer includes the class."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from sklearn.base import clone

from dbnpipe import DBN, RBM, DBNClassifier
from dbnpipe.errors import InputError
from tests.support.generative_examples import (
    GENERATIVE_SETTINGS,
    PAIRED_STATES,
    sample_paired_bits,
)


@pytest.mark.parametrize(
    "model",
    [RBM(80), DBN((80, 60), method="pcd", binarize=True, schedule="linear")],
    ids=["RBM", "DBN"],
)
def test_class_units_predict_and_condition_samples(digits, model):
    x_train, y_train, x_test, y_test = digits
    class_names = np.array(list("abcdefghij"), object)
    partial_labels = np.where(np.arange(len(y_train)) % 4, class_names[y_train], None)
    model = clone(model).set_params(labels=True, n_iter=50, random_state=0, **GENERATIVE_SETTINGS)
    model.fit(x_train, partial_labels)
    assert model.score(x_test, class_names[y_test]) > 0.88

    classifier = DBNClassifier((50,), init="random", n_iter=20, random_state=0)
    classifier.fit(x_train, class_names[y_train])
    requested_classes = np.repeat(class_names, 10)
    samples = model.sample(100, requested_classes, n_sweeps=200)
    assert np.mean(classifier.predict(samples) == requested_classes) > 0.6  # 0.1 at random
    with pytest.raises(InputError, match="unknown class 'z'"):
        model.sample(1, "z")


def test_class_probabilities_match_enumerated_joint_distribution(rng):
    x = sample_paired_bits(rng, 500)
    rbm = RBM(5, labels=True, gain=2, n_iter=10, random_state=0).fit(x, x[:, 0] + x[:, 1])
    visible = np.array([[*bits, *one_hot] for bits in PAIRED_STATES for one_hot in np.eye(3)])
    preactivations = visible @ rbm.components_.T + rbm.intercept_hidden_
    log_weights = visible @ rbm.intercept_visible_ + np.logaddexp(0, preactivations).sum(1)
    log_joint = (log_weights - logsumexp(log_weights)).reshape(64, 3)

    assert_allclose(rbm.predict_proba(PAIRED_STATES), softmax(log_joint, axis=1), atol=1e-5)
    assert_allclose(rbm.log_likelihood(PAIRED_STATES, 2), log_joint[:, 2], atol=1e-4)
    assert_allclose(rbm.log_likelihood(PAIRED_STATES), logsumexp(log_joint, axis=1), atol=1e-4)


def test_rbm_without_labels_has_no_predict():
    assert not hasattr(RBM(), "predict")


@pytest.mark.parametrize("is_first_call", [True, False])
@pytest.mark.parametrize(
    ("y", "message"), [(None, "requires y"), (1, "64 rows, but y has 1 labels")]
)
def test_partial_fit_requires_one_label_per_row(is_first_call, y, message):
    rbm = RBM(4, labels=True, random_state=0)
    if not is_first_call:
        rbm.partial_fit(PAIRED_STATES, PAIRED_STATES[:, 0])
    previous_weights = getattr(rbm, "components_", None)
    with pytest.raises(InputError, match=message):
        rbm.partial_fit(PAIRED_STATES, y, classes=[0, 1])
    assert_array_equal(getattr(rbm, "components_", None), previous_weights)


@pytest.mark.parametrize("missing_label", [None, np.nan])
def test_sample_and_log_likelihood_reject_missing_labels(missing_label):
    rbm = RBM(4, labels=True, n_iter=1, random_state=0).fit(PAIRED_STATES, PAIRED_STATES[:, 0])
    with pytest.raises(InputError, match="y contains None or NaN"):
        rbm.sample(2, [1, missing_label])
    with pytest.raises(InputError, match="y contains None or NaN"):
        rbm.log_likelihood(PAIRED_STATES[:2], [1, missing_label])
