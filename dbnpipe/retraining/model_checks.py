"""The checks after training: the candidate against the published models."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from dbnpipe.backend import IndexArray
from dbnpipe.protocols import FittedModel
from dbnpipe.retraining.candidate import Candidate, load_validation_model
from dbnpipe.retraining.compatibility import is_schema_compatible, select_unseen_rows
from dbnpipe.retraining.evaluators import (
    Evaluator,
    PredictionEvaluator,
    compute_standard_error,
    create_evaluator,
)
from dbnpipe.retraining.options import ABSOLUTE_METRICS, GateOptions
from dbnpipe.retraining.prediction_losses import convert_loss
from dbnpipe.retraining.versions import ALL_HASHES_NAME, TRAINING_HASHES_NAME
from dbnpipe.store.model_registry import Checks, Comparison, Score
from dbnpipe.utils.blockwise import load_memmap

MAX_ROW_COUNT = 50_000
ROUNDING_TOLERANCE = 1e-12
COMPARISON_STANDARD_ERRORS = 2.5
ALARM_STANDARD_ERRORS = 3
MIN_BEST_VERSION_TOLERANCE = 0.05  # the minimum of many noisy losses is biased low
# Fractions of `Score.scale`. Added rows are often from a later period, and so harder.
COLLAPSE_FRACTION = 0.25
ADDED_ROWS_COLLAPSE_FRACTION = 0.75
# The total growth of a prediction's score since the best version: relative, and absolute
MAX_SCORE_GROWTH = 0.2
SCORE_RESOLUTION = 0.01


@dataclass
class Version:
    """An intact published version."""

    date: str
    directory: Path
    checks: Checks | None  # None if version 0.1.0 published it

    @cached_property
    def model(self) -> FittedModel:
        return load_validation_model(self.directory)

    @property
    def score(self) -> Score | None:
        return self.checks.score if self.checks else None


@dataclass
class ModelReport:
    """The result of `check_candidate`.

    Attributes
    ----------
    summary : str
        The comparison with the latest version.
    problems : list of str
        The reasons to refuse the candidate that `force` overrides.
    reference_problems : list of str
        Those that it does not.
    score, comparison, reference_loss
        As in `Checks`.
    """

    summary: str = ""
    problems: list[str] = field(default_factory=list)
    reference_problems: list[str] = field(default_factory=list)
    score: Score | None = None
    comparison: Comparison | None = None
    reference_loss: float | None = None


def check_candidate(
    candidate: Candidate, versions: list[Version], options: GateOptions
) -> ModelReport:
    """Compare `candidate` against `versions`: the best earlier ones, followed by the latest."""
    report = ModelReport()
    published_model = versions[-1].model if versions else None
    evaluator = create_evaluator(
        candidate, candidate.export.dataset, options.metric, published_model
    )
    if evaluator:
        held_out = _limit_rows(np.setdiff1d(evaluator.usable_indices, candidate.train_indices))
        if len(held_out) >= evaluator.min_row_count:
            score = evaluator.compute_score(candidate.model, held_out)
            report.score = score if math.isfinite(score.loss) else None
    if versions:
        _check_against_versions(report, evaluator, candidate, versions, options.tolerance)
    if candidate.reference:
        _check_on_reference(report, candidate, versions, options)
    return report


def _check_against_versions(
    report: ModelReport,
    evaluator: Evaluator | None,
    candidate: Candidate,
    versions: list[Version],
    tolerance: float,
) -> None:
    latest = versions[-1]
    if incompatibility := _find_incompatibility(candidate, latest):
        report.problems.append(incompatibility)
        return
    if evaluator is None:
        report.summary = "the data pass, and this model has no validation metric"
        return
    report.problems += _find_collapse(evaluator, latest)
    indices = _select_validation_rows(evaluator, candidate, latest)
    if len(indices) < evaluator.min_row_count:
        report.problems.append(
            f"only {len(indices)} validation rows are held out from both models, but a comparison "
            f"needs {evaluator.min_row_count}; raise split.validation"
        )
        return
    comparison = _compare_models(evaluator, candidate.model, latest.model, indices)
    if not math.isfinite(comparison.standard_error):  # as for auc on rows of a single class
        report.problems.append(
            f"{evaluator.metric} is undefined on the {len(indices):,} validation rows that are "
            "held out from both models"
        )
        return
    report.comparison = comparison
    report.summary = _describe_comparison(comparison, latest.date)
    if not is_within_tolerance(comparison, tolerance):
        report.problems.append(f"{report.summary}, which exceeds tolerance={tolerance:g}")
    else:
        report.problems += islice(
            _find_accumulated_loss(evaluator, candidate, report.score, versions, tolerance), 1
        )


def _find_accumulated_loss(
    evaluator: Evaluator,
    candidate: Candidate,
    score: Score | None,
    versions: list[Version],
    tolerance: float,
) -> Iterator[str]:
    """Yield a problem for each way in which small losses have added up since a better version."""
    for version in versions:
        if score and version.score and _has_score_grown(evaluator, score, version.score, tolerance):
            yield (
                f"the {_describe_score(evaluator)} has grown to {score.loss:.3g}, from "
                f"{version.score.loss:.3g} on {version.date}"
            )
    for version in versions[:-1]:
        if _find_incompatibility(candidate, version):
            continue
        indices = _select_validation_rows(evaluator, candidate, version)
        if len(indices) >= evaluator.min_row_count:
            comparison = _compare_models(evaluator, candidate.model, version.model, indices)
            if not is_within_tolerance(comparison, max(tolerance, MIN_BEST_VERSION_TOLERANCE)):
                yield f"losses have added up: {_describe_comparison(comparison, version.date)}"


def is_within_tolerance(comparison: Comparison, tolerance: float) -> bool:
    """Return whether the candidate is worse by at most `tolerance` and the sampling error."""
    is_absolute = comparison.metric in ABSOLUTE_METRICS
    margin = tolerance if is_absolute else tolerance * abs(comparison.published_loss)
    margin += COMPARISON_STANDARD_ERRORS * comparison.standard_error + ROUNDING_TOLERANCE
    return comparison.candidate_loss <= comparison.published_loss + margin


def _find_incompatibility(candidate: Candidate, version: Version) -> str:
    """Return why `version` cannot be evaluated on the candidate's data, or ""."""
    old_type = type(version.model)
    new_type = type(candidate.model)
    has_same_outputs = hasattr(version.model, "predict") == hasattr(candidate.model, "predict")
    if old_type is not new_type or not has_same_outputs:
        return f"the model type changed from {old_type.__name__} to {new_type.__name__}"
    if not is_schema_compatible(version.model, candidate.export.dataset):
        return (
            f"the model of {version.date} cannot be compared, as the data lack some of its inputs"
        )
    return ""


