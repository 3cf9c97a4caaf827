"""The metrics of the gate, as one loss per row. Their mean is the metric, and lower is better.

The standard error of any of them, or of a paired difference, is then that of a mean.
"""

from collections.abc import Callable

import numpy as np
lazy from scipy.stats import rankdata

from dbnpipe.backend import Float64Array, IndexArray

MIN_PROBABILITY = 1e-6  # limits the loss of one row, as for a class that the model lacks


def compute_log_losses(classes: IndexArray, probabilities: Float64Array) -> Float64Array:
    return -np.log(probabilities[np.arange(len(classes)), classes].clip(MIN_PROBABILITY))


def compute_brier_losses(classes: IndexArray, probabilities: Float64Array) -> Float64Array:
    true_probabilities = probabilities[np.arange(len(classes)), classes]
    return np.square(probabilities).sum(axis=1) - 2 * true_probabilities + 1


def compute_errors(classes: IndexArray, probabilities: Float64Array) -> Float64Array:
    return (probabilities.argmax(axis=1) != classes).astype(float)


def compute_balanced_errors(classes: IndexArray, probabilities: Float64Array) -> Float64Array:
    counts = np.bincount(classes)
    weights = len(classes) / (np.count_nonzero(counts) * counts[classes])
    return weights * compute_errors(classes, probabilities)


def compute_auc_losses(classes: IndexArray, probabilities: Float64Array) -> Float64Array:
    """Return 1 - AUC, one class against the rest, from DeLong's placement values."""
    present_classes = np.unique(classes)
    if len(present_classes) < 2:
        return np.full(len(classes), np.nan)
    losses = np.zeros(len(classes))
    for index in present_classes:
        scores = probabilities[:, index]
        is_positive = classes == index
        # The fraction of the other class that each row is correctly ordered against
        placements = rankdata(scores)
        placements[is_positive] -= rankdata(scores[is_positive])
        placements[~is_positive] -= rankdata(scores[~is_positive])
        class_sizes = np.where(is_positive, is_positive.sum(), (~is_positive).sum())
        placements /= len(classes) - class_sizes
        placements = np.where(is_positive, placements, 1 - placements)
        auc = placements[is_positive].mean()
        losses += 1 - auc - (placements - auc) * len(classes) / class_sizes
    return losses / len(present_classes)


def compute_squared_errors(targets: Float64Array, predictions: Float64Array) -> Float64Array:
    return np.square(predictions - targets)


def compute_rmse_terms(targets: Float64Array, predictions: Float64Array) -> Float64Array:
    """Linearize the square root at the mean squared error."""
    squared_errors = compute_squared_errors(targets, predictions)
    rmse = np.sqrt(squared_errors.mean())
    return (squared_errors / rmse + rmse) / 2 if rmse else squared_errors


def compute_absolute_errors(targets: Float64Array, predictions: Float64Array) -> Float64Array:
    return np.abs(predictions - targets)


def convert_loss(loss: float, metric: str) -> float:
    """Return the value of `metric` for its mean `loss`. They differ only for "auc"."""
    return 1 - loss if metric == "auc" else loss


LOSS_FUNCTIONS: dict[str, Callable[..., Float64Array]] = {
    "log_loss": compute_log_losses,
    "brier": compute_brier_losses,
    "error": compute_errors,
    "balanced_error": compute_balanced_errors,
    "auc": compute_auc_losses,
    "mse": compute_squared_errors,
    "rmse": compute_rmse_terms,
    "mae": compute_absolute_errors,
}
