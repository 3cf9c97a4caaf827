"""The section `[ratings]`."""

from collections.abc import Mapping

lazy import numpy as np

from dbnpipe.families.family import ModelFamily
from dbnpipe.settings import SettingsDict
from dbnpipe.settings.ratings import RatingsSettings
lazy from dbnpipe.base import EncodedRows
lazy from dbnpipe.estimators import RatingsRBM
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult
lazy from dbnpipe.report.content import Headline, ReportContent


class RatingsFamily(ModelFamily[RatingsSettings, "RatingsRBM"]):
    """A `RatingsRBM`."""

    section = "ratings"
    settings_type = RatingsSettings
    training_order = 110

    def get_estimator_type(self, has_classes: bool) -> type[RatingsRBM]:
        return RatingsRBM

    def get_defaults_for_other_sections(self, values: SettingsDict) -> dict[str, SettingsDict]:
        return {"data": {"ratings": "auto"}}

    def evaluate_model(self, run: RunResult, model: RatingsRBM) -> Evaluation:
        metrics = {}
        for name, split in run.held_out_splits.items():
            if len(split.labels):
                errors = model.predict_biases(EncodedRows(split.labeled_rows)) - split.labels
                metrics[f"{name}_bias_rmse"] = np.sqrt(np.square(errors).mean())
        return Evaluation(metrics)

    def create_report_content(
        self, run: RunResult, model: RatingsRBM, metrics: Mapping[str, float]
    ) -> ReportContent:
        description = "root mean squared test error of user and item biases alone"
        return ReportContent(headlines=[Headline("test_bias_rmse", description, "{:,.5g}")])
