"""The section `[energy]`."""

from collections.abc import Mapping
from types import MappingProxyType

from dbnpipe.families.family import ModelFamily
from dbnpipe.settings import EnergySettings
lazy from dbnpipe.base import EncodedRows
lazy from dbnpipe.energies import Draws
lazy from dbnpipe.energies.tilted_mixture import TiltedMixture
lazy from dbnpipe.estimators import EnergyModel
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult
lazy from dbnpipe.report import plots
lazy from dbnpipe.report.content import Headline, ReportContent, Section

CHAIN_COUNT = 20
DRAW_COUNT = 200
MIN_EFFECTIVE_DRAWS_PER_CHAIN = 3


class EnergyFamily(ModelFamily[EnergySettings, "EnergyModel"]):
    """An `EnergyModel`."""

    section = "energy"
    settings_type = EnergySettings
    training_order = 30
    selection_metrics = MappingProxyType({"validation_score_matching_loss": 20})
    start_setting = "kind"

    def get_estimator_type(self, has_classes: bool) -> type[EnergyModel]:
        return EnergyModel

    def get_start_section(self, settings: EnergySettings) -> str | None:
        return "pretrain" if settings.kind == "rbm" else None

    def evaluate_model(self, run: RunResult, model: EnergyModel) -> Evaluation:
        return Evaluation(
            run.compute_held_out_metric(
                "score_matching_loss", lambda split: -model.score(EncodedRows(split.rows))
            )
        )

    def create_report_content(
        self, run: RunResult, model: EnergyModel, metrics: Mapping[str, float]
    ) -> ReportContent:
        draws = model.run_chains(CHAIN_COUNT, DRAW_COUNT)
        content = ReportContent(
            headlines=[Headline("score_matching_loss", "score matching loss on test rows")],
            tables={"Chains": _summarize_chains(draws)},
        )
        preprocessor = model.preprocessor_
        if preprocessor.column_count == preprocessor.width == 2 and not preprocessor.adds_columns:
            rows = EncodedRows(run.splits["train"].rows)
            section = Section("Energy", "Low energy is high density. Dots are training rows.")
            section.add_figure(lambda axis: plots.landscape(model, axis, rows), (5.6, 4.4))
            content.sections.append(section)
        # Chains that start from a mixture already weight its modes correctly.
        needs_mixing = not TiltedMixture.from_energy(model.energy_)
        if (
            needs_mixing
            and draws.effective_size.min() < MIN_EFFECTIVE_DRAWS_PER_CHAIN * CHAIN_COUNT
        ):
            content.warnings.append(
                "The energy model's chains do not mix, so its samples may overweight some "
                "regions. Increase energy.n_leaps or energy.noise."
            )
        return content


def _summarize_chains(draws: Draws) -> dict[str, str]:
    return {
        "acceptance": f"{draws.acceptance:.0%}",
        "step size": f"{draws.step_size:.3g}",
        "effective sample size": f"{draws.effective_size.min():,.0f} in the worst column, "
        f"from {DRAW_COUNT} draws of {CHAIN_COUNT} chains",
    }
