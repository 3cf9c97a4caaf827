"""The values that the plotting functions draw, against scikit-learn and the models."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score, confusion_matrix, roc_auc_score

from dbnpipe import RBM, DBNClassifier, DBNRegressor, DeepAutoencoder
from dbnpipe.errors import InputError
from dbnpipe.evaluation.predictions import Predictions
from dbnpipe.report import plots
from dbnpipe.report.plots.prediction_plots import find_worst_predictions
from tests.support.cli import SALES_PATH


def draw_plot(plot, model, *arguments):
    """Call `plot` on a new axis, and return that axis."""
    axis = Figure().subplots()
    plot(model, axis, *arguments)
    return axis


def get_scatter_points(axis):
    return axis.collections[0].get_offsets()


@pytest.fixture(scope="module")
def classifier(digits):
    return DBNClassifier((16,), n_iter=2, random_state=0).fit(*digits[:2])


@pytest.fixture
def features_and_ages():
    table = pd.read_csv(SALES_PATH)
    ages = table.pop("age").fillna(40)
    return table, ages


def test_confusion_plot_matches_scikit_learn(classifier, digits):
    x_test, y_test = digits[2:]
    counts = np.zeros((10, 10))
    for text in draw_plot(plots.confusion, classifier, x_test, y_test).texts:
        column, row = text.get_position()
        counts[row, column] = int(text.get_text())
    assert_array_equal(counts, confusion_matrix(y_test, classifier.predict(x_test)))


def test_areas_under_probability_curves_match_scikit_learn(classifier, digits):
    x_test, y_test = digits[2:]
    is_positive = y_test == 9
    probabilities = classifier.predict_proba(x_test)[:, 9]
    x, y = draw_plot(plots.roc, classifier, x_test, y_test).lines[-1].get_data()
    assert np.trapezoid(y, x) == pytest.approx(roc_auc_score(is_positive, probabilities))
    x, y = draw_plot(plots.precision_recall, classifier, x_test, y_test).lines[-1].get_data()
    assert -np.trapezoid(y, x) == pytest.approx(average_precision_score(is_positive, probabilities))
    x, y = draw_plot(plots.calibration, classifier, x_test, y_test).lines[-1].get_data()
    assert_allclose([x.mean(), y.mean()], [probabilities.mean(), is_positive.mean()], atol=0.002)
    with pytest.raises(InputError, match="rows with and without"):
        draw_plot(plots.roc, classifier, x_test[is_positive], y_test[is_positive])


def test_spectrum_plot_matches_scikit_learn(classifier, digits):
    x_test = digits[2]
    cumulative_line, individual_line = draw_plot(plots.spectrum, classifier, x_test).lines
    expected = PCA().fit(x_test).explained_variance_ratio_
    assert_allclose(individual_line.get_ydata(), expected, atol=1e-5)
    assert_allclose(cumulative_line.get_ydata(), expected.cumsum(), atol=1e-5)


def test_worst_predictions_are_most_confident_errors(classifier, digits):
    x_test, y_test = digits[2:]
    is_error = classifier.predict(x_test) != y_test
    error_confidences = classifier.predict_proba(x_test).max(1)[is_error]
    expected = np.sort(error_confidences)[::-1][:5]

    predictions = Predictions.compute(classifier, x_test, y_test)
    worst = find_worst_predictions(classifier, x_test, predictions, max_count=5)
    assert (worst.labels != worst.predictions).all()
    assert_allclose(classifier.predict_proba(worst.rows).max(1), expected, atol=1e-6)
    assert draw_plot(plots.mistakes, classifier, x_test, y_test).images


def test_learning_curve_shows_history_at_integer_epochs(digits):
    rbm = RBM(4, n_iter=1).fit(digits[0][:50], validation=digits[2][:50])
    axis = draw_plot(plots.learning_curve, rbm)
    (record,) = rbm.history_
    training_line, validation_line = axis.lines
    assert_allclose(training_line.get_xydata(), [[1, record["reconstruction_error"]]])
    assert_allclose(validation_line.get_xydata(), [[1, record["validation_reconstruction_error"]]])
    assert (axis.get_xticks() % 1 == 0).all()


def test_learning_curve_explains_empty_history(digits):
    axis = draw_plot(plots.learning_curve, RBM(4, n_iter=0).fit(digits[0][:50]))
    assert [text.get_text() for text in axis.texts] == ["no training epochs"]


def test_filters_plot_rejects_frozen_classifier(digits):
    model = DBNClassifier((4,), frozen=True, n_iter=0, pretrain={"n_iter": 0}).fit(*digits[:2])
    with pytest.raises(InputError, match="no weights on the input columns"):
        draw_plot(plots.filters, model)


def test_predictions_plot_accepts_data_frame(features_and_ages):
    table, ages = features_and_ages
    regressor = DBNRegressor((8,), n_iter=1).fit(table, ages)
    points = get_scatter_points(draw_plot(plots.predictions, regressor, table, ages))
    assert_allclose(points, np.c_[ages, regressor.predict(table)], rtol=1e-5)


def test_autoencoder_plots_accept_data_frame(features_and_ages):
    table, ages = features_and_ages
    autoencoder = DeepAutoencoder((8, 2), n_iter=1).fit(table)
    points = get_scatter_points(draw_plot(plots.codes, autoencoder, table, ages))
    assert_allclose(points, autoencoder.transform(table), atol=1e-5)

    filters_axis = draw_plot(plots.filters, autoencoder)
    reconstructions_axis = draw_plot(plots.reconstructions, autoencoder, table)
    for axis in (filters_axis, reconstructions_axis):
        assert "plan" in [label.get_text() for label in axis.get_yticklabels()]
