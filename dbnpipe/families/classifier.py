"""The section `[classifier]`, which also covers regression."""

from dbnpipe.families.family import HiddenSizes, ModelFamily, SectionContext
from dbnpipe.families.finetuning import resolve_hidden_sizes
from dbnpipe.settings import ClassifierSettings
lazy from dbnpipe.estimators import DBNClassifier, DBNRegressor


class ClassifierFamily(ModelFamily[ClassifierSettings, "DBNClassifier | DBNRegressor"]):
    """A `DBNClassifier` or a `DBNRegressor`, depending on the label."""

    section = "classifier"
    settings_type = ClassifierSettings
    training_order = 100
    requires_labels = True
    supports_warm_start = True

    def get_estimator_type(self, has_classes: bool) -> type[DBNClassifier | DBNRegressor]:
        return DBNClassifier if has_classes else DBNRegressor

    def get_start_section(self, settings: ClassifierSettings) -> str | None:
        if settings.init == "random":
            return None
        return "pretrain" if settings.init == "stack" else settings.init

    def validate_section(
        self, settings: ClassifierSettings, context: SectionContext
    ) -> HiddenSizes:
        return resolve_hidden_sizes(
            self.section, settings.pretrained_layers, settings.default_layers, context
        )
