"""Runs whose final model is any scikit-learn estimator, so that its predictions are known."""

from types import SimpleNamespace

import numpy as np
from sklearn.utils import get_tags

from dbnpipe.evaluation.run_result import RunResult, Split
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.settings import PreprocessSettings


class PredictorAdapter(SimpleNamespace):
    """Gives a fitted scikit-learn estimator the part of `Predictor` that evaluation uses."""

    def __init__(self, estimator, x, schema=None):
        super().__init__(estimator=estimator, predicted_row_count=0)
        self.preprocessor_ = Preprocessor.fit(x, PreprocessSettings(), schema)
        self.predict = self._wrap_method(estimator.predict)
        if hasattr(estimator, "classes_"):
            self.classes_ = estimator.classes_
        if hasattr(estimator, "predict_proba"):
            self.predict_proba = self._wrap_method(estimator.predict_proba)

    def __sklearn_tags__(self):
        return get_tags(self.estimator)

    def _wrap_method(self, method):
        def call_method(encoded):
            self.predicted_row_count += encoded.rows.shape[0]
            return method(encoded.rows[:])

        return call_method


def create_split(x, y, sample_weight=None):
    return Split(x, np.arange(len(y)), np.asarray(y), sample_weight)


def create_run(estimator, train, schema=None, **held_out_splits):
    """Fit `estimator` to `train`. Each split is a tuple of rows, labels and any weights."""
    model = PredictorAdapter(estimator.fit(*train[:2]), train[0], schema)
    splits = {name: create_split(*data) for name, data in held_out_splits.items()}
    return RunResult({"classifier": model}, splits | {"train": create_split(*train)})


def sample_rare_class(rng, row_count, frequency=0.05):
    """Return rows and labels in which column 0 raises the probability of "fraud"."""
    x = rng.normal(size=(row_count, 3))
    probabilities = 2 * frequency / (1 + np.exp(-3 * x[:, 0]))
    return x, np.where(rng.random(row_count) < probabilities, "fraud", "normal")