def _select_validation_rows(
    evaluator: Evaluator, candidate: Candidate, version: Version
) -> IndexArray:
    indices = np.intersect1d(candidate.validation_indices, evaluator.usable_indices)
    return _limit_rows(_remove_known_rows(evaluator, version, indices, TRAINING_HASHES_NAME))


def _remove_known_rows(
    evaluator: Evaluator, version: Version, indices: IndexArray, name: str
) -> IndexArray:
    """Return those `indices` whose rows are not in the version's file of hashes `name`."""
    hashes = load_memmap(version.directory / name)
    return select_unseen_rows(version.model, hashes, evaluator.dataset, indices)


def _limit_rows(indices: IndexArray) -> IndexArray:
    return indices[:: max(1, math.ceil(len(indices) / MAX_ROW_COUNT))]


def _compare_models(
    evaluator: Evaluator, model: FittedModel, published_model: FittedModel, indices: IndexArray
) -> Comparison:
    losses = evaluator.compute_losses(model, indices)
    published_losses = evaluator.compute_losses(published_model, indices)
    standard_error = compute_standard_error(losses - published_losses)
    return Comparison(
        evaluator.metric,
        float(losses.mean()),
        float(published_losses.mean()),
        standard_error,
        len(indices),
    )


def _describe_comparison(comparison: Comparison, date: str, rows: str = "rows") -> str:
    losses = (comparison.candidate_loss, comparison.published_loss)
    new, old = (convert_loss(loss, comparison.metric) for loss in losses)
    values = f"{comparison.metric} is {new:.4g} against {old:.4g}"
    return f"{values} for {date}, on {comparison.row_count:,} {rows}"


