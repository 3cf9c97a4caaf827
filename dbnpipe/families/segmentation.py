"""The section `[segmenter]`."""

from collections.abc import Mapping
from types import MappingProxyType

from dbnpipe.families.family import ModelFamily
from dbnpipe.settings import SegmenterSettings
lazy from dbnpipe.estimators import Segmenter
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult
lazy from dbnpipe.evaluation.segmentation_metrics import evaluate_masks
lazy from dbnpipe.report.content import ReportContent
lazy from dbnpipe.report.segmentation_sections import describe_segmenter


class SegmenterFamily(ModelFamily[SegmenterSettings, "Segmenter"]):
    """A `Segmenter`."""

    section = "segmenter"
    settings_type = SegmenterSettings
    training_order = 150
    selection_metrics = MappingProxyType({"validation_jaccard_error": 90})
    supports_warm_start = True
    structured_task = "masks"
    rows_per_chunk = 1

    def get_estimator_type(self, has_classes: bool) -> type[Segmenter]:
        return Segmenter

    def evaluate_model(self, run: RunResult, model: Segmenter) -> Evaluation:
        return evaluate_masks(run, model)

    def create_report_content(
        self, run: RunResult, model: Segmenter, metrics: Mapping[str, float]
    ) -> ReportContent:
        return describe_segmenter(run, model, metrics)
