"""The sections on the final model's test predictions."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dbnpipe.evaluation import baselines as baseline_limits
from dbnpipe.evaluation.baselines import Baselines
from dbnpipe.evaluation.importance import PermutationImportance
from dbnpipe.evaluation.predictions import Predictions, compute_metrics
from dbnpipe.evaluation.run_result import MAX_TABULAR_COLUMNS, RunResult
from dbnpipe.report.charts import (
    MAX_PLOTTED_COLUMNS,
    BarChart,
    get_bar_chart_size,
    truncate_labels,
)
from dbnpipe.report.content import SQUARE_FIGURE, TABLE_ROW_COUNT, Section
from dbnpipe.report.plots import prediction_plots, probability_plots
from dbnpipe.report.summary_tables import tabulate_rows

CURVE_FIGURE = (3.6, 3.2)  # in inches
# The title and the number format of each metric, in the order of the table of baselines
METRIC_FORMATS = {
    "log_loss": ("log loss", "{:.4f}"),
    "roc_auc": ("ROC AUC", "{:.4f}"),
    "average_precision": ("average precision", "{:.4f}"),
    "balanced_accuracy": ("balanced accuracy", "{:.2%}"),
    "error": ("error rate", "{:.2%}"),
    "rmse": ("RMSE", "{:,.5g}"),
    "mae": ("MAE", "{:,.5g}"),
    "r2": ("R²", "{:.4f}"),
}


def create_prediction_sections(
    run: RunResult, baselines: Baselines | None, importance: PermutationImportance | None
) -> Iterator[Section]:
    """Yield the sections that apply, if the final model makes test predictions."""
    predictions = run.predict_split("test")
    if not predictions:
        return
    if baselines:
        yield _create_baselines_section(run, baselines)
    elif run.final_model.preprocessor_.schema:
        note = (
            f"Not available: baselines need at most {MAX_TABULAR_COLUMNS} columns, at most "
            f"{baseline_limits.MAX_CLASS_COUNT} classes, and training rows with different labels."
        )
        yield Section("Baselines", note)
    if predictions.classes is None:
        section = Section("Predictions", "Predicted against true values, for test rows.")
        section.add_chart(
            partial(prediction_plots.create_regression_chart, predictions), SQUARE_FIGURE
        )
        yield section
    else:
        yield _create_confusion_section(predictions)
    if predictions.probabilities is not None:
        yield _create_probabilities_section(predictions, run.positive_class)
    if importance:
        yield _create_importance_section(run, importance)
    if not run.has_structured_rows and (mistakes := _create_mistakes_section(run, predictions)):
        yield mistakes


def _create_baselines_section(run: RunResult, baselines: Baselines) -> Section:
    training_rows = f"the {baselines.available_row_count:,} labeled training and validation rows"
    if baselines.training_row_count < baselines.available_row_count:
        training_rows = f"a sample of {baselines.training_row_count:,} of {training_rows}"
    test_row_count = len(run.splits["test"].labels)
    test_rows = f"the same {test_row_count:,} test rows"
    if (sample_size := len(baselines.model_predictions.targets)) < test_row_count:
        test_rows = f"the same sample of {sample_size:,} of the {test_row_count:,} test rows"
    note = (
        f"Untuned scikit-learn models, trained on {training_rows}. All are scored on {test_rows}."
    )
    metrics_by_model = {
        name: compute_metrics(predictions, run.positive_class)
        for name, predictions in (
            {"this model": baselines.model_predictions} | baselines.predictions
        ).items()
    }
    formats = {
        metric: metric_format
        for metric, metric_format in METRIC_FORMATS.items()
        if metric in metrics_by_model["this model"]
    }
    section = Section("Baselines", note, header=[title for title, _ in formats.values()])
    for name, metrics in metrics_by_model.items():
        section.table[name] = [
            number_format.format(metrics[metric]) for metric, (_, number_format) in formats.items()
        ]
    return section


def _create_confusion_section(predictions: Predictions) -> Section:
    section = Section("Confusion matrix", "Test rows, by true and predicted class.")
    if predictions.probabilities is not None and np.ptp(predictions.predicted) == 0:
        section.note += (
            " Every row is assigned to the same class. The probabilities may still rank the rows "
            "well: see the curves below."
        )
    chart = prediction_plots.create_confusion_chart(predictions)
    label_inches = 0.08 * max(map(len, chart.labels))
    width = 0.7 + label_inches + max(2.6, 0.28 * len(chart.labels))
    section.add_chart(lambda: chart, (width, width))
    return section


def _create_probabilities_section(predictions: Predictions, positive_class: int) -> Section:
    assert predictions.classes is not None and predictions.probabilities is not None
    subject = "Each class against the rest"
    if predictions.probabilities.shape[1] == 2:
        subject = f"The rarer class, {truncate_labels(predictions.classes)[positive_class]!r}"
    elif len(predictions.classes) > probability_plots.MAX_CURVE_COUNT:
        subject = (
            f"Each of the {probability_plots.MAX_CURVE_COUNT} largest classes against the rest"
        )
    note = f"{subject}, on test rows. Dashed lines mark chance level, or perfect calibration."
    section = Section("Probabilities", note)
    for caption, create_chart in (
        ("ROC", probability_plots.create_roc_chart),
        ("Precision and recall", probability_plots.create_precision_recall_chart),
        ("Calibration", probability_plots.create_calibration_chart),
    ):
        section.add_chart(partial(create_chart, predictions, positive_class), CURVE_FIGURE, caption)
    return section


def _create_importance_section(run: RunResult, importance: PermutationImportance) -> Section:
    metric_title = METRIC_FORMATS[importance.metric][0]
    test_row_count = len(run.splits["test"].labels)
    rows = f"the {test_row_count:,} test rows"
    if importance.row_count < test_row_count:
        rows = f"a sample of {importance.row_count:,} of {rows}"
    note = (
        f"The increase of the {metric_title} when one column is shuffled, on {rows}. Lines show "
        "two standard errors. Correlated columns can substitute for each other, so a low value "
        "does not show that a column is unrelated to the label."
    )
    if len(importance.columns) > MAX_PLOTTED_COLUMNS:
        note += f" The first {MAX_PLOTTED_COLUMNS} columns are shown; importance.json has all."
    names, values, standard_errors = zip(*importance.columns[:MAX_PLOTTED_COLUMNS], strict=True)
    chart = BarChart(
        truncate_labels(names),
        {"importance": np.array(values)},
        f"increase of the {metric_title}",
        errors=2 * np.array(standard_errors),
    )
    section = Section("Permutation importance", note)
    section.add_chart(lambda: chart, get_bar_chart_size(run.final_model.preprocessor_))
    return section


def _create_mistakes_section(run: RunResult, predictions: Predictions) -> Section | None:
    model = run.predictor
    assert model
    rows = run.splits["test"].labeled_rows
    if model.preprocessor_.image_shape:
        note = "The true label is above each image, and the prediction below."
        section = Section("Worst mistakes", note)
        section.add_figure(
            lambda axis: prediction_plots.draw_mistakes(model, axis, rows, predictions), (10, 1.3)
        )
        return section
    worst = prediction_plots.find_worst_predictions(model, rows, predictions, TABLE_ROW_COUNT)
    if not len(worst.rows):
        return None
    table = {"(true)": worst.labels.tolist(), "(predicted)": worst.predictions.tolist()}
    if predictions.probabilities is not None:
        table["(its probability)"] = [f"{value:.1%}" for value in worst.severities]
    note = "Each column is one test row. Label errors in the source often appear here."
    return Section(
        "Worst mistakes", note, table=table | tabulate_rows(model.preprocessor_, worst.rows)
    )
