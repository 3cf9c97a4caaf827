"""The sections `[pretrain]` and `[dbm]`."""

from collections.abc import Mapping
from types import MappingProxyType

from dbnpipe.errors import InputError
from dbnpipe.families.family import HiddenSizes, ModelFamily, SectionContext
from dbnpipe.families.finetuning import resolve_hidden_sizes
from dbnpipe.settings import DBMSettings, DBNSettings, SettingsDict
from dbnpipe.settings.dbn import get_stack_preprocessing
lazy from dbnpipe.estimators import DBM, DBN
lazy from dbnpipe.evaluation.metrics import evaluate_likelihood, evaluate_reconstructions
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult
lazy from dbnpipe.protocols import is_reconstructor
lazy from dbnpipe.report.content import RECONSTRUCTION_HEADLINE, Headline, ReportContent

LIKELIHOOD_METRICS = MappingProxyType({"validation_log_loss": 30})


class PretrainFamily(ModelFamily[DBNSettings, "DBN"]):
    """Greedy layer-wise pretraining of a `DBN`."""

    section = "pretrain"
    settings_type = DBNSettings
    training_order = 10
    selection_metrics = LIKELIHOOD_METRICS

    def get_estimator_type(self, has_classes: bool) -> type[DBN]:
        return DBN

    def get_defaults_for_other_sections(self, values: SettingsDict) -> dict[str, SettingsDict]:
        return {"preprocess": get_stack_preprocessing(values)}

    def validate_section(self, settings: DBNSettings, context: SectionContext) -> HiddenSizes:
        visible = settings.get_layer_values(1)["visible"]
        if visible == "bernoulli" and context.has_unbounded_inputs:
            raise InputError(
                "pretrain.visible='bernoulli' needs values in [0, 1], but [preprocess] "
                "standardizes or whitens them"
            )
        return settings.layers

    def evaluate_model(self, run: RunResult, model: DBN) -> Evaluation:
        if model is not run.final_model:
            return Evaluation({})  # it only initialized another model
        first_layer = model.rbms_[0]
        if is_reconstructor(first_layer):
            return Evaluation(evaluate_reconstructions(run, first_layer))
        return evaluate_likelihood(run, model) if model.can_generate else Evaluation({})

    def create_report_content(
        self, run: RunResult, model: DBN, metrics: Mapping[str, float]
    ) -> ReportContent:
        if model is not run.final_model:
            return ReportContent()
        headlines = _create_likelihood_headlines(model, metrics, is_bound=len(model.rbms_) > 1)
        return ReportContent(headlines=[RECONSTRUCTION_HEADLINE, *headlines])


class DBMFamily(ModelFamily[DBMSettings, "DBM"]):
    """Joint training of a `DBM`."""

    section = "dbm"
    settings_type = DBMSettings
    training_order = 20
    selection_metrics = LIKELIHOOD_METRICS
    initializes_classifier = True

    def get_estimator_type(self, has_classes: bool) -> type[DBM]:
        return DBM

    def get_start_section(self, settings: DBMSettings) -> str | None:
        return "pretrain" if settings.init == "stack" else None

    def get_defaults_for_other_sections(self, values: SettingsDict) -> dict[str, SettingsDict]:
        if values.get("init") == "random":
            return {}
        return {"pretrain": dict(DBMSettings.stack_defaults)}

    def adapt_start_settings(
        self, settings: DBMSettings, start_settings: DBNSettings
    ) -> DBNSettings:
        return settings.adapt_pretraining(start_settings, "pretrain.")

    def validate_section(self, settings: DBMSettings, context: SectionContext) -> HiddenSizes:
        sizes = resolve_hidden_sizes("dbm", settings.layers, settings.default_layers, context)
        if context.start_sizes != "auto" and len(sizes) < len(context.start_sizes):
            raise InputError(
                f"dbm.layers must be all of the pretrained {list(context.start_sizes)}, "
                f"got {list(sizes)}"
            )
        if sizes != "auto":
            settings.check_sizes(list(sizes), "dbm.")
        return sizes

    def evaluate_model(self, run: RunResult, model: DBM) -> Evaluation:
        return evaluate_likelihood(run, model) if model is run.generator else Evaluation({})

    def create_report_content(
        self, run: RunResult, model: DBM, metrics: Mapping[str, float]
    ) -> ReportContent:
        return ReportContent(headlines=_create_likelihood_headlines(model, metrics, is_bound=True))


def _create_likelihood_headlines(
    model: DBN | DBM, metrics: Mapping[str, float], is_bound: bool
) -> list[Headline]:
    quantity = "lower bound on the" if is_bound else "mean"
    method = "by AIS" if "reverse_log_likelihood" in metrics else "with exact Z"
    second_estimate = "the same by reverse AIS"
    if model.method == "trajectory" and "reverse_log_likelihood" in metrics:
        method = "by trajectory tempering"
        second_estimate = "the same by a second run"
    return [
        Headline("log_likelihood", f"{quantity} test log-likelihood, {method}", "{:.2f}"),
        Headline("reverse_log_likelihood", second_estimate, "{:.2f}"),
        Headline("independent_log_likelihood", "the same for independent units", "{:.2f}"),
    ]
