"""The per-row losses against scikit-learn, and their standard errors against resampling."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from dbnpipe.retraining.evaluators import compute_standard_error
from dbnpipe.retraining.prediction_losses import LOSS_FUNCTIONS

CLASSIFICATION_ORACLES = {
    "log_loss": metrics.log_loss,
    "brier": lambda y, p: metrics.brier_score_loss(y, p, scale_by_half=False),
    "error": lambda y, p: metrics.zero_one_loss(y, p.argmax(axis=1)),
    "balanced_error": lambda y, p: 1 - metrics.balanced_accuracy_score(y, p.argmax(axis=1)),
    "auc": lambda y, p: 1 - metrics.roc_auc_score(y, p, multi_class="ovr"),
}


def generate_classes(rng):
    classes = rng.choice(3, 400, p=[0.7, 0.2, 0.1])
    return classes, softmax((np.eye(3)[classes] + rng.normal(size=(400, 3))).round(1), axis=1)


def generate_numbers(rng):
    return rng.normal(size=(2, 400))


@pytest.mark.parametrize("name", CLASSIFICATION_ORACLES)
def test_mean_loss_equals_classification_metric(rng, name):
    data = generate_classes(rng)
    assert LOSS_FUNCTIONS[name](*data).mean() == pytest.approx(CLASSIFICATION_ORACLES[name](*data))


@pytest.mark.parametrize(
    ("name", "oracle"),
    [("rmse", metrics.root_mean_squared_error), ("mae", metrics.mean_absolute_error)],
)
def test_mean_loss_equals_regression_metric(rng, name, oracle):
    data = generate_numbers(rng)
    assert LOSS_FUNCTIONS[name](*data).mean() == pytest.approx(oracle(*data))


@pytest.mark.parametrize(
    ("name", "generate"),
    [("auc", generate_classes), ("log_loss", generate_classes), ("rmse", generate_numbers)],
)
def test_standard_error_matches_spread_between_samples(rng, name, generate):
    samples = [LOSS_FUNCTIONS[name](*generate(rng)) for _ in range(200)]
    expected = np.std([losses.mean() for losses in samples])
    assert np.mean(list(map(compute_standard_error, samples))) == pytest.approx(expected, rel=0.15)
