"""Prediction metrics, against scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import metrics as reference
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier

from dbnpipe import RBM
from dbnpipe.evaluation.metrics import evaluate_predictions
from dbnpipe.evaluation.predictions import MIN_PROBABILITY, Predictions, compute_metrics
from dbnpipe.evaluation.run_result import RunResult
from dbnpipe.families.dispatch import evaluate_run
from tests.support.prediction_runs import (
    PredictorAdapter,
    create_run,
    create_split,
    sample_rare_class,
)


@pytest.mark.parametrize("seed", range(6))
def test_multiclass_metrics_match_scikit_learn_despite_ties(seed):
    rng = np.random.default_rng(seed)
    class_count = 3 + seed
    y = rng.permutation(np.arange(80) % class_count)
    counts = rng.integers(1, 4, (80, class_count)) + np.eye(class_count)[y]
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    predicted = probabilities.argmax(axis=1)
    expected = {
        "error": reference.zero_one_loss(y, predicted),
        "balanced_accuracy": reference.balanced_accuracy_score(y, predicted),
        "log_loss": reference.log_loss(y, probabilities),
        "roc_auc": reference.roc_auc_score(y, probabilities, multi_class="ovr"),
        "average_precision": reference.average_precision_score(y, probabilities),
    }
    predictions = Predictions(y, predicted, np.arange(class_count), probabilities)
    assert compute_metrics(predictions) == pytest.approx(expected)


def test_binary_metrics_use_rare_class_and_decision_threshold(rng):
    x, y = sample_rare_class(rng, 600)
    estimator = FixedThresholdClassifier(LogisticRegression(), threshold=0.93)
    run = create_run(estimator, sample_rare_class(rng, 600), test=(x, y))
    probabilities = estimator.predict_proba(x)
    assert (estimator.predict(x) != estimator.classes_[probabilities.argmax(axis=1)]).any()
    expected = {
        "test_error": reference.zero_one_loss(y, estimator.predict(x)),
        "test_balanced_accuracy": reference.balanced_accuracy_score(y, estimator.predict(x)),
        "test_log_loss": reference.log_loss(y, probabilities),
        "test_roc_auc": reference.roc_auc_score(y, probabilities[:, 1]),
        "test_average_precision": reference.average_precision_score(
            y == "fraud", probabilities[:, 0]
        ),
    }
    assert evaluate_predictions(run) == pytest.approx(expected)


def test_absent_classes_are_skipped_and_unknown_classes_have_probability_zero(rng):
    x = rng.normal(size=(8, 1))
    run = create_run(
        DummyClassifier(),
        (x, np.array(list("aaaabbcd"))),
        test=(x[:4], list("aabz")),
        validation=(x[:2], list("bb")),
    )
    expected = {
        "test_error": 1 / 2,
        "test_balanced_accuracy": 1 / 3,
        "test_log_loss": -np.log([1 / 2, 1 / 2, 1 / 4, MIN_PROBABILITY]).mean(),
        "test_roc_auc": 1 / 2,
        "test_average_precision": np.mean([1 / 2, 1 / 4, 1 / 4]),
        "validation_error": 1,
        "validation_balanced_accuracy": 0,
        "validation_log_loss": np.log(4),
    }
    assert evaluate_predictions(run) == pytest.approx(expected)


def test_classifier_without_probabilities_has_only_error_rates(rng):
    data = sample_rare_class(rng, 100)
    run = create_run(RidgeClassifier(), data, test=data)
    assert list(evaluate_predictions(run)) == ["test_error", "test_balanced_accuracy"]


def test_validation_metrics_use_validation_model_and_predictions_are_cached(rng):
    x, y = data = sample_rare_class(rng, 200)
    run = create_run(LogisticRegression(), data, test=data, validation=data)
    member = PredictorAdapter(DummyClassifier().fit(x, y), x)
    run.final_model.get_validation_model = lambda: member
    metrics = evaluate_predictions(run)
    assert metrics["validation_roc_auc"] == 0.5 < metrics["test_roc_auc"]
    assert evaluate_predictions(run) == metrics
    assert run.final_model.predicted_row_count == 2 * len(x)  # `predict` and `predict_proba`


def test_saved_predictions_load_unchanged(rng, tmp_path):
    x, y = sample_rare_class(rng, 200)
    labels = np.where(x[:, 1] > 1, "other", y)
    run = create_run(LogisticRegression(), (x, y), test=(x, labels))
    predictions = run.predict_split("test")
    predictions.save(tmp_path / "predictions")
    loaded = Predictions.load(tmp_path / "predictions", run.final_model, labels)
    for name, values in vars(predictions).items():
        assert_array_equal(getattr(loaded, name), values)


def test_rbm_with_labels_keeps_validation_log_loss_for_its_likelihood(rng):
    x = rng.integers(2, size=(60, 4))
    y = x[:, 0]
    model = RBM(3, labels=True, n_iter=1, random_state=0).fit(x, y)
    run = RunResult({"dbm": model}, dict.fromkeys(("test", "validation"), create_split(x, y)))
    metrics = evaluate_run(run).metrics
    class_log_loss = pytest.approx(reference.log_loss(y, model.predict_proba(x)))
    assert metrics["validation_log_loss"] == pytest.approx(-model.log_likelihood(x).mean())
    assert metrics["validation_class_log_loss"] == class_log_loss
    assert metrics["test_log_loss"] == class_log_loss
