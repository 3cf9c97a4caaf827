"""The sections `[tagger]`, `[sequence_classifier]` and `[rnnrbm]`."""

from collections.abc import Mapping
from types import MappingProxyType

from dbnpipe.families.family import ModelFamily
from dbnpipe.settings import RNNRBMSettings, SequenceClassifierSettings, TaggerSettings
lazy from dbnpipe.estimators import RNNRBM, SequenceClassifier, SequenceTagger
lazy from dbnpipe.evaluation.bigram_baseline import evaluate_bigram_baseline
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult
lazy from dbnpipe.evaluation.sequence_metrics import evaluate_frames, evaluate_tags
lazy from dbnpipe.report import sequence_sections
lazy from dbnpipe.report.content import ReportContent


class TaggerFamily(ModelFamily[TaggerSettings, "SequenceTagger"]):
    """A `SequenceTagger`."""

    section = "tagger"
    settings_type = TaggerSettings
    training_order = 120
    selection_metrics = MappingProxyType({"validation_f1_error": 90})
    supports_warm_start = True
    structured_task = "tags"

    def get_estimator_type(self, has_classes: bool) -> type[SequenceTagger]:
        return SequenceTagger

    def evaluate_model(self, run: RunResult, model: SequenceTagger) -> Evaluation:
        return evaluate_tags(run, model)

    def create_report_content(
        self, run: RunResult, model: SequenceTagger, metrics: Mapping[str, float]
    ) -> ReportContent:
        return sequence_sections.describe_tagger(run, model)


class SequenceClassifierFamily(ModelFamily[SequenceClassifierSettings, "SequenceClassifier"]):
    """A `SequenceClassifier`."""

    section = "sequence_classifier"
    settings_type = SequenceClassifierSettings
    training_order = 130
    supports_warm_start = True
    structured_task = "classes"

    def get_estimator_type(self, has_classes: bool) -> type[SequenceClassifier]:
        return SequenceClassifier

    def evaluate_model(self, run: RunResult, model: SequenceClassifier) -> Evaluation:
        return evaluate_bigram_baseline(run)

    def create_report_content(
        self, run: RunResult, model: SequenceClassifier, metrics: Mapping[str, float]
    ) -> ReportContent:
        return sequence_sections.describe_classifier(run)


class RNNRBMFamily(ModelFamily[RNNRBMSettings, "RNNRBM"]):
    """An `RNNRBM`."""

    section = "rnnrbm"
    settings_type = RNNRBMSettings
    training_order = 140
    selection_metrics = MappingProxyType({"validation_frame_log_loss": 30})
    supports_warm_start = True
    structured_task = "frames"

    def get_estimator_type(self, has_classes: bool) -> type[RNNRBM]:
        return RNNRBM

    def evaluate_model(self, run: RunResult, model: RNNRBM) -> Evaluation:
        return evaluate_frames(run, model)

    def create_report_content(
        self, run: RunResult, model: RNNRBM, metrics: Mapping[str, float]
    ) -> ReportContent:
        return sequence_sections.describe_music(run, model)
