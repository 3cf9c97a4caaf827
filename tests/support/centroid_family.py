"""A whole model family, defined outside the package: the mean row, learned by gradient descent."""

from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
from dbnpipe.tasks.training import ModelStage

from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import EncodedRows, create_constructor
from dbnpipe.estimators.model import MODEL_FIELDS, Model
from dbnpipe.evaluation.run_result import Evaluation
from dbnpipe.families import ModelFamily, register_family
from dbnpipe.report.content import Headline, ReportContent, Section
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import TrainingSettings
from dbnpipe.settings.fields import PositiveFloat, declare_setting
from dbnpipe.training.objective import Objective


@dataclass(repr=False, eq=False)
class CentroidSettings(TrainingSettings):
    radius: PositiveFloat = declare_setting(1.0, "The unit in which distances are measured.")


class SquaredDistanceObjective(Objective):
    name = "centroid"
    backend = CPU

    def __init__(self, centroid):
        self.centroid = centroid
        self.parameters = [centroid]

    def get_learning_rate(self, settings):
        return 0.1

    def compute_gradients(self, batch, scale):
        yield self.centroid, scale * (self.centroid - batch[0]).sum(axis=0)

    def compute_metrics(self, batch):
        return {"squared_distance": np.square(batch[0] - self.centroid).sum(axis=1)}


@serializable("Centroid", [*MODEL_FIELDS, "centroid_", "history_"])
class Centroid(Model[CentroidSettings]):
    """Learns the mean row by gradient descent."""

    settings_type = CentroidSettings
    __init__ = create_constructor(CentroidSettings)

    def fit(self, X, y=None, *, validation=None, context=None):
        with self._start_fit(X, validation=validation, context=context) as session:
            self.centroid_ = np.zeros(self.preprocessor_.width, np.float32)
            objective = SquaredDistanceObjective(self.centroid_)
            rng = CounterRNG(session.settings.random_state)
            self._train_objective(
                session, objective, [session.data.rows], session.validation_rows, rng
            )
        return self

    def compute_features(self, rows):
        return (rows - self.centroid_) / np.float32(self.radius)

    def compute_anomaly_scores(self, X):
        rows = self.preprocessor_.transform(self.check_input(X)[:])
        return np.linalg.norm(self.compute_features(rows), axis=1).astype(float)


class CentroidFamily(ModelFamily):
    section = "centroid"
    settings_type = CentroidSettings
    selection_metrics = MappingProxyType({"validation_distance": 1})
    initializes_classifier = True
    is_saved_with_final_model = True

    def get_estimator_type(self, has_classes):
        return Centroid

    def evaluate_model(self, run, model):
        def compute_distance(split):
            return model.compute_anomaly_scores(EncodedRows(split.rows)).mean()

        return Evaluation(run.compute_held_out_metric("distance", compute_distance))

    def create_report_content(self, run, model, metrics):
        section = Section("Centroid", "The mean of each scaled column.")
        section.add_figure(lambda axis: axis.plot(model.centroid_), (4, 3))
        return ReportContent([Headline("distance", "mean test distance")], sections=[section])


class TrainCentroid(ModelStage):
    part = "centroid"


register_family(CentroidFamily())
