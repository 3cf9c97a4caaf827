"""The temperature and the decision threshold, against scikit-learn's metrics."""

from functools import partial

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from dbnpipe.estimators.calibration import choose_threshold, fit_logit_scale
from dbnpipe.estimators.embedding_ensemble import HeldOutOutputs

SCORERS = {
    "accuracy": metrics.accuracy_score,
    "balanced_accuracy": metrics.balanced_accuracy_score,
    "f1": metrics.f1_score,
    "mcc": metrics.matthews_corrcoef,
}


@pytest.mark.parametrize("scale", [0.4, 1, 2.5])
def test_logit_scale_recovers_the_true_temperature(rng, scale):
    logits = rng.normal(size=(20_000, 3)).astype(np.float32)
    targets = rng.multinomial(1, softmax(scale * logits.astype(float), axis=1)).argmax(axis=1)
    assert fit_logit_scale(logits, targets, np.ones(20_000)) == pytest.approx(scale, rel=0.05)


@pytest.mark.parametrize("positive_index", [0, 1])
@pytest.mark.parametrize("metric", SCORERS)
def test_chosen_threshold_is_optimal(rng, metric, positive_index):
    margins = rng.integers(-6, 3, 80) / 2  # with ties
    is_positive = rng.random(80) < expit(margins)
    logits = np.outer(margins, np.arange(2) == positive_index).astype(np.float32)
    weights = rng.random(80)
    held_out = HeldOutOutputs(logits, (is_positive == positive_index).astype(int), weights)
    threshold = choose_threshold(held_out, positive_index, metric)
    score = partial(SCORERS[metric], is_positive, sample_weight=weights)
    best_score = max(score(margins >= value) for value in [*np.unique(margins), np.inf])
    assert score(expit(margins) > threshold) == pytest.approx(best_score)
