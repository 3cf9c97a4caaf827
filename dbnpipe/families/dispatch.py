"""Results of a whole run, gathered from the families of its models."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dbnpipe.estimators.anomaly_detector import AnomalyDetector
from dbnpipe.estimators.bundle import DETECTOR_NAME, GENERATOR_NAME, ModelBundle
from dbnpipe.evaluation.generation import evaluate_samples
from dbnpipe.evaluation.metrics import describe_label_outliers, evaluate_predictions
from dbnpipe.evaluation.run_result import Evaluation, RunResult
from dbnpipe.families.registry import FAMILIES
from dbnpipe.preprocessing.scaling import MAX_SPARSE_DENSITY, MIN_WIDE_COLUMN_COUNT
from dbnpipe.utils.blockwise import subsample_evenly, to_dense
lazy from dbnpipe.report.content import ReportContent

# A run with any other section, such as `energy` or a plugin's, is scored by its own model.
SECTIONS_WITH_DETECTOR = frozenset({"pretrain", "dbm", "autoencoder", "classifier"})
MAX_DETECTOR_COLUMNS = 2000
DENSITY_SAMPLE_SIZE = 200


def evaluate_run(run: RunResult) -> Evaluation:
    """Compute the metrics of every model on the test and validation rows."""
    metrics = evaluate_predictions(run)
    warnings = describe_label_outliers(run)
    for section, model in run.models.items():
        evaluation = FAMILIES[section].evaluate_model(run, model)
        metrics |= {name: float(value) for name, value in evaluation.metrics.items()}
        warnings += evaluation.warnings
    evaluation = Evaluation(metrics, warnings)
    if run.generator is run.final_model and run.generator.can_generate and "train" in run.splits:
        evaluation |= evaluate_samples(run, run.generator)
    return evaluation


def create_bundle(run: RunResult) -> ModelBundle:
    """Combine the final model with the run's generative model, encoders and anomaly detector."""
    companions: dict[str, Any] = {}
    if run.generator and run.generator is not run.final_model:
        companions[GENERATOR_NAME] = run.generator
    for section, model in run.models.items():
        if FAMILIES[section].is_saved_with_final_model and model is not run.final_model:
            companions[section] = model
    if run.models.keys() <= SECTIONS_WITH_DETECTOR and _has_tabular_rows(run):
        train = run.splits["train"]
        detector = AnomalyDetector(random_state=getattr(run.final_model, "random_state", 0))
        schema = run.final_model.preprocessor_.schema
        companions[DETECTOR_NAME] = detector.fit_encoded(train.rows, schema, train.sample_weight)
    return ModelBundle(run.final_model, companions)


def _has_tabular_rows(run: RunResult) -> bool:
    """Return whether the training rows are a table, as opposed to pixels or sparse counts."""
    preprocessor = run.final_model.preprocessor_
    if "train" not in run.splits or preprocessor.image_shape:
        return False
    if preprocessor.column_count < MIN_WIDE_COLUMN_COUNT:
        return True
    if preprocessor.has_uniform_scale or preprocessor.column_count > MAX_DETECTOR_COLUMNS:
        return False
    sample = to_dense(subsample_evenly(run.splits["train"].rows, DENSITY_SAMPLE_SIZE)[:])
    return bool(np.count_nonzero(sample) >= MAX_SPARSE_DENSITY * sample.size)


def collect_report_content(run: RunResult, metrics: Mapping[str, float]) -> list[ReportContent]:
    """Return each family's part of the report."""
    return [
        FAMILIES[section].create_report_content(run, model, metrics)
        for section, model in run.models.items()
    ]