def _describe_score(evaluator: Evaluator) -> str:
    return (
        "loss, relative to a constant prediction,"
        if evaluator.is_relative_to_baseline
        else evaluator.metric
    )


def _is_significantly_higher(score: Score, old_score: Score, margin: float) -> bool:
    standard_error = math.hypot(score.standard_error, old_score.standard_error)
    return score.loss - old_score.loss > max(margin, ALARM_STANDARD_ERRORS * standard_error)


def _has_score_grown(
    evaluator: Evaluator, score: Score, best_score: Score, tolerance: float
) -> bool:
    margin = COLLAPSE_FRACTION * best_score.scale
    if evaluator.is_relative_to_baseline:
        # A regressor's score is the square of its RMSE.
        exponent = 1 if evaluator.dataset.metadata.has_classes else 2
        growth = (1 + MAX_SCORE_GROWTH) ** exponent - 1
        margin = min(margin, growth * best_score.loss) + SCORE_RESOLUTION
    return _is_significantly_higher(
        score, best_score, max(margin, tolerance * abs(best_score.loss))
    )


def _find_collapse(evaluator: Evaluator, version: Version) -> Iterator[str]:
    """Yield a problem if the published model is far worse on the new data than it was on its own.

    The model is unchanged, so the cause is in the data, and a comparison would favor any candidate.
    """
    if version.score is None:
        return
    all_indices = evaluator.usable_indices
    subsets = {
        "the new export": (all_indices, COLLAPSE_FRACTION),
        "the rows that it was not trained on": (
            _remove_known_rows(evaluator, version, all_indices, TRAINING_HASHES_NAME),
            COLLAPSE_FRACTION,
        ),
        "the added rows": (
            _remove_known_rows(evaluator, version, all_indices, ALL_HASHES_NAME),
            ADDED_ROWS_COLLAPSE_FRACTION,
        ),
    }
    for description, (indices, fraction) in subsets.items():
        if len(indices) < evaluator.min_row_count:
            continue
        score = evaluator.compute_score(version.model, _limit_rows(indices))
        if _is_significantly_higher(score, version.score, fraction * version.score.scale):
            yield (
                f"the model of {version.date} collapses on {description}: its "
                f"{_describe_score(evaluator)} is {score.loss:.3g}, against "
                f"{version.score.loss:.3g}"
            )
            return


def _check_on_reference(
    report: ModelReport, candidate: Candidate, versions: list[Version], options: GateOptions
) -> None:
    """Compare the candidate with a constant prediction, and with each of `versions`."""
    dataset = candidate.reference
    assert dataset is not None
    published_model = versions[-1].model if versions else None
    evaluator = create_evaluator(candidate, dataset, options.metric, published_model)
    if evaluator is None or not is_schema_compatible(candidate.model, dataset):
        report.reference_problems.append("the model cannot be evaluated on the reference set")
        return
    indices = _limit_rows(evaluator.usable_indices)
    report.reference_loss = float(evaluator.compute_losses(candidate.model, indices).mean())
    if (
        isinstance(evaluator, PredictionEvaluator)
        and evaluator.compute_score(candidate.model, indices).loss >= 1
    ):
        report.reference_problems.append(
            "on the reference set, it is no better than a constant prediction"
        )

    for version in reversed(versions):
        is_comparable = type(version.model) is type(candidate.model)
        if is_comparable and is_schema_compatible(version.model, dataset):
            comparison = _compare_models(evaluator, candidate.model, version.model, indices)
            is_latest = version is versions[-1]
            tolerance = max(options.tolerance, 0 if is_latest else MIN_BEST_VERSION_TOLERANCE)
            if not is_within_tolerance(comparison, tolerance):
                report.reference_problems.append(
                    _describe_comparison(comparison, version.date, "reference rows")
                )
