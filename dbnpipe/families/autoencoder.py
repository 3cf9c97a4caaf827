"""The section `[autoencoder]`."""

import math
from collections.abc import Mapping
from types import MappingProxyType

from dbnpipe.errors import InputError
from dbnpipe.families.family import HiddenSizes, ModelFamily, SectionContext
from dbnpipe.families.finetuning import resolve_hidden_sizes
from dbnpipe.settings import DeepAutoencoderSettings
lazy from dbnpipe.base import EncodedRows
lazy from dbnpipe.estimators import DeepAutoencoder
lazy from dbnpipe.evaluation.metrics import evaluate_reconstructions
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult
lazy from dbnpipe.report import plots
lazy from dbnpipe.report.charts import get_bar_chart_size
lazy from dbnpipe.report.content import RECONSTRUCTION_HEADLINE, Headline, ReportContent, Section
lazy from dbnpipe.report.plots.encoding_plots import create_reconstruction_chart

PCA_ERROR_TOLERANCE = 1.05


class AutoencoderFamily(ModelFamily[DeepAutoencoderSettings, "DeepAutoencoder"]):
    """A `DeepAutoencoder`."""

    section = "autoencoder"
    settings_type = DeepAutoencoderSettings
    training_order = 60
    selection_metrics = MappingProxyType({"validation_reconstruction_error": 40})
    supports_warm_start = True
    initializes_classifier = True
    is_saved_with_final_model = True

    def get_estimator_type(self, has_classes: bool) -> type[DeepAutoencoder]:
        return DeepAutoencoder

    def get_start_section(self, settings: DeepAutoencoderSettings) -> str | None:
        return "pretrain" if settings.unrolls else None

    def validate_section(
        self, settings: DeepAutoencoderSettings, context: SectionContext
    ) -> HiddenSizes:
        sizes = resolve_hidden_sizes(
            self.section, settings.layers, settings.default_layers, context
        )
        pretrain = context.start_settings
        is_gaussian = pretrain is not None and pretrain.get_layer_values(1)["visible"] == "gaussian"
        if settings.loss == "cross_entropy" and (is_gaussian or context.has_unbounded_inputs):
            raise InputError("autoencoder.loss='cross_entropy' needs Bernoulli visible units")
        return sizes

    def evaluate_model(self, run: RunResult, model: DeepAutoencoder) -> Evaluation:
        return Evaluation(evaluate_reconstructions(run, model))

    def create_report_content(
        self, run: RunResult, model: DeepAutoencoder, metrics: Mapping[str, float]
    ) -> ReportContent:
        pca_headline = Headline("pca_reconstruction_error", "the same for PCA of equal dimension")
        content = ReportContent(headlines=[RECONSTRUCTION_HEADLINE, pca_headline])
        if "test" in run.splits:
            content.sections.append(_create_reconstruction_section(run, model))
        pca_error = metrics.get("pca_reconstruction_error", math.inf)
        if metrics.get("reconstruction_error", 0) > PCA_ERROR_TOLERANCE * pca_error:
            content.warnings.append(
                "PCA of equal dimension reconstructs the test rows better than the autoencoder."
            )
        if model.chosen_.get("init") == "pca":
            warning = (
                "The unrolled RBMs were worse than PCA, so the autoencoder restarted from PCA."
            )
            if not model.history_:
                warning += " Training did not improve on it: the latent vectors are PCA's."
            content.warnings.append(warning)
        return content


def _create_reconstruction_section(run: RunResult, model: DeepAutoencoder) -> Section:
    note = "Test rows, reconstructed by the autoencoder and by PCA of equal dimension."
    section = Section("Reconstructions", note)
    rows = EncodedRows(run.splits["test"].rows)
    if model.preprocessor_.image_shape:
        section.add_figure(lambda axis: plots.reconstructions(model, axis, rows, run.pca), (10, 2))
    else:
        section.note += " These columns have the largest errors."
        size = get_bar_chart_size(model.preprocessor_)
        section.add_chart(lambda: create_reconstruction_chart(model, rows, run.pca), size)
    return section
