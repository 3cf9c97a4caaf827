"""Training several networks in one loop, each without one fold of the rows."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import BoolArray, Float32Array, Gradient, IndexArray, Parameter
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.settings import TrainingSettings
from dbnpipe.training.batches import Batch, TrainingData
from dbnpipe.training.objective import Objective
from dbnpipe.utils.blockwise import RowSubset


class MemberRows(NamedTuple):
    """The indices of the rows on which one member is trained, and on which it is validated."""

    train: IndexArray
    validation: IndexArray


class EnsembleObjective(Objective):
    """The mean loss of independent `members`.

    A batch is the members' own batches, one after another. Early stopping therefore selects one
    epoch for all, by their mean validation loss, which is less noisy than that of each.
    """

    def __init__(self, members: Sequence[Backpropagation], score_tolerance: float) -> None:
        self.members = members
        self.name = f"{len(members)} x {members[0].name}"
        self.backend = members[0].backend
        self.parameters = [parameter for member in members for parameter in member.parameters]
        self.sweeps_per_step = len(members)
        self.is_recordable = True
        self.score_tolerance = score_tolerance

    def get_learning_rate(self, settings: TrainingSettings) -> float:
        return self.members[0].get_learning_rate(settings)

    def compute_gradients(self, batch: Batch, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        for member, member_batch in self._split_batch(batch):
            yield from member.compute_gradients(member_batch, scale)

    def after_step(self) -> None:
        for member in self.members:
            member.after_step()

    def compute_metrics(self, batch: Batch) -> dict[str, Float32Array]:
        results = [member.compute_metrics(part) for member, part in self._split_batch(batch)]
        # The loss comes first, so that early stopping compares it, and not the error rate.
        return {
            name: sum((result[name] for result in results[1:]), results[0][name]) / len(results)
            for name in reversed(results[0])
        }

    def _split_batch(self, batch: Batch) -> Iterator[tuple[Backpropagation, Batch]]:
        parts = batched(batch, len(batch) // len(self.members), strict=True)
        return zip(self.members, parts, strict=True)


def assign_folds(keys: NDArray[np.uint64], is_first: BoolArray, fold_count: int) -> IndexArray:
    """Divide rows into at most `fold_count` folds of nearly equal size, numbered without gaps.

    Parameters
    ----------
    keys : ndarray of shape (row_count,)
        Hashes, which order the rows. Rows with equal ones share a fold.
    is_first : ndarray of shape (row_count,)
        The rows that must be in fold 0.
    fold_count : int
    """
    first_count = int(is_first.sum())
    other_keys = keys[~is_first]
    ranks = np.sort(other_keys).searchsorted(other_keys)
    first_size = max(first_count, len(keys) / fold_count)
    later_ranks = ranks + first_count - first_size
    later_size = max(len(keys) - first_size, 1) / (fold_count - 1)
    folds = np.zeros(len(keys), np.intp)
    folds[~is_first] = np.where(later_ranks < 0, 0, 1 + later_ranks // later_size)
    return np.unique_inverse(folds).inverse_indices


def stack_member_data(
    data: TrainingData, indices_by_member: Sequence[IndexArray], generator: np.random.Generator
) -> TrainingData:
    """Return views of `data` for `EnsembleObjective`: each member's rows, in an order of its own.

    A member with fewer rows than another repeats some.
    """
    row_count = max(map(len, indices_by_member))
    orders = [np.resize(generator.permutation(item), row_count) for item in indices_by_member]
    return [RowSubset(rows, order) for order in orders for rows in data]
