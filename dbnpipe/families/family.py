"""The interface of a model family."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple

from dbnpipe.datasets.formats import StructuredTask
from dbnpipe.settings import PreprocessSettings, SettingsDict, TrainingSettings
lazy from dbnpipe.evaluation.run_result import Evaluation, RunResult
lazy from dbnpipe.protocols import FittedModel
lazy from dbnpipe.report.content import ReportContent

type HiddenSizes = Sequence[int] | Literal["auto"]


class SectionContext(NamedTuple):
    """The other parts of a recipe that a section must be consistent with."""

    preprocess: PreprocessSettings
    start_settings: Any = None  # of the section that this one starts from, if any
    start_sizes: HiddenSizes = "auto"  # that section's hidden layers

    @property
    def has_unbounded_inputs(self) -> bool:
        """Whether preprocessing is certain to produce values outside [0, 1]."""
        return self.preprocess.rotates or self.preprocess.scale == "standard"


class ModelFamily[Settings: TrainingSettings, Model: FittedModel]:
    """A recipe section, with its settings, estimator, metrics and report content.

    To add a family, set `section` and `settings_type`, implement `get_estimator_type`, and pass an
    instance to `register_family`. Its Luigi task is a `ModelStage` whose `part` is the section.

    Attributes
    ----------
    section : str
        The section's name in a recipe.
    settings_type : type
        The dataclass that declares the section's settings.
    training_order : int
        A run's final model is that of the section with the highest value.
    selection_metrics : mapping of str to int
        The validation metrics by which sweeps and retraining may compare models, each with a
        priority. Of those that a run has, the one of highest priority is minimized.
    start_setting : str
        The setting that determines `get_start_section`, for error messages.
    requires_labels : bool
        Whether the section is skipped for data without labels.
    supports_warm_start : bool
        Whether training can continue from a published model.
    initializes_classifier : bool
        Whether ``classifier.init`` may name this section.
    is_saved_with_final_model : bool
        Whether the model serves `dbnpipe transform` and `dbnpipe score` beside a final classifier.
    structured_task : str or None
        How the data are read, if the rows vary in size. The model is then a recipe's only one.
    rows_per_chunk : int
        The number of rows on which retraining computes a selection metric, to estimate its error.
    """

    section: ClassVar[str]
    settings_type: type[Settings]
    training_order: ClassVar[int] = 80
    selection_metrics: ClassVar[Mapping[str, int]] = MappingProxyType({})
    start_setting: ClassVar[str] = "init"
    requires_labels: ClassVar[bool] = False
    supports_warm_start: ClassVar[bool] = False
    initializes_classifier: ClassVar[bool] = False
    is_saved_with_final_model: ClassVar[bool] = False
    structured_task: ClassVar[StructuredTask | None] = None
    rows_per_chunk: ClassVar[int] = 12

    def get_estimator_type(self, has_classes: bool) -> type[Model]:
        """Return the estimator class. `has_classes` is whether the data have class labels."""
        raise NotImplementedError

    def get_start_section(self, settings: Settings) -> str | None:
        """Return the section whose model is passed to `fit` as `start`, if any."""
        return None

    def get_defaults_for_other_sections(self, values: SettingsDict) -> dict[str, SettingsDict]:
        """Return defaults that this section's unvalidated `values` give other sections."""
        return {}

    def adapt_start_settings(self, settings: Settings, start_settings: Any) -> Any:
        """Return the start section's settings, changed as this model requires."""
        return start_settings

    def validate_section(self, settings: Settings, context: SectionContext) -> HiddenSizes:
        """Raise `InputError` if `settings` conflict with `context`.

        Returns
        -------
        sizes : sequence of int or "auto"
            The model's hidden layers, or "auto" if they are not known before training.
        """
        return getattr(settings, "layers", None) or "auto"

    def evaluate_model(self, run: RunResult, model: Model) -> Evaluation:
        """Compute this family's metrics. Those of the final model's predictions are built in."""
        return Evaluation({})

    def create_report_content(
        self, run: RunResult, model: Model, metrics: Mapping[str, float]
    ) -> ReportContent:
        """Create what the report shows only for this family."""
        return ReportContent()
