"""A model's predictions for labeled rows, and the metrics that follow from them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save
from sklearn.base import is_regressor
lazy from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from dbnpipe.backend import BoolArray, Float64Array, IndexArray
from dbnpipe.base import EncodedRows
from dbnpipe.protocols import Predictor
from dbnpipe.utils.blockwise import Rows

# scikit-learn's limit for float32 probabilities. It bounds the loss of a class that a model lacks.
MIN_PROBABILITY = float(np.finfo(np.float32).eps)


@dataclass(eq=False)
class Predictions:
    """The true and the predicted labels of some rows.

    Attributes
    ----------
    targets, predicted : ndarray of shape (row_count,)
        Numbers for regression, and otherwise indices into `classes`.
    classes : ndarray of shape (class_count,) or None
        The model's classes, followed by any others among the true labels. None for regression.
    probabilities : ndarray of shape (row_count, model_class_count) or None
        None if the model has no `predict_proba`.
    """

    targets: NDArray[Any]
    predicted: NDArray[Any]
    classes: NDArray[Any] | None = None
    probabilities: NDArray[np.floating] | None = None

    @classmethod
    def compute(cls, model: Predictor, rows: Rows, labels: NDArray[Any]) -> Self:
        """Predict the encoded `rows`, whose true labels are `labels`."""
        X = EncodedRows(rows)
        if is_regressor(model):
            return cls(labels.astype(float), model.predict(X))
        probabilities = model.predict_proba(X) if hasattr(model, "predict_proba") else None
        # With a decision threshold, the predicted class need not be the most probable one.
        if hasattr(model, "select_classes"):  # the same as `predict`, without a second pass
            predicted = model.select_classes(probabilities)
        else:
            predicted = model.predict(X)
        targets, classes = index_labels(labels, model.classes_)
        return cls(targets, index_labels(predicted, classes)[0], classes, probabilities)

    def save(self, path: Path) -> None:
        """Write the model's outputs, without the true labels."""
        arrays = {"predicted": np.ascontiguousarray(self.predicted)}
        if self.probabilities is not None:
            arrays["probabilities"] = np.ascontiguousarray(self.probabilities)
        path.write_bytes(save(arrays))

    @classmethod
    def load(cls, path: Path, model: Predictor, labels: NDArray[Any]) -> Self:
        """Read the outputs of `model` that `save` has written."""
        arrays = load_file(path)
        if is_regressor(model):
            return cls(labels.astype(float), arrays["predicted"])
        targets, classes = index_labels(labels, model.classes_)
        return cls(targets, arrays["predicted"], classes, arrays.get("probabilities"))

    def select_rows(self, indices: IndexArray | BoolArray) -> Self:
        """Return the predictions of the rows `indices`."""
        return replace(
            self,
            targets=self.targets[indices],
            predicted=self.predicted[indices],
            probabilities=None if self.probabilities is None else self.probabilities[indices],
        )

    def get_class_probabilities(self, class_index: int) -> NDArray[np.floating]:
        """Return each row's probability of one class, which is 0 if the model lacks it."""
        assert self.probabilities is not None
        if class_index < self.probabilities.shape[1]:
            return self.probabilities[:, class_index]
        return np.zeros(len(self.targets))


class RankingScores(NamedTuple):
    """How well the probability of one class separates its rows from all others."""

    roc_auc: float
    average_precision: float
    positive_count: int


def index_labels(labels: NDArray[Any], classes: NDArray[Any]) -> tuple[IndexArray, NDArray[Any]]:
    """Return the index of each label, and `classes` followed by the labels that it lacks."""
    index_by_class = {name: index for index, name in enumerate(classes.tolist())}
    indices = [index_by_class.setdefault(name, len(index_by_class)) for name in labels.tolist()]
    return np.array(indices, np.intp), np.array(list(index_by_class), object)


def find_positive_class(labels: NDArray[Any], classes: NDArray[Any]) -> int:
    """Return the index of the class that is rarer in `labels`, of two. In a tie, it is 1."""
    counts = np.bincount(index_labels(labels, classes)[0], minlength=2)
    return int(counts[1] <= counts[0])


def compute_metrics(predictions: Predictions, positive_class: int = 1) -> dict[str, float]:
    """Return the metrics that are defined for `predictions`, starting with "error" or "rmse".

    `positive_class` is an index, and applies only to a model of two classes.
    """
    targets = predictions.targets
    predicted = predictions.predicted
    if predictions.classes is None:
        metrics = {
            "rmse": float(root_mean_squared_error(targets, predicted)),
            "mae": float(mean_absolute_error(targets, predicted)),
        }
        if len(targets) > 1:
            metrics["r2"] = float(r2_score(targets, predicted))
        return metrics

    row_counts = np.bincount(targets)
    correct_counts = np.bincount(targets, predicted == targets)
    recalls = correct_counts[row_counts > 0] / row_counts[row_counts > 0]
    metrics = {
        "error": float(np.mean(predicted != targets)),
        "balanced_accuracy": float(recalls.mean()),
    }
    if predictions.probabilities is not None:
        metrics["log_loss"] = float(compute_log_losses(targets, predictions.probabilities).mean())
    if scores := compute_ranking_scores(predictions, positive_class).values():
        metrics["roc_auc"] = float(np.mean([item.roc_auc for item in scores]))
        metrics["average_precision"] = float(np.mean([item.average_precision for item in scores]))
    return metrics


def compute_log_losses(targets: IndexArray, probabilities: NDArray[np.floating]) -> Float64Array:
    """Return each row's negative log-probability of its class."""
    known_indices = np.flatnonzero(targets < probabilities.shape[1])
    true_probabilities = np.zeros(len(targets))
    true_probabilities[known_indices] = probabilities[known_indices, targets[known_indices]]
    return -np.log(true_probabilities.clip(MIN_PROBABILITY))


def compute_ranking_scores(
    predictions: Predictions, positive_class: int = 1
) -> dict[int, RankingScores]:
    """Score each class against the rest or, for a model of two classes, only `positive_class`.

    A class is omitted if none of the rows, or all of them, belong to it.
    """
    if predictions.probabilities is None:
        return {}
    row_counts = np.bincount(predictions.targets)
    class_indices = np.flatnonzero((row_counts > 0) & (row_counts < len(predictions.targets)))
    if predictions.probabilities.shape[1] == 2:
        class_indices = class_indices[class_indices == positive_class]
    return {
        index: _score_ranking(
            predictions.get_class_probabilities(index), predictions.targets == index
        )
        for index in class_indices.tolist()
    }


def _score_ranking(scores: NDArray[np.floating], is_positive: BoolArray) -> RankingScores:
    """Compute both metrics from one sort of the values. scikit-learn needs an argsort for each."""
    positives = np.sort(scores[is_positive])
    negatives = np.sort(scores[~is_positive])
    lower_counts = np.searchsorted(negatives, positives, "left")
    tie_counts = np.searchsorted(negatives, positives, "right") - lower_counts
    # With each positive row's score as the threshold:
    true_positive_counts = len(positives) - np.searchsorted(positives, positives, "left")
    false_positive_counts = len(negatives) - lower_counts
    precisions = true_positive_counts / (true_positive_counts + false_positive_counts)
    return RankingScores(
        roc_auc=float(np.mean(lower_counts + tie_counts / 2) / len(negatives)),
        average_precision=float(precisions.mean()),
        positive_count=len(positives),
    )
