"""Training data with few labels: subsampling of labels, and rows that have none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import pairwise_distances_argmin

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.training.batches import SampleWeights, TrainingData
from dbnpipe.utils.blockwise import Rows, RowSubset, concatenate_lazily, to_dense

MIN_LABELED_FRACTION = 1 / 3  # of each batch, in expectation
UNLABELED = -1
# In total variation, from ten classes on. The nearest neighbors' own errors stay below it.
MAX_FREQUENCY_DISTANCE = 0.2
MAX_COMPARED_ROWS = 2000
MAX_COMPARED_VALUES = 2**22


class LabeledData(NamedTuple):
    """The inputs and targets of a supervised network."""

    rows: Rows
    targets: NDArray[Any]  # class indices of shape (row_count,), or values of shape (row_count, 1)
    sample_weight: SampleWeights = None
    source: PreprocessedData | None = None  # the same rows in all their forms

    @property
    def weights(self) -> Float64Array:
        """`sample_weight`, or ones."""
        return np.ones(len(self.targets)) if self.sample_weight is None else self.sample_weight

    @property
    def has_unlabeled_rows(self) -> bool:
        """Whether any class index is `UNLABELED`."""
        return self.targets.ndim == 1 and bool((self.targets == UNLABELED).any())

    def to_training_data(self) -> TrainingData:
        """Return the arrays from which the training loop draws batches."""
        return [self.rows, self.targets]


def estimate_class_frequencies(data: LabeledData, class_count: int) -> Float32Array | None:
    """Return the labels' class frequencies, or None if the unlabeled rows seem to have others.

    That happens if equally many rows of each class were labeled in imbalanced data. The test gives
    each of some unlabeled rows the class of its nearest labeled row.
    """
    is_labeled = data.targets != UNLABELED
    totals = np.bincount(data.targets[is_labeled], data.weights[is_labeled], class_count)
    frequencies = totals / totals.sum()

    sample_size = min(MAX_COMPARED_ROWS, MAX_COMPARED_VALUES // data.rows.shape[1] + 1)
    labeled_indices, unlabeled_indices = (
        np.sort(np.random.default_rng(0).permutation(np.flatnonzero(mask))[:sample_size])
        for mask in (is_labeled, ~is_labeled)
    )
    labeled_rows = to_dense(data.rows[labeled_indices])
    neighbors = pairwise_distances_argmin(to_dense(data.rows[unlabeled_indices]), labeled_rows)
    neighbor_counts = np.bincount(data.targets[labeled_indices[neighbors]], minlength=class_count)
    distance = np.abs(neighbor_counts / len(neighbors) - frequencies).sum() / 2
    max_distance = MAX_FREQUENCY_DISTANCE * min((class_count - 1) / 9, 1) ** 0.5
    return frequencies.astype(np.float32) if distance <= max_distance else None


def subsample_labels(data: LabeledData, label_count: int, seed: int) -> tuple[LabeledData, Rows]:
    """Return `label_count` labeled rows, balanced among any classes, and all other rows."""
    indices = _select_balanced_indices(data.targets, label_count, seed)
    other_indices = np.setdiff1d(np.arange(len(data.targets)), indices)
    assert data.source
    source = data.source.select_rows(indices)
    subsample = LabeledData(source.rows, data.targets[indices], source.sample_weight, source)
    return subsample, RowSubset(data.rows, other_indices)


def append_unlabeled_rows(data: LabeledData, unlabeled_parts: Sequence[Rows]) -> LabeledData:
    """Append rows with the target `UNLABELED`, weighted so that each batch still has labels."""
    labeled_count = len(data.targets)
    unlabeled_count = sum(part.shape[0] for part in unlabeled_parts)
    if not unlabeled_count:
        return data

    weights = data.weights / data.weights.mean()
    unlabeled_ratio = unlabeled_count / labeled_count
    weights *= max(1, unlabeled_ratio * MIN_LABELED_FRACTION / (1 - MIN_LABELED_FRACTION))
    return LabeledData(
        concatenate_lazily([data.rows, *unlabeled_parts]),
        np.pad(data.targets, (0, unlabeled_count), constant_values=UNLABELED),
        np.pad(weights, (0, unlabeled_count), constant_values=1),
    )


def _select_balanced_indices(targets: NDArray[Any], count: int, seed: int) -> IndexArray:
    """Return `count` sorted random indices, taking one row from each class in turn."""
    order = np.random.default_rng(seed).permutation(len(targets))
    ranks_in_class = np.zeros(len(targets), int)
    has_classes = targets.ndim == 1
    if has_classes:
        shuffled_targets = targets[order]
        for class_index in np.unique(targets):
            is_member = shuffled_targets == class_index
            ranks_in_class[is_member] = np.arange(is_member.sum())
    return np.sort(order[np.argsort(ranks_in_class, kind="stable")[:count]])
