"""A finished run: its models, and the rows on which they are evaluated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import BoolArray, Float64Array, IndexArray
from dbnpipe.evaluation.predictions import Predictions, find_positive_class
from dbnpipe.preprocessing.targets import find_outliers
from dbnpipe.preprocessing.whitener import Whitener
from dbnpipe.protocols import FittedModel, Generator, Predictor, is_generator, is_predictor
from dbnpipe.tables.missing_values import MissingCounts
from dbnpipe.utils.blockwise import Rows, RowSubset

MAX_TABULAR_COLUMNS = 300  # the cost of baselines and of permutation importance grows with it


class Evaluation(NamedTuple):
    """Metrics by name, and any reasons to distrust them."""

    metrics: Mapping[str, float]
    warnings: Sequence[str] = ()

    def __or__(self, other: Evaluation) -> Evaluation:
        return Evaluation({**self.metrics, **other.metrics}, [*self.warnings, *other.warnings])


@dataclass
class Split:
    """The training, validation or test set.

    Attributes
    ----------
    rows : matrix of shape (row_count, column_count)
        Encoded, but not preprocessed.
    labeled_indices : ndarray of shape (labeled_count,)
    labels : ndarray of shape (labeled_count,)
    sample_weight : ndarray of shape (row_count,) or None
        The weights for training. Metrics do not use them.
    """

    rows: Rows
    labeled_indices: IndexArray = field(default_factory=lambda: np.arange(0))
    labels: NDArray[Any] = field(default_factory=lambda: np.empty(0))
    sample_weight: Float64Array | None = None

    @property
    def labeled_rows(self) -> Rows:
        return RowSubset(self.rows, self.labeled_indices)

    @property
    def labeled_weights(self) -> Float64Array:
        if self.sample_weight is None:
            return np.ones(len(self.labels))
        return self.sample_weight[self.labeled_indices]


@dataclass
class RunResult:
    """The trained models of a run, with its data.

    Attributes
    ----------
    models : dict of str to estimator
        By recipe section, in the order of training.
    splits : dict of str to Split
        Those of "test", "validation" and "train" that have rows.
    pca : Whitener or None
        The baseline for an autoencoder: PCA of the same dimension.
    missing_counts : MissingCounts
        The missing cells of a table, in all splits.
    predictions : dict of str to Predictions
        By split; the cache of `predict_split`.
    samples : ndarray of shape (sample_count, column_count) or None
        The encoded samples of the final model that `evaluate_samples` measured.
    """

    models: dict[str, FittedModel]
    splits: dict[str, Split]
    pca: Whitener | None = None
    missing_counts: MissingCounts = field(default_factory=dict)
    predictions: dict[str, Predictions] = field(default_factory=dict)
    samples: NDArray[Any] | None = None

    @property
    def final_model(self) -> FittedModel:
        return next(reversed(self.models.values()))

    @property
    def predictor(self) -> Predictor | None:
        """The final model, if it predicts."""
        model = self.final_model
        return model if is_predictor(model) else None

    @property
    def has_structured_rows(self) -> bool:
        """Whether a row is a sequence, or an image or a signal with a mask."""
        return hasattr(self.final_model, "structured_task")

    @cached_property
    def positive_class(self) -> int:
        """For a model of two classes, the index of the one that is rarer in the training rows."""
        classes = getattr(self.final_model, "classes_", np.empty(0))
        if len(classes) != 2 or "train" not in self.splits:
            return 1
        return find_positive_class(self.splits["train"].labels, classes)

    @property
    def has_tabular_predictions(self) -> bool:
        """Whether there are test predictions for a table or an array that is not too wide."""
        preprocessor = self.final_model.preprocessor_
        if preprocessor.image_shape or preprocessor.column_count > MAX_TABULAR_COLUMNS:
            return False
        if not preprocessor.column_encoder:  # the columns are keys, as in ratings
            return False
        return self.predict_split("test") is not None

    def predict_split(self, name: str) -> Predictions | None:
        """Return the final model's predictions for a split's labeled rows, computed only once.

        A model that was also trained on the validation rows has `get_validation_model`, which
        returns the part of it that was not.
        """
        model = self.predictor
        split = self.splits.get(name)
        if not (model and split and len(split.labels)):
            return None
        if name not in self.predictions:
            if name == "validation" and hasattr(model, "get_validation_model"):
                model = model.get_validation_model()
            self.predictions[name] = Predictions.compute(model, split.labeled_rows, split.labels)
        return self.predictions[name]

    def find_label_outliers(self, labels: NDArray[Any]) -> BoolArray:
        """Return a mask of the `labels` that the final model treats as missing, if a regressor."""
        limits = getattr(self.final_model, "target_limits_", None)
        return np.zeros(len(labels), bool) if limits is None else find_outliers(labels, limits)

    @property
    def generator(self) -> Generator | None:
        """The last model that implements `Generator`."""
        return next(filter(is_generator, reversed(self.models.values())), None)

    @property
    def held_out_splits(self) -> dict[str, Split]:
        return {name: split for name, split in self.splits.items() if name != "train"}

    def compute_held_out_metric(
        self, name: str, compute: Callable[[Split], float | None]
    ) -> dict[str, float]:
        """Return `compute(split)` as `name` for the test set and `validation_<name>`.

        A split for which `compute` returns None is omitted.
        """
        metrics = {}
        for split_name, split in self.held_out_splits.items():
            value = compute(split)
            if value is not None:
                metrics[format_metric_name(split_name, name)] = value
        return metrics


def format_metric_name(split_name: str, name: str) -> str:
    """Return the key of an unsupervised metric, which has no prefix on the test set."""
    return name if split_name == "test" else f"{split_name}_{name}"
