"""The section `[contrastive]`."""

from collections.abc import Mapping
from types import MappingProxyType

from dbnpipe.families.family import ModelFamily
from dbnpipe.settings import ContrastiveSettings
lazy from dbnpipe.base import EncodedRows
lazy from dbnpipe.estimators import ContrastiveEncoder
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult
lazy from dbnpipe.report import plots
lazy from dbnpipe.report.content import Headline, ReportContent, Section


class ContrastiveFamily(ModelFamily[ContrastiveSettings, "ContrastiveEncoder"]):
    """A `ContrastiveEncoder`."""

    section = "contrastive"
    settings_type = ContrastiveSettings
    training_order = 40
    selection_metrics = MappingProxyType({"validation_contrastive_loss": 10})
    initializes_classifier = True
    is_saved_with_final_model = True

    def get_estimator_type(self, has_classes: bool) -> type[ContrastiveEncoder]:
        return ContrastiveEncoder

    def evaluate_model(self, run: RunResult, model: ContrastiveEncoder) -> Evaluation:
        return Evaluation(
            run.compute_held_out_metric(
                "contrastive_loss", lambda split: -model.score(EncodedRows(split.rows))
            )
        )

    def create_report_content(
        self, run: RunResult, model: ContrastiveEncoder, metrics: Mapping[str, float]
    ) -> ReportContent:
        headline = Headline("contrastive_loss", "InfoNCE loss on test rows; chance level is 0")
        content = ReportContent(headlines=[headline])
        preprocessor = model.preprocessor_
        if "test" in run.splits and preprocessor.image_shape and preprocessor.has_uniform_scale:
            rows = EncodedRows(run.splits["test"].rows)
            section = Section("Views", "The encoder maps a row's views to similar embeddings.")
            section.add_figure(lambda axis: plots.views(model, axis, rows), (10, 2))
            content.sections.append(section)
        return content
