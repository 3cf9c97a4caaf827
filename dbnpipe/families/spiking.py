"""The section `[spiking]`."""

from collections.abc import Mapping

from dbnpipe.families.family import ModelFamily
from dbnpipe.settings import SpikingSettings
lazy from dbnpipe.base import EncodedRows
lazy from dbnpipe.estimators import SpikingRBM
lazy from dbnpipe.evaluation.metrics import compute_prediction_metrics
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult, Split
lazy from dbnpipe.report import plots
lazy from dbnpipe.report.content import Headline, ReportContent, Section


class SpikingFamily(ModelFamily[SpikingSettings, "SpikingRBM"]):
    """A `SpikingRBM`."""

    section = "spiking"
    settings_type = SpikingSettings
    training_order = 50
    initializes_classifier = True

    def get_estimator_type(self, has_classes: bool) -> type[SpikingRBM]:
        return SpikingRBM

    def evaluate_model(self, run: RunResult, model: SpikingRBM) -> Evaluation:
        if not model.labels or model is run.final_model:  # the final model's error is built in
            return Evaluation({})

        def compute_error(split: Split) -> float | None:
            if not len(split.labels):
                return None
            return compute_prediction_metrics(model, split.labeled_rows, split.labels)["error"]

        return Evaluation(run.compute_held_out_metric("label_neuron_error", compute_error))

    def create_report_content(
        self, run: RunResult, model: SpikingRBM, metrics: Mapping[str, float]
    ) -> ReportContent:
        headline = Headline("label_neuron_error", "test error of the label neurons", "{:.2%}")
        content = ReportContent(headlines=[headline])
        if "test" in run.splits:
            rows = EncodedRows(run.splits["test"].rows)
            note = "Six test rows in sequence. The most active label neuron gives the prediction."
            section = Section("Spikes", note)
            section.add_figure(lambda axis: plots.spikes(model, axis, rows), (10, 4))
            content.sections.append(section)
        return content
