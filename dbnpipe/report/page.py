"""The report: one self-contained HTML page about a run."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from dbnpipe.evaluation.baselines import evaluate_baselines
from dbnpipe.evaluation.importance import PermutationImportance
from dbnpipe.evaluation.run_result import Evaluation, RunResult
from dbnpipe.report.content import Headline, ReportContent
from dbnpipe.report.diagnostics import diagnose_run
from dbnpipe.report.prediction_sections import create_prediction_sections
from dbnpipe.report.sample_sections import create_quality_section
from dbnpipe.report.sections import create_model_sections
from dbnpipe.report.summary_tables import (
    describe_auto_settings,
    describe_columns,
    describe_swap_rates,
)
from dbnpipe.settings import SettingsDict

PREDICTION_HEADLINES = (
    Headline("test_error", "test rows misclassified", "{:.2%}"),
    Headline("test_balanced_accuracy", "balanced accuracy", "{:.1%}"),
    Headline("test_roc_auc", "ROC AUC", "{:.3f}"),
    Headline("test_average_precision", "average precision", "{:.3f}"),
    Headline("test_log_loss", "log loss"),
    Headline("test_rmse", "root mean squared test error", "{:,.5g}"),
    Headline("test_mae", "mean absolute test error", "{:,.5g}"),
    Headline("test_r2", "of the test variance explained", "{:.1%}"),
    Headline("later_error", "later rows misclassified", "{:.2%}"),
    Headline("later_rmse", "root mean squared error on later rows", "{:,.5g}"),
)


class StageSummary(NamedTuple):
    """One row of the table of stages."""

    title: str
    key: str
    seconds: float
    is_cached: bool


class RunDescription(NamedTuple):
    """How a run was produced."""

    recipe_name: str
    dataset_name: str
    credit: str
    settings: SettingsDict  # by section
    stages: Sequence[StageSummary]


def render_report(
    run: RunResult,
    evaluation: Evaluation,
    family_content: Sequence[ReportContent],
    description: RunDescription,
    importance: PermutationImportance | None,
) -> str:
    """Return the report's HTML.

    Parameters
    ----------
    run : RunResult
    evaluation : Evaluation
    family_content : sequence of ReportContent
        What each model's family adds to the parts that all runs have.
    description : RunDescription
    importance : PermutationImportance or None
    """
    baselines = evaluate_baselines(run)
    headlines = list(PREDICTION_HEADLINES)
    warnings = [*diagnose_run(run, evaluation.metrics, baselines), *evaluation.warnings]
    sections = list(create_prediction_sections(run, baselines, importance))
    tables = {"Swap rates": describe_swap_rates(run)}
    for content in family_content:
        headlines += content.headlines
        warnings += content.warnings
        sections += content.sections
        tables |= content.tables
    sections += filter(None, [create_quality_section(run, evaluation.metrics)])
    sections += create_model_sections(run)
    tables["Columns"] = describe_columns(run)
    tables["Automatic settings"] = describe_auto_settings(run, description.settings)

    environment = Environment(
        loader=PackageLoader("dbnpipe.report", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["literal"] = json.dumps
    return environment.get_template("page.html").render(
        row_counts={name: split.rows.shape[0] for name, split in run.splits.items()},
        headlines=_format_headlines(headlines, evaluation.metrics),
        warnings=warnings,
        sections=sections,
        tables=tables,
        **description._asdict(),
    )


def _format_headlines(
    headlines: Sequence[Headline], metrics: Mapping[str, float]
) -> dict[str, str]:
    """Return each available metric's value, with any standard error, by its description."""
    values = {}
    for metric, description, number_format in headlines:
        if metric in metrics:
            values[description] = number_format.format(metrics[metric])
            if f"{metric}_error" in metrics:
                values[description] += f" ± {metrics[f'{metric}_error']:.1g}"
    return values
