"""Fitting a classifier's temperature and decision threshold to held-out predictions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax
lazy from scipy.optimize import minimize_scalar

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.errors import InputError, make_unknown_name_error
from dbnpipe.estimators.embedding_ensemble import HeldOutOutputs

MAX_CALIBRATION_ROWS = 50_000
LOG_SCALE_BOUNDS = (-1.5, 1.5)
LOG_SCALE_PRIOR_STD = 0.5  # keeps the scale near 1 if there are few rows

# Each takes the weights of the true and false positives and of all positives and negatives.
type ThresholdMetric = Callable[[Float64Array, Float64Array, float, float], Float64Array]


def _compute_mcc(
    tp: Float64Array, fp: Float64Array, positives: float, negatives: float
) -> Float64Array:
    variances = (tp + fp) * (positives + negatives - tp - fp).clip(min=0) * positives * negatives
    return (tp * negatives - fp * positives) / np.sqrt(np.where(variances > 0, variances, np.inf))


THRESHOLD_METRICS: dict[str, ThresholdMetric] = {
    "accuracy": lambda tp, fp, positives, negatives: tp - fp,
    "balanced_accuracy": lambda tp, fp, positives, negatives: tp / positives - fp / negatives,
    "f1": lambda tp, fp, positives, negatives: 2 * tp / (tp + fp + positives),
    "mcc": _compute_mcc,
}


def fit_logit_scale(logits: Float32Array, targets: IndexArray, weights: Float64Array) -> float:
    """Return the inverse temperature that minimizes the cross-entropy (Guo and others, 2017).

    Parameters
    ----------
    logits : ndarray of shape (row_count, class_count)
    targets, weights : ndarray of shape (row_count,)
    """
    rows = slice(None, None, 1 + len(targets) // MAX_CALIBRATION_ROWS)
    logits = logits[rows].astype(float)
    targets = targets[rows]
    weights = weights[rows] / weights.mean()

    def compute_loss(log_scale: float) -> float:
        log_probabilities = log_softmax(logits * np.exp(log_scale), axis=1)
        losses = -log_probabilities[np.arange(len(targets)), targets]
        return float((losses * weights).sum()) + (log_scale / LOG_SCALE_PRIOR_STD) ** 2 / 2

    return float(
        np.exp(minimize_scalar(compute_loss, bounds=LOG_SCALE_BOUNDS, options={"xatol": 1e-3}).x)
    )


def choose_threshold(held_out: HeldOutOutputs | None, positive_index: int, metric: str) -> float:
    """Return the threshold on the positive class's probability that maximizes `metric`.

    Parameters
    ----------
    held_out : HeldOutOutputs or None
        The logits of two classes.
    positive_index : int
    metric : str
        A key of `THRESHOLD_METRICS`.
    """
    if not held_out or not np.ptp(held_out.targets):
        raise InputError(f"threshold={metric!r} needs validation rows of both classes")
    probabilities = softmax(held_out.outputs.astype(float), axis=1)[:, positive_index]
    is_positive = held_out.targets == positive_index
    negated_values, value_indices = np.unique_inverse(-probabilities)
    tp, fp = (
        np.append(0, np.bincount(value_indices, held_out.weights * mask).cumsum())
        for mask in (is_positive, ~is_positive)
    )
    best_index = THRESHOLD_METRICS[metric](tp, fp, tp[-1], fp[-1]).argmax()
    boundaries = np.concatenate([[1], -negated_values, [0]])
    return float(boundaries[best_index : best_index + 2].mean())


def get_class_weights(
    class_weight: Mapping[Any, float] | str, classes: NDArray[Any], counts: Float64Array
) -> Float64Array:
    """Return the weight of each of `classes`, given the setting and their training `counts`."""
    if isinstance(class_weight, str):
        return np.where(counts > 0, counts.mean() / np.where(counts > 0, counts, 1), 0)
    # A recipe and a saved model can only have strings as keys.
    names = [str(label) for label in classes.tolist()]
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    index_by_label |= {name: index for index, name in enumerate(names)}
    weights = np.ones(len(classes))
    for label, weight in class_weight.items():
        if label not in index_by_label:
            raise make_unknown_name_error("class in class_weight", str(label), names)
        weights[index_by_label[label]] = weight
    return weights
