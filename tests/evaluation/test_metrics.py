"""The metrics of a run, against NumPy and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.decomposition import PCA

from dbnpipe import RBM, Autoencoder, DBNClassifier, DBNRegressor, Whitener
from dbnpipe.evaluation import metrics
from dbnpipe.evaluation.run_result import RunResult, Split
from dbnpipe.protocols import LogZ
from tests.support.generative_examples import (
    PAIRED_STATES,
    compute_joint_distribution,
    sample_paired_bits,
)
from tests.support.numpy_reference import to_numpy

NETWORK_SETTINGS = {"init": "random", "n_iter": 2, "random_state": 0}


def create_run(model, pca=None, **splits):
    return RunResult({"model": model}, splits, pca)


def create_labeled_split(x, y):
    return Split(x, np.arange(len(x)), y)


@pytest.fixture(scope="module")
def binary_rbm():
    x = sample_paired_bits(np.random.default_rng(0), 200)
    return RBM(3, n_iter=2, gain=2, random_state=0).fit(x)


def test_classification_error_counts_only_labeled_held_out_rows(rng):
    x = rng.normal(size=(60, 3))
    y = rng.choice(["a", "b", "c"], 60)
    model = DBNClassifier((4,), **NETWORK_SETTINGS).fit(x, y)
    labeled_indices = np.arange(0, 60, 2)
    run = create_run(
        model,
        test=Split(x, labeled_indices, y[labeled_indices]),
        validation=Split(x),
        train=create_labeled_split(x, y),
    )
    expected = np.mean((model.predict(x) != y)[labeled_indices])
    assert 0 < expected < 1
    values = metrics.evaluate_predictions(run)
    assert values["test_error"] == expected
    assert all(name.startswith("test_") for name in values)


def test_regression_metrics_match_numpy_and_omit_r2_of_one_row(rng):
    x = rng.normal(size=(60, 3))
    y = 100 + 10 * x[:, 0]
    model = DBNRegressor((4,), **NETWORK_SETTINGS).fit(x, y)
    run = create_run(
        model, test=create_labeled_split(x, y), validation=create_labeled_split(x[:1], y[:1])
    )
    squared_errors = np.square(model.predict(x) - y)
    expected = {
        "test_rmse": np.sqrt(squared_errors.mean()),
        "test_mae": np.sqrt(squared_errors).mean(),
        "test_r2": 1 - squared_errors.mean() / y.var(),
        "validation_rmse": np.sqrt(squared_errors[0]),
        "validation_mae": np.sqrt(squared_errors[0]),
    }
    assert metrics.evaluate_predictions(run) == pytest.approx(expected, rel=1e-5)


def test_model_without_predict_has_no_prediction_metrics(binary_rbm):
    run = create_run(binary_rbm, test=create_labeled_split(PAIRED_STATES, PAIRED_STATES[:, 0]))
    assert metrics.evaluate_predictions(run) == {}


def test_reconstruction_errors_match_numpy_and_pca(rng):
    x = rng.random((80, 5))
    model = Autoencoder(2, n_iter=2, preprocess={"scale": "none"}, random_state=0).fit(x)
    reconstructions = x
    for layer in [*model.encoder_.layers, *model.decoder_.layers]:
        reconstructions = expit(reconstructions @ to_numpy(layer.coupling) + layer.bias)
    errors = np.square(reconstructions - x).sum(1)
    pca = PCA(2).fit(x)
    pca_errors = np.square(pca.inverse_transform(pca.transform(x)) - x).sum(1)

    run = create_run(model, Whitener(2).fit(x), test=Split(x[:50]), validation=Split(x[50:]))
    expected = {
        "reconstruction_error": errors[:50].mean(),
        "pca_reconstruction_error": pca_errors[:50].mean(),
        "validation_reconstruction_error": errors[50:].mean(),
        "validation_pca_reconstruction_error": pca_errors[50:].mean(),
    }
    assert metrics.evaluate_reconstructions(run, model) == pytest.approx(expected, rel=1e-4)


def compute_independent_baseline(rbm, rows):
    means = rbm.machine_.visible_means
    return np.log(np.where(rows, means, 1 - means)).sum(axis=1).mean()


def test_exact_log_likelihood_matches_enumeration(binary_rbm):
    log_probabilities = np.log(compute_joint_distribution(binary_rbm).sum(1))
    splits = {"test": Split(PAIRED_STATES[:40]), "validation": Split(PAIRED_STATES[40:])}
    evaluation = metrics.evaluate_likelihood(create_run(binary_rbm, **splits), binary_rbm)
    expected = {
        "log_likelihood": log_probabilities[:40].mean(),
        "independent_log_likelihood": compute_independent_baseline(binary_rbm, PAIRED_STATES[:40]),
        "validation_log_loss": -log_probabilities[40:].mean(),
    }
    assert evaluation.metrics == pytest.approx(expected, abs=1e-4)
    assert not evaluation.warnings


@pytest.mark.parametrize(("gap", "warning_count"), [(-1, 0), (1, 0), (3, 1)])
def test_validation_log_loss_uses_larger_ais_estimate(binary_rbm, monkeypatch, gap, warning_count):
    log_likelihood = np.log(compute_joint_distribution(binary_rbm).sum(1)).mean()
    exact = binary_rbm.log_partition().forward
    estimate = LogZ(forward=exact, forward_error=0.1, reverse=exact + gap, reverse_error=0.2)
    monkeypatch.setattr(RBM, "log_partition", lambda self, X: estimate)

    run = create_run(binary_rbm, test=Split(PAIRED_STATES), validation=Split(PAIRED_STATES))
    evaluation = metrics.evaluate_likelihood(run, binary_rbm)
    expected = {
        "log_likelihood": log_likelihood,
        "independent_log_likelihood": compute_independent_baseline(binary_rbm, PAIRED_STATES),
        "log_likelihood_error": 0.1,
        "reverse_log_likelihood": log_likelihood - gap,
        "reverse_log_likelihood_error": 0.2,
        "validation_log_loss": max(-log_likelihood, gap - log_likelihood),
    }
    assert evaluation.metrics == pytest.approx(expected, abs=1e-4)
    assert sum("log Z" in warning for warning in evaluation.warnings) == warning_count


def test_undefined_likelihood_becomes_warning():
    model = RBM(3, dropout=0.5, n_iter=1, random_state=0).fit(PAIRED_STATES)
    evaluation = metrics.evaluate_likelihood(create_run(model, test=Split(PAIRED_STATES)), model)
    assert evaluation.metrics == {}
    assert "with dropout" in evaluation.warnings[0]


def test_imputation_errors_cover_only_masked_cells(rng):
    x = rng.normal([5, -3], [2, 0.5], (100, 2))
    model = RBM(3, n_iter=1, preprocess={"scale": "standard"}, random_state=0).fit(x)
    is_masked = np.random.default_rng(0).random(x.shape) < metrics.MASKED_FRACTION
    masked = np.where(is_masked, np.nan, x)
    imputations = {
        "model": model.complete(masked, n_sweeps=metrics.IMPUTATION_SWEEP_COUNT),
        "mean or mode": x.mean(0),
    }

    errors = metrics.compute_imputation_errors(model, x)
    assert errors.keys() == imputations.keys()
    for method, values in imputations.items():
        expected = np.square((values - x) / x.std(0)).mean(0, where=is_masked)
        assert_allclose(errors[method], expected, rtol=1e-4)
